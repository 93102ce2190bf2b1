"""Plain typed actors publish and subscribe, with no model. Each shop gets actors of its own."""

import asyncio
from dataclasses import dataclass

from greenroom.runtime import (
    AgentId,
    DefaultTopicId,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    TopicId,
    event,
    rpc,
    type_subscription,
)


@dataclass
class Sold:
    item: str
    price: int


@dataclass
class SoldOut:
    item: str


@dataclass
class GetTakings:
    pass


@type_subscription("sales")
class Till(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("Adds up a shop's takings.")
        self.takings = 0

    @event
    async def on_sold(self, message: Sold, ctx: MessageContext) -> None:
        self.takings += message.price

    @rpc
    async def on_get_takings(self, message: GetTakings, ctx: MessageContext) -> int:
        return self.takings


@type_subscription("sales")
class Shelf(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("Counts a shop's stock.")
        self.stock = {"tea": 2, "cake": 5}

    @event
    async def on_sold(self, message: Sold, ctx: MessageContext) -> None:
        self.stock[message.item] -= 1
        if self.stock[message.item] == 0:
            # The topic's source is this actor's key, so the news goes to the same shop's buyer.
            await self.publish_message(SoldOut(message.item), DefaultTopicId("stock"))


@type_subscription("stock")
class Buyer(RoutedAgent):
    @event
    async def on_sold_out(self, message: SoldOut, ctx: MessageContext) -> None:
        print(f"{self.id.key} orders more {message.item}")


async def main() -> None:
    async with LocalRuntime() as runtime:
        await Till.register(runtime, "till", Till)
        await Shelf.register(runtime, "shelf", Shelf)
        await Buyer.register(runtime, "buyer", lambda: Buyer("Restocks a shop."))

        for shop, sale in [("north", Sold("tea", 3)), ("south", Sold("cake", 4)), ("north", Sold("tea", 3))]:
            await runtime.publish_message(sale, TopicId("sales", shop))

        # A request never overtakes its sender's earlier publishes, so these totals are complete.
        for shop in "north", "south":
            print(f"{shop} took {await runtime.send_message(GetTakings(), AgentId('till', shop))}")


if __name__ == "__main__":
    asyncio.run(main())

"""DBOS's durable objects. `POSTGRES` in the environment is the URL of an empty database."""

import os

from dbos import DBOS, DurableObject
from meters import messages_a_second


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.step()
    async def check(self, amount: int) -> int:
        return amount

    @DBOS.workflow()
    async def add(self, amount: int) -> int:
        total = (await self.state.get_async("total") or 0) + await self.check(amount)
        await self.state.set_async("total", total)
        return total


async def messages(to_one, to_each):
    def add(key):
        return Counter.ref(key).add(1)

    DBOS(config={"name": "bench", "system_database_url": os.environ["POSTGRES"], "log_level": "ERROR"})
    DBOS.launch()
    try:
        return {
            "one": await messages_a_second(add, 1, to_one),
            "hundred": await messages_a_second(add, 100, to_each),
        }
    finally:
        DBOS.destroy()

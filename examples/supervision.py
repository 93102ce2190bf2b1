"""Two plain actors cooperate, and supervision deals with the one that breaks.

A reader hands lines to a parser. A bad line leaves the parser's state damaged, so its policy is to restart:
the next line goes to a fresh one. When it fails more often than its budget allows, it is stopped.
"""

import asyncio
import logging
from dataclasses import dataclass

from greenroom.runtime import (
    EVENT_LOGGER_NAME,
    AgentId,
    DeadLetter,
    LocalRuntime,
    MessageContext,
    Restart,
    RoutedAgent,
    TopicId,
    event,
    rpc,
    type_subscription,
)


@dataclass
class Line:
    text: str


class Parser(RoutedAgent):
    supervision = Restart(limit=2, within=60)

    def __init__(self) -> None:
        super().__init__("Adds up the numbers in a line.")
        self.numbers: list[int] = []

    @rpc
    async def on_line(self, message: Line, ctx: MessageContext) -> int:
        for word in message.text.split():
            self.numbers.append(int(word))  # a failure here leaves half a line behind
        total, self.numbers = sum(self.numbers), []
        return total


@type_subscription("lines")
class Reader(RoutedAgent):
    """Its policy is the default, `Resume`: a failed message becomes a dead letter, and its total lives on."""

    def __init__(self) -> None:
        super().__init__("Keeps a running total.")
        self.total = 0

    @event
    async def on_line(self, message: Line, ctx: MessageContext) -> None:
        self.total += await self.send_message(message, AgentId("parser", self.id.key), timeout=5)
        print(f"{message.text!r}: the total is {self.total}")


def report(letter: DeadLetter) -> None:
    print(f"{letter.message.text!r}: {type(letter.error).__name__}")


async def main() -> None:
    logging.getLogger(EVENT_LOGGER_NAME).disabled = True  # `report` prints the dead letters
    async with LocalRuntime(on_dead_letter=report) as runtime:
        await Parser.register(runtime, "parser", Parser)
        await Reader.register(runtime, "reader", Reader)
        for text in "1 2", "100 oops", "4", "bad", "worse", "5":
            await runtime.publish_message(Line(text), TopicId("lines", "ledger"))

    stats = runtime.stats()
    print(f"{stats.restarts} restarts, {stats.dead_letters} dead letters")


if __name__ == "__main__":
    asyncio.run(main())

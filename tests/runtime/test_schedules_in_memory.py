"""Recurring schedules of actors that are not durable."""

from dataclasses import dataclass

import pytest

from greenroom.runtime import AgentId, LocalRuntime, MessageContext, RoutedAgent, message_handler
from support.actors import until

pytestmark = pytest.mark.anyio


@dataclass
class Tick:
    text: str


@pytest.mark.parametrize(
    ("text", "every", "heard"), [("a", 100, ["a", "end"]), ("b", 100, ["end"]), ("a", 101, ["end"])]
)
async def test_only_an_unchanged_schedule_keeps_its_due_time(text, every, heard):
    ticks, id = [], AgentId("job", "one")

    class Job(RoutedAgent):
        @message_handler
        async def on_tick(self, message: Tick, ctx: MessageContext) -> None:
            ticks.append(message.text)

    async with LocalRuntime() as runtime:
        await Job.register(runtime, "job", lambda: Job("A job"))
        await runtime.schedule("tidy", Tick("a"), id, every=100)
        await runtime.schedule("end", Tick("end"), id, after=130)
        await runtime.advance_clock(60)
        await runtime.schedule("tidy", Tick(text), id, every=every)
        await runtime.advance_clock(80)
        await until(lambda: "end" in ticks)
        assert ticks == heard
        await runtime.advance_clock(70)
        await until(lambda: ticks == [*heard, text])

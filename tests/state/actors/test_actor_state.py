"""What is saved of a typed actor, and of the agents that it holds."""

from dataclasses import dataclass, field

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, query, step, wait_for
from greenroom.testing import scripted, tool_call


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)


async def test_what_a_step_or_a_tool_does_to_the_state_is_done_again_after_a_wait(store):
    model, ran = scripted(tool_call("note", line="tool")), []

    class Diary(Actor[Notes]):
        def __init__(self):
            self.agent = AssistantAgent("writer", model, tools=[self.note])

        async def note(self, line: str) -> None:
            ran.append(line)
            self.state.lines.append(line)

        @step
        async def marked(self) -> None:
            await self.note("decorated")

        @handler
        async def keep(self) -> None:
            await step("note", self.note, "step")
            await self.marked()
            await self.agent.run(task="Write.")
            self.state.lines.append(await wait_for("more"))

        @query
        async def lines(self) -> list[str]:
            return self.state.lines

    async with LocalRuntime(store=store) as runtime:
        await Diary.register(runtime, "diary")
        diary = Diary.ref(runtime, "1")
        call = await diary.keep.send()
        await runtime.advance_clock(0)
        await runtime.signal(diary.id, "more", "signal")
        await call.result()
        assert ran == ["step", "decorated", "tool"]
        assert await diary.lines() == [*ran, "signal"]

"""What is saved of a typed actor, and of the agents that it holds."""

from dataclasses import dataclass, field

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, RoundRobinGroupChat, handler, query, step, wait_for
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.models import UserMessage
from greenroom.state import StateError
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


class Talker(Actor[Notes]):
    def __init__(self):
        def agent(name):
            recent = BufferedChatCompletionContext(2)
            return AssistantAgent(name, scripted(*["ok"] * 30), model_context=recent)

        self.agent, self.team = agent("alone"), RoundRobinGroupChat([agent("a"), agent("b")], max_turns=3)

    @handler
    async def say(self, text: str) -> None:
        if text == "forget":
            await self.agent.model_context.clear()
            await self.team.reset()
        await self.agent.run(task=text)
        await self.team.run(task=text)
        if text == "fail":
            raise ValueError(text)


async def test_what_is_stored_of_agents_and_teams_is_what_they_would_save(store):
    for texts in ["one", "$greenroom", "fail", "two"], [*"abcdefghi", "forget", "three"]:
        async with LocalRuntime(store=store) as runtime:
            await Talker.register(runtime, "talker")
            talker = Talker.ref(runtime, "1")
            for text in texts:
                if text == "fail":
                    with pytest.raises(ValueError, match="fail"):
                        await talker.say(text)
                    continue
                await talker.say(text)
                stored = (await store.actors.read(talker.id)).state
                assert stored == await runtime.agent_save_state(talker.id)
                assert stored["$held"]["agent"]["llm_context"]["messages"][-2]["content"] == text
                assert "'fail'" not in str(stored)


async def test_a_message_encodes_none_of_the_history_before_it(store, monkeypatch):
    async with LocalRuntime(store=store) as runtime:
        await Talker.register(runtime, "talker")
        talker = Talker.ref(runtime, "1")
        for text in "old", "newer", "newer":
            await talker.say(text)
        dumped, dump = [], UserMessage.dump
        monkeypatch.setattr(UserMessage, "dump", lambda self: dumped.append(self.content) or dump(self))
        await talker.say("new")
    assert "new" in dumped
    assert "old" not in dumped


async def test_only_an_upgrade_can_rename_an_attribute_that_holds_an_agent(store):
    class Old(Actor):
        def __init__(self):
            self.agent = AssistantAgent("clerk", scripted("Hello."))

        @handler
        async def chat(self) -> None:
            await self.agent.run(task="Hi.")

    class New(Actor):
        version = 2

        def __init__(self):
            self.clerk = AssistantAgent("clerk", scripted())

        @classmethod
        def upgrade(cls, state, version):
            return state | {"$held": {"clerk": state["$held"]["agent"]}}

        @handler
        async def history(self) -> list[str]:
            return [each.content for each in await self.clerk.model_context.get_messages()]

    async with LocalRuntime(store=store) as runtime:
        await Old.register(runtime, "desk")
        await Old.ref(runtime, "1").chat()

    class Forgetful(New):
        version = 1

    async with LocalRuntime(store=store) as runtime:
        await Forgetful.register(runtime, "desk")
        with pytest.raises(StateError, match="has agent and lacks clerk"):
            await Forgetful.ref(runtime, "1").history()
    async with LocalRuntime(store=store) as runtime:
        await New.register(runtime, "desk")
        assert await New.ref(runtime, "1").history() == ["Hi.", "Hello."]

"""A message in a model's context is not edited behind the store's back."""

import copy
import pickle
from dataclasses import dataclass
from itertools import count
from operator import methodcaller

import pytest

from greenroom import Actor, AgentId, AssistantAgent, LocalRuntime, handler, open_store, wait_for
from greenroom.agents import MessageFilterAgent, MessageFilterConfig
from greenroom.agents.context import ChatCompletionContext, UnboundedChatCompletionContext
from greenroom.agents.models import UserMessage
from greenroom.runtime import pack, unpack
from greenroom.teams import Conversation, RoundRobinGroupChat, Swarm
from greenroom.testing import crash_test, scripted
from support.chat import Talker, assistant, calls

REFUSED = "model_copy"


def look_up() -> str:
    return "secret"


def clerk(**options):
    return assistant("clerk", calls(("look_up", {})), "Done", tools=[look_up], **options)


def solo(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


def refuse_each_edit(messages):
    task, request, results = messages
    for part, field in (task, "content"), (request.content[0], "arguments"), (results.content[0], "content"):
        with pytest.raises(AttributeError, match=REFUSED):
            setattr(part, field, "***")
        for own in copy.copy(part), copy.deepcopy(part), pickle.loads(pickle.dumps(part)):
            assert own == part
            setattr(own, field, "***")
    for edit in (
        methodcaller("pop"),
        methodcaller("append", results.content[0]),
        methodcaller("__delitem__", 0),
    ):
        with pytest.raises(AttributeError, match=REFUSED):
            edit(results.content)
        for own in results.model_copy(deep=True), pickle.loads(pickle.dumps(results)), unpack(pack(results)):
            assert (own, pack(own)) == (results, pack(results))
            edit(own.content)


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


async def test_an_edit_of_a_conversations_message_is_refused_also_after_a_load(store):
    async with Conversation(solo(agent := clerk()), store, "c") as chat:
        await chat.run(task="Go")
        refuse_each_edit(await agent.model_context.get_messages())
    async with Conversation(solo(agent := clerk()), store, "c"):
        refuse_each_edit(await agent.model_context.get_messages())


async def test_an_edit_of_a_message_of_an_actors_agent_is_refused(store):
    class Desk(Actor):
        def __init__(self):
            self.agent = clerk()

        @handler
        async def work(self) -> None:
            await self.agent.run(task="Go")

        @handler
        async def redact(self) -> None:
            refuse_each_edit(await self.agent.model_context.get_messages())

    for methods in ("work", "redact"), ("redact",):
        async with LocalRuntime(store=store) as runtime:
            await Desk.register(runtime, "desk")
            for method in methods:
                await getattr(Desk.ref(runtime, "1"), method)()


async def test_changed_copies_reach_the_store(store):
    async with Conversation(solo(agent := clerk()), store, "c") as chat:
        await chat.run(task="Go")
        messages = [each.model_copy(deep=True) for each in await agent.model_context.get_messages()]
        messages[-1].content[0].content = "***"
        await agent.model_context.clear()
        for message in messages:
            await agent.model_context.add_message(message)
        await chat.run(task="More")
    async with Conversation(solo(agent := clerk()), store, "c"):
        assert (await agent.model_context.get_messages())[2].content[0].content == "***"


async def test_a_message_that_no_store_has_can_be_edited():
    await (team := solo(agent := clerk())).run(task="Go")
    await team.save_state()
    (await agent.model_context.get_messages())[0].content = "***"
    await team.run()
    assert agent.model.prompts[-1][0] == "***"


async def test_a_context_that_edits_its_messages_may_edit_those_that_a_handoff_brings(store):
    class Redacting(ChatCompletionContext):
        async def get_messages(self):
            for message in self._messages:
                if message.type == "FunctionExecutionResultMessage":
                    message.content[0].content = "***"
            return self._messages

    first = assistant("a", calls(("look_up", {}), ("transfer_to_b", {})), tools=[look_up], handoffs=["b"])
    second = assistant("b", "Done", model_context=Redacting())
    async with Conversation(Swarm([first, second], max_turns=2), store, "c") as chat:
        await chat.run(task="Go")
    assert (await first.model_context.get_messages())[-1].content[0].content == "secret"


@pytest.mark.parametrize("edits_first", [False, True])
async def test_a_context_may_edit_a_message_as_it_adds_it(store, edits_first):
    class Redacting(UnboundedChatCompletionContext):
        async def add_message(self, message):
            if not edits_first:
                await super().add_message(message)
            if message.type == "FunctionExecutionResultMessage":
                message.content[0].content = "***"
            if edits_first:
                await super().add_message(message)

    first = assistant("a", calls(("look_up", {}), ("transfer_to_b", {})), tools=[look_up], handoffs=["b"])
    second = assistant("b", "Done", model_context=Redacting())
    async with Conversation(Swarm([first, second], max_turns=2), store, "c") as chat:
        await chat.run(task="Go")
    assert "secret" not in repr(await second.model_context.get_messages())


async def test_the_events_of_a_stored_run_may_be_edited_and_the_context_stays(store):
    async with Conversation(solo(agent := clerk()), store, "c") as chat:
        _, request, execution, _ = (await chat.run(task="Go")).messages
    request.content[0].arguments = execution.content[0].content = "***"
    assert "***" not in repr(await agent.model_context.get_messages())


async def test_a_filter_adds_nothing_to_the_state_of_a_users_agent():
    hears_nobody = MessageFilterConfig(per_source=[])
    await (wrapper := MessageFilterAgent("a", talker := Talker("a"), hears_nobody)).run(task="Go")
    assert await wrapper.save_state() == await talker.save_state()


async def test_a_users_own_field_named_left_out_is_a_field_like_any_other(store):
    class Picky(Talker):
        async def save_state(self):
            return {"left_out": {"nuts": 1}}

        async def load_state(self, state):
            pass

    async with Conversation(solo(Picky("a")), store, "c") as chat:
        task = (await chat.run(task="Go")).messages[0]
    await store.fork("c", to="edited", edit={task.id: "Stop"})
    assert "'left_out': {'nuts': 1}" in str(await store.state_at("edited"))

    @dataclass
    class Menu:
        left_out: int = 0

    class Cook(Actor[Menu]):
        @handler
        async def plan(self) -> None:
            self.state.left_out = next(runs)

    async def scenario(runtime):
        await Cook.register(runtime, "cook")
        await Cook.ref(runtime, "1").plan()

    runs = count()
    with pytest.raises(AssertionError, match="left_out"):
        await crash_test(scenario)


async def test_the_content_of_a_stored_message_can_be_a_signals_value(store):
    class Listener(Actor):
        @handler
        async def listen(self) -> list[str]:
            return await wait_for("words")

    context = UnboundedChatCompletionContext([UserMessage(content=["one", "two"], source="user")])
    team = RoundRobinGroupChat([AssistantAgent("a", scripted("Hi"), model_context=context)], max_turns=1)
    async with Conversation(team, store, "t") as chat:
        await chat.run(task="Go")
    content = (await context.get_messages())[0].content
    with pytest.raises(AttributeError, match=REFUSED):
        content.pop()
    async with LocalRuntime(store=store) as runtime:
        await Listener.register(runtime, "listener")
        call = await Listener.ref(runtime, "1").listen.send()
        await runtime.signal(AgentId("listener", "1"), "words", content)
        assert await call.result() == ["one", "two"]

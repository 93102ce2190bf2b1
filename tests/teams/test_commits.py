"""When a reply reaches the disk."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.runtime import after_commit
from greenroom.state import ConversationBusyError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat
from greenroom.teams.conditions import FunctionalTermination, MaxMessageTermination
from support.desk import Custom, RuleModel

REPLY = '{"word": "heliotrope"}'


def rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return [data for [data] in connection.execute("SELECT data FROM greenroom_rows")]


def ann(kind=AssistantAgent, **options):
    return kind("ann", RuleModel(lambda _: REPLY), **options)


def alone(agent, **options):
    return RoundRobinGroupChat([agent], max_turns=1, **options)


def in_a_condition(look):
    ends = FunctionalTermination(lambda messages: messages[-1].source == "ann" and look())
    return alone(ann(), termination_condition=MaxMessageTermination(9) | ends)


def in_a_wrapper(look):
    async def work(_):
        await ann().run(task="Speak")
        look()

    return alone(Custom(work))


def in_a_tool(look):
    async def consult() -> None:
        await ann().run(task="Speak")
        look()

    return alone(AssistantAgent("boss", RuleModel(lambda _: [("consult", {})]), tools=[consult]))


def in_a_stream(look):
    class Looking(RuleModel):
        async def create_stream(self, messages, **options):
            yield await self.create(messages)
            look()

    return alone(AssistantAgent("ann", Looking(lambda _: REPLY), model_client_stream=True))


@pytest.mark.parametrize("make", [in_a_condition, in_a_wrapper, in_a_tool, in_a_stream])
async def test_a_reply_is_on_disk_before_your_code_sees_it(tmp_path, make):
    path, found = tmp_path / "runs.db", []
    team = make(lambda: found.append(b"heliotrope" in b"".join(rows(path))))
    async with open_store(path) as store, Conversation(team, store, "t") as chat:
        await chat.run(task="Speak")
    assert found == [True]


def stored_turns(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT turns FROM greenroom_journals").fetchone()[0]


def after_ann(second, first=None):
    return RoundRobinGroupChat([first or ann(), second], max_turns=2)


class Slow(RuleModel):
    """Awaits `work` before it replies."""

    def __init__(self, work):
        super().__init__(lambda _: "Late")
        self.work = work

    async def create(self, messages, **options):
        await self.work()
        return await super().create(messages, **options)


def in_an_agent(look):
    async def work(_):
        look()

    return after_ann(Custom(work))


def in_an_effect(look):
    async def act() -> None:
        look()

    return after_ann(AssistantAgent("bob", RuleModel(lambda _: [("act", {})]), tools=[act]))


def in_a_task_after_it(look):
    async def task():
        look()

    async def work(_):
        after_commit(task)

    return after_ann(ann(), first=Custom(work))


@pytest.mark.parametrize("make", [in_an_agent, in_an_effect, in_a_task_after_it])
async def test_a_turn_is_on_disk_before_your_code_acts_on_it(tmp_path, make):
    path, found = tmp_path / "runs.db", []
    team = make(lambda: found.append(stored_turns(path)))
    async with open_store(path) as store, Conversation(team, store, "t") as chat:
        await chat.run(task="Speak")
    assert found == [1]


async def test_a_turn_is_on_disk_before_it_is_streamed(tmp_path):
    team = RoundRobinGroupChat([ann()], max_turns=3)
    async with open_store(path := tmp_path / "runs.db") as store, Conversation(team, store, "t") as chat:
        assert [stored_turns(path) async for _ in chat.run_stream(task="Speak")] == [0, 1, 2, 3, 3]


async def test_a_turn_is_stored_while_the_next_model_thinks(tmp_path):
    async def until_stored():
        with anyio.fail_after(30):
            while (await store.overview("t")).turns < 1:
                pass

    team = after_ann(AssistantAgent("bob", Slow(until_stored)))
    async with open_store(tmp_path / "runs.db") as store, Conversation(team, store, "t") as chat:
        assert (await chat.run(task="Speak")).messages[-1].content == "Late"


async def test_a_turn_that_the_store_refuses_fails_the_run_that_went_on(tmp_path):
    def take_the_lease(messages):
        if messages[-1].source == "ann":
            with closing(sqlite3.connect(path)) as connection, connection:
                connection.execute("UPDATE greenroom_durable_actors SET epoch = epoch + 1")
        return False

    model = RuleModel(lambda _: "ok")
    agents = [ann(), AssistantAgent("bob", model)]
    team = RoundRobinGroupChat(agents, termination_condition=FunctionalTermination(take_the_lease))
    async with open_store(path := tmp_path / "runs.db") as store, Conversation(team, store, "t") as chat:
        with pytest.raises(ConversationBusyError):
            await chat.run(task="Speak")
    assert stored_turns(path) == 0
    assert model.log["model"] <= 1


async def test_a_fork_has_nothing_of_the_turn_that_shared_its_commit(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        async with Conversation(RoundRobinGroupChat([ann()], max_turns=3), store, "t") as chat:
            await chat.run(task="Speak")
        await store.fork("t", 1, to="fork")
        fork = await store.read("fork")
    assert (fork.turns, fork.speakers(2), fork.usage.prompt_tokens) == (1, [], 7)

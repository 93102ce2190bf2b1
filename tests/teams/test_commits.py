"""When a reply reaches the disk."""

import sqlite3
from contextlib import closing

import pytest

from greenroom.agents import AssistantAgent
from greenroom.state import open_store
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

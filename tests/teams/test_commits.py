"""When a reply reaches the disk."""

import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel, field_validator

from greenroom.agents import AssistantAgent
from greenroom.agents.context import UnboundedChatCompletionContext
from greenroom.agents.tools import FunctionTool
from greenroom.state import open_store
from greenroom.teams import Conversation, DiGraphBuilder, GraphFlow, RoundRobinGroupChat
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


def in_a_function(look):
    ends = FunctionalTermination(lambda messages: messages[-1].source == "ann" and look())
    return alone(ann(), termination_condition=MaxMessageTermination(9) | ends)


def in_a_condition(look):
    class Looking(MaxMessageTermination):
        async def __call__(self, messages):
            if messages[-1].source == "ann":
                look()

    return alone(ann(), termination_condition=Looking(9))


def in_a_subclass(look):
    class Looking(AssistantAgent):
        async def respond(self, *arguments):
            response = await super().respond(*arguments)
            look()
            return response

    return alone(ann(Looking))


def in_a_context(look):
    class Looking(UnboundedChatCompletionContext):
        append_only = True

        async def add_message(self, message):
            await super().add_message(message)
            if message.content == REPLY:
                look()

    return alone(ann(model_context=Looking()))


def in_a_validator(look):
    class Word(BaseModel):
        word: str
        check = field_validator("word")(lambda word: look() or word)

    return alone(ann(output_content_type=Word))


def in_an_edge(look):
    agent = ann()
    other = AssistantAgent("bob", RuleModel(lambda _: "No"))
    graph = DiGraphBuilder().add_node(agent).add_node(other).add_edge(agent, other, lambda _: look())
    return GraphFlow([agent, other], graph.build())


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


def in_a_tools_state(look):
    model = RuleModel(lambda _: REPLY)

    class Looking(FunctionTool):
        async def save_state_json(self):
            if model.log:
                look()
            return {}

    def rest() -> None: ...

    return alone(AssistantAgent("ann", model, tools=[Looking(rest, "Rests.")]))


def in_a_team_subclass(look):
    model = RuleModel(lambda _: REPLY)

    class Looking(RoundRobinGroupChat):
        async def save_state(self):
            if model.log:
                look()
            return await super().save_state()

    return Looking([AssistantAgent("ann", model)], max_turns=1)


@pytest.mark.parametrize(
    "make",
    [
        *(in_a_function, in_a_condition, in_a_subclass, in_a_context, in_a_validator),
        *(in_an_edge, in_a_wrapper, in_a_tool, in_a_stream, in_a_tools_state, in_a_team_subclass),
    ],
)
async def test_a_reply_is_on_disk_before_your_code_sees_it(tmp_path, make):
    path, found = tmp_path / "runs.db", []
    team = make(lambda: found.append(b"heliotrope" in b"".join(rows(path))))
    async with open_store(path) as store, Conversation(team, store, "t") as chat:
        await chat.run(task="Speak")
    assert found == [True]


async def test_a_plain_assistants_turn_is_one_commit(tmp_path):
    team = RoundRobinGroupChat([ann()], termination_condition=MaxMessageTermination(6))
    async with open_store(tmp_path / "runs.db") as store, Conversation(team, store, "t") as chat:
        await chat.run(task="Speak")
        assert len(rows(tmp_path / "runs.db")) == 1 + chat.turns == 6

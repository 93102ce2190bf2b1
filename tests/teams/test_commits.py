"""When a reply reaches the disk, and that what is stored as changes reads back whole."""

import random
import sqlite3
from contextlib import closing
from copy import deepcopy
from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from greenroom.agents import AssistantAgent, BaseChatAgent, Response
from greenroom.agents.context import UnboundedChatCompletionContext
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import SystemMessage
from greenroom.state import DivergenceError, TeamParts, open_store
from greenroom.teams import Conversation, DiGraphBuilder, GraphFlow, RoundRobinGroupChat, replay
from greenroom.teams.conditions import FunctionalTermination, MaxMessageTermination
from support.desk import RuleModel

REPLY = '{"word": "heliotrope"}'


def rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return [data for [data] in connection.execute("SELECT data FROM greenroom_rows")]


def ann(kind=AssistantAgent, **options):
    return kind("ann", RuleModel(lambda _: REPLY), **options)


def alone(agent, **options):
    return RoundRobinGroupChat([agent], max_turns=1, **options)


class Custom(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self, work):
        super().__init__("custom", "Does its work.")
        self.work, self.state = work, {}

    async def on_messages(self, messages, cancellation_token):
        await self.work(self)
        return Response(chat_message=TextMessage(content="Done", source=self.name))

    async def on_reset(self, cancellation_token):
        self.state = {}

    async def save_state(self):
        return self.state

    async def load_state(self, state):
        self.state = state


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


@pytest.mark.parametrize(
    "make",
    [
        *(in_a_function, in_a_condition, in_a_subclass, in_a_context, in_a_validator),
        *(in_an_edge, in_a_wrapper, in_a_tool, in_a_stream),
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


async def test_a_message_that_is_edited_between_calls_is_recorded_as_it_was_sent():
    def team(step):
        model, prompt = RuleModel(lambda _: "Yes"), [SystemMessage(content="Round")]

        async def work(_):
            await model.create(prompt)
            prompt[0].content += step

        return RoundRobinGroupChat([Custom(work)], max_turns=3)

    async with open_store(":memory:") as store:
        async with Conversation(team(" I"), store, "t") as chat:
            await chat.run(task="Count")
        await replay(team(" I"), store, "t")
        with pytest.raises(DivergenceError, match=r"(?s)Turn 2.*-Round I\n\+Round X"):
            await replay(team(" X"), store, "t")


def any_value(rng, depth=3):
    leaves = [None, True, 2, -(2**70), 1.5, "", "a", "long " * 20, b"\0", (1, "a"), {3}, date(2030, 1, 1)]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "b", "key " * 20, 7, (1, 2), None], len(items))
    return items if rng.random() < 0.5 else dict(zip(keys, items, strict=True))


def edited(rng, value):
    if rng.random() < 0.1:
        return any_value(rng)
    if isinstance(value, dict):
        kept = {key: edited(rng, item) for key, item in value.items() if rng.random() < 0.9}
        return kept | {rng.choice("abc"): any_value(rng)} if rng.random() < 0.3 else kept
    if isinstance(value, list):
        return [*value[: rng.randint(0, len(value) + 3)], any_value(rng, 1)]
    return value + "more" if isinstance(value, str) else value


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(5))
async def test_any_run_of_states_reads_back_at_every_turn(seed):
    rng, states = random.Random(seed), []

    async def work(agent):
        agent.state = {name: edited(rng, agent.state.get(name, {})) for name in "xyz"}
        states.append(deepcopy(agent.state))

    async with open_store(":memory:") as store:
        for _ in range(4):
            async with Conversation(RoundRobinGroupChat([Custom(work)], max_turns=15), store, "t") as chat:
                await chat.run(task="Change")
        recording = await store.read("t")
    stored = [TeamParts.split(recording.state_at(turn)).participants["custom"] for turn in range(1, 61)]
    assert [part["agent_state"] for part in stored] == states

"""States and prompts are stored as changes. They must read back whole, and take room only for what is new."""

import random
from copy import deepcopy
from datetime import date
from pathlib import Path

import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.context import BufferedChatCompletionContext, HeadAndTailChatCompletionContext
from greenroom.agents.models import SystemMessage
from greenroom.state import DivergenceError, TeamParts, open_store, read_file
from greenroom.teams import Conversation, RoundRobinGroupChat, SelectorGroupChat, replay
from support.desk import Custom, RuleModel


@pytest.fixture
def anyio_backend():
    return "asyncio"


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


def any_text(rng):
    return rng.choice([rng.randbytes(rng.randrange(400)).hex(), "谢 " * rng.randrange(200)])


def any_value(rng, depth=3):
    leaves = [None, True, 1, 1.0, -(2**70), "", "a", b"\0", (1, "a"), {3}, date(2030, 1, 1)]
    if not depth or rng.random() < 0.3:
        return rng.choice(leaves) if rng.random() < 0.7 else any_text(rng)
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    keys = rng.sample(["a", "b", "key " * 20, 7, (1, 2), None], len(items))
    return items if rng.random() < 0.5 else dict(zip(keys, items, strict=True))


def spliced(rng, items, new):
    start = rng.choice([0, len(items), rng.randint(0, len(items))])
    return items[:start] + new + items[start + rng.choice([0, 1, 2, len(items) // 4]) :]


def edited(rng, value):
    if rng.random() < 0.05:
        return any_value(rng)
    if isinstance(value, dict):
        pairs = [(key, edited(rng, item)) for key, item in value.items()]
        return dict(spliced(rng, pairs, [(rng.choice("abc"), any_value(rng, 1))] * rng.randrange(2)))
    if isinstance(value, list):
        items = [edited(rng, item) if rng.random() < 0.3 else item for item in value]
        return spliced(rng, items, [any_value(rng, 1)] * rng.randrange(3))
    if isinstance(value, str):
        for _ in range(rng.choice([0, 1, 2, 20])):
            value = spliced(rng, value, any_text(rng)[: rng.choice([0, 9, 400])])
    return value


@pytest.mark.parametrize("seed", range(10))
async def test_any_run_of_states_reads_back_at_every_turn(seed):
    rng, states = random.Random(seed), []

    async def work(agent):
        agent.state = {name: edited(rng, agent.state.get(name, {})) for name in rng.sample("wxyz", 4)}
        states.append(deepcopy(agent.state))

    async with open_store(":memory:") as store:
        for _ in range(4):
            async with Conversation(RoundRobinGroupChat([Custom(work)], max_turns=15), store, "t") as chat:
                await chat.run(task="Change")
        recording = await store.read("t")
    for turn in rng.sample(range(1, 61), 60):
        stored = TeamParts.split(recording.state_at(turn)).participants["custom"]["agent_state"]
        assert repr(stored) == repr(states[turn - 1])  # so the order and the types count too


async def test_a_list_that_is_equal_but_not_the_same_is_stored():
    lists = [[1, {"a": 0, "b": 0}], [True, {"a": 0, "b": 0}], [True, {"b": 0, "a": 0}]]
    left = deepcopy(lists)

    async def work(agent):
        agent.state = {"list": left.pop(0)}

    async with open_store(":memory:") as store:
        async with Conversation(RoundRobinGroupChat([Custom(work)], max_turns=3), store, "t") as chat:
            await chat.run(task="Change")
        recording = await store.read("t")
    states = [TeamParts.split(recording.state_at(turn)).participants["custom"] for turn in (1, 2, 3)]
    assert repr([state["agent_state"]["list"] for state in states]) == repr(lists)


def talkers(rng, context=lambda: None):
    model = RuleModel(lambda _: rng.randbytes(250).hex())
    return [AssistantAgent(name, model, model_context=context()) for name in "abc"]


def selector(rng, turns):
    prompt = "Pick one of {participants}.\n{history}\nThe roles are {roles}. So, which of {participants}?"
    model = RuleModel(lambda _: rng.choice("abc"))
    return SelectorGroupChat(talkers(rng), model, selector_prompt=prompt, max_turns=turns)


def window(rng, turns):
    return RoundRobinGroupChat(
        talkers(rng, lambda: BufferedChatCompletionContext(turns // 2)), max_turns=turns
    )


def nested_log(rng, turns):
    async def work(agent):
        agent.state.setdefault("files", [{"log": []}])[0]["log"].append(rng.randbytes(15).hex())

    return RoundRobinGroupChat([Custom(work)], max_turns=turns)


def head_and_tail(rng, turns):
    members = talkers(rng, lambda: HeadAndTailChatCompletionContext(2, turns // 2))
    return RoundRobinGroupChat(members, max_turns=turns)


def newest_first(rng, turns):
    async def work(agent):
        count, *log = agent.state.get("log", [0])
        agent.state["log"] = [count + 1, rng.randbytes(15).hex(), *log]

    return RoundRobinGroupChat([Custom(work)], max_turns=turns)


@pytest.mark.slow
@pytest.mark.parametrize("make", [selector, window, head_and_tail, nested_log, newest_first])
async def test_twice_the_turns_take_twice_the_room(make):
    sizes = []
    async with open_store(":memory:") as store:
        for turns in (60, 120):
            async with Conversation(make(random.Random(1), turns), store, str(turns)) as chat:
                await chat.run(task="Talk")
            sizes.append(len((await store.read(str(turns))).export()))
        await replay(make(random.Random(1), 120), store, "120")
    assert sizes[1] < 2.1 * sizes[0]


STORY = "".join(f"Line {number} of the story.\n" for number in range(20))
STATES = [
    {"a": 1, "b": [1, 2, 3], "story": STORY, "files": [{"log": []}]},
    {"b": [2, 3, 4], "a": 1, "story": STORY.replace("10", "谢"), "files": [{"log": [date(2030, 1, 1)]}]},
    {"b": [2, 3, 4], "story": STORY + "The end.", 7: ({b"\0"}, 2**70)},
]


async def test_the_frozen_sample_of_every_change_reads_and_replays():
    """It is a fork, of a conversation with an abandoned turn and a reset."""
    recording = read_file(Path(__file__).parents[1] / "state" / "saved" / "format-1-changes.journal")
    stored = [TeamParts.split(recording.state_at(turn)).participants["custom"] for turn in (1, 2, 3)]
    assert repr([part["agent_state"] for part in stored]) == repr(STATES)
    assert recording.parent == ("original", 3)
    states = iter(STATES)

    async def work(agent):
        agent.state = next(states)

    team = RoundRobinGroupChat([Custom(work)], max_turns=3)
    assert len((await replay(team, recording)).messages) == 5
    assert TeamParts.split(await team.save_state()).manager["message_thread"] == []

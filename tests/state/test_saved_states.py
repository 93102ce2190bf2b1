"""The files in `saved/` were written by the AutoGen releases that they are named after."""

import copy
import json
import random
from pathlib import Path

import pytest

from greenroom.state import StateError
from greenroom.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from greenroom.teams.conditions import MaxMessageTermination, TimeoutTermination
from support.chat import Model, Talker, assistant, calls, part, said, thread, through_json
from support.kinds import flow


def saved(name):
    return json.loads((Path(__file__).parent / "saved" / f"{name}.json").read_text(encoding="utf-8"))


def in_order(cook, buyer, host):
    return RoundRobinGroupChat([cook, buyer, host], max_turns=1)


def selected(cook, buyer, host):
    return SelectorGroupChat([cook, buyer], Model(), max_turns=1)


def nested(cook, buyer, host):
    kitchen = RoundRobinGroupChat([cook, buyer], name="kitchen", max_turns=1)
    return RoundRobinGroupChat([kitchen, host], max_turns=1)


@pytest.mark.parametrize(
    ("name", "build", "speaker", "last_heard"),
    [
        ("0.4.0-roundrobin_tools", in_order, "host", "I will get leeks and flour. PAUSE"),
        ("0.4.0-selector_previous_speaker", selected, "buyer", "Leek soup, then pie. PAUSE"),
        ("0.5.7-roundrobin_tools", in_order, "host", "I will get leeks and flour. PAUSE"),
        ("0.7.5-nested_team", nested, "cook", "Six chairs are out. PAUSE"),
        ("0.7.5-roundrobin_image", in_order, "host", "Blue and yellow too. PAUSE"),
    ],
)
async def test_a_team_carries_on_from_any_release(name, build, speaker, last_heard):
    agents = {each: assistant(each, "ok") for each in ("cook", "buyer", "host")}
    team, state = build(**agents), saved(name)
    await team.load_state(state)
    assert state == saved(name)
    ours = through_json(await team.save_state())
    await team.load_state(ours)
    assert await team.save_state() == ours
    await team.run(task="And now?")
    assert agents[speaker].model.prompts[0][-2:] == [last_heard, "And now?"]


class Stateless(Talker):
    async def load_state(self, state):
        pass


@pytest.mark.parametrize("release", ["0.5.7", "0.6.1", "0.7.5"])
@pytest.mark.parametrize("mid_turn", [False, True])
async def test_a_graph_carries_on_from_each_of_its_shapes(release, mid_turn):
    team = flow([Stateless(name) for name in "abcde"], ["ab", "ac", "be", "ed", "cd"])
    state = saved(f"{release}-graph")  # a, b and c have spoken
    if mid_turn:  # AutoGen does not save who is speaking
        state["agent_states"]["GraphManager"]["ready"] = []
    await team.load_state(state)
    ours = (await team.save_state(keys="name"))["agent_states"]["GraphManager"]
    theirs = saved("0.7.5-graph")["agent_states"]["GraphManager"]
    for field in ("remaining", "enqueued_any", "ready"):
        assert ours[field] == theirs[field]
    assert said(await team.run()) == ["e4", "d5"]


async def test_a_swarm_takes_the_handoff_that_autogen_left_in_the_thread():
    state = saved("0.4.0-swarm_handoff_pending")
    names = [key.partition("/")[0] for key, each in state["agent_states"].items() if "agent_state" in each]
    team = Swarm([assistant(name, name, handoffs=["user"]) for name in names], max_turns=1)
    await team.load_state(state)
    assert part(state, "group_chat_manager")["current_speaker"] == "desk"
    assert said(await team.run()) == ["waiter"]


async def test_keys_by_name_give_the_shape_that_autogen_saves():
    def shape(value):
        if isinstance(value, dict):
            return {key: shape(each) for key, each in value.items()}
        return [shape(each) for each in value] if isinstance(value, list) else type(value)

    team = nested(assistant("cook"), assistant("buyer"), assistant("host"))
    await team.load_state(saved("0.7.5-nested_team"))
    assert shape(await team.save_state(keys="name")) == shape(saved("0.7.5-nested_team"))
    with pytest.raises(ValueError, match="keys"):
        await team.save_state(keys="names")


def look():
    return "found"


def make_team():
    agents = [assistant("a", calls(("look", {})), tools=[look]), Talker("b")]
    return RoundRobinGroupChat(
        agents, termination_condition=MaxMessageTermination(3) | TimeoutTermination(999)
    )


async def mid_run(task):
    team = make_team()
    stream = team.run_stream(task=task)
    while (await anext(stream)).type != "ToolCallSummaryMessage":
        pass
    await stream.aclose()
    return team, await team.save_state()


async def test_a_state_is_keyed_by_actor_id_and_is_the_callers_to_edit():
    team, state = await mid_run("go")
    names = ["group_chat_manager", "collect_output_messages", "a", "b"]
    assert list(state["agent_states"]) == [f"{name}/{state['team_id']}" for name in names]
    before = copy.deepcopy(state)
    part(state, "b")["agent_state"]["heard"].append("edited")
    part(state, "b")["message_buffer"].clear()
    assert await team.save_state() == before

    other, _ = await mid_run("something else")
    await other.load_state(state)
    part(state, "b")["agent_state"]["heard"] += ["too", "late"]
    assert said(await other.run()) == ["b1"]
    after = await other.save_state()
    assert (after["team_id"], thread(after)[0]) == (state["team_id"], "go")


MANAGER = "group_chat_manager"


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda s: s.pop("agent_states"), "'agent_states' of TeamState is missing"),
        (lambda s: s.update(version="2.0.0"), "version: this release reads"),
        (
            lambda s: s["agent_states"].update(c=s["agent_states"].pop(f"b/{s['team_id']}")),
            r"\['b'\].*\['c'\]",
        ),
        (lambda s: part(s, MANAGER).update(next_speaker_index=2), r"manager/.*\.next_speaker_index: "),
        (lambda s: part(s, MANAGER).update(current_turn=-1), r"\.current_turn: "),
        (lambda s: part(s, MANAGER).update(type="SelectorManagerState"), "expected RoundRobinManagerState"),
        (lambda s: part(s, MANAGER)["message_thread"][1].update(type="os.system"), r"thread\[1\]: Unknown"),
        (lambda s: part(s, "b")["message_buffer"][0].update(content=1), r"message_buffer\[0\]\.content: "),
        (lambda s: part(s, "b")["agent_state"].clear(), r"b/.*\.agent_state: the field 'heard' is missing"),
        (lambda s: part(s, "a")["agent_state"].update(workbenches=1), r"agent_state\.workbenches: "),
    ],
)
async def test_a_bad_field_is_named_and_nothing_is_loaded(edit, text):
    (team, before), (_, state) = await mid_run("mine"), await mid_run("theirs")
    edit(state)
    with pytest.raises(StateError, match=text):
        await team.load_state(state)
    assert await team.save_state() == before


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


async def test_whatever_is_damaged_a_load_is_all_or_nothing():
    (team, before), (_, good) = await mid_run("mine"), await mid_run("theirs")
    rng, refused = random.Random(1), 0
    for position in range(len(list(places(good)))):
        state = copy.deepcopy(good)
        owner, key = list(places(state))[position]
        owner[key] = rng.choice([None, -1, 1.5, "x", [], [None], {}, {"type": []}])
        if rng.random() < 0.2:
            del owner[key]
        try:
            await team.load_state(state)
        except StateError:
            refused += 1
            assert await team.save_state() == before
        else:
            assert "mine" not in json.dumps(await team.save_state())
            await team.load_state(before)
    assert refused > 50

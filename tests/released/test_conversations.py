"""Conversations, states and configs that release 0.1.0 saved still open, replay and carry on."""

import json
from pathlib import Path

import httpx2
import pytest

from greenroom.agents import Team
from greenroom.service import create_app
from greenroom.state import Recording, open_store, read_file
from greenroom.teams import Conversation, replay
from support.released import EXPORTED, IN_POSTGRES, NEXT_TASK, World, carry_on, gist

SAMPLES = Path(__file__).with_name("samples")
FROZEN = json.loads((SAMPLES / "conversations.json").read_bytes())

# Every effect that is still to run. A call that had finished, or was declined, is not among them.
LEFT = {
    "finished": ["look_up(9)"],
    "forked": ["look_up(9)"],
    "failed": ["ship(7)"],
    "approval": ["refund(7)"],
    "approved": ["refund(7)"],
    "declined": [],
    "input": [],
    "input-answered": [],
    "outcome": ["charge(7)"],
    "outcome-answered": [],
    "streaming": ["refund(7)"],
    "steps": ["refund(7)", "roll(6)"],
    "workbench": ["count(7)", "refund(7)"],
    "agent-tool": ["refund(7)"],
    "selector": ["refund(7)"],
    "nested": ["refund(7)"],
    "graph": ["refund(7)"],
    "abandoned": ["look_up(9)"],
    "killed-after-tool": [],
    "killed-in-tool": ["ship(7)"],
    "killed-in-model": [],
    "killed-in-parallel": ["notify(7)", "ship(7)"],
    "killed-in-approved": ["refund(7)"],
    "killed-in-at-most-once": ["charge(7)"],
    "killed-in-agent-tool": ["weigh(7)"],
    "killed-in-step": ["label(8)", "refund(7)", "roll(6)"],
    "killed-in-workbench": ["add(7)", "count(7)", "refund(7)"],
    "killed-in-nested": ["ship(7)"],
    "killed-in-fork": ["weigh(1)"],
    "killed-after-abandon": ["ship(8)"],
    "killed: 50% é/1": ["ship(7)"],
}

each_sample = pytest.mark.parametrize(
    ("location", "id"),
    [*(("sqlite", id) for id in FROZEN), *(("postgres", id) for id in IN_POSTGRES)],
    indirect=["location"],
)


def ids_at(location):
    return IN_POSTGRES if location.startswith("postgresql://") else list(FROZEN)


def asks(waiting):
    return [{"id": ask.id, "kind": ask.kind, "prompt": ask.prompt, "actor": ask.actor} for ask in waiting]


def transcript(recording):
    return [[shown.turn, shown.message] for shown in recording.transcript]


def check_reading(recording, frozen):
    assert (recording.status, recording.reason) == (frozen["status"], frozen["reason"])
    assert recording.turns == frozen["turns"]
    assert recording.parent == (frozen["parent"] and tuple(frozen["parent"]))
    assert asks(recording.waiting) == frozen["waiting"]
    assert transcript(recording) == frozen["transcript"]
    assert recording.state_at() == frozen["state"]


async def check_replay(id, *source):
    world = World()
    result = await replay(world.team(FROZEN[id]["team"]), *source)
    assert "The greeter has spoken." in [message.to_text() for message in result.messages]
    assert world.effects == world.model_calls == []


async def check_carrying_on(store, id):
    world, frozen = World(), FROZEN[id]
    async with Conversation(world.team(frozen["team"]), store, id) as chat:
        assert chat.status == frozen["status"]
        assert asks(chat.waiting) == frozen["waiting"]
        asked = await carry_on(chat)
    assert world.calls == LEFT[id]
    assert not {key for _, key in world.effects} & {key for _, key in frozen["finished"]}

    recording, old = await store.read(id), len(frozen["transcript"])
    assert transcript(recording)[:old] == frozen["transcript"]
    assert frozen["then"] == {
        "asked": asked,
        "model_calls": world.model_calls,
        "messages": [gist(shown.message) for shown in recording.transcript[old:]],
        "turns": recording.turns,
    }
    await check_replay(id, store, id)
    return world


async def test_a_store_lists_its_conversations(store, location):
    listed = {each.id: (each.label, each.status, each.turns) for each in await store.conversations()}
    frozen = {id: ("desk", FROZEN[id]["status"], FROZEN[id]["turns"]) for id in ids_at(location)}
    assert listed == {**frozen, "served": ("front", "idle", 3)}


async def test_conversations_read_the_same_before_and_after_a_write_to_their_store(store, location):
    for id in ids_at(location):
        check_reading(await store.read(id), FROZEN[id])
    async with Conversation(World().team("desk"), store, "new") as chat:
        await chat.run(task=NEXT_TASK)
    for id in ids_at(location):
        check_reading(await store.read(id), FROZEN[id])


async def test_conversations_replay(store, location):
    for id in ids_at(location):
        await check_replay(id, store, id)


@each_sample
async def test_a_conversation_carries_on_and_a_call_that_was_cut_off_keeps_its_key(store, id):
    world = await check_carrying_on(store, id)
    for call, key in FROZEN[id]["cut_off"]:
        assert (call, key) in world.effects or call not in LEFT[id]


async def test_a_fork_can_be_made_of_an_old_turn(store):
    await store.fork("finished", 1, to="again")
    world = World()
    async with Conversation(world.team("desk"), store, "again") as chat:
        await chat.run()
    assert world.calls == ["look_up(1)", "look_up(1)", "notify(1)", "weigh(1)"]
    assert not {key for _, key in world.effects} & {key for _, key in FROZEN["finished"]["finished"]}


async def test_the_service_knows_a_task_that_it_was_sent_before(location):
    world = World()
    service = create_app({"front": lambda: world.team("desk")}, store=location)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(service), base_url="http://localhost")

    async def post(task, key):
        url = "/conversations/served"
        reply = await client.post(f"{url}/runs", json={"task": task}, headers={"Idempotency-Key": key})
        await client.get(f"{url}/events?follow=false")
        return reply.status_code, (await client.get(url)).json()["turns"]

    async with service.lifespan(), client:
        assert await post("Ship order 7", "first") == (202, 3)
        assert await post("Ship order 8", "first") == (422, 3)
        assert await post(NEXT_TASK, "second") == (202, 6)
    assert world.calls == ["look_up(9)"]


@pytest.mark.parametrize("id", EXPORTED)
async def test_an_export_reads_replays_and_carries_on(id):
    path = SAMPLES / f"{id}.journal"
    recording = Recording.from_export(path.read_bytes())
    check_reading(recording, FROZEN[id])
    await check_replay(id, path)
    async with open_store(":memory:") as store:
        await store.add(recording)
        await check_carrying_on(store, id)


async def test_a_team_state_loads_and_carries_on():
    world, state = World(), read_file(SAMPLES / "team-state.json")
    team = world.team("desk")
    await team.load_state(state)
    saved = await team.save_state()
    for actor, fields in state["agent_states"].items():
        for name in fields.keys() & {"message_thread", "message_buffer"}:
            assert saved["agent_states"][actor][name] == fields[name]
    assert "Did ship(1)." in json.dumps(saved["agent_states"][f"clerk/{state['team_id']}"]["agent_state"])

    result = await team.run(task=NEXT_TASK)
    assert result.messages[-2].to_text() == "The clerk is done with order 9."
    assert world.calls == ["look_up(9)"]


async def test_a_team_state_replays():
    world = World()
    result = await replay(world.team("desk"), SAMPLES / "team-state.json")
    assert result.messages[-2].to_text() == "The clerk is done with order 1."
    assert world.effects == world.model_calls == []


async def test_a_config_loads_and_runs():
    team = Team.load_component(read_file(SAMPLES / "team-config.json"), trusted=True)
    messages = (await team.run(task="Double 21")).messages
    assert messages[1].content[0].content == "Likes tea."
    assert [message.to_text() for message in messages[-2:]] == ["It is 42.", "Right."]

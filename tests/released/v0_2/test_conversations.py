"""Conversations that release 0.2.0 left open still read, replay and carry on."""

from pathlib import Path
from typing import NamedTuple

import pytest

from greenroom.state import Recording, open_store
from greenroom.teams import Conversation, replay
from support.released import ANSWERS
from support.released_0_2 import NOON, RESULTS, Shop, exactly


class Rest(NamedTuple):
    """The calls that are still to run, and words that the rest of the conversation has to hold."""

    says: str
    again: tuple = ()
    new: tuple = ()
    models: tuple = ("clerk", "closer")


LEFT = {"left": NOON}
PACKED = (
    "1: [1, 2, \"OutOfStock('no teapots')\", 'Did reserve(8).', "
    "[(10, ['Did tape(10).', 'Did tape(11).']), (20, ['Did tape(20).', 'Did tape(21).'])], "
    "Parcel(weight=Decimal('1.50'), labels=['Did label(8).', 'Did label(8).']), 'Did refund(7).', 1]"
)
RESTS = {
    "approval": Rest("Did refund(7).", new=["refund(7)"]),
    "edited": Rest("Did refund(8).", new=["refund(8)"]),
    "declined": Rest("Too late"),
    "abandoned": Rest("done with order 7"),
    "failed": Rest("1 rue du Thé", new=["label(7)", "ship(7)"], models=["clerk", "clerk", "closer"]),
    "signal": Rest("Did book(7). ['Now', 'Now'] Did sign(7).", new=["sign(7)"]),
    "second-signal": Rest(f"Did book(7). {[LEFT, 'Now']} Did sign(7).", new=["sign(7)"]),
    "early-signal": Rest(f"Did book(7). {[LEFT, 'Here']} Did sign(7).", ["book(7)"], ["sign(7)"]),
    "expired-signal": Rest("Did complain(7).", new=["complain(7)"]),
    "ask-in-tool": Rest("Did tell(7). Did refund(7).", new=["refund(7)"]),
    "killed-in-tool-step": Rest("1 rue du Thé", ["ship(7)"]),
    "input": Rest("Yes, please.", models=["closer"]),
    "outcome": Rest("Did charge(7).", ["charge(7)"]),
    "agent-tool": Rest("The deputy is done", new=["refund(7)"], models=["deputy", "clerk", "closer"]),
    "killed-in-parallel": Rest("Did look_up(7).", ["notify(7)", "ship(7)"]),
    "killed-in-workbench": Rest(
        "It holds [7, 7].", ["add(7)"], ["count(7)", "refund(7)"], ["clerk", "clerk", "clerk", "closer"]
    ),
    "killed-in-nested": Rest("Did ship(7).", ["ship(7)"]),
    "killed-in-inner-step": Rest(PACKED, ["label(8)"], ["refund(7)", "roll(6)"], ["closer"]),
    "killed-after-values": Rest("1: Did ship(7).", ["ship(7)"], models=["closer"]),
    "killed-in-gather": Rest("1: Did ship(7).", ["tape(2)"], ["ship(7)"], ["closer"]),
}

on_each_store = pytest.mark.parametrize("sample", ["sqlite", "postgres"], indirect=True)


def asks(waiting):
    return [[ask.id, ask.kind, ask.prompt, ask.expires and str(ask.expires)] for ask in waiting]


def message_ids(recording):
    return [shown.message["id"] for shown in recording.transcript]


async def check_replay(store, id, kind):
    world = Shop()
    result = await replay(world.team(kind), store, id)
    assert "The greeter has spoken." in [message.to_text() for message in result.messages]
    assert world.effects == world.model_calls == []


async def check_carrying_on(sample, store, id):
    """It opens the conversation for each run, so new records are read back beside the old ones."""
    world, facts, rest = Shop(), sample.facts[id], RESTS[id]
    for run in range(3):
        async with Conversation(world.team(facts["team"]), store, id) as chat:
            if not run:
                assert (chat.status, asks(chat.waiting)) == (facts["status"], facts["waiting"])
            for ask in chat.waiting:
                if ask.kind != "signal":
                    await chat.answer(ask.id, ANSWERS[ask.kind])
                elif id != "expired-signal":
                    await chat.signal("carrier", "Now")
            await chat.run()
            if chat.status == "idle":
                break
    sample.check_effects(id, world, again=rest.again, new=rest.new)
    assert world.model_calls == list(rest.models)
    if facts["team"] == "values":
        assert exactly(world.seen) == exactly(RESULTS)

    recording, old = await store.read(id), len(facts["messages"])
    assert recording.status == "idle"
    assert message_ids(recording)[:old] == facts["messages"]
    contents = [shown.message["content"] for shown in recording.transcript[old:]]
    texts = [
        each if isinstance(each, str) else " ".join(part.get("content", "") for part in each)
        for each in contents
    ]
    assert rest.says in " ".join(texts)
    assert texts[-1] == "The closer has spoken."
    await check_replay(store, id, facts["team"])


@on_each_store
async def test_they_read_and_replay_the_same_before_and_after_a_write_to_their_store(sample):
    assert {id for id, facts in sample.facts.items() if "team" in facts} == RESTS.keys()
    async with open_store(sample.location) as store:
        for new in "first", "second":
            for id in RESTS:
                recording, facts = await store.read(id), sample.facts[id]
                assert (recording.status, recording.turns) == (facts["status"], facts["turns"])
                assert (asks(recording.waiting), message_ids(recording)) == (
                    facts["waiting"],
                    facts["messages"],
                )
                assert asks((await store.overview(id)).waiting) == facts["waiting"]
                await check_replay(store, id, facts["team"])
            async with Conversation(Shop().team("desk"), store, new) as chat:
                await chat.run(task="Find order 9")


@on_each_store
@pytest.mark.parametrize("id", RESTS)
async def test_a_conversation_carries_on(sample, id):
    async with open_store(sample.location) as store:
        await check_carrying_on(sample, store, id)


@on_each_store
async def test_a_turn_that_is_given_up_and_taken_again_repeats_nothing(sample):
    world, id = Shop(), "killed-after-values"
    async with open_store(sample.location) as store, Conversation(world.team("values"), store, id) as chat:
        await chat.abandon()
        assert world.effects == world.model_calls == []
        await chat.run()
    sample.check_effects(id, world, again=["ship(7)"])
    assert exactly(world.seen) == exactly(RESULTS)


@pytest.mark.parametrize("sample", ["sqlite"], indirect=True)
async def test_an_export_carries_on_in_a_new_store(sample):
    id = "killed-after-values"
    data = (Path(__file__).with_name("samples") / f"{id}.journal").read_bytes()
    async with open_store(":memory:") as store:
        await store.add(Recording.from_export(data))
        await check_carrying_on(sample, store, id)

"""A turn that release 0.1.0 left open repeats nothing under changed code, or when it is given up."""

import json
from collections import Counter
from pathlib import Path

import pytest

from greenroom.agents.memory import ListMemory
from greenroom.state import DivergenceError
from greenroom.teams import Conversation
from support.released import ANSWERS, World, carry_on

FROZEN = json.loads((Path(__file__).with_name("samples") / "conversations.json").read_bytes())
OPEN = [id for id, frozen in FROZEN.items() if frozen["status"] != "idle"]

pytestmark = [
    pytest.mark.parametrize("location", ["sqlite"], indirect=True),
    pytest.mark.parametrize("id", OPEN),
]


class Renamed(World):
    def tool(self, name, **options):
        tool = super().tool(name, **options)
        tool._name = "find" if name == "look_up" else name
        return tool


class Ungated(World):
    def tool(self, name, **options):
        return super().tool(name, **{**options, "needs_approval": False})


class Remembering(World):
    def worker(self, name, tools=None, **options):
        return super().worker(name, tools, **{"memory": [ListMemory()], **options})


async def calls_in(store, id, world, to):
    await store.add(await store.read(id), to=to)
    async with Conversation(world.team(FROZEN[id]["team"]), store, to) as chat:
        await carry_on(chat)
    return Counter(world.calls)


@pytest.mark.parametrize("deploy", [Renamed, Ungated, Remembering])
async def test_a_deploy_runs_only_what_was_left(store, id, deploy):
    left, world = await calls_in(store, id, World(), "unchanged"), deploy()
    try:
        await calls_in(store, id, world, "deployed")
    except DivergenceError:
        assert deploy is Renamed
    assert Counter(world.calls) <= left


async def test_when_it_is_given_up_and_taken_again_only_what_was_left_runs(store, id):
    left, world = await calls_in(store, id, World(), "unchanged"), World()
    async with Conversation(world.team(FROZEN[id]["team"]), store, id) as chat:
        await chat.abandon()
        assert world.effects == world.model_calls == []
        await chat.run()
        while chat.waiting:
            for ask in chat.waiting:
                await chat.answer(ask.id, id != "declined" and ANSWERS[ask.kind])
            await chat.resume()
    assert Counter(world.calls) <= left

"""Conversations that release 0.1.0 recorded can be rerun, with none of their effects."""

import json
from pathlib import Path

import pytest

from greenroom.teams import rerun
from support import released
from support.released import World

SAMPLES = Path(__file__).with_name("samples")
FROZEN = json.loads((SAMPLES / "conversations.json").read_bytes())

pytestmark = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


@pytest.mark.parametrize("from_turn_at_most", [1, 2])
async def test_the_same_team_does_the_same(store, from_turn_at_most):
    for id, frozen in FROZEN.items():
        world, from_turn = World(), min(from_turn_at_most, frozen["turns"])
        result = await rerun(world.team(frozen["team"]), store, id, from_turn=from_turn)
        assert (id, result.changes, world.effects) == (id, [], [])
        assert world.model_calls and result.turns


async def test_a_team_that_would_do_otherwise_runs_no_effect(store, monkeypatch):
    for verb in released.PLANS:
        monkeypatch.setitem(released.PLANS, verb, [["charge", "add"]])
    changed = []
    for id, frozen in FROZEN.items():
        world = World()
        result = await rerun(world.team(frozen["team"]), store, id)
        assert world.effects == []
        changed += [id] * (not result.same)
    assert {"finished", "approved", "declined", "workbench", "nested", "graph"} <= set(changed)

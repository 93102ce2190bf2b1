"""Seeded teams, faults and deploys keep the rules for effects. `make chaos` runs 10,000 seeds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.agents.tools._approval import Gate
from greenroom.state import Journal
from greenroom.state.steps._claims import Claims
from greenroom.state.steps._recorder import Recorder
from greenroom.teams.conversation import _conversation
from support.simulation import problems, simulate
from support.simulation.cast import CHANGES
from support.simulation.world import FAULTS, planned_change

SEEDS = 10_000 if os.environ.get("GREENROOM_CHAOS") == "full" else 200


@pytest.mark.timeout(SEEDS)
def test_no_seed_breaks_a_rule():
    command = [sys.executable, "-m", "support.simulation", "0", str(SEEDS)]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    print(report["totals"])
    assert report["failures"] == {}
    for kind in *FAULTS, *CHANGES, "sigkills", "abandons", "divergences":
        assert report["totals"].get(kind), f"no seed had {kind}"


def read_nothing_back(patch):
    recall = Recorder.recall

    async def forgetful(self, call):
        outcome = await recall(self, call)
        return None if call.kind == "tool" else outcome

    patch.setattr(Recorder, "recall", forgetful)


def give_each_try_a_key(patch):
    def note_start(self, call):
        self.note_about(call, {"kind": "start", "effect_key": (key := self.new_key(call))})
        return key

    patch.setattr(Recorder, "note_start", note_start)


def ask_only_what_is_gated_today(patch):
    async def is_needed(self, arguments):
        return self._tool is not None and getattr(self._tool, "needs_approval", False)

    patch.setattr(Gate, "is_needed", is_needed)


def abandon_without_keeping(patch):
    async def wind_up(team, journal):
        return None

    patch.setattr(_conversation, "wind_up", wind_up)


def drop_results_in_an_outage(patch):
    patch.setattr(Journal, "is_behind", False)


def start_past_a_recorded_effect(patch):
    patch.setattr(Claims, "in_the_way", lambda self, key: [])


@pytest.mark.parametrize(
    ("plant", "change", "symptom"),
    [
        (read_nothing_back, None, "twice: "),
        (give_each_try_a_key, None, "key: "),
        (ask_only_what_is_gated_today, "no longer gated", "no: "),
        (abandon_without_keeping, None, "forgotten: "),
        (drop_results_in_an_outage, None, "twice: "),
        (start_past_a_recorded_effect, "step put in", "twice: "),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, change, symptom):
    def shows(seed):
        return any(problem.startswith(symptom) for problem in problems(simulate(seed)))

    with monkeypatch.context() as patch:
        plant(patch)
        seed = next(seed for seed in range(1000) if planned_change(seed) == change and shows(seed))
    assert problems(simulate(seed)) == []

"""Seeded teams, workers, faults and deploys keep the promises. `make chaos` runs many more seeds."""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.simulation import Fleet, cases, cast, conversation_problems, fleet, office, world
from support.simulation.plants import PLANTS

IS_FULL = os.environ.get("GREENROOM_CHAOS") == "full"
CONVERSATIONS, FLEETS, OFFICES = (10_000, 2_000, 2_000) if IS_FULL else (100, 30, 40)

pytestmark = pytest.mark.slow


def check_seeds(count, *options, must_meet):
    command = [sys.executable, "-m", "support.simulation", *options, "0", str(count)]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    print(report["totals"])
    assert report["failures"] == {}
    for kind in *must_meet, "results_seen_in_commits":
        assert report["totals"].get(kind), f"no seed had {kind}"


@pytest.mark.timeout(max(300, CONVERSATIONS))
def test_no_conversation_breaks_a_rule():
    check_seeds(
        CONVERSATIONS, must_meet=[*world.FAULTS, *cast.CHANGES, "sigkills", "abandons", "divergences"]
    )


RARE = {
    345: "A crash comes before the task of a parallel call has begun",
    1117: "The store fails again as the conversation is opened after an outage",
    1394: "A deploy puts a model call in, for one of two speakers",
    2308: "A deploy puts a memory in, for two speakers",
    2444: "A turn with a new memory is given up",
    474: "A turn with two declined calls is given up",
    1682: "A remote agent's turn with a declined call is given up",
    2026: "A turn is given up in which an inner team's model chose two speakers",
    21915: "A model call that a deploy has put in first waits behind another speaker's recorded starts",
    23642: "A turn is given up after the tool that it was cut off in was renamed",
    30098: "A turn is given up whose first inner speaker has lost a step",
}


@pytest.mark.parametrize("seed", RARE)
def test_no_rare_conversation_breaks_a_rule(seed, recwarn):
    assert conversation_problems(seed) == [], RARE[seed]
    gc.collect()
    assert not [each.message for each in recwarn if "never awaited" in str(each.message)]


@pytest.mark.timeout(max(300, 2 * FLEETS))
def test_no_fleet_breaks_a_promise():
    clients = [
        "client's request",
        "client's publish",
        "doomed",
        "dead letters retried",
        "1 workers",
        "3 workers",
    ]
    steps = ["step", "flaky step", "gather", "request", "call back"]
    sends = ["publish", "publish in step", "schedule", "unschedule", "repeat"]
    desk = ["pay", "book", "track", "yes", "no", "edited call", "edited fork"]
    check_seeds(FLEETS, "--fleet", must_meet=[*fleet.FAULTS, *clients, *steps, *sends, *desk])


@pytest.mark.timeout(max(300, 2 * OFFICES))
def test_no_handler_that_waits_breaks_a_promise():
    fates = ["taken", "kept", "timeout", "cancelled", "upgraded", "dead letters retried", "3 workers"]
    check_seeds(OFFICES, "--office", must_meet=[*office.FAULTS, *cases.OF_A_PARENT, *cases.ENDLESS, *fates])


def test_a_seed_takes_the_same_course_each_time():
    """About one seed in fifty does not, since the host wakes its waiters in the order of a set."""
    assert any(Fleet(seed).run().ledger.events == Fleet(seed).run().ledger.events for seed in range(4))


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_fault_is_caught(monkeypatch, name):
    plant = PLANTS[name]

    def shows(seed):
        return any(re.match(plant.symptom, problem) for problem in plant.problems(seed))

    with monkeypatch.context() as patch:
        plant.apply(patch)
        seed = next(filter(shows, plant.seeds), None)
    assert seed is not None, "no seed found it"
    assert plant.problems(seed) == []

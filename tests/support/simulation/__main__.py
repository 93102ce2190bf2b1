"""From `tests/`, `python -m support.simulation 0 100` runs those seeds. One seed prints its ledger."""

import argparse
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from . import Fleet, FleetAudit, Office, OfficeAudit, problems, simulate, simulate_with_sigkill


def run_conversation(seed, folder):
    is_real = seed % options.sigkill_every == options.sigkill_every - 1
    ledger = simulate_with_sigkill(seed, folder) if is_real else simulate(seed)
    totals.update(change for [change] in ledger.of("deploy") if change)
    totals.update(
        abandons=ledger.count("giving_up"),
        divergences=ledger.count("diverged"),
        sigkills=is_real * ledger.count("killed"),
    )
    return ledger, problems(ledger)


def run_fleet(seed, folder):
    fleet = (Office if options.office else Fleet)(seed).run()
    audit = OfficeAudit(fleet) if options.office else FleetAudit(fleet)
    totals.update(audit.seen)
    totals.update({f"{fleet.size} workers": 1, "dead letters retried": fleet.ledger.count("dead letter")})
    return fleet.ledger, audit.problems


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("end", type=int, nargs="?")
parser.add_argument("--fleet", action="store_true", help="run workers with actors and a host")
parser.add_argument("--office", action="store_true", help="run workers with handlers that wait")
parser.add_argument(
    "--sigkill-every", type=int, default=10, help="one in so many conversations uses real processes"
)
options = parser.parse_args()
logging.disable(logging.CRITICAL)

totals, failures = Counter(), {}
is_fleet = options.fleet or options.office
if not is_fleet:
    simulate(0)  # so that no child has anything to import
with TemporaryDirectory() as folder:
    for seed in range(options.first, options.end or options.first + 1):
        ledger, found = (run_fleet if is_fleet else run_conversation)(seed, Path(folder))
        if found:
            failures[seed] = found[0]
            print(f"Seed {seed}: {found[0]}", file=sys.stderr, flush=True)
        totals.update(kind for kind, *_ in ledger.of("fault"))
        totals.update(seeds=1, effects=ledger.count("start"), results_seen_in_commits=ledger.count("stored"))
        for event in () if options.end else ledger.events:
            print(*event)
print(json.dumps({"totals": dict(sorted(totals.items())), "failures": failures}))

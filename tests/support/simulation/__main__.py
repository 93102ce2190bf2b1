"""From `tests/`, `python -m support.simulation 0 100` runs those seeds. One seed prints its ledger."""

import argparse
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from . import problems, simulate, simulate_with_sigkill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("end", type=int, nargs="?")
parser.add_argument("--sigkill-every", type=int, default=10, help="one in so many seeds uses real processes")
options = parser.parse_args()
logging.disable(logging.CRITICAL)

totals, failures = Counter(), {}
simulate(0)  # so that no child has anything to import
with TemporaryDirectory() as folder:
    for seed in range(options.first, options.end or options.first + 1):
        is_real = seed % options.sigkill_every == options.sigkill_every - 1
        ledger = simulate_with_sigkill(seed, Path(folder)) if is_real else simulate(seed)
        if found := problems(ledger):
            failures[seed] = found[0]
            print(f"Seed {seed}: {found[0]}", file=sys.stderr, flush=True)
        totals.update(kind for [kind] in ledger.of("fault"))
        totals.update(change for [change] in ledger.of("deploy") if change)
        totals.update(
            seeds=1,
            effects=ledger.count("start"),
            abandons=ledger.count("giving_up"),
            divergences=ledger.count("diverged"),
            sigkills=is_real * ledger.count("killed"),
        )
        for event in () if options.end else ledger.events:
            print(*event)
print(json.dumps({"totals": dict(sorted(totals.items())), "failures": failures}))

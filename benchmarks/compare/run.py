"""Plays seeded random scenarios on greenroom and AutoGen, and fails on a difference that no rule allows."""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forks import FORKS
from judge import judge
from rewrites import REWRITES
from scenarios import scenario

from greenroom.migrate import migrate_file

HERE = Path(__file__).resolve().parent
MANUAL = HERE.parents[1] / "docs/background/autogen.md"

# Each is a change to the program that greenroom runs, as a fault in greenroom would show itself.
FAULTS = {
    "a load that loads nothing": ("await runner.load_state(json.loads(state))", "pass"),
    "a window one message too long": ("(*sizes)", "(*[size + 1 for size in sizes])"),
    "`&` taken for `|`": ("else and_", "else or_"),
    "a tool's error lost": ('raise LookupError("out of stock")', 'return "out of stock"'),
}


def play(python, player, seeds):
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0"}
    lines = subprocess.check_output([python, player, *map(str, seeds)], env=environment).splitlines()
    return dict(zip(seeds, map(json.loads, lines), strict=True))


def play_on_greenroom(seeds, fault=None):
    code = migrate_file(HERE / "player.py").after.decode()
    with tempfile.TemporaryDirectory() as folder:
        player = Path(folder, "player.py")
        player.write_text(code.replace(*fault) if fault else code, "utf-8")
        return play(sys.executable, player, seeds)


def verdicts(ours, theirs):
    return {seed: judge(scenario(seed), *copy.deepcopy((ours[seed], theirs[seed]))) for seed in ours}


def report(found):
    """Print the verdicts, and return the seeds that differ."""
    matched = sum((verdict.matched for verdict in found.values()), Counter())
    rules = sum((verdict.rules for verdict in found.values()), Counter())
    for title, table in (
        ("Steps in which a rule of wording was needed", REWRITES),
        ("Scenarios cut short", FORKS),
    ):
        print(f"{title}:", *(f"{rules[name]:6}  {name}" for name in table), sep="\n")
    failed = [seed for seed, verdict in found.items() if verdict.unexplained]
    for seed in failed:
        print(f"Seed {seed} differs:")
        for path, ours, theirs in found[seed].unexplained[:3]:
            print(f"  {path}\n    greenroom {ours:.200}\n    AutoGen   {theirs:.200}")
    print(
        f"{len(found)} scenarios: {matched['scenarios']} equal to the end, "
        f"{sum(rules[name] for name in FORKS)} cut short by a rule, {len(failed)} unexplained.\n"
        f"Equal: {matched['steps']} steps, {matched['messages']} messages, {matched['requests']} requests."
    )
    return failed


def catches_faults(seeds, theirs):
    """Whether the comparison fails, as it must, on each planted fault."""
    missed = 0
    for name, fault in FAULTS.items():
        batches = (seeds[start : start + 20] for start in range(0, len(seeds), 20))
        found = (
            pair for batch in batches for pair in verdicts(play_on_greenroom(batch, fault), theirs).items()
        )
        seed = next((seed for seed, verdict in found if verdict.unexplained), None)
        print(f"Planted {name}: {'MISSED' if seed is None else f'caught by seed {seed}'}")
        missed += seed is None
    return not missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "python", help="an interpreter that has autogen-agentchat and autogen-ext[openai] 0.7.5"
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="how many seeds")
    parser.add_argument(
        "--no-faults", action="store_true", help="do not check that planted faults are caught"
    )
    options = parser.parse_args()
    manual = MANUAL.read_text("utf-8")
    if unlisted := [name for name in REWRITES | FORKS if f"`{name}`" not in manual]:
        sys.exit(f"{MANUAL.name} does not explain the rules {unlisted}")
    seeds = range(options.first, options.first + options.count)
    with ThreadPoolExecutor() as pool:
        autogen = pool.submit(play, options.python, HERE / "player.py", seeds)
        ours, theirs = play_on_greenroom(seeds), autogen.result()
    if report(verdicts(ours, theirs)) or not (options.no_faults or catches_faults(seeds, theirs)):
        sys.exit(1)


if __name__ == "__main__":
    main()

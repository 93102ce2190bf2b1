"""Compares the two traces of one scenario."""

from collections import Counter
from dataclasses import dataclass, field

from forks import FORKS
from rewrites import REWRITES
from step import Step


@dataclass
class Verdict:
    """`matched` counts what was seen to be equal, and `rules` the steps in which each rule was needed."""

    matched: Counter = field(default_factory=Counter)
    rules: Counter = field(default_factory=Counter)
    unexplained: list = field(default_factory=list)


def judge(scenario, ours, theirs):
    verdict = Verdict()
    for number, traces in enumerate(zip(ours, theirs, strict=True)):
        step = Step(*traces, scenario, ours[:number])
        found = step.differences()
        for name, rewrite in REWRITES.items():
            if found:
                rewrite(step)
                before, found = found, step.differences()
                verdict.rules[name] += set(before) != set(found)
        if found:
            if fork := next((name for name, fits in FORKS.items() if fits(step)), None):
                verdict.rules[fork] += 1
            else:
                verdict.unexplained = found
            return verdict
        verdict.matched.update(steps=1, messages=len(step.ours["stream"]), requests=len(step.requests()))
    verdict.matched["scenarios"] += 1
    return verdict

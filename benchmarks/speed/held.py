"""The ratios that greenroom has met, and must go on meeting. Raise one when a change has earned it.

Take it from a quiet machine. A busy one flatters whichever side makes fewer commits.

A name is that of a row's figure, and then of its side if it has another. A figure of a peer's or of the last
release's stands for how many times better greenroom is.
"""

from typing import NamedTuple

# By how much a figure may pass its bound before that is a miss.
CPU = 1.25
CLOCK = 1.5  # with disks, other processes or a single sample in it
EXACT = 1.05  # sizes and counts


class Bound(NamedTuple):
    is_least: bool
    value: float
    margin: float

    def __str__(self):
        return f"at {'least' if self.is_least else 'most'} {self.value:g}"

    def allows(self, found):
        return found >= self.value / self.margin if self.is_least else found <= self.value * self.margin


def at_least(value, margin=CPU):
    return Bound(True, value, margin)


def at_most(value, margin=CPU):
    return Bound(False, value, margin)


def on_both_stores(**bounds):
    return {f"{store}_{name}": bound for store in ("sqlite", "postgres") for name, bound in bounds.items()}


FLAT = at_most(1.25)

HELD = {
    "request": {"cpu, AutoGen": at_least(25)},  # pykka's time doubles with how its threads are scheduled
    "callers": {"cpu, AutoGen": at_least(11)},
    "topic": {"cpu, AutoGen": at_least(12), "cpu, pykka": at_least(1.3, CLOCK), "cpu, xoscar": at_least(2.5)},
    "turn": {"cpu, AutoGen": at_least(9), "cpu, LangGraph": at_least(5)},
    "history": {"cpu, AutoGen": at_least(6)},
    "teams": {"megabytes, AutoGen": at_least(1.65, EXACT)},
    "import": {"cpu, AutoGen": at_least(1.4)},
    "journal": {"cpu, LangGraph": at_least(1.7, CLOCK), "megabytes, LangGraph": at_least(3.9, EXACT)},
    "crowd": {
        "stall, LangGraph": at_least(0.5, CLOCK),
        "stall, bare": at_most(100, CLOCK),
        "commits_a_turn": at_most(1, EXACT),
    },
    "durable": {
        "one, Restate": at_least(2.3, CLOCK),
        "one, DBOS": at_least(4.9, CLOCK),
        "hundred, Restate": at_least(2.3, CLOCK),
        "hundred, DBOS": at_least(12, CLOCK),
    },
    "cluster": {"pipelined, AutoGen": at_least(1, CLOCK)},
    "durable-sqlite": {
        "one, greenroom 0.2.0": at_least(1.1, CLOCK),
        "hundred, greenroom 0.2.0": at_least(1.3, CLOCK),
    },
    "served": {
        "conversation, greenroom 0.2.0": at_least(1.8, CLOCK),
        "token, greenroom 0.2.0": at_least(1.5, CLOCK),
    },
    "inbox": {"seconds, greenroom 0.2.0": at_least(8, CLOCK)},
    "prune": {"seconds, greenroom 0.2.0": at_least(8, CLOCK)},
    "hot-actor": on_both_stores(fifty=at_least(4, CLOCK)),
    "backlog": {
        "rate, SQLite": at_least(0.5, CLOCK),
        "rate, PostgreSQL, analyzed while empty": at_least(0.5, CLOCK),
    },
    "hosted": on_both_stores(short=at_most(2.5), middling=at_most(2.5), long=at_most(2.3)),
    "tools": {"fifty": at_most(1.3)},
    "processes": on_both_stores(remote=at_most(3, CLOCK), publish=at_most(5, CLOCK), event=at_most(5, CLOCK)),
    "state": {f"{change}, {size} MB": at_most(3) for change in ("rows", "set") for size in (1, 10)},
    "typed": {"typed": at_most(1.2)},
    "replay": {"replaying": at_most(1)},
    "show": {"show": at_most(4)},
    "stored": on_both_stores(start=at_most(1.25, CLOCK), idle=at_most(1.25, CLOCK)),
    "waiting": on_both_stores(idle=at_most(1.25, CLOCK), tasks=at_most(1, EXACT)),
    "fleet": on_both_stores(where=at_most(2, CLOCK), stuck=at_most(2, CLOCK), inbox=at_most(2, CLOCK)),
    "long-call": {"child": at_most(1.5, CLOCK)},
    "long-actor": {"cpu": at_most(1.6)},
    "long-turn": {"cpu": FLAT},
    "selector": {"cpu": at_most(1.5)},
    "remote": {"cpu": at_most(1.5)},
    "long-journal": {"cpu": at_most(1.25, CLOCK), "bytes_a_turn": at_most(1, EXACT), "reopening": at_most(1)},
    "host": {"status": FLAT, "message": FLAT},
    "listing": {"cpu": FLAT},
    "subscriptions": {"cpu": FLAT, "adding": at_most(1)},
    "idle": {"bytes": at_most(600, EXACT)},
    "flood": {"megabytes": at_most(50, EXACT)},
    "service": {"faults": at_most(0)},
}


def bounds(bench, values):
    """In words, each bound on these values."""
    held = HELD.get(bench, {})
    return [f"held: {name} {held[name]}" for name in values if name in held]


def misses(bench, values, skipped):
    """By name, what is wrong. A bound with no figure is a miss too, unless its side was skipped."""
    found = {}
    for name, bound in HELD.get(bench, {}).items():
        if name in values and not bound.allows(values[name]):
            found[name] = f"{bench} has lost a ratio: {name} is {values[name]:.3g}, and is held {bound}"
        elif name not in values and name.partition(", ")[2] not in skipped:
            found[name] = f"{bench} has no figure for {name}, which is held"
    return found

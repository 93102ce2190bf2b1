"""The ratios that greenroom has met, and must go on meeting. Raise one when a change has earned it.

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


HELD = {}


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

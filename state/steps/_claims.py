"""Matches today's steps to recorded ones by what they are, and says which are still unclaimed.

A key is a path of scopes, then a digest of the step, then which of the equal ones it is. A lane is a
task. It matters only where equal calls are made by several tasks, which need not arrive in one order.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import Any

from ._log import EFFECTS, Entry, StepLog, ancestors

FIRST = "*"  # the lane of a task's first step, whose key names the lane from then on
UNNAMED = "model"  # a model call that no agent has put its name to
_WORD = re.compile(r"\w+")


class Claims:
    def __init__(self, log: StepLog) -> None:
        self.unclaimed = dict(log.entries)
        self._log = log
        self._by_stem: dict[str, list[Entry]] = {}
        for entry in log.entries.values():
            self._by_stem.setdefault(_stem(entry.key), []).append(entry)
        self.replies_inside: dict[str, list[Any]] = {}
        """For each step, what models replied within it."""
        for entry in log.entries.values():
            if entry.kind == "model" and entry.outcome and "value" in entry.outcome:
                for outer in filter(log.entries.__contains__, ancestors(entry.key)):
                    self.replies_inside.setdefault(outer, []).append(entry.outcome["value"])
        self._counts = Counter[str]()
        self._whole: set[str] = set()  # steps whose result is known, so that what is inside them is claimed
        self._open: set[str] = set()

    def scope_key(self, stem: str) -> str:
        number, self._counts[stem] = self._counts[stem], self._counts[stem] + 1
        return f"{stem}.{number}" if number else stem

    def step_key(self, stem: str, kind: str, lane: str) -> str:
        """The key of the recorded step that this one repeats, or else a new key."""
        equals = self.equals(stem)
        found = next((entry for entry in equals if entry.lane == lane), None)
        if found is None and equals and kind not in EFFECTS:
            found = equals[0]
        if found is not None:
            return self.claim(found.key)
        while (key := self.scope_key(stem)) in self._log.entries:
            pass
        return key

    def equals(self, key: str) -> list[Entry]:
        """The unclaimed steps that differ from this one only in lane or number."""
        return self._by_stem.get(_stem(key), [])

    def beside(self, key: str, kind: str, name: str) -> Iterator[Entry]:
        """The unclaimed steps of this kind and name in the same scope."""
        scope = key.rpartition("/")[0]
        for entry in self.unclaimed.values():
            if (entry.kind, entry.name, entry.key.rpartition("/")[0]) == (kind, name, scope):
                yield entry

    def claim(self, key: str) -> str:
        if entry := self.unclaimed.pop(key, None):
            self.equals(key).remove(entry)
        return key

    def claim_inside(self, key: str) -> None:
        if self.unclaimed:
            self._whole.add(key)

    def open(self, key: str) -> None:
        if self.unclaimed:
            self._open.add(key)

    def close(self, key: str) -> None:
        self._open.discard(key)

    def left_over(self) -> list[Entry]:
        if self._whole:
            for key in [key for key in self.unclaimed if not self._whole.isdisjoint(ancestors(key))]:
                self.claim(key)
            self._whole.clear()
        return list(self.unclaimed.values())

    def in_the_way(self, key: str) -> list[Entry]:
        """The effects and answers that the code has passed by on its way to this step.

        One in a scope that runs beside it may yet be claimed, and so may one inside it or after it.
        """
        if not self.unclaimed:
            return []
        around, own = set(ancestors(key)), self._log.entries.get(key)
        later = set(dropwhile(key.__ne__, self._log.entries)) if own and own.effect_key else set()
        return [
            entry
            for entry in self.left_over()
            if entry.is_binding
            and entry.key not in later
            and not entry.key.startswith(f"{key}/")
            and next((outer for outer in ancestors(entry.key) if outer in self._open), key) in around | {key}
        ]


def digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def glimpse(request: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
    """Enough of a request to a model to know it again: its shape, and its first and last messages."""
    shape = [bool(request.get("tools")), bool(request.get("json_output"))]
    ends = [str(each.get("content")) for each in (*messages[:1], *messages[-1:])]
    return {"shape": shape, "ends": ends, "tools": request.get("tools", [])[:]}


def is_reworded(recorded: Mapping[str, Any], today: Mapping[str, Any]) -> bool:
    """Whether two glimpses are of one call whose prompt was edited, not of two different calls."""
    if recorded["shape"] != today["shape"]:
        return False
    for before, now in zip(recorded["ends"], today["ends"], strict=False):
        old, new = set(_WORD.findall(before)), set(_WORD.findall(now))
        if 2 * len(old & new) < max(len(old), len(new)):
            return False
    return True


def _stem(key: str) -> str:
    scope, _, last = key.rpartition("/")
    return f"{scope}/{last.partition('.')[0]}"

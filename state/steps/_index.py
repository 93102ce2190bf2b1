"""Matches today's steps to recorded ones by what they are, and says which are still unclaimed.

A key is a path of scopes, then a hash of the call, then which of the equal calls it is. So a call that is
added or dropped moves no other call's key. Where several tasks make equal calls, they need not arrive in one
order, and each is known by the key of its first effect.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile
from typing import Any, Literal, Protocol

from ._log import EFFECTS, Call, Entry, StepLog, ancestors

NEW_TASK = "*"  # a task until its first effect, whose key names it from then on
THE_CALL = "call"  # the key of the one step that a model asked for, in its scope

_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode  # `dumps` would make one for each call

Feature = Literal[
    "agent scopes",
    "choice",
    "hidden usage",
    "lookup",
    "mcp reads",
    "memory writes",
    "message",
    "nested runs",
    "order",
    "overrides",
    "refusals",
    "saved fields",
    "starts",
    "tasks by effect",
    "tool messages by call",
    "whole values",
    "workflows",
]
"""What a format may lack. A turn keeps to the format in which it began, or its code would depart from it."""


class Place(Protocol):
    """A scope, as one task sees it."""

    key: str
    task: str

    def take_call(self) -> bool: ...


class StepIndex:
    def __init__(self, log: StepLog, lacks: frozenset[Feature] = frozenset()) -> None:
        self.log, self.lacks = log, lacks
        self.unclaimed = dict(log.entries)
        self._equals: dict[str, dict[str, Entry]] = {}  # the unclaimed, by the hash of their call
        for entry in log.entries.values():
            self._equals.setdefault(_call_hash(entry.key), {})[entry.key] = entry
        self._counts: dict[str, int] = {}
        self._whole: dict[str, None] = {}  # steps whose result is known, so that all inside them is claimed
        self._open: dict[str, None] = {}

    # Keys

    def place(self, call: Call, scope: Place, known_by: Any, *, is_call: bool) -> None:
        """Give a call the key of the recorded step that it repeats, or else a new one.

        With `is_call` it is the call that a model asked for, whatever has become of its tool.
        """
        if is_call and scope.take_call():
            call.key = f"{scope.key}/{THE_CALL}"
        else:
            hashed = _digest_of_names(known_by) if known_by[2] is None else digest(known_by)
            call.key, call.task = f"{scope.key}/{hashed}", scope.task
        if self.unclaimed and (found := self._repeated_by(call)):
            call.key = self.claim(found.key)
        else:
            call_hash = call.key
            while (key := self._numbered(call_hash)) in self.log.entries:
                pass
            call.key = key

    def _repeated_by(self, call: Call) -> Entry | None:
        own = next((entry for entry in self.equals(call) if entry.task == call.task), None)
        return own if own or call.kind in EFFECTS else next(self.equals(call), None)

    def scope_key(self, parent: Place, of: Any) -> str:
        hashed = (_digest_of_names if type(of) is str else digest)(
            of, "" if parent.task == NEW_TASK else parent.task
        )
        return self._numbered(f"{parent.key}/{hashed}")

    def task_key(self, parent: Place) -> str:
        return NEW_TASK

    def new_effect_key(self, call: Call) -> str:
        """A step within another has the same key on each try of that one."""
        if call.key.count("/") > 1 and (outer := self.log.around(call.key)):
            place = f"{outer.effect_key}{call.key.removeprefix(outer.key)}"
            return hashlib.blake2b(place.encode(), digest_size=16).hexdigest()
        return os.urandom(16).hex()

    def request_id(self, call: Call) -> str | None:
        """The id of a request for input, unless that is the step's idempotency key."""
        return None

    def difference(self, call: Call, entry: Entry) -> str | None:
        """How a call departs from the entry that has its key. Here, an equal key means an equal call."""
        return None

    def may_run_in_tasks(self, *calls: Call) -> bool:
        """Whether these calls may be reached in any order."""
        return any(call.in_task for call in calls)

    def has_later_equal(self, key: str) -> bool:
        call_hash = _call_hash(key)
        return f"{call_hash}.{int(key.removeprefix(call_hash)[1:] or 0) + 1}" in self.log.entries

    def _numbered(self, call_hash: str) -> str:
        number = self._counts.get(call_hash, 0)
        self._counts[call_hash] = number + 1
        return f"{call_hash}.{number}" if number else call_hash

    # What is unclaimed

    def equals(self, call: Call) -> Iterator[Entry]:
        """The unclaimed steps that differ from this one only in their task or their number."""
        return filter(call.has_fingerprint_of, self._equals.get(_call_hash(call.key), {}).values())

    def beside(self, call: Call) -> Iterator[Entry]:
        """The unclaimed steps of this one's kind and name in its scope."""
        wanted = call.kind, call.name, call.key.rpartition("/")[0]
        return (e for e in self.unclaimed.values() if (e.kind, e.name, e.key.rpartition("/")[0]) == wanted)

    def claim(self, key: str) -> str:
        if self.unclaimed.pop(key, None):
            del self._equals[_call_hash(key)][key]
        return key

    def claim_inside(self, key: str) -> None:
        if self.unclaimed:
            self._whole[key] = None

    def left_over(self) -> list[Entry]:
        if self._whole:
            for key in [key for key in self.unclaimed if not self._whole.keys().isdisjoint(ancestors(key))]:
                self.claim(key)
            self._whole.clear()
        return list(self.unclaimed.values())

    # Where the code stands

    def open(self, scope_key: str) -> None:
        if self.unclaimed:
            self._open[scope_key] = None

    def close(self, scope_key: str) -> None:
        self._open.pop(scope_key, None)

    def runs_beside(self, other: str, key: str) -> bool:
        """Whether `other` lies in a scope that still runs beside the step `key`, and so may yet come."""
        nearest = next((outer for outer in ancestors(other) if outer in self._open), key)
        return not f"{key}/".startswith(f"{nearest}/")

    def skipped_effects(self, key: str) -> list[Entry]:
        """The recorded effects and answers that this run should have reached before the step `key`.

        Say the record holds charge(), and new code calls email() first. The new code may never call charge(),
        so email() must not start. Effects inside this step, after it, or in a scope that runs beside it do
        not count, since the run may yet reach them.
        """
        if not self.unclaimed:
            return []
        own = self.log.entries.get(key)
        later = set(dropwhile(key.__ne__, self.log.entries)) if own and own.effect_key else set()
        return [
            entry
            for entry in self.left_over()
            if entry.is_binding
            and entry.key not in later
            and not entry.key.startswith(f"{key}/")
            and not self.runs_beside(entry.key, key)
        ]


def digest(*parts: Any) -> str:
    return hashlib.blake2b(_to_json(parts).encode(), digest_size=6).hexdigest()


_digest_of_names = lru_cache(1024)(digest)  # each turn asks for those of its agent and its model call


def _call_hash(key: str) -> str:
    scope, _, last = key.rpartition("/")
    return f"{scope}/{last.partition('.')[0]}"

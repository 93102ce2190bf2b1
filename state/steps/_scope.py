"""Where in a turn the running code stands, which gives each step a key that survives a restart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, ClassVar

from greenroom.runtime._internal import current_scope

from ._claims import FIRST, digest
from ._recorder import Call, Recorder

_probe: ContextVar[None] = ContextVar("probe")
_THE_CALL = "call"  # the key of the one step that a model asked for, in its scope


class Scope:
    """A part of a turn, such as a participant's or a tool call's. Use it once, with `with`.

    With no recorder it only marks the code as part of a turn, and may carry an idempotency key.
    """

    __slots__ = (
        "_count",
        "_failures",
        "_is_member",
        "_mark",
        "_origin",
        "_parent",
        "_restore",
        "actor",
        "awaits_call",
        "effect_key",
        "in_task",
        "key",
        "lane",
        "recorder",
    )

    outbox: ClassVar[Any]
    """Makes steps of the messages that leave the turn."""

    def __init__(
        self, recorder: Recorder | None, key: str = "", actor: str = "", effect_key: str | None = None
    ) -> None:
        self.recorder, self.key, self.actor, self.effect_key = recorder, key, actor, effect_key
        self.lane, self.awaits_call, self.in_task = "", False, False
        self._origin: Scope | None = None  # for a task's copy, the scope whose code started the task
        self._parent: Scope | None = None
        self._failures: list[Call] = []
        self._count, self._is_member = 0, False

    def __enter__(self) -> None:
        if self.recorder is not None:
            self.recorder.claims.open(self.key)
        self._restore: Token[Any] = current_scope.set(self)
        self._mark = _probe.set(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current_scope.reset(self._restore)
        if self.recorder is not None:
            if self._is_member and isinstance(error, Exception):
                self.recorder.failed_in.append((error, self.key))
            self.close()

    @contextmanager
    def part(self) -> Iterator[None]:
        """Enter for one part of a streamed call. `close` ends the scope."""
        self.__enter__()
        try:
            yield
        finally:
            current_scope.reset(self._restore)

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.claims.close(self.key)
            self.recorder.wake()
        while self._parent is not None and self._failures:
            self._parent.hold(self._failures.pop(0))

    @staticmethod
    def current() -> Scope | None:
        """The scope of the running code, or None if nothing is being recorded."""
        scope: Scope | None = current_scope.get()
        return None if scope is None or scope.recorder is None or scope.recorder.closed else scope

    @staticmethod
    def is_positional() -> bool:
        """Whether the running turn or handler keeps to the steps that release 0.1.0 recorded."""
        scope = Scope.current()
        return bool(scope and scope.recorder and scope.recorder.positional)

    @staticmethod
    def announce(name: str, input: Any) -> None:
        """Call this before an effect that can be no step."""
        if (scope := Scope.current()) and scope.recorder:
            scope.recorder.unrecorded(Call(scope.key, scope.actor, "step", name, input))

    @staticmethod
    def child(name: str | None = None, *, of: Any = None) -> Scope:
        """A scope within the current one: a participant's, or else one that is known by what it is `of`."""
        outer = Scope.current()
        if outer is None or outer.recorder is None:
            around = current_scope.get()
            return Scope(None, effect_key=around and around.effect_key)
        parent = outer.carry_on()
        if name is not None:
            key, actor = f"{parent.key}/{name}", f"{parent.actor}/{name}".removeprefix("/")
        elif outer.recorder.positional:
            key, actor = parent.next_position(), parent.actor
        else:
            lane = "" if parent.lane == FIRST else parent.lane
            key = outer.recorder.claims.scope_key(f"{parent.key}/{digest(of, lane)}")
            actor = parent.actor
            parent.name_lane(key)
        scope = parent.inside(key, parent.effect_key)
        scope.actor, scope._is_member = actor, name is not None
        outer.recorder.claims.open(key)  # already, since the scopes beside it may start first
        return scope

    @staticmethod
    def of_call(name: str, arguments: str) -> Scope:
        """The scope of a call that a model asked for, whose step is known whatever becomes of its tool."""
        scope = Scope.child(of=[name, arguments])
        scope.awaits_call = True
        return scope

    @property
    def has_result(self) -> bool:
        """For the scope of a model's call, whether its result is on record."""
        entry = self.recorder and self.recorder.log.entries.get(f"{self.key}/{_THE_CALL}")
        return bool(entry and entry.outcome)

    def inside(self, key: str, effect_key: str | None) -> Scope:
        scope = Scope(self.recorder, key, self.actor, effect_key)
        scope._parent, scope.in_task = self, self.in_task
        return scope

    def carry_on(self) -> Scope:
        """This task's own view of the scope. Its code is going on, so the failures that it has met stand."""
        scope = self._in_this_task()
        while scope._failures and scope.recorder:
            scope.recorder.confirm(scope._failures.pop(0))
        return scope

    def hold(self, failure: Call) -> None:
        """Keep a step's failure until this task goes on, or the one that started it."""
        self._failures.append(failure)
        if self._origin is not None:
            self._origin.hold(failure)

    def stem(self, identity: Any, *, is_call: bool) -> str:
        origin = self._origin or self
        if is_call and origin.awaits_call:
            origin.awaits_call = False
            return f"{self.key}/{_THE_CALL}"
        return f"{self.key}/{digest(identity)}"

    def name_lane(self, key: str) -> None:
        if self.lane == FIRST:
            self.lane = key.rpartition("/")[2]

    def next_position(self) -> str:
        position, self._count = self._count, self._count + 1
        if self.lane:
            # A task's first step has the key it would have had with no task, as in `wait_for(step(...))`.
            return f"{self.lane}~{position}" if position else self.lane
        return f"{self.key}/{position}"

    def _in_this_task(self) -> Scope:
        scope = self
        try:
            _probe.reset(self._mark)
        except ValueError:  # a token resets only in the context that made it
            scope = Scope(self.recorder, self.key, self.actor, self.effect_key)
            scope._origin, scope.in_task = self, True
            scope.lane = self.next_position() if self.recorder and self.recorder.positional else FIRST
            current_scope.set(scope)
        scope._mark = _probe.set(None)
        return scope

"""Where in a conversation the running code stands, which gives each step a key that survives a restart."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, Token
from typing import Any

Recorder = Any  # a scope only carries it

_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
_probe: ContextVar[None] = ContextVar("probe")
_OUTSIDE = nullcontext()


class Scope:
    """A path such as `3/writer/1`, under which steps are numbered as they are called."""

    __slots__ = ("_count", "_mark", "_restore", "_stem", "actor", "key", "recorder")

    def __init__(self, recorder: Recorder | None, key: str = "", actor: str = "", stem: str = "") -> None:
        self.recorder, self.key, self.actor = recorder, key, actor
        self._stem, self._count = stem, 0

    def __enter__(self) -> None:
        self._restore: Token[Scope | None] = _current.set(self)
        self._mark = _probe.set(None)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._restore)

    @staticmethod
    def current() -> Scope | None:
        """The scope of the running code, or None if nothing is being recorded."""
        scope = _current.get()
        if scope is None or scope.recorder is None or scope.recorder.closed:
            return None
        try:
            _probe.reset(scope._mark)
        except ValueError:
            # A token resets only in the context that made it, so this is a task that the scope's
            # code started. It counts on its own: its keys must not depend on its siblings' speed.
            scope = Scope(scope.recorder, scope.key, scope.actor, stem=scope.next_key())
            _current.set(scope)
        scope._mark = _probe.set(None)
        return scope

    @staticmethod
    def child(name: str | None = None) -> AbstractContextManager[None]:
        """A scope within the current one: a participant's, or with no name, the next position's."""
        parent = Scope.current()
        if parent is None:
            return _OUTSIDE
        if name is None:
            return Scope(parent.recorder, parent.next_key(), parent.actor)
        return Scope(parent.recorder, f"{parent.key}/{name}", f"{parent.actor}/{name}".removeprefix("/"))

    def next_key(self) -> str:
        position, self._count = self._count, self._count + 1
        if self._stem:
            # A task's first step has the key it would have had with no task, as in `wait_for(step(...))`.
            return f"{self._stem}~{position}" if position else self._stem
        return f"{self.key}/{position}"

"""Timers that live as long as their runtime runs."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from .._cancellation import CancellationToken
from .._errors import OperationCancelled
from .._ids import AgentId
from .._schedules import Clock, When, is_same_message
from .._support._event_loop import detach, threadsafe
from ._actor import current

Action = Callable[[], Awaitable[None]]


class _Named(NamedTuple):
    timer: CancellationToken
    when: When
    message: Any


class Timers:
    __slots__ = ("_by_key", "_clock", "_named", "_pending")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._pending: dict[CancellationToken, anyio.CancelScope] = {}  # each scope ends when it is due
        self._by_key: dict[str | None, CancellationToken] = {}
        self._named: dict[tuple[AgentId, str], _Named] = {}

    def __len__(self) -> int:
        return sum(not timer.is_cancelled() for timer in self._pending)

    def start(self, delay: float, action: Action, key: str | None = None) -> CancellationToken:
        timer, scope = CancellationToken(), anyio.CancelScope(deadline=anyio.current_time() + delay)

        async def fire() -> None:
            current.set(None)  # a new chain: whoever set the timer is not waiting for it
            try:
                with scope:
                    timer.add_callback(threadsafe(scope.cancel))
                    await anyio.sleep_forever()
            finally:
                self._pending.pop(timer, None)
                self._by_key.pop(key, None)
            if not timer.is_cancelled():
                with suppress(OperationCancelled):  # as asyncio ignores a task that is cancelled
                    await action()

        detach(fire)
        self._pending[timer], self._by_key[key] = scope, timer
        return timer

    def find(self, key: str) -> CancellationToken:
        """One that has fired, or is another process's, has a token that does nothing."""
        return self._by_key.get(key) or CancellationToken()

    def set(self, recipient: AgentId, name: str, when: When | None, message: Any, action: Action) -> None:
        """Replace a recipient's timer of this name, unless it recurs just so. With no `when`, remove it."""
        earlier = self._named.get((recipient, name))
        if not (earlier and earlier.when.recurs_as(when) and is_same_message(earlier.message, message)):
            self._replace((recipient, name), when, message, action)

    def _replace(self, key: tuple[AgentId, str], when: When | None, message: Any, action: Action) -> None:
        if earlier := self._named.pop(key, None):
            earlier.timer.cancel()
        if when is None:
            return

        async def fire() -> None:
            try:
                await action()
            finally:
                # Only now, so that times which pass during a slow handler do not pile up behind it.
                if self._named.get(key) is named:
                    self._replace(key, when.next(self._clock.horizon()), message, action)

        timer = self.start(max(when.due - self._clock.now(), 0), fire)
        named = self._named[key] = _Named(timer, when, message)

    def seconds_to_next(self) -> float:
        deadlines = (scope.deadline for timer, scope in self._pending.items() if not timer.is_cancelled())
        return min(deadlines, default=math.inf) - anyio.current_time()

    async def advance(self, seconds: float) -> None:
        """Bring every timer nearer, and wait until those that are then due have fired."""
        for scope in self._pending.values():
            scope.deadline -= seconds
        now = anyio.current_time()
        due = [timer for timer, scope in self._pending.items() if scope.deadline <= now]
        while any(timer in self._pending for timer in due):
            await anyio.lowlevel.checkpoint()

    def cancel_all(self) -> None:
        self._named.clear()
        while self._pending:
            self._pending.popitem()[0].cancel()

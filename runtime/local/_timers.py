"""Timers that live as long as their runtime runs."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from .._cancellation import CancellationToken
from .._errors import OperationCancelled
from .._support._event_loop import detach, threadsafe
from ._actor import current


class Timers:
    __slots__ = ("_pending",)

    def __init__(self) -> None:
        self._pending: set[CancellationToken] = set()

    def __len__(self) -> int:
        return sum(not timer.is_cancelled() for timer in self._pending)

    def start(self, delay: float, action: Callable[[], Awaitable[None]]) -> CancellationToken:
        timer, deadline = CancellationToken(), anyio.current_time() + delay

        async def fire() -> None:
            current.set(None)  # a new chain: whoever set the timer is not waiting for it
            try:
                with anyio.CancelScope() as scope:
                    timer.add_callback(threadsafe(scope.cancel))
                    await anyio.sleep_until(deadline)
            finally:
                self._pending.discard(timer)
            if not timer.is_cancelled():
                with suppress(OperationCancelled):  # as asyncio ignores a task that is cancelled
                    await action()

        detach(fire)
        self._pending.add(timer)
        return timer

    def cancel_all(self) -> None:
        while self._pending:
            self._pending.pop().cancel()

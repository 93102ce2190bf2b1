"""The event loop of `serve`. It is uvloop's, on which a streamed token costs a quarter less."""

from asyncio import TimerHandle
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any
from weakref import ref

from greenroom.runtime import needs_extra

with needs_extra("service"):
    import uvloop


class _Timer(partial[object]):
    """A timer's callback. The loop lets go of it once it has run or is cancelled."""

    __slots__ = ("_context", "due")

    due: float
    _context: Context

    def when(self) -> float:
        return self.due

    def cancelled(self) -> bool:
        return False


class ServingLoop(uvloop.Loop):
    """It lists its timers in `_scheduled`, as asyncio's own loops do.

    A handler that waits looks there for tasks of its own that only sleep for a moment, and may have a step
    to make yet. Without the list it would come to rest under them, and so behave differently when served.
    """

    def __init__(self) -> None:
        super().__init__()
        self._timers: set[ref[_Timer]] = set()

    @property
    def _scheduled(self) -> list[_Timer]:
        return [timer for each in self._timers.copy() if (timer := each())]

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> TimerHandle:
        """`call_at` comes here too."""
        timer = _Timer(callback, *args)
        timer.due, timer._context = self.time() + delay, copy_context() if context is None else context
        self._timers.add(ref(timer, self._timers.discard))
        return super().call_later(delay, timer, context=timer._context)

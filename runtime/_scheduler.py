"""Runs handlers on reused tasks, without starving the event loop.

A task costs several times as much as a typical handler. So one worker runs ready messages back to back,
and more are started only when a handler suspends. Workers end when nothing is ready.
"""

import math
import types
from asyncio import _get_running_loop
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

import anyio

from ._backend import WorkerTask, call_unless_exiting, start_worker
from ._mailbox import Delivery

_SLICE = 0.001  # seconds of work between turns of the event loop
_MAX_NESTING = 12  # requests run on top of their caller's stack


class Scheduler:
    def __init__(self, handle: Callable[[Delivery], Coroutine[Any, Any, None]]) -> None:
        self.ready: deque[Delivery] = deque()
        self.slice_end = 0.0
        self._handle = handle
        self._allowance = 0.0  # how many more messages may start
        self._spares: list[WorkerTask] = []  # free workers, which the loop starts on its next turn
        self._nesting = 0

    def allow(self, count: float = math.inf) -> None:
        """Let `count` messages start from now on."""
        self._allowance = count
        self.wake()

    def wake(self) -> None:
        """See to it that what is ready will run."""
        if self.ready and self._allowance:
            if self._spares and self._spares[-1].loop is not _get_running_loop():
                self._spares.clear()  # their loop stopped before it started them
            if not self._spares:
                self._hire()

    def run_now(self) -> bool:
        """Run what is ready without a turn of the loop, as far as that is possible.

        Returns whether a handler cancelled the calling task, which must then take a checkpoint.
        """
        self.wake()
        if not (self.ready and self._spares and self._spares[-1].can_run_early):
            return False
        if self._nesting == _MAX_NESTING:
            return False
        self._nesting += 1
        try:
            return self._spares.pop().run_early()
        finally:
            self._nesting -= 1

    async def give_way(self) -> None:
        """Let the event loop take a turn. For a sender to call once `slice_end` has passed."""
        slice_end = self.slice_end
        await anyio.lowlevel.checkpoint()
        self._renew(slice_end)

    async def until_taken(self) -> None:
        """Wait until workers have started as many of the ready messages as a finite allowance lets them."""
        await anyio.lowlevel.checkpoint()
        while self.ready and 0 < self._allowance < math.inf:
            await anyio.lowlevel.checkpoint()

    def _renew(self, old_slice_end: float) -> None:
        # Only the first to wake in a turn starts a new slice, or many tasks would each take one.
        if self.slice_end == old_slice_end:
            self.slice_end = monotonic() + _SLICE

    def _hire(self) -> None:
        self._spares.append(start_worker(self._work, partial(self._on_start, self.slice_end)))

    def _on_start(self, slice_end: float, worker: WorkerTask) -> None:
        self._renew(slice_end)
        if worker in self._spares:
            self._spares.remove(worker)

    async def _work(self, worker: WorkerTask) -> None:
        ready = self.ready
        try:
            # One scope serves many messages. To cancel one is to cancel the scope, and retire the worker.
            with anyio.CancelScope() as scope:
                while True:
                    while ready and self._allowance:
                        delivery = ready.popleft()
                        if delivery.done:
                            continue
                        self._allowance -= 1
                        delivery.scope = scope
                        context, handler = delivery.context, self._handle(delivery)
                        signal = context.run(next, handler.__await__(), _RETURNED)
                        if signal is not _RETURNED:
                            await self._see_through(handler, context, signal)
                        if delivery.cancelled_with or worker.cancelling():
                            return
                        if monotonic() > self.slice_end:
                            break
                    if worker.started:
                        return
                    delivery = context = handler = None  # type: ignore[assignment]
                    self._spares.append(worker)
                    await _park()
        finally:
            if not worker.cancelling():
                self.wake()
            elif ready:
                call_unless_exiting(self.wake)

    @types.coroutine
    def _see_through(
        self, handler: Coroutine[Any, Any, None], context: Context, signal: Any
    ) -> Generator[Any, Any, None]:
        """Await a handler that has suspended with `signal`, running each of its steps in `context`."""
        step: Callable[[Any], Any]
        while True:
            # Two for one, so that a burst of slow handlers is under way within a few turns of the loop.
            if self.ready and self._allowance:
                for _ in range(min(2, len(self.ready) - len(self._spares))):
                    self._hire()
            try:
                step, value = handler.send, (yield signal)
            except BaseException as error:
                step, value = handler.throw, error
            try:
                signal = context.run(step, value)
            except StopIteration:
                return
            finally:
                del value


_RETURNED = object()


@types.coroutine
def _park() -> Generator[None, None, None]:
    """Suspend until the next `run_early`, or until the event loop starts the task."""
    yield

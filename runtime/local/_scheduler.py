"""Runs handlers on reused tasks, without starving the event loop.

A task costs several times as much as a typical handler. So one worker runs ready messages back to back,
and more are started only when a handler suspends. Workers end when nothing is ready.
"""

import math
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

import anyio

from .._support._event_loop import HandlerTask, Loop, cancel_scope, current_loop
from ._mailbox import Envelope

_SLICE = 0.002  # seconds of work between turns of the event loop
_MAX_NESTING = 12  # requests run on top of their caller's stack


class Scheduler:
    def __init__(self, handle: Callable[[Envelope[Any]], Coroutine[Any, Any, None]]) -> None:
        self.ready: deque[Envelope[Any]] = deque()
        self.slice_end = 0.0
        self._handle = handle
        self._allowance = 0.0  # how many more messages may start
        self._free_workers: list[HandlerTask] = []  # free workers, which the loop starts on its next turn
        self._busy_workers = 0
        self._loop: Loop | None = None  # while there are workers
        self._nesting = 0

    def loop(self) -> Loop:
        if self._loop is not None:
            if self._loop.is_running():
                return self._loop
            self._loop, self._busy_workers = None, 0  # it stopped without ending them
            self._free_workers.clear()
        return current_loop()

    def allow(self, count: float = math.inf) -> None:
        """Let `count` messages start from now on."""
        self._allowance = count
        with suppress(anyio.NoEventLoopError):  # then the next sender or waiter wakes it
            self.wake()

    @property
    def is_unlimited(self) -> bool:
        return self._allowance == math.inf

    def wake(self) -> None:
        """See to it that what is ready will run."""
        if self.ready and self._allowance:
            loop = self.loop()
            if not self._free_workers:
                self._start_worker(loop)

    def drop_done(self) -> None:
        """After a stop, no worker comes for the messages that it has refused."""
        waiting = [envelope for envelope in self.ready if not envelope.done]
        self.ready.clear()
        self.ready += waiting

    def run_now(self) -> bool:
        """Run what is ready without a turn of the loop, as far as that is possible.

        Returns whether a handler cancelled the calling task, which must then take a checkpoint.
        """
        if not (workers := self._free_workers):
            self.wake()
        if not (self.ready and workers and self._nesting < _MAX_NESTING):
            return False
        if (run_early := workers[-1].run_early) is None:
            return False
        workers.pop()
        self._nesting += 1
        try:
            return run_early()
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

    def _start_worker(self, loop: Loop) -> None:
        self._free_workers.append(loop.start_worker(self._work, partial(self._on_start, self.slice_end)))
        self._loop = loop

    def _on_start(self, slice_end: float, worker: HandlerTask) -> None:
        self._renew(slice_end)
        if worker in self._free_workers:
            self._free_workers.remove(worker)
        self._release_loop()

    def _release_loop(self) -> None:
        if not (self._free_workers or self._busy_workers):
            self._loop = None

    async def _work(self, worker: HandlerTask) -> None:
        ready, handle, is_cancelled = self.ready, self._handle, worker.cancelling
        loop = self._loop = self.loop()
        self._busy_workers += 1
        try:
            # One scope serves many messages. To cancel one is to cancel the scope, and retire the worker.
            with cancel_scope() as scope:
                while True:
                    has_replied = False
                    while ready and self._allowance:
                        envelope = ready.popleft()
                        if envelope.done:
                            continue
                        self._allowance -= 1
                        envelope.scope = scope
                        envelope.started = self.slice_end  # within a slice of now, and cheaper to read
                        context, handler = envelope.context, handle(envelope)
                        signal = context.run(next, handler.__await__(), _RETURNED)
                        if signal is not _RETURNED:
                            await self._drive(handler, context, signal)
                            has_replied = envelope.ctx.is_rpc and not envelope.ctx.outlives_envelope
                        if envelope.cancelled_with is not None or is_cancelled():
                            return
                        if not ready or monotonic() > self.slice_end:
                            break
                    if worker.started:
                        # A caller that wakes on the loop's next turn often sends again, so one worker stays.
                        is_wanted = has_replied or (ready and self._allowance)
                        if not (is_wanted and worker.run_early) or self._free_workers:
                            return
                        worker.start_again(partial(self._on_start, self.slice_end))
                    envelope = context = handler = None  # type: ignore[assignment]
                    self._free_workers.append(worker)
                    await _PARK
        finally:
            if not is_cancelled():
                self.wake()
            elif ready:
                loop.call_unless_exiting(self.wake)
            worker.end()
            self._busy_workers -= 1
            self._release_loop()

    @types.coroutine
    def _drive(
        self, handler: Coroutine[Any, Any, None], context: Context, signal: Any
    ) -> Generator[Any, Any, None]:
        """Await a handler that has suspended with `signal`, running each of its steps in `context`."""
        # Two for one, so that a burst of slow handlers is under way within a few turns of the loop.
        if self.ready and self._allowance:
            for _ in range(min(2, len(self.ready) - len(self._free_workers))):
                self._start_worker(self.loop())
        while True:
            slice_end = self.slice_end
            try:
                step, value = _send, (yield signal)
            except BaseException as error:
                step, value = _throw, error
            self._renew(slice_end)  # the loop has just had a turn
            try:
                signal = context.run(step, handler, value)
            except StopIteration:
                return
            finally:
                del value
            self.wake()


_RETURNED = object()
# Not bound, since each handler that waits would hold two more objects for the collector to go over.
_send: Any = types.CoroutineType.send
_throw: Any = types.CoroutineType.throw


class _Park:
    """Suspends a worker until its next `run_early`, or until the event loop starts it."""

    __await__: Any = (None,).__iter__  # yields once, as `asyncio.sleep(0)` does


_PARK = _Park()

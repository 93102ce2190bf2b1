"""The queue for calls to a database. It shares round trips, and is the one place that retries."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from greenroom.runtime import detach
from greenroom.runtime._internal import Future, current_loop, find_metrics

from .._errors import StoreError
from ._errors import UnstorableError

T = TypeVar("T")
R = TypeVar("R")

Outcome = Sequence[Any] | BaseException
"""A result for each call of a batch, or why the batch failed."""
Runner = Callable[[Callable[[], Any], Callable[[Outcome], None]], None]
"""Starts a batch, and later gives its outcome to a callback on the event loop."""

MAX_WRITE_BYTES = 900_000_000  # both databases stop at about a gigabyte
_LARGEST_BATCH, _BYTES_A_BATCH = 256, 8_000_000
_WAKES_A_PASS = 32  # each caller then runs on, so to wake them all at once would stall the event loop
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class Retry(NamedTuple):
    """A call is tried for `timeout` seconds from when it was made, while its errors are from an outage."""

    timeout: float
    is_outage: Callable[[StoreError], bool]


class _Call(Future[Any], Generic[T]):
    __slots__ = ("key", "largest_batch", "made", "size", "value")

    def __init__(self, value: T, size: int, key: str | None) -> None:
        Future.__init__(self)
        self.value, self.size, self.key = value, size, key
        self.made, self.largest_batch = monotonic(), _LARGEST_BATCH


def run_in_task(batch: Callable[[], Awaitable[Sequence[Any]]], report: Callable[[Outcome], None]) -> None:
    async def run() -> None:
        outcome: Outcome
        try:
            outcome = await batch()
        except BaseException as error:
            outcome = error
        report(outcome)

    Context().run(detach, run)


class GroupCommit(Generic[T, R]):
    """Calls that arrive during a batch share the next one.

    `commit` does all of a batch or raises `StoreError`. It must be safe to repeat even if it only seemed to
    fail. A batch that fails is tried again in halves, so a bad write ends up alone.

    Callbacks drive it, since a task would add three passes of the event loop to each SQLite commit.
    """

    def __init__(self, commit: Callable[[list[T]], Any], retry: Retry, run: Runner = run_in_task) -> None:
        self._commit, self._retry, self._run = commit, retry, run
        self.labels: dict[str, str] | None = None
        """With these, the time of each call is a metric."""
        self._by_key: dict[str, deque[_Call[T]]] = {}
        self._ready: deque[_Call[T]] = deque()  # but for those that wait behind another of their key
        self._batch: list[_Call[T]] = []
        self._to_wake: deque[tuple[Future[R], Any, BaseException | None]] = deque()
        self._is_busy = False  # in a batch, or in the pause after one that failed
        self._is_closed = False
        self._drained: Future[None] | None = None
        self._pause = _SHORTEST_PAUSE

    def add(self, value: T, size: int = 0, key: str | None = None) -> Future[R]:
        """Calls under one `key` keep their order, even through an outage. Nothing withdraws a call."""
        call = _Call(value, size, key)
        if self._is_closed:
            call.end(error=StoreError("The store is closed"))
        elif size > MAX_WRITE_BYTES:
            problem = f"A write of {size:,} bytes is over the limit of {MAX_WRITE_BYTES:,}"
            call.end(error=UnstorableError(problem))
        elif key is not None and key in self._by_key:
            self._by_key[key].append(call)
        else:
            if key is not None:
                self._by_key[key] = deque()
            self._ready.append(call)
            if not self._is_busy:
                self._start()
        return call

    async def close(self) -> None:
        """Wait for the calls on their way, and those that their callbacks add. Then refuse others."""
        while self._is_busy or self._to_wake:
            self._drained = self._drained or Future()
            await self._drained.settled()
        self._is_closed = True

    def _start(self) -> None:
        self._is_busy = bool(self._ready)
        if self._is_busy:
            self._run(self._commit_batch, self._conclude)
        elif self._drained and not self._to_wake:
            drained, self._drained = self._drained, None
            drained.end()

    def _commit_batch(self) -> Any:
        """This may run in a thread. Until it has ended, the event loop only appends to `_ready`."""
        ready = self._ready
        batch = self._batch = [call := ready.popleft()]
        most, size = call.largest_batch, call.size
        while ready:
            if (call := ready[0]).largest_batch < most:
                most = call.largest_batch
            if len(batch) >= most or (size := size + call.size) > _BYTES_A_BATCH:
                break
            batch.append(ready.popleft())
        return self._commit([call.value for call in batch])

    def _conclude(self, outcome: Outcome) -> None:
        batch, self._batch = self._batch, []
        if not isinstance(outcome, BaseException):
            self._pause = _SHORTEST_PAUSE
            self._finish(batch, outcome)
        elif isinstance(outcome, UnstorableError) and len(batch) > 1:
            self._ready.extendleft(reversed(_halved(batch)))
        elif isinstance(outcome, StoreError) and self._retry.is_outage(outcome):
            self._ready.extend(_halved(batch))  # last, since a disk may have room for smaller writes
            self._fail_older(monotonic() - self._retry.timeout, outcome)
            if self._ready:
                Context().run(detach, self._start_after_pause)
                return
        else:
            self._fail(batch, outcome)
            if not isinstance(outcome, Exception):  # the event loop is ending
                self._fail_older(monotonic(), outcome)
        self._start()

    async def _start_after_pause(self) -> None:
        try:
            await anyio.sleep(self._pause)
        except BaseException as error:  # the event loop is ending
            self._fail_older(monotonic(), error)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._start()

    def _fail_older(self, limit: float, error: BaseException) -> None:
        while overdue := [call for call in self._ready if call.made <= limit]:
            self._ready = deque(call for call in self._ready if call.made > limit)
            self._fail(overdue, error)

    def _fail(self, calls: Sequence[_Call[T]], error: BaseException) -> None:
        self._finish(calls, [None] * len(calls), partial(_copy, error))

    def _finish(
        self, calls: Sequence[_Call[T]], results: Sequence[Any], error: Callable[[], StoreError] | None = None
    ) -> None:
        if self.labels and (metrics := find_metrics()):
            labels = self.labels | {"error.type": type(error()).__qualname__} if error else self.labels
            duration, now = metrics.histograms["greenroom.commit.duration"], monotonic()
            for call in calls:
                duration.record(now - call.made, labels)
        is_waking = bool(self._to_wake)
        for call, result in zip(calls, results, strict=True):
            self._to_wake.append((call, result, error and error()))
            if call.key is not None:
                if queue := self._by_key[call.key]:
                    self._ready.append(queue.popleft())
                else:
                    del self._by_key[call.key]
        if not is_waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for _ in range(min(_WAKES_A_PASS, len(self._to_wake))):
            future, result, error = self._to_wake[0]
            future.end(result, error)
            self._to_wake.popleft()
        if self._to_wake:
            current_loop().call_later(self._wake_some)
        elif not self._is_busy:
            self._start()


def _copy(error: BaseException) -> StoreError:
    """Each caller raises an error of its own."""
    copy = (type(error) if isinstance(error, StoreError) else StoreError)(
        str(error) or "The call was interrupted"
    )
    copy.__cause__ = error
    return copy


def _halved(batch: list[_Call[T]]) -> list[_Call[T]]:
    for call in batch:
        call.largest_batch = (len(batch) + 1) // 2
    return batch

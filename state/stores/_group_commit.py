"""The queue for calls to a database. It shares round trips, and is the one place that retries."""

from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from itertools import accumulate, islice
from operator import attrgetter
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from greenroom.runtime import detach
from greenroom.runtime._internal import Future, current_loop, find_metrics

from .._errors import StoreError
from ._errors import UnstorableError

T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound="Call[Any]")

Outcome = Sequence[Any] | BaseException
"""A result for each call of a batch, or why the batch failed."""
Runner = Callable[[Callable[[], Any], Callable[[Outcome], None]], None]
"""Starts a batch, and later gives its outcome to a callback on the event loop."""

MAX_WRITE_BYTES = 900_000_000  # both databases stop at about a gigabyte
_LARGEST_BATCH, _BYTES_A_BATCH = 256, 8_000_000
_WAKES_A_PASS = 32  # each caller then runs on, so to wake them all at once would stall the event loop
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_LARGEST, _SIZE = attrgetter("largest_batch"), attrgetter("size")


class Retry(NamedTuple):
    """A call is tried for `timeout` seconds from when it was made, while its errors are from an outage."""

    timeout: float
    is_outage: Callable[[StoreError], bool]


class Call(Future[R]):
    """One call to the database. A subclass holds what is asked, and may act on the answer before it ends."""

    size = 0
    key: str | None = None
    """Calls under one key keep their order, even through an outage."""
    largest_batch = _LARGEST_BATCH
    made: float

    def conclude(self, result: Any, error: BaseException | None) -> None:
        self.end(result, error)


class Query(Call[R], Generic[T, R]):
    """A call that asks about one value."""

    def __init__(self, value: T) -> None:
        Future.__init__(self)
        self.value = value


def run_in_task(batch: Callable[[], Awaitable[Sequence[Any]]], report: Callable[[Outcome], None]) -> None:
    async def run() -> None:
        outcome: Outcome
        try:
            outcome = await batch()
        except BaseException as error:
            outcome = error
        report(outcome)

    Context().run(detach, run)


class GroupCommit(Generic[C]):
    """Calls that arrive during a batch share the next one.

    `commit` does all of a batch or raises `StoreError`. It must be safe to repeat even if it only seemed to
    fail. A batch that fails is tried again in halves, so a bad write ends up alone.

    Callbacks drive it, since a task would add three passes of the event loop to each SQLite commit.
    """

    def __init__(self, commit: Callable[[list[C]], Any], retry: Retry, run: Runner = run_in_task) -> None:
        self._commit, self._retry, self._run = commit, retry, run
        self.labels: dict[str, str] | None = None
        """With these, the time of each call is a metric."""
        self._by_key: dict[str | None, deque[C]] = {}
        self._ready: deque[C] = deque()  # but for those that wait behind another of their key
        self._batch: list[C] = []
        self._to_wake: deque[tuple[C, Any, BaseException | None]] = deque()
        self._is_busy = False  # in a batch, or in the pause after one that failed
        self._is_closed = False
        self._drained: Future[None] | None = None
        self._pause = _SHORTEST_PAUSE

    def add(self, call: C) -> C:
        """Nothing withdraws a call."""
        call.made = monotonic()
        if self._is_closed:
            call.conclude(None, StoreError("The store is closed"))
        elif call.size > MAX_WRITE_BYTES:
            problem = f"A write of {call.size:,} bytes is over the limit of {MAX_WRITE_BYTES:,}"
            call.conclude(None, UnstorableError(problem))
        elif (key := call.key) in self._by_key:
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
        batch = self._batch = [ready.popleft() for _ in range(min(len(ready), _LARGEST_BATCH))]
        most = min(len(batch), *map(_LARGEST, batch))
        fitting = bisect_right(list(accumulate(map(_SIZE, batch[:most]))), _BYTES_A_BATCH) or 1
        ready.extendleft(reversed(batch[fitting:]))
        del batch[fitting:]
        return self._commit(batch)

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

    def _fail(self, calls: Sequence[C], error: BaseException) -> None:
        self._finish(calls, [None] * len(calls), partial(_copy, error))

    def _finish(
        self, calls: Sequence[C], results: Sequence[Any], error: Callable[[], StoreError] | None = None
    ) -> None:
        if self.labels and (metrics := find_metrics()):
            labels = self.labels | {"error.type": type(error()).__qualname__} if error else self.labels
            duration, now = metrics.histograms["greenroom.commit.duration"], monotonic()
            for call in calls:
                duration.record(now - call.made, labels)
        is_waking = bool(self._to_wake)
        errors = [error() for _ in calls] if error else [None] * len(calls)
        self._to_wake += zip(calls, results, errors, strict=True)
        for key in (call.key for call in calls if call.key is not None) if self._by_key else ():
            if queue := self._by_key[key]:
                self._ready.append(queue.popleft())
            else:
                del self._by_key[key]
        if not is_waking:
            self._wake_some()

    def _wake_some(self) -> None:
        # They stay in the queue meanwhile, so that a close waits for the calls that their callbacks add.
        for call, result, error in list(islice(self._to_wake, _WAKES_A_PASS)):
            call.conclude(result, error)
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


def _halved(batch: list[C]) -> list[C]:
    for call in batch:
        call.largest_batch = (len(batch) + 1) // 2
    return batch

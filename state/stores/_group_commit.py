"""The queue that every write passes through: it shares commits, and outlasts an outage."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from greenroom.runtime import detach

from .._errors import StoreError
from ._errors import UnstorableError

T = TypeVar("T")

Outcome = set[str] | BaseException
"""The keys that a commit accepted, or why it failed."""
Runner = Callable[[Callable[[], Any], Callable[[Outcome], None]], None]
"""Starts a commit, and later gives its outcome to a callback on the event loop."""

MAX_WRITE_BYTES = 900_000_000  # both databases stop at about a gigabyte
_LARGEST_BATCH, _BYTES_A_BATCH = 256, 8_000_000
_WAKES_A_PASS = 16  # each writer then runs on, so to wake them all at once would stall the event loop
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class Retry(NamedTuple):
    """A write is tried for `timeout` seconds from when it was made, while its errors are from an outage."""

    timeout: float
    is_outage: Callable[[StoreError], bool]


@dataclass(slots=True)
class _Write(Generic[T]):
    key: str
    value: T
    size: int
    made: float = field(default_factory=monotonic)
    largest_batch: int = _LARGEST_BATCH
    done: anyio.Event = field(default_factory=anyio.Event)
    accepted: bool = False
    error: BaseException | None = None


def run_in_task(commit: Callable[[], Awaitable[set[str]]], report: Callable[[Outcome], None]) -> None:
    async def run() -> None:
        outcome: Outcome
        try:
            outcome = await commit()
        except BaseException as error:
            outcome = error
        report(outcome)

    detach(run)


class GroupCommit(Generic[T]):
    """Writes that arrive during a commit share the next one. Those under one key keep their order.

    `commit` stores all of a batch or raises `StoreError`. With a `retry`, it must be safe to repeat even if
    it only seemed to fail. A batch that fails is tried again in halves, so a bad write ends up alone.

    Callbacks drive it, since a task would add three passes of the event loop to each SQLite commit.
    """

    def __init__(
        self, commit: Callable[[dict[str, T]], Any], retry: Retry | None = None, run: Runner = run_in_task
    ) -> None:
        self._commit, self._retry, self._run = commit, retry, run
        self._by_key: dict[str, deque[_Write[T]]] = {}  # all that are unfinished
        self._ready: deque[_Write[T]] = deque()  # the first under each key, unless it is in `_batch`
        self._batch: list[_Write[T]] = []
        self._to_wake: deque[_Write[T]] = deque()
        self._is_busy = False  # in a commit, or in the pause after one that failed
        self._is_closed = False
        self._pause = _SHORTEST_PAUSE

    async def submit(self, key: str, value: T, size: int = 0) -> bool:
        """Whether the database accepted the write. Cancelling the wait does not withdraw it."""
        if self._is_closed:
            raise StoreError("The store is closed")
        if size > MAX_WRITE_BYTES:
            raise UnstorableError(f"A write of {size:,} bytes is over the limit of {MAX_WRITE_BYTES:,}")
        write = _Write(key, value, size)
        if key in self._by_key:
            self._by_key[key].append(write)
        else:
            self._by_key[key] = deque([write])
            self._ready.append(write)
            if not self._is_busy:
                self._start()
        await write.done.wait()
        if (error := write.error) is not None:  # raised as a copy, since many may share it
            kind = type(error) if isinstance(error, StoreError) else StoreError
            raise kind(str(error) or "The commit was interrupted") from error
        return write.accepted

    async def settle(self, key: str) -> None:
        """Wait for the writes under `key` that are on their way."""
        if key in self._by_key:
            await self._by_key[key][-1].done.wait()

    async def close(self) -> None:
        """Refuse new writes, and wait for those that are on their way."""
        self._is_closed = True
        for key in list(self._by_key):
            await self.settle(key)

    def _start(self) -> None:
        self._is_busy = bool(self._ready)
        if self._is_busy:
            self._run(self._commit_batch, self._conclude)

    def _commit_batch(self) -> Any:
        """This may run in a thread. Until it has ended, the event loop only appends to `_ready`."""
        batch = self._batch = [self._ready.popleft()]
        most, size = batch[0].largest_batch, batch[0].size
        while self._ready:
            most = min(most, self._ready[0].largest_batch)
            size += self._ready[0].size
            if len(batch) >= most or size > _BYTES_A_BATCH:
                break
            batch.append(self._ready.popleft())
        return self._commit({write.key: write.value for write in batch})

    def _conclude(self, outcome: Outcome) -> None:
        batch, self._batch = self._batch, []
        if isinstance(outcome, set):
            self._pause = _SHORTEST_PAUSE
            for write in batch:
                write.accepted = write.key in outcome
            self._finish(batch)
        elif isinstance(outcome, UnstorableError) and len(batch) > 1:
            self._ready.extendleft(_halved(batch))
        elif self._retry and isinstance(outcome, StoreError) and self._retry.is_outage(outcome):
            self._ready.extend(_halved(batch))  # last, since a disk may have room for smaller writes
            self._fail_older(monotonic() - self._retry.timeout, outcome)
            detach(self._start_after_pause)
            return
        elif isinstance(outcome, Exception):
            self._finish(batch, outcome)
        else:  # the event loop is ending
            self._finish(batch, outcome)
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
        while overdue := [write for write in self._ready if write.made <= limit]:
            self._ready = deque(write for write in self._ready if write.made > limit)
            self._finish(overdue, error)

    def _finish(self, writes: Sequence[_Write[T]], error: BaseException | None = None) -> None:
        for write in writes:
            write.error = error
            queue = self._by_key[write.key]
            queue.popleft()
            if queue:
                self._ready.append(queue[0])
            else:
                del self._by_key[write.key]
        is_waking = bool(self._to_wake)
        self._to_wake += writes
        if not is_waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for _ in range(min(_WAKES_A_PASS, len(self._to_wake))):
            self._to_wake.popleft().done.set()
        if self._to_wake:
            detach(self._wake_more)

    async def _wake_more(self) -> None:
        self._wake_some()


def _halved(batch: list[_Write[T]]) -> list[_Write[T]]:
    for write in batch:
        write.largest_batch = (len(batch) + 1) // 2
    return batch

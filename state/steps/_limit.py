"""`Limit`, and how a call takes its share of one.

A durable handler or a conversation counts on its store, in `stores/_limits.py`. Other code has no store, and
counts in its own process.
"""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from greenroom.runtime import DeadlockError, call_function, detach, future_done
from greenroom.runtime._internal import current_scope

MINUTE = 60.0
_MAX_TEXT, _MAX_COUNT = 200, 10**9

GiveBack = Callable[[], None]
"""Ends a share. Only its first call counts."""


@dataclass(frozen=True, slots=True)
class Limit:
    """How many calls may run at once, and how many may start in any minute. The others wait, in order.

    All calls under one `name` count together, in every process on the store. With `per`, a function of the
    call's arguments, each value that it gives has the whole allowance and a queue of its own.

    `per` gives text, a whole number, a UUID or None. `per_minute` counts the starts in any 60 seconds by the
    database's clock, which `advance_clock` does not move. While old and new workers run together, each call
    is judged by the numbers in its own worker's code. Outside a durable handler or a conversation,
    `concurrent` is counted within one event loop. A function that runs in a thread keeps its share until the
    thread ends.
    """

    name: str
    _: KW_ONLY
    concurrent: int | None = None
    per_minute: int | None = None
    per: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _is_fit(self.name) and self.name):
            raise ValueError(
                f"A limit's name is 1 to {_MAX_TEXT} printable characters, not {self.name!r:.80}"
            )
        if self.concurrent is None and self.per_minute is None:
            raise ValueError(f"The limit {self.name!r} needs concurrent, per_minute or both")
        for option, count in {"concurrent": self.concurrent, "per_minute": self.per_minute}.items():
            if count is not None and not (type(count) is int and 0 < count <= _MAX_COUNT):
                raise ValueError(f"{option} is a whole number from 1 to {_MAX_COUNT:,}, not {count!r}")
        if not (self.per is None or callable(self.per)):
            raise TypeError(f"per is a function of the call's arguments, not {self.per!r}")


class Claim(NamedTuple):
    """One call's wish for a share."""

    limit: Limit
    per: str
    what: str
    """The step's name, or the like, for an operator."""

    @classmethod
    def of(cls, limit: Limit, what: str, /, *args: Any, **keywords: Any) -> "Claim":
        value = limit.per(*args, **keywords) if limit.per else None
        value = value.value if isinstance(value, Enum) else value
        if not isinstance(value, str | int | UUID | None):  # its text might differ in another process
            raise TypeError(
                f"per of the limit {limit.name!r} must give text, a whole number, a UUID or None, "
                f"not {type(value).__name__}"
            )
        return cls(limit, _fitted("" if value is None else str(value)), _fitted(what))

    @property
    def queue(self) -> tuple[str, str]:
        return self.limit.name, self.per


def checked_limit(limit: Limit | None, name: str) -> Limit | None:
    if not isinstance(limit, Limit | None):
        raise TypeError(f"{name} is a Limit, such as Limit('crm', concurrent=5), not {limit!r}")
    return limit


def _is_fit(text: str) -> bool:
    return len(text) <= _MAX_TEXT and text.isprintable()


def _fitted(text: str) -> str:
    """A tenant's name may be anything, and must neither fail in the store nor be taken for another's."""
    if _is_fit(text):
        return text
    return f"{text!a:.100} {hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:32]}"


# Taking a share


@dataclass(slots=True)
class _Hold:
    claim: Claim
    thread: Future[None] | None = None
    is_over: bool = False
    """For the tasks that outlive the call, and still have its context."""


_held: ContextVar[tuple[_Hold, ...]] = ContextVar("greenroom.shares", default=())


def take_share(claim: Claim) -> Awaitable[GiveBack]:
    """From within a model call, or where nothing is recorded."""
    scope = current_scope.get()
    step = scope.in_step[-1] if scope and scope.in_step else None
    if step is None or step.scope.is_over:
        refuse_second_share(claim)
        return take_in_process(claim)
    return step.take_share(claim)  # type: ignore[no-any-return]


@contextmanager
def holding(claim: Claim, give_back: GiveBack) -> Iterator[None]:
    token = _held.set((*_held.get(), hold := _Hold(claim)))
    try:
        yield
    finally:
        hold.is_over = True
        if hold.thread is None or hold.thread.done():
            give_back()
        else:
            Context().run(detach, _give_back_after, hold.thread, give_back)
        _held.reset(token)


def call_with_share(function: Callable[[], Any]) -> Awaitable[Any]:
    """Within `holding`. No timeout or cancel stops a thread, so the share lasts for as long as that does."""

    def run() -> Any:
        try:
            return function()
        finally:
            ended.set_result(None)

    if iscoroutinefunction(function):
        return call_function(function)
    ended = _held.get()[-1].thread = Future[None]()
    return call_function(run)


async def _give_back_after(thread: Future[None], give_back: GiveBack) -> None:
    try:
        await future_done(thread)
    finally:
        give_back()


def refuse_second_share(claim: Claim) -> None:
    """This would work until the day that all shares are held by calls that each wait for another."""
    for outer in (hold.claim for hold in _held.get() if not hold.is_over):
        if outer.queue == claim.queue and claim.limit.concurrent:
            raise DeadlockError(
                f"{claim.what!r} needs a share of the limit {claim.limit.name!r}, but runs within "
                f"{outer.what!r}, which holds one. Put the limit on only one of them."
            )


# With no store


class _Lines(NamedTuple):
    loop: object
    running: "anyio.Semaphore"
    starting: "anyio.Lock"


class _Queue:
    """Waiting belongs to an event loop, so each has its own lines. The minute is the same for all."""

    def __init__(self) -> None:
        self._starts: deque[float] = deque()
        self._thread = threading.local()

    async def take(self, limit: Limit) -> GiveBack:
        _, running, starting = self._lines(limit)
        await running.acquire()
        give_back = partial(self._give_back, [running])
        try:
            async with starting:
                while limit.per_minute and (seconds := self._try_start(limit.per_minute)):
                    await anyio.sleep(seconds)
        except BaseException:
            give_back()
            raise
        return give_back

    def _give_back(self, held: "list[anyio.Semaphore]") -> None:
        """A method, so that a share keeps its queue alive."""
        if held:
            held.pop().release()

    def _try_start(self, most: int) -> float:
        """Note a start and give 0, or else give the seconds until there may be room for one."""
        with _lock:
            now, starts = time.monotonic(), self._starts
            while starts and starts[0] + MINUTE <= now:
                starts.popleft()
            if len(starts) >= most:
                return starts[-most] + MINUTE - now
            starts.append(now)
            while _recent and _recent[0][0] + MINUTE <= now:
                _recent.popleft()
            _recent.append((now, self))
            return 0

    def _lines(self, limit: Limit) -> _Lines:
        loop = anyio.lowlevel.current_token().native_token
        lines: _Lines | None = getattr(self._thread, "lines", None)
        if lines is None or lines.loop is not loop:
            lines = _Lines(loop, anyio.Semaphore(limit.concurrent or _MAX_COUNT), anyio.Lock())
            self._thread.lines = lines
        return lines


_lock = threading.Lock()
_queues = WeakValueDictionary[tuple[str, str], _Queue]()
_recent: deque[tuple[float, _Queue]] = deque()  # keeps a queue for as long as one of its starts counts


async def take_in_process(claim: Claim) -> GiveBack:
    with _lock:
        queue = _queues.setdefault(claim.queue, _Queue())
    return await queue.take(claim.limit)

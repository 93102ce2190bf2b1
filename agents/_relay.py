"""Turns work that pushes items into a stream that a reader pulls, and may drop at any point."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from greenroom.runtime import CancellationToken, detach
from greenroom.runtime._internal import Future

T = TypeVar("T")


class Relay(Generic[T]):
    """The work runs in a task of its own, as a generator may not yield inside a cancel scope.

    `token` stops the work. It is cancelled with the caller's token, and when the reader leaves.
    """

    def __init__(self, caller: CancellationToken | None = None) -> None:
        self.token = CancellationToken()
        self._caller = caller
        self._items: deque[T] = deque()
        self._error: BaseException | None = None
        self._hungry: Future[None] | None = None  # the reader waits for an item
        self._sated: Future[None] | None = None  # the work waits for the reader
        self._ended: Future[None] = Future()
        self._stopped = False

    @property
    def ended(self) -> bool:
        return self._ended.is_done

    def put(self, item: T) -> None:
        self._items.append(item)
        self._wake_reader()

    async def drained(self) -> None:
        """Wait until the reader has taken every item and is back for more."""
        while self._items or self._hungry is None:
            self._sated = self._sated or Future()
            await self._sated.settled()

    async def send(self, item: T) -> None:
        self.put(item)
        await self.drained()

    async def stream(self, work: Callable[[], Awaitable[T]]) -> AsyncGenerator[T, None]:
        """Start the work. Yield what it puts and last what it returns, or raise what it raises."""
        detach(self._work, work)
        try:
            while self._items or not self.ended:
                if self._caller is not None:
                    self._caller.raise_if_cancelled()
                if self._items:
                    yield self._items.popleft()
                    continue
                self._hungry = Future()
                if self._sated is not None:
                    self._sated.end()
                    self._sated = None
                await self._hungry.settled()
            if self._error is not None:
                raise self._error
        finally:
            await self.stop()
            self._error = None  # its traceback leads back here

    async def result(self, work: Callable[[], Awaitable[T]]) -> T:
        """Like `stream`, for work that puts nothing."""
        detach(self._work, work)
        try:
            await self._ended.settled()
            if self._error is not None:
                raise self._error
            if self._caller is not None:
                self._caller.raise_if_cancelled()
            return self._items.pop()
        finally:
            await self.stop()
            self._error = None

    async def stop(self) -> None:
        """Cancel the work, if it still runs, and wait until it has unwound."""
        if not self.ended:
            self._stopped = True
            self.token.cancel()
            with anyio.CancelScope(shield=True):
                await self._ended.settled()

    async def _work(self, work: Callable[[], Awaitable[T]]) -> None:
        unlink = self._caller.add_callback(self.token.cancel) if self._caller else None
        try:
            with self.token.scope():
                self._items.append(await work())
        except BaseException as error:
            self._error = error
        finally:
            if self._stopped:
                self._items.clear()
                self._error = RuntimeError("This run was stopped: its team closed, or its reader moved on.")
            if unlink:
                unlink()
            self._ended.end()
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._hungry is not None:
            self._hungry.end()
            self._hungry = None

"""The thread that writes to a SQLite file."""

import sqlite3
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel

T = TypeVar("T")

_LARGEST_BATCH = 256
_WAKES_A_PASS = 16  # each writer then runs on, so to wake them all at once would stall the event loop


@dataclass(slots=True)
class _Write:
    work: Callable[[], Any]
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: Exception | None = None


class Writer:
    """Runs writes in order. Those that arrive during a transaction join it, or share the next.

    An executor would add a task, two futures and three passes of the event loop to each commit.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._queue: SimpleQueue[_Write | None] = SimpleQueue()
        self._finished: deque[_Write] = deque()
        self._last: anyio.Event | None = None
        self._closed = False
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe
        Thread(target=self._serve, name="greenroom-sqlite", daemon=True).start()

    async def commit(self, work: Callable[[], T]) -> T:
        """What `work` returns, once it is on disk. Cancelling the wait does not withdraw it."""
        if self._closed:
            raise sqlite3.ProgrammingError("it is closed")
        write = _Write(work)
        self._last = write.done
        self._queue.put(write)
        await write.done.wait()
        if write.error is not None:
            raise write.error
        return cast(T, write.result)

    async def settle(self) -> None:
        """Wait for the writes that are on their way."""
        if self._last is not None:
            await self._last.wait()

    async def close(self) -> None:
        self._closed = True
        await self.settle()
        self._queue.put(None)

    def _serve(self) -> None:
        while first := self._queue.get():
            batch = [first]
            try:
                with self._connection:
                    self._connection.execute("BEGIN IMMEDIATE")
                    for write in batch:
                        write.result = write.work()
                        if len(batch) < _LARGEST_BATCH and not self._queue.empty():
                            batch.append(cast(_Write, self._queue.get()))
            except Exception as error:
                for write in batch:
                    write.error = error
            with suppress(RuntimeError):  # the event loop has ended
                self._call_soon(self._finish, batch)

    def _finish(self, batch: list[_Write]) -> None:
        is_waking = bool(self._finished)
        self._finished += batch
        if not is_waking:
            self._wake()

    def _wake(self) -> None:
        for _ in range(min(_WAKES_A_PASS, len(self._finished))):
            self._finished.popleft().done.set()
        if self._finished:
            self._call_soon(self._wake)

"""A thread that has one connection to a SQLite file."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import anyio.lowlevel

from greenroom.runtime._internal import callback_context


class SqliteThread:
    """Runs jobs in order. An executor would add two futures and three passes of the loop to each."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None] = SimpleQueue()
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "run_sync_soon", None) or partial(
            loop.call_soon_threadsafe, context=callback_context()
        )
        Thread(target=self._serve, name="greenroom-sqlite", daemon=True).start()

    def run(self, job: Callable[[], Any], report: Callable[[Any], None]) -> None:
        """`report` is given the job's result or its exception, on the event loop."""
        self._queue.put((job, report))

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while work := self._queue.get():
            self.do(*work)

    def do(self, job: Callable[[], Any], report: Callable[[Any], None]) -> None:
        try:
            outcome = job()
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the event loop has ended
            self._call_soon(report, outcome)

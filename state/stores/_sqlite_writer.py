"""The thread that writes to a SQLite file."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

import anyio.lowlevel

from ._group_commit import Outcome


class WriterThread:
    """Runs commits in order. An executor would add two futures and three passes of the loop to each."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], set[str]], Callable[[Outcome], None]] | None]
        self._queue = SimpleQueue()
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe
        Thread(target=self._serve, name="greenroom-sqlite", daemon=True).start()

    def run(self, commit: Callable[[], set[str]], report: Callable[[Outcome], None]) -> None:
        """A `Runner`."""
        self._queue.put((commit, report))

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while job := self._queue.get():
            self._commit(*job)

    def _commit(self, commit: Callable[[], set[str]], report: Callable[[Outcome], None]) -> None:
        outcome: Outcome
        try:
            outcome = commit()
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the event loop has ended
            self._call_soon(report, outcome)

"""Calls that change one object take turns, so that each record holds what that call alone has left."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio

from ._ask import Suspended


class CallQueue:
    """Lets in one call at a time, in order, for calls that each start from what the last one left."""

    def __init__(self) -> None:
        self._queue = anyio.Semaphore(1, fast_acquire=True)
        self.suspensions = 0
        self.version = 0
        """Of the newest state that a call has recorded or read back."""

    def __deepcopy__(self, memo: dict[int, Any]) -> CallQueue:
        return CallQueue()  # a semaphore cannot be copied, and no call waits for the copy

    @asynccontextmanager
    async def take(self, known_suspensions: int = 0) -> AsyncIterator[None]:
        async with self._queue:
            if self.suspensions > known_suspensions:
                raise Suspended  # a call ahead waits for a person, and this one needs what it will leave
            try:
                yield
            except Suspended:
                self.suspensions += 1
                raise

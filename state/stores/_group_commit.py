"""Many writes in one round trip to a database server."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import anyio

from greenroom.runtime import detach

from .._errors import StoreError

T = TypeVar("T")

# All who share a commit go on in one pass of the event loop, which a larger batch would stall.
_LARGEST_BATCH = 64


@dataclass(slots=True)
class _Batch(Generic[T]):
    writes: dict[str, T] = field(default_factory=dict)
    done: anyio.Event = field(default_factory=anyio.Event)
    accepted: set[str] = field(default_factory=set)
    error: BaseException | None = None


class GroupCommit(Generic[T]):
    """Writes that arrive during a commit share the next one. Those under one key keep their order."""

    def __init__(self, commit: Callable[[dict[str, T]], Awaitable[set[str]]]) -> None:
        self._commit = commit
        self._waiting: list[_Batch[T]] = []
        self._running: list[_Batch[T]] = []

    async def submit(self, key: str, write: T) -> bool:
        """Whether the database accepted the write. Cancelling the wait does not withdraw it."""
        roomy = (batch for batch in self._waiting if len(batch.writes) < _LARGEST_BATCH)
        batch = next((batch for batch in roomy if key not in batch.writes), None)
        if batch is None:
            if not self._waiting and not self._running:
                detach(self._drain)
            batch = _Batch()
            self._waiting.append(batch)
        batch.writes[key] = write
        await batch.done.wait()
        if batch.error is not None:
            raise StoreError(str(batch.error) or "The commit was interrupted") from batch.error
        return key in batch.accepted

    async def settle(self, key: str | None = None) -> None:
        """Wait for the writes under `key`, or for all, that are on their way."""
        for batch in [*self._running, *self._waiting]:
            if key is None or key in batch.writes:
                await batch.done.wait()

    async def _drain(self) -> None:
        while self._waiting:
            batch = self._waiting.pop(0)
            self._running = [batch]
            try:
                batch.accepted = await self._commit(batch.writes)
            except BaseException as error:
                batch.error = error
            batch.done.set()
        self._running = []

"""What a store needs of a database, and the group commit that all of them share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from greenroom.runtime import detach

from .._errors import StoreError

T = TypeVar("T")

# All who share a commit go on in one pass of the event loop, which a larger batch would stall.
_LARGEST_BATCH = 64


class Append(NamedTuple):
    """Rows for a journal that still has `position` rows and the checksum `previous`, with its new summary."""

    id: str
    position: int
    previous: int
    length: int
    checksum: int
    rows: Sequence[bytes]
    label: str
    status: str
    turns: int
    updated: float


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


class Database(ABC):
    """Each method raises `StoreError` when the database fails."""

    is_shared = False  # between machines

    def __init__(self) -> None:
        self._appends = GroupCommit(self._append_all)
        self._saves = GroupCommit(self._save_all)

    async def append(self, append: Append) -> bool:
        return await self._appends.submit(append.id, append)

    async def save_actor(self, key: str, data: bytes) -> None:
        await self._saves.submit(key, data)

    async def settle(self, id: str) -> None:
        await self._appends.settle(id)

    async def close(self) -> None:
        await self._appends.settle()
        await self._saves.settle()

    async def break_lock(self, id: str) -> None:
        raise StoreError("Only PostgreSQL can take a lock from a process that lives")

    @abstractmethod
    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        """Run a query, whose parameters are `$1`, `$2` and so on."""

    @abstractmethod
    async def delete(self, id: str) -> None: ...

    @abstractmethod
    async def lock(self, id: str) -> bool:
        """Take a conversation's lock, unless anyone has it. It dies with this process."""

    @abstractmethod
    async def unlock(self, id: str) -> None: ...

    @abstractmethod
    async def _append_all(self, appends: dict[str, Append]) -> set[str]:
        """In one transaction. Returns the ids whose journals stood where their appends expected."""

    @abstractmethod
    async def _save_all(self, states: dict[str, bytes]) -> set[str]: ...


def schema(blob: str, id_type: str) -> str:
    return f"""
        CREATE TABLE IF NOT EXISTS greenroom_journals (
            id {id_type} PRIMARY KEY, length BIGINT NOT NULL, checksum BIGINT NOT NULL, label TEXT NOT NULL,
            status TEXT NOT NULL, turns BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL);
        CREATE TABLE IF NOT EXISTS greenroom_rows (
            id {id_type} NOT NULL, position BIGINT NOT NULL, data {blob} NOT NULL,
            PRIMARY KEY (id, position));
        CREATE TABLE IF NOT EXISTS greenroom_actors (key TEXT PRIMARY KEY, data {blob} NOT NULL);
    """


def lock_number(id: str) -> int:
    return int.from_bytes(hashlib.sha256(id.encode()).digest()[:8]) >> 2

"""What a store needs of a database."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, ClassVar, TypeVar

import anyio

from .._errors import StoreError
from ..journal._log import Append
from ._actor_commits import ActorWrite
from ._group_commit import GroupCommit, Retry

T = TypeVar("T")

Statement = tuple[Any, ...]
"""A query, and then its values."""

READ_JOURNAL = """
    SELECT position, checksum, data FROM (
        SELECT position, 0 AS checksum, data FROM greenroom_rows WHERE id = $1 AND position >= $2
        UNION ALL SELECT length, checksum, NULL FROM greenroom_journals WHERE id = $1
    ) AS journal
"""
"""A journal's rows from a position on, and its head, which has no data, as of one moment."""


class Database(ABC):
    """Each method raises `StoreError` when the database fails. A write first waits out an outage."""

    NOW: ClassVar[str]
    """SQL for the database's own time, in seconds since 1970."""

    retry: Retry
    is_closed = False
    _actor_writes: GroupCommit[ActorWrite]
    _appends: GroupCommit[Append]
    _saves: GroupCommit[bytes]
    _deletes: GroupCommit[None]

    @abstractmethod
    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        """Run a query, whose parameters are `$1`, `$2` and so on."""

    @abstractmethod
    async def is_upgraded(self) -> bool:
        """Whether the tables are past version 1."""

    async def scrub(self) -> None:  # noqa: B027
        """After a delete, clear what was deleted from any file that is ours to keep."""

    @abstractmethod
    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        """Give a query the table `wanted`, of texts. That takes a parameter for each column."""

    @abstractmethod
    async def write(self, *statements: Statement) -> Sequence[Sequence[Any]]:
        """Run statements that are safe to repeat, in one transaction. Returns the rows of the last."""

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat, and wait out an outage as a write does."""
        deadline = monotonic() + self.retry.timeout
        while True:
            try:
                return await call()
            except StoreError as error:
                if self.is_closed or not self.retry.is_outage(_root(error)) or monotonic() >= deadline:
                    raise
            await anyio.sleep(0.2)

    async def write_actor(self, key: str, write: ActorWrite) -> bool:
        return await self._actor_writes.submit(key, write, write.size)

    async def append(self, append: Append) -> bool:
        """As `AppendLog` says."""
        return await self._appends.submit(append.id, append, sum(map(len, append.rows)))

    async def save_actor(self, key: str, data: bytes) -> None:
        await self._saves.submit(key, data, len(key) + len(data))

    async def delete(self, id: str) -> bool:
        """Delete a conversation whose lock was taken. False if the lock has been lost since."""
        return await self._deletes.submit(id, None)

    async def settle(self, id: str) -> None:
        """Wait for a conversation's writes that are on their way."""
        await self._appends.settle(id)
        await self._deletes.settle(id)

    async def close(self) -> None:
        self.is_closed = True
        for writes in (self._appends, self._saves, self._deletes, self._actor_writes):
            await writes.close()

    @abstractmethod
    async def lock(self, id: str) -> bool:
        """Take a conversation's lock, unless anyone has it. It dies with this process."""

    @abstractmethod
    async def unlock(self, id: str) -> None: ...

    @abstractmethod
    def holds(self, id: str) -> bool:
        """As `AppendLog` says."""

    @abstractmethod
    async def regain(self, id: str) -> bool:
        """As `AppendLog` says."""

    @abstractmethod
    async def is_locked(self, id: str) -> bool:
        """Whether anyone has the lock. Looking does not disturb those who take it."""

    @abstractmethod
    async def is_unattended(self, id: str) -> bool:
        """Whether the lock is free, and its last holder has had time to come back from an outage."""

    async def prepare_for_cluster(self) -> None:
        raise StoreError("A cluster needs a PostgreSQL store, which all of its machines can reach")

    async def break_lock(self, id: str) -> None:
        raise StoreError("Only PostgreSQL can take a lock from a process that lives")


def _root(error: StoreError) -> StoreError:
    """A queue raises a copy of the error that it met."""
    return _root(error.__cause__) if isinstance(error.__cause__, StoreError) else error


def unstored_part(append: Append, journal: Sequence[Sequence[Any]]) -> Append | None:
    """What earlier tries have left of an append, given `READ_JOURNAL` from its position.

    That has no rows if they stored them all. It is None if the journal holds anything else.
    """
    heads = [(length, checksum) for length, checksum, data in journal if data is None]
    stored = {position: data for position, _, data in journal if data is not None}
    if not stored or stored != dict(enumerate(append.rows[: len(stored)], append.position)):
        return None
    length = append.position + len(stored)
    if not heads or heads[0][0] != length:
        return None
    return append._replace(position=length, previous=heads[0][1], rows=append.rows[len(stored) :])


def lock_number(id: str) -> int:
    return int.from_bytes(hashlib.sha256(id.encode()).digest()[:8]) >> 2

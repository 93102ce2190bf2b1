"""What a store needs of a database."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, TypeVar

from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import Channel

from .._errors import StoreError
from .._patience import reads_wait
from ._commits import Write
from ._group_commit import Call, GroupCommit, Query, Retry

T = TypeVar("T")
C = TypeVar("C", bound=Call[Any])

Rows = Sequence[Sequence[Any]]
Statement = tuple[Any, ...]
"""A query, and then its values."""
Save = Query[tuple[str, bytes], None]
"""The key and the state of an actor that is not durable."""

READ_JOURNAL = """
    SELECT position, checksum, data FROM (
        SELECT position, 0 AS checksum, data FROM greenroom_rows WHERE id = $1 AND position >= $2
        UNION ALL SELECT length, checksum, NULL FROM greenroom_journals WHERE id = $1
    ) AS journal
"""
"""A journal's rows from a position on, and its head, which has no data, as of one moment."""


class Database(ABC):
    """Each method raises `StoreError` when the database fails, or gives a future that does."""

    NOW: ClassVar[str]
    """SQL for the database's own time, in seconds since 1970."""
    UPTIME: ClassVar[str]
    """SQL for the seconds since its server started."""
    FIND: ClassVar[str]
    """The SQL function that gives the place of one text in another."""

    name: str
    """Which store it is, in metrics. It holds no credentials."""
    retry: Retry
    channel: Channel
    is_closed = has_given_up = False
    commits: GroupCommit[Write]
    """A commit that is refused gives None."""
    _saves: GroupCommit[Save]

    @abstractmethod
    async def fetch_once(self, query: str, *values: Any) -> Rows:
        """Run a query. Its parameters are `$1`, `$2` and so on."""

    async def fetch(self, query: str, *values: Any) -> Rows:
        """The same. It waits out an outage if its error would fail a handler, a turn or a write."""
        try:
            return await self.fetch_once(query, *values)
        except StoreError as error:
            if not (self.retry.is_outage(error) and reads_wait()):
                raise
        return await self.patiently(lambda: self.fetch_once(query, *values)).get()

    @abstractmethod
    def reader(
        self, statement: Callable[[list[C]], Statement], results: Callable[[list[C], Rows], list[Any]]
    ) -> GroupCommit[C]:
        """A queue of reads that share one query, and wait out an outage."""

    @abstractmethod
    async def write_once(self, *statements: Statement) -> Rows:
        """Run statements in one transaction, after any upgrade. Returns the rows of the last."""

    async def write(self, *statements: Statement) -> Rows:
        """The same, waiting out an outage. So they must be safe to repeat."""
        return await self.patiently(lambda: self.write_once(*statements)).get()

    def patiently(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        async def alone(_: object) -> list[T]:
            return [await call()]

        return GroupCommit[Call[T]](alone, self.retry).add(Call())

    @abstractmethod
    async def version(self) -> int:
        """Of the tables, as they are now."""

    async def scrub(self) -> None:  # noqa: B027
        """After a delete, clear what was deleted from any file that is ours to keep."""

    @abstractmethod
    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        """Give a query the table `wanted`, of texts. That takes a parameter for each column."""

    @abstractmethod
    def lookup(self, table: str, name: str, where: str, order: str = "") -> str:
        """A join that finds a table's rows for each row before it by index, whatever the statistics say.

        `where` and `order` call the table `t`, and the rest of the query calls it `name`.
        """

    async def save_actor(self, key: str, data: bytes) -> None:
        save: Save = Query((key, data))
        save.size, save.key = len(key) + len(data), key
        await self._saves.add(save).get()

    def give_up(self) -> None:
        """As it closes. From now on, a call that the database does not answer fails at once."""
        self.has_given_up = True

    async def close(self) -> None:
        self.is_closed = True
        await self._saves.close()
        await self.commits.close()

    # A worker holds a lock of the operating system's for as long as its process lives.

    @abstractmethod
    def show_life(self, worker: str) -> None: ...

    @abstractmethod
    def end_life(self, worker: str, *, leave_proof: bool = False) -> None:
        """Of a worker that has closed, or that is dead. One whose row may be left has to `leave_proof`."""

    @abstractmethod
    def is_dead(self, worker: str) -> bool:
        """Whether this machine can prove that its process is gone."""

    @abstractmethod
    def write_from_thread(self, query: str, *values: Any) -> None:
        """On a connection of its own, with no help from the event loop."""

    @abstractmethod
    def fetch_blocking(self, query: str, *values: Any) -> Rows:
        """The same for a read, from any thread. It gives no rows while the tables are an older release's."""

    @abstractmethod
    async def is_locked_by_older(self, id: str) -> bool:
        """Whether a release from before leases has a conversation open."""

    async def prepare_for_cluster(self) -> None:
        raise StoreError("A cluster needs a PostgreSQL store, which all of its machines can reach")


def lock_number(id: str) -> int:
    return int.from_bytes(hashlib.sha256(id.encode()).digest()[:8]) >> 2

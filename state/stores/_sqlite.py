"""SQLite, in WAL mode with full syncs. One connection writes and one reads, both off the event loop."""

import json
import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Self, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from .._errors import DamagedJournalError, StoreError
from ..journal._log import Append
from . import _file_locks
from ._actor_commits import ActorWrite, write_to_sqlite
from ._database import READ_JOURNAL, Database, Statement, unstored_part
from ._errors import UnstorableError
from ._group_commit import GroupCommit, Retry
from ._sqlite_writer import WriterThread
from ._upgrades import READ_VERSION, VERSION, checked_version, statements_from

T = TypeVar("T")

_BUSY_SECONDS = 30
_BUSY_SECONDS_A_TRY = 1  # of a write, which is tried again
# A sync costs far less once the log has stopped growing, and SQLite reuses it after each checkpoint.
_PAGES_A_CHECKPOINT = 200
_OUTAGES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
}
_REFUSALS = (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError, OverflowError, UnicodeError)
_ADVANCE = """
    UPDATE greenroom_journals SET length = ?, checksum = ?, label = ?, turns = ?, updated = ?, overview = ?
    WHERE id = ? AND length = ? AND checksum = ?
"""
_CREATE = """
    INSERT INTO greenroom_journals (length, checksum, label, turns, updated, overview, id, status)
    VALUES (?, ?, ?, ?, ?, ?, ?, '') ON CONFLICT DO NOTHING
"""
# Apart from `_ADVANCE`, since SQLite rewrites the index of a column that is set even to the same value.
_RELIST = """
    UPDATE greenroom_journals SET (status, owner, team, parent, active) = (?1, ?2, ?3, ?4, ?5)
    WHERE id = ?6 AND (status, owner, team, parent, active) IS NOT (?1, ?2, ?3, ?4, ?5)
"""
_ADD_ROW = f"INSERT INTO greenroom_rows (id, position, data, store_version) VALUES (?, ?, ?, {VERSION})"
_SAVE = f"INSERT OR REPLACE INTO greenroom_actors (key, data, store_version) VALUES (?, ?, {VERSION})"


class SqliteDatabase(Database):
    NOW = "(julianday('now') - 2440587.5) * 86400"

    _writer: WriterThread
    _transactions: GroupCommit[tuple[Sequence[Statement], list[Any]]]

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locks, self._held = f"{path.resolve()}-locks", set[str]()
        self._one_reader, self._reader_is_free = anyio.CapacityLimiter(1), Lock()
        self._is_upgraded = False

    @classmethod
    async def open(cls, path: Path, create: bool, outage_timeout: float) -> Self:
        database = cls(path)
        await database._in_thread(partial(database._connect, create))
        database._writer = WriterThread()
        retry = database.retry = Retry(outage_timeout, _is_outage)
        database._actor_writes = database._group_commit(database._write_actor, retry)
        database._transactions = database._group_commit(database._transact, retry)
        database._appends = database._group_commit(database._append, retry)
        database._saves = database._group_commit(database._save, retry)
        database._deletes = database._group_commit(database._delete, retry)
        return database

    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        return await self._in_thread(lambda: self._reading.execute(query, _numbered(*values)).fetchall())

    async def is_upgraded(self) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'greenroom_store'"
        return self._is_upgraded or bool(await self.fetch(query))

    async def scrub(self) -> None:
        def empty_log() -> None:
            [[busy, _, _]] = self._reading.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if busy:
                raise sqlite3.OperationalError("a long read by another program keeps deleted text in its log")

        await self._in_thread(empty_log)

    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        numbers = range(1, len(columns.split(",")) + 1)
        fields = ", ".join(f"json_extract(value, '$[{number - 1}]')" for number in numbers)
        wanted = f"WITH wanted ({columns}) AS (SELECT {fields} FROM json_each($1))"
        return (f"{wanted} {query}", json.dumps(rows), *(None for _ in numbers[1:]))

    async def write(self, *statements: Statement) -> Sequence[Sequence[Any]]:
        rows: list[Any] = []
        await self._transactions.submit(str(id(rows)), (statements, rows))
        return rows

    async def close(self) -> None:
        await super().close()
        await self._transactions.close()
        self._writer.stop()
        await self._in_thread(self._disconnect)
        for id in list(self._held):
            await self.unlock(id)

    # Locks, which a process that lives can't lose

    async def lock(self, id: str) -> bool:
        try:
            taken = _file_locks.acquire(self._locks, id)
        except OSError as error:
            raise self._named(error) from error
        if taken:
            self._held.add(id)
        return taken

    async def unlock(self, id: str) -> None:
        if id in self._held:
            self._held.remove(id)
            _file_locks.release(self._locks, id)

    def holds(self, id: str) -> bool:
        return id in self._held

    async def regain(self, id: str) -> bool:
        return id in self._held

    async def is_locked(self, id: str) -> bool:
        await anyio.lowlevel.checkpoint()
        try:
            return _file_locks.is_held(self._locks, id)
        except OSError as error:
            raise self._named(error) from error

    async def is_unattended(self, id: str) -> bool:
        return not await self.is_locked(id)

    # Writes, in the writer's thread

    def _group_commit(self, write: Callable[[str, T], bool], retry: Retry) -> GroupCommit[T]:
        return GroupCommit(partial(self._commit, write), retry, self._writer.run)

    def _commit(self, write: Callable[[str, T], bool], batch: dict[str, T]) -> set[str]:
        try:
            if not self._is_upgraded:
                self._upgrade()
            with self._writing:
                self._writing.execute("BEGIN IMMEDIATE")
                return {key for key, value in batch.items() if write(key, value)}
        except _REFUSALS as error:
            raise UnstorableError(f"The store {self._path} cannot hold this: {error}") from error
        except sqlite3.Error as error:
            raise self._named(error) from error

    def _append(self, id: str, append: Append) -> bool:
        head = (
            append.length,
            append.checksum,
            append.label,
            append.turns,
            append.updated,
            append.overview,
            id,
        )
        if append.position:
            moved = self._writing.execute(_ADVANCE, (*head, append.position, append.previous))
        else:
            moved = self._writing.execute(_CREATE, head)
        if not moved.rowcount:
            journal = self._writing.execute(READ_JOURNAL, _numbered(id, append.position)).fetchall()
            rest = unstored_part(append, journal)
            return rest is not None and (not rest.rows or self._append(id, rest))
        self._writing.execute(
            _RELIST, (append.status, append.owner, append.team, append.parent, append.active, id)
        )
        for position, row in enumerate(append.rows, append.position):
            self._writing.execute(_ADD_ROW, (id, position, row))
        return True

    def _write_actor(self, _: str, write: ActorWrite) -> bool:
        return write_to_sqlite(self._writing, write)

    def _transact(self, _: str, transaction: tuple[Sequence[Statement], list[Any]]) -> bool:
        statements, rows = transaction
        for query, *values in statements:
            rows[:] = self._writing.execute(query, _numbered(*values)).fetchall()
        return True

    def _save(self, key: str, data: bytes) -> bool:
        self._writing.execute(_SAVE, (key, data))
        return True

    def _delete(self, id: str, _: None) -> bool:
        self._writing.execute("DELETE FROM greenroom_rows WHERE id = ?", [id])
        self._writing.execute("DELETE FROM greenroom_journals WHERE id = ?", [id])
        return True

    # Opening and upgrading

    def _connect(self, create: bool) -> None:
        if not create and not self._path.exists():
            raise StoreError(f"There is no store at {self._path}")
        self._writing, self._reading = (
            sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            for _ in range(2)
        )
        try:
            version = self._read_version()
            self._writing.execute("PRAGMA synchronous = FULL")
            self._writing.execute("PRAGMA secure_delete = ON")  # what is deleted is overwritten
            if not version:
                if not create:
                    raise StoreError(f"{self._path} is not a greenroom store")
                self._set_up()
            self._writing.execute(f"PRAGMA wal_autocheckpoint = {_PAGES_A_CHECKPOINT}")
            self._writing.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS_A_TRY}")
        except BaseException:
            self._disconnect()
            raise

    def _set_up(self) -> None:
        # Changing the journal mode does not wait for a busy file, so processes that start at once take turns.
        with _file_locks.turn(self._locks):
            self._writing.execute("PRAGMA journal_mode = WAL")
            self._upgrade()

    def _upgrade(self) -> None:
        with self._writing:
            self._writing.execute("BEGIN IMMEDIATE")
            for statement in statements_from(self._read_version(), "sqlite"):
                self._writing.execute(statement)
        self._is_upgraded = True

    def _read_version(self) -> int:
        tables = {name for [name] in self._writing.execute("SELECT name FROM sqlite_master")}
        if "greenroom_store" not in tables:
            return int("greenroom_actors" in tables)
        [[version]] = self._writing.execute(READ_VERSION)
        return checked_version(version)

    def _disconnect(self) -> None:
        self._reading.close()
        self._writing.close()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._reader_is_free:  # a cancelled asyncio task gives up the limiter, but not its thread
                return work()

        try:
            return await anyio.to_thread.run_sync(alone, limiter=self._one_reader)
        except (sqlite3.Error, OSError) as error:
            raise self._named(error) from error

    def _named(self, error: Exception) -> Exception:
        kind = DamagedJournalError if _code(error) == sqlite3.SQLITE_CORRUPT else StoreError
        return kind(f"The store {self._path} failed: {error}")


def _is_outage(error: StoreError) -> bool:
    return _code(error.__cause__) in _OUTAGES


def _code(error: BaseException | None) -> int:
    """SQLite's primary result code, or 0 if the error is not its own."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _numbered(*values: Any) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values, 1)}

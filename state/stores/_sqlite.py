"""SQLite, in WAL mode with full syncs. One connection writes and one reads, both off the event loop."""

import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Self, TypeVar

import anyio
import anyio.to_thread

from .._errors import DamagedJournalError, StoreError
from ..journal._log import Append
from . import _file_locks
from ._database import Database, schema
from ._sqlite_writer import Writer

T = TypeVar("T")

_BUSY_SECONDS = 30
_ADVANCE = """
    UPDATE greenroom_journals SET length = ?, checksum = ?, label = ?, status = ?, turns = ?, updated = ?
    WHERE id = ? AND length = ? AND checksum = ?
"""
_CREATE = """
    INSERT OR IGNORE INTO greenroom_journals (length, checksum, label, status, turns, updated, id)
    VALUES (?, ?, ?, ?, ?, ?, ?)
"""


class SqliteDatabase(Database):
    _writer: Writer

    def __init__(self, path: Path, create: bool) -> None:
        self._path, self._create = path, create
        self._locks, self._held = f"{path.resolve()}-locks", set[str]()
        self._one_reader, self._reader_is_free = anyio.CapacityLimiter(1), Lock()

    @classmethod
    async def open(cls, path: Path, create: bool) -> Self:
        database = cls(path, create)
        await database._in_thread(database._connect)
        database._writer = Writer(database._writing)
        return database

    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        named = {str(number): value for number, value in enumerate(values, 1)}
        return await self._in_thread(lambda: self._reading.execute(query, named).fetchall())

    async def append(self, append: Append) -> bool:
        return await self._commit(partial(self._append, append))

    async def save_actor(self, key: str, data: bytes) -> None:
        query = "INSERT OR REPLACE INTO greenroom_actors VALUES (?, ?)"
        await self._commit(lambda: self._writing.execute(query, (key, data)).close())

    async def delete(self, id: str) -> None:
        def delete() -> None:
            for table in ("greenroom_journals", "greenroom_rows"):
                self._writing.execute(f"DELETE FROM {table} WHERE id = ?", [id])

        await self._commit(delete)

    async def settle(self, id: str) -> None:
        await self._writer.settle()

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

    async def close(self) -> None:
        await self._writer.close()
        await self._in_thread(self._disconnect)
        for id in list(self._held):
            await self.unlock(id)

    def _append(self, append: Append) -> bool:
        id, position, previous, length, checksum, rows, *summary = append
        values = [length, checksum, *summary, id]
        query, values = (_ADVANCE, [*values, position, previous]) if position else (_CREATE, values)
        if not self._writing.execute(query, values).rowcount:
            return False
        for number, row in enumerate(rows, position):
            self._writing.execute("INSERT INTO greenroom_rows VALUES (?, ?, ?)", (id, number, row))
        return True

    def _connect(self) -> None:
        if not self._create and not self._path.exists():
            raise StoreError(f"There is no store at {self._path}")
        self._writing, self._reading = (
            sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            for _ in range(2)
        )
        try:
            if not self._writing.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'greenroom_actors'"
            ).fetchall():
                if not self._create:
                    raise StoreError(f"{self._path} is not a greenroom store")
                self._set_up()
            self._writing.execute("PRAGMA synchronous = FULL")
        except BaseException:
            self._disconnect()
            raise

    def _set_up(self) -> None:
        # Changing the journal mode does not wait for a busy file, so processes that start at once take turns.
        with _file_locks.turn(self._locks):
            self._writing.execute("PRAGMA journal_mode = WAL")
            self._writing.executescript(f"BEGIN IMMEDIATE; {schema('BLOB', 'TEXT')} COMMIT;")

    def _disconnect(self) -> None:
        self._reading.close()
        self._writing.close()

    async def _commit(self, work: Callable[[], T]) -> T:
        try:
            return await self._writer.commit(work)
        except Exception as error:  # it may be that of another write in the transaction
            raise self._named(error) from error

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def alone() -> T:
            with self._reader_is_free:  # a cancelled asyncio task gives up the limiter, but not its thread
                return work()

        try:
            return await anyio.to_thread.run_sync(alone, limiter=self._one_reader)
        except (sqlite3.Error, OSError) as error:
            raise self._named(error) from error

    def _named(self, error: Exception) -> Exception:
        damaged = getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT")
        return (DamagedJournalError if damaged else StoreError)(f"The store {self._path} failed: {error}")

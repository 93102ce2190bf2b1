"""SQLite, in WAL mode with full syncs. One connection writes and one reads, each in a thread."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio.to_thread

from .._errors import DamagedJournalError, StoreError
from . import _file_locks
from ._database import Append, Database, schema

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
    def __init__(self, path: Path, create: bool) -> None:
        super().__init__()
        self._path, self._held = path, set[str]()
        self._locks = f"{path.resolve()}-locks"
        self._writing, self._reading = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._create = create

    @classmethod
    async def open(cls, path: Path, create: bool) -> Self:
        database = cls(path, create)
        await database._run(database._writing, database._connect)
        return database

    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        named = {str(number): value for number, value in enumerate(values, 1)}
        return await self._run(self._reading, lambda: self._reader.execute(query, named).fetchall())

    async def delete(self, id: str) -> None:
        def delete() -> None:
            for table in ("greenroom_journals", "greenroom_rows"):
                self._writer.execute(f"DELETE FROM {table} WHERE id = ?", [id])

        await self._transact(delete)

    async def lock(self, id: str) -> bool:
        with self._naming_errors():
            if taken := _file_locks.acquire(self._locks, id):
                self._held.add(id)
            return taken

    async def unlock(self, id: str) -> None:
        if id in self._held:
            self._held.remove(id)
            _file_locks.release(self._locks, id)

    async def close(self) -> None:
        await super().close()
        for thread, connection in ((self._reading, self._reader), (self._writing, self._writer)):
            await self._run(thread, connection.close)
            thread.shutdown()
        for id in list(self._held):
            await self.unlock(id)

    async def _append_all(self, appends: dict[str, Append]) -> set[str]:
        return await self._transact(lambda: {id for id, append in appends.items() if self._append(append)})

    def _append(self, append: Append) -> bool:
        id, position, previous, length, checksum, rows, *summary = append
        values = [length, checksum, *summary, id]
        query, values = (_ADVANCE, [*values, position, previous]) if position else (_CREATE, values)
        if not self._writer.execute(query, values).rowcount:
            return False
        numbered = [(id, number, row) for number, row in enumerate(rows, position)]
        self._writer.executemany("INSERT INTO greenroom_rows VALUES (?, ?, ?)", numbered)
        return True

    async def _save_all(self, states: dict[str, bytes]) -> set[str]:
        query = "INSERT OR REPLACE INTO greenroom_actors VALUES (?, ?)"
        await self._transact(lambda: self._writer.executemany(query, states.items()))
        return set(states)

    def _connect(self) -> None:
        if not self._create and not self._path.exists():
            raise StoreError(f"There is no store at {self._path}")
        self._writer, self._reader = (
            sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            for _ in range(2)
        )
        try:
            if not self._writer.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'greenroom_actors'"
            ).fetchall():
                if not self._create:
                    raise StoreError(f"{self._path} is not a greenroom store")
                self._set_up()
            self._writer.execute("PRAGMA synchronous = FULL")
        except BaseException:
            self._writer.close()
            self._reader.close()
            raise

    def _set_up(self) -> None:
        # Changing the journal mode does not wait for a busy file, so processes that start at once take turns.
        with _file_locks.turn(self._locks):
            self._writer.execute("PRAGMA journal_mode = WAL")
            self._writer.executescript(f"BEGIN IMMEDIATE; {schema('BLOB', 'TEXT')} COMMIT;")

    async def _transact(self, work: Callable[[], T]) -> T:
        def transaction() -> T:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return work()

        return await self._run(self._writing, transaction)

    async def _run(self, thread: Executor, work: Callable[[], T]) -> T:
        with self._naming_errors():
            if loop := asyncio._get_running_loop():  # a fraction of the cost of anyio's threads
                return await loop.run_in_executor(thread, work)
            return await anyio.to_thread.run_sync(thread.submit(work).result)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, RuntimeError) as error:  # the last, once it is closed
            damaged = getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT")
            raise (DamagedJournalError if damaged else StoreError)(
                f"The store {self._path} failed: {error}"
            ) from error

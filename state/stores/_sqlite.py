"""SQLite, in WAL mode with full syncs. One connection writes and one reads, both off the event loop."""

import json
import re
import sqlite3
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeVar

import anyio

from greenroom.runtime._internal import Future

from .._errors import DamagedJournalError, StoreError
from . import _file_locks
from ._channels import DatagramChannel
from ._commits import write_to_sqlite
from ._database import C, Database, Rows, Save, Statement
from ._errors import UnstorableError
from ._gauges import unwatch, watch
from ._group_commit import GroupCommit, Retry
from ._sqlite_thread import SqliteThread
from ._upgrades import READ_VERSION, THIS_RELEASE, VERSION, checked_version, statements_from

T = TypeVar("T")

_BUSY_SECONDS = 30
_BUSY_SECONDS_A_TRY = 1  # of a write, which is tried again
_MILLISECONDS_A_SCRUB = 50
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
_NOT_IN_WAL_MODE = b"\1\1"  # the write and read versions in a file's header
_ALIAS = r"\bt\."
_SAVE = f"INSERT OR REPLACE INTO greenroom_actors (key, data, store_version) VALUES (?, ?, {VERSION})"


class SqliteDatabase(Database):
    NOW = "(julianday('now') - 2440587.5) * 86400"
    UPTIME = "1e300"
    FIND = "instr"

    channel: DatagramChannel

    def __init__(self, path: Path, outage_timeout: float) -> None:
        self._path, self._locks, self.channel = path, f"{path.resolve()}-locks", DatagramChannel(path)
        self.name = str(path.resolve())
        self._writer, self._reader = SqliteThread(), SqliteThread()
        self.retry = Retry(outage_timeout, lambda error: _is_outage(error) and not self.has_given_up)
        self.commits = GroupCommit(partial(self._commit, write_to_sqlite), self.retry, self._writer.run)
        self._saves = GroupCommit(partial(self._commit, _save), self.retry, self._writer.run)
        self._version, self._is_set_up, self._has_threads = 0, False, True

    @classmethod
    async def open(cls, path: Path, create: bool, outage_timeout: float) -> Self:
        database = cls(path, outage_timeout)
        try:
            await database._in_thread(database._writer, partial(database._connect, create))
        except BaseException:
            database._stop_threads()
            raise
        watch(database)
        return database

    async def close(self) -> None:
        unwatch(self)
        await super().close()
        await self.channel.close()
        try:
            await self._in_thread(self._reader, self._reading.close)
            await self._in_thread(self._writer, self._writing.close)
        finally:
            self._stop_threads()

    def _stop_threads(self) -> None:
        self._has_threads = False
        self._writer.stop()
        self._reader.stop()

    # Reads

    async def fetch_once(self, query: str, *values: Any) -> Rows:
        return await self._in_thread(self._reader, partial(self._read, query, *values))

    def reader(
        self, statement: Callable[[list[C]], Statement], results: Callable[[list[C], Rows], list[Any]]
    ) -> GroupCommit[C]:
        return GroupCommit(
            lambda batch: results(batch, self._read(*statement(batch))),
            self.retry,
            partial(self._run, self._reader),
        )

    def _read(self, query: str, *values: Any) -> Rows:
        try:
            return self._reading.execute(query, _numbered(*values)).fetchall()
        except sqlite3.Error as error:
            raise self._named(error) from error

    def fetch_blocking(self, query: str, *values: Any) -> Rows:
        location = f"{Path(self.name).as_uri()}?mode=ro"
        with self._naming_errors(), closing(sqlite3.connect(location, uri=True)) as connection:
            is_current = _read_version(connection) == VERSION
            return connection.execute(query, _numbered(*values)).fetchall() if is_current else []

    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        numbers = range(1, len(columns.split(",")) + 1)
        fields = ", ".join(f"json_extract(value, '$[{number - 1}]')" for number in numbers)
        wanted = f"WITH wanted ({columns}) AS MATERIALIZED (SELECT {fields} FROM json_each($1))"
        return (f"{wanted} {query}", json.dumps(rows), *(None for _ in numbers[1:]))

    def lookup(self, table: str, name: str, where: str, order: str = "") -> str:
        if not order:
            by_key = f"INDEXED BY sqlite_autoindex_{table}_1"  # or it scans a table that once had one row
            return f"CROSS JOIN {table} AS {name} {by_key} ON {re.sub(_ALIAS, f'{name}.', where)}"
        found = f"SELECT rowid FROM {table} AS t WHERE {where} {order}"
        return f"CROSS JOIN {table} AS {name} ON {name}.rowid IN ({found})"

    async def version(self) -> int:
        if self._version < VERSION:
            found = await self._in_thread(self._reader, partial(_read_version, self._reading))
            self._version = max(self._version, found)
        return self._version

    # Writes

    async def write_once(self, *statements: Statement) -> Rows:
        return await self._in_thread(self._writer, partial(self._commit, _transact, statements))

    def write_from_thread(self, query: str, *values: Any) -> None:
        with self._naming_errors(), closing(sqlite3.connect(self._path)) as connection, connection:
            connection.execute(query, _numbered(*values))

    async def scrub(self) -> None:
        """SQLite keeps every writer out while it waits for a reader, such as a backup. So tries are short."""

        def empty_log() -> bool:
            self._reading.execute(f"PRAGMA busy_timeout = {_MILLISECONDS_A_SCRUB}")
            try:
                [[busy, _, _]] = self._reading.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._reading.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")
            return not busy

        deadline, pause = monotonic() + _BUSY_SECONDS, 0.01
        while not await self._in_thread(self._reader, empty_log):
            if monotonic() > deadline:
                problem = "a long read by another program keeps deleted text in its log"
                raise self._named(sqlite3.OperationalError(problem))
            await anyio.sleep(pause := min(2 * pause, 0.5))

    def _commit(self, write: Callable[[sqlite3.Connection, Any], T], batch: Any) -> T:
        try:
            if not self._is_set_up:
                self._set_up()
            with self._writing:
                self._writing.execute("BEGIN IMMEDIATE")
                return write(self._writing, batch)
        except _REFUSALS as error:
            raise UnstorableError(f"The store {self._path} cannot hold this: {error}") from error
        except (sqlite3.Error, OSError) as error:
            raise self._named(error) from error

    # Every worker is on this machine, and locks a byte of one file.

    def show_life(self, worker: str) -> None:
        with self._naming_errors():
            _file_locks.acquire(self._locks, worker)

    def end_life(self, worker: str, *, leave_proof: bool = False) -> None:
        _file_locks.release(self._locks, worker)

    def is_dead(self, worker: str) -> bool:
        with self._naming_errors():
            return not _file_locks.is_held(self._locks, worker)

    async def is_locked_by_older(self, id: str) -> bool:
        return not self.is_dead(id)  # they locked a byte for each conversation

    # Opening and upgrading

    def _connect(self, create: bool) -> None:
        if not create and not self._path.exists():
            raise StoreError(f"There is no store at {self._path}")
        _refuse_stale_log(Path(self.name))
        self._writing, self._reading = (
            sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            for _ in range(2)
        )
        try:
            self._version = _read_version(self._writing)
            self._writing.create_function(THIS_RELEASE, 0, bool)
            self._writing.execute("PRAGMA synchronous = FULL")
            self._writing.execute("PRAGMA fullfsync = ON")  # or macOS leaves a commit in the drive's cache
            self._writing.execute("PRAGMA secure_delete = ON")  # what is deleted is overwritten
            for connection in self._writing, self._reading:
                connection.execute("PRAGMA temp_store = MEMORY")
            if not self._version:
                if not create:
                    raise StoreError(f"{self._path} is not a greenroom store")
                self._set_up()
            self._writing.execute(f"PRAGMA wal_autocheckpoint = {_PAGES_A_CHECKPOINT}")
            self._writing.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS_A_TRY}")
        except BaseException:
            self._reading.close()
            self._writing.close()
            raise

    def _set_up(self) -> None:
        """Before the first write. The file may be new or old, or a backup that is not in WAL mode."""
        if self._writing.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
            # Changing the mode does not wait for a busy file, so processes that start at once take turns.
            with _file_locks.turn(self._locks):
                self._writing.execute("PRAGMA journal_mode = WAL")
        with self._writing:
            self._writing.execute("BEGIN IMMEDIATE")
            steps, rows = statements_from(_read_version(self._writing), "sqlite"), None
            with suppress(StopIteration):
                while True:
                    rows = _transact(self._writing, [steps.send(rows)])
        self._version, self._is_set_up = VERSION, True

    # The threads

    def _run(self, thread: SqliteThread, job: Callable[[], Any], report: Callable[[Any], None]) -> None:
        """After a close the job only meets a closed connection, which needs no thread."""
        thread.run(job, report) if self._has_threads else thread.do(job, report)

    async def _in_thread(self, thread: SqliteThread, job: Callable[[], T]) -> T:
        def report(outcome: T | Exception) -> None:
            future.end(error=outcome) if isinstance(outcome, Exception) else future.end(outcome)

        future: Future[T] = Future()
        self._run(thread, job, report)
        with self._naming_errors():
            return await future.get()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._named(error) from error

    def _named(self, error: Exception) -> Exception:
        kind = DamagedJournalError if _code(error) == sqlite3.SQLITE_CORRUPT else StoreError
        return kind(f"The store {self._path} failed: {error}")


def _refuse_stale_log(path: Path) -> None:
    """A backup that is copied over a crashed store lies beside that store's log, which SQLite would apply.

    A file from `VACUUM INTO` is not in WAL mode, so no log can be its own. Another process reads the header,
    since closing the file here would drop the locks that this process's connections have on it.
    """
    log = Path(f"{path}-wal")
    with suppress(OSError):
        if log.stat().st_size:
            header = subprocess.run(["dd", f"if={path}", "bs=20", "count=1"], capture_output=True).stdout
            if header.startswith(b"SQLite format 3") and header[18:] == _NOT_IN_WAL_MODE:
                raise StoreError(
                    f"{log} is the log of an earlier file, and would damage {path}. If you have restored a "
                    f"backup, stop every worker, and remove that log and {path}-shm."
                )


def _transact(connection: sqlite3.Connection, statements: Sequence[Statement]) -> Rows:
    return [connection.execute(query, _numbered(*values)).fetchall() for query, *values in statements][-1]


def _save(connection: sqlite3.Connection, saves: list[Save]) -> list[None]:
    connection.executemany(_SAVE, [save.value for save in saves])
    return [None] * len(saves)


def _read_version(connection: sqlite3.Connection) -> int:
    tables = {name for [name] in connection.execute("SELECT name FROM sqlite_master")}
    if "greenroom_store" not in tables:
        return int("greenroom_actors" in tables)
    [[version]] = connection.execute(READ_VERSION)
    return checked_version(version)


def _is_outage(error: StoreError) -> bool:
    return _code(error.__cause__) in _OUTAGES


def _code(error: BaseException | None) -> int:
    """SQLite's primary result code, or 0 if the error is not its own."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _numbered(*values: Any) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values, 1)}

"""PostgreSQL, through asyncpg, and so on asyncio only."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Self, TypeVar

from .._errors import StoreError
from . import _file_locks
from ._channels import private_folder
from ._commits import Holders, Write, write_to_postgres
from ._database import C, Database, Rows, Save, Statement, lock_number
from ._gauges import unwatch, watch
from ._group_commit import GroupCommit, Retry
from ._postgres_channel import NotifyChannel
from ._postgres_server import Server, is_outage
from ._upgrades import READ_VERSION, VERSION, checked_version, statements_from

T = TypeVar("T")

_SECONDS_A_TRY, _BYTES_A_SECOND = 10, 1_000_000  # a write that is slower is tried again on a new connection
_SAVE = f"""
    INSERT INTO greenroom_actors (key, data, store_version)
    SELECT *, {VERSION} FROM unnest($1::text[], $2::bytea[])
    ON CONFLICT (key) DO UPDATE SET data = excluded.data, store_version = excluded.store_version
"""
# Not `to_regclass`, whose cache may not know yet what another process has just created.
_TABLES = """
    SELECT relname FROM pg_class
    WHERE relname IN ('greenroom_store', 'greenroom_actors') AND pg_table_is_visible(oid)
"""
# Version 1 took an advisory lock for each conversation, and version 2 one for each holder in a table.
_OLDER_LOCK = """
    SELECT 1 FROM pg_locks
    WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint) = ({})
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class PostgresDatabase(Database):
    NOW = "extract(epoch FROM statement_timestamp())::float8"
    UPTIME = "extract(epoch FROM statement_timestamp() - pg_postmaster_start_time())::float8"
    FIND = "strpos"

    channel: NotifyChannel

    def __init__(self, server: Server, outage_timeout: float) -> None:
        self._server, self.channel = server, NotifyChannel(server)
        self.name = server.name
        self.retry = Retry(outage_timeout, is_outage)
        self.commits = GroupCommit(self._commit_all, self.retry)
        self._saves = GroupCommit(self._save_all, self.retry)
        self._version = 0
        self._upgrading = asyncio.Lock()
        self._proofs = private_folder()

    @classmethod
    async def open(cls, location: str, create: bool, outage_timeout: float) -> Self:
        if asyncio._get_running_loop() is None:
            raise StoreError("The PostgreSQL store needs asyncio")
        database = cls(Server(location), outage_timeout)
        try:
            if not await database.version():
                if not create:
                    raise StoreError("The database holds no greenroom store")
                await database.upgrade()
        except BaseException:
            await database.close()
            raise
        watch(database)
        return database

    def give_up(self) -> None:
        self._server.cut_off()

    async def close(self) -> None:
        unwatch(self)
        await super().close()
        await self.channel.close()
        await self._server.close()

    # Reads

    async def fetch_once(self, query: str, *values: Any) -> Rows:
        return await self._server.fetch(query, *values)

    def reader(
        self, statement: Callable[[list[C]], Statement], results: Callable[[list[C], Rows], list[Any]]
    ) -> GroupCommit[C]:
        async def read(batch: list[C]) -> list[Any]:
            return results(batch, await self._server.fetch(*statement(batch), timeout=_SECONDS_A_TRY * 3))

        return GroupCommit(read, self.retry)

    def fetch_blocking(self, query: str, *values: Any) -> Rows:
        async def read() -> Rows:
            async with self._server.own_connection(_SECONDS_A_TRY) as connection:
                is_current = await _read_version(connection) == VERSION
                return list(await connection.fetch(query, *values)) if is_current else []

        return _run_apart(read)

    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        values = list(zip(*rows, strict=True))
        arrays = ", ".join(f"${number}::text[]" for number in range(1, len(values) + 1))
        return (f"WITH wanted ({columns}) AS (SELECT * FROM unnest({arrays})) {query}", *values)

    def lookup(self, table: str, name: str, where: str, order: str = "") -> str:
        return (
            f"CROSS JOIN LATERAL (SELECT * FROM {table} AS t WHERE {where} {order or 'OFFSET 0'}) AS {name}"
        )

    # Versions

    async def version(self) -> int:
        if self._version < VERSION:
            found = await _read_version(self._server)
            self._version = max(self._version, found)
        return self._version

    async def upgrade(self) -> None:
        async with self._upgrading:
            if self._version == VERSION:
                return
            async with self._server.transaction() as connection:
                await connection.execute("SELECT pg_advisory_xact_lock($1)", lock_number(""))
                # While this waits for a table, as behind a backup, every reader waits behind it.
                await connection.execute("SET LOCAL lock_timeout = '5s'")
                # Converting a large inbox may take long between two statements.
                await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
                steps, rows = statements_from(await _read_version(connection), "postgres"), None
                with suppress(StopIteration):
                    while True:
                        rows = await connection.fetch(*steps.send(rows))
            self._version = VERSION

    async def prepare_for_cluster(self) -> None:
        await self.upgrade()

    async def is_locked_by_older(self, id: str) -> bool:
        if self._version == 1:
            return bool(await self.fetch(_OLDER_LOCK.format("$1::bigint"), lock_number(id)))
        return bool(
            await self.fetch(_OLDER_LOCK.format("SELECT holder FROM greenroom_locks WHERE id = $1"), id)
        )

    # Writes

    async def write_once(self, *statements: Statement) -> Rows:
        if self._version < VERSION:
            await self.upgrade()
        if len(statements) == 1:
            return await self._server.fetch(*statements[0])
        async with self._server.transaction() as connection:
            results: list[Rows] = [await connection.fetch(*each) for each in statements]
        return results[-1]

    def write_from_thread(self, query: str, *values: Any) -> None:
        async def write() -> None:
            async with self._server.own_connection(2 * _SECONDS_A_TRY) as connection:
                await connection.execute(query, *values)

        asyncio.run(write())

    async def _commit_all(self, writes: list[Write]) -> list[Holders | None]:
        if self._version < VERSION:
            await self.upgrade()
        timeout = _SECONDS_A_TRY + sum(map(attrgetter("size"), writes)) / _BYTES_A_SECOND
        return await write_to_postgres(partial(self._server.fetch, timeout=timeout), writes)

    async def _save_all(self, saves: list[Save]) -> list[None]:
        states = [save.value for save in saves]
        await self.upgrade()
        timeout = _SECONDS_A_TRY + sum(len(data) for _, data in states) / _BYTES_A_SECOND
        await self._server.fetch(_SAVE, *zip(*states, strict=True), timeout=timeout)
        return [None] * len(states)

    # A worker of this machine and user has a file, which its process locks. No file proves nothing.

    def show_life(self, worker: str) -> None:
        if self._proofs:
            with suppress(OSError):
                _file_locks.acquire(str(self._proofs / worker), worker)

    def end_life(self, worker: str, *, leave_proof: bool = False) -> None:
        if self._proofs:
            with suppress(OSError):
                if not leave_proof:
                    (self._proofs / worker).unlink()
            _file_locks.release(str(self._proofs / worker), worker)

    def is_dead(self, worker: str) -> bool:
        with suppress(OSError):
            return (
                self._proofs is not None and _file_locks.is_held(str(self._proofs / worker), worker) is False
            )
        return False


def _run_apart(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """On an event loop of its own, and so in a thread of its own if this one is running a loop."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(call())
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(call())).result()


async def _read_version(source: Any) -> int:
    """`source` is the server or a connection."""
    tables = {name for [name] in await source.fetch(_TABLES)}
    if "greenroom_store" not in tables:
        return int("greenroom_actors" in tables)
    [[version]] = await source.fetch(READ_VERSION)
    return checked_version(version)

"""PostgreSQL, through asyncpg, and so on asyncio only."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

from .._errors import StoreError
from ..journal._log import Append
from ._actor_commits import ActorWrite, write_to_postgres
from ._database import READ_JOURNAL, Database, Statement, lock_number, unstored_part
from ._group_commit import GroupCommit, Retry
from ._postgres_locks import ADVISORY_HOLDERS, PostgresLocks
from ._postgres_server import Server, is_outage
from ._upgrades import READ_VERSION, VERSION, checked_version, statements_from

_SECONDS_A_TRY, _BYTES_A_SECOND = 10, 1_000_000  # a write that is slower is tried again on a new connection
_HEAD = "label, status, turns, updated, overview, owner, team, parent, active"
_APPEND = f"""
    WITH batch AS (
        SELECT * FROM unnest(
            $1::text[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[],
            $6::text[], $7::text[], $8::bigint[], $9::float8[],
            $10::bytea[], $11::text[], $12::text[], $13::text[], $14::float8[]
        ) AS batch (id, position, previous, length, checksum, {_HEAD})
    ), created AS (
        INSERT INTO greenroom_journals (id, length, checksum, {_HEAD})
        SELECT id, length, checksum, {_HEAD} FROM batch WHERE position = 0
        ON CONFLICT DO NOTHING RETURNING id
    ), advanced AS (
        UPDATE greenroom_journals AS head
        SET (length, checksum, {_HEAD})
            = (batch.length, batch.checksum, batch.{_HEAD.replace(" ", " batch.")})
        FROM batch WHERE (head.id, head.length, head.checksum) = (batch.id, batch.position, batch.previous)
        RETURNING head.id
    )
    INSERT INTO greenroom_rows (id, position, data, store_version)
    SELECT *, {VERSION} FROM unnest($15::text[], $16::bigint[], $17::bytea[]) AS new (id, position, data)
    WHERE id IN (SELECT id FROM created UNION SELECT id FROM advanced)
    RETURNING id
"""
_SAVE = f"""
    INSERT INTO greenroom_actors (key, data, store_version)
    SELECT *, {VERSION} FROM unnest($1::text[], $2::bytea[])
    ON CONFLICT (key) DO UPDATE SET data = excluded.data, store_version = excluded.store_version
"""
_STILL_HELD = (
    "SELECT id FROM greenroom_locks WHERE holder = $1 AND id = ANY($2::text[]) ORDER BY id FOR SHARE"
)
# Not `to_regclass`, whose cache may not know yet what another process has just created.
_TABLES = """
    SELECT relname FROM pg_class
    WHERE relname IN ('greenroom_store', 'greenroom_actors') AND pg_table_is_visible(oid)
"""


class PostgresDatabase(Database):
    NOW = "extract(epoch FROM statement_timestamp())::float8"

    def __init__(self, server: Server, outage_timeout: float, grace_period: float) -> None:
        self._server = server
        self._locks = PostgresLocks(server, outage_timeout, grace_period)
        retry = self.retry = Retry(outage_timeout, is_outage)
        self._actor_writes = GroupCommit(self._write_actors, retry)
        self._appends = GroupCommit(self._append_all, retry)
        self._saves = GroupCommit(self._save_all, retry)
        self._deletes = GroupCommit(self._delete_all, retry)
        self._version = 0
        self._upgrading = asyncio.Lock()

    @classmethod
    async def open(cls, location: str, create: bool, outage_timeout: float, grace_period: float) -> Self:
        if asyncio._get_running_loop() is None:
            raise StoreError("The PostgreSQL store needs asyncio")
        database = cls(await Server.open(location), outage_timeout, grace_period)
        try:
            database._version = await _read_version(database._server)
            if not database._version:
                if not create:
                    raise StoreError("The database holds no greenroom store")
                await database.upgrade()
        except BaseException:
            await database.close()
            raise
        return database

    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        return await self._server.fetch(query, *values)

    def with_rows(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Statement:
        values = list(zip(*rows, strict=True))
        arrays = ", ".join(f"${number}::text[]" for number in range(1, len(values) + 1))
        return (
            f"WITH wanted ({columns}) AS NOT MATERIALIZED (SELECT * FROM unnest({arrays})) {query}",
            *values,
        )

    async def upgrade(self) -> None:
        async with self._upgrading:
            if self._version == VERSION:
                return
            async with self._server.transaction() as connection:
                await connection.execute("SELECT pg_advisory_xact_lock($1)", lock_number(""))
                # While this waits for a table, as behind a backup, every reader waits behind it.
                await connection.execute("SET LOCAL lock_timeout = '5s'")
                for statement in statements_from(await _read_version(connection), "postgres"):
                    await connection.execute(statement)
            self._version = VERSION

    async def prepare_for_cluster(self) -> None:
        await self.upgrade()

    async def close(self) -> None:
        await super().close()
        await self._locks.close()
        await self._server.close()

    # Locks

    async def lock(self, id: str) -> bool:
        await self.upgrade()
        return await self._locks.lock(id)

    async def unlock(self, id: str) -> None:
        await self._locks.unlock(id)

    def holds(self, id: str) -> bool:
        return self._locks.holds(id)

    async def regain(self, id: str) -> bool:
        return await self._locks.regain(id)

    async def is_locked(self, id: str) -> bool:
        if await self.is_upgraded():
            return await self._locks.is_locked(id)
        return bool(await self.fetch(f"SELECT 1 {ADVISORY_HOLDERS}", lock_number(id)))

    async def is_unattended(self, id: str) -> bool:
        if await self.is_upgraded():
            return await self._locks.is_unattended(id)
        return not await self.is_locked(id)

    async def break_lock(self, id: str) -> None:
        await self.upgrade()
        await self._locks.break_lock(id)

    async def is_upgraded(self) -> bool:
        """In version 1, each conversation has an advisory lock instead."""
        if self._version < 2:
            version = await _read_version(self._server)
            self._version = max(self._version, version)
        return self._version >= 2

    # Writes

    async def write(self, *statements: Statement) -> Sequence[Sequence[Any]]:
        return await self.patiently(partial(self._transact, statements))

    async def _transact(self, statements: Sequence[Statement]) -> Sequence[Sequence[Any]]:
        await self.upgrade()
        if len(statements) == 1:
            return await self._server.fetch(*statements[0])
        async with self._server.transaction() as connection:
            results: list[Sequence[Sequence[Any]]] = [await connection.fetch(*each) for each in statements]
        return results[-1]

    async def _write_actors(self, writes: dict[str, ActorWrite]) -> set[str]:
        await self.upgrade()
        timeout = _SECONDS_A_TRY + sum(write.size for write in writes.values()) / _BYTES_A_SECOND
        return await write_to_postgres(partial(self._server.fetch, timeout=timeout), writes)

    async def _append_all(self, appends: dict[str, Append]) -> set[str]:
        await self.upgrade()
        heads = [(*append[:5], *append[6:]) for append in appends.values()]
        rows = [
            (id, position, row)
            for id, append in appends.items()
            for position, row in enumerate(append.rows, append.position)
        ]
        timeout = _time_for(row for _, _, row in rows)
        columns = [*zip(*heads, strict=True), *zip(*rows, strict=True)]
        accepted = {id for [id] in await self._server.fetch(_APPEND, *columns, timeout=timeout)}
        for id in appends.keys() - accepted:
            rest = unstored_part(appends[id], await self.fetch(READ_JOURNAL, id, appends[id].position))
            if rest is not None and (not rest.rows or await self._append_all({id: rest})):
                accepted.add(id)
        return accepted

    async def _save_all(self, states: dict[str, bytes]) -> set[str]:
        await self.upgrade()
        await self._server.fetch(
            _SAVE, list(states), list(states.values()), timeout=_time_for(states.values())
        )
        return set(states)

    async def _delete_all(self, ids: dict[str, None]) -> set[str]:
        async with self._server.transaction() as connection:
            held = [id for [id] in await connection.fetch(_STILL_HELD, self._locks.holder, list(ids))]
            await connection.execute("DELETE FROM greenroom_rows WHERE id = ANY($1::text[])", held)
            await connection.execute("DELETE FROM greenroom_journals WHERE id = ANY($1::text[])", held)
        return set(held)


async def _read_version(source: Any) -> int:
    """`source` is the server or a connection."""
    tables = {name for [name] in await source.fetch(_TABLES)}
    if "greenroom_store" not in tables:
        return int("greenroom_actors" in tables)
    [[version]] = await source.fetch(READ_VERSION)
    return checked_version(version)


def _time_for(values: Iterable[bytes]) -> float:
    return _SECONDS_A_TRY + sum(map(len, values)) / _BYTES_A_SECOND

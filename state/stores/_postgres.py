"""PostgreSQL, through asyncpg, and so on asyncio only."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from greenroom.runtime import needs_extra

from .._errors import StoreError
from ..journal._log import Append
from ._database import Database, lock_number, schema
from ._group_commit import GroupCommit

with needs_extra("postgres"):
    import asyncpg

_TIMEOUTS = {"timeout": 10, "command_timeout": 60}
# So that the server frees a vanished host's locks in half a minute, rather than in hours.
_KEEPALIVE = {"tcp_keepalives_idle": "15", "tcp_keepalives_interval": "5", "tcp_keepalives_count": "3"}
_APPEND = """
    WITH batch AS (
        SELECT * FROM unnest(
            $1::text[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[],
            $6::text[], $7::text[], $8::bigint[], $9::float8[]
        ) AS batch (id, position, previous, length, checksum, label, status, turns, updated)
    ), created AS (
        INSERT INTO greenroom_journals
        SELECT id, length, checksum, label, status, turns, updated FROM batch WHERE position = 0
        ON CONFLICT DO NOTHING RETURNING id
    ), advanced AS (
        UPDATE greenroom_journals AS head
        SET (length, checksum, label, status, turns, updated)
            = (batch.length, batch.checksum, batch.label, batch.status, batch.turns, batch.updated)
        FROM batch WHERE (head.id, head.length, head.checksum) = (batch.id, batch.position, batch.previous)
        RETURNING head.id
    )
    INSERT INTO greenroom_rows
    SELECT * FROM unnest($10::text[], $11::bigint[], $12::bytea[]) AS new (id, position, data)
    WHERE id IN (SELECT id FROM created UNION SELECT id FROM advanced)
    RETURNING id
"""
_SAVE = """
    INSERT INTO greenroom_actors SELECT * FROM unnest($1::text[], $2::bytea[])
    ON CONFLICT (key) DO UPDATE SET data = excluded.data
"""
_BREAK_LOCK = """
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = $1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_DELETE = """
    WITH head AS (DELETE FROM greenroom_journals WHERE id = $1) DELETE FROM greenroom_rows WHERE id = $1
"""


class PostgresDatabase(Database):
    is_shared = True

    def __init__(self, url: str, pool: Any) -> None:
        self._appends, self._saves = GroupCommit(self._append_all), GroupCommit(self._save_all)
        self._url, self._pool = url, pool
        self._session: Any = None  # the connection that holds this store's advisory locks
        self._session_turn = asyncio.Lock()
        self._held: set[str] = set()

    @classmethod
    async def open(cls, url: str, create: bool) -> Self:
        if asyncio._get_running_loop() is None:
            raise StoreError("The PostgreSQL store needs asyncio")
        with _naming_errors():
            database = cls(
                url, await asyncpg.create_pool(url, min_size=0, max_size=4, reset=_no_reset, **_TIMEOUTS)
            )
        try:
            [[exists]] = await database.fetch("SELECT to_regclass('greenroom_actors') IS NOT NULL")
            if not exists and not create:
                raise StoreError("The database holds no greenroom store")
            if not exists:
                tables = schema("BYTEA", 'TEXT COLLATE "C"')
                with _naming_errors():
                    await database._pool.execute(f"SELECT pg_advisory_xact_lock({lock_number('')}); {tables}")
        except BaseException:
            database._pool.terminate()
            raise
        return database

    async def fetch(self, query: str, *values: Any) -> Sequence[Sequence[Any]]:
        with _naming_errors():
            rows: list[Sequence[Any]] = await self._pool.fetch(query, *values)
        return rows

    async def append(self, append: Append) -> bool:
        return await self._appends.submit(append.id, append)

    async def save_actor(self, key: str, data: bytes) -> None:
        await self._saves.submit(key, data)

    async def settle(self, id: str) -> None:
        await self._appends.settle(id)

    async def delete(self, id: str) -> None:
        await self.fetch(_DELETE, id)

    async def lock(self, id: str) -> bool:
        async with self._session_turn:
            if id in self._held:  # a session may take its own lock twice
                return False
            with _naming_errors():
                if self._session is None or self._session.is_closed():
                    self._session = await asyncpg.connect(self._url, server_settings=_KEEPALIVE, **_TIMEOUTS)
                if taken := await self._session.fetchval("SELECT pg_try_advisory_lock($1)", lock_number(id)):
                    self._held.add(id)
            return bool(taken)

    async def unlock(self, id: str) -> None:
        async with self._session_turn:
            if id in self._held:
                self._held.remove(id)
                with suppress(StoreError), _naming_errors():  # a lost session has lost its locks too
                    await self._session.execute("SELECT pg_advisory_unlock($1)", lock_number(id))

    async def break_lock(self, id: str) -> None:
        await self.fetch(_BREAK_LOCK, lock_number(id))

    async def close(self) -> None:
        await self._appends.settle()
        await self._saves.settle()
        self._held.clear()
        with suppress(StoreError), _naming_errors():
            if self._session is not None:
                await self._session.close(timeout=5)
        with suppress(StoreError), _naming_errors():
            await asyncio.wait_for(self._pool.close(), 5)

    async def _append_all(self, appends: dict[str, Append]) -> set[str]:
        heads = [(*append[:5], *append[6:]) for append in appends.values()]
        rows = [
            (id, at, row)
            for id, append in appends.items()
            for at, row in enumerate(append.rows, append.position)
        ]
        return {id for [id] in await self.fetch(_APPEND, *zip(*heads, strict=True), *zip(*rows, strict=True))}

    async def _save_all(self, states: dict[str, bytes]) -> set[str]:
        await self.fetch(_SAVE, list(states), list(states.values()))
        return set(states)


async def _no_reset(connection: Any) -> None:
    """Queries leave nothing on a connection, so the pool can save a round trip."""


@contextmanager
def _naming_errors() -> Iterator[None]:
    try:
        yield
    except (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError) as error:
        raise StoreError(f"PostgreSQL failed: {str(error) or 'no reply in time'}") from error
    except ValueError:  # its text may quote the password
        raise StoreError("The PostgreSQL URL is not valid") from None

"""Conversations' locks in PostgreSQL.

A lock is a row of `greenroom_locks` that names its holder. A holder is an open store, with a random number.
It is alive while its session has the advisory lock of that number, and the rows of one that is not may be
taken. So any number of conversations use one slot of the server's lock memory, and a holder that comes back
from an outage sees from the rows which locks are still its own.

Others test a holder with a shared lock that lasts their transaction. A holder that comes back waits for
those, so a takeover comes wholly before its return, or fails. Rows are locked in order of id, lest two
batches deadlock.
"""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from time import monotonic
from typing import Any

import anyio

from .._errors import StoreError
from ._errors import UnstorableError
from ._group_commit import GroupCommit
from ._postgres_server import Server, naming_errors

_HEARTBEAT_SECONDS = 1
_RECONNECT_SECONDS = 0.25
_TRUST_SECONDS = 3  # how long a reply from the server counts as proof that the locks are held
_REPLY_SECONDS = 10  # then the session is given up for a new one

ADVISORY_HOLDERS = """
    FROM pg_locks
    WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint) = $1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_END_SESSION = f"SELECT pg_terminate_backend(pid) {ADVISORY_HOLDERS}"
# The keepalives free a vanished host's locks in half a minute, rather than in hours. PgBouncer refuses
# settings that come with the connection, and an older server lacks some.
_SET_UP = """
    SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'),
        ('tcp_user_timeout', '30000'), ('idle_session_timeout', '0'),
        ('default_transaction_isolation', 'read committed')
    ) AS wanted (name, value) USING (name)
"""
_TAKE = """
    INSERT INTO greenroom_locks AS old (id, holder)
    SELECT id, $1 FROM unnest($2::text[]) AS id ORDER BY id COLLATE "C"
    ON CONFLICT (id) DO UPDATE SET holder = $1 WHERE pg_try_advisory_xact_lock_shared(old.holder)
    RETURNING id
"""
_RELEASE = """
    DELETE FROM greenroom_locks WHERE id = ANY(ARRAY(
        SELECT id FROM greenroom_locks WHERE holder = $1 AND id = ANY($2::text[]) ORDER BY id FOR UPDATE))
"""
_RETURN = """
    WITH mine AS (
        SELECT id, id IN (SELECT unnest($2::text[])) AS is_wanted
        FROM greenroom_locks WHERE holder = $1 ORDER BY id FOR UPDATE
    ), released AS (
        DELETE FROM greenroom_locks WHERE id IN (SELECT id FROM mine WHERE NOT is_wanted)
    )
    UPDATE greenroom_locks SET returns = returns + 1 WHERE id IN (SELECT id FROM mine WHERE is_wanted)
    RETURNING id
"""
_LOOK = """
    SELECT id, NOT pg_try_advisory_xact_lock_shared(holder) AS is_alive, holder, returns
    FROM greenroom_locks WHERE id = ANY($1::text[])
"""


class PostgresLocks:
    """`Database` gives the contract of each method."""

    def __init__(self, server: Server, outage_timeout: float, grace_period: float) -> None:
        self._server, self._outage_timeout, self._grace_period = server, outage_timeout, grace_period
        self.holder = 1 << 62 | secrets.randbits(62)  # above every `lock_number`
        self._claimed: set[str] = set()  # from `lock` to `unlock`, even if lost
        self._held: set[str] = set()
        # All use of the session is queued, so that no caller's cancellation can interrupt it.
        self._takes = GroupCommit(self._take_all)
        self._releases = GroupCommit(self._release_all)
        self._looks = GroupCommit(self._find_unattended)
        self._session: Any = None
        self._session_turn = asyncio.Lock()
        self._trusted_until = -math.inf
        self._confirmed = asyncio.Event()  # set and replaced at each reply in the session
        self._cut_off = asyncio.Event()
        self._heartbeat: asyncio.Task[None] | None = None
        self._last_failure = ""
        self._gone_since: dict[tuple[int, int], float] = {}  # by holder, and how often it has returned

    async def lock(self, id: str) -> bool:
        if id in self._claimed:
            return False
        self._claimed.add(id)
        taken = False
        try:
            taken = await self._takes.submit(id, None)
        finally:
            if not taken:
                self._claimed.remove(id)
        return taken

    async def unlock(self, id: str) -> None:
        self._held.discard(id)
        with suppress(StoreError):  # the session has ended then, which frees the lock
            if self._session is not None:
                await self._releases.submit(id, None)
        self._claimed.discard(id)

    def holds(self, id: str) -> bool:
        return id in self._held and monotonic() < self._trusted_until and not self._session.is_closed()

    async def regain(self, id: str) -> bool:
        with anyio.move_on_after(max(self._outage_timeout, _HEARTBEAT_SECONDS)):
            while id in self._held and not self.holds(id):
                await self._confirmed.wait()
            return id in self._held
        problem = self._last_failure or "PostgreSQL failed: no reply in time"
        raise StoreError(f"Cannot tell whether the lock of {id!r} is still held. {problem}")

    async def is_locked(self, id: str) -> bool:
        return any(is_alive for _, is_alive, _, _ in await self._server.fetch(_LOOK, [id]))

    async def is_unattended(self, id: str) -> bool:
        return id not in self._claimed and await self._looks.submit(id, None)

    async def break_lock(self, id: str) -> None:
        async with self._server.transaction() as connection:
            holder = await connection.fetchval(
                "DELETE FROM greenroom_locks WHERE id = $1 RETURNING holder", id
            )
            await connection.execute(_END_SESSION, holder)  # so that it looks at its rows again

    async def close(self) -> None:
        for queue in (self._takes, self._releases, self._looks):
            await queue.close()
        if self._heartbeat is not None:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
        held, self._held = self._held, set()
        if self._session is not None:
            with suppress(StoreError), naming_errors():
                if held:
                    await self._session.execute(_RELEASE, self.holder, list(held), timeout=_REPLY_SECONDS)
                await self._session.close(timeout=5)
        self._end_session()
        self._confirmed.set()

    async def _take_all(self, ids: dict[str, None]) -> set[str]:
        async with self._in_session() as session:
            taken = {
                id for [id] in await session.fetch(_TAKE, self.holder, list(ids), timeout=_REPLY_SECONDS)
            }
            self._held |= taken
        return taken

    async def _release_all(self, ids: dict[str, None]) -> set[str]:
        async with self._in_session() as session:
            await session.execute(_RELEASE, self.holder, list(ids), timeout=_REPLY_SECONDS)
        return set(ids)

    async def _find_unattended(self, ids: dict[str, None]) -> set[str]:
        # Asked in the session: while that lasts, the server has been there for a holder to return to.
        async with self._in_session() as session:
            found = await session.fetch(_LOOK, list(ids), timeout=_REPLY_SECONDS)
        unattended, now = set(ids), monotonic()
        for id, is_alive, holder, returns in found:
            if is_alive or now - self._gone_since.setdefault((holder, returns), now) < self._grace_period:
                unattended.remove(id)
        return unattended

    # The session

    @asynccontextmanager
    async def _in_session(self) -> AsyncIterator[Any]:
        """The session, while the rows agree with `_held`. A failure leaves that in doubt, and so ends it."""
        if self._heartbeat is None:
            self._heartbeat = asyncio.create_task(self._keep_alive(), context=Context())
        async with self._session_turn:
            try:
                with naming_errors():
                    if self._session is None or self._session.is_closed():
                        await self._start_session()
                    asked = monotonic()
                    yield self._session
            except UnstorableError:
                raise
            except StoreError as error:
                self._last_failure = str(error)
                self._end_session()
                raise
            self._trusted_until, self._last_failure = asked + _TRUST_SECONDS, ""
            self._confirmed.set()
            self._confirmed = asyncio.Event()

    async def _start_session(self) -> None:
        self._end_session()
        self._gone_since.clear()
        session = self._session = await self._server.connect()
        try:
            session.add_termination_listener(self._on_termination)
            await session.execute(_SET_UP, timeout=_REPLY_SECONDS)
            if not await session.fetchval(
                "SELECT pg_try_advisory_lock($1)", self.holder, timeout=_REPLY_SECONDS
            ):
                # The server may not have noticed that the last session is over.
                await session.execute(_END_SESSION, self.holder, timeout=_REPLY_SECONDS)
                await session.execute("SELECT pg_advisory_lock($1)", self.holder, timeout=_REPLY_SECONDS)
            kept = await session.fetch(_RETURN, self.holder, list(self._held), timeout=_REPLY_SECONDS)
        except BaseException:
            self._end_session()
            raise
        self._held &= {id for [id] in kept}

    def _end_session(self) -> None:
        session, self._session = self._session, None
        self._trusted_until = -math.inf
        if session is not None:
            session.terminate()

    def _on_termination(self, session: Any) -> None:
        if session is self._session:
            self._cut_off.set()

    async def _keep_alive(self) -> None:
        while True:
            self._cut_off.clear()
            with anyio.move_on_after(_RECONNECT_SECONDS if self._last_failure else _HEARTBEAT_SECONDS):
                await self._cut_off.wait()
            if self._held or self._session is not None:
                with suppress(StoreError):
                    async with self._in_session() as session:
                        await session.execute("SELECT 1", timeout=_REPLY_SECONDS)

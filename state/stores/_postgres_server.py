"""Connections to a PostgreSQL server, and what their errors mean."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic
from typing import Any

from greenroom.runtime import needs_extra

from .._errors import StoreError
from ._errors import UnstorableError
from ._postgres_url import connect_arguments, database_name

with needs_extra("postgres"):
    import asyncpg

_POOL_SIZE = 3  # and the connection for hints makes four
_QUERY_SECONDS, _CLOSE_SECONDS = 60, 5
_IDLE_SECONDS = 300  # after which a router may have dropped a connection without a word
# Prefixes of SQLSTATE. An outage: connection, deadlock, resources, shutdown, I/O, lock timeout, a standby,
# and a transaction that was left idle.
_OUTAGES = ("08", "40", "53", "57", "58", "55P03", "25006", "25P03")
_REFUSALS = ("22", "23", "54")  # bad data, a constraint, a limit
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
# An empty mail table is normal, and a plan made from its statistics would scan all of a later backlog.
# So plans use indexes and are made once. The cost that this gives to a scan must not set the compiler off.
_SETTINGS = """
    SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed'
"""
# A worker that froze in a transaction would keep its row locks, and so stop every other worker.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'"


class Server:
    """Keeps its own few connections, since asyncpg's pool spends a task and a timer on each loan."""

    def __init__(self, location: str) -> None:
        self._arguments = {**connect_arguments(location), "command_timeout": _QUERY_SECONDS}
        self.name = database_name(self._arguments)
        self._room = asyncio.Semaphore(_POOL_SIZE)
        self._idle: list[tuple[Any, float]] = []  # each with when it was last used, the latest last
        self._lent: set[Any] = set()
        self._connecting: set[asyncio.Future[Any]] = set()
        self._unwanted: set[asyncio.Future[Any]] = set()  # those of them whose callers have left
        self._is_closed = False

    async def fetch(
        self, query: str, *values: Any, timeout: float = _QUERY_SECONDS
    ) -> Sequence[Sequence[Any]]:
        with naming_errors():
            connection = await self._borrow(timeout)
            try:
                rows: list[Sequence[Any]] = await connection.fetch(query, *values, timeout=timeout)
            except BaseException as error:
                # After an outage the next try starts afresh, perhaps with another host.
                if not isinstance(error, asyncpg.PostgresError) or _is_outage(error):
                    connection.terminate()
                raise
            finally:
                self._give_back(connection)
        return rows

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Any]:
        """A connection whose statements commit together. Each sees what others have committed before it."""
        with naming_errors():
            connection = await self._borrow(_QUERY_SECONDS)
            try:
                await connection.execute(_BEGIN)
                yield connection
                await connection.execute("COMMIT")
            except BaseException:
                connection.terminate()  # a rollback would wait for a server that may be gone
                raise
            finally:
                self._give_back(connection)

    @asynccontextmanager
    async def own_connection(self, timeout: float) -> AsyncIterator[Any]:
        """For an event loop other than the store's. All of the block has to fit in `timeout`."""
        with naming_errors():
            async with asyncio.timeout(timeout):
                connection = await asyncpg.connect(**self._arguments)
                try:
                    await connection.execute(_SETTINGS)
                    yield connection
                    await connection.close()
                finally:
                    connection.terminate()

    async def connect(self) -> Any:
        """A connection outside the pool. Use it within `naming_errors`."""
        connecting = asyncio.ensure_future(asyncpg.connect(**self._arguments))
        self._connecting.add(connecting)
        connecting.add_done_callback(self._connecting.remove)
        try:
            # If asyncpg is cancelled as it asks for TLS, it leaves an error that asyncio logs as unhandled.
            return await asyncio.shield(connecting)
        except asyncio.CancelledError:
            if connecting.cancelled() and self._is_closed:
                raise StoreError("The store is closed") from None
            self._unwanted.add(connecting)
            connecting.add_done_callback(self._drop)
            raise

    def _drop(self, connecting: asyncio.Future[Any]) -> None:
        self._unwanted.remove(connecting)
        if not connecting.cancelled() and connecting.exception() is None:
            connecting.result().terminate()

    async def close(self) -> None:
        self._is_closed = True
        try:
            with suppress(*_FAILURES):
                async with asyncio.timeout(_CLOSE_SECONDS), AsyncExitStack() as held:
                    for _ in range(_POOL_SIZE):
                        await held.enter_async_context(self._room)
                    for connection, _ in self._idle:
                        await connection.close()
            if self._unwanted:
                await asyncio.wait(self._unwanted, timeout=0.5)
        finally:
            self.cut_off()

    def cut_off(self) -> None:
        """Fail the calls that are under way, and all later ones."""
        self._is_closed = True
        for connecting in self._connecting:
            connecting.cancel()
        for connection in (*self._lent, *(connection for connection, _ in self._idle)):
            connection.terminate()

    async def _borrow(self, timeout: float) -> Any:
        if self._room.locked():
            async with asyncio.timeout(timeout):
                await self._room.acquire()
        else:
            await self._room.acquire()
        try:
            if self._is_closed:
                raise StoreError("The store is closed")
            self._lent.add(connection := self._take_idle() or await self._set_up(timeout))
        except BaseException:
            self._room.release()
            raise
        return connection

    def _take_idle(self) -> Any:
        while self._idle:
            connection, since = self._idle.pop()
            if not connection.is_closed() and monotonic() < since + _IDLE_SECONDS:
                return connection
            connection.terminate()
        return None

    async def _set_up(self, timeout: float) -> Any:
        async with asyncio.timeout(timeout):
            connection = await self.connect()
            try:
                await connection.execute(_SETTINGS)  # not as its parameters, which PgBouncer would refuse
            except BaseException:
                connection.terminate()
                raise
        return connection

    def _give_back(self, connection: Any) -> None:
        self._lent.remove(connection)
        self._idle.append((connection, monotonic()))
        self._room.release()


class naming_errors:
    """A class, since a generator costs several times as much, and each query passes through this."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _FAILURES):
            if _state(error).startswith(_REFUSALS):
                raise UnstorableError(f"PostgreSQL cannot hold this: {error.args[0]}") from error
            raise StoreError(f"PostgreSQL failed: {str(error) or 'no reply in time'}") from error
        if isinstance(error, ValueError):  # its text may quote the password
            raise StoreError("The PostgreSQL URL is not valid") from None


def is_outage(error: StoreError) -> bool:
    return _is_outage(error.__cause__)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return _state(error).startswith(_OUTAGES)
    return isinstance(error, _FAILURES)


def _state(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or ""

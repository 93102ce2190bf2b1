"""Connections to a PostgreSQL server, and what their errors mean."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

from greenroom.runtime import needs_extra

from .._errors import StoreError
from ._errors import UnstorableError
from ._postgres_url import connect_arguments

with needs_extra("postgres"):
    import asyncpg

_POOL_SIZE = 3  # and the connection for hints makes four
_QUERY_SECONDS = 60
# Prefixes of SQLSTATE. An outage: connection, deadlock, resources, shutdown, I/O, lock timeout, a standby.
_OUTAGES = ("08", "40", "53", "57", "58", "55P03", "25006")
_REFUSALS = ("22", "23", "54")  # bad data, a constraint, a limit
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
# An empty mail table is normal, and a plan made from its statistics would scan all of a later backlog.
# So plans use indexes and are made once. The cost that this gives to a scan must not set the compiler off.
_SETTINGS = """
    SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed'
"""


class Server:
    def __init__(self, arguments: dict[str, Any], pool: Any) -> None:
        self._arguments, self._pool = arguments, pool

    @classmethod
    async def open(cls, location: str) -> Self:
        arguments = {**connect_arguments(location), "command_timeout": _QUERY_SECONDS}
        pool = await asyncpg.create_pool(
            min_size=0, max_size=_POOL_SIZE, init=_set_up, reset=_no_reset, **arguments
        )
        return cls(arguments, pool)

    async def fetch(
        self, query: str, *values: Any, timeout: float = _QUERY_SECONDS
    ) -> Sequence[Sequence[Any]]:
        async with self._borrow(timeout) as connection:
            rows: list[Sequence[Any]] = await connection.fetch(query, *values, timeout=timeout)
        return rows

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Any]:
        """A connection whose statements commit together. Each sees what others have committed before it."""
        async with self._borrow(_QUERY_SECONDS) as connection:
            await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            try:
                yield connection
            except BaseException:
                _drop(connection)  # a rollback would wait for a server that may be gone
                raise
            await connection.execute("COMMIT")

    async def connect(self) -> Any:
        """A connection outside the pool. Use it within `naming_errors`."""
        return await asyncpg.connect(**self._arguments)

    async def close(self) -> None:
        with suppress(StoreError), naming_errors():
            await asyncio.wait_for(self._pool.close(), 5)

    @asynccontextmanager
    async def _borrow(self, timeout: float) -> AsyncIterator[Any]:
        with naming_errors():
            async with self._pool.acquire(timeout=timeout) as connection:
                try:
                    yield connection
                except _FAILURES as error:
                    if _is_outage(error):  # the next try starts afresh, perhaps with another host
                        _drop(connection)
                    raise


@contextmanager
def naming_errors() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        if _state(error).startswith(_REFUSALS):
            raise UnstorableError(f"PostgreSQL cannot hold this: {error.args[0]}") from error
        raise StoreError(f"PostgreSQL failed: {str(error) or 'no reply in time'}") from error
    except ValueError:  # its text may quote the password
        raise StoreError("The PostgreSQL URL is not valid") from None


def is_outage(error: StoreError) -> bool:
    return _is_outage(error.__cause__)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return _state(error).startswith(_OUTAGES)
    return isinstance(error, _FAILURES)


def _state(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or ""


def _drop(connection: Any) -> None:
    with suppress(asyncpg.InterfaceError):  # the pool has taken back one that was lost
        connection.terminate()


async def _set_up(connection: Any) -> None:
    """Not as parameters of the connection, which PgBouncer would refuse."""
    await connection.execute(_SETTINGS)


async def _no_reset(connection: Any) -> None:
    """Queries leave nothing on a connection, so the pool can save a round trip."""

"""Ways into a store that pass by its public methods."""

import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from inspect import iscoroutinefunction
from types import SimpleNamespace

import anyio
import asyncpg

from greenroom.state import StoreError


async def execute(location, statement):
    """The rows that one statement gives, on a connection of its own."""
    if not location.startswith("postgresql://"):
        with closing(sqlite3.connect(location)) as connection, connection:
            return connection.execute(statement).fetchall()
    connection = await asyncpg.connect(location)
    try:
        return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()


def around_commits(store, wrapper):
    """Have `wrapper(writes)`, a context manager, surround each batch of commits. Gives what undoes that."""
    commits = store._database.commits
    commit = commits._commit

    async def on_postgres(writes):
        with wrapper(writes):
            return await commit(writes)

    def on_sqlite(writes):
        with wrapper(writes):
            return commit(writes)

    commits._commit = on_postgres if iscoroutinefunction(commit) else on_sqlite
    return lambda: setattr(commits, "_commit", commit)


class Outage:
    """Commits fail while it `is_on`. If it `loses_acks`, they are stored all the same."""

    def __init__(self, store, loses_acks=False):
        @contextmanager
        def fail(writes):
            if self.is_on and not loses_acks:
                raise StoreError("The store is away")
            yield
            if self.is_on:
                raise StoreError("The store is away")

        self.is_on = False
        around_commits(store, fail)


@contextmanager
def round_trips(store):
    """Counts batches of `commits`, and all `others`. The polls meanwhile may have added an `allowance`."""

    @contextmanager
    def count_commit(writes):
        counted.commits += 1
        yield

    def counting(function):
        def call(*arguments, **options):
            counted.all += 1
            return function(*arguments, **options)

        return call

    database, counted, began = store._database, SimpleNamespace(commits=0, all=0), time.monotonic()
    server = getattr(database, "_server", None)
    holder, name = (server, "_borrow") if server else (database, "_run")
    setattr(holder, name, counting(getattr(holder, name)))
    undo = around_commits(store, count_commit)
    try:
        yield counted
    finally:
        undo()
        delattr(holder, name)
    counted.others = counted.all - counted.commits * bool(server)
    counted.allowance = 8 * (2 + int(time.monotonic() - began))


@contextmanager
def rows_read(store):
    """Collects the rows that the queries of a SQLite store give."""

    def read(*statement):
        rows.extend(found := real(*statement))
        return found

    database, rows = store._database, []
    real, database._read = database._read, read
    try:
        yield rows
    finally:
        del database._read


async def would_work(location, statements):
    """Those that the database accepts, each on a connection of its own. All are rolled back."""
    accepted = []
    for statement in statements:
        with suppress(asyncpg.PostgresError, sqlite3.Error):
            if location.startswith("postgresql://"):
                connection = await asyncpg.connect(location)
                try:
                    await connection.execute(f"BEGIN; {statement}")
                finally:
                    await connection.close()
            else:
                with closing(sqlite3.connect(location)) as connection:
                    connection.executescript(f"BEGIN; {statement}")
            accepted.append(statement)
    return accepted


async def stored_rows(location, id="t"):
    found = await execute(location, f"SELECT data FROM greenroom_rows WHERE id = '{id}' ORDER BY position")
    return [data for [data] in found]


async def until(condition):
    """Wait for what a store does in the background, or what a server does on its own."""
    with anyio.fail_after(60):
        while not await condition():
            await anyio.sleep(0.01)

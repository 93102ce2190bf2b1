"""Ways into a store that pass by the journal."""

import sqlite3
import zlib
from contextlib import closing

import anyio
import asyncpg

from greenroom.state.journal._log import Append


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


def log_of(store):
    """The `AppendLog` that the store gives its journals."""
    return store._database


def rows_after(stored, *rows, id="t"):
    """The append of `rows` to a journal that holds `stored`."""
    previous, checksum = zlib.crc32(b"".join(stored)), zlib.crc32(b"".join([*stored, *rows]))
    head = "", "running", 0, 0.0, b"", "", "", "", 0.0
    return Append(id, len(stored), previous, len(stored) + len(rows), checksum, rows, *head)


async def stored_rows(location, id="t"):
    found = await execute(location, f"SELECT data FROM greenroom_rows WHERE id = '{id}' ORDER BY position")
    return [data for [data] in found]


async def until(condition):
    """Wait for what a store does in the background, or what a server does on its own."""
    with anyio.fail_after(60):
        while not await condition():
            await anyio.sleep(0.01)


async def until_in_doubt(store, id):
    async def is_in_doubt():
        return not log_of(store).holds(id)

    await until(is_in_doubt)

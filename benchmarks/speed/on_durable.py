"""Durable actors on a `LocalRuntime`. `POSTGRES` in the environment is the URL of an empty database."""

import asyncio
import os
import sqlite3
import tempfile
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from pathlib import Path

import asyncpg
from meters import expect, messages_a_second

from greenroom.runtime import AgentId, LocalRuntime, MessageContext, RoutedAgent, message_handler, rpc
from greenroom.state import open_store, step

_FOLDER = tempfile.TemporaryDirectory()
_IDLE_SECONDS = 2
_filled = set()


@dataclass
class Add:
    amount: int


@dataclass
class Count:
    """Adds 1, with no step."""


async def check(amount):
    return amount


class Counter(RoutedAgent):
    durable = True
    total = 0
    counted = 0  # by all the actors of this process

    @rpc
    async def add(self, message: Add, ctx: MessageContext) -> int:
        self.total += await step("check", check, message.amount)
        return self.total

    @message_handler
    async def count(self, message: Count, ctx: MessageContext) -> int:
        Counter.counted += 1
        self.total += 1
        return self.total

    async def save_state(self):
        return {"total": self.total}

    async def load_state(self, state):
        self.total = state["total"]


def places():
    return {"sqlite": f"{_FOLDER.name}/actors.db", "postgres": os.environ.get("POSTGRES")}


@asynccontextmanager
async def counters(location, **options):
    async with open_store(location) as store, LocalRuntime(store=store, **options) as runtime:
        await Counter.register(runtime, "counter", Counter)
        yield runtime


async def on_sqlite(to_one, to_each):
    return await messages(places()["sqlite"], to_one, to_each)


async def on_postgres(to_one, to_each):
    return await messages(places()["postgres"], to_one, to_each)


async def messages(location, to_one, to_each):
    async with counters(location) as runtime:

        def add(key):
            return runtime.send_message(Add(1), AgentId("counter", key))

        return {
            "one": await messages_a_second(add, 1, to_one),
            "hundred": await messages_a_second(add, 100, to_each),
        }


async def hot_actor(alone, each):
    """One actor's messages a second, with no step, from one caller and from 50."""
    figures = {}
    for name, location in places().items():
        async with counters(location) as runtime:
            figures[f"{name}_one"] = await shared_rate(runtime, 1, alone)
            figures[f"{name}_fifty"] = await shared_rate(runtime, 50, each)
    return figures


async def shared_rate(runtime, callers, each):
    async def caller():
        return [await runtime.send_message(Count(), id) for _ in range(each)]

    first = await runtime.send_message(Count(), id := AgentId("counter", "hot")) + 1
    start = time.perf_counter()
    totals = await asyncio.gather(*(caller() for _ in range(callers)))
    seconds = time.perf_counter() - start
    expect(sorted(chain(*totals)), list(range(first, first + callers * each)))
    return callers * each / seconds


async def large_store(actors):
    """Start-up and idling, on a store of so many actors, of which one in a hundred has a schedule."""
    figures = {}
    for name, location in places().items():
        if location not in _filled:
            await fill(location, actors)
        id = AgentId("counter", str(actors - 1))
        start = time.perf_counter()
        async with counters(location) as runtime:
            expect(await runtime.send_message(Add(0), id), 1)
            figures[f"{name}_start"] = (time.perf_counter() - start) * 1e3
            figures[f"{name}_idle"] = await idle_share(await backends(location) if name == "postgres" else [])
    return figures


async def fill(location, actors):
    """The runtime stores one actor, and SQL copies its rows. The schedules are all set by the runtime."""
    async with counters(location) as runtime:
        await runtime.send_message(Add(1), AgentId("counter", "0"))
        ids = [AgentId("counter", str(n)) for n in range(0, actors, 100)]
        for first in range(0, len(ids), 500):
            batch = ids[first : first + 500]
            await asyncio.gather(
                *(runtime.schedule("add", Add(1), id, after=timedelta(days=3)) for id in batch)
            )
    numbers = (
        f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {actors - 1})"
    )
    script = "".join(
        f"{numbers} INSERT INTO {table} (actor, {columns}, store_version) "
        f"SELECT 'counter.' || n, {columns}, store_version "
        f"FROM numbers, (SELECT * FROM {table} LIMIT 1) AS first;"
        for table, columns in (
            ("greenroom_durable_actors", "epoch, last_commit"),
            ("greenroom_durable_states", "position, data"),
        )
    )
    if location.startswith("postgres"):
        await query(location, "execute", f"{script} ANALYZE")
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(script)
    _filled.add(location)


async def query(location, method, text):
    connection = await asyncpg.connect(location)
    try:
        return await getattr(connection, method)(text)
    finally:
        await connection.close()


async def backends(location):
    """The server's processes that serve the runtime."""
    ours = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    return [
        row[0] for row in await query(location, "fetch", f"SELECT pid FROM pg_stat_activity WHERE {ours}")
    ]


async def idle_share(pids):
    """The percentage of a core that this process and those others use."""

    def seconds():  # psutil counts in ticks of 10 ms, which is too coarse
        others = (int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids)
        return time.process_time() + sum(others) / 1e9

    before = seconds()
    await asyncio.sleep(_IDLE_SECONDS)
    return (seconds() - before) / _IDLE_SECONDS * 100

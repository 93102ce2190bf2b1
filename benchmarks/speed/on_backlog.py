"""Mail that has piled up for many actors, beside the pace of a few busy ones."""

import asyncio
import sqlite3
import time
from contextlib import closing
from uuid import uuid4

import psutil
from meters import expect, messages_a_second, resident_bytes
from on_durable import Count, Counter, counters, places, query

from greenroom.runtime import AgentId, LocalRuntime, try_get_known_serializers_for_type
from greenroom.state import open_store

_SECONDS = 12  # after which the rate is that of the part that was handled
# Otherwise the server would correct the statistics at some point in the run.
_KEEP_STATISTICS = """DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema() LOOP
        EXECUTE format('ALTER TABLE %I SET (autovacuum_enabled = false)', name);
    END LOOP; END $$"""


async def busy_actors(each):
    figures = {}
    for name, location in places().items():
        async with counters(location) as runtime:
            figures[name] = await messages_a_second(
                lambda key: runtime.send_message(Count(), AgentId("counter", key)), 100, each
            )
    return figures


async def on_sqlite(actors, analyzed):
    return await backlog(places()["sqlite"], actors, analyzed)


async def on_postgres(actors, analyzed):
    return await backlog(places()["postgres"], actors, analyzed)


async def backlog(location, actors, analyzed):
    """By the clock, from opening the store until each actor has committed its one message."""
    Counter.counted = 0
    # The planner is misled by tables that have been used and are empty again, and not by new ones.
    await pile_up(location, [AgentId("counter", "first")] * 200)
    async with counters(location) as runtime:
        while Counter.counted < 200:
            await asyncio.sleep(0.02)
        await runtime.stop_when_idle()
    if analyzed:
        await analyze(location)
    ids = [AgentId("counter", str(n)) for n in range(actors)]
    await pile_up(location, ids)
    Counter.counted, process = 0, psutil.Process()
    before = peak = resident_bytes()
    start = time.perf_counter()
    async with counters(location, shutdown_timeout=1) as runtime:
        while Counter.counted < actors and time.perf_counter() - start < _SECONDS:
            await asyncio.sleep(0.02)
            peak = max(peak, process.memory_info().rss)
        if (handled := Counter.counted) >= actors:
            await runtime.stop_when_idle()
        seconds = time.perf_counter() - start
        if handled >= actors:
            expect(Counter.counted, actors)
            for id in ids[:: actors // 20]:
                expect((await runtime.store.actors.read(id)).state, {"total": 1})
    return {"rate": handled / seconds, "megabytes": (peak - before) / 1e6}


async def analyze(location):
    if location.startswith("postgres"):
        await query(location, "execute", f"{_KEEP_STATISTICS}; ANALYZE")
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript("ANALYZE")


async def pile_up(location, ids):
    """Each message is due at once, but this runtime has not registered the type, so it only stores them."""
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        runtime.add_message_serializer(try_get_known_serializers_for_type(Count))
        for first in range(0, len(ids), 500):
            batch = ids[first : first + 500]
            await asyncio.gather(*(runtime.schedule(uuid4().hex, Count(), id, after=0) for id in batch))

"""Writes through outages, repeated writes, and writes that can never be stored."""

import asyncio
import random
import resource
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import anyio
import pytest

from greenroom.state import StoreError, UnstorableError, open_store
from support.postgres import Link
from support.stores import execute, stored_rows

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@contextmanager
def room_for(size):
    """A disk on which no file can grow past `size`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@asynccontextmanager
async def fragile_store(location, **options):
    """A store, and a block during which it is away: its network is cut, or its disk is full."""
    if not location.startswith("postgresql://"):
        async with open_store(location, **options) as store:
            yield store, lambda: room_for(0)
        return

    @contextmanager
    def away():
        link.cut()
        yield
        link.mend()

    async with Link(location) as link, open_store(link.url, **options) as store:
        yield store, away


async def test_writes_outlast_an_outage_and_keep_their_order(location):
    async with (
        fragile_store(location) as (store, away),
        store.journal("t") as journal,
        anyio.create_task_group() as group,
    ):
        journal.describe("desk", None, None)
        with away():
            for number in range(60):
                group.start_soon(store.save_actor, f"a{number % 3}", b"%d" % number)
                await anyio.wait_all_tasks_blocked()
            group.start_soon(journal.flush)
            with anyio.move_on_after(0.2) as waiting:
                await store.save_actor("cancelled", b"kept")
            assert waiting.cancelled_caught
    saved = dict(await execute(location, "SELECT key, data FROM greenroom_actors"))
    assert saved == {"a0": b"57", "a1": b"58", "a2": b"59", "cancelled": b"kept"}
    assert len(await stored_rows(location)) == 1


async def test_queued_writes_share_the_timeout_and_the_store_recovers(location):
    async def refused(key):
        with pytest.raises(StoreError, match="failed") as caught:
            await store.save_actor(key, b"lost")
        assert caught.type is StoreError

    async with fragile_store(location, outage_timeout=0.3) as (store, away):
        with away(), anyio.fail_after(60):  # 0.3 s each would be five minutes
            async with anyio.create_task_group() as group:
                for number in range(1000):
                    group.start_soon(refused, f"a{number % 500}")
        await store.save_actor("a1", b"kept")
    assert await execute(location, "SELECT key, data FROM greenroom_actors") == [("a1", b"kept")]


async def test_a_write_waits_for_a_file_that_is_busy(tmp_path):
    async with open_store(path := tmp_path / "runs.db") as store:
        with closing(sqlite3.connect(path)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            with anyio.move_on_after(1.2) as waiting:  # longer than SQLite itself waits
                await store.save_actor("a", b"kept")
        assert waiting.cancelled_caught
    assert await execute(str(path), "SELECT data FROM greenroom_actors") == [(b"kept",)]


@on_asyncio
async def test_a_write_that_the_disk_has_no_room_for_holds_up_no_other(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        with room_for(1_000_000):
            large = asyncio.create_task(store.save_actor("large", bytes(2_000_000)))
            await asyncio.gather(*(store.save_actor(f"a{number}", b"small") for number in range(10)))
            assert not large.done()
        await large
        assert await store.load_actor("large") == bytes(2_000_000)


@on_asyncio
async def test_a_bad_key_fails_at_once_and_alone(location):
    bad = ["half \ud800"]
    if location.startswith("postgresql://"):
        bad += ["a\0b", random.Random(0).randbytes(4000).hex()]
    keys = [f"a{number}" for number in range(100)] + bad
    random.Random(0).shuffle(keys)
    async with open_store(location, outage_timeout=float("inf")) as store:
        done = await asyncio.gather(*(store.save_actor(key, b"x") for key in keys), return_exceptions=True)
    failed = {key: type(error) for key, error in zip(keys, done, strict=True) if error}
    assert failed == dict.fromkeys(bad, UnstorableError)
    assert await execute(location, "SELECT count(*) FROM greenroom_actors") == [(100,)]


async def test_a_write_past_the_limit_is_refused(store):
    with pytest.raises(UnstorableError, match="limit of 900,000,000"):
        await store.save_actor("a", bytes(900_000_001))
    assert await store.load_actor("a") is None


@on_asyncio
@pytest.mark.parametrize("comes_back_in_time", [True, False])
async def test_an_append_whose_reply_is_lost_is_stored_once(postgres, comes_back_in_time):
    location = postgres.new_database()
    timeout = 30 if comes_back_in_time else 0
    async with Link(location) as link, open_store(link.url, outage_timeout=timeout) as store:
        async with store.journal("t") as journal:
            journal.describe("desk", None, None)
            await journal.flush()
            link.cut_at_reply(b"SELECT 1\0Z")
            first = asyncio.create_task(journal.signal("first", None))
            if comes_back_in_time:
                await link.refused.wait()
                link.mend()
                await first
            else:
                with pytest.raises(StoreError):
                    await first
                link.mend()
            assert len(await stored_rows(location)) == 2
        async with store.journal("t") as journal:
            await journal.signal("second", None)
            assert [each["name"] for each in journal.head.signals.values()] == ["first", "second"]
    assert len(await stored_rows(location)) == 3


async def test_a_closed_store_refuses_writes(store, location):
    async with open_store(location) as closed:
        pass
    with pytest.raises(StoreError, match="closed"):
        await closed.save_actor("a", b"")


@pytest.mark.parametrize("seconds", [-1, float("nan"), None, "30"])
async def test_a_timeout_that_is_no_time_is_refused(seconds):
    with pytest.raises(ValueError, match="outage_timeout is a number of seconds"):
        await open_store(":memory:", outage_timeout=seconds).__aenter__()

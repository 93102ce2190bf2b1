"""A store that 0.1.0 wrote is upgraded by its first writer, and by nothing else."""

import asyncio
import sys
from contextlib import AsyncExitStack

import httpx2
import pytest

from greenroom.runtime.cluster import NatsRuntime
from greenroom.service import create_app
from greenroom.state import StoreError, open_store
from support.cli import cli
from support.nats import Nats
from support.stores import execute, would_work

# As 0.1.0 makes them. On PostgreSQL it appends and deletes in one statement each.
OLD_WRITES = {
    "sqlite": [
        "INSERT INTO greenroom_rows VALUES ('finished', 999, x'01')",
        "INSERT OR REPLACE INTO greenroom_actors VALUES ('local/alice', x'01')",
        """DELETE FROM greenroom_journals WHERE id = 'finished';
           DELETE FROM greenroom_rows WHERE id = 'finished'""",
    ],
    "postgres": [
        "INSERT INTO greenroom_rows SELECT 'finished', 999, 'x'::bytea",
        """INSERT INTO greenroom_actors SELECT 'local/alice', 'x'::bytea
           ON CONFLICT (key) DO UPDATE SET data = excluded.data""",
        """WITH head AS (DELETE FROM greenroom_journals WHERE id = 'finished')
           DELETE FROM greenroom_rows WHERE id = 'finished'""",
        """INSERT INTO greenroom_cluster_actors AS old SELECT 'account.alice', 1, 0
           ON CONFLICT (actor) DO UPDATE SET epoch = old.epoch + 1""",
        "INSERT INTO greenroom_cluster_letters VALUES ('a', 'b', 'receipt', 'x') ON CONFLICT DO NOTHING",
        "INSERT INTO greenroom_cluster_subscriptions VALUES ('notes', 'account') ON CONFLICT DO NOTHING",
    ],
}
TEAM = """
from support.released import World

def desk():
    return World().team("desk")
"""


async def tables(location):
    is_postgres = location.startswith("postgresql://")
    query = "SELECT tablename FROM pg_tables" if is_postgres else "SELECT name FROM sqlite_master"
    return {name for [name] in await execute(location, query) if name.startswith("greenroom_")}


async def old_writes_that_work(location):
    kind = "postgres" if location.startswith("postgresql://") else "sqlite"
    return len(await would_work(location, OLD_WRITES[kind]))


async def everything_in(store):
    ids = [each.id for each in await store.conversations()]
    return {id: (await store.read(id)).export() for id in ids}, await store.load_actor("local/alice")


async def test_reading_upgrades_nothing_and_goes_on_through_an_upgrade(location):
    before = await tables(location)
    async with open_store(location) as reader:
        content = await everything_in(reader)
        assert not await reader.is_open("finished")
        assert await reader.is_unattended("finished")
        assert await tables(location) == before
        assert await old_writes_that_work(location) == (6 if location.startswith("postgresql://") else 3)

        async with open_store(location) as writer, writer.journal("finished"):
            await writer.save_actor("new", b"state")
            assert await reader.is_open("finished")
        assert await execute(location, "SELECT version FROM greenroom_store") == [(3,)]
        assert await old_writes_that_work(location) == 0
        assert await everything_in(reader) == content
        await reader.delete("finished")
        assert "finished" not in (await everything_in(reader))[0]


async def test_the_commands_that_read_and_the_viewer_upgrade_nothing(location, tmp_path, monkeypatch):
    (team := tmp_path / "old_desk.py").write_text(TEAM)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = await tables(location)
    for command in [
        ["list"],
        ["show", "finished"],
        ["diff", "finished", "finished"],
        ["export", "finished", tmp_path / "finished.journal"],
        ["replay", f"{team}:desk", "finished"],
    ]:
        (await asyncio.to_thread(cli, *command, "--store", location)).ok()
    viewer = create_app({}, store=location)
    transport = httpx2.ASGITransport(viewer)
    async with (
        viewer.lifespan(),
        httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client,
    ):
        for path in ["/health", "/conversations", "/conversations/finished", "/conversations/approval"]:
            assert (await client.get(path)).status_code == 200
        assert (await client.get("/asks?signals=false")).json()["asks"]
        assert (await client.get("/session")).json()["actors"] is False
    assert await tables(location) == before


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
async def test_a_cluster_upgrades_its_store_as_it_starts(store, location):
    with Nats() as server:
        async with NatsRuntime(server.url, store=store):
            assert await old_writes_that_work(location) == 0


async def test_writers_that_start_at_once_upgrade_it_once(location):
    async with AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(open_store(location, outage_timeout=5)) for _ in range(6)]
        await asyncio.gather(*(store.save_actor(f"new/{n}", b"state") for n, store in enumerate(stores)))
    assert await execute(location, "SELECT count(*) FROM greenroom_actors WHERE store_version = 3") == [(6,)]
    assert await execute(location, "SELECT version FROM greenroom_store") == [(3,)]


async def test_an_upgrade_that_fails_changes_nothing(location):
    await execute(location, "ALTER TABLE greenroom_actors ADD COLUMN store_version TEXT")
    before = await tables(location)
    async with open_store(location) as store:
        with pytest.raises(StoreError, match="store_version"):
            await store.save_actor("new", b"state")
        assert await tables(location) == before
        await execute(location, "ALTER TABLE greenroom_actors DROP COLUMN store_version")
        await store.save_actor("new", b"state")


async def test_a_newer_store_is_refused(location):
    newer = r"version 99, and this release knows up to \d+\. A newer greenroom"
    async with open_store(location) as opened_before:
        async with open_store(location) as store:
            await store.save_actor("new", b"state")
        await execute(location, "UPDATE greenroom_store SET version = 99")
        with pytest.raises(StoreError, match=newer):
            await opened_before.save_actor("new", b"other")
    with pytest.raises(StoreError, match=newer):
        await open_store(location, create=False).__aenter__()

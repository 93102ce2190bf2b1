"""Conversations' locks: looking at them, losing them and getting them back."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

import anyio
import pytest

from greenroom.state import ConversationBusyError, StoreError, open_store
from greenroom.teams import Conversation
from support.desk import Desk
from support.postgres import Link, Postgres
from support.stores import execute, log_of, until, until_in_doubt

LOOKER = """
import asyncio, sys
from greenroom.state import open_store

async def main():
    async with open_store(sys.argv[1]) as store:
        print(await store.is_open("held"), await store.is_open("t"), flush=True)
        while True:
            await store.is_open("t")
            await store.is_unattended("t")

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
async def link(url):
    async with Link(url) as link:
        yield link


@pytest.fixture
async def holder(link):
    """A store whose network can be cut."""
    async with open_store(link.url) as store:
        yield store


@pytest.fixture
async def rival(url):
    async with open_store(url, grace_period=0.3) as store:
        yield store


async def until_free(store, id):
    async def is_free():
        return not await store.is_open(id)

    await until(is_free)


async def test_looking_from_another_process_never_fails_an_opener(store, location):
    async with store.journal("held"):
        with subprocess.Popen([sys.executable, "-c", LOOKER, location], stdout=subprocess.PIPE) as looker:
            try:
                assert looker.stdout.readline() == b"True False\n"
                for _ in range(200):
                    async with store.journal("t"):
                        assert log_of(store).holds("t")
                assert looker.poll() is None
            finally:
                looker.kill()
    assert not log_of(store).holds("t")


async def test_a_lock_that_is_released_is_unattended_at_once(store, location):
    async with open_store(location, grace_period=float("inf")) as sweeper:
        async with store.journal("t"):
            assert not await sweeper.is_unattended("t")
            assert not await store.is_unattended("t")
        assert await sweeper.is_unattended("t")


async def test_of_rivals_for_many_locks_one_gets_each(url):
    async with AsyncExitStack() as stack:
        logs = [log_of(await stack.enter_async_context(open_store(url))) for _ in range(3)]
        ids = [f"t{number}" for number in range(300)]
        orders = [ids, ids[::-1], ids[1::2] + ids[::2]]
        await asyncio.gather(*(log.lock(id) for log, order in zip(logs, orders, strict=True) for id in order))
        assert {sum(each) for each in [[await log.regain(id) for log in logs] for id in ids]} == {1}


async def test_open_conversations_take_no_lock_memory(rival, url):
    """The server's defaults have room for about 6,400 locks."""
    assert all(await asyncio.gather(*(log_of(rival).lock(f"t{number}") for number in range(15_000))))
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    assert await execute(url, f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND {here}") == [
        (1,)
    ]


@pytest.mark.parametrize("server_notices", [True, False])
async def test_a_holder_takes_its_locks_again_unasked(holder, rival, link, server_notices):
    async with holder.journal("kept"):
        async with holder.journal("closed meanwhile"):
            link.cut(server_notices=server_notices)
            await link.refused.wait()
            assert not log_of(holder).holds("kept")
        link.mend()
        assert await log_of(holder).regain("kept")
        assert log_of(holder).holds("kept")
        with pytest.raises(ConversationBusyError):
            await rival.journal("kept").__aenter__()
        assert not await rival.is_open("closed meanwhile")


async def test_a_holder_learns_which_locks_were_taken_meanwhile(holder, rival, link):
    async with AsyncExitStack() as rivals:
        async with holder.journal("kept"), holder.journal("taken"), holder.journal("taken and released"):
            link.cut()
            await until_free(rival, "taken")
            await rivals.enter_async_context(rival.journal("taken"))
            async with rival.journal("taken and released"):
                pass
            link.mend()
            for id in ("kept", "taken", "taken and released"):
                assert await log_of(holder).regain(id) == log_of(holder).holds(id) == (id == "kept")
        assert await holder.is_open("taken")
        async with holder.journal("taken and released"):
            assert log_of(holder).holds("taken and released")


async def test_a_broken_lock_stays_lost_and_the_others_come_back(holder, rival):
    async with holder.journal("broken"), holder.journal("kept"):
        await rival.break_lock("broken")
        await rival.break_lock("never locked")
        await until_in_doubt(holder, "broken")
        assert not await log_of(holder).regain("broken")
        assert await log_of(holder).regain("kept")
        async with rival.journal("broken"):
            assert await rival.is_open("kept")


async def test_the_wait_for_a_lock_ends_with_the_outage_timeout(link):
    async with open_store(link.url, outage_timeout=0) as store, store.journal("t"):
        link.cut()
        await until_in_doubt(store, "t")
        with pytest.raises(StoreError, match="Cannot tell whether the lock of 't' is still held"):
            await log_of(store).regain("t")


async def test_a_delete_that_outlasts_its_lock_deletes_nothing(holder, rival, link):
    async with Conversation(Desk().team(), holder, "t") as chat:
        await chat.run(task="Refund order 7")
        await rival.break_lock("t")
        assert not await log_of(holder).delete("t")
    assert (await rival.read("t")).turns == 2


async def test_each_outage_of_a_holder_gets_the_whole_grace_period(holder, rival, link):
    async with holder.journal("t"):
        for _ in range(2):
            link.cut()
            await until_free(rival, "t")
            assert not await rival.is_unattended("t")
            await until(lambda: rival.is_unattended("t"))
            link.mend()
            assert await log_of(holder).regain("t")
            assert not await rival.is_unattended("t")


async def test_the_grace_period_starts_again_after_an_outage_of_the_sweeper(holder, link, url):
    async with (
        Link(url) as own_link,
        open_store(own_link.url, grace_period=0.2) as sweeper,
        holder.journal("t"),
    ):
        link.cut()
        await until(lambda: sweeper.is_unattended("t"))
        own_link.cut()
        with pytest.raises(StoreError):
            await sweeper.is_unattended("t")
        own_link.mend()
        assert not await sweeper.is_unattended("t")


async def test_a_run_and_its_lock_outlast_a_restart_of_the_server():
    desk = Desk()
    with Postgres() as server:  # its own, so that no other test sees the restart
        url = server.new_database()

        async def crash():
            server.stop()
            group.start_soon(anyio.to_thread.run_sync, server.start)

        desk.before["refund"] = crash
        async with open_store(url) as store, Conversation(desk.team(), store, "t") as chat:
            async with anyio.create_task_group() as group:
                await chat.run(task="Refund order 7")
            async with open_store(url) as newcomer:
                assert not await newcomer.is_unattended("t")
                assert await log_of(store).regain("t")
                assert await newcomer.is_open("t")
                assert (await newcomer.read("t")).status == "idle"
    assert desk.log["refund"] == 1

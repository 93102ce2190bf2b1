"""Leases, by way of conversations: who keeps one, who loses it, and what a loser can still write."""

import asyncio
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager

import pytest

from greenroom.state import ConversationBusyError, open_store
from greenroom.teams import Conversation
from support.desk import Desk
from support.postgres import Link, Postgres
from support.stores import execute, until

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
HOLDER = """
import asyncio, sys
from greenroom.state import open_store

async def main():
    async with open_store(sys.argv[1]) as store, store.journal("t") as journal:
        print("open", flush=True)
        sys.stdin.readline()  # which blocks the event loop
        try:
            await journal.signal("late", None)
        except Exception as error:
            print(type(error).__name__, flush=True)

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@contextmanager
def holder_process(location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, location], **pipes) as process:
        try:
            assert process.stdout.readline() == b"open\n"
            yield process
        finally:
            process.kill()


async def let_leases_end(location):
    """As if their time had passed with no renewal."""
    await execute(location, "UPDATE greenroom_workers SET expires = 0")


async def is_refused(store, id):
    try:
        async with store.journal(id):
            return False
    except ConversationBusyError:
        return True


@pytest.mark.slow
async def test_looking_from_another_process_never_fails_an_opener(store, location):
    async with store.journal("held"):
        with subprocess.Popen([sys.executable, "-c", LOOKER, location], stdout=subprocess.PIPE) as looker:
            try:
                assert looker.stdout.readline() == b"True False\n"
                assert not any([await is_refused(store, "t") for _ in range(100)])
                assert looker.poll() is None
            finally:
                looker.kill()


async def test_a_lease_that_is_released_is_unattended_at_once(store, location):
    async with open_store(location, grace_period=float("inf")) as sweeper:
        async with store.journal("t"):
            assert not await sweeper.is_unattended("t")
            assert not await store.is_unattended("t")
            assert await is_refused(store, "t")
        assert await sweeper.is_unattended("t")


async def test_of_rivals_for_many_conversations_one_gets_each(location):
    async def take(store, id):
        try:
            await leases.enter_async_context(store.journal(id))
        except ConversationBusyError:
            return None
        return id

    async with AsyncExitStack() as stack, AsyncExitStack() as leases:
        stores = [await stack.enter_async_context(open_store(location)) for _ in range(3)]
        ids = [f"t{number}" for number in range(100)]
        orders = zip(stores, [ids, ids[::-1], ids[1::2] + ids[::2]], strict=True)
        taken = await asyncio.gather(*(take(store, id) for store, order in orders for id in order))
        assert sorted(filter(None, taken)) == sorted(ids)
        assert await execute(location, "SELECT count(*) FROM greenroom_workers") == [(3,)]


async def test_a_dead_holder_loses_its_lease_at_once(store, location):
    with holder_process(location) as holder:
        assert await is_refused(store, "t")
        holder.kill()
        holder.wait()
        assert not await store.is_open("t")
        assert not await is_refused(store, "t")


async def test_a_frozen_holder_loses_its_lease_when_that_ends_and_cannot_write(location):
    with holder_process(location) as holder:
        async with open_store(location, grace_period=0) as store:
            holder.send_signal(signal.SIGSTOP)
            assert await is_refused(store, "t")
            await let_leases_end(location)
            async with Conversation(Desk().team(), store, "t") as chat:
                await chat.run(task="Refund order 7")
            holder.send_signal(signal.SIGCONT)
            assert holder.communicate(b"\n")[0] == b"ConversationBusyError\n"
            assert (await store.read("t")).turns == 2


async def test_a_holder_whose_event_loop_is_blocked_renews_its_lease(store, location):
    async def expiry():
        return await execute(location, "SELECT expires FROM greenroom_workers")

    async def is_renewed():
        return await expiry() > first

    with holder_process(location):
        first = await expiry()
        await until(is_renewed)
        assert await is_refused(store, "t")


async def test_a_lost_connection_proves_nothing(url):
    async with Link(url) as link, open_store(link.url) as holder, open_store(url, grace_period=0) as rival:
        assert not await is_refused(rival, "kept")
        async with holder.journal("kept") as journal:
            async with holder.journal("closed meanwhile"):
                link.cut()
                await link.refused.wait()
            assert await is_refused(rival, "kept")
            link.mend()
            await journal.signal("back", None)
            await until(lambda: rival.is_unattended("closed meanwhile"))
            assert await is_refused(rival, "kept")


async def test_a_broken_lease_stays_lost_and_the_others_are_kept(store, location):
    async with open_store(location) as rival:
        await rival.break_lock("never open")
        async with store.journal("broken") as broken, store.journal("kept") as kept:
            await rival.break_lock("broken")
            with pytest.raises(ConversationBusyError, match="lease of 'broken' was lost"):
                await broken.signal("late", None)
            await kept.signal("in time", None)
            assert (await is_refused(rival, "broken"), await is_refused(rival, "kept")) == (False, True)


async def test_after_a_restart_of_the_server_a_lease_that_has_ended_gets_the_grace_period():
    desk = Desk()
    with Postgres() as server:  # its own, so that no other test sees the restart
        url = server.new_database()

        async def crash():
            server.stop()
            restarts.append(asyncio.create_task(asyncio.to_thread(server.start)))

        desk.before["refund"], restarts = crash, []
        async with open_store(url) as store, Conversation(desk.team(), store, "t") as chat:
            await chat.run(task="Refund order 7")
            await asyncio.gather(*restarts)
            with holder_process(other := server.new_database()) as holder:
                holder.send_signal(signal.SIGSTOP)
                await let_leases_end(other)
                async with open_store(other, grace_period=600) as patient:
                    assert (await patient.is_unattended("t"), await is_refused(patient, "t")) == (False, True)
                async with open_store(other, grace_period=0) as hasty:
                    assert (await hasty.is_unattended("t"), await is_refused(hasty, "t")) == (True, False)
            assert (await store.read("t")).status == "idle"
    assert desk.log["refund"] == 1


FORKS = """
import asyncio, os, sys
from greenroom.state import open_store

async def look():
    async with open_store(sys.argv[1]) as store:
        print(await store.is_open("t"), flush=True)

async def hold():
    async with open_store(sys.argv[1]) as store, store.journal("t"):
        parent = os.getpid()
        if not os.fork():
            while os.getppid() == parent:
                pass
            asyncio.run(look())
        os._exit(0)

asyncio.run(hold())
"""


def test_a_forked_process_sees_its_parent_die(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", FORKS, tmp_path / "s.db"], text=True) == "False\n"

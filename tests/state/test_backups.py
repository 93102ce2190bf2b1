"""Backups that are taken while workers run, and restored, by the commands that the manual gives."""

import shutil
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

import anyio
import pytest

from greenroom import Actor, LocalRuntime, handler, idempotency_key, open_store, query, step, wait_for
from greenroom.agents import AssistantAgent
from greenroom.agents.tools import FunctionTool
from greenroom.state import Cancelled, Limit, StoreError
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost
from greenroom.testing import scripted
from support.chat import Talker, calls
from support.postgres import find_binaries
from support.stores import execute, until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def restored_copy(location, tmp_path, request):
    """Backs the store up as it is now, and gives the location of a store that is restored from that."""

    async def run(*command):
        await anyio.run_process([str(each) for each in command])

    async def copy():
        backup = tmp_path / f"backup-{next(numbers)}"
        if not location.startswith("postgresql://"):
            await execute_in_thread(location, f"VACUUM INTO '{backup}'")
            return str(backup)
        programs, target = find_binaries(), request.getfixturevalue("postgres").new_database()
        await run(programs / "pg_dump", "--format=custom", f"--file={backup}", location)
        await run(programs / "pg_restore", "--single-transaction", "--no-owner", f"--dbname={target}", backup)
        return target

    numbers = count()
    return copy


async def execute_in_thread(path, statement):
    def run():
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)

    await anyio.to_thread.run_sync(run)


async def let_leases_end(location):
    """As the 15 s after the backup would."""
    await execute(location, "UPDATE greenroom_workers SET expires = expires - 15")


class Office:
    """Its `keys` are those that each effect was called with, before a restore and after."""

    def __init__(self):
        self.keys, self.may_finish = defaultdict(list), anyio.Event()

        async def effect(name: str) -> str:
            self.keys[name].append(idempotency_key())
            if name.startswith("slow"):
                await self.may_finish.wait()
            return name

        plain, keyed = step(effect), step(key=lambda name: f"claim-7/{name}")(effect)
        limited = step(limit=Limit("bank", concurrent=1))(effect)

        class Claim(Actor):
            @handler
            async def submit(self) -> str:
                await plain("reserve")
                try:
                    await wait_for("document", timeout=timedelta(days=1))
                except TimeoutError:
                    return "expired"
                await plain("pay")
                await keyed("keyed")
                return "paid"

            @handler
            async def do(self, name: str) -> str:
                return await (limited if name.startswith("slow") else plain)(name)

        def team(name, **options):
            tool = FunctionTool(effect, "Do it.", **options)
            clerk = AssistantAgent("clerk", scripted(calls(("effect", {"name": name}))), tools=[tool])
            return RoundRobinGroupChat([clerk], max_turns=1)

        self.Claim = Claim
        self._teams = {"asks": lambda: team("refund", needs_approval=True), "runs": lambda: team("slow tool")}

    async def start(self, runtime):
        await self.Claim.register(runtime, "claim")
        return await TeamHost.register(runtime, self._teams)


async def test_all_open_work_goes_on_from_a_backup(location, restored_copy):
    async def is_under_way():
        return {"slow step", "slow tool"} <= office.keys.keys() and (
            await store.actors.read(claim.id)
        ).waiting

    async def finish(runtime, host):
        claim = Claim.ref(runtime, "waits")
        await runtime.signal(claim.id, "document")
        await host.answer("asks", ask.id, True)
        assert await claim.submit.attach(waiting.id).result() == "paid"
        assert await Claim.ref(runtime, "runs").do.attach(running.id).result() == "slow step"
        for name in "before", "after":
            await claim.do.options(message_id=name)(name)
        assert [(await host.wait(id)).status for id in ("asks", "runs")] == ["idle", "idle"]

    office = Office()
    Claim, team = office.Claim, lambda: RoundRobinGroupChat([Talker("a")], max_turns=1)
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        host, claim = await office.start(runtime), Claim.ref(runtime, "waits")
        await claim.do.options(message_id="before")("before")
        waiting, running = await claim.submit.send(), await Claim.ref(runtime, "runs").do.send("slow step")
        for id in "asks", "runs":
            await host.send(id, "Go.", team=id)
        [ask] = (await host.wait("asks")).waiting
        await until(is_under_way)
        async with Conversation(team(), store, "open") as chat:
            await chat.run(task="One.")
            copy = await restored_copy()
            await chat.run(task="Two.")
        office.may_finish.set()
        await finish(runtime, host)

    async with open_store(copy, create=False, grace_period=0) as store, LocalRuntime(store=store) as runtime:
        if copy.startswith("postgresql://"):  # a copy of a SQLite file has no worker that locks it
            await let_leases_end(copy)
        await finish(runtime, await office.start(runtime))
        async with Conversation(team(), store, "open") as chat:
            assert (await chat.run(task="Again.")).messages[-1].content == "a2"
        assert await store.actors.dead_letters() == []

    assert {name: (len(keys), len(set(keys))) for name, keys in office.keys.items()} == {
        # What had ended is not repeated.
        "before": (1, 1),
        "reserve": (1, 1),
        # What had begun keeps its key, and so does a step with `key=`.
        "slow step": (2, 1),
        "slow tool": (2, 1),
        "keyed": (2, 1),
        # The backup knows nothing of the rest.
        "pay": (2, 2),
        "refund": (2, 2),
        "after": (2, 2),
    }


async def test_a_timeout_that_has_passed_comes_before_a_signal_but_not_before_giving_up(
    location, restored_copy
):
    async def both_wait():
        return all([(await store.actors.read(each.id)).waiting for each in claims])

    office = Office()
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await office.start(runtime)
        claims = [office.Claim.ref(runtime, key) for key in "ab"]
        signalled, given_up = [await claim.submit.send() for claim in claims]
        await until(both_wait)
        await let_leases_end(copy := await restored_copy())
    async with open_store(copy, grace_period=0) as store, LocalRuntime(store=store) as runtime:
        await runtime.advance_clock(timedelta(days=2))
        await runtime.signal(claims[0].id, "document")
        await store.actors.give_up(claims[1].id)
        await office.start(runtime)
        assert await office.Claim.ref(runtime, "a").submit.attach(signalled.id).result() == "expired"
        with pytest.raises(Cancelled):
            await office.Claim.ref(runtime, "b").submit.attach(given_up.id).result()


@dataclass
class Balance:
    coins: int = 0


class Account(Actor[Balance]):
    @handler
    async def give(self, to: str) -> None:
        self.state.coins -= 1
        await Account.ref(self, to).take.send()

    @handler
    async def take(self) -> None:
        self.state.coins += 1

    @query
    async def coins(self) -> int:
        return self.state.coins


async def test_a_backup_under_load_is_of_one_moment(location, restored_copy):
    async def give(giver):
        while not is_done:
            await Account.ref(runtime, giver).give("bank")
            flowing.set()

    is_done, flowing, givers = False, anyio.Event(), "abcd"
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await Account.register(runtime, "account")
        async with anyio.create_task_group() as group:
            for giver in givers:
                group.start_soon(give, giver)
            await flowing.wait()
            copy, is_done = await restored_copy(), True
    await let_leases_end(copy)
    async with open_store(copy, grace_period=0) as store, LocalRuntime(store=store) as runtime:
        await Account.register(runtime, "account")
        await runtime.stop_when_idle()
        coins = [(await store.actors.read(each.id)).state["coins"] for each in await store.actors.summaries()]
    assert min(coins) < 0 and sum(coins) == 0


async def test_a_crashed_files_log_belongs_with_that_file_and_no_other(tmp_path):
    async def coins_in(path):
        async with open_store(path, create=False) as store, LocalRuntime(store=store) as runtime:
            await Account.register(runtime, "account")
            await (account := Account.ref(runtime, "a")).take()
            coins = await account.coins() - 1
        assert await execute(str(path), "PRAGMA integrity_check") == [("ok",)]
        return coins

    live, backup = tmp_path / "runs.db", tmp_path / "backup.db"
    async with open_store(live) as store, LocalRuntime(store=store) as runtime:
        await Account.register(runtime, "account")
        await Account.ref(runtime, "a").take()
        await execute_in_thread(live, f"VACUUM INTO '{backup}'")
        await Account.ref(runtime, "a").take()
        for folder in map(tmp_path.joinpath, ["snapshot", "crashed", "overwritten"]):
            folder.mkdir()  # by another process, since closing the file here would drop SQLite's locks
            subprocess.run(["cp", *tmp_path.glob("runs.db*"), folder], check=True)
            assert (folder / "runs.db-wal").stat().st_size

    assert await coins_in(tmp_path / "snapshot/runs.db") == 2
    with (
        closing(sqlite3.connect(backup)) as source,
        closing(sqlite3.connect(tmp_path / "crashed/runs.db")) as target,
    ):
        source.backup(target)  # which is what the shell's `.restore` calls
    assert await coins_in(tmp_path / "crashed/runs.db") == 1

    shutil.copy(backup, overwritten := tmp_path / "overwritten/runs.db")
    with pytest.raises(StoreError, match="log of an earlier file"):
        await coins_in(overwritten)
    for suffix in "wal", "shm":
        overwritten.with_name(f"runs.db-{suffix}").unlink()
    assert await coins_in(overwritten) == 1


async def test_a_delete_that_waits_for_a_backup_holds_up_no_other_work(tmp_path):
    async def is_deleted():
        return not await store.conversations()

    path = tmp_path / "runs.db"
    async with open_store(path) as store, LocalRuntime(store=store) as runtime:
        await Account.register(runtime, "account")
        async with Conversation(RoundRobinGroupChat([Talker("a")], max_turns=1), store, "t") as chat:
            await chat.run(task="A secret.")
        async with anyio.create_task_group() as group:
            with closing(sqlite3.connect(path)) as backup:
                backup.executescript("BEGIN; SELECT count(*) FROM greenroom_rows")
                group.start_soon(store.delete, "t")
                await until(is_deleted)
                for _ in range(3):
                    await Account.ref(runtime, "a").take()
        assert await Account.ref(runtime, "a").coins() == 3
        assert b"A secret." not in path.with_name("runs.db-wal").read_bytes()

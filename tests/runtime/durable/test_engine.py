"""Order, fairness and cost in the engine, and what it asks of its database."""

import asyncio
import gc
import json
import sqlite3
import time
from contextlib import closing
from functools import partial

import anyio
import pytest

from greenroom.runtime import AgentId, LocalRuntime, TopicId, TypeSubscription, UnknownRecipientError
from greenroom.runtime._internal import Future
from greenroom.state import open_store, sleep, step, wait_for
from greenroom.state.stores._leases import StoredLease
from support.actors import NEWS, start, until
from support.cluster import A, B, Diary, action, eventually, where, write
from support.setups import SETUPS, entries
from support.stores import execute, round_trips

local = pytest.mark.parametrize("setup_and_backend", SETUPS[:3], ids="-".join)
on_sqlite = pytest.mark.parametrize("setup_and_backend", SETUPS[:1], ids="-".join)
on_postgres = pytest.mark.parametrize("setup_and_backend", SETUPS[2:3], ids="-".join)


# Order and fairness


async def test_a_timer_that_is_due_goes_ahead_of_all_later_mail(setup):
    release, held = anyio.Event(), anyio.Event()

    @action
    async def hold(self, ctx):
        held.set()
        await release.wait()

    runtime = await setup.join(subscribers="a")
    await runtime.publish_message(hold(), NEWS)
    await held.wait()
    for number in range(200):
        if number == 100:
            await runtime.schedule("now", write("timer"), A, after=0)
        await runtime.publish_message(write(number), NEWS)
    release.set()
    assert await entries(runtime, A) == [*range(100), "timer", *range(100, 200)]


@pytest.mark.slow
@on_sqlite
async def test_a_backlog_of_slow_actors_is_taken_in_part_and_holds_up_no_other_type(setup):
    release, waiting = anyio.Event(), []

    @action
    async def linger(self, ctx):
        waiting.append(self.id)
        await release.wait()

    client = await setup.join("")
    ids = [AgentId("a", str(number)) for number in range(2_000)]
    await asyncio.gather(*(client.schedule("now", linger(), id, after=0) for id in ids))
    runtime = await setup.join()
    await until(lambda: len(waiting) >= 1_000)
    await client.schedule("now", write("on time"), B, after=0)
    await setup.comes_to_hold(B, ["on time"])
    assert len(waiting) <= 1_500
    release.set()
    await runtime.stop_when_idle()
    assert sorted(waiting, key=str) == sorted(ids, key=str)


@local
async def test_the_actors_of_a_backlog_leave_with_their_one_commit(setup, monkeypatch):
    monkeypatch.setattr("greenroom.runtime.durable._poller._PAGE", 5)
    client, ids = await setup.join(""), [AgentId("a", str(number)) for number in range(10)]
    for id in ids:
        await client.schedule("now", write(id.key), id, after=0)
    runtime = await setup.join("a")
    for id in ids:
        await setup.comes_to_hold(id, [id.key])
    leases = "SELECT holder, last_commit FROM greenroom_durable_actors WHERE actor LIKE 'a.%'"
    assert (await execute(setup.location, leases)).count((None, 1)) >= 5
    for id in ids:
        assert await runtime.send_message(write("later"), id) == [id.key, "later"]


@local
async def test_a_request_comes_behind_mail_whose_hint_was_lost(setup, monkeypatch):
    client, runtime = await setup.join(""), await setup.join("a")
    await runtime.send_message(write(0), A)
    monkeypatch.setattr("greenroom.runtime.durable._hints.Hints.send", lambda *_: None)
    await client.schedule("now", write(1), A, after=0)
    assert await runtime.send_message(write(2), A) == [0, 1, 2]


@local
async def test_retention_touches_only_a_runtimes_own_types(setup):
    patient, hasty = await setup.join("a"), await setup.join("b", retention=0)
    await patient.send_message(write(1), A, message_id="7")
    await hasty.send_message(write(1), B, message_id="7")

    async def has_forgotten():
        return not (await setup.store.actors.read(B)).messages

    await eventually(has_forgotten)
    assert await patient.send_message(write(1), A, message_id="7") == [1]


# Any process reaches a durable actor


async def test_a_process_with_none_of_the_code_asks_and_publishes(setup):
    client = await setup.join("")
    with pytest.raises(UnknownRecipientError):
        await client.send_message(write(), A)
    worker = await setup.join("a", "worker")
    await worker.add_subscription(subscription := TypeSubscription("news", "a"))
    await client.publish_message(write(1), NEWS)
    await worker.remove_subscription(subscription.id)
    await client.publish_message(write("unheard"), NEWS)
    assert await client.send_message(write(2), A) == [1, 2]
    assert await client.send_message(where(), A) == "worker"


@local
async def test_mail_is_stored_for_a_factory_whose_class_is_not_given(setup):
    first = LocalRuntime(store=setup.store)
    await first.register_factory("a", lambda: Diary())
    await first.add_subscription(TypeSubscription("news", "a"))
    await first.publish_message(write(5), NEWS)
    await first.close()
    async with LocalRuntime(store=setup.store) as runtime:
        await runtime.register_factory("a", lambda: Diary())
        await setup.comes_to_hold(A, [5])


async def test_a_durable_class_needs_a_store(anyio_backend):
    with pytest.raises(ValueError, match=r"'a' is durable, and the runtime has no store"):
        await Diary.register(LocalRuntime(), "a", Diary)


async def test_a_request_whose_actor_is_deleted_under_it_ends(setup):
    await (await setup.join("a")).close()
    client = await setup.join("")
    async with anyio.create_task_group() as group:
        outcome = start(group, client.send_message(write(1), A))
        while not (await setup.store.actors.read(A)).mail:
            await anyio.sleep(0.005)
        await setup.store.actors.delete(A)
    assert "left its inbox unhandled" in str(outcome[0])


async def test_a_state_that_old_code_cannot_load_is_left_to_new_code(setup):
    class Old(Diary):
        async def load_state(self, state):
            raise KeyError("a field that this code lacks")

    first = await setup.join("a")
    await first.send_message(write(1), A)
    await first.close()
    old, new = await setup.join("a", "old", cls=Old), await setup.join("a", "new")
    await new.advance_clock(0)  # by when it has told the others which types it runs
    assert await old.send_message(where(), A) == "new"
    await new.close()
    with pytest.raises(KeyError, match="lacks"):
        await old.send_message(where(), A)


def hold_next_look_back(monkeypatch, has_looked, held_back):
    """It reads the store at once. Its driver hears of that when the function in `held_back` is called."""

    def late_look(lease, look):
        def on_found():
            has_looked.set()
            held_back.append(partial(late.end, found.result))

        late, found = Future(), real_look(lease, look)
        found.then(on_found)
        monkeypatch.undo()
        return late

    real_look = StoredLease.look
    monkeypatch.setattr(StoredLease, "look", late_look)


@local
async def test_a_timer_that_was_read_just_before_a_handler_removed_it_does_not_fire(setup, monkeypatch):
    @action
    async def call_off(self, ctx):
        has_begun.set()
        await has_looked.wait()
        await self.unschedule("soon")

    runtime, held_back = await setup.join("a"), []
    has_begun, has_looked = anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as group:
        start(group, runtime.send_message(call_off(), A))
        await has_begun.wait()
        hold_next_look_back(monkeypatch, has_looked, held_back)
        await runtime.schedule("soon", write("timer"), A, after=0)
    held_back.pop()()
    assert await runtime.send_message(write("request"), A) == ["request"]


@local
async def test_repeats_whose_look_was_made_before_the_commit_and_came_after_it_do_not_run(setup, monkeypatch):
    @action
    async def write_once_looked(self, ctx):
        has_begun.set()
        await has_looked.wait()
        self.entries.append("once")
        return self.entries

    def send():
        return runtime.send_message(write_once_looked(), A, message_id="7")

    async def first():
        await send()
        held_back.pop()()

    runtime, held_back = await setup.join("a"), []
    has_begun, has_looked = anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(first)
        await has_begun.wait()
        driver = runtime._durable.drivers["a.1"]
        await driver.until_looked()
        driver.is_looking = True  # so that both share one look
        replies = [start(group, send()) for _ in range(2)]
        await until(lambda: len(driver._arrivals) == 2)
        hold_next_look_back(monkeypatch, has_looked, held_back)
        driver.is_looking = False
        driver.wake()
    assert replies == [[["once"]]] * 2


# Cost


@action
async def pay(self, ctx):
    self.entries.append(await step("pay", str, "paid"))


@local
async def test_a_message_with_a_step_takes_one_read_and_three_commits(setup):
    runtime = await setup.join("a")
    await runtime.send_message(pay(), A)
    with round_trips(setup.store) as counted:
        for _ in range(20):
            await runtime.send_message(pay(), A)
    assert counted.commits == 3 * 20
    assert counted.others <= 20 + counted.allowance


@action
async def listen(self, ctx):
    for _ in range(21):
        await wait_for("word")


@local
async def test_a_signal_and_the_next_wait_take_four_commits(setup):
    runtime = await setup.join("a")
    async with anyio.create_task_group() as group:
        start(group, runtime.send_message(listen(), A))
        await eventually(lambda: setup.store.actors.count(status="waiting"))
        with round_trips(setup.store) as counted:
            for _ in range(20):
                await runtime.signal(A, "word")
                await runtime.advance_clock(0)
        await runtime.signal(A, "word")
    assert counted.commits == 4 * 20


@action
async def nap(self, ctx):
    await sleep(0.001)


@local
@pytest.mark.parametrize("make", [pay, nap], ids=["step", "wait"])
async def test_a_message_leaves_nothing_of_its_own_to_the_garbage_collector(setup, make):
    def parts():
        kinds = {"Delivery", "Handler", "Recorder", "Step"}
        return sum(type(each).__name__ in kinds for each in gc.get_objects())

    runtime = await setup.join("a")
    gc.disable()
    try:
        before = parts()
        for _ in range(20):
            await runtime.send_message(make(), A)
        assert parts() - before < 20
    finally:
        gc.enable()


@local
async def test_many_callers_of_one_actor_share_commits(setup):
    runtime = await setup.join("a")
    await runtime.send_message(write(), A)
    with round_trips(setup.store) as counted:
        async with anyio.create_task_group() as group:
            replies = [start(group, runtime.send_message(write(number), A)) for number in range(100)]
    assert sorted(len(reply) for [reply] in replies) == list(range(1, 101))
    assert counted.commits <= 25


# Databases


@on_postgres
async def test_a_commit_does_not_land_on_a_gap(setup):
    """As after a failover to a replica that lacks the last commit."""

    @action
    async def fall_back(self, ctx):
        if not self.worker:
            self.worker = "has fallen back"
            rows = "UPDATE greenroom_durable_actors SET last_commit = last_commit - 1"
            await execute(setup.location, f"{rows} WHERE actor = 'a.1' AND last_commit > 0")
        self.entries.append("on the gap")

    runtime = await setup.join("a")
    await runtime.send_message(write(1), A)
    with pytest.raises(Exception, match="a/1 was taken over"):
        await runtime.send_message(fall_back(), A)
    assert await entries(runtime, A) == [1]


@on_postgres
async def test_commits_find_their_rows_by_key_whatever_the_statistics_say(setup, monkeypatch):
    def scans(plan):
        if "Scan" in plan["Node Type"] and "Relation Name" in plan:
            yield plan["Relation Name"], plan.get("Index Cond", "") + plan.get("Recheck Cond", "")
        for inner in plan.get("Plans", ()):
            yield from scans(inner)

    async def fetch(query, *values, **options):
        if "WITH fenced" in query:
            [[plans]] = await real(f"EXPLAIN (FORMAT JSON) {query}", *values)
            found.extend(scans(json.loads(plans)[0]["Plan"]))
        return await real(query, *values, **options)

    runtime, server, found = await setup.join("a"), setup.store._database._server, []
    await runtime.send_message(pay(), A)
    await execute(setup.location, "ANALYZE")
    real = server.fetch
    monkeypatch.setattr(server, "fetch", fetch)
    await runtime.send_message(pay(), A)
    assert {table for table, _ in found} == {"greenroom_durable_actors", "greenroom_durable_mail"}
    for table, condition in found:
        assert "actor =" in condition
        assert "name =" in condition or table == "greenroom_durable_actors"


@on_postgres
async def test_mail_works_in_a_database_that_publishes_all_its_tables(setup):
    await execute(setup.location, "CREATE PUBLICATION everything FOR ALL TABLES")
    try:
        runtime = await setup.join("a")
        await runtime.schedule("tick", pay(), A, after=0)
        await runtime.publish_message(write(1), TopicId("a:", "1"))
        await setup.comes_to_hold(A, ["paid", 1])
        await runtime.delete_actor(A)
    finally:
        await execute(setup.location, "DROP PUBLICATION everything")


@on_sqlite
async def test_a_backup_of_sqlite_goes_back_to_wal_mode_and_holds_no_lease(setup, tmp_path):
    await (await setup.join("a")).send_message(write(1), A)
    with closing(sqlite3.connect(setup.location)) as live:
        live.execute("VACUUM INTO ?", [backup := str(tmp_path / "backup.db")])
    async with open_store(backup) as restored:
        runtime = await setup.join("a", store=restored)
        assert await runtime.send_message(write(2), A) == [1, 2]
        await runtime.close()
    assert await execute(backup, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("setup_and_backend", SETUPS[3:], ids="-".join)
async def test_a_worker_that_is_only_busy_keeps_its_actors(setup):
    async def is_expired():
        now = "extract(epoch FROM now())"
        return await execute(setup.location, f"SELECT 1 FROM greenroom_workers WHERE expires < {now}")

    @action
    async def compute(self, ctx):
        time.sleep(3)  # it is the work, and no wait for anything
        return await asyncio.to_thread(asyncio.run, is_expired())

    assert await (await setup.join("a", lease=2)).send_message(compute(), A) == []

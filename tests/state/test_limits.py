"""One limit for steps, tools, model clients and hosted runs, in one process and in several."""

import asyncio
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import pytest

from greenroom import (
    Actor,
    AgentId,
    AssistantAgent,
    Cancelled,
    Conversation,
    DeadlockError,
    Limit,
    LocalRuntime,
    RetryPolicy,
    RoundRobinGroupChat,
    handler,
    open_store,
    step,
    wait_for,
    workflow,
)
from greenroom.agents.models import DelegatingChatCompletionClient, RateLimitedChatCompletionClient
from greenroom.agents.tools import FunctionTool
from greenroom.state import StoreError, current_context
from greenroom.teams import TeamHost, replay
from greenroom.testing import scripted, tool_call
from support.limited_worker import note
from support.stores import execute, until

pytestmark = pytest.mark.anyio

ONE = Limit("crm", concurrent=1)
ONE_EACH = Limit("crm", concurrent=1, per=lambda tenant: tenant)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def runtime(store):
    async with LocalRuntime(store=store) as runtime:
        yield runtime


@pytest.fixture
async def memory():
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        yield runtime


class Crm:
    """A call for a tenant whose name begins with `slow` lasts until `go` is set."""

    def __init__(self):
        self.calls, self.go = [], anyio.Event()

    async def call(self, tenant: str) -> str:
        self.calls.append(tenant)
        if tenant.startswith("slow"):
            await self.go.wait()
        return tenant


async def callers(runtime, work):
    """Gives a function that has an actor do `work(tenant)`."""

    class Caller(Actor):
        @handler
        async def run(self, tenant: str) -> object:
            return await work(tenant)

    await Caller.register(runtime, "caller")
    return lambda key, tenant: Caller.ref(runtime, key).run.send(tenant)


async def until_use(store, *expected):
    """Until there are so many holders and waiters, for each queue."""

    async def is_so():
        return tuple((len(use.holders), len(use.waiters)) for use in await store.limits()) == expected

    await until(is_so)
    return await store.limits()


# Steps


async def test_calls_start_in_the_order_of_asking_on_any_worker(location, store, runtime):
    crm, sent = Crm(), []
    call = step(limit=ONE)(crm.call)
    async with open_store(location) as other_store, LocalRuntime(store=other_store) as other:
        sends = [await callers(runtime, call), await callers(other, call)]
        for number, tenant in enumerate(["slow", "b", "c", "d"]):
            sent.append(await sends[number % 2](tenant, tenant))
            [use] = await until_use(store, (1, number))
        assert (use.name, use.per, use.concurrent, use.per_minute) == ("crm", None, 1, None)
        assert (use.holders[0].actor, use.holders[0].what) == (AgentId("caller", "slow"), "call")
        assert [each.actor.key for each in use.waiters] == ["b", "c", "d"]
        assert use.waiters[0].worker != use.waiters[1].worker and await store.limits("other") == []
        crm.go.set()
        assert [await each.result() for each in sent] == crm.calls == ["slow", "b", "c", "d"]
        await until_use(store)


async def test_one_tenants_backlog_keeps_no_other_out(monkeypatch):
    monkeypatch.setattr("greenroom.runtime.durable._drivers._MOST_WOKEN", 4)
    monkeypatch.setattr("greenroom.runtime.durable._poller._PAGE", 4)
    crm = Crm()
    async with open_store(":memory:") as store, LocalRuntime(store=store) as client:

        class Caller(Actor):
            @handler
            async def run(self, tenant: str) -> str:
                return await step(limit=ONE_EACH)(crm.call)(tenant)

        async with LocalRuntime(store=store) as earlier:
            await Caller.register(earlier, "caller")
        for number in range(12):
            await Caller.ref(client, str(number), type="caller").run.send("slow")
        last = await Caller.ref(client, "last", type="caller").run.send("bob")
        async with LocalRuntime(store=store) as runtime:
            await Caller.register(runtime, "caller")
            with anyio.fail_after(30):
                assert await last.result() == "bob"
            assert crm.calls == ["slow", "bob"]
            crm.go.set()


async def test_a_minute_holds_no_more_starts_than_its_limit_and_outlasts_their_worker(location, store):
    crm = Crm()
    call = step(limit=Limit("crm", per_minute=2))(crm.call)
    async with LocalRuntime(store=store) as runtime:
        send = await callers(runtime, call)
        for tenant in "ab":
            await (await send(tenant, tenant)).result()
    async with LocalRuntime(store=store) as runtime:
        third = await (await callers(runtime, call))("c", "c")
        [use] = await until_use(store, (0, 1))
        assert use.started == 2 and crm.calls == ["a", "b"]
        await execute(location, "UPDATE greenroom_shares SET granted = granted - 60")
        assert await third.result() == "c" and (await store.limits())[0].started == 1


async def test_a_cancel_ends_a_wait_for_a_share_at_once_and_leaves_nothing(location, store, runtime):
    crm = Crm()
    call = step(limit=ONE, at_most_once=True)(crm.call)

    async def work(tenant):
        if tenant == "beside a wait":
            ends = await asyncio.gather(call(tenant), wait_for("never"), return_exceptions=True)
            return [type(each).__name__ for each in ends]
        return await call(tenant)

    send = await callers(runtime, work)
    first = await send("1", "slow")
    await until_use(store, (1, 0))
    alone, beside = await send("2", "alone"), await send("3", "beside a wait")
    await until_use(store, (1, 2))
    await alone.cancel()
    await beside.cancel()
    with pytest.raises(Cancelled, match=r"cancelled$"):
        await alone.result()
    assert await beside.result() == ["Cancelled", "Cancelled"]
    await until_use(store, (1, 0))
    crm.go.set()
    await first.result()
    await until_use(store)
    assert crm.calls == ["slow"] and await execute(location, "SELECT * FROM greenroom_shares") == []


async def test_the_wait_is_no_part_of_the_timeout_and_a_step_read_back_takes_no_share(memory):
    crm = Crm()
    slow, quick = step(limit=ONE)(crm.call), step(limit=ONE, timeout=0.05)(crm.call)

    async def work(tenant):
        return await slow(tenant) if tenant == "slow" else [await quick(tenant), await wait_for("go")]

    send = await callers(memory, work)
    early = await send("early", "a")
    await memory.advance_clock(0)
    await send("holder", "slow")
    await until_use(memory.store, (1, 0))
    late = await send("late", "b")
    await until_use(memory.store, (1, 1))
    await memory.signal(AgentId("caller", "early"), "go", 1)
    assert await early.result() == ["a", 1]
    await anyio.sleep(0.1)  # longer than the timeout
    crm.go.set()
    await memory.signal(AgentId("caller", "late"), "go", 2)
    assert await late.result() == ["b", 2] and crm.calls == ["a", "slow", "b"]


async def test_a_call_that_was_only_queued_when_its_worker_stopped_is_not_in_doubt():
    crm = Crm()
    slow, once = step(limit=ONE)(crm.call), step(limit=ONE, at_most_once=True)(crm.call)

    def work(tenant):
        return (slow if tenant == "slow" else once)(tenant)

    async with open_store(":memory:") as store:
        with anyio.CancelScope() as scope:
            async with LocalRuntime(store=store) as runtime:
                send = await callers(runtime, work)
                await send("1", "slow")
                await until_use(store, (1, 0))
                await send("2", "b")
                await until_use(store, (1, 1))
                scope.cancel()
                await anyio.sleep_forever()
        assert await store.limits() == []
        crm.go.set()
        async with LocalRuntime(store=store) as runtime:
            await callers(runtime, work)
            await runtime.advance_clock(0)
    assert sorted(crm.calls) == ["b", "slow", "slow"]


async def test_each_try_takes_a_share_and_a_failure_gives_it_back(memory):
    tries = []

    @step(limit=Limit("crm", concurrent=1, per_minute=9), retry=RetryPolicy(times=2, delay=0))
    async def call(tenant: str) -> None:
        tries.append(tenant)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await (await (await callers(memory, call))("1", "a")).result()
    [use] = await until_use(memory.store, (0, 0))
    assert use.started == len(tries) == 3


async def test_a_thread_that_has_timed_out_keeps_its_share_until_it_ends(memory):
    calls, go = [], threading.Event()

    @step(limit=ONE, timeout=0.05)
    def call(tenant: str) -> None:
        calls.append(tenant)
        go.wait()

    send = await callers(memory, call)
    with pytest.raises(TimeoutError):
        await (await send("1", "a")).result()
    await send("2", "b")
    [use] = await until_use(memory.store, (1, 1))
    assert use.holders[0].actor.key == "1" and "b" not in calls
    go.set()
    await until_use(memory.store)


async def test_a_waiter_outlasts_an_outage_and_the_loss_of_its_row(location, store, runtime, monkeypatch):
    crm, database, failed = Crm(), store._database, anyio.Event()
    send = await callers(runtime, step(limit=ONE)(crm.call))
    await send("1", "slow")
    await until_use(store, (1, 0))
    waiter = await send("2", "b")
    await until_use(store, (1, 1))
    write = database.write_once

    async def lose_the_reply(*statements):
        rows = await write(*statements)
        if "greenroom_limits" in str(statements) and not failed.is_set():
            failed.set()
            raise StoreError("The store is away")
        return rows

    monkeypatch.setattr(database, "write_once", lose_the_reply)
    monkeypatch.setattr(database, "retry", database.retry._replace(is_outage=lambda error: True))
    await execute(location, "DELETE FROM greenroom_shares WHERE granted IS NULL")
    crm.go.set()
    assert await waiter.result() == "b" and failed.is_set()
    await until_use(store)


async def test_any_tenants_name_has_a_queue_of_its_own(store, runtime):
    crm, tenants = Crm(), ["slow\0", "slow\0\0", "slow" * 9_000, "slow" * 9_001, "slow'; --"]
    send = await callers(runtime, step(limit=ONE_EACH)(crm.call))
    for number, tenant in enumerate(tenants):
        await send(str(number), tenant)
    await until_use(store, *[(1, 0)] * len(tenants))
    crm.go.set()


async def test_with_no_store_a_name_counts_within_the_process():
    crm = Crm()
    one, other = (step(limit=Limit("own", concurrent=1, per=str))(crm.call) for _ in range(2))
    async with anyio.create_task_group() as tasks:
        for call, tenant in (one, "slow"), (other, "slow"), (other, "b"):
            tasks.start_soon(call, tenant)
        await anyio.wait_all_tasks_blocked()
        assert crm.calls == ["slow", "b"]
        crm.go.set()
    assert len(crm.calls) == 3


async def test_what_could_never_end_is_refused(memory):
    inner = step(limit=ONE)(Crm().call)

    @step(limit=ONE)
    async def outer(tenant: str) -> str:
        return await inner(tenant)

    with pytest.raises(DeadlockError, match="runs within 'outer'"):
        await outer("a")
    with pytest.raises(DeadlockError, match="runs within 'outer'"):
        await (await (await callers(memory, outer))("1", "a")).result()
    with pytest.raises(TypeError, match="Put the limit on one of those steps"):
        step(limit=ONE)(workflow(lambda: None))
    with pytest.raises(TypeError, match="must give text"):
        await step(limit=Limit("crm", concurrent=1, per=lambda tenant: object()))(Crm().call)("a")


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: Limit("", concurrent=1), "name"),
        (lambda: Limit(5, concurrent=1), "name"),
        (lambda: Limit("crm"), "needs concurrent, per_minute or both"),
        (lambda: Limit("crm", concurrent=0), "concurrent is a whole number"),
        (lambda: Limit("crm", concurrent=True), "concurrent is a whole number"),
        (lambda: Limit("crm", per_minute=0.5), "per_minute is a whole number"),
        (lambda: Limit("crm", concurrent=1, per="tenant"), "per is a function"),
        (lambda: step(limit=5), "limit is a Limit"),
        (lambda: FunctionTool(Crm().call, "", limit=5), "limit is a Limit"),
        (lambda: RateLimitedChatCompletionClient(scripted(), limit=5), "limit is a Limit"),
        (lambda: RateLimitedChatCompletionClient(scripted(), limit=ONE, max_concurrent=1), "either"),
    ],
)
def test_bad_settings_are_refused(build, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        build()


# Tools, models and hosted runs


class SlowModel(DelegatingChatCompletionClient):
    def __init__(self, crm):
        super().__init__(scripted("Done", "Done"))
        self.crm = crm

    async def create(self, messages, **options):
        await self.crm.call(messages[-1].content)
        return await super().create(messages, **options)

    async def create_stream(self, messages, **options):
        yield await self.create(messages, **options)


def solo(model, **options):
    return RoundRobinGroupChat([AssistantAgent("clerk", model, **options)], max_turns=1)


@pytest.mark.parametrize("streams", [False, True])
async def test_a_tool_and_a_model_share_a_limit_and_a_replay_needs_none(memory, streams):
    crm, store = Crm(), memory.store
    by_tenant = Limit("crm", concurrent=1, per=lambda: current_context()["tenant"])

    def with_tool():
        tool = FunctionTool(crm.call, "", limit=ONE_EACH)
        return solo(scripted(tool_call("call", tenant="slow")), tools=[tool])

    def with_model():
        model = RateLimitedChatCompletionClient(SlowModel(crm), limit=by_tenant)
        return solo(model, model_client_stream=streams)

    async def run(id, team):
        async with Conversation(team(), store, id, context={"tenant": "slow"}) as chat:
            await chat.run(task=id)

    await run("early", with_model)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, "tool", with_tool)
        await until_use(store, (1, 0))
        tasks.start_soon(run, "model", with_model)
        [use] = await until_use(store, (1, 1))
        assert [each.conversation for each in use.holders + use.waiters] == ["tool", "model"]
        await replay(with_model(), await store.read("early"))
        crm.go.set()
    assert crm.calls == ["early", "slow", "model"]


async def test_a_cancel_reaches_a_handler_whose_model_call_is_queued(memory):
    crm = Crm()
    model = RateLimitedChatCompletionClient(SlowModel(crm), limit=ONE)

    async def work(tenant):
        return (await AssistantAgent("clerk", model).run(task=tenant)).messages[-1].content

    send = await callers(memory, work)
    first = await send("1", "slow")
    await until_use(memory.store, (1, 0))
    second = await send("2", "b")
    await until_use(memory.store, (1, 1))
    await second.cancel()
    with pytest.raises(Cancelled):
        await second.result()
    crm.go.set()
    assert (await first.result(), crm.calls) == ("Done", ["slow"])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_handlers_own_calls_queue_too_and_are_read_back_after_its_wait(memory):
    calls, running = [], Counter()

    @step(limit=Limit("crm", concurrent=2))
    async def call(number: int) -> None:
        running["now"] += 1
        calls.append(running["now"])
        await anyio.sleep(0.01)
        running["now"] -= 1

    async def work(tenant):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_for, "go")
            for number in range(6):
                tasks.start_soon(call, number)

    sent = await (await callers(memory, work))("1", "a")
    await memory.advance_clock(0)
    await memory.signal(AgentId("caller", "1"), "go")
    await sent.result()
    assert len(calls) == 6 and max(calls) <= 2


async def test_an_owners_runs_wait_for_each_other_and_for_nobody_elses(store, runtime):
    crm, limit = Crm(), Limit("runs", concurrent=1, per=lambda owner: owner)
    teams = {"desk": lambda: solo(SlowModel(crm))}
    host = await TeamHost.register(runtime, teams, run_limit=limit, max_runs=2)
    with anyio.fail_after(9):  # a send that waited for its run to start would take ten seconds
        for id in "slow", "second", "cancelled", "deleted", "withdrawn":
            await host.send(id, id, owner="ann")
    await host.send("bobs", "bobs", owner="bob")
    assert (await host.wait("bobs")).turns == 1 and (await host.get("second")).queued == 1
    await host.cancel("cancelled")
    await host.delete("deleted")
    await host.withdraw("withdrawn", *await host.queued("withdrawn"))
    [use] = await until_use(store, (1, 1))
    assert (use.per, use.waiters[0].conversation, use.waiters[0].what) == ("ann", "second", "run")
    crm.go.set()
    assert [(await host.wait(id)).turns for id in ("second", "cancelled")] == [1, 0]
    assert sorted(crm.calls) == ["bobs", "second", "slow"]
    await until_use(store)


async def test_a_run_that_waits_for_a_share_is_taken_up_by_the_next_host():
    crm = Crm()
    teams = {"desk": lambda: solo(SlowModel(crm))}
    async with open_store(":memory:") as store:
        async with LocalRuntime(store=store) as runtime:
            host = await TeamHost.register(runtime, teams, run_limit=ONE, shutdown_timeout=0)
            for id in "slow", "second":
                await host.send(id, id)
        crm.go.set()
        async with LocalRuntime(store=store) as runtime:
            host = await TeamHost.register(runtime, teams, run_limit=ONE)
            assert [(await host.wait(id)).turns for id in ("slow", "second")] == [1, 1]


# Processes


@contextmanager
def worker(location, folder, actors, lease=15):
    command = [sys.executable, "-m", "support.limited_worker", location, folder, str(actors), str(lease)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parent.parent) as process:
        try:
            yield process
        finally:
            process.kill()


def read_log(folder):
    """By process, how many calls are running. Then the most that ever ran, and how many actors are done."""
    running, most, done = Counter(), 0, 0
    for event, pid in map(str.split, (folder / "log").read_text().splitlines()):
        running[int(pid)] = (
            0 if event == "gone" else running[int(pid)] + {"start": 1, "end": -1}.get(event, 0)
        )
        most, done = max(most, running.total()), done + (event == "done")
    return running, most, done


async def until_log(folder, condition):
    async def is_so():
        return (folder / "log").exists() and condition(*read_log(folder))

    await until(is_so)


@pytest.mark.timeout(180)
async def test_four_processes_hold_a_limit_of_five_through_a_kill(location, store, tmp_path):
    with ExitStack() as stack:
        workers = {
            each.pid: each for each in (stack.enter_context(worker(location, tmp_path, 6)) for _ in range(4))
        }
        [use] = await until_use(store, (5, 19))
        assert len({each.worker for each in use.holders + use.waiters}) > 1
        await until_log(tmp_path, lambda running, *_: running.total() == 5)
        [(victim, _)] = read_log(tmp_path)[0].most_common(1)
        note(tmp_path, "gone", victim)
        workers[victim].kill()
        await until_log(tmp_path, lambda running, *_: running.total() == 5)
        (tmp_path / "go").touch()
        await until_log(tmp_path, lambda running, most, done: done == 24)
        await until_use(store)
    assert read_log(tmp_path)[1] == 5


@pytest.mark.timeout(180)
async def test_a_frozen_workers_shares_come_back_with_its_lease(postgres, tmp_path):
    location = postgres.new_database()
    async with open_store(location) as store:
        with worker(location, tmp_path, 5, lease=1) as frozen:
            await until_log(tmp_path, lambda running, *_: running.total() == 5)
            with worker(location, tmp_path, 5) as other:
                await until_use(store, (5, 5))
                frozen.send_signal(signal.SIGSTOP)
                await until_log(tmp_path, lambda running, *_: running[other.pid] == 5)

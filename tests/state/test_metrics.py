"""The metrics of a store, as OpenTelemetry's SDK collects them."""

import sqlite3
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta

import anyio
import pytest

from greenroom import Actor, LocalRuntime, RetryPolicy, handler, open_store, step, wait_for
from greenroom.agents import UserProxyAgent
from greenroom.agents.models import ModelUnavailableError
from greenroom.agents.tools import FunctionTool
from greenroom.state import StoreError
from greenroom.teams import RoundRobinGroupChat, TeamHost
from support.chat import assistant, calls
from support.postgres import Link
from support.stores import Outage, execute, until
from support.telemetry import Telemetry


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def telemetry(monkeypatch):
    return Telemetry().install(monkeypatch)


def gauges(telemetry, name):
    """By kind, type and status."""
    return {
        " ".join(
            value for key, value in sorted(point.attributes.items()) if key != "greenroom.store"
        ): point.value
        for point in telemetry.collect().get(f"greenroom.{name}", ())
    }


async def come_to(telemetry, name, expected):
    async def are_so():
        return {key: value for key, value in gauges(telemetry, name).items() if value} == expected

    with suppress(TimeoutError), anyio.fail_after(20):
        await until(are_so)
    assert {key: value for key, value in gauges(telemetry, name).items() if value} == expected


def pay() -> str:
    return "paid"


class Claim(Actor):
    @handler
    async def wait(self) -> None:
        if await wait_for("go") == "badly":
            raise ValueError

    @handler
    async def ask(self) -> None:
        tool = FunctionTool(pay, "Pay.", needs_approval=True)
        await assistant("clerk", calls(("pay", {})), tools=[tool]).run(task="Pay.")

    @handler
    async def fail(self) -> None:
        raise ValueError

    @handler
    async def meet_an_outage(self) -> None:
        raise ModelUnavailableError

    @handler
    async def rest(self) -> None:
        pass


async def test_waits_and_dead_letters_are_those_of_every_worker(telemetry, location):
    def approving():
        tool = FunctionTool(pay, "Pay.", needs_approval=True)
        return RoundRobinGroupChat([assistant("clerk", calls(("pay", {})), tools=[tool])], max_turns=1)

    def failing():
        return RoundRobinGroupChat([UserProxyAgent("user", input_func=lambda _: 1 / 0)], max_turns=1)

    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "big-claim")
        host = await TeamHost.register(runtime, {"approving": approving, "failing": failing})
        for key, method in enumerate(["wait", "wait", "wait", "ask", "fail", "rest"]):
            await getattr(Claim.ref(runtime, str(key), type="big-claim"), method).send()
        await come_to(telemetry, "waits", {"actor waiting big-claim": 3, "actor asking big-claim": 1})
        await runtime.signal(Claim.ref(runtime, "0", type="big-claim").id, "go", "badly")
        await Claim.ref(runtime, "1", type="big-claim").rest.send()  # which is behind a wait, and not late
        for team in "approving", "failing":
            await host.send(team, "Go.", team=team)
            await host.wait(team)
        dead = {"actor dead big-claim": 1, "actor parked big-claim": 1, "conversation failed failing": 1}
        await come_to(telemetry, "dead_letters", dead)
        await come_to(telemetry, "backlog", {})
        assert gauges(telemetry, "workers") == {"": 1}
    assert not gauges(telemetry, "workers")

    async with open_store(location), open_store(location):  # as in a process that only watches
        waits = {
            "actor waiting big-claim": 2,
            "actor asking big-claim": 1,
            "conversation waiting approving": 1,
        }
        assert gauges(telemetry, "waits") == waits
        assert all(0 < age < 60 for age in gauges(telemetry, "waits.age").values())
        assert gauges(telemetry, "dead_letters") == dead
        assert gauges(telemetry, "workers") == {"": 0}


async def test_a_retry_is_a_wait_and_a_divergence_is_a_dead_letter(telemetry, store):
    async def effect() -> None:
        pass

    class Changing(Actor):
        @handler
        async def run(self) -> None:
            await step(name, effect)
            await wait_for("go")

    name = "old"
    async with LocalRuntime(store=store, retry=RetryPolicy(delay=600)) as runtime:
        await Claim.register(runtime, "claim")
        await Changing.register(runtime, "changing")
        await Claim.ref(runtime, "a").meet_an_outage.send()
        await Changing.ref(runtime, "a").run.send()
        await come_to(telemetry, "waits", {"actor retrying claim": 1, "actor waiting changing": 1})
        name = "new"
        await runtime.signal(Changing.ref(runtime, "a").id, "go")
        await come_to(telemetry, "dead_letters", {"actor parked changing": 1})
        await come_to(telemetry, "waits", {"actor retrying claim": 1})


async def test_the_backlog_is_what_is_due_and_falls_to_zero(telemetry, store, location):
    async with LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        await Claim.ref(runtime, "a").rest()
    async with LocalRuntime(store=store) as sender:
        for key in "abb":
            await Claim.ref(sender, key).rest.send()
        await Claim.ref(sender, "c").rest.options(after=timedelta(days=1)).send()
    await execute(location, "UPDATE greenroom_durable_mail SET written = written - 600")
    assert gauges(telemetry, "backlog") == {"actor claim": 3}
    assert 600 < gauges(telemetry, "backlog.age")["actor claim"] < 660
    async with LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        await come_to(telemetry, "backlog", {})
    assert gauges(telemetry, "backlog") == gauges(telemetry, "backlog.age") == {"actor claim": 0}


async def test_work_under_way_is_backlog_only_once_its_worker_is_gone(telemetry, store):
    running = anyio.Semaphore(0)

    async def block() -> str:
        running.release()
        await anyio.sleep_forever()

    class Slow(Actor):
        @handler
        async def run(self) -> None:
            await step("block", block)

    def team():
        return RoundRobinGroupChat([assistant("a", calls(("block", {})), tools=[block])], max_turns=1)

    async with LocalRuntime(store=store, shutdown_timeout=0) as runtime:
        await Slow.register(runtime, "slow")
        host = await TeamHost.register(runtime, {"desk": team}, shutdown_timeout=0)
        await Slow.ref(runtime, "a").run.send()
        await host.send("t", "Go.")
        for _ in range(2):
            with anyio.fail_after(10):
                await running.acquire()
        assert not gauges(telemetry, "backlog")
    await come_to(telemetry, "backlog", {"actor slow": 1, "conversation desk": 1})


async def test_idle_actors_and_their_timers_cost_nothing(telemetry, tmp_path, monkeypatch):
    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: instructions.append(1), 1)
        return connection

    connect, instructions, costs = sqlite3.connect, [], []
    async with open_store(tmp_path / "runs.db") as store:
        for keys in range(5), range(5, 100):
            async with LocalRuntime(store=store) as runtime, anyio.create_task_group() as group:
                await Claim.register(runtime, "claim")
                for claim in (Claim.ref(runtime, str(key)) for key in keys):
                    group.start_soon(claim.rest)
                    group.start_soon(claim.rest.options(after=timedelta(days=1)).send)
            with monkeypatch.context() as patch:
                patch.setattr(sqlite3, "connect", counting)
                assert gauges(telemetry, "workers") == {"": 0}
            costs.append(len(instructions) - sum(costs))
    assert 0 < costs[1] <= costs[0]


async def test_commits_are_timed_also_when_they_fail(telemetry, store):
    async with LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        later, began = Claim.ref(runtime, "a").rest.options(after=timedelta(days=1)), time.monotonic()
        await later.send()
        [point] = telemetry.collect()["greenroom.commit.duration"]
        assert point.count == 1 and 0 < point.sum < time.monotonic() - began
        (outage := Outage(store)).is_on = True
        with pytest.raises(StoreError):
            await later.send()
        outage.is_on = False
    points = telemetry.collect()["greenroom.commit.duration"]
    assert [point.attributes.get("error.type") for point in points] == [None, "StoreError"]


async def test_a_store_that_is_away_has_no_gauges_and_its_name_has_no_password(telemetry, postgres, caplog):
    async with Link(postgres.new_database()) as link, open_store(link.url.replace("@", ":secret@")):
        [point] = (await anyio.to_thread.run_sync(telemetry.collect))["greenroom.workers"]
        assert point.attributes == {"greenroom.store": link.url.partition("@")[2]}
        link.cut()
        assert not await anyio.to_thread.run_sync(telemetry.collect)
    assert "could not be read" in caplog.text


def test_nothing_is_imported_or_read_until_there_is_a_provider():
    program = """
import asyncio, sys
from greenroom import open_store
from greenroom.agents.models import ReplayChatCompletionClient

async def main():
    async with open_store(":memory:"):
        model = ReplayChatCompletionClient(["One.", "Two.", "Three."])
        await model.create([])
        assert "opentelemetry" not in sys.modules
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export
        await model.create([])
        metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        await model.create([])
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = {each.name: each.data.data_points[0] for each in scope.metrics}
        print(points["gen_ai.client.inference.duration"].count, points["greenroom.workers"].value)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 0\n", "")

"""What is particular to `LocalRuntime` on a store: sharing it, outages, and moving up to a cluster."""

import random
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from greenroom.runtime import (
    AgentId,
    DeadlockError,
    LocalRuntime,
    SerializationError,
    TopicId,
    UndeliverableException,
)
from greenroom.state import StoreError, open_store, step
from support.actors import NEWS, Functions, puppets, start, until
from support.cluster import A, B, C, Diary, action, write
from support.counters import Counter, Durable, add
from support.nats import Nats
from support.postgres import Link
from support.setups import SETUPS, entries

on_postgres = pytest.mark.parametrize("setup_and_backend", [("postgres", "asyncio")], ids="-".join)


@pytest.fixture(params=SETUPS[:3], ids="-".join)
def setup_and_backend(request):
    return request.param


@pytest.mark.slow
async def test_a_cycle_among_runtimes_raises_in_one_of_them(setup):
    holding = []

    @action
    async def cross(self, ctx, other):
        holding.append(self.id)
        await until(lambda: len(holding) == 3)
        await self.send_message(write("crossed"), AgentId(other, "1"))

    runtimes = [await setup.join() for _ in range(3)]
    async with anyio.create_task_group() as group:
        ends = zip(runtimes, "bca", (A, B, C), strict=True)
        outcomes = [start(group, runtime.send_message(cross(other), id)) for runtime, other, id in ends]
    [error] = [outcome for [outcome] in outcomes if outcome is not None]
    assert isinstance(error, DeadlockError)
    assert all(str(id) in str(error) for id in (A, B, C))


async def test_requests_from_other_runtimes_come_to_the_holder_in_order(setup):
    release, held = anyio.Event(), anyio.Event()

    @action
    async def hold(self, ctx):
        held.set()
        await release.wait()

    @action
    async def sign(self, ctx, number):
        self.entries.append([number, self.worker])

    runtimes = [await setup.join(name=str(number)) for number in range(4)]
    async with anyio.create_task_group() as group:
        start(group, runtimes[0].send_message(hold(), A))
        await held.wait()
        for number in 1, 2, 3:
            start(group, runtimes[number].send_message(sign(number), A))
            while len((await setup.store.actors.read(A)).mail) < number:
                await anyio.sleep(0.005)
        start(group, runtimes[0].send_message(sign(4), A))
        release.set()
    assert await entries(runtimes[1], A) == [[number, "0"] for number in (1, 2, 3, 4)]


async def test_a_request_that_cannot_be_made_again_gets_its_first_reply(setup):
    """B has committed A's request, and A was cut off before it knew. Then B comes to wait for A."""
    log, again = [], anyio.Event()

    @action
    async def pay(self, ctx):
        if self.worker == "second":
            again.set()
            await until(lambda: any(A in each.waits_on for each in self.runtime.stats().handlers))
        self.entries.append(await self.send_message(credit(), B))

    @action
    async def credit(self, ctx):
        self.entries.append("credited")
        return "thanks"

    @action
    async def ask_a(self, ctx):
        await self.send_message(write("asked"), A)

    class Stalling:
        async def on_send(self, message, **_):
            return message

        on_publish = on_send

        async def on_response(self, message, **_):
            log.append("stalled")
            await anyio.sleep_forever()

    first = await setup.join(name="first", subscribers="a", intervention_handlers=[Stalling()])
    await first.publish_message(pay(), NEWS)
    await until(lambda: log)
    await first.close()
    second = await setup.join(name="second")
    await again.wait()
    await second.send_message(ask_a(), B)
    assert (await entries(second, A), await entries(second, B)) == (["thanks", "asked"], ["credited"])


async def test_a_call_back_through_an_actor_that_is_not_durable_is_kept_once(setup):
    log = []

    class Relay(Diary):
        durable = False

    @action
    async def outer(self, ctx):
        await self.send_message(relay(), AgentId("relay", "1"))

    @action
    async def relay(self, ctx):
        for _ in range(2):
            await self.send_message(write("back"), A)
            if self.worker == "first":
                log.append("stalled")
                await anyio.sleep_forever()

    for name in "first", "second":
        runtime = await setup.join("", subscribers="a")
        await Relay.register(runtime, "relay", lambda name=name: Relay(name))
        await Diary.register(runtime, "a", Diary)
        if name == "first":
            await runtime.publish_message(outer(), NEWS)
            await until(lambda: log)
            await runtime.close()
    await setup.comes_to_hold(A, ["back", "back"])


async def test_a_message_or_a_reply_that_cannot_be_encoded_is_refused(setup):
    async def count_and_give_an_object(self, ctx):
        self.count += 1
        return [object()]

    async with puppets(Durable, store=setup.store, subscribers="a") as runtime:
        for refused in (
            runtime.send_message([object()], A),
            runtime.publish_message([object()], NEWS),
            runtime.send_message(count_and_give_an_object, A),
        ):
            with pytest.raises(SerializationError, match=r"list\[0\]: its type, object,"):
                await refused
        assert await runtime.send_message(add, A) == 1
    assert (await setup.store.actors.read(A)).messages == []


async def test_actors_that_are_not_durable_hear_a_durable_one_at_its_commit(setup):
    class Plain(Diary):
        durable = False

    @action
    async def announce(self, ctx, fails):
        await self.publish_message(write(fails), TopicId("plain:", "1"))
        await self.schedule("tick", write("tick", fails), plain, every=60)
        if fails:
            raise KeyError("boom")

    runtime, plain = await setup.join(), AgentId("plain", "1")
    await Plain.register(runtime, "plain", Plain)
    await runtime.send_message(announce(False), A)
    with pytest.raises(KeyError):
        await runtime.send_message(announce(True), A)
    await runtime.advance_clock(600)
    assert await entries(runtime, plain) == [False, "tick", False]
    assert [each.id for each in await setup.store.actors.summaries()] == [A]


async def test_state_follows_a_class_that_becomes_durable_or_ceases_to_be(setup):
    for expected, cls in enumerate([Counter, Durable, Counter, Durable, Durable], 1):
        async with puppets(cls, store=setup.store, idle_timeout=60) as runtime:
            assert await runtime.send_message(add, A) == expected


async def test_a_factory_whose_class_is_not_given_and_a_load_before_the_start(setup):
    runtime = LocalRuntime(store=setup.store)
    runtime.add_message_serializer(Functions())
    await runtime.register_factory("a", lambda: Durable())
    await runtime.load_state({"a/1": {**await Durable().save_state(), "count": 41}})
    async with runtime:
        assert await runtime.send_message(add, A) == 42
    async with LocalRuntime(store=setup.store) as runtime:
        runtime.add_message_serializer(Functions())
        await runtime.register_factory("a", lambda: Durable())
        assert await runtime.send_message(add, A) == 43


async def test_stop_when_idle_handles_the_mail_that_was_stored(setup):
    await (await setup.join("")).schedule("now", write("due"), A, after=0)
    await (await setup.join()).stop_when_idle()
    assert (await setup.store.actors.read(A)).state == {"entries": ["due"]}


POISON = """
import anyio, os, sys
from greenroom.runtime import LocalRuntime, TopicId
from greenroom.state import open_store
from support.cluster import Diary, action

@action
async def work(self, ctx):
    await anyio.sleep(0.02 if self.id.key == "poison" else 0.1)
    if self.id.key == "poison":
        os._exit(9)
    self.entries.append("done")

async def main():
    async with open_store(sys.argv[1]) as store:
        runtime = LocalRuntime(store=store)
        await Diary.register(runtime, "a", Diary)
        for key in sys.argv[2:]:
            await runtime.publish_message(work(), TopicId("a:", key))
        runtime.start()
        await runtime.stop_when_idle()

anyio.run(main)
"""


@pytest.mark.parametrize("setup_and_backend", SETUPS[:1], ids="-".join)
async def test_a_message_that_kills_its_processes_fails_alone(setup):
    keys, deaths = ["1", "poison", "2", "3"], 0
    command = [sys.executable, "-c", POISON, setup.location]
    while subprocess.run([*command, *([] if deaths else keys)], cwd=Path(__file__).parents[2]).returncode:
        deaths += 1
        assert deaths <= 6
    [dead] = await setup.store.actors.dead_letters()
    assert (dead.recipient.key, type(dead.error)) == ("poison", UndeliverableException)
    for key in "123":
        assert (await setup.store.actors.read(AgentId("a", key))).state == {"entries": ["done"]}


@on_postgres
async def test_a_result_that_an_outage_kept_back_is_not_lost(setup):
    paid = []

    @action
    async def pay(self, ctx):
        async def charge():
            paid.append(1)
            link.cut()

        await step("charge", charge)
        self.entries.append("paid")

    async with Link(setup.location) as link, open_store(link.url, outage_timeout=0.2) as store:
        runtime = await setup.join(store=store)
        with pytest.raises(StoreError):
            await runtime.send_message(pay(), A)
        link.mend()
        await setup.comes_to_hold(A, ["paid"])
        await runtime.close()
    assert paid == [1]


@on_postgres
async def test_a_commit_whose_reply_is_lost_is_applied_once(setup):
    @action
    async def announce(self, ctx):
        await self.publish_message(write("news"), NEWS)
        self.entries.append("told")
        link.cut_at_reply(b"a.1")

    async with Link(setup.location) as link, open_store(link.url) as store:
        runtime = await setup.join(store=store, subscribers="b")
        async with anyio.create_task_group() as group:
            outcome = start(group, runtime.send_message(announce(), A))
            await link.refused.wait()
            link.mend()
        assert outcome == [None]
        assert (await entries(runtime, A), await entries(runtime, B)) == (["told"], ["news"])
        await runtime.close()


@on_postgres
async def test_mail_that_the_database_refuses_fails_its_handler_alone(setup):
    @action
    async def announce(self, ctx):
        self.entries.append("never kept")
        await self.publish_message(write(), TopicId("b:", random.Random(0).randbytes(4_000).hex()))

    runtime = await setup.join()
    with pytest.raises(SerializationError, match="PostgreSQL cannot hold this"):
        await runtime.send_message(announce(), A)
    assert await runtime.send_message(write(1), A) == [1]


@on_postgres
async def test_moving_up_to_a_cluster_keeps_state_timers_mail_and_receipts(setup):
    log = []

    @action
    async def work(self, ctx):
        self.entries.append(await step("pay", lambda: log.append("paid") or "paid"))
        if self.worker == "local":
            log.append("stalled")
            await anyio.sleep_forever()

    local = await setup.join(name="local", subscribers="a")
    await local.send_message(write(42), A, message_id="first")
    await local.schedule("later", write("timer"), A, after=3_600)
    for message in work(), write("mail"):
        await local.publish_message(message, NEWS)
    await until(lambda: "stalled" in log)
    await local.close()
    with Nats() as setup.nats:
        cluster = await setup.join()
        assert await cluster.send_message(write(42), A, message_id="first") == [42]
        await cluster.advance_clock(3_600)
        await setup.comes_to_hold(A, [42, "paid", "mail", "timer"])
        await cluster.close()
    assert log == ["paid", "stalled"]

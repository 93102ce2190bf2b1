"""Large, bad and stuck messages, and what a cluster refuses."""

import asyncio
import random
import ssl
import subprocess
from dataclasses import dataclass

import anyio
import msgpack
import nats
import pytest

from greenroom.runtime import (
    AgentId,
    CantHandleException,
    DeadlockError,
    NotAccessibleError,
    RuntimeStoppedError,
    SerializationError,
    TopicId,
    TypeSubscription,
)
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import StoreError, open_store
from support.cluster import A, B, Diary, action, where, write
from support.nats import Nats
from support.postgres import Link
from support.programs import free_port
from support.stores import execute


async def test_messages_and_replies_may_be_larger_than_any_hint(cluster):
    @action
    async def bounce(self, ctx, data):
        return await self.send_message(write(data), A)

    @action
    async def start(self, ctx, data):
        return await self.send_message(bounce(data), B)

    for type in "ab":
        await cluster.join(type)
    runtime, data = await cluster.join(), random.Random(1).randbytes(3_000_000)
    assert await runtime.send_message(start(data), A) == [data]
    for size in 29_000, 31_000:  # on either side of what a hint carries
        assert await runtime.send_message(write(data[:size]), AgentId("a", str(size))) == [data[:size]]
    with pytest.raises(SerializationError, match="over the limit"):
        await runtime.send_message(write(bytes(2**26)), A)


async def test_damaged_mail_is_a_dead_letter_and_a_damaged_hint_harms_nothing(cluster):
    letters = msgpack.packb([["0" * 32, "a.1", b"t\xc1"]])
    bad = [b"", b"\xc1", msgpack.packb([[1, 2]]), msgpack.packb([letters, None])]
    client = await cluster.join()
    for number, data in enumerate(bad):
        await client.schedule(str(number), write(), A, after=0)
        damage = f"UPDATE greenroom_durable_mail SET data = '\\x{data.hex()}'"
        await execute(cluster.location, f"{damage} WHERE name = 'schedule:{number}'")
    worker = await cluster.join("a")
    async with await nats.connect(cluster.nats.url) as stranger:
        for data in *bad, msgpack.packb([0, 1, 2, 3]), msgpack.packb([9]):
            await stranger.publish("greenroom.hints.all", data)
    assert await client.send_message(write(1), A) == [1]
    assert [type(letter.error) for letter in worker.dead_letters] == [SerializationError] * len(bad)
    assert len(await client.all_dead_letters()) == len(bad)


async def test_only_values_that_come_back_whole_travel(cluster):
    @dataclass
    class Unregistered:
        content: object

    class Hidden(KeyError):
        pass

    @action
    async def leak(self, ctx):
        self.entries.append("never kept")
        return Unregistered(object())

    @action
    async def wrap(self, ctx, text):
        return Unregistered(text)

    @action
    async def fail(self, ctx):
        raise Hidden("k")

    await cluster.join("a", handover_timeout=0)
    client = await cluster.join()
    assert await client.send_message(wrap("x"), A) == Unregistered("x")
    with pytest.raises(CantHandleException, match="no handler that takes this Unregistered"):
        await client.send_message(Unregistered("x"), A)
    for message in Unregistered(object()), leak():
        with pytest.raises(SerializationError, match=r"Unregistered\.content: its type, object,"):
            await client.send_message(message, A)
    with pytest.raises(Hidden, match="'k'"):  # a local class, which no module names
        await client.send_message(fail(), A)
    assert await client.send_message(write(), A) == []


async def test_a_cycle_across_workers_raises_in_one_of_them(cluster):
    both = asyncio.Barrier(2)

    @action
    async def cross(self, ctx, other):
        await both.wait()
        await self.send_message(write("crossed"), AgentId(other, "1"))

    await cluster.join("a")
    client = await cluster.join("b")
    calls = client.send_message(cross("b"), A), client.send_message(cross("a"), B)
    assert set(map(type, await asyncio.gather(*calls, return_exceptions=True))) == {DeadlockError, type(None)}
    assert [*await client.send_message(write(), A), *await client.send_message(write(), B)] == ["crossed"]


async def test_closing_finishes_the_handler_ends_requests_and_hands_actors_on(cluster):
    started, finish = anyio.Event(), anyio.Event()

    @action
    async def slow(self, ctx):
        started.set()
        await finish.wait()
        self.entries.append(self.worker)

    first, client = await cluster.join("a", "first", shutdown_timeout=60, lease=600), await cluster.join()
    calls = [asyncio.ensure_future(client.send_message(slow(), A)) for _ in range(2)]
    await started.wait()
    await client.close()
    for call in calls:
        with pytest.raises(RuntimeStoppedError):
            await call
    second = await cluster.join("a", "second", lease=600)
    closing = asyncio.ensure_future(first.close())
    await asyncio.sleep(0.01)
    finish.set()
    await closing
    assert await second.send_message(write(), A) == ["first", "second"]
    await cluster.join("a", "third", lease=600)
    second.unregister("a")
    assert await second.send_message(where(), A) == "third"


async def test_what_cannot_work_on_a_cluster_is_refused(cluster):
    class Overlapping(Diary):
        max_concurrency = 2

    class Custom(TypeSubscription):
        pass

    runtime = await cluster.join("a", cls=Overlapping)
    with pytest.raises(ValueError, match="max_concurrency"):
        await runtime.send_message(write(), A)
    with pytest.raises(ValueError, match="needs a factory"):
        await Diary().register_instance(runtime, B)
    with pytest.raises(TypeError, match="Other workers cannot run"):
        await runtime.add_subscription(Custom("news", "a"))
    with pytest.raises(NotAccessibleError):
        await runtime.try_get_underlying_agent_instance(A)
    with pytest.raises(ValueError, match="2,000 bytes"):
        await runtime.publish_message(write(), TopicId("a:", "k" * 2_000))
    with pytest.raises(ValueError, match="lease"):
        NatsRuntime(cluster.nats.url, store=cluster.store, lease=0)
    async with open_store(":memory:") as store:
        with pytest.raises(StoreError, match="needs a PostgreSQL store"):
            await cluster.join(store=store)
    with pytest.raises(ConnectionError, match="Cannot use the NATS server"):
        await cluster.join(url=f"nats://127.0.0.1:{free_port()}")


async def test_credentials_and_tls_pass_through(cluster, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    options = {"tls": ssl.create_default_context(cafile=certificate)}
    with Nats("--auth", "right", "--tls", "--tlscert", certificate, "--tlskey", key) as server:
        with pytest.raises(ConnectionError, match="Cannot use the NATS server") as caught:
            await cluster.join(url=server.url.replace("//", "//hunter2@"), connect_options=options)
        assert "hunter2" not in str(caught.value)
        runtime = await cluster.join("a", url=server.url, connect_options={**options, "token": "right"})
        assert await runtime.send_message(write(1), A) == [1]
        await runtime.close()


async def test_a_call_ends_while_the_store_is_away(cluster):
    await cluster.join("a")
    async with Link(cluster.location) as link, open_store(link.url, outage_timeout=2) as far:
        hasty = await cluster.join(store=far, request_timeout=0.5)
        link.cut()
        for call in hasty.send_message(write(), A), hasty.publish_message(write(), TopicId("a:", "1")):
            with pytest.raises(TimeoutError, match=r"within 0\.5 s"):
                await call
        await hasty.close()


async def test_a_second_close_lets_handlers_finish_too(cluster):
    gate, entered = anyio.Event(), anyio.Event()

    @action
    async def wait_and_ask(self, ctx):
        entered.set()
        await gate.wait()
        return await self.send_message(write(1), B)

    worker, client = await cluster.join("a", shutdown_timeout=60), await cluster.join("b")
    reply = asyncio.ensure_future(client.send_message(wait_and_ask(), A, timeout=15))
    await entered.wait()
    closing = [asyncio.ensure_future(worker.close()) for _ in range(2)]
    done, _ = await asyncio.wait(closing, timeout=0.5)
    gate.set()
    assert (done, await reply) == (set(), [1])
    await asyncio.gather(*closing)


async def test_a_handler_can_close_its_runtime(cluster):
    @action
    async def shut_down(self, ctx):
        await self.runtime.close()
        self.entries.append("committed")

    await cluster.join("a", shutdown_timeout=60)
    client = await cluster.join()
    await client.send_message(shut_down(), A)
    await cluster.join("a", "next")
    assert await client.send_message(where(), A) == "next"
    assert await client.send_message(write(), A) == ["committed"]

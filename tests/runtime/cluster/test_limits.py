"""Large, bad and stuck messages, and what a cluster refuses."""

import asyncio
import random
import ssl
import subprocess
from dataclasses import dataclass

import anyio
import msgpack
import pytest

from greenroom.runtime import (
    AgentId,
    CantHandleException,
    NotAccessibleError,
    RuntimeStoppedError,
    SerializationError,
    TopicId,
    TypeSubscription,
)
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import StoreError, open_store
from support.cluster import A, B, Diary, action, eventually, where, write
from support.nats import Nats
from support.programs import free_port


async def test_large_messages_go_by_reference(cluster):
    @action
    async def bounce(self, ctx, data):
        return await self.send_message(write(data), A)

    @action
    async def start(self, ctx, data):
        return await self.send_message(bounce(data), B)

    runtime, data = await cluster.join("ab"), random.Random(1).randbytes(3_000_000)
    assert await runtime.send_message(start(data), A) == [data]
    for size in 2**19 - 300, 2**20 - 100:  # on either side of the limit, and just under the server's
        assert await runtime.send_message(write(data[:size]), AgentId("a", str(size))) == [data[:size]]
    with pytest.raises(SerializationError, match="over the limit"):
        await runtime.send_message(write(bytes(2**26)), A)


async def test_bad_mail_is_a_dead_letter_and_a_sweep_finds_mail_with_no_token(cluster):
    bad = [b"", b"\xc1", b"=\xc1", b"=" + msgpack.packb([[1, 2]]), b"@" + b"0" * 32, b"@\0"]
    bad.append(b"=" + msgpack.packb([["0" * 32, "a.1", b"t\xc1"]]))
    bad.append(b"=" + msgpack.packb([["1" * 32, "b.1", b"p\x01"]]))
    client = await cluster.join()
    for data in bad:
        await cluster.nats.request("greenroom.mail.a.1", data)
    worker = await cluster.join("a")

    async def buried():
        return len(await client.all_dead_letters()) == len(bad)

    await eventually(buried)
    assert await client.send_message(write(1), A) == [1]
    assert [type(letter.error) for letter in worker.dead_letters] == [SerializationError] * len(bad)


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


async def test_a_deadlock_across_workers_ends_by_timeout(cluster):
    both = asyncio.Barrier(2)

    @action
    async def cross(self, ctx, other):
        await both.wait()
        await self.send_message(write("crossed"), AgentId(other, "1"))

    await cluster.join("a", request_timeout=1)
    client = await cluster.join("b")
    calls = client.send_message(cross("b"), A), client.send_message(cross("a"), B)
    assert list(map(type, await asyncio.gather(*calls, return_exceptions=True))) == [TimeoutError, type(None)]
    assert await client.send_message(write(), A) == ["crossed"]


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
    with Nats("-n", "plain") as plain, pytest.raises(ConnectionError, match="JetStream is not enabled"):
        await cluster.join(url=plain.url)


async def test_credentials_and_tls_pass_through(cluster, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    options = {"tls": ssl.create_default_context(cafile=certificate)}
    with Nats("-js", "--auth", "right", "--tls", "--tlscert", certificate, "--tlskey", key) as server:
        with pytest.raises(ConnectionError, match="Cannot use the NATS server") as caught:
            await cluster.join(url=server.url.replace("//", "//hunter2@"), connect_options=options)
        assert "hunter2" not in str(caught.value)
        runtime = await cluster.join("a", url=server.url, connect_options={**options, "token": "right"})
        assert await runtime.send_message(write(1), A) == [1]
        await runtime.close()


async def test_a_call_ends_while_the_server_is_away(cluster):
    hasty, patient = await cluster.join(request_timeout=0.5), await cluster.join("a")
    cluster.nats.stop()
    for call in hasty.send_message(write(), A), hasty.publish_message(write(), TopicId("a:", "1")):
        with pytest.raises(TimeoutError, match=r"within 0\.5 s"):
            await call
    publish = asyncio.ensure_future(patient.publish_message(write(), TopicId("a:", "1")))
    await asyncio.gather(hasty.close(), patient.close())
    with pytest.raises(RuntimeStoppedError):
        await publish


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

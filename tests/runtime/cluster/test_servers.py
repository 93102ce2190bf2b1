"""NATS only carries hints, so a cluster outlives whatever becomes of it."""

import asyncio

import pytest

from greenroom.runtime import AgentId, TopicId, TypeSubscription
from support.cluster import A, Cluster, eventually, write
from support.nats import Nats, Proxy, nats_cluster

pytestmark = pytest.mark.anyio


async def test_with_every_hint_lost_all_mail_is_handled_and_answered(cluster, nats):
    await cluster.join("a")
    client = await cluster.join()
    nats.stop()
    await client.publish_message(write(1), TopicId("a:", "1"))
    await client.schedule("soon", write(2), A, after=0)
    assert await client.send_message(write(3), A) == [1, 2, 3]


async def test_no_text_of_a_message_passes_through_nats(cluster, nats):
    sent = []
    with Proxy(nats.port, sent.append) as proxy:
        await cluster.join("a")
        client = await cluster.join(url=proxy.url)
        assert await client.send_message(write("a secret"), A) == ["a secret"]
        await client.close()
    assert b"a.1" in b"".join(sent)
    assert b"a secret" not in b"".join(sent)


async def test_a_connection_that_the_server_ends_for_good_is_opened_again(database, tmp_path, caplog):
    config, sent = tmp_path / "nats.conf", []

    def require(password):
        config.write_text(f"authorization {{users: [{{user: w, password: {password}}}]}}")

    async def sends_a_hint():
        await client.publish_message(write(), TopicId("a:", "1"))
        return b"PUB greenroom.hints" in b"".join(sent)

    require("right")
    with Nats("-c", str(config)) as nats, Proxy(nats.port, sent.append) as proxy:
        async with Cluster(nats, database) as cluster:
            options = {"connect_options": {"user": "w", "password": "right"}}
            await cluster.join("a", **options)
            client = await cluster.join(url=proxy.url, **options)
            require("typo")
            nats.reload()
            await eventually(lambda: asyncio.sleep(0, "opened again" in caplog.text))
            sent.clear()
            require("right")
            nats.reload()
            await eventually(sends_a_hint)


async def test_workers_on_several_servers_hear_each_other(database):
    with nats_cluster(2) as servers:
        async with Cluster(None, database) as cluster:
            await cluster.join("a", url=servers["n0"].url)
            client = await cluster.join(url=",".join([servers["n1"].url, servers["n0"].url]))
            await client.add_subscription(TypeSubscription("news", "a"))
            assert await client.send_message(write(1), A) == [1]
            servers.pop("n1").stop()
            await client.publish_message(write(2), TopicId("news", "2"))
            assert await client.send_message(write(3), AgentId("a", "2")) == [2, 3]

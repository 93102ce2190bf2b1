"""What a cluster asks of its NATS servers, and what it outlives."""

import asyncio
from contextlib import suppress
from pathlib import Path

import anyio
import nats as nats_py
import pytest

from greenroom.runtime import AgentId, TopicId, TypeSubscription
from greenroom.runtime.cluster import NatsRuntime
from support.cluster import A, Cluster, Diary, eventually, write
from support.nats import Nats, Proxy, nats_cluster

pytestmark = pytest.mark.anyio


async def stream(server, name):
    return await server.request(f"$JS.API.STREAM.INFO.GREENROOM_{name}")


async def test_idle_actors_do_not_look_in_their_mailboxes(cluster, nats):
    looks, checks = [], []

    def watch(chunk):
        looks.extend([1] * chunk.count(b"STREAM.MSG.GET.GREENROOM_MAIL"))
        checks.extend([1] * chunk.count(b"STREAM.INFO.GREENROOM_MAIL"))

    async def checked(times):
        goal = len(checks) + times
        await eventually(lambda: asyncio.sleep(0, len(checks) >= goal))

    with Proxy(nats.port, watch) as proxy:
        worker = await cluster.join("a", url=proxy.url, lease=3)
        await asyncio.gather(*(worker.send_message(write(), AgentId("a", str(n))) for n in range(50)))
        await eventually(lambda: is_empty(nats))
        await checked(1)
        looks.clear()
        await checked(2)
        assert len(looks) < 10
        await worker.close()


async def is_empty(nats):
    return not await nats.count("MAIL")


async def test_mail_whose_notice_is_lost_reaches_an_idle_actor(cluster, nats):
    worker = await cluster.join("a", lease=2, idle_timeout=600)
    await worker.send_message(write(1), A)
    await eventually(lambda: is_empty(nats))
    async with await nats_py.connect(nats.url) as client:
        await client.jetstream().publish("greenroom.mail.a.1", b"its sender died before the notice")
    await eventually(lambda: asyncio.sleep(0, worker.dead_letters))


async def test_a_connection_that_the_server_ends_for_good_is_opened_again(database, tmp_path, caplog):
    config = tmp_path / "nats.conf"

    def require(password):
        users = f"[{{user: w, password: {password}}}]"
        config.write_text(f'jetstream {{store_dir: "{tmp_path}"}}\nauthorization {{users: {users}}}')

    require("right")
    with Nats("-c", str(config)) as nats:
        async with Cluster(nats, database) as cluster:
            worker = await cluster.join("a", connect_options={"user": "w", "password": "right"})
            await worker.send_message(write(1), A)
            require("typo")
            nats.reload()
            await eventually(lambda: asyncio.sleep(0, "opened again" in caplog.text))
            require("right")
            nats.reload()
            assert await worker.send_message(write(2), A, timeout=30) == [1, 2]
            assert await worker.send_message(write(3), AgentId("a", "new"), timeout=30) == [3]


async def test_three_servers_outlive_the_one_that_leads_the_mail(database):
    ids = [AgentId("a", str(n)) for n in range(6)]
    with nats_cluster(3) as servers:
        url = ",".join(server.url for server in servers.values())
        async with Cluster(None, database) as cluster:

            async def can_place_three():
                with suppress(nats_py.errors.Error):
                    async with await nats_py.connect(url.split(",")) as client:
                        return await client.jetstream(timeout=1).add_stream(name="probe", num_replicas=3)

            await eventually(can_place_three)
            worker = await cluster.join("a", url=url, lease=3)
            await worker.add_subscription(TypeSubscription("news", "b"))
            await asyncio.gather(*(worker.send_message(write(1), id) for id in ids[:3]))
            await worker.publish_message(write("waiting"), TopicId("news", "1"))
            mail, wake = await stream(servers["n0"], "MAIL"), await stream(servers["n0"], "WAKE")
            assert mail["config"]["num_replicas"] == wake["config"]["num_replicas"] == 3

            servers.pop(mail["cluster"]["leader"]).stop()
            replies = await asyncio.gather(*(worker.send_message(write(2), id, timeout=90) for id in ids))
            assert replies == [[1, 2]] * 3 + [[2]] * 3

            async def joined():  # the servers may still be electing a leader for their metadata
                with suppress(ConnectionError, nats_py.errors.Error):
                    return await cluster.join("b", url=url, lease=3)

            await eventually(joined)
            assert await worker.send_message(write(), AgentId("b", "1"), timeout=90) == ["waiting"]


async def test_one_server_keeps_one_copy_and_refuses_more(cluster, nats):
    with pytest.raises(ConnectionError, match="replicas"):
        await cluster.join(replicas=3)
    await cluster.join()
    assert (await stream(nats, "MAIL"))["config"]["num_replicas"] == 1
    with pytest.raises(ConnectionError, match="replicas=3 needs a cluster"):
        await cluster.join(replicas=3)
    for replicas in 0, 6, "3":
        with pytest.raises(ValueError, match="replicas"):
            NatsRuntime(nats.url, store=cluster.store, replicas=replicas)


@pytest.mark.parametrize("erase_mail", [False, True])
async def test_a_deleted_actors_mail_leaves_the_stream(cluster, nats, erase_mail):
    worker = await cluster.join("a", cls=type("Diary", (Diary,), {"erase_mail": erase_mail}))
    await worker.add_subscription(TypeSubscription("news", "a"))
    await worker.add_subscription(TypeSubscription("other", "b"))
    await worker.publish_message(write("somebody else's"), TopicId("other", "1"))
    for _ in range(3):
        await worker.send_message(write("a secret"), A)
        await worker.publish_message(write("a secret"), TopicId("news", "1"))
    await worker.delete_actor(A)

    left = b""
    async with await nats_py.connect(nats.url) as client:
        for sequence in range(1, (await stream(nats, "MAIL"))["state"]["last_seq"] + 1):
            with suppress(nats_py.js.errors.NotFoundError):
                left += (await client.jetstream().get_msg("GREENROOM_MAIL", sequence)).data
    if erase_mail:
        files = await anyio.to_thread.run_sync(lambda: list(Path(nats.folder).rglob("*.blk")))
        left += b"".join(file.read_bytes() for file in files)
    assert b"somebody else's" in left
    assert b"a secret" not in left

"""Actors and mail that release 0.1.0 stored still load and carry on."""

import json
from base64 import b64decode
from pathlib import Path

import pytest

from greenroom.runtime import AgentId, LocalRuntime, TopicId, try_get_known_serializers_for_type
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import open_store
from support.nats import Nats
from support.released import ODD_KEY, PLAIN_DATA, Account, Guest, Note, OutOfStock, Read, World

FROZEN = json.loads((Path(__file__).with_name("samples") / "cluster.json").read_bytes())

on_postgres = pytest.mark.parametrize("location", ["postgres"], indirect=True)


@pytest.fixture
async def nats():
    """A server with the streams, queues and mail that a killed worker and a client left."""
    with Nats("-js") as server:

        async def request(subject, data):
            assert "error" not in await server.request(subject, data)

        for stream in FROZEN["streams"]:
            name = stream["config"]["name"]
            await request(f"$JS.API.STREAM.CREATE.{name}", json.dumps(stream["config"]).encode())
            for config in stream["consumers"]:
                body = json.dumps({"stream_name": name, "config": config}).encode()
                await request(f"$JS.API.CONSUMER.DURABLE.CREATE.{name}.{config['durable_name']}", body)
            for subject, data in stream["messages"]:
                await request(subject, b64decode(data))
        yield server


async def notes_of(runtime, key):
    return (await runtime.send_message(Read(), AgentId("account", key), timeout=60))["notes"]


async def test_local_actors_load_and_carry_on(location):
    ids = AgentId("local", "alice"), AgentId("local", ODD_KEY), AgentId("guest", "bob")
    for later in [], ["later"]:
        async with open_store(location) as store, LocalRuntime(store=store, idle_timeout=60) as runtime:
            await Account.register(runtime, "local", Account)
            await Guest.register(runtime, "guest", Guest)
            for id in ids:
                state = await runtime.send_message(Read(), id)
                assert state == {"notes": ["one", str(id), *later], "extra": PLAIN_DATA}
                await runtime.send_message(Note("later"), id)


@on_postgres
async def test_a_cluster_finishes_a_killed_handler_and_then_its_mail(store, nats):
    world = World()
    async with NatsRuntime(nats.url, store=store) as runtime:
        await Account.register(runtime, "account", lambda: Account(world))
        paid = str(["Did reserve(7).", "The teller has spoken.", 1, "Did ship(7).", "Did ship(7)."])
        assert await notes_of(runtime, "alice") == ["one", paid, "two", "three"]
        assert await notes_of(runtime, "bank") == ["debit 7"]
        assert await notes_of(runtime, "audit") == ["paying 7"]
        assert await notes_of(runtime, "carol") == ["two", "three"]
        odd = await runtime.send_message(Read(), AgentId("account", ODD_KEY))
        assert odd == {"notes": ["one"], "extra": PLAIN_DATA}
        assert len(await runtime.all_dead_letters()) == 1
    [(call, key)] = FROZEN["cut_off"]
    assert world.effects == [(call, key)]
    assert world.model_calls == []


@on_postgres
async def test_a_cluster_keeps_its_states_dead_letters_and_subscriptions(store, nats):
    async with NatsRuntime(nats.url, store=store) as client:
        client.add_message_serializer(try_get_known_serializers_for_type(Note))
        assert (await client.save_state())["account/alice"] == {"notes": ["one"], "extra": PLAIN_DATA}
        [dead] = await client.all_dead_letters()
        assert (dead.message, dead.recipient) == (Note("poison"), AgentId("account", ODD_KEY))
        assert (type(dead.error), str(dead.error)) == (OutOfStock, "no teapots")
        # No worker has subscribed since the restore, and this goes behind the old mail.
        await client.publish_message(Note("four"), TopicId("notes", "carol"))
    async with NatsRuntime(nats.url, store=store) as runtime:
        await Account.register(runtime, "account", lambda: Account(World()))
        assert await notes_of(runtime, "carol") == ["two", "three", "four"]

"""Seeing, retrying and deleting what is stored, and mail that a process can't decode, on every set-up."""

import asyncio
import re
from dataclasses import field, make_dataclass
from datetime import timedelta
from pathlib import Path

import pytest

from greenroom.runtime import (
    AgentId,
    SerializationError,
    TopicId,
    try_get_known_serializers_for_type,
)
from greenroom.state import StoredValue, idempotency_key, step
from support.actors import NEWS, until
from support.cli import cli
from support.cluster import A, B, C, Diary, action, eventually, write
from support.setups import entries
from support.stores import execute

SECRET = "4111-1111-1111-1111"


async def test_an_actor_shows_its_state_schedules_and_messages_with_their_steps(setup):
    keys = []

    @action
    async def order(self, ctx):
        self.entries.append(await step("pay", lambda amount: keys.append(idempotency_key()) or amount, 5))
        await self.send_message(write("reserved"), B)
        await self.schedule("follow-up", write("well?"), every=timedelta(days=3))
        return "done"

    await (await setup.join()).send_message(order(), A, sender=C, message_id="order-7")
    actors = setup.store.actors
    assert [(each.id, each.schedules) for each in await actors.summaries()] == [(A, 1), (B, 0)]
    assert [each.id for each in await actors.summaries(after=A, limit=1)] == [B]
    assert [each.id for each in await actors.summaries(type="a")] == [A]
    actor = await actors.read(A)
    [schedule], [message] = actor.schedules, actor.messages
    assert (actor.state, actor.mail) == ({"entries": [5]}, [])
    assert (schedule.name, schedule.every) == ("follow-up", timedelta(days=3))
    assert schedule.message == StoredValue("Do", {"action": "write", "values": ["well?"]})
    assert (message.message_id, message.type, message.sender) == ("order-7", "Do", C)
    assert (message.status, message.reply) == ("handled", StoredValue("str", "done"))
    assert [(each.name, each.status, each.result) for each in message.steps] == [
        ("pay", "done", 5),
        ("send b/1", "done", StoredValue("list", ["reserved"])),
    ]
    assert [message.steps[0].key] == keys


async def test_a_dead_letter_is_retried_with_its_steps_read_back(setup):
    paid = []

    @action
    async def order(self, ctx):
        await step("pay", paid.append, 5)
        self.entries.append("shipped")
        await self.publish_message(write("told"), TopicId("b:", "1"))
        if len(setup.dead) < 2:
            raise ConnectionError("down")

    runtime, actors = await setup.join(subscribers="a"), setup.store.actors
    await runtime.publish_message(order(), NEWS, sender=C)
    for count in 1, 2:
        await until(lambda count=count: len(setup.dead) == count)
        [dead] = await actors.dead_letters()
        assert (dead.recipient, dead.sender, type(dead.error)) == (A, C, ConnectionError)
        assert await actors.retry(dead)
    await setup.comes_to_hold(B, ["told"])
    assert not await actors.retry(dead)
    assert (await entries(runtime, A), paid, await actors.dead_letters()) == (["shipped"], [5], [])


async def test_deleting_an_actor_leaves_none_of_its_text(setup):
    @action
    async def fail(self, ctx, text):
        raise KeyError(text[:50])

    @action
    async def keep(self, ctx, text):
        self.entries.append(await step("echo", str, text))
        await self.schedule("own", write(text), after=3_600)
        await self.schedule("another's", write(text), B, after=3_600)
        await self.publish_message(fail(text), TopicId("b:", "1"))
        return text

    runtime = await setup.join(subscribers="a")
    await runtime.send_message(write("stays"), C)
    for text in SECRET, SECRET * 40_000:
        await runtime.send_message(keep(text), A, message_id=str(len(text)))
    await runtime.publish_message(fail(SECRET), NEWS)
    await until(lambda: len(setup.dead) == 3)

    await runtime.delete_actor(A, sent=True)
    for table in "states", "records", "mail":
        rows = await execute(setup.location, f"SELECT actor, data FROM greenroom_durable_{table}")
        assert {actor for actor, data in rows if SECRET.encode() in data} == set()
    if setup.name == "sqlite":
        for path in Path(setup.location).parent.iterdir():
            assert path.name.endswith("-locks") or SECRET.encode() not in path.read_bytes()
    assert await runtime.send_message(write("new"), A, message_id=str(len(SECRET))) == ["new"]
    assert await entries(runtime, C) == ["stays"]


async def test_an_actor_that_is_deleted_through_the_store_starts_afresh(setup):
    runtime = await setup.join(**({"lease": 1} if setup.nats else {}))
    await runtime.send_message(write("old"), A)

    await setup.store.actors.delete(A)
    assert await runtime.send_message(write("new"), A) == ["new"]


def till(*more_fields):
    """The class of a message and of its actor, as one version of a program has them."""
    pay = make_dataclass("Pay", [("amount", int), *more_fields])

    class Till(Diary):
        async def on_message_impl(self, message, ctx):
            self.entries.append([self.worker, *vars(message).values()])

    return pay, Till


async def test_mail_that_old_code_cannot_decode_whole_waits_for_new_code(setup):
    (old_pay, old_till), (new_pay, new_till) = till(), till(("currency", str, field(default="USD")))
    old = await setup.join("a", "old", cls=old_till, subscribers="a")
    old.add_message_serializer(try_get_known_serializers_for_type(old_pay))
    client = await setup.join("")
    client.add_message_serializer(try_get_known_serializers_for_type(new_pay))
    await client.schedule("default", new_pay(1), A, after=0)
    await setup.comes_to_hold(A, [["old", 1]])
    await client.schedule("yen", new_pay(100, "JPY"), A, after=0)

    async def has_looked():
        return any(each.status == "unfinished" for each in (await setup.store.actors.read(A)).messages)

    await eventually(has_looked)
    await new_till.register(client, "a", lambda: new_till("new"))
    await setup.comes_to_hold(A, [["old", 1], ["new", 100, "JPY"]])
    assert setup.dead == []


async def test_mail_that_nobody_can_decode_is_a_dead_letter_in_the_end_and_fails_alone(setup):
    pay, _ = till()
    runtime, client = await setup.join(handover_timeout=0.3), await setup.join("")
    client.add_message_serializer(try_get_known_serializers_for_type(pay))
    await client.schedule("pay", pay(1), A, after=0)
    await until(lambda: setup.dead)
    assert isinstance(setup.dead[0].error, SerializationError)
    assert "Pay is not registered" in str(setup.dead[0].error)
    assert await runtime.send_message(write(1), A) == [1]


@pytest.mark.parametrize("setup_and_backend", [("sqlite", "asyncio"), ("nats", "asyncio")], ids="-".join)
async def test_the_command_lists_shows_retries_and_deletes(setup):
    async def actors(*arguments):
        return await asyncio.to_thread(cli, "actors", *arguments, "--store", setup.location)

    @action
    async def order(self, ctx):
        self.entries.append(await step("pay", str, "paid\x1b[2J"))
        if not setup.dead:
            raise ConnectionError("the mail server is down")

    runtime, odd = await setup.join(subscribers="a"), AgentId("b", "tenant 7/é")
    await runtime.schedule("report", write(), odd, cron="0 9 1 1 *", timezone="Asia/Tokyo")
    await runtime.publish_message(order(), NEWS)
    await until(lambda: setup.dead)
    listed = [re.split("  +", line)[:5] for line in (await actors()).ok().out.splitlines()[1:]]
    assert listed == [["a/1", "0", "0", "1", "dead"], [str(odd), "0", "1", "0", "idle"]]
    assert "cron 0 9 1 1 * in Asia/Tokyo" in (await actors(str(odd))).ok().out
    shown = (await actors("a/1")).ok().out
    assert "step pay  done" in shown
    assert "\x1b" not in shown
    assert "ConnectionError: the mail server is down" in (await actors("--dead")).ok().out
    [dead] = (await actors("a", "--dead", "--json")).ok().json
    assert "1 dead letter" in (await actors("--retry", dead["id"])).ok().out
    await setup.comes_to_hold(A, ["paid\x1b[2J"])
    assert (await actors("a/1", "--json")).ok().json["state"] == {"entries": ["paid\x1b[2J"]}
    (await actors("a/1", "--delete", *(["--nats", setup.nats.url] if setup.nats else []))).ok()
    assert await entries(runtime, A) == []
    for arguments in ["a/none"], ["--retry", "none"], ["a", "--delete"]:
        assert (await actors(*arguments)).code == 2

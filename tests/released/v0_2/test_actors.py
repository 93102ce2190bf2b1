"""Actors, mail and timers that release 0.2.0 stored carry on, on each set-up."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from greenroom.runtime import AgentId, DuplicateMessageError, TopicId
from greenroom.state import open_store
from support.cluster import eventually
from support.released import OutOfStock
from support.released_0_2 import (
    FAR_OFF,
    INVOICE,
    ORDER,
    PARIS,
    PAY,
    RESULTS,
    SHIPMENT,
    VISITS,
    Guest,
    Item,
    Member,
    Note,
    Pay,
    Priority,
    Read,
    Shop,
    Tier,
    Visit,
    exactly,
    register_tills,
)

SEEN = {**RESULTS, "reply": Item("debit", Decimal(1), Tier.GOLD), "method": Priority.HIGH, "message": ORDER}
PAID = ["Did hold(7).", "Did charge(7)."]


async def notes(runtime, type, key="alice"):
    return await runtime.send_message(Read(), AgentId(type, key), timeout=60)


async def until_stored(runtime, id, expected):
    """Read from the store, so that no request does the waking."""

    async def is_stored():
        state = (await runtime.store.actors.read(id)).state
        return state and len(state["notes"]) >= len(expected)

    await eventually(is_stored)
    assert await notes(runtime, id.type, id.key) == expected


async def check_what_the_order_sent(runtime, type):
    assert await notes(runtime, type, "bank") == ["debit"]
    await until_stored(runtime, AgentId(type, "audit"), ["ordered", "wrapped"])
    [reminder] = (await runtime.store.actors.read(AgentId(type, "alice"))).schedules
    assert (reminder.name, reminder.due) == ("remind", FAR_OFF)


async def test_a_half_handled_request_is_finished_ahead_of_its_mail(sample):
    world, alice = Shop(), AgentId("half_handled", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, world)
        await until_stored(runtime, alice, ["opened", "Did ship(7).", "one", "two"])
        await check_what_the_order_sent(runtime, alice.type)
        assert exactly(await runtime.send_message(ORDER, alice, message_id="order-7")) == exactly(INVOICE)
    sample.check_effects(alice.type, world, again=["ship(7)"], new=["thank(7)"])
    assert exactly(world.seen) == exactly(SEEN)
    assert world.model_calls == []


async def test_a_half_handled_request_that_fails_again_reads_back_old_and_new_steps(sample):
    class Failing(Shop):
        async def begin(self, call):
            if call == "thank(7)":
                raise OutOfStock("no cards")

    first, second, alice = Failing(), Shop(), AgentId("half_handled", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, first)
        await until_stored(runtime, alice, ["opened", "one", "two"])
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, second)
        assert await runtime.send_message(ORDER, alice, message_id="order-7") == INVOICE
        await check_what_the_order_sent(runtime, alice.type)
    sample.check_effects(alice.type, first, again=["ship(7)"], new=["thank(7)"])
    assert second.effects == first.effects[-1:]
    assert exactly(second.seen) == exactly(SEEN)


async def test_a_publish_that_was_cut_off_under_gather_is_finished(sample):
    world, alice = Shop(), AgentId("in_gather", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, world)
        await until_stored(runtime, alice, ["Did ship(7)."])
        await check_what_the_order_sent(runtime, alice.type)
    sample.check_effects(alice.type, world, again=["tape(2)"], new=["wrap(7)", "ship(7)", "thank(7)"])
    assert exactly(world.seen) == exactly(SEEN)
    assert world.model_calls == []


async def test_a_caller_and_its_half_handled_callee_both_finish(sample):
    world, name = Shop(), "in_request"
    async with sample.runtime() as runtime:
        await register_tills(runtime, name, world)
        await until_stored(runtime, AgentId(name, "alice"), ["Did stamp(1).", "Did file(1)."])
        assert await notes(runtime, name, "bob") == ["Did stamp(0).", "Did file(0)."]
    sample.check_effects(name, world, again=["file(0)"], new=["file(1)"])


async def test_a_call_that_came_back_commits_with_the_message_that_led_to_it(sample):
    world, name = Shop(), "came_back"
    async with sample.runtime() as runtime:
        await register_tills(runtime, name, world)
        whole = ["Did stamp(2).", "Did stamp(0).", "Did file(0).", "Did file(2)."]
        await until_stored(runtime, AgentId(name, "alice"), whole)
        assert await notes(runtime, name, "bob") == ["Did stamp(1).", "Did file(1)."]
    sample.check_effects(name, world, again=["file(2)"])


async def test_an_assistant_inside_a_handler_carries_on(sample):
    world, name = Shop(), "in_agent"
    async with sample.runtime() as runtime:
        await register_tills(runtime, name, world)
        await until_stored(runtime, AgentId(name, "alice"), ["The clerk is done with order 7."])
    sample.check_effects(name, world, again=["ship(7)"])
    assert world.model_calls == ["clerk"]


async def test_a_retry_gets_the_first_reply_and_other_content_is_refused(sample):
    world, alice = Shop(), AgentId("receipts", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, world)
        for message, id, reply in (ORDER, "order-7", INVOICE), (PAY, "pay-7", SHIPMENT):
            assert exactly(await runtime.send_message(message, alice, message_id=id)) == exactly(reply)
        for other, id in (replace(ORDER, priority=Priority.LOW), "order-7"), (Pay(order=7), "pay-7"):
            with pytest.raises(DuplicateMessageError):
                await runtime.send_message(other, alice, message_id=id)
        assert await notes(runtime, alice.type) == ["Did ship(7).", *PAID]
    assert world.effects == []


async def test_a_publish_that_is_repeated_is_heard_once(sample):
    world, name = Shop(), "receipts"
    async with sample.runtime() as runtime:
        await register_tills(runtime, name, world)
        message = Pay(order=9, shipment=SHIPMENT)
        await runtime.publish_message(message, TopicId(name, "carol"), message_id="pay-9")
        assert await notes(runtime, name, "carol") == ["Did hold(9).", "Did charge(9).", "read"]
    assert world.effects == []


async def test_a_retry_of_a_failed_request_reads_its_finished_step_back(sample):
    world, bob = Shop(), AgentId("receipts", "bob")
    async with sample.runtime() as runtime:
        await register_tills(runtime, bob.type, world)
        await runtime.send_message(Pay(order=8), bob, message_id="pay-8")
        assert await notes(runtime, bob.type, "bob") == ["Did hold(8).", "Did charge(8)."]
    sample.check_effects(bob.type, world, again=["charge(8)"])


async def test_a_dead_letter_is_listed_and_can_be_retried(sample):
    world, alice = Shop(), AgentId("dead_letter", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, world)
        assert await notes(runtime, alice.type) == ["next"]
        [letter] = await runtime.store.actors.dead_letters()
        assert (letter.recipient, letter.message.type, letter.message.data["order"]) == (alice, "Pay", 7)
        assert (type(letter.error), str(letter.error)) == (OutOfStock, "no teapots")
        assert await runtime.store.actors.retry(letter)
        await until_stored(runtime, alice, ["next", *PAID])
        assert await runtime.store.actors.dead_letters() == []
    sample.check_effects(alice.type, world, again=["charge(7)"])


async def test_timers_that_were_missed_fire_once_and_a_cron_keeps_its_zone(sample):
    alice = AgentId("schedules", "alice")
    async with sample.runtime() as runtime:
        await register_tills(runtime, alice.type, Shop())
        await until_stored(runtime, alice, ["later", "missed", "new year"])
        [cron] = (await runtime.store.actors.read(alice)).schedules
    assert (cron.name, cron.due.astimezone(PARIS).strftime("%d %b %H:%M")) == ("new year", "01 Jan 09:00")
    assert timedelta(0) < cron.due - datetime.now(UTC) <= timedelta(days=366)


async def test_schedules_keep_their_times_and_names(sample):
    world, bob = Shop(), AgentId("schedules", "bob")
    async with sample.runtime() as runtime:
        await register_tills(runtime, bob.type, world)
        assert await notes(runtime, bob.type, "bob") == []
        await runtime.unschedule("dropped", bob)
        await runtime.schedule("replaced", Note("in its place"), bob, at=FAR_OFF + timedelta(minutes=1))
        await runtime.advance_clock(FAR_OFF + timedelta(hours=2) - datetime.now(UTC))
        await until_stored(runtime, bob, [*PAID, "in its place", "daily"])
        [daily] = (await runtime.store.actors.read(bob)).schedules
    assert (daily.name, daily.due) == ("daily", FAR_OFF + timedelta(days=1, hours=1))
    sample.check_effects(bob.type, world, new=["hold(7)", "charge(7)"])


async def test_a_patched_state_loads_and_takes_more_patches(sample):
    """It has to match an actor that had the same messages, and was never stored."""
    for cls, id, had in (
        (Member, AgentId("patched", "tenant 7/é.*"), range(VISITS)),
        (Guest, AgentId("guest", "bob"), [1]),
    ):
        twin = cls()
        for number in had:
            await twin.on_visit(Visit(number), None)
        for number in range(VISITS, VISITS + 3):
            async with sample.runtime() as runtime:
                await cls.register(runtime, id.type, cls)
                assert await runtime.send_message(Read(), id) == await twin.on_read(Read(), None)
                await runtime.send_message(Visit(number), id)
                await twin.on_visit(Visit(number), None)


async def test_the_store_shows_a_half_handled_message_with_its_keys(sample):
    async with open_store(sample.location) as store:
        actor = await store.actors.read(AgentId("half_handled", "alice"))
    assert actor.state == {"notes": ["opened"]}
    [order] = [message for message in actor.messages if message.status == "unfinished"]
    [(_, key)] = sample.facts["half_handled"]["cut_off"]
    assert [(each.name, each.key) for each in order.steps if each.status == "unfinished"] == [("ship", key)]
    finished = {key for _, key in sample.facts["half_handled"]["finished"]}
    assert finished <= {each.key for each in order.steps if each.status != "unfinished"}


@pytest.mark.parametrize("sample", ["nats"], indirect=True)
async def test_mail_that_no_worker_had_read_keeps_its_order_and_its_ids(sample):
    world, name = Shop(), "unread"
    async with sample.runtime() as client:
        # No worker has subscribed since the restore, and this goes behind the old mail.
        await client.publish_message(Note("three"), TopicId(name, "bob"))
    async with sample.runtime() as runtime:
        await register_tills(runtime, name, world)
        await until_stored(runtime, AgentId(name, "alice"), ["one", "two", *PAID])
        await until_stored(runtime, AgentId(name, "bob"), ["one", "two", "three"])
        assert await runtime.send_message(PAY, AgentId(name, "alice"), message_id="pay-7") == SHIPMENT
    sample.check_effects(name, world, new=["hold(7)", "charge(7)"])

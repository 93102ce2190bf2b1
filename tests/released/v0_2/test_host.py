"""Conversations that a host of release 0.2.0 left unfinished carry on, with their queued tasks."""

import pytest

from greenroom.runtime import AgentId
from greenroom.teams import KeyReusedError
from support.cluster import eventually
from support.released_0_2 import NOON, Read, Shop, register_host


async def until_idle(host, id, turns):
    async def is_idle():
        ticket = await host.get(id)
        return ticket.status == "idle" and ticket.turns >= turns

    await eventually(is_idle)
    ticket = await host.wait(id)
    assert (ticket.status, ticket.turns, ticket.queued, ticket.owner) == ("idle", turns, 0, "acme")


async def messages(host, id):
    return [event.data.message async for event in host.events(id, follow=False) if event.kind == "message"]


async def tasks(host, id):
    return [message["content"] for message in await messages(host, id) if message["source"] == "user"]


async def statuses(runtime, id, turns):
    """What a subscriber has heard, before the upgrade and after it."""

    async def read():
        return await runtime.send_message(Read(), AgentId("listener", id))

    async def has_heard_the_end():
        return ["idle", turns] in await read()

    await eventually(has_heard_the_end)
    return [status for status, _ in await read()]


async def test_an_approval_keeps_its_id_and_queued_tasks_run_in_order_once(sample):
    world, id = Shop(), "hosted_queue"
    [[ask_id, *_]] = sample.facts[id]["waiting"]
    async with sample.runtime() as runtime:
        host = await register_host(runtime, id, world)
        ticket = await host.wait(id)
        assert ([ask.id for ask in ticket.waiting], ticket.queued) == ([ask_id], 2)
        await host.send(id, "Refund order 7", idempotency_key="first")
        await host.send(id, "Find order 8", idempotency_key="second")
        for key in "first", "second":
            with pytest.raises(KeyReusedError):
                await host.send(id, "Find order 1", idempotency_key=key)
        await host.answer(id, ask_id, True)
        await until_idle(host, id, 9)
        assert await tasks(host, id) == ["Refund order 7", "Find order 8", "Ship order 9"]
        old = sample.facts[id]["messages"]
        assert [message["id"] for message in await messages(host, id)][: len(old)] == old
        assert await statuses(runtime, id, 9) == ["running", "waiting", *["running", "idle"] * 3]
    sample.check_effects(id, world, new=["refund(7)", "look_up(8)", "look_up(9)", "label(9)", "ship(9)"])
    assert world.contexts == [{"user": "u-17"}]


async def test_a_killed_run_resumes_unasked_and_then_its_queued_task_runs(sample):
    world, id = Shop(), "hosted_killed"
    async with sample.runtime() as runtime:
        host = await register_host(runtime, id, world)
        await until_idle(host, id, 6)
        assert await tasks(host, id) == ["Ship order 7", "Find order 8"]
        assert await statuses(runtime, id, 6) == ["running", "idle"] * 2
    sample.check_effects(id, world, again=["ship(7)"], new=["look_up(8)"])
    assert world.contexts == [{"user": "u-17"}]


async def test_a_signal_ends_the_wait_and_a_repeat_of_an_old_one_does_not(sample):
    world, id = Shop(), "hosted_signal"
    [[ask_id, *_]] = sample.facts[id]["waiting"]
    async with sample.runtime() as runtime:
        host = await register_host(runtime, id, world)
        await host.signal(id, "carrier", {"left": NOON}, idempotency_key="left")
        assert [ask.id for ask in (await host.wait(id)).waiting] == [ask_id]
        await host.signal(id, "carrier", "Here")
        await until_idle(host, id, 3)
        [[result]] = [
            each["content"] for each in await messages(host, id) if each["type"] == "ToolCallExecutionEvent"
        ]
    assert result["content"] == f"Did book(7). {[{'left': NOON}, 'Here']} Did sign(7)."
    sample.check_effects(id, world, new=["sign(7)"])


async def test_a_run_that_was_to_be_retried_is_retried(sample):
    world, id = Shop(), "hosted_retry"
    assert sample.facts[id]["status"] == "retrying"
    async with sample.runtime() as runtime:
        host = await register_host(runtime, id, world)
        await until_idle(host, id, 3)
        assert await statuses(runtime, id, 3) == ["running", "retrying", "running", "idle"]
    sample.check_effects(id, world, new=["label(7)", "ship(7)"])

"""What a worker does with an actor that it has lost, can't commit to, or may not run."""

import anyio
import pytest

from greenroom.runtime import (
    ActorStoppedError,
    LocalRuntime,
    RuntimeStoppedError,
    Stop,
)
from greenroom.state import StoreError, open_store, step
from support.actors import NEWS, until
from support.cluster import A, B, Diary, action, eventually, write
from support.setups import SETUPS, entries
from support.stores import Outage

local = pytest.mark.parametrize("setup_and_backend", SETUPS[:3], ids="-".join)


async def test_a_call_that_comes_back_to_a_try_that_an_outage_ended_is_answered(setup):
    asked, go = anyio.Event(), anyio.Event()

    @action
    async def call_back(self, ctx):
        asked.set()
        await go.wait()
        await self.send_message(write("back"), A)

    async def break_off():
        await asked.wait()
        outage.is_on = not go.is_set()

    async def fail_a_commit():
        try:
            await step("break off", break_off)
        except StoreError:
            outage.is_on = False
            go.set()
            await anyio.sleep_forever()

    @action
    async def ask(self, ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(fail_a_commit)
            await self.send_message(call_back(), B)
        self.entries.append("done")

    async with open_store(setup.location, outage_timeout=0) as store:
        outage = Outage(store)
        runtime, _ = await setup.join("a", store=store, subscribers="a"), await setup.join("b")
        await runtime.publish_message(ask(), NEWS)
        await setup.comes_to_hold(A, ["back", "done"])
        await runtime.close()


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_call_that_came_back_is_known_when_it_comes_again(setup, is_elsewhere):
    @action
    async def call_back(self, ctx):
        await self.send_message(write("back"), A, message_id="7")

    @action
    async def ask(self, ctx):
        await self.send_message(call_back(), B)

    runtime = await setup.join("a" if is_elsewhere else "ab")
    await setup.join("b" * is_elsewhere)
    await runtime.send_message(ask(), A)
    assert await runtime.send_message(write("back"), A, message_id="7") == ["back"]
    assert await entries(runtime, A) == ["back"]


async def test_a_deleted_actor_stays_unlisted(setup):
    runtime = await setup.join()
    await entries(runtime, A)
    await runtime.delete_actor(A)
    await entries(runtime, B)
    assert [each.id for each in await setup.store.actors.summaries()] == [B]


async def test_two_deletes_from_another_worker_both_succeed(setup):
    holder, other = await setup.join(), await setup.join()
    await entries(holder, A)
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(other.delete_actor, A)


async def test_a_request_whose_lease_ends_before_its_first_step_goes_round_again(setup):
    paid, is_deleted = [], anyio.Event()

    @action
    async def pay(self, ctx):
        if not is_deleted.is_set():
            await setup.store.actors.delete(A)  # which ends the lease, as a freeze would
            is_deleted.set()
        await step("pay", lambda: paid.append(1))
        return "paid"

    assert await (await setup.join()).send_message(pay(), A) == "paid"
    assert paid == [1]


class Fragile(Diary):
    supervision = Stop()


@action
async def fail(self, ctx):
    raise ValueError("No")


@local
async def test_the_mail_of_a_stopped_actor_waits_for_another_process(setup):
    @action
    async def hold(self, ctx):
        async def has_the_request():
            return len((await setup.store.actors.read(A, limit=200)).mail) == 103

        await eventually(has_the_request)

    runtime = await setup.join("a", cls=Fragile, subscribers="a")
    for message in hold(), fail(), *map(write, range(100)):
        await runtime.publish_message(message, NEWS)
    for _ in "in its inbox", "later":
        with pytest.raises(ActorStoppedError):
            await runtime.send_message(write("refused"), A)
    await runtime.stop_when_idle()
    runtime.start()
    await setup.join("a", cls=Fragile)
    await setup.comes_to_hold(A, list(range(100)))
    assert len(setup.dead) == 1


@local
async def test_a_stopped_actor_can_be_deleted(setup):
    runtime = await setup.join("a", cls=Fragile, subscribers="a")
    await runtime.publish_message(fail(), NEWS)
    await runtime.publish_message(write(1), NEWS)
    await until(lambda: setup.dead)
    await runtime.delete_actor(A)
    assert await entries(runtime, A) == []


@local
async def test_commands_to_a_runtime_that_is_not_running_end(setup):
    async with anyio.create_task_group() as group:
        runtime = LocalRuntime(store=setup.store)
        await Diary.register(runtime, "a", Diary)
        for number in range(3):
            group.start_soon(runtime.agent_load_state, A, {"entries": [number]})
    await runtime.close()
    stopped, holder = await setup.join(), await setup.join()
    await stopped.stop()
    await entries(holder, A)
    await stopped.agent_load_state(A, {"entries": ["loaded"]})
    assert await entries(holder, A) == ["loaded"]


@local
async def test_a_request_ends_if_its_store_is_closed_under_it(setup):
    async def is_stored():
        return (await setup.store.actors.read(A)).mail

    async def ask():
        with pytest.raises(RuntimeStoppedError):
            await entries(client, A)

    await (await setup.join()).close()
    async with anyio.create_task_group() as group, open_store(setup.location) as store:
        client = await setup.join("", store=store)
        group.start_soon(ask)
        await eventually(is_stored)


@local
@pytest.mark.parametrize("is_timer", [False, True])
async def test_a_process_that_only_sends_wakes_the_worker(setup, monkeypatch, is_timer):
    monkeypatch.setattr("greenroom.runtime.durable._poller.POLL_SECONDS", 1_000)
    await entries(await setup.join("a", subscribers="a"), A)
    async with open_store(setup.location) as store:
        client = await setup.join("", store=store)
        await (
            client.schedule("now", write(1), A, after=0)
            if is_timer
            else client.publish_message(write(1), NEWS)
        )
        await setup.comes_to_hold(A, [1])
        await client.close()


async def test_a_type_that_is_registered_again_loses_no_update(setup):
    has_begun, go = anyio.Event(), anyio.Event()

    @action
    async def hold(self, ctx):
        has_begun.set()
        await step("wait", go.wait)
        self.entries.append("held")

    runtime = await setup.join("a", subscribers="a")
    await runtime.publish_message(hold(), NEWS)
    await runtime.publish_message(write(1), NEWS)
    await has_begun.wait()
    runtime.unregister("a")
    await Diary.register(runtime, "a", Diary)
    async with anyio.create_task_group() as group:
        group.start_soon(runtime.send_message, write(2), A)
        with anyio.move_on_after(0.2):  # in which it would have passed the others
            await setup.comes_to_hold(A, [2])
        go.set()
    assert await entries(runtime, A) == ["held", 1, 2]


async def test_a_call_that_comes_back_to_an_unregistered_actor_is_answered_elsewhere(setup):
    has_begun, go = anyio.Event(), anyio.Event()

    @action
    async def call_back(self, ctx):
        has_begun.set()
        await go.wait()
        await self.send_message(write("back"), A)

    @action
    async def ask(self, ctx):
        await self.send_message(call_back(), B)

    runtime, other = await setup.join("a", subscribers="a"), await setup.join("b")
    await runtime.publish_message(ask(), NEWS)
    await has_begun.wait()
    await Diary.register(other, "a", Diary)
    runtime.unregister("a")
    go.set()
    await setup.comes_to_hold(A, ["back"])

"""A hosted conversation beside what else may happen to it: deletes, stops, and runs outside its host."""

from contextlib import suppress
from datetime import timedelta

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import (
    LocalRuntime,
    RoutedAgent,
    RuntimeStoppedError,
    TypeSubscription,
    message_handler,
)
from greenroom.state import ConversationBusyError, UnknownConversationError
from greenroom.teams import STATUS_TOPIC, Conversation, RoundRobinGroupChat, StatusChanged, TeamHost
from greenroom.teams.host._inbox import HostedInbox
from support.actors import until
from support.chat import Model, calls
from support.cluster import eventually


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Desk:
    def __init__(self, *, is_open=True, needs_approval=False):
        self.paid, self.has_begun, self.gate, self.needs_approval = (
            0,
            anyio.Event(),
            anyio.Event(),
            needs_approval,
        )
        if is_open:
            self.gate.set()

    def team(self, context):
        async def pay() -> str:
            self.has_begun.set()
            await self.gate.wait()
            self.paid += 1
            return "Paid"

        if context and context.get("is_bad"):
            raise ValueError("No such user")
        tool = FunctionTool(pay, "", needs_approval=self.needs_approval)
        return RoundRobinGroupChat(
            [AssistantAgent("clerk", Model(*[calls(("pay", {}))] * 3), tools=[tool])], max_turns=1
        )

    async def host(self, runtime, **options):
        return await TeamHost.register(runtime, {"desk": self.team}, shutdown_timeout=0, **options)


async def is_accepted(host, id, after):
    await anyio.sleep(after)
    with suppress(UnknownConversationError):
        await host.send(id, "Pay", context={})
        return True
    return False


async def holds_the_task(host, id):
    ticket = await host.wait(id)
    return ticket.queued or "Pay" in [
        each.message["content"] for each in (await host.store.read(id)).transcript[-4:]
    ]


@pytest.mark.slow
async def test_a_refused_first_task_takes_no_other_with_it(store):
    async def send_bad(id):
        with suppress(ValueError, UnknownConversationError):
            await host.send(id, "Bad", context={"is_bad": True})

    async with LocalRuntime(store=store) as runtime:
        host = await Desk().host(runtime)
        for number in range(20):
            async with anyio.create_task_group() as group:
                group.start_soon(send_bad, id := str(number))
                was_accepted = await is_accepted(host, id, number / 750)
            assert not was_accepted or await holds_the_task(host, id)


@pytest.mark.slow
async def test_pruning_takes_no_task_that_was_accepted(store):
    async with LocalRuntime(store=store) as runtime:
        host = await (desk := Desk()).host(runtime)
        accepted = 0
        for number in range(5):
            await host.send(id := str(number), "First")
            await host.wait(id)
            async with anyio.create_task_group() as group:
                group.start_soon(store.prune, timedelta(0))
                accepted += 1 + await is_accepted(host, id, number / 1500)
        await until(lambda: desk.paid == accepted)


async def test_a_task_that_a_closed_runtime_refuses_leaves_no_conversation(store):
    async with LocalRuntime(store=store) as runtime:
        host = await Desk().host(runtime)
    with pytest.raises(RuntimeStoppedError):
        await host.send("t", "Pay")
    assert await store.conversations() == []


async def test_a_conversation_that_waits_for_room_can_be_deleted(store):
    async with LocalRuntime(store=store) as runtime:
        host = await (desk := Desk(is_open=False)).host(runtime, max_runs=1)
        await host.send("first", "Pay")
        await host.send("second", "Pay")
        await eventually(lambda: store.is_open("second"))
        assert await host.delete("second") == ["second"]
        desk.gate.set()
        await host.send("third", "Pay")
        await host.wait("third")
        assert (desk.paid, [each.id for each in await store.conversations()]) == (2, ["first", "third"])


async def test_a_cancel_ends_the_task_that_waits_for_room(store):
    async with LocalRuntime(store=store) as runtime:
        host = await (desk := Desk(is_open=False)).host(runtime, max_runs=1)
        await host.send("first", "Pay")
        await desk.has_begun.wait()
        await host.send("second", "Pay")
        await host.cancel("second")
        desk.gate.set()
        first, second = await host.wait("first"), await host.wait("second")
        assert (desk.paid, first.turns, second.turns, second.reason) == (1, 1, 0, "Cancelled")


async def test_stop_when_idle_lets_a_run_finish(store):
    async with LocalRuntime(store=store) as runtime:
        host = await (desk := Desk(is_open=False)).host(runtime)
        await host.send("t", "Pay")
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.stop_when_idle)
            await desk.has_begun.wait()
            with anyio.move_on_after(0.2):  # in which it would have stopped
                await host.wait("t")
            desk.gate.set()
        assert (desk.paid, (await host.get("t")).status) == (1, "idle")


async def test_a_reader_outlasts_its_runtime(store):
    async with LocalRuntime(store=store) as runtime, LocalRuntime(store=store) as other:
        await (await (desk := Desk(is_open=False)).host(runtime)).send("t", "Pay")
        events = (await desk.host(other)).events("t", follow=False)
        await anext(events)
        await other.close()
        desk.gate.set()
        assert [event async for event in events][-1].data.status == "idle"


async def test_subscribers_hear_of_a_run_outside_the_host(store):
    heard = []

    class Listener(RoutedAgent):
        durable = True

        @message_handler
        async def on_status(self, message: StatusChanged, ctx) -> None:
            heard.append(message.status)

    async with LocalRuntime(store=store) as runtime:
        await Listener.register(runtime, "listener", lambda: Listener("Hears"))
        await runtime.add_subscription(TypeSubscription(STATUS_TOPIC, "listener"))
        host = await (desk := Desk(needs_approval=True)).host(runtime)
        await host.send("t", "Pay")
        [ask] = (await host.wait("t")).waiting
        async with Conversation(desk.team(None), store, "t") as chat:
            await chat.answer(ask.id, True)
            await chat.run()
        await until(lambda: heard == ["running", "waiting", "running", "idle"])


async def test_a_host_takes_up_as_many_runs_as_it_may(store, monkeypatch):
    async def all_are_running():
        return len(await store.conversations(status="running")) == 4

    monkeypatch.setattr("greenroom.runtime.durable._drivers._MOST_WOKEN", 2)
    monkeypatch.setattr("greenroom.runtime.durable._poller._PAGE", 1)
    desk = Desk(is_open=False)
    async with LocalRuntime(store=store) as runtime:
        host = await desk.host(runtime, max_runs=1)
        for id in "abcd":
            await host.send(id, "Pay")
    async with LocalRuntime(store=store) as runtime:
        await desk.host(runtime, max_runs=4)
        await eventually(all_are_running)


async def test_of_two_calls_to_carry_on_one_is_refused(store):
    async def is_stored():
        return (await HostedInbox.read(store, "t")).items

    async with LocalRuntime(store=store) as runtime:
        host = await (desk := Desk()).host(runtime)
        await host.send("t", "Pay")
        await host.wait("t")
        async with anyio.create_task_group() as group, store.journal("t"):  # so that it stays in the inbox
            group.start_soon(host.carry_on, "t")
            await eventually(is_stored)
            with pytest.raises(ConversationBusyError, match="running"):
                await host.carry_on("t")
        assert ((await host.wait("t")).turns, desk.paid) == (2, 2)

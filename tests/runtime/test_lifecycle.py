"""Starting, stopping, unregistering, timers and interventions."""

import asyncio
import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref

import anyio
import pytest

from greenroom.runtime import (
    AgentId,
    DefaultInterventionHandler,
    DropMessage,
    LocalRuntime,
    MessageDroppedException,
    RuntimeStoppedError,
    SingleThreadedAgentRuntime,
    TypeSubscription,
    UnknownRecipientError,
)
from support.actors import (
    NEWS,
    A,
    B,
    Gate,
    Puppet,
    ask,
    fail,
    myself,
    note,
    nothing,
    puppets,
    start,
    task_count,
    until,
)


async def test_messages_wait_for_start_and_are_refused_after_a_stop():
    runtime, log = LocalRuntime(), []
    await Puppet().register_instance(runtime, A)
    await runtime.add_subscription(TypeSubscription("news", "a"))
    await runtime.publish_message(note(log, 1), NEWS)
    await anyio.wait_all_tasks_blocked()
    assert (log, runtime.unprocessed_messages_count) == ([], 1)
    runtime.start()
    with pytest.raises(RuntimeError, match="running"):
        runtime.start()
    await runtime.stop_when_idle()
    for call in runtime.send_message(nothing, A), runtime.publish_message(nothing, NEWS):
        with pytest.raises(RuntimeStoppedError):
            await call
    with pytest.raises(RuntimeError, match="not started"):
        await runtime.stop()
    runtime.start()
    await runtime.send_message(note(log, 2), A)
    assert log == [1, 2]


async def test_unknown_recipients():
    async with puppets() as runtime:
        await Puppet().register_instance(runtime, AgentId("solo", "1"))
        for id in AgentId("nobody", "1"), AgentId("solo", "2"):
            with pytest.raises(UnknownRecipientError, match=id.type):
                await runtime.send_message(nothing, id)
        await runtime.add_subscription(TypeSubscription("news", "nobody"))
        await runtime.publish_message(nothing, NEWS)
        assert [letter.recipient for letter in runtime.dead_letters] == [AgentId("nobody", "1")]


async def test_stop_ends_queued_and_running_requests():
    gate = Gate()
    async with puppets() as runtime, anyio.create_task_group() as group:
        running = start(group, runtime.send_message(ask(B, gate), A))
        await gate.entered.wait()
        queued = start(group, runtime.send_message(nothing, A))
        await until(lambda: runtime.stats().queued)
        await runtime.stop(grace=0.01)
        assert runtime.stats().running == 0
    assert [type(outcome[0]) for outcome in (running, queued)] == [RuntimeStoppedError] * 2


async def test_close_drains_refuses_newcomers_and_closes_every_actor():
    log = []

    class Closing(Puppet):
        async def close(self):
            log.append(f"closed {self.type}")
            raise OSError("and that harms no other")

    gate = Gate(then=ask(B, note(log, "follow-up")))
    async with puppets(Closing, subscribers="a") as runtime, anyio.create_task_group() as group:
        await runtime.publish_message(gate, NEWS)
        await runtime.publish_message(note(log, "queued"), NEWS)
        group.start_soon(runtime.close)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(RuntimeStoppedError, match="draining"):
            await runtime.send_message(nothing, B)
        gate.open.set()
    assert (log[:2], sorted(log[2:])) == (["follow-up", "queued"], ["closed a", "closed b"])


@pytest.mark.parametrize(("shutdown_timeout", "patience"), [(0.01, None), (60, 0.01)])
async def test_close_cancels_at_its_deadline_or_when_it_is_cancelled(shutdown_timeout, patience):
    async with puppets(subscribers="ab", shutdown_timeout=shutdown_timeout) as runtime:
        await runtime.publish_message(Gate(), NEWS)
        await until(lambda: runtime.stats().running == 2)
        runtime.unregister("b")
        with anyio.move_on_after(patience):
            await runtime.close()
        assert [type(letter.error) for letter in runtime.dead_letters] == [RuntimeStoppedError] * 2


@pytest.mark.parametrize("method", ["stop", "stop_when_idle", "close"])
async def test_a_handler_may_stop_its_runtime(method):
    async def shut_down(self, ctx):
        await getattr(self.runtime, method)()
        return "bye"

    async with puppets() as runtime:
        assert await runtime.send_message(shut_down, A) == "bye"
        with pytest.raises(RuntimeStoppedError):
            while True:
                await anyio.sleep(0.001)
                await runtime.send_message(nothing, A)


async def test_unregister_from_another_thread_ends_queued_requests():
    gate, log = Gate(), []
    async with puppets(subscribers="ab") as runtime, anyio.create_task_group() as group:
        running = start(group, runtime.send_message(gate, A))
        await gate.entered.wait()
        queued = start(group, runtime.send_message(nothing, A))
        await until(lambda: runtime.stats().queued)
        threading.Thread(target=runtime.unregister, args=["a"]).start()
        await until(lambda: queued)
        gate.open.set()
        await Puppet.register(runtime, "a", Puppet)
        await runtime.publish_message(note(log, "only b"), NEWS)
    assert (running, type(queued[0]), log) == ([None], UnknownRecipientError, ["only b"])


async def test_unregister_lets_go_of_the_actors():
    async with puppets() as runtime:
        agent = weakref.ref(await runtime.send_message(myself, A))
        runtime.unregister("a")
        runtime.unregister("a")
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert agent() is None


def test_a_started_runtime_moves_between_event_loops_and_keeps_none():
    runtime, log, loops = LocalRuntime(), [], weakref.WeakSet()
    runtime.start()

    async def set_up():
        await Puppet.register(runtime, "a", Puppet)
        await runtime.add_subscription(TypeSubscription("news", "a"))

    async def leave_work_behind():
        await runtime.publish_message(lambda self, ctx: anyio.sleep_forever(), NEWS)
        await runtime.publish_message(note(log, "left"), NEWS)
        await until(lambda: runtime.stats().running)

    async def use():
        await runtime.send_message(note(log, "used"), A)
        await runtime.send_message(lambda self, ctx: anyio.sleep(0), A)

    async def use_on_asyncio():
        loops.add(asyncio.get_running_loop())
        await use()

    asyncio.run(set_up())
    asyncio.run(leave_work_behind())
    anyio.run(use, backend="trio")
    anyio.run(use, backend_options={"use_uvloop": True})
    asyncio.run(use_on_asyncio())
    gc.collect()
    assert (log, len(loops)) == (["left", "used", "used", "used"], 0)


def test_exit_with_a_started_runtime_is_silent_and_imports_little():
    program = """
import asyncio, sys
from greenroom.runtime import *

class Sleeper(BaseAgent):
    async def on_message_impl(self, message, ctx):
        with trace_tool_span("sleep") as span:
            assert span is None
            await asyncio.sleep(message)

async def main():
    runtime = LocalRuntime()
    runtime.start()
    await Sleeper.register(runtime, "s", Sleeper)
    await runtime.send_message(0, AgentId("s", "1"))
    runtime.send_later(60, 0, AgentId("s", "1"))
    for _ in range(3):
        await runtime.publish_message(60, TopicId("s:", "1"))

asyncio.run(main())
print([name for name in ("opentelemetry", "trio", "pydantic") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_idle_actor_takes_under_600_bytes():
    async with puppets() as runtime:
        tracemalloc.start()
        try:
            for key in range(3000):
                await runtime.send_message(nothing, AgentId("a", str(key)))
            gc.collect()
            used, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert used / 3000 < 600


async def test_timers_fire_unless_cancelled_or_stopped():
    log = []

    async def set_timers(self, ctx):
        self.send_later(0, note(log, "cancelled")).cancel()
        self.send_later(0, note(log, "fired"))
        self.send_later(0, fail, B)
        self.send_later(600, note(log, "stopped"))
        await until(lambda: runtime.dead_letters and runtime.stats().queued)
        log.append("handler ends")

    async with puppets() as runtime:
        tasks = task_count()
        await runtime.send_message(set_timers, A)
        assert runtime.stats().timers == 1
        with pytest.raises(ValueError, match="delay"):
            runtime.send_later(float("nan"), nothing, A)
    await until(lambda: task_count() <= tasks)
    assert log == ["handler ends", "fired"]
    assert [letter.message for letter in runtime.dead_letters] == [fail]


async def test_a_timer_whose_handler_is_cancelled_is_no_failure(caplog):
    tokens = []

    async def give_up(self, ctx):
        tokens.append(ctx.cancellation_token)
        tokens[0].cancel()
        tokens[0].raise_if_cancelled()

    async with puppets() as runtime:
        tasks = task_count()
        runtime.send_later(0, give_up, A)
        await until(lambda: tokens and task_count() <= tasks)
    assert not caplog.records


async def test_interventions_change_and_drop_messages():
    log = []

    class Censor(DefaultInterventionHandler):
        async def on_send(self, message, *, message_context, recipient):
            return {A: myself, B: DropMessage}.get(recipient, message)

        async def on_publish(self, message, *, message_context):
            if message is nothing:
                raise OSError("the censor is out")
            return DropMessage() if message is fail else message

        async def on_response(self, message, *, sender, recipient):
            return message.id

    async with puppets(subscribers="a", intervention_handlers=[Censor()]) as runtime:
        assert await runtime.send_message(fail, A) == A
        with pytest.raises(MessageDroppedException, match=r"Censor\.on_send"):
            await runtime.send_message(nothing, B)
        for message in fail, nothing, note(log, "passed"):
            await runtime.publish_message(message, NEWS)
    assert (log, [type(letter.error) for letter in runtime.dead_letters]) == (["passed"], [OSError])


async def test_single_threaded_runtime_keeps_autogens_ways():
    runtime, gate, log = SingleThreadedAgentRuntime(ignore_unhandled_exceptions=False), Gate(), []
    await Puppet.register(runtime, "a", Puppet)
    await runtime.add_subscription(TypeSubscription("news", "a"))
    for message in note(log, 1), gate, fail, note(log, 2):
        await runtime.publish_message(message, NEWS)
    await runtime.process_next()
    assert (log, runtime.unprocessed_messages_count) == ([1], 3)
    runtime.start()
    await until(lambda: log == [1, 2])  # past the gate: handlers overlap
    gate.open.set()
    with pytest.raises(KeyError):
        await runtime.stop_when_idle()
    await runtime.publish_message(note(log, 3), NEWS)
    runtime.start()
    await runtime.stop_when(lambda: log == [1, 2, 3])


@pytest.mark.parametrize("option", ["mailbox_size", "idle_timeout", "shutdown_timeout", "dead_letter_limit"])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=option):
        LocalRuntime(**{option: -1})

import asyncio
import gc
import threading
import weakref

import anyio
import pytest

from greenroom.runtime import CancellationToken, detach, needs_extra
from support.actors import CANCELLED, NEWS, A, B, C, Gate, ask, note, nothing, puppets, start, until

only_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def test_callbacks_fire_once_unless_removed_and_despite_a_failure():
    token, log = CancellationToken(), []
    token.add_callback(lambda: 1 / 0)
    token.add_callback(lambda: log.append("kept"))
    token.add_callback(lambda: log.append("removed"))()
    token.cancel()
    token.cancel()
    token.add_callback(lambda: log.append("late"))
    assert log == ["kept", "late"]


async def test_a_scope_is_cancelled_from_another_thread_and_then_refuses_entry():
    token = CancellationToken()
    with pytest.raises(CANCELLED), token.scope():
        threading.Thread(target=token.cancel).start()
        await anyio.sleep_forever()
    with pytest.raises(CANCELLED), token.scope():
        pytest.fail("entered")


@only_asyncio
async def test_a_linked_future_is_cancelled_or_let_go():
    token = CancellationToken()
    ended, pending = (token.link_future(asyncio.Future()) for _ in range(2))
    ended.set_result(None)
    ended = weakref.ref(ended)
    await asyncio.sleep(0)
    assert ended() is None
    token.cancel()
    assert pending.cancelled()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_detached_task_outlives_its_scope_but_not_the_loop(backend):
    log = []

    async def linger(name):
        try:
            await anyio.sleep_forever()
        finally:
            log.append(name)

    async def main():
        with anyio.move_on_after(0):
            detach(linger, "early")
        await anyio.sleep(0.01)
        assert not log
        detach(linger, "last")

    anyio.run(main, backend=backend)
    assert sorted(log) == ["early", "last"]


def test_a_missing_extra_names_the_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[web\]"'), needs_extra("web"):
        import no_such_module  # noqa: F401


async def by_token(runtime, message, started):
    token = CancellationToken()
    detach(cancel_when, started, token)
    with pytest.raises(CANCELLED):
        await runtime.send_message(message, A, cancellation_token=token)


async def by_scope(runtime, message, started):
    token = CancellationToken()
    with anyio.CancelScope() as scope:
        detach(cancel_when, started, scope)
        await runtime.send_message(message, A, cancellation_token=token)
    assert scope.cancelled_caught
    assert not token.is_cancelled()


async def by_timeout(runtime, message, started):
    with pytest.raises(TimeoutError, match="a/1"):
        await runtime.send_message(message, A, timeout=0.3)


async def by_task(runtime, message, started):
    task = asyncio.create_task(runtime.send_message(message, A))
    await started.wait()
    while not task.done():  # even repeated cancellation waits for the handler
        task.cancel()
        await asyncio.sleep(0)
    assert task.cancelled()


async def cancel_when(event, target):
    await event.wait()
    target.cancel()


@pytest.mark.parametrize("cancel", [by_token, by_scope, by_timeout, by_task])
async def test_cancellation_goes_down_the_chain_and_unwinds_it_first(cancel, anyio_backend):
    if cancel is by_task and anyio_backend == "trio":
        pytest.skip("trio has no Task.cancel")
    log, started = [], anyio.Event()

    async def inner(self, ctx):
        ctx.cancellation_token.add_callback(lambda: log.append("callback"))
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
                await self.send_message(note(log, ctx.cancellation_token.is_cancelled()), C)

    async with puppets() as runtime:
        await cancel(runtime, ask(B, inner), started)
        assert log == ["callback", True]
        await runtime.send_message(ask(B, nothing), A)
        assert runtime.stats().failures == 0


async def test_a_cancelled_message_that_has_not_started_never_does():
    gate, log, token = Gate(), [], CancellationToken()
    async with puppets(subscribers="a") as runtime, anyio.create_task_group() as group:
        await runtime.publish_message(gate, NEWS)
        await runtime.publish_message(note(log, "publish"), NEWS, cancellation_token=token)
        request = start(group, runtime.send_message(note(log, "request"), A, cancellation_token=token))
        await until(lambda: runtime.stats().queued == 2 and gate.entered.is_set())
        gate.open.set()
        token.cancel()
        with pytest.raises(CANCELLED):
            await runtime.send_message(note(log, "late"), B, cancellation_token=token)
        for send, to in [(runtime.send_message, B), (runtime.publish_message, NEWS)]:
            with anyio.CancelScope() as scope:
                scope.cancel()
                await send(note(log, "in a cancelled scope"), to)
    assert isinstance(request[0], CANCELLED)
    assert (log, runtime.dead_letters) == ([], [])


async def test_a_publish_outlives_its_sender_but_not_its_token():
    log, token = [], CancellationToken()
    gate, endless = Gate(then=note(log, "done")), Gate()
    async with puppets(subscribers="a") as runtime:
        with anyio.CancelScope() as scope:
            await runtime.publish_message(gate, NEWS)
            await gate.entered.wait()
            scope.cancel()
        gate.open.set()
        await runtime.publish_message(endless, NEWS, cancellation_token=token)
        await endless.entered.wait()
        token.cancel()
    assert log == ["done"]


async def test_a_handler_may_cancel_its_caller():
    async with puppets() as runtime:
        for _ in range(20):
            with anyio.CancelScope() as scope:

                async def cancel_caller(self, ctx, scope=scope):
                    scope.cancel()

                await runtime.send_message(cancel_caller, A)
            await anyio.sleep(0)  # no cancellation is left over


async def test_a_handlers_own_timeout_is_its_own():
    async def patient(self, ctx):
        with anyio.move_on_after(0.001):
            await anyio.sleep_forever()
        return ctx.cancellation_token.is_cancelled()

    async with puppets() as runtime:
        assert [await runtime.send_message(patient, A) for _ in range(5)] == [False] * 5


async def test_any_base_exception_reaches_the_caller_and_harms_nothing():
    class Unwind(BaseException):
        pass

    error = Unwind()

    async def unwind(self, ctx):
        raise error

    async with puppets(subscribers="a") as runtime:
        await runtime.publish_message(unwind, NEWS)
        with pytest.raises(Unwind) as caught:
            await runtime.send_message(ask(B, unwind), A)
        assert caught.value is error
        assert await runtime.send_message(nothing, A) is None
        assert [letter.error for letter in runtime.dead_letters] == [error]


@only_asyncio
async def test_asyncio_cancellation_inside_a_handler_ends_that_message_only():
    log = []

    async def raises(self, ctx):
        raise asyncio.CancelledError

    async def cancels_its_task(self, ctx):
        asyncio.current_task().cancel()
        await asyncio.sleep(5)

    async def cancels_and_returns(self, ctx):
        asyncio.current_task().cancel()

    async def times_out(self, ctx):
        async with asyncio.timeout(0):
            await asyncio.sleep(5)

    async def survives(self, ctx):
        await asyncio.sleep(0)
        log.append("survived")

    async with puppets(subscribers="a") as runtime:
        for message in raises, cancels_its_task, cancels_and_returns, times_out:
            await runtime.publish_message(message, NEWS)
            await runtime.send_message(survives, A)
        for message in raises, cancels_its_task:
            with pytest.raises(asyncio.CancelledError):
                await runtime.send_message(message, A)
        assert asyncio.current_task().cancelling() == 0
    assert log == ["survived"] * 4


@only_asyncio
async def test_handlers_may_await_one_future():
    future = asyncio.Future()

    async def wait(self, ctx):
        return await future

    async with puppets() as runtime:
        requests = asyncio.gather(*(runtime.send_message(wait, id) for id in (A, B, C)), wait(None, None))
        await until(lambda: runtime.stats().running == 3)
        future.set_result(7)
        assert await requests == [7] * 4


async def test_a_long_lived_token_keeps_nothing():
    class Reply:
        pass

    async def slow(self, ctx):
        await anyio.sleep(0)
        replies.add(reply := Reply())
        return reply

    token, replies = CancellationToken(), weakref.WeakSet()
    async with puppets(subscribers="a") as runtime:
        for _ in range(20):
            await runtime.publish_message(slow, NEWS, cancellation_token=token)
            await runtime.send_message(slow, A, cancellation_token=token)
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert not replies

"""A handler with many waits or a long record: the order in which the waits end, and what that costs."""

import asyncio
import gc
import sys

import pytest

from greenroom import Actor, LocalRuntime, handler, open_store, sleep, step, wait_for
from support.stores import rows_read

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Crowd(Actor):
    @handler
    async def nap(self, count: int) -> None:
        await asyncio.gather(*(sleep(100) for _ in range(count)))

    @handler
    async def listen(self, names: list[str], steps: int = 0) -> list[int]:
        await asyncio.gather(*(step("count", abs, number) for number in range(steps)))
        waits = [asyncio.ensure_future(wait_for(name)) for name in names]
        return [await wait for wait in asyncio.as_completed(waits)]

    @handler
    async def queue_up(self) -> list[int]:
        older = asyncio.ensure_future(wait_for("job"))
        await wait_for("go")
        newer = await wait_for("job")
        return [await older, newer]

    @handler
    async def spin(self) -> str:
        async def spin():
            while not stop.done():
                await sleep(0)

        stop = asyncio.ensure_future(wait_for("stop"))
        await asyncio.gather(spin(), spin(), self.halt_later())
        return stop.result()

    async def halt_later(self):
        for _ in range(3):
            await sleep(0)
        await self.runtime.signal(self.id, "stop", "stopped")


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@pytest.fixture
async def crowd(store):
    async with LocalRuntime(store=store) as runtime:
        await Crowd.register(runtime, "crowd")
        yield Crowd.ref(runtime, "1")


async def test_signals_that_came_between_two_runs_end_their_waits_in_order(store):
    names = ["a", "b", "a", "c", "a", "b"]
    async with LocalRuntime(store=store) as runtime:
        await Crowd.register(runtime, "crowd")
        crowd = Crowd.ref(runtime, "1")
        call = await crowd.listen.send(sorted(names))
        await runtime.advance_clock(0)
    for number, name in enumerate(names):
        await store.actors.signal(crowd.id, name, number)
    async with LocalRuntime(store=store) as runtime:
        await Crowd.register(runtime, "crowd")
        assert await Crowd.ref(runtime, "1").listen.attach(call.id).result() == [0, 1, 2, 3, 4, 5]


async def test_a_signal_that_was_on_its_way_goes_to_the_older_of_two_waits(crowd):
    async def jobs_of(crowd):
        call = await crowd.queue_up.send()
        await crowd.runtime.advance_clock(0)
        for name, value in ("go", None), ("job", 1), ("job", 2):
            await crowd.runtime.signal(crowd.id, name, value)
        return await call.result()

    for _ in range(10):
        crowds = [Crowd.ref(crowd.runtime, key) for key in "abc"]
        assert await asyncio.gather(*map(jobs_of, crowds)) == [[1, 2]] * 3


async def test_waits_that_keep_ending_do_not_hide_a_signal(crowd):
    assert await crowd.spin() == "stopped"


async def test_ten_times_as_many_waits_that_end_together_take_ten_times_the_work(crowd):
    async def calls_for(count):
        calls = []
        call = await crowd.nap.send(count)
        await crowd.runtime.advance_clock(0)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
        try:
            await crowd.runtime.advance_clock(200)
            await call.result()
        finally:
            sys.setprofile(None)
        return len(calls)

    assert await calls_for(400) < 12 * await calls_for(40)


async def test_waits_in_tasks_leave_nothing_to_the_garbage_collector(crowd):
    def steps():
        return sum(type(each).__name__ in ("Recorder", "Step") for each in gc.get_objects())

    gc.disable()
    try:
        before = steps()
        for _ in range(10):
            await crowd.nap.send(3)
            await crowd.runtime.advance_clock(200)
        assert steps() - before < 10
    finally:
        gc.enable()


async def test_a_signal_reads_no_record_of_the_handler_that_it_does_not_wake(store, crowd):
    await crowd.listen.send(["go"], steps=200)
    await crowd.runtime.advance_clock(0)
    with rows_read(store) as rows:
        await crowd.runtime.signal(crowd.id, "other", 1)
        await crowd.runtime.advance_clock(0)
    assert 0 < len(rows) < 200


async def test_many_replies_that_come_together_share_one_read_of_their_callers_record(store):
    class Parent(Actor):
        @handler
        async def naps(self) -> None:
            await asyncio.gather(*(Crowd.ref(self, str(number)).nap(1) for number in range(60)))

    async with LocalRuntime(store=store) as runtime:
        await Crowd.register(runtime, "crowd")
        await Parent.register(runtime, "parent")
        call = await Parent.ref(runtime, "1").naps.send()
        await runtime.advance_clock(0)
        with rows_read(store) as rows:
            await runtime.advance_clock(200)
            await call.result()
    assert len(rows) < 5_000  # the parent has over 120 records, and each of 60 replies names them

"""New code under a handler whose steps and waits run in tasks."""

import asyncio
import time

import pytest

from greenroom import Actor, handler, now, patched, query, sleep, step, wait_for
from support.virtual import run, running


class Prices(Actor):
    @query
    async def price(self) -> int:
        return 1


def after_deploy(flow):
    """The steps that ran, and the seconds that new code took from each of three signals to its next step."""
    done = []

    @step
    async def do(name: str) -> None:
        done.append((name, time.time()))

    def worker(is_new):
        class Worker(Actor):
            @handler
            async def work(self) -> None:
                await flow(is_new, do, Prices.ref(self, "1").price)
                for number in range(3):
                    await wait_for("go")
                    await do(str(number))

        return Worker

    async def program(store):
        async with running(store, Prices, old := worker(False)) as runtime:
            call = await old.ref(runtime, "1").work.send()
            await runtime.advance_clock(0)
        async with running(store, Prices, new := worker(True)) as runtime:
            delays = []
            for _ in range(3):
                sent = time.time()
                await runtime.signal(new.ref(runtime, "1").id, "go")
                await asyncio.sleep(30)
                delays.append(done[-1][1] - sent)
            await new.ref(runtime, "1").work.attach(call.id).result()
        return sorted(name for name, _ in done), delays

    return run(program)


async def patch_adds_a_step(is_new, do, price):
    async def branch():
        if is_new and await patched("more"):
            await do("new")
        await do("a")

    await asyncio.gather(branch(), do("b"))


async def patch_drops_a_step(is_new, do, price):
    async def branch():
        if not (is_new and await patched("less")):
            await do("a")

    await asyncio.gather(branch(), do("b"))


async def drops_a_query(is_new, do, price):
    if not is_new:
        await price()
    await asyncio.gather(do("a"), do("b"))


async def adds_a_query(is_new, do, price):
    async def branch():
        if is_new:
            await price()
        await do("a")

    await asyncio.gather(branch(), do("b"))


async def drops_the_time(is_new, do, price):
    async def branch():
        if not is_new:
            now()
        await do("a")

    await asyncio.gather(branch(), do("b"))


@pytest.mark.parametrize(
    ("flow", "patience"),
    [
        (patch_adds_a_step, 1),
        (patch_drops_a_step, 1),
        (drops_a_query, 6),
        (adds_a_query, 6),
        (drops_the_time, 6),
    ],
)
def test_a_change_that_keeps_every_effect_goes_on_and_holds_up_one_run_at_most(flow, patience):
    steps, (first, *later) = after_deploy(flow)
    assert steps == ["0", "1", "2", "a", "b"]
    assert 0 < first < patience and max(later) < 1


@pytest.mark.parametrize(("timer", "pause"), [(20, 300), (500, 2)])
def test_a_new_sleep_does_not_take_the_time_of_a_timer_that_was_dropped(timer, pause):
    def worker(is_new):
        class Worker(Actor):
            @handler
            async def work(self) -> float:
                waits = [wait_for("go")] if is_new else [wait_for("go"), sleep(timer)]
                tasks = list(map(asyncio.ensure_future, waits))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                began = now()
                await sleep(pause)
                return (now() - began).total_seconds()

        return Worker

    async def program(store):
        async with running(store, old := worker(False)) as runtime:
            call = await old.ref(runtime, "1").work.send()
            await runtime.advance_clock(0)
        async with running(store, new := worker(True)) as runtime:
            await runtime.signal((ref := new.ref(runtime, "1")).id, "go")
            return await ref.work.attach(call.id).result()

    assert run(program) == pytest.approx(pause, abs=1)

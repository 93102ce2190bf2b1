"""What those who read, call and wait see of an outage."""

import asyncio
import time

import pytest

from greenroom import Actor, AssistantAgent, RoundRobinGroupChat, handler, query, step, wait_for, workflow
from greenroom.state import StoreError
from greenroom.teams import TeamHost
from greenroom.testing import scripted, tool_call
from support.faults import current_process
from support.virtual import run, running


class Shop(Actor):
    @query
    async def price(self) -> int:
        return 7

    @handler
    async def quote(self) -> int:
        current_process().cut_off(5)
        return await Shop.ref(self, "other").price()

    @handler
    async def stay(self) -> None:
        await wait_for("never")

    @handler
    async def dawdle(self, in_step: bool) -> None:
        await (step("nap", asyncio.sleep, 2) if in_step else asyncio.sleep(2))
        await (asyncio.sleep(10) if in_step else Shop.ref(self, "other").price())


def hosting(runtime, tool):
    def team():
        return RoundRobinGroupChat(
            [AssistantAgent("a", scripted(tool_call("work")), tools=[tool])], max_turns=1
        )

    return TeamHost.register(runtime, {"team": team})


def test_a_short_one_fails_no_handler_run_or_command_that_reads():
    async def program(store):
        @workflow
        async def work() -> int:
            """Find the price."""
            current_process().cut_off(5)
            return await Shop.ref(runtime, "other").price()

        async with running(store, Shop) as runtime:
            host = await hosting(runtime, work)
            assert await Shop.ref(runtime, "1").quote() == 7
            current_process().cut_off(5)
            with pytest.raises(StoreError):
                await store.conversations()
            await host.send("1", "Go")
            await asyncio.sleep(20)
            return (await store.read("1")).transcript[-1].message["content"]

    assert run(program) == "7"


def test_a_long_one_ends_the_waits_of_callers_and_readers():
    async def work() -> None:
        """Take long."""
        await asyncio.sleep(200)

    async def program(store):
        async with running(store, Shop) as holder, running(store, Shop) as other:
            await (await hosting(holder, work)).send("1", "Go")
            call, host = await Shop.ref(other, "1").stay.send(), await hosting(other, work)
            waits = list(map(asyncio.ensure_future, [call.result(), host.wait("1")]))
            await asyncio.sleep(1.5)
            current_process().cut_off(60)
            assert not (await asyncio.wait(waits, timeout=9))[0]
            assert not (await asyncio.wait(waits, timeout=15))[1]
            await asyncio.sleep(60)
            return [type(each.exception()) for each in waits]

    assert run(program, outage_timeout=10) == [StoreError] * 2


@pytest.mark.parametrize("in_step", [False, True])
def test_a_timeout_does_not_wait_for_a_commit_that_is_held_up(in_step):
    async def program(store):
        async with running(store, Shop) as runtime:
            asyncio.get_running_loop().call_later(1, current_process().cut_off, 25)
            began = time.time()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(Shop.ref(runtime, "1").dawdle(in_step), 3)
            took = time.time() - began
            await asyncio.sleep(30)
            assert await Shop.ref(runtime, "1").quote() == 7
            return took

    assert run(program) < 5

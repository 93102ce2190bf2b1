"""With default settings a process stops within the 30 s that Kubernetes gives it. The clock is virtual."""

import asyncio

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, RoundRobinGroupChat, handler, step
from greenroom.teams import TeamHost
from greenroom.testing import scripted, tool_call
from support.faults import Machine, current_process

LONGEST = 27  # which leaves a server two seconds for its open requests, and the process one to exit


class Shop:
    """A run and a handler, each in a step that takes so many seconds."""

    def __init__(self, seconds):
        self.seconds, self.begun, self.ended = seconds, 0, 0

    async def work(self) -> str:
        self.begun += 1
        await asyncio.sleep(self.seconds)
        self.ended += 1
        return "Done"

    def team(self):
        clerk = AssistantAgent("clerk", scripted(tool_call("work")), tools=[self.work])
        return RoundRobinGroupChat([clerk], max_turns=1)

    async def open(self, runtime):
        shop = self

        class Worker(Actor):
            @handler
            async def run(self) -> str:
                return await step("work", shop.work)

            async def close(self) -> None:
                await asyncio.sleep(shop.seconds)

        await Worker.register(runtime, "worker")
        return await TeamHost.register(runtime, {"desk": self.team}), Worker.ref(runtime, "1")


@pytest.mark.parametrize("is_down", [False, True], ids=["store up", "store down"])
@pytest.mark.parametrize("seconds", [0.5, 19, 3000])
def test_a_stop_ends_in_time_and_the_next_process_finishes_the_work(seconds, is_down):
    shop = Shop(seconds)

    async def first(store):
        async with LocalRuntime(store=store) as runtime:
            host, worker = await shop.open(runtime)
            await host.send("t", "Go")
            call = await worker.run.send()
            while shop.begun < 2:
                await asyncio.sleep(0.01)
            current_process().cut_off(3000 * is_down)

            current_process().life.add_done_callback(lambda _: times.append(machine.now))
            times.append(machine.now)
        return call.id

    async def second(store):
        async with LocalRuntime(store=store) as runtime:
            host, worker = await shop.open(runtime)
            return (await host.wait("t")).turns, await worker.run.attach(call).result()

    times = []
    with Machine() as machine:
        call = machine.run(first)
        assert times[1] - times[0] <= LONGEST + 0.1
        assert shop.ended == (2 if seconds < 20 else 0)
        shop.seconds = 0
        assert machine.run(second) == (1, "Done")
    assert shop.begun == (2 if seconds < 20 and not is_down else 4)

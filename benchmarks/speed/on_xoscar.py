"""The counters as xoscar actors, through local references. It has no topics, so a publish tells each one."""

from contextlib import asynccontextmanager

import xoscar
from meters import Cpu, expect


class Counter(xoscar.Actor):
    total = 0

    async def add(self, amount):
        self.total += amount
        return self.total


@asynccontextmanager
async def local_counters(count):
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as pool:
        made = [await xoscar.create_actor(Counter, address=pool.external_address) for _ in range(count)]
        counters = [await xoscar.actor_ref(counter) for counter in made]
        expect({type(counter).__name__ for counter in counters}, {"LocalActorRef"})
        yield counters


async def requests(count):
    async with local_counters(1) as [counter]:
        with Cpu() as cpu:
            for _ in range(count):
                total = await counter.add(1)
    expect(total, count)
    return {"cpu": cpu.microseconds_each(count)}


async def topic(count):
    async with local_counters(100) as counters:
        with Cpu() as cpu:
            for _ in range(count):
                for counter in counters:
                    await counter.add.tell(1)
            totals = [await counter.add(0) for counter in counters]
    expect(totals, [count] * 100)
    return {"cpu": cpu.microseconds_each(100 * count)}

"""The counters as pykka actors. It has no topics, so a publish tells each one."""

import pykka
from meters import Cpu, expect


class Counter(pykka.ThreadingActor):
    total = 0

    def on_receive(self, amount):
        self.total += amount
        return self.total


async def requests(count):
    counter = Counter.start()
    with Cpu() as cpu:
        for _ in range(count):
            total = counter.ask(1)
    pykka.ActorRegistry.stop_all()
    expect(total, count)
    return {"cpu": cpu.microseconds_each(count)}


async def topic(count):
    counters = [Counter.start() for _ in range(100)]
    with Cpu() as cpu:
        for _ in range(count):
            for counter in counters:
                counter.tell(1)
        totals = [counter.ask(0) for counter in counters]
    pykka.ActorRegistry.stop_all()
    expect(totals, [count] * 100)
    return {"cpu": cpu.microseconds_each(100 * count)}

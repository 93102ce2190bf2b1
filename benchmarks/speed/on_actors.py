"""Plain actors, on greenroom or AutoGen."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from library import Runtime, runtime
from meters import Cpu, expect, resident_bytes

AgentId, TopicId, TypeSubscription = runtime.AgentId, runtime.TopicId, runtime.TypeSubscription


@dataclass
class Add:
    amount: int


@dataclass
class AddSlowly:
    amount: int


@dataclass
class Total:
    value: int


class Counter(runtime.RoutedAgent):
    def __init__(self):
        super().__init__("Adds up")
        self.total = 0

    @runtime.message_handler
    async def add(self, message: Add, ctx: runtime.MessageContext) -> Total:
        self.total += message.amount
        return Total(self.total)

    @runtime.message_handler
    async def add_slowly(self, message: AddSlowly, ctx: runtime.MessageContext) -> Total:
        await asyncio.sleep(0)
        self.total += message.amount
        return Total(self.total)


@asynccontextmanager
async def counters(*types):
    """A running runtime where each type subscribes to the topic `news`."""
    host = Runtime()
    for name in types:
        await Counter.register(host, name, Counter)
        await host.add_subscription(TypeSubscription("news", name))
    host.start()
    yield host
    await host.stop_when_idle()


async def total(host, name="counter", key="one"):
    return (await host.send_message(Add(0), AgentId(name, key))).value


async def requests(count):
    async with counters("counter") as host:
        counter = AgentId("counter", "one")
        await total(host)
        with Cpu() as cpu:
            for _ in range(count):
                reply = await host.send_message(Add(1), counter)
    expect(reply.value, count)
    return {"cpu": cpu.microseconds_each(count)}


async def callers(each):
    async def caller():
        for _ in range(each):
            await host.send_message(AddSlowly(1), counter)

    async with counters("counter") as host:
        counter = AgentId("counter", "one")
        await total(host)
        with Cpu() as cpu:
            await asyncio.gather(*(caller() for _ in range(50)))
        expect(await total(host), 50 * each)
    return {"cpu": cpu.microseconds_each(50 * each)}


async def topic(count):
    names, news = [f"counter{n}" for n in range(100)], TopicId("news", "one")
    async with counters(*names) as host:
        expect([await total(host, name) for name in names], [0] * 100)
        with Cpu() as cpu:
            for _ in range(count):
                await host.publish_message(Add(1), news)
            totals = [await total(host, name) for name in names]
    expect(totals, [count] * 100)
    return {"cpu": cpu.microseconds_each(100 * count)}


async def subscriptions(count, publishes=10_000):
    async with counters("counter") as host:
        with Cpu() as adding:
            for number in range(count):
                await host.add_subscription(TypeSubscription(f"topic{number}", "counter"))
        last = TopicId(f"topic{count - 1}", "one")
        with Cpu() as publishing:
            for _ in range(publishes):
                await host.publish_message(Add(1), last)
            expect(await total(host), publishes)
    return {"adding": adding.seconds, "cpu": publishing.microseconds_each(publishes)}


async def idle_actors(count):
    async with counters("counter") as host:
        before = resident_bytes()
        for number in range(count):
            await host.send_message(Add(1), AgentId("counter", str(number)))
        grown = resident_bytes() - before
        expect([await total(host, key=str(number)) for number in (0, count - 1)], [1, 1])
    return {"bytes": grown / count}


async def flood(count):
    async with counters("counter") as host:
        news, before, grown = TopicId("news", "one"), resident_bytes(), 0
        for number in range(1, count + 1):
            await host.publish_message(AddSlowly(1), news)
            if number % 50_000 == 0:
                grown = max(grown, resident_bytes() - before)
        expect(await total(host), count)
    return {"megabytes": grown / 1e6}

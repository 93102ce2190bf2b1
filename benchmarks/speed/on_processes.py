"""How soon one process hears from another that shares its store. Run as a script, this is the other one."""

import asyncio
import math
import os
import random
import sys
import time
from contextlib import aclosing, asynccontextmanager
from itertools import count
from statistics import median
from uuid import uuid4

from meters import expect
from on_durable import Count, counters, places
from on_teams import Script

from greenroom.agents import AssistantAgent
from greenroom.runtime import AgentId, BaseAgent, TopicId, TypeSubscription
from greenroom.teams import RoundRobinGroupChat, TeamHost

NEWS = TypeSubscription("news", "listener")
_PATIENCE, _LOST = 60, 10  # seconds


class Listener(BaseAgent):
    """Only the other process has it. The monotonic clock is the same for every process of a machine."""

    durable = True

    async def on_message_impl(self, message, ctx):
        print(time.monotonic() - message, flush=True)


class Clock(Script):
    """A model that says where it ran, and when it answered."""

    def __init__(self):
        super().__init__(f"{os.getpid()} {time.monotonic()}" for _ in count())

    async def create(self, prompt, **_):
        await pause()
        return await super().create(prompt)


def team():
    return RoundRobinGroupChat([AssistantAgent("clock", Clock())], max_turns=1)


async def pause():
    """So that what follows finds the other process idle, and shares no wake-up with what came before."""
    await asyncio.sleep(random.uniform(0.01, 0.06))


class Other:
    def __init__(self, process):
        self._process, self.pid = process, process.pid

    async def read(self, seconds=_PATIENCE):
        line = await asyncio.wait_for(self._process.stdout.readline(), seconds)
        return line or sys.exit("The other process failed")

    async def do(self, verb, key):
        self._process.stdin.write(f"{verb} {key}\n".encode())
        return await self.read()


@asynccontextmanager
async def other_process(location):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, location, stdin=pipe, stdout=pipe
    )
    try:
        await (other := Other(process)).read()
        yield other
        process.stdin.close()
        await asyncio.wait_for(process.wait(), _PATIENCE)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def latencies(requests, hints):
    """Medians, by the clock, in ms."""
    figures = {}
    for name, location in places().items():
        async with other_process(location) as other, counters(location) as runtime:
            samples = await request_times(runtime, other, requests)
            samples["publish"] = await publish_times(runtime, other, hints)
            samples["event"] = await asyncio.wait_for(event_times(runtime, other, hints), _PATIENCE)
        figures |= {f"{name}_{kind}": median(seconds) * 1e3 for kind, seconds in samples.items()}
    return figures


async def request_times(runtime, other, requests):
    """The other process uses its actor before each request, so that it holds the actor every time."""
    ours, theirs = (AgentId("counter", uuid4().hex) for _ in range(2))
    samples = {"local": [], "remote": []}
    for number in range(1, requests + 1):
        await other.do("count", theirs.key)
        for kind, id, total in ("remote", theirs, 2 * number), ("local", ours, number):
            start = time.perf_counter()
            expect(await runtime.send_message(Count(), id), total)
            samples[kind].append(time.perf_counter() - start)
    return samples


async def publish_times(runtime, other, publishes):
    """From the call to the start of the handler. Only the store can tell this process of the subscriber."""
    topic, samples = TopicId(NEWS.topic_type, uuid4().hex), []
    for _ in range(publishes):
        await pause()
        await runtime.publish_message(time.monotonic(), topic)
        try:
            samples.append(float(await other.read(_LOST)))
        except TimeoutError:
            return [math.inf]
    return samples


async def event_times(runtime, other, messages):
    """From a model's reply in the other process to its message among this host's events."""
    host, id, samples = await TeamHost.register(runtime, {"clock": team}), uuid4().hex, []
    await other.do("chat", id)
    async with aclosing(host.events(id)) as events:

        async def next_reply():
            async for event in events:
                if event.kind == "message" and event.data.message["source"] == "clock":
                    pid, said = event.data.message["content"].split()
                    return int(pid), time.monotonic() - float(said)
            raise RuntimeError("The events ended")

        await next_reply()  # from the history
        while len(samples) < messages:
            (pid, seconds), _ = await asyncio.gather(next_reply(), other.do("chat", id))
            if pid == other.pid:  # either host may run a task
                samples.append(seconds)
    return samples


async def serve(location):
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(commands), sys.stdin
    )
    async with counters(location) as runtime:
        await Listener.register(runtime, NEWS.agent_type, lambda: Listener("Says how late a message is"))
        await runtime.add_subscription(NEWS)
        host = await TeamHost.register(runtime, {"clock": team})
        print(flush=True)
        async for line in commands:
            verb, key = line.decode().split()
            if verb == "count":
                await runtime.send_message(Count(), AgentId("counter", key))
            else:
                await host.send(key, "What time is it?", team="clock")
                await host.wait(key)
            print(flush=True)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))

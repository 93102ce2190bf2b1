"""Seeded random mixes of requests, publishes, failures, cancellations and stops."""

import gc
import random
import weakref
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar

import anyio
import pytest

from greenroom.runtime import (
    EVENT_LOGGER_NAME,
    AgentId,
    BaseAgent,
    CancellationToken,
    DeadlockError,
    LocalRuntime,
    Restart,
    Resume,
    RuntimeStoppedError,
    TopicId,
    TypeSubscription,
    UnknownRecipientError,
    detach,
)
from support.actors import CANCELLED, task_count, until

LIMITS = {"one": 1, "restarting": 1, "durable": 1, "two": 2, "any": None, "any_restarting": None}
EXPECTED = (KeyError, TimeoutError, DeadlockError, RuntimeStoppedError, UnknownRecipientError, *CANCELLED)

origin = ContextVar("origin")


class Job:
    """A message whose handler does random things, which include sending more of its kind."""

    def __init__(self, world, sender, number, parent, depth):
        self.seed, self.sender, self.number, self.depth = world.rng.random(), sender, number, depth
        self.chain = {*parent.chain, parent.token} if parent else set()
        self.token = object()
        self.active = 0
        world.jobs.add(self)


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.jobs = weakref.WeakSet()
        self.running, self.last_seen = {}, {}
        self.built, self.closed = Counter(), Counter()
        self.faults = []  # a failed assert inside a handler would be only a dead letter
        self.handled = 0

    def check(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    def actor_class(world, name):
        class Actor(BaseAgent):
            max_concurrency = LIMITS[name]
            durable = name == "durable"
            supervision = Restart(limit=10) if "restarting" in name else Resume()

            def __init__(self):
                super().__init__()
                world.check(world.built[self.id] == world.closed[self.id], "two agents for one id")
                world.built[self.id] += 1

            async def on_message_impl(self, job, ctx):
                await world.handle(self, job)

            async def save_state(self):
                await anyio.sleep(0)
                return {}

            async def load_state(self, state):
                await anyio.sleep(0)

            async def close(self):
                world.check(not world.running.get(self.id), "closed while handling")
                await anyio.sleep(0)
                world.closed[self.id] += 1

        return Actor

    async def handle(self, agent, job):
        running = self.running.setdefault(agent.id, set())
        self.check(len(running - job.chain) < (agent.max_concurrency or 1e9), "over max_concurrency")
        self.check(origin.get() is job.sender, "another sender's context")
        if not running & job.chain:  # a call that comes back may overtake
            self.check(self.last_seen.get((agent.id, job.sender), -1) < job.number, "out of order")
            self.last_seen[agent.id, job.sender] = job.number
        self.handled += 1
        running.add(job.token)
        job.active += 1
        try:
            rng = random.Random(job.seed)
            if rng.random() < 0.2:
                async with anyio.create_task_group() as group:
                    for _ in range(2):
                        group.start_soon(self.act, agent.runtime, random.Random(rng.random()), job, 1)
            else:
                await self.act(agent.runtime, rng, job, rng.randrange(3))
            if rng.random() < 0.1:
                raise KeyError
        finally:
            job.active -= 1
            running.remove(job.token)

    async def act(self, runtime, rng, parent, steps):
        origin.set(sender := object())
        depth = parent.depth + 1 if parent else 0
        for number in range(steps):
            roll, key = rng.random(), rng.choice("xy")
            with suppress(*EXPECTED[:5]):
                if roll < 0.3 or depth > 3:
                    await anyio.sleep(rng.choice([0, 0, 0.001]))
                elif roll < 0.45:
                    job = Job(self, sender, number, None, depth + 1)
                    await runtime.publish_message(job, TopicId(rng.choice(["even", "odd"]), key))
                else:
                    job = Job(self, sender, number, parent, depth)
                    await self.request(runtime, rng, job, AgentId(rng.choice(list(LIMITS)), key))

    async def request(self, runtime, rng, job, recipient):
        async def cancel_soon(turns):
            for _ in range(turns):
                await anyio.sleep(0)
            token.cancel()

        token, roll = CancellationToken(), rng.random()
        if roll < 0.15:
            detach(cancel_soon, rng.randrange(6))
        try:
            with anyio.move_on_after(0.001 if 0.15 < roll < 0.25 else None):
                timeout = 0.001 if roll > 0.9 else None
                await runtime.send_message(job, recipient, cancellation_token=token, timeout=timeout)
        except CANCELLED:
            if not token.is_cancelled():
                raise
            await anyio.lowlevel.checkpoint_if_cancelled()
        finally:
            self.check(not job.active, "a request ended before its handler")


class Shelf(dict):
    async def load_actor(self, key):
        return self.get(key)

    async def save_actor(self, key, data):
        self[key] = data


@pytest.mark.parametrize("seed", range(30))
async def test_random_mix(seed, caplog):
    caplog.set_level("CRITICAL", EVENT_LOGGER_NAME)  # a captured record would keep its message alive
    world, tasks = World(seed), task_count()
    rng = random.Random(seed)
    runtime = LocalRuntime(
        mailbox_size=rng.choice([1, 3, 100]),
        idle_timeout=rng.choice([None, 0.002]),
        shutdown_timeout=rng.choice([0, 0.005, 30]),
        dead_letter_limit=0,
        store=Shelf(),
        on_dead_letter=lambda letter: world.check(isinstance(letter.error, EXPECTED), repr(letter.error)),
    )
    for number, name in enumerate(LIMITS):
        cls = world.actor_class(name)
        await cls.register(runtime, name, cls)
        await runtime.add_subscription(TypeSubscription(["even", "odd"][number % 2], name))

    with anyio.fail_after(30):  # every request ends
        async with runtime, anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(world.act, runtime, random.Random(rng.random()), None, 20)
            await until(lambda: world.handled > 20)
            match seed % 5:
                case 0:
                    await runtime.stop(grace=rng.choice([0, 0.005]))
                case 1:
                    await runtime.close()
                case 2:
                    runtime.unregister("one")

    assert world.faults == []
    assert not caplog.records
    assert all(world.closed[id] == count for id, count in world.built.items() if id.type != "one")
    assert (runtime.stats().running, runtime.stats().queued) == (0, 0)
    await until(lambda: task_count() <= tasks)
    await until(lambda: not world.jobs or (gc.collect() and not world.jobs))

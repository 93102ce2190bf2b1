"""The office's actors. What a handler does follows from the seed and its job's id, so each run agrees."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from greenroom import (
    Actor,
    Cancelled,
    MessageContext,
    RetryPolicy,
    TopicId,
    handler,
    idempotency_key,
    message_handler,
    sleep,
    step,
    type_subscription,
    wait_for,
)
from greenroom.runtime import AgentId

from .firm import Flaky

SIGNALS = "x", "y"
LATE = "late"  # a signal that is sent only to a handler that is seen to wait for it
NEVER = "never"  # a signal that nobody sends
OF_A_CHILD = [
    *["step", "retry", "long retry", "reconcile", "publish", "publish"],
    *["sleep", "signal", "signal or timeout", "race", "race a step", "all"],
]
OF_A_PARENT = [*OF_A_CHILD, "child", "children", "sent child", "timer", "park"]
ENDLESS = "endless wait", "endless waits", "endless child", "endless children"


@dataclass
class Tick:
    job: str


@dataclass
class File:
    jobs: list[str] = field(default_factory=list)
    upgrades: int = 0


def plan_of(office, job):
    """A client's job is `a0`. Those that it leads to have its id, and then their place in its plan."""
    rng = office.rng("plan", job)
    if job.endswith("undo"):
        return ["step", "step"]
    plan = rng.choices(OF_A_CHILD if "." in job else OF_A_PARENT, k=rng.randint(0, 2 if "." in job else 4))
    if job.endswith("endless"):
        plan.append(ENDLESS[0])
    elif office.cancel_time(job) is not None and rng.random() < 0.6:
        plan.append(rng.choice(ENDLESS))
    return plan


async def register(office, runtime, version):
    @step
    async def effect(order: str) -> str:
        return await office.effect(order)

    async def flaky(order: str) -> str:
        return await office.flaky_effect(order)

    retried = step(retry=RetryPolicy(times=2, delay=0.05, errors=(Flaky,)))(flaky)
    retried_late = step(retry=RetryPolicy(times=2, delay=5.5, errors=(Flaky,)))(flaky)

    async def find(key):
        return office.receipts.get(key)

    @step(retry=RetryPolicy(times=2, delay=0.05), timeout=0.3, reconcile=find)
    async def unanswered(order: str) -> str:
        office.receipts[idempotency_key()] = await office.effect(order)
        await asyncio.Event().wait()

    class Case(Actor[File]):
        @classmethod
        def upgrade(cls, state, version):
            return state | {"upgrades": state["upgrades"] + 1}

        @handler
        async def work(self, job: str) -> list[str]:
            """Gives the places that it has come past."""
            self.state.jobs.append(job)
            passed = []
            for number, action in enumerate(plan_of(office, job)):
                place = f"{job}.{number}"
                office.note("action", place, action)
                try:
                    await self._act(action, place, office.rng("action", place))
                except Cancelled:
                    office.note("cancelled", job, place)
                    await self._undo(job)
                    if office.rng("ending", job).random() < 0.5:
                        raise
                    break
                passed.append(place)
            return passed

        @message_handler
        async def on_tick(self, message: Tick, ctx: MessageContext) -> None:
            await self.work(message.job)

        async def _undo(self, job):
            try:
                office.got(await effect(f"{job} undo"))
                await self._child(f"{job}.undo").work(f"{job}.undo")
                await sleep(office.rng("undo", job).choice([0, 0.2]))
            except Cancelled:
                office.note("cancelled", job, "its undoing")
                raise

        def _child(self, job):
            return Case.ref(self, job, type="case")

        async def _take(self, name, place, timeout=None):
            value = None
            with suppress(TimeoutError):
                value = await wait_for(name, timeout=timeout)
            office.note("took", self.id.key, place, value)

        async def _call(self, job):
            office.note("reply", job, await self._child(job).work(job))

        async def _act(self, action, place, rng):
            seconds, name = rng.choice([0.01, 0.1, 0.5, 2]), rng.choice(SIGNALS)
            match action:
                case "step":
                    office.got(await effect(place))
                case "retry":
                    office.got(await retried(place))
                case "long retry":
                    office.got(await retried_late(place))
                case "reconcile":
                    office.got(await unanswered(place))
                case "park":
                    await self._take(f"{LATE} {place}", place)
                    office.got(await step("flaky", flaky, place))
                case "publish":
                    await self.publish_message(place, TopicId("news", "all"))
                case "timer":
                    await self.schedule(place, Tick(place), after=seconds)
                case "sleep":
                    await sleep(seconds)
                case "signal":
                    await self._take(name, place)
                case "signal or timeout":
                    await self._take(name, place, seconds)
                case "race":
                    await _first(*(self._take(each, place + each) for each in SIGNALS), sleep(seconds))
                case "race a step":
                    await _first(self._take(name, place), sleep(seconds / 20), effect(place))
                case "all":
                    await _all(self._take(name, place), sleep(seconds), effect(place))
                case "child":
                    await self._call(place)
                case "children":
                    await _all(self._call(f"{place}a"), self._call(f"{place}b"))
                case "sent child":
                    call = await self._child(place).work.send(place)
                    await sleep(seconds)
                    office.note("reply", place, await call.result())
                case "endless wait":
                    await wait_for(NEVER)
                case "endless waits":
                    await _first(wait_for(NEVER), sleep(10**6))
                case "endless child":
                    await self._call(f"{place}endless")
                    await wait_for(NEVER)  # the child may have ended well, on hearing of the cancel first
                case "endless children":
                    await _all(self._call(f"{place}a endless"), self._call(f"{place}b endless"))
                    await wait_for(NEVER)

    Case.version = version

    @type_subscription("news")
    class Reader(Actor[File]):
        @message_handler
        async def on_news(self, message: str, ctx: MessageContext) -> None:
            self.state.jobs.append(message)

    class Courier(Actor[File]):
        @handler
        async def carry(self, key: str, name: str, value: str) -> None:
            """From a handler a signal is a step, and so arrives once however often it is sent."""
            await self.runtime.signal(AgentId("case", key), name, value)

    for cls in Case, Reader, Courier:
        await cls.register(runtime, cls.__name__.lower())
    return Case, Courier


async def _first(*waits):
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    await _all(*tasks)


async def _all(*waits):
    for result in await asyncio.gather(*waits, return_exceptions=True):
        if isinstance(result, Exception):
            raise result

"""An actor that runs whatever it is sent, so that a test can say in place what each handler does."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import anyio
import sniffio

from greenroom.runtime import AgentId, BaseAgent, LocalRuntime, OperationCancelled, TopicId, TypeSubscription

A, B, C = (AgentId(name, "1") for name in "abc")
NEWS = TopicId("news", "1")
CANCELLED = (asyncio.CancelledError, OperationCancelled)


class Puppet(BaseAgent):
    async def on_message_impl(self, message, ctx):
        return await message(self, ctx)


class Functions:
    """Lets a function go to a durable puppet in this process, which gets only what can be encoded."""

    type_name, data_content_type = "function", "text/plain"
    sent: ClassVar[list] = []

    def serialize(self, function):
        self.sent.append(function)
        return str(len(self.sent) - 1).encode()

    def deserialize(self, payload):
        return self.sent[int(payload)]


@asynccontextmanager
async def puppets(cls=Puppet, *, subscribers="", **options):
    """A started runtime with the types a, b and c. It must be idle by the end of the block."""
    async with LocalRuntime(**options) as runtime:
        runtime.add_message_serializer(Functions())
        for name in "abc":
            await cls.register(runtime, name, cls)
        for name in subscribers:
            await runtime.add_subscription(TypeSubscription("news", name))
        with anyio.fail_after(20):
            yield runtime
            await until(lambda: runtime.stats().running + runtime.stats().queued == 0)


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.001)


async def nothing(self, ctx):
    return None


async def myself(self, ctx):
    return self


async def fail(self, ctx):
    raise KeyError("boom")


def note(log, entry):
    async def handler(self, ctx):
        log.append(entry)

    return handler


def ask(recipient, message):
    return lambda self, ctx: self.send_message(message, recipient)


@dataclass
class Gate:
    """A message whose handler waits to be let through."""

    entered: anyio.Event = field(default_factory=anyio.Event)
    open: anyio.Event = field(default_factory=anyio.Event)
    then: object = nothing

    async def __call__(self, agent, ctx):
        self.entered.set()
        await self.open.wait()
        return await self.then(agent, ctx)


def start(group, awaitable):
    """Await in the background. The list that is returned gets the result, or the exception."""
    outcome = []

    async def run():
        try:
            outcome.append(await awaitable)
        except (Exception, *CANCELLED) as error:
            outcome.append(error)

    group.start_soon(run)
    return outcome


def task_count():
    if sniffio.current_async_library() == "asyncio":
        return len(asyncio.all_tasks())
    import trio

    return trio.lowlevel.current_statistics().tasks_living

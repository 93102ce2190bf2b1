"""Workers in the test's own process, and an actor whose messages name the function that handles them."""

import asyncio
import os
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from greenroom.runtime import AgentId, RoutedAgent, message_handler, try_get_known_serializers_for_type
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import open_store
from support.desk import Desk

A, B, C = (AgentId(name, "1") for name in "abc")
ACTIONS = {}


@dataclass
class Do:
    action: str
    values: list[Any] = field(default_factory=list)


def action(function):
    """Turn `async def f(actor, ctx, *values)` into a function that makes the message which runs it."""
    ACTIONS[function.__qualname__] = function
    return lambda *values: Do(function.__qualname__, list(values))


class Diary(RoutedAgent):
    durable = True

    def __init__(self, worker=""):
        super().__init__("Keeps a list")
        self.entries, self.worker = [], worker

    @message_handler
    async def on_do(self, message: Do, ctx) -> Any:
        return await ACTIONS[message.action](self, ctx, *message.values)

    async def save_state(self):
        return {"entries": self.entries}

    async def load_state(self, state):
        self.entries = state["entries"]


@action
async def write(self, ctx, *entries):
    self.entries += entries
    return list(self.entries)


@action
async def where(self, ctx):
    return self.worker


async def eventually(check, seconds=60):
    with anyio.fail_after(seconds):
        while not await check():
            await anyio.sleep(0.05)


class Cluster(AsyncExitStack):
    def __init__(self, nats, location):
        super().__init__()
        self.nats, self.location, self._runtimes = nats, location, []

    async def __aenter__(self):
        import asyncpg

        # Tests share a database: one each would take far longer to make and to delete.
        connection = await asyncpg.connect(self.location)
        await connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        await connection.close()
        self.store = await self.enter_async_context(open_store(self.location))
        self.push_async_callback(lambda: asyncio.gather(*(each.close() for each in self._runtimes)))
        return self

    async def join(self, types="", name="", *, url=None, cls=Diary, **options):
        """A runtime that hosts a type for each letter of `types`."""
        options = {"store": self.store, "shutdown_timeout": 0, **options}
        runtime = await NatsRuntime(url or self.nats.url, **options).__aenter__()
        self._runtimes.append(runtime)
        for type in types:
            await cls.register(runtime, type, lambda: cls(name))
        runtime.add_message_serializer(try_get_known_serializers_for_type(Do))
        return runtime


def refunds():
    """A team whose tools write their process's id in NAME.calls, and wait for the file NAME."""

    async def gate(name):
        with Path(f"{name}.calls").open("a") as calls:
            print(os.getpid(), file=calls)
        while not Path(name).exists():
            await anyio.sleep(0.02)

    desk = Desk()
    desk.before = {"look_up": lambda: gate("look_up"), "refund": lambda: gate("refund")}
    return desk.team(person=True)

"""The three set-ups on which a durable actor must behave alike. A runtime here stands for a process."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from greenroom.runtime import LocalRuntime, TypeSubscription, try_get_known_serializers_for_type
from greenroom.state import open_store
from support.cluster import Diary, Do, eventually, write
from support.nats import Nats
from support.stores import execute

# The second of each pair is the event loop.
SETUPS = [("sqlite", "asyncio"), ("sqlite", "trio"), ("postgres", "asyncio"), ("nats", "asyncio")]


class Setup:
    def __init__(self, name, location, store, nats):
        self.name, self.location, self.store, self.nats = name, location, store, nats
        self.dead, self._runtimes = [], []

    async def join(self, types="abc", name="", *, cls=Diary, subscribers="", **options):
        """A runtime that hosts a type for each letter of `types`. Closing it cuts its handlers off."""
        options = {"store": self.store, "shutdown_timeout": 0, "on_dead_letter": self.dead.append, **options}
        if self.nats:
            from greenroom.runtime.cluster import NatsRuntime

            runtime = NatsRuntime(self.nats.url, **options)
        else:
            runtime = LocalRuntime(**options)
        self._runtimes.append(await runtime.__aenter__())
        runtime.add_message_serializer(try_get_known_serializers_for_type(Do))
        for type in types:
            await cls.register(runtime, type, lambda: cls(name))
        for type in subscribers:
            await runtime.add_subscription(TypeSubscription("news", type))
        return runtime

    async def comes_to_hold(self, id, entries):
        """Read from the store, so that no request does the waking."""

        async def holds():
            return (await self.store.actors.read(id)).state == {"entries": entries}

        await eventually(holds, 30)

    async def close(self):
        async with anyio.create_task_group() as group:
            for runtime in self._runtimes:
                group.start_soon(runtime.close)


async def entries(runtime, id):
    return await runtime.send_message(write(), id)


@asynccontextmanager
async def open_setup(name, request):
    async with AsyncExitStack() as stack:
        if name == "sqlite":
            location = str(request.getfixturevalue("tmp_path") / "actors.db")
        else:
            location = request.getfixturevalue("shared_database")
            await execute(location, "DROP SCHEMA public CASCADE")
            await execute(location, "CREATE SCHEMA public")
        nats = stack.enter_context(Nats()) if name == "nats" else None
        setup = Setup(name, location, await stack.enter_async_context(open_store(location)), nats)
        stack.push_async_callback(setup.close)
        yield setup

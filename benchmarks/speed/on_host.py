"""What a hosted conversation costs beside an open one, and as it and its store grow."""

import sqlite3
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from meters import Cpu, expect, random_texts
from on_durable import places
from on_teams import Script

from greenroom.agents import AssistantAgent
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.runtime import LocalRuntime
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost

REQUESTS = 100


@cache
def folder():
    """The same for each round, since filling a store takes far longer than measuring it."""
    return TemporaryDirectory()


def team(turns):
    model = Script(random_texts(max(turns, REQUESTS + 1)))
    agent = AssistantAgent("clerk", model, model_context=BufferedChatCompletionContext(10))
    return RoundRobinGroupChat([agent], max_turns=turns)


async def requests(turns):
    """A status request, and one more chat message, in a conversation that starts so long."""
    async with open_store(Path(folder().name, "runs.db")) as store, LocalRuntime(store=store) as runtime:
        if not (count := len(await store.conversations())):
            async with Conversation(team(turns), store, "first", label="support") as chat:
                await chat.run(task="go")
        await store.fork("first", to=(id := str(count)))
        host = await TeamHost.register(runtime, {"support": lambda: team(1)})
        with Cpu() as status:
            for _ in range(REQUESTS):
                expect((await host.get(id)).turns, turns)
        await host.send(id, "This one loads it.")
        await host.wait(id)
        with Cpu() as message:
            for _ in range(REQUESTS):
                await host.send(id, "One more.")
                ticket = await host.wait(id)
        expect(ticket.turns, turns + REQUESTS + 1)
    return {"status": status.microseconds_each(REQUESTS), "message": message.microseconds_each(REQUESTS)}


async def hosted_and_open():
    """This process's CPU for a message, in ms: at three lengths. From 50 turns, a host keeps the team."""
    figures = {}
    for name, location in places().items():
        async with open_store(location) as store:
            for length, sizes in ("short", (8, 1, 5)), ("middling", (1, 25, 24)), ("long", (1, 50, 50)):
                figures[f"{name}_{length}_open"] = await open_messages(store, *sizes)
                figures[f"{name}_{length}"] = await hosted_messages(store, *sizes)
    return figures


def clerk(tools=()):
    model = Script(repeat("x" * 500))
    model.model_info["function_calling"] = True
    agent = AssistantAgent("clerk", model, tools=tools, model_context=BufferedChatCompletionContext(10))
    return RoundRobinGroupChat([agent], max_turns=1)


@cache
def functions(count):
    """Each from its own source, as in a module of tools."""
    names = {}
    for n in range(count):
        exec(
            f"def tool{n}(order{n}: int, note: str = '') -> str:\n 'Looks up an order.'\n return note", names
        )
    return [names[f"tool{n}"] for n in range(count)]


async def with_tools(count):
    """The model calls none of them. The factory makes them into tools for each run."""
    with TemporaryDirectory() as place:
        async with open_store(f"{place}/runs.db") as store:
            return {
                name: await hosted_messages(store, 1, 1, count, partial(clerk, functions(size)))
                for name, size in (("none", 0), ("fifty", 50))
            }


async def open_messages(store, conversations, before, timed):
    seconds = 0
    for _ in range(conversations):
        async with Conversation(clerk(), store, uuid4().hex) as chat:
            for _ in range(before):
                await chat.run(task="One more.")
            with Cpu() as cpu:
                for _ in range(timed):
                    await chat.run(task="One more.")
            expect(chat.turns, before + timed)
        seconds += cpu.seconds
    return seconds / (conversations * timed) * 1e3


async def hosted_messages(store, conversations, before, timed, factory=clerk):
    async def say(id):
        await host.send(id, "One more.", team="clerk")
        return await host.wait(id)

    seconds = 0
    async with LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"clerk": factory})
        for id in [uuid4().hex for _ in range(conversations)]:
            for _ in range(before):
                await say(id)
            with Cpu() as cpu:
                for _ in range(timed):
                    ticket = await say(id)
            expect(ticket.turns, before + timed)
            seconds += cpu.seconds
    return seconds / (conversations * timed) * 1e3


async def newest_page(count):
    """Ten owners share the store. The conversations are copies of one head, as a page reads no more."""
    path = Path(folder().name, "runs.db")
    async with open_store(path) as store:
        if not await store.conversations(limit=1):
            async with Conversation(team(1), store, "first") as chat:
                await chat.run(task="go")
            with sqlite3.connect(path) as database:
                database.execute(
                    """WITH RECURSIVE ns (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ns WHERE n < ?)
                    INSERT INTO greenroom_journals
                        (id, length, checksum, label, status, turns, updated, overview,
                        owner, team, parent, active)
                    SELECT hex(randomblob(8)), length, checksum, label, status, turns, n, overview,
                        n % 10, team, '', n
                    FROM ns, greenroom_journals WHERE id = 'first'""",
                    [count],
                )
            database.close()
        with Cpu() as cpu:
            for _ in range(REQUESTS):
                page = await store.conversations(owner="0", newest=True, limit=50)
        expect([each.updated.timestamp() for each in page], list(range(count, count - 500, -10)))
    return {"cpu": cpu.microseconds_each(REQUESTS)}

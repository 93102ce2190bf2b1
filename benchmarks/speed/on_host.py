"""What a hosted conversation costs as it, and its store, grow."""

import sqlite3
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from meters import Cpu, expect, random_texts
from on_teams import Script

from greenroom.agents import AssistantAgent
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.runtime import LocalRuntime
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost

REQUESTS = 200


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

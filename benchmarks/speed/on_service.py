"""The service, and the upkeep of its store. The last release runs these too."""

import asyncio
import sys
import time
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from meters import expect, random_texts
from on_teams import Script, assistants

from greenroom.agents import UserProxyAgent
from greenroom.service import create_app
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat

sys.path.append(str(Path(__file__).resolve().parents[1]))
from service_load import serving


async def streams(count, few=10, many=110):
    """The server's CPU. A token's is what longer replies add, in conversations of two replies.

    Tokens are timed with only ten conversations, since a server that falls behind sends several at once.
    """
    async with serving() as server:
        rounds = [await server.play(*each) for each in ((20, 2), (count,), (10, few), (10, many))]
    expect([each.faults for each in rounds], [0] * 4)
    _, busy, short, long = (each.cpu_seconds for each in rounds)
    return {"conversation": busy / count * 1e3, "token": (long - short) / (2 * 10 * (many - few)) * 1e6}


async def crowd(count):
    async with serving() as server:
        played = await server.play(count)
    return {"faults": played.faults, "memory": played.mebibytes}


async def fill(store, team, count):
    """One run, and copies of it."""
    async with Conversation(team, store, "0") as chat:
        await chat.run(task="go")
    recording = await store.read("0")
    for first in range(1, count, 100):
        await asyncio.gather(
            *(store.add(recording, to=str(n)) for n in range(first, min(first + 100, count)))
        )


@cache
def folder():
    return TemporaryDirectory()


async def inbox(count):
    """By the clock, in pages of 1,000, through the app with no socket."""
    if not (path := Path(folder().name, "runs.db")).exists():
        async with open_store(path) as store:
            await fill(store, RoundRobinGroupChat([UserProxyAgent("person")]), count)
    app, asked, after = create_app(store=path), [], ""
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.router.lifespan_context(app), client:
        (await client.get("/asks", params={"limit": 1})).raise_for_status()
        start = time.perf_counter()
        while after is not None:
            page = (await client.get("/asks", params={"limit": 1000, "after": after})).json()
            asked, after = [*asked, *(each["conversation"] for each in page["asks"])], page["next"] or None
        seconds = time.perf_counter() - start
    expect(sorted(map(int, asked)), list(range(count)))
    return {"seconds": seconds}


async def prune(count):
    with TemporaryDirectory() as place:
        async with open_store(f"{place}/runs.db") as store:
            await fill(store, assistants(Script(random_texts(3)), 3), count)
            start = time.perf_counter()
            pruned = await store.prune(timedelta(0))
            seconds = time.perf_counter() - start
            expect((len(pruned), await store.conversations()), (count, []))
    return {"seconds": seconds}

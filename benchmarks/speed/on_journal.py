"""greenroom's conversations, in SQLite."""

import asyncio
import gc
import json
import random
import sqlite3
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from meters import Cpu, expect, longest_stall, megabytes_in, random_texts
from on_teams import Script, assistants, expect_turns

from greenroom.state import open_store
from greenroom.teams import Conversation


async def saved_turns(turns):
    texts = random_texts(turns)
    with TemporaryDirectory() as folder:
        path, team = Path(folder, "runs.db"), assistants(Script(texts), turns)
        async with open_store(path) as store, Conversation(team, store, "one") as chat:
            with Cpu() as saving:
                result = await chat.run(task="go")
        expect_turns(result, texts)
        megabytes, state = megabytes_in(path.parent), json.dumps(await team.save_state())
        team = assistants(Script([]), turns)
        del chat, result
        with Cpu() as reopening:
            async with open_store(path) as store, Conversation(team, store, "one") as chat:
                expect(chat.turns, turns)
        expect(await team.save_state(), json.loads(state))
    return {
        "cpu": saving.microseconds_each(turns),
        "megabytes": megabytes,
        "bytes_a_turn": megabytes * 1e6 / turns,
        "reopening": reopening.seconds,
    }


async def bare_commits(turns):
    """The least that a saved turn can cost: a synced commit of one row, off the event loop."""
    with TemporaryDirectory() as folder:
        database = sqlite3.connect(f"{folder}/bare.db", isolation_level=None, check_same_thread=False)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (data)"
        )
        with Cpu() as cpu:
            for _ in range(turns):
                await asyncio.to_thread(database.execute, "INSERT INTO rows VALUES (?)", [bytes(1000)])
        expect(database.execute("SELECT count(*) FROM rows").fetchone(), (turns,))
        database.close()
    return {"floor": cpu.microseconds_each(turns)}


class SlowScript(Script):
    """Takes from one to three seconds over each reply."""

    def __init__(self, texts, seed):
        super().__init__(texts)
        self._random = random.Random(seed)

    async def create(self, prompt, **_):
        await asyncio.sleep(self._random.uniform(1, 3))
        return await super().create(prompt)


def commits_in(wal_index):
    """SQLite counts its transactions in the third word of the `-shm` file."""
    wal_index.seek(8)
    return int.from_bytes(wal_index.read(4), sys.byteorder)


async def crowd(count, collects, turns=3):
    texts = random_texts(turns)
    async with AsyncExitStack() as stack:
        if not collects:
            gc.disable()
            stack.callback(gc.enable)
        path = Path(stack.enter_context(TemporaryDirectory()), "runs.db")
        store = await stack.enter_async_context(open_store(path))
        chats = [Conversation(assistants(SlowScript(texts, n), turns), store, str(n)) for n in range(count)]
        for chat in chats:
            await stack.enter_async_context(chat)
        with open(f"{path}-shm", "rb", buffering=0) as wal_index:
            before = commits_in(wal_index)
            results, stall = await longest_stall(chat.run(task="go") for chat in chats)
            commits = commits_in(wal_index) - before
    for result in results:
        expect_turns(result, texts)
    return {"commits_a_turn": commits / (count * turns), "stall": stall}

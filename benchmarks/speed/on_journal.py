"""greenroom's conversations, in SQLite."""

import asyncio
import gc
import random
import sqlite3
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from meters import Cpu, expect, megabytes_in, random_texts
from on_teams import Script, assistants, expect_turns, time_turns

from greenroom.state import open_store
from greenroom.teams import Conversation


async def saved_turns(turns):
    texts = random_texts(turns)
    unsaved = (await time_turns([assistants(Script(texts), turns)], texts))["cpu"]
    with TemporaryDirectory() as folder:
        path, team = Path(folder, "runs.db"), assistants(Script(texts), turns)
        async with open_store(path) as store, Conversation(team, store, "one") as chat:
            with Cpu() as saving:
                result = await chat.run(task="go")
        expect_turns(result, texts)
        megabytes, state = megabytes_in(path.parent), await team.save_state()
        team = assistants(Script([]), turns)
        del chat, result
        with Cpu() as reopening:
            async with open_store(path) as store, Conversation(team, store, "one") as chat:
                expect(chat.turns, turns)
        expect(await team.save_state(), state)
    return {
        "cpu": saving.microseconds_each(turns),
        "added": saving.microseconds_each(turns) - unsaved,
        "megabytes": megabytes,
        "bytes_a_turn": megabytes * 1e6 / turns,
        "reopening": reopening.seconds,
    }


async def bare_commits(turns):
    """The least that a saved turn can cost: two synced commits of one row each, off the event loop."""
    with TemporaryDirectory() as folder:
        database = sqlite3.connect(f"{folder}/bare.db", isolation_level=None, check_same_thread=False)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (data)"
        )
        with Cpu() as cpu:
            for _ in range(2 * turns):
                await asyncio.to_thread(database.execute, "INSERT INTO rows VALUES (?)", [bytes(500)])
        expect(database.execute("SELECT count(*) FROM rows").fetchone(), (2 * turns,))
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


async def watch_loop(gaps):
    """Note the CPU time between each two turns of this task, with and without the garbage collector's."""

    def on_collection(phase, _):
        nonlocal collecting, began
        if phase == "start":
            began = time.process_time()
        else:
            collecting += time.process_time() - began

    collecting = began = 0
    gc.callbacks.append(on_collection)
    try:
        while True:
            start, collecting = time.process_time(), 0
            await asyncio.sleep(0.001)
            gap = time.process_time() - start
            gaps.append((gap, gap - collecting))
    finally:
        gc.callbacks.remove(on_collection)


def commits_in(wal_index):
    """SQLite counts its transactions in the third word of the `-shm` file."""
    wal_index.seek(8)
    return int.from_bytes(wal_index.read(4), sys.byteorder)


async def crowd(count, turns=3):
    texts, gaps, runs = random_texts(turns), [], []
    async with AsyncExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory()), "runs.db")
        store = await stack.enter_async_context(open_store(path))
        chats = [Conversation(assistants(SlowScript(texts, n), turns), store, str(n)) for n in range(count)]
        for chat in chats:
            await stack.enter_async_context(chat)
        with open(f"{path}-shm", "rb", buffering=0) as wal_index:
            before, watcher = commits_in(wal_index), asyncio.create_task(watch_loop(gaps))
            for chat in chats:
                runs.append(asyncio.create_task(chat.run(task="go")))
                await asyncio.sleep(0)  # as requests reach a server: not all in one pass of the loop
            results = await asyncio.gather(*runs)
            watcher.cancel()
            commits = commits_in(wal_index) - before
    for result in results:
        expect_turns(result, texts)
    stall, own_stall = (max(column) * 1e3 for column in zip(*gaps, strict=True))
    return {"commits_a_turn": commits / (count * turns), "stall": stall, "own_stall": own_stall}

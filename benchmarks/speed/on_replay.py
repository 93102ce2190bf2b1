"""Conversations that are recorded in this process, and then read by a command."""

import asyncio
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from meters import expect, random_texts
from on_teams import Script, assistants, expect_turns

from greenroom.state import open_store
from greenroom.teams import Conversation

TURNS, AT_ONCE = 10, 8  # the command's default, too


def team():
    return assistants(Script([]), TURNS)


async def batch(count):
    """By the clock."""
    texts, ids = random_texts(TURNS), iter(range(count))

    async def record(store):
        for id in ids:
            async with Conversation(assistants(Script(texts), TURNS), store, str(id)) as chat:
                expect_turns(await chat.run(task=f"Ticket {id}"), texts)

    with TemporaryDirectory() as folder:
        path, began = Path(folder, "runs.db"), time.perf_counter()
        async with open_store(path) as store:
            await asyncio.gather(*(record(store) for _ in range(AT_ONCE)))
        recorded = time.perf_counter()
        command = ["-m", "greenroom", "replay", f"{__file__}:team", "--all", "--json", "--store", path]
        report = json.loads(subprocess.check_output([sys.executable, *command]))
        recording, replaying = recorded - began, time.perf_counter() - recorded
    expect([(each["verdict"], each["turns"]) for each in report["conversations"]], [("same", TURNS)] * count)
    return {"recording": recording, "replaying": replaying}


async def show():
    texts = random_texts(TURNS)
    with TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        async with (
            open_store(path) as store,
            Conversation(assistants(Script(texts), TURNS), store, "1") as chat,
        ):
            await chat.run(task="go")
        return {
            "help": command_ms("replay", "--help"),
            "show": command_ms(texts[-1], "show", "1", "--store", path),
        }


def command_ms(wanted, *arguments):
    """The CPU time of a command's whole process, whose output must hold `wanted`."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    expect(
        wanted in subprocess.check_output([sys.executable, "-m", "greenroom", *arguments], text=True), True
    )
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) * 1e3

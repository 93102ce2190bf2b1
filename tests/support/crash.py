"""Runs the support desk in real processes, which a test can kill, stall or race.

They are forked from one warm parent, since starting Python for each would take most of the time.
Each appends what it does to a file of events, which outlives it.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg  # noqa: F401 - so that no child has to import it

from greenroom.agents import TaskResult
from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    StoreError,
    UnknownConversationError,
    open_store,
)
from greenroom.teams import Conversation
from support.desk import Desk

TASK = "Refund order 7"
PATIENCE = 60


class Events:
    def __init__(self, path):
        self.path = Path(path)

    def add(self, kind, value=None):
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps([kind, value]).encode() + b"\n")

    def of(self, kind):
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [value for each, value in map(json.loads, lines) if each == kind]

    def wait_for(self, kind, count=1):
        deadline = time.monotonic() + PATIENCE
        while len(found := self.of(kind)) < count:
            assert time.monotonic() < deadline, f"no {kind!r} event"
            time.sleep(0.01)
        return found


class Processes:
    """A job is the arguments of `work`."""

    def __enter__(self):
        self._parent = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        self._parent.communicate()

    def start(self, *jobs):
        print(json.dumps(jobs, default=lambda events: str(events.path)), file=self._parent.stdin, flush=True)

    def wait(self):
        """The exit codes of the jobs that were last started."""
        return json.loads(self._parent.stdout.readline())

    def run(self, **job):
        self.start(job)
        return self.wait()[0]


class Tripwire:
    """Counts each call and return, of Python and C functions, in each module of the library and the desk.

    At the count `point` names, in whichever thread, it kills the process.
    """

    def __init__(self, point):
        self.counts, self._point = Counter(), point and tuple(point)

    def __enter__(self):
        threading.setprofile(self._count)
        sys.setprofile(self._count)

    def __exit__(self, *_):
        sys.setprofile(None)

    def _count(self, frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("greenroom.", "support.desk")):
            if threading.current_thread() is not threading.main_thread():
                module += " in a thread"
            self.counts[module] += 1
            if (module, self.counts[module]) == self._point:
                os.kill(os.getpid(), signal.SIGKILL)


class LoggedDesk(Desk):
    def __init__(self, events):
        super().__init__()

        class Calls(Counter):
            def __setitem__(self, name, count):
                events.add("call", name)

        class Keys:
            append = staticmethod(partial(events.add, "key"))

        self.log, self.keys = Calls(), Keys()


async def committed_calls(store, id):
    """How many model and tool calls the store has the outcome of."""
    async with store.journal(id) as journal:
        turns = []
        with suppress(UnknownConversationError):
            turns = list((await store.read(journal.id)).playbacks())
    steps = [step for turn in turns for step in turn.log.entries.values()]
    return sum(step.kind in ("model", "tool") and step.outcome is not None for step in steps)


async def advance(chat, events, answering):
    """Take the conversation from wherever it stands to its end or, unless `answering`, to an ask."""
    task = TASK if (chat.status, chat.turns) == ("idle", 0) else None
    while task or chat.status != "idle":
        if chat.waiting and not answering:
            return
        for ask in chat.waiting:
            await chat.answer(ask.id, True if ask.kind == "approval" else "Thank you")
        async for item in chat.run_stream(task=task):
            if not isinstance(item, TaskResult):
                events.add("shown", item.dump())
        task = None


async def converse(location, id, events, team, answering=True, stall_in=None, race_for=None, count=False):
    async def stall():
        events.add("stalled", os.getpid())
        await asyncio.to_thread(events.wait_for, "go")

    async def meet():
        """Neither racer goes on until both have tried to open the conversation."""
        if os.getpid() not in events.of("tried"):
            events.add("tried", os.getpid())
        await asyncio.to_thread(events.wait_for, "tried", 2)

    desk = LoggedDesk(events)
    if stall_in:
        desk.before[stall_in] = stall
    async with open_store(location, outage_timeout=1) as store:
        while True:
            try:
                if count:
                    events.add("committed", await committed_calls(store, id))
                async with Conversation(desk.team(**team), store, id) as chat:
                    if race_for:
                        await meet()
                        await chat.answer(race_for, True)
                        events.add("answered")
                    return await advance(chat, events, answering)
            except ConversationBusyError:  # a rival has it, or the server has yet to notice a death
                if race_for:
                    await meet()
                await asyncio.sleep(0.01)


def work(events, kill_at=None, trace=False, **job):
    events, tripwire = Events(events), Tripwire(kill_at)
    try:
        with tripwire if kill_at or trace else nullcontext():
            asyncio.run(converse(events=events, **job))
    except (StoreError, AlreadyAnsweredError) as error:
        events.add("error", f"{type(error).__name__}: {error}")
        return 1
    events.add("counts", dict(tripwire.counts))
    return 0


def fork(job):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(PATIENCE)
        os._exit(work(**job))
    except BaseException:
        traceback.print_exc()
        os._exit(2)


def serve():
    with TemporaryDirectory() as folder:
        team = {"needs_approval": True, "person": True}
        work(f"{folder}/events", location=":memory:", id="warm-up", team=team)
    for line in sys.stdin:
        children = [fork(job) for job in json.loads(line)]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)


if __name__ == "__main__":
    serve()

"""Processes that share a real SQLite store, on a virtual clock, with faults at the store's transactions.

The seam is the connection that `sqlite3.connect` gives the store, so nothing here knows what the store
keeps or which classes write it. The exceptions are its threads and its socket for hints, which have
stand-ins here, because real ones would make each run take another course.

Each process has an event loop of its own, and the machine runs whichever is due next. No time passes while
code runs, and none is spent on a wait. So use async tools and steps: a thread of your own is not waited for.
"""

import asyncio
import inspect
import math
import os
import random
import selectors
import sqlite3
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio.to_thread

from greenroom.runtime._internal import callback_context
from greenroom.state import open_store
from greenroom.state.stores import _channels, _sqlite, _workers
from support.programs import skip_if_quick

CRASH_BEFORE, CRASH_AFTER, OUTAGE, LOST_ACK = COMMIT_FAULTS = (
    "crash before",
    "crash after",
    "outage",
    "lost ack",
)
EPOCH = 1_800_000_000.0
PATIENCE = 3600  # virtual seconds, after which a run counts as stuck

_real = {"time": time.time, "monotonic": time.monotonic, "connect": sqlite3.connect}
_machine = None  # the one that is running


class Died(Exception):
    """The process ended before the call did."""


class Stuck(Exception):
    pass


# Crash, then recover


@dataclass
class Recovery:
    result: Any
    """What the last run of the program returned."""
    crashed: bool
    """False if the program ended before it came to that commit."""


def crash_at(number, program, *, after=False, seed=0):
    """Run `await program(store)` on a new store, crash at its commit `number`, and run it again to its end.

    Commits count from 1. The crash comes just before that commit or, if `after`, once it is stored and before
    the program hears so. With a `number` of None there is no crash. Call this outside any event loop.
    """
    commits = count(1)

    def choose_fault(process, data):
        return (CRASH_AFTER if after else CRASH_BEFORE) if next(commits) == number else None

    with Machine(seed, choose_fault) as machine:
        try:
            return Recovery(machine.run(program), crashed=False)
        except Died:
            return Recovery(machine.run(program), crashed=True)


def crash_at_every_commit(make_program, *, seed=0):
    """Yield `(number, after, result)` for a crash before and after each commit of a new `make_program()`."""
    skip_if_quick("crash a program at every commit")
    for number in count(1):
        for after in False, True:
            recovery = crash_at(number, make_program(), after=after, seed=seed)
            if not recovery.crashed:
                return
            yield number, after, recovery.result


def current_process():
    """A crashed process is unwound to free its locks, so check `is_dead` before noting a cancellation."""
    return _machine.current


# The machine


class Machine:
    """Inside its `with` block, time, random ids and the latency of the store all follow from the seed.

    `choose_fault(process, data)` is asked at each transaction that changes rows, once the process has opened
    its store, and gives one of `COMMIT_FAULTS` or None. `on_commit(process, data)` is told of each that is
    stored. `data` is the bytes that the transaction wrote. With no `path`, the store is new and temporary.
    """

    def __init__(self, seed=0, choose_fault=None, on_commit=None, *, path=None):
        self.choose_fault = choose_fault or (lambda process, data: None)
        self.on_commit = on_commit or (lambda process, data: None)
        self.now, self.current, self.path = 0.0, None, path
        self._seed, self._chance, self._spare = seed, random.Random(f"machine {seed}"), random.Random(0)
        self._processes, self._numbers = [], count()
        self.channels, self.lost_hints = {}, 0.0
        """The share of hints that are lost."""

    def __enter__(self):
        with ExitStack() as stack:
            if self.path is None:
                self.path = Path(stack.enter_context(TemporaryDirectory())) / "store.db"
            for target, name, value in [
                (sys.modules[__name__], "_machine", self),
                (sqlite3, "connect", _connect),
                (_sqlite, "SqliteThread", _InlineThread),
                (_sqlite, "DatagramChannel", _Channel),
                (_workers, "StandIn", _NoThread),
                (anyio.to_thread, "run_sync", _run_inline),
                (time, "time", _time),
                (time, "time_ns", lambda: int(_time() * 1e9)),
                (time, "monotonic", _monotonic),
                (os, "urandom", self._random_bytes),
                (random, "_urandom", self._random_bytes),  # which `secrets` reads
                *((holder, name, _monotonic) for holder, name in _uses_of_monotonic(len(sys.modules))),
            ]:
                stack.callback(setattr, target, name, getattr(target, name))
                setattr(target, name, value)
            stack.callback(random.setstate, random.getstate())
            random.seed(self._seed)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            for process in list(self._processes):
                process.crash()
                self._bury(process)

    def start(self, program, **store_options):
        """A process that opens the store, and ends when `await program(store)` does."""
        self._processes.append(process := Process(self, next(self._numbers), program, store_options))
        return process

    def run(self, program, **store_options):
        """Start a process, run them all until it ends, and give its result. Raises `Died` if it crashes."""
        main, deadline = self.start(program, **store_options), self.now + PATIENCE
        while main in self._processes:
            process = min(self._processes, key=Process.next_turn)
            if process.next_turn() > deadline:
                raise Stuck(f"The program has not ended in {PATIENCE} virtual seconds")
            self.now = max(self.now, process.next_turn())
            self._take_turn(process)
            for each in [each for each in self._processes if each.is_dead or each.life.done()]:
                self._bury(each)
        if main.is_dead:
            raise Died
        return main.life.result()

    def latency(self):
        return self._generator().choice([0.0002, 0.0005, 0.001, 0.004])

    def loses_hint(self):
        return self._generator().random() < self.lost_hints

    def _random_bytes(self, size):
        return self._generator().randbytes(size)

    def _generator(self):
        """A process that has ended unwinds in no fixed order, so it must not draw on the others' numbers."""
        has_ended = self.current is None or self.current.is_dead or self.current.life.done()
        return self._spare if has_ended else self._chance

    def _take_turn(self, process):
        self.current = process
        process.loop.run_forever()

    def _bury(self, process):
        """Unwind it while the others stand still, since only that frees its locks inside this process."""
        now, loop = self.now, process.loop
        for _ in range(100_000):
            if not (tasks := asyncio.all_tasks(loop)):
                break
            # Clean-up may wait for a task that the crash cancelled before it had begun, while a
            # lease's renewals keep the loop from ever running dry.
            if process.life.done() or loop.due == math.inf or self.now > now + 60:
                for task in tasks - {process.life}:
                    _cancel(task)
            self._take_turn(process)
            if loop.due < math.inf:
                self.now = max(self.now, loop.due)
        else:
            raise Stuck("A process that has ended resists cancellation")
        loop.create_task(loop.shutdown_asyncgens())
        self._take_turn(process)
        loop.close()
        self.now = now
        self._processes.remove(process)
        process.end_calls()


class Process:
    def __init__(self, machine, number, program, store_options):
        self.machine, self.number, self.loop = machine, number, _Loop(machine)
        self.is_dead = self.has_store = False
        self.away_until = self._frozen_until = 0.0
        self._calls = []
        self.life = self.loop.create_task(self._live(program, store_options))

    async def _live(self, program, store_options):
        async with open_store(self.machine.path, **store_options) as store:
            self.has_store = True
            if self.is_dead:
                return None
            # In a task of its own, so that a crash never cuts short the closing of the store.
            await asyncio.wait([task := asyncio.create_task(program(store))])
        if self.is_dead:
            return task.cancelled() or task.exception()  # so that asyncio does not log it
        return task.result()

    def next_turn(self):
        return max(self.loop.due, self._frozen_until)

    def crash(self):
        """From now on the store refuses it, and none of its tasks gets past its next wait."""
        if not self.is_dead and not self.loop.is_closed():
            self.is_dead = True
            self.loop.set_exception_handler(lambda loop, context: None)
            if self.has_store:
                for task in asyncio.all_tasks(self.loop) - {self.life}:
                    _cancel(task)
            self.loop.stop()

    def freeze(self, seconds):
        """As by SIGSTOP and SIGCONT, from its next wait."""
        self._frozen_until = self.machine.now + seconds

    def cut_off(self, seconds):
        """The store fails its reads and writes for so long. With 0, the outage is over."""
        self.away_until = self.machine.now + seconds

    async def call(self, function):
        """From another process, have this one `await function()`. Raises `Died` if it ends first."""
        if self.is_dead or self.life.done():
            raise Died
        self._calls.append(answer := asyncio.get_running_loop().create_future())
        self.loop.create_task(function()).add_done_callback(partial(self._answer, answer))
        self.loop.wake()
        try:
            return await answer
        finally:
            self._calls.remove(answer)

    def _answer(self, answer, task):
        error = Died() if task.cancelled() else task.exception()
        if not (self.is_dead or answer.done()):
            answer.set_exception(error) if error else answer.set_result(task.result())
            answer.get_loop().wake()

    def end_calls(self):
        for answer in self._calls:
            if not answer.done():
                answer.set_exception(Died())
                answer.get_loop().wake()


def _cancel(task):
    """One that has not begun gets to its first wait, or a coroutine that it wraps is never awaited."""
    coroutine = task.get_coro()
    if inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        task.get_loop().call_soon(task.cancel)
    else:
        task.cancel()


class _Loop(asyncio.SelectorEventLoop):
    """Where another loop would sleep, it stops, and `due` says until when."""

    def __init__(self, machine):
        self._machine, self.due, selector = machine, machine.now, selectors.SelectSelector()
        selector.select, self._busy_turns = self._select, 0
        super().__init__(selector)

    def time(self):
        return self._machine.now

    def wake(self):
        self.due = self._machine.now

    def _select(self, timeout):
        self.due = math.inf if timeout is None else self._machine.now + timeout
        # A cancel scope spins until its task has unwound, and that may wait for a commit.
        self._busy_turns = self._busy_turns + 1 if timeout == 0 else 0
        if self._busy_turns > 500:
            self._busy_turns, self.due = 0, self._machine.now + 0.002
        if not self._busy_turns:
            self.stop()
        return []


# The seam


class _Connection(sqlite3.Connection):
    """It knows each of the three ways in which Python commits."""

    def set_up(self, process):
        self._process, self._data, self._changes = process, [], 0
        self.create_function("julianday", 1, lambda now: _time() / 86400 + 2440587.5)
        self.create_function("unixepoch", -1, lambda *modifiers: _time())

    def execute(self, statement, values=()):
        words = statement[:40].upper().split()
        if words[0] in ("COMMIT", "END"):
            return self.commit()
        if words[0] != "ROLLBACK":
            self._check()
        if words[:3] == ["PRAGMA", "SYNCHRONOUS", "="]:  # only a power cut could tell
            statement = "PRAGMA synchronous = OFF"
        if words[0] == "BEGIN":
            self._data, self._changes = [], self.total_changes
        self._keep(values)
        changes, cursor = self.total_changes, super().execute(statement, values)
        assert self.in_transaction or changes == self.total_changes, "this write passes by the seam"
        return cursor

    def executemany(self, statement, rows):
        self._check()
        for values in (rows := list(rows)):
            self._keep(values)
        return super().executemany(statement, rows)

    def __exit__(self, kind, error, traceback):
        self.rollback() if error else self.commit()

    def commit(self):
        process, data = self._process, b" ".join(self._data)
        counts = self.in_transaction and process.has_store and self.total_changes > self._changes
        fault = process.machine.choose_fault(process, data) if counts and not process.is_dead else None
        if fault == CRASH_BEFORE:
            process.crash()
        if fault == OUTAGE or (process.is_dead and process.has_store):
            self.rollback()
        else:
            super().commit()
            if counts:
                process.machine.on_commit(process, data)
        if fault == CRASH_AFTER:
            process.crash()
        if fault or (process.is_dead and process.has_store):
            raise self._failure()

    def _keep(self, values):
        if self.in_transaction:
            values = values.values() if isinstance(values, dict) else values
            self._data += [value for value in values if isinstance(value, bytes | bytearray | memoryview)]

    def _check(self):
        process = self._process
        if process.has_store and (process.is_dead or process.machine.now < process.away_until):
            raise self._failure()

    def _failure(self):
        error = sqlite3.OperationalError("disk I/O error")
        # The store waits out an I/O error. A dead process has nothing to wait for.
        error.sqlite_errorcode = sqlite3.SQLITE_ERROR if self._process.is_dead else sqlite3.SQLITE_IOERR
        return error


def _connect(*args, **options):
    connection = _real["connect"](*args, **options, factory=_Connection)
    connection.set_up(_machine.current)
    return connection


class _InlineThread:
    def __init__(self):
        self._free_at = 0.0

    def run(self, job, report):
        loop = asyncio.get_running_loop()
        self._free_at = max(self._free_at, _machine.now) + _machine.latency()
        loop.call_at(self._free_at, self.do, job, partial(_call_later, loop, report))

    def do(self, job, report):
        try:
            outcome = job()
        except Exception as error:
            outcome = error
        report(outcome)

    def stop(self):
        pass


class _NoThread:
    """No code takes any time here, so a process is never only busy."""

    def __init__(self, seconds, function):
        pass

    def stop(self):
        pass


class _Channel(_channels.StoreChannel):
    most_bytes = 2_000

    def __init__(self, database):
        super().__init__()
        self._process = _machine.current

    async def _open(self):
        _machine.channels[self] = None

    async def close(self):
        _machine.channels.pop(self, None)

    def _broadcast(self, payload):
        for other in _machine.channels if not self._process.is_dead else ():
            if other is not self and not other._process.is_dead and not _machine.loses_hint():
                _call_later(other._process.loop, other._receive, payload)
                other._process.loop.wake()


def _call_later(loop, function, argument):
    loop.call_later(_machine.latency(), function, argument, context=callback_context())


async def _run_inline(function, *args, **options):
    result = function(*args)
    await asyncio.sleep(_machine.latency())  # in which what it has read may go stale
    return result


# The clock. A module that is first imported on a machine keeps these, so they work without one too.


def _time():
    return EPOCH + _machine.now if _machine else _real["time"]()


def _monotonic():
    return _machine.now if _machine else _real["monotonic"]()


@cache
def _uses_of_monotonic(number_of_modules):
    """Where greenroom holds the function itself: as an import, or as a dataclass's default factory."""
    uses = []
    for module in [module for name, module in sys.modules.items() if name.startswith("greenroom.")]:
        for name, value in vars(module).items():
            if value is _real["monotonic"]:
                uses.append((module, name))
            elif isinstance(value, type) and value.__module__ == module.__name__:
                for cell in getattr(value.__init__, "__closure__", None) or ():
                    with suppress(ValueError):  # an empty cell
                        if cell.cell_contents is _real["monotonic"]:
                            uses.append((cell, "cell_contents"))
    return uses

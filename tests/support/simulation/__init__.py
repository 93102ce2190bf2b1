"""A seeded simulation of the rules for effects, checked against a ledger that is kept outside the store."""

import asyncio
import os
import selectors
import signal
import traceback
from collections import defaultdict
from contextlib import suppress

from greenroom.state import Store, open_store

from .ledger import Audit, Ledger
from .world import World


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps over each wait, so a seed always takes the same course."""

    def __init__(self):
        self._now, selector = 0.0, selectors.SelectSelector()
        self._wait, selector.select = selector.select, self._jump
        super().__init__(selector)

    def time(self):
        return self._now

    def _jump(self, timeout):
        if timeout is None:  # only a thread can have news
            news = self._wait(30)
            assert news, "every task waits for ever"
            return news
        self._now += timeout
        return []


class Tables:
    """As much of a database as one conversation needs, with no thread. Its rows outlive a process."""

    retry = None

    def __init__(self, journals):
        self._journals = journals

    async def append(self, append):
        rows = self._journals[append.id].setdefault("rows", [])
        known = rows[append.position :]
        accepted = len(rows) >= append.position and known == append.rows[: len(known)]
        if accepted:
            rows += append.rows[len(known) :]
            self._journals[append.id]["head"] = append.length, append.checksum, None
        await asyncio.sleep(0.001)
        return accepted

    async def fetch(self, query, id, position):
        if not (journal := self._journals[id]):
            return []
        return [journal["head"], *((at, 0, row) for at, row in enumerate(journal["rows"]) if at >= position)]

    async def lock(self, id):
        return True

    settle = unlock = lock

    def holds(self, id):
        return True


def simulate(seed, ledger=None):
    """The ledger of a seed whose kills are acted out in this process."""
    ledger, journals = ledger or Ledger(), defaultdict(dict)

    async def life():
        world = World(seed, ledger)
        try:
            await world.live(Store(Tables(journals)))
        except BaseException:
            if not world.is_dead:
                raise

    try:
        while not ledger.count("done"):
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                runner.run(life())
    except Exception:
        ledger.add("problem", f"error: {traceback.format_exc()}")
    return ledger


def simulate_with_sigkill(seed, folder):
    """The ledger of a seed whose every life is a process, on SQLite. Call it with no thread running."""
    path = folder / f"{seed}.ledger"

    async def life():
        async with open_store(folder / "runs.db") as store:
            await World(seed, Ledger(path), real=True).live(store)

    while True:
        if not (pid := os.fork()):
            signal.alarm(120)
            try:
                asyncio.run(life())
            except BaseException:
                with suppress(BaseException):
                    Ledger(path).add("problem", f"error: {traceback.format_exc()}")
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code != -signal.SIGKILL:
            assert code == 0, f"seed {seed} ended with {code}"
            return Ledger(path)


def problems(ledger):
    return Audit(ledger).problems

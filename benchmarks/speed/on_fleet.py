"""What an operator asks of a store that holds many actors."""

import logging
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass

from meters import expect
from on_durable import places, query

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, open_store, step, wait_for
from greenroom.agents.tools import FunctionTool
from greenroom.testing import scripted, tool_call

PAGE, REPEATS = 50, 10
_COLUMNS = {
    "durable_actors": "epoch, last_commit, worked, store_version",
    "durable_states": "position, data, store_version",
    "durable_records": "letter, part, data, sender, written, store_version",
    "durable_mail": "name, letter, due, started, sender, type, written, data, store_version",
    "labels": "field, value, stamp",
}
_filled = set()
logging.getLogger("greenroom").setLevel(logging.CRITICAL)  # some of its actors are meant to fail


@dataclass
class State:
    owner: str = "others"
    stage: str = "open"


@step
async def pay() -> None:
    raise ConnectionError("The bank is down")


class Claim(Actor[State]):
    indexed = ("owner", "stage")

    @handler
    async def idle(self) -> None:
        pass

    @handler
    async def owned(self) -> None:
        self.state.owner = "ann"

    @handler
    async def waiting(self) -> None:
        await wait_for("document")

    @handler
    async def parked(self) -> None:
        await wait_for("document")
        await pay()

    @handler
    async def dead(self) -> None:
        await pay()

    @handler
    async def asking(self) -> None:
        tool = FunctionTool(lambda: "sent", "Sends money", name="wire", needs_approval=True)
        await AssistantAgent("clerk", scripted(tool_call("wire")), tools=[tool]).run(task="Pay")


async def listings(actors):
    """By the clock, since the database does the work."""
    figures = {}
    for name, location in places().items():
        if location not in _filled:
            await fill(location, actors)
        async with open_store(location) as store:
            found = store.actors
            pages = {
                "where": lambda: found.summaries(where={"stage": "open", "owner": "ann"}, limit=PAGE),  # noqa: B023
                "stuck": lambda: found.summaries(status="stuck", limit=PAGE),  # noqa: B023
                "inbox": lambda: found.asks(newest=True, limit=PAGE),  # noqa: B023
            }
            for figure, page in pages.items():
                await page()
                start = time.perf_counter()
                for _ in range(REPEATS):
                    expect(len(await page()), PAGE)
                figures[f"{name}_{figure}"] = (time.perf_counter() - start) / REPEATS * 1e3
    return figures


async def fill(location, actors):
    """The runtime makes one actor of each kind, and SQL copies their rows.

    A tenth wait for a signal. A hundred each are Ann's, parked, dead and asking, and those are spread evenly.
    """
    apart = actors // 100
    kinds = {name: f"n % {apart} = {n}" for n, name in enumerate(["owned", "parked", "dead", "asking"], 1)}
    kinds |= {"waiting": "n % 10 = 0", "idle": f"n % 10 <> 0 AND n % {apart} > 4"}
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await Claim.register(runtime, "claim")
        for kind in kinds:
            await getattr(Claim.ref(runtime, kind), kind).send()
        await runtime.advance_clock(0)
        await runtime.signal(Claim.ref(runtime, "parked").id, "document")
        await runtime.advance_clock(0)
    originals = " ".join(f"WHEN {which} THEN 'claim.{kind}'" for kind, which in kinds.items())
    script = f"""
        CREATE TEMPORARY TABLE copies AS
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {actors})
        SELECT 'claim.' || ({actors} + n) AS copy,
            CASE {originals} END AS original
        FROM numbers;
    """
    for table, columns in _COLUMNS.items():
        script += f"""
            CREATE TEMPORARY TABLE {table} AS SELECT * FROM greenroom_{table};
            INSERT INTO greenroom_{table} (actor, {columns})
            SELECT copy, {columns} FROM copies CROSS JOIN {table} WHERE actor = original;
        """
    if location.startswith("postgres"):
        await query(location, "execute", f"{script} ANALYZE")
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(f"BEGIN; {script} COMMIT")
    _filled.add(location)

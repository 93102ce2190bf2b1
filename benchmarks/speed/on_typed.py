"""Typed actors: their calls, their waits and the agents that they hold."""

import asyncio
import sqlite3
import sys
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from meters import Cpu, expect, random_texts
from on_durable import Count, Counter, backends, idle_share, places, query

from greenroom import Actor, AgentId, LocalRuntime, handler, open_store, sleep, step, wait_for
from greenroom.agents.models import AssistantMessage, UserMessage
from greenroom.testing import scripted

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
from assistant import Assistant

_filled = set()


@dataclass
class Total:
    total: int = 0


class Typed(Actor[Total]):
    @handler
    async def add(self, amount: int) -> int:
        self.state.total += amount
        return self.state.total

    @handler
    async def wait(self) -> int:
        return await self.add(await wait_for("amount", timeout=timedelta(days=3)))

    @handler
    async def nap(self) -> int:
        await sleep(100)
        return 1

    @handler
    async def fan_out(self, children: int) -> int:
        return sum(await asyncio.gather(*(Typed.ref(self, f"child {n}").nap() for n in range(children))))

    @handler
    async def loop(self, wakes: int) -> int:
        return sum([await step("check", abs, await self.nap()) for _ in range(wakes)])


@asynccontextmanager
async def running(location):
    async with open_store(location) as store, LocalRuntime(store=store) as runtime:
        await Typed.register(runtime, "typed")
        yield runtime


async def calls(count):
    """The two take turns of 50 messages, so that a slow spell of the machine hits both."""
    with TemporaryDirectory() as folder:
        async with running(f"{folder}/calls.db") as runtime:
            await Counter.register(runtime, "counter", Counter)
            sides = {
                "typed": lambda: Typed.ref(runtime, "1").add(1),
                "routed": lambda: runtime.send_message(Count(), AgentId("counter", "1")),
            }
            figures = dict.fromkeys(sides, 0)
            for send in sides.values():
                await send()
            for first in range(2, count + 2, 50):
                for name, send in sides.items():
                    start = time.process_time()
                    for total in range(first, first + 50):
                        expect(await send(), total)
                    figures[name] += (time.process_time() - start) / count * 1e6
    return figures


async def long_calls(children, wakes):
    """One call's CPU time, for each of its children or of its wakes."""
    figures = {}
    with TemporaryDirectory() as folder:
        async with running(f"{folder}/calls.db") as runtime:
            parent = Typed.ref(runtime, "parent")
            for name, method, count in ("child", parent.fan_out, children), ("wake", parent.loop, wakes):
                with Cpu() as cpu:
                    call = await method.send(count)
                    await runtime.advance_clock(timedelta(days=1))
                    expect(await call.result(), count)
                figures[name] = cpu.microseconds_each(count)
    return figures


class OldAssistant(Assistant):
    @handler
    async def grow(self, messages: int) -> None:
        for number, text in enumerate(random_texts(messages)):
            kind = AssistantMessage if number % 2 else UserMessage
            await self.agent.model_context.add_message(kind(content=text, source="earlier"))


async def assistant(history, count=25):
    model, texts = scripted(*["ok"] * (count + 1)), random_texts(count)
    with TemporaryDirectory() as folder:
        async with running(f"{folder}/assistant.db") as runtime:
            await OldAssistant.register(runtime, "assistant", lambda: OldAssistant(model))
            ref = OldAssistant.ref(runtime, "1")
            await ref.grow(history)
            await ref.chat("Hello.")
            with Cpu() as cpu:
                for text in texts:
                    expect(await ref.chat(text), "ok")
            held = (await runtime.store.actors.read(ref.id)).state["$held"]
            expect(len(held["agent"]["llm_context"]["messages"]), history + 2 * (count + 1))
    return {"cpu": cpu.microseconds_each(count)}


async def waiting(actors):
    """An idle runtime, on a store where so many actors wait for a signal or a timeout."""
    figures = {}
    for name, location in places().items():
        if location not in _filled:
            await fill(location, actors)
        async with running(location) as runtime:
            await Typed.ref(runtime, "awake").add(0)
            pids = await backends(location) if name == "postgres" else []
            figures[f"{name}_idle"] = await idle_share(pids)
            figures[f"{name}_tasks"] = len(asyncio.all_tasks())
    return figures


async def fill(location, actors):
    """The runtime has one actor wait, and SQL copies its rows. A copy's mail still names the first."""
    async with running(location) as runtime:
        call = await Typed.ref(runtime, "0").wait.send()
        await runtime.advance_clock(0)
    numbers = (
        f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {actors - 1})"
    )
    script = "".join(
        f"{numbers} INSERT INTO greenroom_durable_{table} (actor, {columns}, store_version) "
        f"SELECT 'typed.' || n, {columns}, store_version "
        f"FROM numbers CROSS JOIN (SELECT * FROM greenroom_durable_{table} WHERE actor = 'typed.0') AS first;"
        for table, columns in (
            ("actors", "epoch, last_commit, worked"),
            ("states", "position, data"),
            ("records", "letter, part, data, sender, written"),
            ("mail", "name, letter, due, started, sender, type, written, data"),
        )
    )
    if location.startswith("postgres"):
        await query(location, "execute", f"{script} ANALYZE")
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(f"BEGIN; {script} COMMIT")
    async with running(location) as runtime:
        last = await runtime.store.actors.read(AgentId("typed", str(actors - 1)))
        expect([ask.signal for ask in last.waiting], ["amount"])
        first = Typed.ref(runtime, "0")
        await runtime.signal(first.id, "amount", 7)
        expect(await first.wait.attach(call.id).result(), 7)
    _filled.add(location)

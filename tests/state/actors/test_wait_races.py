"""Handlers that wait, as they meet cancels, outages, deploys, retention and a runtime that closes.

Those on a `Machine` have a virtual clock, so their sleeps take no time and each run is the same.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import pytest

from greenroom import (
    Actor,
    Cancelled,
    DeadlockError,
    MessageContext,
    handler,
    message_handler,
    open_store,
    query,
    sleep,
    step,
    wait_for,
)
from greenroom.runtime import AgentId, RuntimeStoppedError, UndeliverableException
from support.faults import CRASH_AFTER, OUTAGE, current_process
from support.virtual import run, running


@dataclass
class Log:
    lines: list[str] = field(default_factory=list)


class Base(Actor[Log]):
    @query
    async def lines(self) -> list[str]:
        return self.state.lines


@step
async def take(seconds: float) -> None:
    await asyncio.sleep(seconds)


class Child(Base):
    @handler
    async def stay(self, busy_for: float) -> None:
        try:
            await take(busy_for)
            await wait_for("never")
        except Cancelled:
            self.state.lines.append("cancelled")

    @handler
    async def undo(self) -> str:
        await take(1)
        await take(2)
        return "undone"


def test_a_cancel_spares_the_calls_that_undo_the_work():
    class Parent(Base):
        @handler
        async def work(self) -> str:
            with suppress(Cancelled):
                await wait_for("never")
            return await Child.ref(self, "1").undo()

    async def program(store):
        async with running(store, Parent, Child) as runtime:
            parent = Parent.ref(runtime, "1")
            call = await parent.work.send()
            await runtime.advance_clock(0)
            await call.cancel()
            await asyncio.sleep(0.5)
            await runtime.signal(parent.id, "other")
            return await call.result()

    assert run(program) == "undone"


@pytest.mark.parametrize("has_sibling", [False, True])
@pytest.mark.parametrize("cancel_after", [None, 3])
def test_a_cancel_reaches_a_child_that_was_running_as_its_parents_process_died(cancel_after, has_sibling):
    calls = []

    class Parent(Base):
        @handler
        async def work(self) -> None:
            siblings = [take(1)] if has_sibling else []
            await asyncio.gather(*siblings, Child.ref(self, "1").stay(1), return_exceptions=True)

    async def program(store):
        if calls and cancel_after is None:
            async with running(store) as runtime:  # which hosts neither
                await Parent.ref(runtime, "1").work.attach(calls[0]).cancel()
        async with running(store, Parent, Child) as runtime:
            parent = Parent.ref(runtime, "1")
            if not calls:
                calls.append((await parent.work.send()).id)
                await asyncio.sleep(0.5)
                current_process().crash()
            call = parent.work.attach(calls[0])
            if cancel_after:
                await asyncio.sleep(cancel_after)
                await call.cancel()
            await call.result()
            await runtime.advance_clock(0)
            return await Child.ref(runtime, "1").lines()

    assert run(program) == ["cancelled"]


def test_a_signal_is_taken_once_though_an_outage_cuts_off_the_commit_that_takes_it():
    outages = []

    class Taker(Base):
        @handler
        async def work(self) -> list[str]:
            return [await wait_for("x"), await wait_for("x")]

    def choose_fault(process, data):
        if b"answer" in data and b"first" in data and not outages:
            outages.append(process.cut_off(3))
            return OUTAGE
        return None

    async def program(store):
        async with running(store, Taker) as runtime:
            taker = Taker.ref(runtime, "1")
            call = await taker.work.send()
            await runtime.advance_clock(0)
            await runtime.signal(taker.id, "x", "first")
            await asyncio.sleep(10)
            await runtime.signal(taker.id, "x", "second")
            return await call.result()

    assert run(program, choose_fault, outage_timeout=1) == ["first", "second"]
    assert outages


@pytest.mark.parametrize("write", ["send", "cancel", "schedule"])
def test_a_write_that_reads_first_waits_out_an_outage(write):
    async def program(store):
        async with running(store, Child) as runtime:
            child = Child.ref(runtime, "1")
            call = await child.stay.send(0)
            await runtime.advance_clock(0)
            current_process().cut_off(3)
            if write == "send":
                return await (await Child.ref(runtime, "2").undo.options(message_id="m").send()).result()
            if write == "schedule":
                await runtime.schedule("daily", Log(), child.id, every=86400)
                return len((await store.actors.read(child.id)).schedules)
            await call.cancel()
            await call.result()
            return await child.lines()

    assert run(program) == {"send": "undone", "cancel": ["cancelled"], "schedule": 1}[write]


def test_an_older_worker_leaves_a_handler_that_has_waited_under_a_newer_version():
    def claim(number):
        class Claim(Base):
            version = number

            @handler
            async def work(self) -> int:
                await wait_for("x")
                await wait_for("x")
                return self.version

        return Claim

    async def program(store):
        async with running(store, new := claim(2)) as runtime:
            call = await new.ref(runtime, "1").work.send()
            await runtime.advance_clock(0)
        for _ in range(2):
            async with running(store, claim(1)) as runtime:
                await runtime.signal(AgentId("claim", "1"), "x")
                await asyncio.sleep(5)
            async with running(store, new):
                await asyncio.sleep(200)  # longer than mail is left to others
        async with running(store, new) as runtime:
            return await new.ref(runtime, "1").work.attach(call.id).result()

    assert run(program) == 2


@pytest.mark.parametrize("timeout", [None, 500])
def test_a_caller_that_awaits_a_waiting_handler_does_not_hold_up_its_runtime(timeout):
    class Waiter(Base):
        @message_handler
        async def on_text(self, message: str, ctx: MessageContext) -> None:
            await wait_for("never")

    async def program(store):
        async with running(store, Waiter) as runtime:
            caller = asyncio.create_task(runtime.send_message("go", AgentId("waiter", "1"), timeout=timeout))
            await asyncio.sleep(1)
            began = anyio.current_time()
        with pytest.raises(RuntimeStoppedError):
            await caller
        return anyio.current_time() - began

    assert run(program) < 1


@pytest.mark.parametrize("all_at_once", [False, True])
def test_a_cycle_of_three_waiting_calls_is_a_deadlock(all_at_once):
    class Link(Base):
        @handler
        async def pull(self, hops: int) -> str:
            await sleep(10)
            after = Link.ref(self, str((int(self.id.key) + 1) % 3))
            try:
                return await after.pull(hops - 1) if hops else "end"
            except DeadlockError:
                return "deadlock"

    async def program(store):
        async with running(store, Link) as runtime:
            keys, hops = ("012", 1) if all_at_once else ("0", 3)
            calls = [await Link.ref(runtime, key).pull.send(hops) for key in keys]
            return [await call.result() for call in calls]

    assert "deadlock" in run(program)


def test_a_wait_that_outlasts_the_retention_time_keeps_its_steps_and_its_calls():
    effects = []

    @step
    async def do(what: str) -> str:
        effects.append(what)
        return what

    class Quick(Base):
        @handler
        async def work(self, what: str) -> str:
            return await do(what)

    class Slow(Base):
        @handler
        async def work(self) -> list[str]:
            done = [await do("own"), await Quick.ref(self, "1").work("asked")]
            call = await Quick.ref(self, "2").work.send("sent")
            await sleep(100)
            return [*done, await call.result()]

    async def program(store):
        async with running(store, Slow, Quick, retention=10) as runtime:
            return await Slow.ref(runtime, "1").work()

    assert run(program) == effects == ["own", "asked", "sent"]


def test_a_run_is_sealed_beside_a_step_that_an_earlier_run_cancelled():
    class Racer(Base):
        @handler
        async def work(self) -> str:
            slow = asyncio.create_task(take(1000))
            await sleep(1)
            slow.cancel()
            await asyncio.wait([slow])
            await sleep(100)
            await sleep(100)
            return "done"

    async def program(store):
        async with running(store, Racer) as runtime:
            call = await Racer.ref(runtime, "1").work.send()
            await asyncio.sleep(150)
            return runtime.stats().running, await call.result()

    assert run(program) == (0, "done")


def test_a_recurring_timer_whose_handler_waits_fires_again_after_it():
    class Clerk(Base):
        @message_handler
        async def on_tick(self, message: str, ctx: MessageContext) -> None:
            await sleep(25)
            self.state.lines.append(message)
            if len(self.state.lines) == 3:
                await self.unschedule("tick")

    async def program(store):
        async with running(store, Clerk) as runtime:
            clerk = Clerk.ref(runtime, "1")
            await runtime.schedule("tick", "tick", clerk.id, every=10)
            await asyncio.sleep(200)
            stored = await store.actors.read(clerk.id)
            return await clerk.lines(), stored.mail, stored.schedules

    assert run(program) == (["tick"] * 3, [], [])


class Parent(Base):
    @handler
    async def work(self) -> str:
        try:
            await Child.ref(self, "1").stay(0)
        except UndeliverableException:
            return "gone"
        return "replied"


def test_a_parent_hears_that_its_waiting_child_was_deleted():
    async def program(store):
        async with running(store, Parent, Child) as runtime:
            calls = [await Parent.ref(runtime, key).work.send() for key in ("first", "behind")]
            await runtime.advance_clock(0)
            await store.actors.delete(AgentId("child", "1"))
            return [await call.result() for call in calls]

    assert run(program) == ["gone", "gone"]


def test_a_call_that_is_cancelled_behind_a_wait_ends_at_once():
    async def program(store):
        async with running(store, Child) as runtime:
            child = Child.ref(runtime, "1")
            await child.stay.send(0)
            behind = await child.undo.send()
            await runtime.advance_clock(0)
            await behind.cancel()
            with pytest.raises(Cancelled):
                await behind.result()
            return len((await store.actors.read(child.id)).mail)

    assert run(program) == 1


def test_a_call_is_no_deadlock_for_a_caller_that_has_stopped_waiting():
    class Node(Base):
        @handler
        async def start(self) -> None:
            child = asyncio.create_task(Node.ref(self, "child").call_later())
            await sleep(5)
            child.cancel()
            await asyncio.wait([child])

        @handler
        async def call_later(self) -> None:
            await sleep(20)
            self.state.lines.append(await Node.ref(self, "third").name())

        @handler
        async def name(self) -> str:
            return self.id.key

        @handler
        async def rest(self, at: str = "") -> None:
            await (Node.ref(self, at).rest() if at else sleep(30))

    async def program(store):
        async with running(store, Node) as runtime:
            await Node.ref(runtime, "parent").start()
            await Node.ref(runtime, "third").rest("parent")
            await runtime.advance_clock(0)
            return await Node.ref(runtime, "child").lines()

    assert run(program) == ["third"]


def test_a_signal_that_is_sent_again_after_a_crash_keeps_its_time():
    crashes = []

    class Taker(Base):
        @handler
        async def work(self) -> str:
            return await wait_for("x", timeout=5)

    class Courier(Base):
        @handler
        async def carry(self) -> None:
            await self.runtime.signal(AgentId("taker", "1"), "x", "in time")

    def choose_fault(process, data):
        if b"in time" in data and b"start" not in data and not crashes:
            crashes.append(process)
            return CRASH_AFTER
        return None

    async def program(store):
        if not crashes:
            async with running(store, Taker) as runtime:
                await Taker.ref(runtime, "1").work.options(message_id="work").send()
                await runtime.advance_clock(0)
        await asyncio.sleep(10 * len(crashes))
        async with running(store, Courier) as runtime:
            await Courier.ref(runtime, "1").carry.options(message_id="carry")()
        async with running(store, Taker) as runtime:
            return await Taker.ref(runtime, "1").work.options(message_id="work")()

    assert run(program, choose_fault) == "in time"
    assert crashes


def test_a_wait_that_loses_a_race_against_a_step_has_taken_no_signal():
    class Racer(Base):
        @handler
        async def race(self, passes: int) -> str:
            async def spin():
                has_begun.set()
                for _ in range(passes):
                    await asyncio.sleep(0)

            async def listen():
                await has_begun.wait()
                return await wait_for("news")

            await wait_for("go")
            has_begun = asyncio.Event()
            tasks = [asyncio.ensure_future(each) for each in (listen(), step("spin", spin))]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            winner = "wait" if tasks[0].done() else "step"
            tasks[0].cancel()
            await asyncio.wait(tasks)
            assert (await wait_for("news", timeout=1) if tasks[0].cancelled() else tasks[0].result()) == 7
            return winner

    async def program(store):
        winners = set()
        async with running(store, Racer) as runtime:
            for passes in range(30):  # so that the step ends in each pass of the event loop in turn
                racer = Racer.ref(runtime, str(passes))
                call = await racer.race.send(passes)
                await runtime.signal(racer.id, "news", 7)
                await runtime.signal(racer.id, "go")
                winners.add(await call.result())
        return winners

    assert run(program) == {"wait", "step"}


def test_the_loser_of_one_race_does_not_take_the_signal_of_the_next_after_a_restart():
    class Racer(Base):
        @handler
        async def race_twice(self) -> list[str]:
            winners = []
            for seconds in 0.1, 60:
                tasks = [asyncio.ensure_future(each) for each in (wait_for("news"), take(seconds))]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                winners.append(tasks[0].result() if tasks[0].done() else "step")
                if seconds == 0.1:
                    tasks[0].cancel()
                await asyncio.wait(tasks)
            return winners

    async def program(store):
        async with running(store, Racer, shutdown_timeout=0) as runtime:
            call = await Racer.ref(runtime, "1").race_twice.send()
            await asyncio.sleep(1)
            await runtime.signal(AgentId("racer", "1"), "news", "signal")
            await asyncio.sleep(1)
        async with running(store, Racer) as runtime:
            return await Racer.ref(runtime, "1").race_twice.attach(call.id).result()

    assert run(program) == ["step", "signal"]


@pytest.mark.parametrize("deaths", [1, 4, 5])
def test_a_handler_that_kills_its_process_after_a_wait_keeps_its_signal_and_is_parked_in_the_end(deaths):
    heard, calls = [], []

    class Deadly(Base):
        @handler
        async def work(self) -> list[str]:
            heard.append(first := await wait_for("word"))
            if len(heard) <= deaths:
                current_process().crash()
                await asyncio.sleep(1)
            return [first, await wait_for("word")]

    async def program(store):
        async with running(store, Deadly) as runtime:
            actor = Deadly.ref(runtime, "1")
            if not calls:
                calls.append((await actor.work.send()).id)
                async with running(store) as sender:
                    await runtime.advance_clock(0)
                    await asyncio.gather(*(sender.signal(actor.id, "word", word) for word in "ab"))
            await asyncio.sleep(30)
            if parked := await store.actors.dead_letters():
                return str(parked[0].error)
            return await actor.work.attach(calls[0]).result()

    outcome = run(program)
    assert set(heard) == {"a"}
    assert outcome == ["a", "b"] if deaths < 5 else "5 processes died" in outcome


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("has_signal", [False, True])
async def test_on_a_busy_loop_a_step_that_ends_first_wins_its_race_with_a_wait(anyio_backend, has_signal):
    async def fail_after(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        raise ValueError

    class Racer(Base):
        @handler
        async def race(self, turns: int) -> tuple[bool, bool]:
            await sleep(0.001)
            waiting = asyncio.ensure_future(wait_for("word"))
            working = asyncio.ensure_future(step("work", fail_after, turns))
            await asyncio.wait([waiting, working], return_when=asyncio.FIRST_COMPLETED)
            is_heard = not waiting.cancel()
            await asyncio.wait([waiting, working])
            return is_heard, bool(working.exception())

        @handler
        async def listen(self) -> None:
            await wait_for("word")

    async def keep_busy():
        while True:
            await anyio.lowlevel.checkpoint()

    async with (
        open_store(":memory:") as store,
        running(store, Racer) as runtime,
        anyio.create_task_group() as group,
    ):
        group.start_soon(keep_busy)
        for turns in range(40):
            racer = Racer.ref(runtime, str(turns))
            call = await racer.race.send(turns)
            if has_signal:
                await runtime.signal(racer.id, "word")
            with anyio.fail_after(5):
                is_heard, has_failed = await call.result()
                if has_signal and not is_heard:
                    await racer.listen()
            assert has_failed and (has_signal or not is_heard)
        group.cancel_scope.cancel()


def test_a_timeout_that_comes_as_another_steps_result_is_committed_comes_first_on_every_run():
    runs = []

    @step
    async def quote(seconds: float) -> str:
        await asyncio.sleep(seconds)
        current_process().cut_off(3)
        return "quoted"

    async def in_time():
        with suppress(TimeoutError):
            return await asyncio.wait_for(quote(30), 2)
        return "timed out"

    class Buyer(Base):
        @handler
        async def work(self) -> None:
            tasks = list(map(asyncio.ensure_future, [in_time(), quote(1)]))
            runs.append(news := [await each for each in asyncio.as_completed(tasks)])
            await step("tell", len, news)
            await sleep(1)

    async def program(store):
        async with running(store, Buyer) as runtime:
            await Buyer.ref(runtime, "1").work()

    run(program)
    assert runs == [["timed out", "quoted"]] * 2

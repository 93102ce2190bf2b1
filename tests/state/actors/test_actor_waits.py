"""Handlers that wait for signals, times, people and other actors."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import anyio
import pytest

from greenroom import (
    Actor,
    Approval,
    AssistantAgent,
    Cancelled,
    DeadlockError,
    LocalRuntime,
    MessageContext,
    RoundRobinGroupChat,
    TopicId,
    handler,
    message_handler,
    now,
    query,
    sleep,
    step,
    type_subscription,
    wait_for,
)
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import AgentId, RoutedAgent
from greenroom.state import AlreadyAnsweredError, ConversationError, NotWaitingError
from greenroom.testing import scripted, tool_call, watch

pytestmark = pytest.mark.anyio

DAY = timedelta(days=1)
effects = []


@pytest.fixture
def anyio_backend():
    effects.clear()
    return "asyncio"


@dataclass
class Log:
    lines: list[str] = field(default_factory=list)


@step
async def do(what: str) -> str:
    effects.append(what)
    return what


class Base(Actor[Log]):
    @query
    async def lines(self) -> list[str]:
        return self.state.lines

    @handler
    async def note(self, line: str) -> int:
        self.state.lines.append(line)
        return len(self.state.lines)


class Claim(Base):
    @handler
    async def submit(self) -> str:
        self.state.lines.append(await do("reserve"))
        await self.publish_message("submitted", TopicId("news", "all"))
        try:
            document = await wait_for("document", timeout=3 * DAY)
        except (TimeoutError, Cancelled) as error:
            await do("release")
            self.state.lines.append(type(error).__name__)
        else:
            self.state.lines.append(await do(f"pay {document}"))
        finally:
            await do("tidy")
        return self.state.lines[-1]


@type_subscription("news")
class Reader(Base):
    @message_handler
    async def on_news(self, message: str, ctx: MessageContext) -> None:
        self.state.lines.append(message)


@asynccontextmanager
async def running(store, *classes):
    with anyio.fail_after(20):
        async with LocalRuntime(store=store) as runtime:
            for cls in classes:
                await cls.register(runtime, cls.__name__.lower())
            yield runtime


async def settle(runtime):
    await runtime.advance_clock(0)


async def test_a_wait_commits_what_came_before_and_outlasts_its_process(store):
    async with running(store, Claim, Reader) as runtime:
        claim = Claim.ref(runtime, "1")
        call = await claim.submit.send()
        await settle(runtime)
        assert (await claim.lines(), effects) == (["reserve"], ["reserve"])
        assert await Reader.ref(runtime, "all").lines() == ["submitted"]
        assert [ask.signal for ask in (await store.actors.read(claim.id)).waiting] == ["document"]
        assert runtime.stats().running == 0
    async with running(store, Claim, Reader) as runtime:
        claim = Claim.ref(runtime, "1")
        await runtime.signal(claim.id, "other")
        await runtime.signal(claim.id, "document", "scan")
        assert await claim.submit.attach(call.id).result() == "pay scan"
        await settle(runtime)
        assert await claim.lines() == ["reserve", "pay scan"]
        assert await Reader.ref(runtime, "all").lines() == ["submitted"]
    assert effects == ["reserve", "pay scan", "tidy"]


async def test_later_mail_and_timers_queue_behind_a_wait_in_order(store):
    async with running(store, Claim) as runtime:
        claim = Claim.ref(runtime, "1")
        submitted = asyncio.create_task(claim.submit())
        await settle(runtime)
        await claim.note.options(after=DAY).send("late")
        calls = [await claim.note.send(str(number)) for number in range(150)]
        direct = asyncio.create_task(claim.note("direct"))
        await runtime.advance_clock(2 * DAY)
        assert await claim.lines() == ["reserve"]
        await runtime.signal(claim.id, "document", "scan")
        assert (await submitted, await calls[0].result(), await direct) == ("pay scan", 4, 154)
        assert await claim.lines() == ["reserve", "pay scan", "late", *map(str, range(150)), "direct"]


async def test_a_handler_that_waits_outlives_its_caller(store):
    async with running(store, Claim) as runtime:
        claim = Claim.ref(runtime, "1")
        caller = asyncio.create_task(claim.submit())
        await settle(runtime)
        caller.cancel()
        await asyncio.wait([caller])
        await runtime.signal(claim.id, "document", "scan")
        await settle(runtime)
        assert await claim.lines() == ["reserve", "pay scan"]


async def test_a_timeout_and_a_cancel_let_the_handler_undo_its_work(store):
    async with running(store, Claim) as runtime:
        late, cancelled, queued = [await Claim.ref(runtime, key).submit.send() for key in "122"]
        await runtime.advance_clock(DAY)
        await queued.cancel()
        await runtime.cancel(AgentId("claim", "2"))
        assert await cancelled.result() == "Cancelled"
        with pytest.raises(Cancelled):
            await queued.result()
        await runtime.advance_clock(30 * DAY)
        assert await late.result() == "TimeoutError"
        assert await store.actors.dead_letters() == []
    assert effects == ["reserve", "reserve", "release", "tidy", "release", "tidy"]


async def test_a_cancel_lets_the_running_step_end_and_stops_the_next(store):
    began, may_end = asyncio.Event(), asyncio.Event()

    @step
    async def slow() -> str:
        began.set()
        await may_end.wait()
        return "held"

    class Payout(Base):
        @handler
        async def run(self) -> None:
            held = await slow()
            try:
                await do("pay")
            except Cancelled:
                await do(f"release {held}")
                raise

    async with running(store, Payout) as runtime:
        call = await Payout.ref(runtime, "1").run.send()
        await began.wait()
        await call.cancel()
        await Payout.ref(runtime, "2").note("a later request, which is behind the cancel")
        await Payout.ref(runtime, "2").note("and another")
        may_end.set()
        with pytest.raises(Cancelled):
            await call.result()
    assert effects == ["release held"]


async def test_the_clock_passes_each_time_in_order(store):
    class Diary(Base):
        @handler
        async def keep(self) -> list[int]:
            start, days = now(), []
            for _ in range(3):
                await sleep(DAY)
                days.append(round((now() - start) / DAY))
            return days

    async with running(store, Diary) as runtime:
        call = await Diary.ref(runtime, "1").keep.send()
        await runtime.advance_clock(100 * DAY)
        assert await call.result() == [1, 2, 3]


async def test_the_loser_of_a_race_leaves_its_signal_for_the_next_wait(store):
    class Parcel(Base):
        @handler
        async def track(self) -> list[str]:
            waits = [asyncio.ensure_future(wait_for(name)) for name in ("delivered", "lost")]
            done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for loser in losers:
                loser.cancel()
            await sleep(DAY)
            return [done.pop().result(), await wait_for("delivered")]

    async with running(store, Parcel) as runtime:
        call = await Parcel.ref(runtime, "1").track.send()
        await settle(runtime)
    async with LocalRuntime(store=store) as client:
        for name in ("lost", "delivered"):
            await client.signal(AgentId("parcel", "1"), name, name)
    async with running(store, Parcel) as runtime:
        await runtime.advance_clock(2 * DAY)
        assert await Parcel.ref(runtime, "1").track.attach(call.id).result() == ["lost", "delivered"]


async def test_a_task_that_sleeps_for_a_moment_makes_its_step_before_the_wait_commits(store):
    class Inviter(Base):
        @handler
        async def invite(self) -> None:
            async def mail():
                await asyncio.sleep(0.1)
                await do("mail")

            await asyncio.gather(wait_for("reply"), mail())

    async with running(store, Inviter) as runtime:
        await Inviter.ref(runtime, "1").invite.send()
        await settle(runtime)
    assert effects == ["mail"]


class Child(Base):
    @handler
    async def assess(self, number: int) -> int:
        try:
            await sleep(number * DAY)
        except Cancelled:
            await do(f"undo {number}")
            raise
        if number == 13:
            raise ValueError("unlucky")
        return number


class Parent(Base):
    @handler
    async def gather(self, count: int) -> int:
        return sum(await asyncio.gather(*(Child.ref(self, str(n)).assess(n) for n in range(1, count + 1))))

    @handler
    async def send_then_gather(self, count: int) -> int:
        calls = [await Child.ref(self, "one").assess.send(n) for n in range(1, count + 1)]
        return sum([await call.result() for call in calls])


@pytest.mark.parametrize("method", ["gather", "send_then_gather"])
async def test_a_caller_waits_with_the_actors_that_it_has_called(store, method):
    async with running(store, Parent, Child) as runtime:
        call = await getattr(Parent.ref(runtime, "p"), method).send(5)
        await settle(runtime)
        assert runtime.stats().running == 0
    async with running(store, Parent, Child) as runtime:
        await runtime.advance_clock(30 * DAY)
        assert await Parent.ref(runtime, "p").gather.attach(call.id).result() == 15


async def test_a_cancel_reaches_the_calls_that_are_awaited(store):
    async with running(store, Parent, Child) as runtime:
        call = await Parent.ref(runtime, "p").gather.send(3)
        await runtime.advance_clock(1.5 * DAY)
        await call.cancel()
        with pytest.raises(Cancelled):
            await call.result()
        await settle(runtime)
        assert await Parent.ref(runtime, "p").note("free again") == 1
    assert sorted(effects) == ["undo 2", "undo 3"]


async def test_a_failure_after_a_wait_parks_its_actor_until_it_is_given_up(store):
    async with running(store, Child) as runtime:
        child = Child.ref(runtime, "1")
        failing, behind = await child.assess.send(13), await child.note.send("behind")
        await runtime.advance_clock(14 * DAY)
        with pytest.raises(ValueError, match="unlucky"):
            await failing.result()
        [letter] = await store.actors.dead_letters()
        assert letter.is_parked
        assert await child.lines() == []
        await store.actors.give_up(child.id)
        await settle(runtime)
        assert await behind.result() == 1
        assert await store.actors.dead_letters() == []


async def test_a_retry_sets_a_parked_actor_going_with_its_steps_read_back(store):
    is_down = [True]

    @step
    async def ship() -> str:
        if is_down:
            raise ConnectionError("down")
        return "shipped"

    class Order(Base):
        @handler
        async def place(self) -> str:
            await do("charge")
            await sleep(DAY)
            return await ship()

    async with running(store, Order) as runtime:
        call = await Order.ref(runtime, "1").place.send()
        await runtime.advance_clock(2 * DAY)
        is_down.clear()
        assert await store.actors.retry(*await store.actors.dead_letters())
        await settle(runtime)
        assert await call.result() == "shipped"
    assert effects == ["charge"]


async def test_a_call_that_comes_back_to_a_handler_which_waits_is_a_deadlock(store):
    class Ping(Base):
        @handler
        async def start(self) -> str:
            return await Pong.ref(self, "1").later()

    class Pong(Base):
        @handler
        async def later(self) -> str:
            await sleep(DAY)
            try:
                await Ping.ref(self, "1").note("back")
            except DeadlockError as error:
                return str(error)
            return "no deadlock"

    async with running(store, Ping, Pong) as runtime:
        call = await Ping.ref(runtime, "1").start.send()
        await runtime.advance_clock(2 * DAY)
        assert await call.result() == "These actors wait on each other: ping/1 -> pong/1 -> ping/1"


@pytest.mark.parametrize("in_team", [False, True])
async def test_an_agent_in_an_actor_waits_for_approval(store, in_team):
    model = scripted(tool_call("refund", cents=900), "Done.")

    class Desk(Base):
        def __init__(self):
            tool = FunctionTool(self.refund, "Refund.", needs_approval=True)
            agent = AssistantAgent("clerk", model, tools=[tool], reflect_on_tool_use=True)
            self.agent = RoundRobinGroupChat([agent], max_turns=1) if in_team else agent

        async def refund(self, cents: int) -> str:
            self.state.lines.append(f"refunded {cents}")
            effects.append(cents)
            return "ok"

        @handler
        async def chat(self, text: str) -> str:
            return (await self.agent.run(task=text)).messages[-1].to_text()

    async with running(store, Desk) as runtime:
        call = await Desk.ref(runtime, "1").chat.send("Refund me")
        await settle(runtime)
    async with running(store, Desk) as runtime:
        desk, [asked] = Desk.ref(runtime, "1"), await store.actors.asks()
        assert (asked.actor, asked.ask.tool, asked.ask.arguments) == (desk.id, "refund", {"cents": 900})
        with pytest.raises(ValueError, match="True or False"):
            await runtime.answer(desk.id, asked.id, "yes")
        await runtime.answer(desk.id, asked.id, Approval(True, arguments={"cents": 500}))
        with pytest.raises((AlreadyAnsweredError, NotWaitingError)):
            await runtime.answer(desk.id, asked.id, False)
        assert await desk.chat.attach(call.id).result() == "Done."
        assert (await desk.lines(), effects) == (["refunded 500"], [500])
        assert str((await store.actors.read(desk.id)).state).count("Refund me") == 1 + in_team


@pytest.mark.parametrize("ending", ["cancel", "give_up", "answer"])
@pytest.mark.parametrize("in_team", [False, True])
async def test_a_held_agent_remembers_its_calls_however_its_wait_ends(store, in_team, ending):
    async def refund() -> str:
        effects.append("refund")
        return "REFUNDED"

    async def close() -> str:
        return "closed"

    both = tool_call("refund")
    both.content += tool_call("close").content

    class Desk(Base):
        def __init__(self):
            tools = [refund, FunctionTool(close, "Close.", needs_approval=True)]
            self._clerk = clerk = AssistantAgent("clerk", scripted(both), tools=tools)
            if in_team:
                self._clerk = RoundRobinGroupChat([clerk], max_turns=1)

        @handler
        async def chat(self) -> None:
            self.state.lines.append("asked")
            try:
                await self._clerk.run(task="Refund order 7")
            finally:
                self.state.lines.append("ended")

    async def results_kept():
        return str((await store.actors.read(desk.id)).state).count("'call_id': 'call-refund'")

    async with running(store, Desk) as runtime:
        call = await (desk := Desk.ref(runtime, "1")).chat.send()
        await settle(runtime)
        assert await results_kept() == 0
    async with running(store, Desk) as runtime:
        desk, [asked] = Desk.ref(runtime, "1"), await store.actors.asks()
        match ending:
            case "cancel":
                await runtime.cancel(desk.id)
            case "give_up":
                await store.actors.give_up(desk.id)
            case "answer":
                await runtime.answer(desk.id, asked.id, True)
        with suppress(Exception):
            await desk.chat.attach(call.id).result()
        await desk.note("next")
        assert await desk.lines() == ["asked", *["ended"] * (ending == "answer"), "next"]
        # A team that finishes its turn has the result in its thread too, and in its summary.
        assert (await results_kept(), effects) == (3 if in_team and ending == "answer" else 1, ["refund"])


@pytest.mark.slow
async def test_signals_and_cancels_for_nobody_are_refused(store):
    async with running(store, Claim) as runtime:
        claim = Claim.ref(runtime, "1")
        with pytest.raises(NotWaitingError, match="no state and no mail"):
            await runtime.signal(claim.id, "document")
        with pytest.raises(NotWaitingError, match="no message to cancel"):
            await runtime.cancel(claim.id)
        assert await store.actors.summaries() == []
        await claim.note("born")
        await asyncio.gather(*(runtime.signal(claim.id, "document", n) for n in [0]))
        await asyncio.gather(*(runtime.signal(claim.id, "noise") for _ in range(999)))
        with pytest.raises(ConversationError, match="1,000 signals"):
            await runtime.signal(claim.id, "noise")
        assert await claim.submit() == "pay 0"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_routed_agent_waits_in_a_task_group(backend, tmp_path):
    from greenroom import open_store

    class Both(RoutedAgent):
        durable = True

        @message_handler
        async def on_start(self, message: str, ctx: MessageContext) -> None:
            async def wait(name):
                await do(await wait_for(name))

            timer = self.send_later(600, "again")
            async with anyio.create_task_group() as group:
                for name in "ab":
                    group.start_soon(wait, name)
            timer.cancel()

    async def main():
        async with open_store(tmp_path / "a.db") as store, LocalRuntime(store=store) as runtime:
            await Both.register(runtime, "both", Both)
            await runtime.schedule("start", "go", id := AgentId("both", "1"), after=0)
            async with watch(runtime) as watched:
                for name in "ba":
                    await watched.settle()
                    await runtime.signal(id, name, name)
            assert (await store.actors.read(id)).schedules == []

    effects.clear()
    anyio.run(main, backend=backend)
    assert effects == ["b", "a"]

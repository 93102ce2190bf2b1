"""A race between waits has the same winner in a turn as in a handler, whether or not a worker is up."""

import asyncio
import gc
from contextlib import suppress

import pytest

from greenroom import (
    Actor,
    AssistantAgent,
    Conversation,
    RoundRobinGroupChat,
    handler,
    sleep,
    step,
    wait_for,
    wait_for_approval,
    workflow,
)
from greenroom.state import AlreadyAnsweredError, NotWaitingError, UnknownConversationError
from greenroom.teams import TeamHost, replay
from greenroom.testing import scripted, tool_call
from support.virtual import run, running


async def first(**waits):
    tasks = {asyncio.ensure_future(wait): name for name, wait in waits.items()}
    done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return tasks[winner := done.pop()], winner.result()


async def within(seconds, wait):
    with suppress(TimeoutError):
        return await wait("word", timeout=seconds)
    return "too late"


@step
async def slow() -> None:
    await asyncio.sleep(20)


async def collect():
    heard = []
    while "end" not in heard:
        heard.append((await first(item=wait_for("item"), note=wait_for("note")))[1])
    return " ".join(heard)


async def beside_a_step():
    return (await asyncio.gather(slow(), within(10, wait_for)))[1]


async def approved():
    return str(bool(await within(10, wait_for_approval) != "too late"))


async def winner(**waits):
    return (await first(**waits))[0]


def team_for(flow):
    @workflow
    async def work() -> str:
        """Do the work."""
        return await flow()

    return RoundRobinGroupChat([AssistantAgent("a", scripted(tool_call("work")), tools=[work])], max_turns=1)


class InActor:
    def __init__(self, flow):
        class Worker(Actor):
            @handler
            async def work(self) -> str:
                return await flow()

        self._class = Worker

    async def join(self, runtime, *, is_worker):
        self._runtime, self._ref = runtime, self._class.ref(runtime, "1", type="worker")
        if is_worker:
            await self._class.register(runtime, "worker")

    async def start(self):
        self._call = (await self._ref.work.send()).id

    async def signal(self, name, value):
        await self._runtime.signal(self._ref.id, name, value)

    async def asks(self):
        return {each.ask.prompt: each.id for each in await self._runtime.store.actors.asks(self._ref.id)}

    async def answer(self, ask):
        await self._runtime.answer(self._ref.id, ask, True)

    async def result(self):
        return await self._ref.work.attach(self._call).result()


class InTurn:
    def __init__(self, flow):
        self._flow = flow

    async def join(self, runtime, *, is_worker):
        teams = {"team": lambda: team_for(self._flow)}
        self._host = await (TeamHost.register(runtime, teams) if is_worker else TeamHost.client(runtime))

    async def start(self):
        await self._host.send("1", "Go")

    async def signal(self, name, value):
        await self._host.signal("1", name, value)

    async def asks(self):
        return {each.prompt: each.id for each in (await self._host.get("1")).waiting}

    async def answer(self, ask):
        await self._host.answer("1", ask, True)

    async def result(self):
        assert (await self._host.wait("1")).status == "idle"
        recording = await self._host.store.read("1")
        await replay(team_for(self._flow), recording)
        return recording.transcript[-1].message["content"]


def outcome(place, is_up, *news):
    """Each piece of news comes a second after the last. It is a signal, or the prompt that gets a yes."""

    async def tell(asks):
        async def send(delay, each):
            await asyncio.sleep(delay)
            with suppress(NotWaitingError, UnknownConversationError):  # the race is over
                await (place.answer(asks[each]) if isinstance(each, str) else place.signal(*each))

        await asyncio.gather(*(send(delay, each) for delay, each in enumerate(news)))
        await asyncio.sleep(60)

    async def program(store):
        async with running(store) as runtime:
            await place.join(runtime, is_worker=True)
            await place.start()
            await asyncio.sleep(1)
            asks = await place.asks()
            if is_up:
                await tell(asks)
        async with running(store) as runtime:
            await place.join(runtime, is_worker=False)
            if not is_up:
                await tell(asks)
        async with running(store) as runtime:
            await place.join(runtime, is_worker=True)
            return await place.result()

    return run(program)


ITEMS = [("item", "i1"), ("note", "n1"), ("item", "i2"), ("note", "n2"), ("item", "end")]
WORD = ("word", "in time")


@pytest.mark.parametrize("is_up", [True, False], ids=["up", "down"])
@pytest.mark.parametrize("place", [InActor, InTurn])
@pytest.mark.parametrize(
    ("flow", "news", "expected"),
    [
        (collect, ITEMS, "i1 n1 i2 n2 end"),
        (lambda: within(10, wait_for), [WORD], "in time"),
        (lambda: within(2.5, wait_for), [("other", 1), ("other", 2), ("other", 3), WORD], "too late"),
        (approved, ["word"], "True"),
        (lambda: winner(long=sleep(30), short=sleep(20)), [], "short"),
        (lambda: winner(timer=sleep(20), word=wait_for("word")), [WORD], "word"),
        (lambda: winner(ann=wait_for_approval("Ann"), bob=wait_for_approval("Bob")), ["Bob", "Ann"], "bob"),
        (lambda: winner(ann=wait_for_approval("Ann"), word=wait_for("word")), [WORD, "Ann"], "word"),
    ],
    ids=["loop", "signal", "late", "answer", "sleeps", "timer", "answers", "mixed"],
)
def test_what_came_first_wins_and_a_loser_keeps_its_signal(place, is_up, flow, news, expected):
    assert outcome(place(flow), is_up, *news) == expected


@pytest.mark.parametrize("place", [InActor, InTurn])
@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (beside_a_step, "in time"),
        (lambda: winner(step=slow(), word=wait_for("word")), "word"),
        (lambda: winner(step=slow(), timer=sleep(5)), "timer"),
    ],
    ids=["gather", "signal", "sleep"],
)
def test_a_wait_ends_while_a_step_runs_beside_it(place, flow, expected):
    assert outcome(place(flow), True, WORD) == expected


def test_with_no_host_up_an_answer_that_is_too_late_is_refused():
    with pytest.raises(AlreadyAnsweredError, match="has expired"):
        outcome(InTurn(lambda: within(1.5, wait_for_approval)), False, ("other", 1), ("other", 2), "word")


def test_signals_wait_for_a_conversation_that_you_run_and_its_race_logs_no_error():
    async def careless():
        tasks = [asyncio.ensure_future(wait_for(name)) for name in ("item", "note")]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in filter(lambda task: not task.done(), tasks):
            task.cancel()
        return "" if any(task.done() and not task.cancelled() for task in tasks) else "nothing"

    async def both():
        return await careless() + await collect()

    async def program(store):
        asyncio.get_running_loop().set_exception_handler(lambda _, about: problems.append(about))
        async with Conversation(team_for(both), store, "1") as chat:
            await chat.run(task="Go")
            for signal in ("note", "first"), *ITEMS:
                await chat.signal(*signal)
            assert (chat.status, chat.waiting) == ("running", [])
            said = (await chat.resume()).messages[-1].content
        del chat
        gc.collect()
        return said

    problems = []
    assert (run(program), problems) == ("i1 n1 i2 n2 end", [])

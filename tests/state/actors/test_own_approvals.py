"""`wait_for_approval`, with which plain code asks a person."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from greenroom import (
    Actor,
    Approval,
    AssistantAgent,
    Cancelled,
    LocalRuntime,
    RoundRobinGroupChat,
    handler,
    open_store,
    sleep,
    wait_for,
    wait_for_approval,
    workflow,
)
from greenroom.state import DivergenceError
from greenroom.teams import Conversation, replay
from greenroom.testing import crash_test, scripted, tool_call

pytestmark = pytest.mark.anyio
DAY = timedelta(days=1)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Expense(Actor):
    amount = 900

    @handler
    async def submit(self) -> str:
        asking = asyncio.ensure_future(wait_for_approval(f"Pay {self.amount}?", timeout=3 * DAY))
        done, _ = await asyncio.wait(
            [asking, asyncio.ensure_future(sleep(DAY))], return_when="FIRST_COMPLETED"
        )
        try:
            answer = await asking
        except (TimeoutError, Cancelled) as error:
            return type(error).__name__
        await sleep(1)  # so that the answer is read back too
        return f"{bool(answer)} by {answer.by}, {'prompt' if asking in done else 'late'}"


async def asked(runtime):
    await Expense.register(runtime, "expense")
    call = await Expense.ref(runtime, "1").submit.send()
    await runtime.advance_clock(0)
    [ask] = await runtime.store.actors.asks()
    assert (ask.ask.kind, ask.ask.prompt, ask.ask.tool) == ("approval", "Pay 900?", None)
    return call, ask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("days", "answer", "result"),
    [
        (0, Approval(False, by="ann"), "False by ann, prompt"),
        (2, True, "True by None, late"),
        (4, None, "TimeoutError"),
    ],
)
async def test_an_actor_gets_the_answer_or_a_timeout_whatever_crashes(days, answer, result):
    async def scenario(runtime):
        call, ask = await asked(runtime)
        await runtime.advance_clock(days * DAY)
        if answer is not None:
            await runtime.answer(ask.actor, ask.id, answer)
        await runtime.advance_clock(2)
        assert await call.result() == result

    assert await crash_test(scenario) > 2


async def test_a_yes_is_for_the_question_that_was_asked(monkeypatch):
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        call, ask = await asked(runtime)
        with pytest.raises(ValueError, match="no arguments to edit"):
            await runtime.answer(ask.actor, ask.id, Approval(True, arguments={"amount": 1}))
        monkeypatch.setattr(Expense, "amount", 9_000)
        await runtime.answer(ask.actor, ask.id, True)
        with pytest.raises(DivergenceError):
            await call.result()


async def test_a_workflow_in_a_conversation_asks_too():
    @workflow
    async def refund() -> str:
        """Refunds the order."""
        return f"approved by {(await wait_for_approval('Refund it?')).by}"

    def team():
        clerk = AssistantAgent("clerk", scripted(tool_call("refund")), tools=[refund])
        return RoundRobinGroupChat([clerk], max_turns=1)

    async with open_store(":memory:") as store:
        async with Conversation(team(), store, "t") as chat:
            await chat.run(task="Refund me")
            [ask] = chat.waiting
            await chat.answer(ask.id, Approval(True, by="ann"))
            assert (await chat.resume()).messages[-1].to_text() == "approved by ann"
        assert (await replay(team(), await store.read("t"))).turns == 1


async def test_a_crash_test_takes_a_state_that_keeps_the_id_of_a_call():
    @dataclass
    class Calls:
        ids: list[str] = field(default_factory=list)

    class Desk(Actor[Calls]):
        @handler
        async def submit(self) -> None:
            self.state.ids += [(await self.review.send()).id, "0" * 32]

        @handler
        async def review(self) -> None:
            pass

    async def scenario(runtime):
        await Desk.register(runtime, "desk")
        await Desk.ref(runtime, "1").submit()

    assert await crash_test(scenario) > 2


@workflow
async def refund() -> str:
    waits = [asyncio.ensure_future(each) for each in (wait_for_approval("Refund?"), wait_for("withdrawn"))]
    done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return "refunded" if waits[0] in done and waits[0].result() else "withdrawn"


RACES = [
    (["signal"], "withdrawn"),
    (["answer"], "refunded"),
    (["signal", "answer"], "withdrawn"),
    (["answer", "signal"], "refunded"),
]


@pytest.mark.parametrize(("events", "result"), RACES)
async def test_in_a_conversation_the_first_of_an_approval_and_a_signal_wins(events, result):
    def team():
        clerk = AssistantAgent("clerk", scripted(tool_call("refund")), tools=[refund])
        return RoundRobinGroupChat([clerk], max_turns=1)

    async with open_store(":memory:") as store:
        async with Conversation(team(), store, "c") as chat:
            await chat.run(task="Refund me")
            [ask] = [each for each in chat.waiting if each.kind == "approval"]
            for event in events:
                await (chat.signal("withdrawn") if event == "signal" else chat.answer(ask.id, True))
            assert [each.to_text() for each in (await chat.resume()).messages[-1:]] == [result]
            assert (chat.status, chat.waiting) == ("idle", [])
        await replay(team(), await store.read("c"))


class Refund(Actor):
    @handler
    async def decide(self) -> str:
        outcome = await refund()
        await sleep(1)  # so that the race is read back too
        return outcome


@pytest.mark.parametrize(("events", "result"), RACES)
async def test_an_actor_whose_worker_was_down_decides_that_race_alike(events, result):
    async with open_store(":memory:") as store:
        async with LocalRuntime(store=store) as runtime:
            await Refund.register(runtime, "refund")
            await Refund.ref(runtime, "r").decide.send()
            await runtime.advance_clock(0)
        actors, [ask] = store.actors, await store.actors.asks()
        for event in events:
            await (
                actors.signal(ask.actor, "withdrawn")
                if event == "signal"
                else actors.answer(ask.actor, ask.id, True)
            )
        async with LocalRuntime(store=store) as runtime:
            await Refund.register(runtime, "refund")
            await runtime.advance_clock(2)
        assert [each.reply.data for each in (await actors.read(ask.actor)).messages if each.reply] == [result]

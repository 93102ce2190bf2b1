"""Retries, keys and unknown outcomes, and the crash test that shows whether they are needed."""

import asyncio
from datetime import timedelta

import anyio
import pytest

from greenroom import (
    Actor,
    AgentId,
    AssistantAgent,
    Conversation,
    LocalRuntime,
    RetryPolicy,
    RoundRobinGroupChat,
    handler,
    idempotency_key,
    open_store,
    sleep,
    step,
    wait_for,
    workflow,
)
from greenroom.agents.tools import FunctionTool
from greenroom.state import UnknownOutcomeError
from greenroom.teams import TeamHost, replay
from greenroom.testing import crash_test, scripted, tool_call
from support.stores import until

pytestmark = pytest.mark.anyio

AT_ONCE = RetryPolicy(times=2, delay=0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Bank:
    """`fates` says what becomes of each request: refused, carried out with no reply, or lost on its way."""

    def __init__(self, *fates):
        self.fates, self.keys, self.paid = list(fates), [], []

    async def pay(self, cents: int) -> str:
        self.keys.append(idempotency_key())
        fate = self.fates.pop(0) if self.fates else "paid"
        if fate == "refused":
            raise ConnectionError("503")
        if fate != "lost":
            self.paid.append(self.keys[-1])
        if fate != "paid":
            await anyio.sleep_forever()
        return "receipt"

    async def look_up(self, key):
        return "found" if key in self.paid else None


async def start(runtime, work):
    class Payer(Actor):
        @handler
        async def run(self) -> object:
            return await work()

    await Payer.register(runtime, "payer")
    return await Payer.ref(runtime, "1").run.send()


@pytest.fixture
async def runtime():
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        yield runtime


async def test_an_operator_sees_why_a_step_waits_to_be_tried_again_and_can_hurry_it(runtime):
    bank, actors = Bank("refused", "refused"), runtime.store.actors
    pay = step(retry=RetryPolicy(times=5, delay=3600))(bank.pay)
    call = await start(runtime, lambda: pay(cents=5))
    for tries in 1, 2:  # so one retry ends one sleep
        await runtime.advance_clock(0)
        [stuck] = await actors.summaries(status="stuck")
        assert (stuck.status, repr(stuck.error)) == ("retrying", "ConnectionError('503')")
        assert (stuck.step, len(bank.keys)) == ("pay", tries) and "'pay' again" in stuck.waiting[0].prompt
        assert await actors.retry(stuck.id)
    assert await call.result() == "receipt"


async def test_a_persons_word_for_a_result_must_fit_the_steps_type(runtime):
    @step(at_most_once=True, timeout=0.01)
    async def count() -> list[int]:
        await anyio.sleep_forever()

    call, prompts = await start(runtime, count), []
    for answer in True, "many", "[1, 2]":
        await runtime.advance_clock(0)
        [asked] = await runtime.store.actors.asks()
        prompts.append(asked.ask.prompt)
        await runtime.answer(asked.actor, asked.id, answer)
    assert await call.result() == [1, 2]
    assert ["does not fit" in each for each in prompts] == [False, True, True]


async def test_a_cancel_that_is_pending_ends_a_whole_gather_once(runtime):
    bank, has_begun, go = Bank(), anyio.Event(), anyio.Event()
    pay = step(bank.pay)

    async def work():
        has_begun.set()
        await go.wait()
        ends = await asyncio.gather(wait_for("a"), sleep(60), pay(1), wait_for("b"), return_exceptions=True)
        return [type(each).__name__ for each in ends], await pay(-1), await wait_for("again")

    async def has_heard():
        [driver] = runtime._durable.drivers.values()
        return driver.attempt.history.is_asked_to_cancel(driver.attempt.delivery.letter)

    call = await start(runtime, work)
    await has_begun.wait()
    await call.cancel()
    await until(has_heard)
    go.set()
    await runtime.advance_clock(0)
    await runtime.signal(AgentId("payer", "1"), "again", 7)
    assert await call.result() == (["Cancelled"] * 4, "receipt", 7) and len(bank.paid) == 1


async def test_every_try_has_one_key_and_a_long_delay_is_a_wait(runtime):
    bank = Bank("refused", "refused")
    pay = step(retry=RetryPolicy(times=5, delay=3600))(bank.pay)
    call = await start(runtime, lambda: pay(cents=5))
    await runtime.advance_clock(60)
    assert (len(bank.keys), runtime.stats().running) == (1, 0)
    await runtime.advance_clock(timedelta(days=1))
    assert (await call.result(), len(bank.keys), len(set(bank.keys))) == ("receipt", 3, 1)


async def test_a_policy_that_names_errors_retries_no_other(runtime):
    bank = Bank("refused")
    pay = step(retry=RetryPolicy(delay=0, errors=(KeyError,)))(bank.pay)
    with pytest.raises(ConnectionError):
        await (await start(runtime, lambda: pay(5))).result()
    assert len(bank.keys) == 1


async def test_a_loop_of_the_users_own_keeps_the_key_until_a_success(runtime):
    bank = Bank("refused", "refused")

    async def work():
        for _ in range(3):
            try:
                await step("pay", bank.pay, cents=5)
                break
            except ConnectionError:
                continue
        await asyncio.gather(step("pay", bank.pay, cents=5), step("pay", bank.pay, cents=5))

    await (await start(runtime, work)).result()
    assert (len(set(bank.keys[:3])), len(set(bank.keys))) == (1, 3)


async def test_a_step_within_one_that_is_tried_again_keeps_its_key(runtime):
    bank = Bank("paid", "refused")

    @step(retry=AT_ONCE)
    async def pay_both():
        return [await step("pay", bank.pay, cents) for cents in (1, 2)]

    await (await start(runtime, pay_both)).result()
    assert bank.keys[:2] == bank.keys[2:]


async def test_a_key_of_the_users_own_overrules_all_others(runtime):
    bank = Bank()
    pay = step(key=lambda cents: f"order-{cents}")(bank.pay)
    await (await start(runtime, lambda: pay(5))).result()
    await pay(6)
    assert bank.keys == ["order-5", "order-6"]


@pytest.mark.parametrize(
    ("fate", "retry", "result", "requests"),
    [("unanswered", AT_ONCE, "found", 1), ("unanswered", None, "found", 1), ("lost", AT_ONCE, "receipt", 2)],
)
async def test_reconcile_settles_a_timeout_before_any_new_try(runtime, fate, retry, result, requests):
    bank = Bank(fate)
    pay = step(retry=retry, timeout=0.01, reconcile=bank.look_up)(bank.pay)
    assert await (await start(runtime, lambda: pay(5))).result() == result
    assert (len(bank.keys), len(bank.paid)) == (requests, 1)


@pytest.mark.parametrize(("reconciles", "words"), [(False, "outcome is unknown"), (True, "had no effect")])
async def test_a_timeout_with_no_try_left_says_what_is_known(runtime, reconciles, words):
    bank = Bank("lost")
    pay = step(timeout=0.01, reconcile=bank.look_up if reconciles else None)(bank.pay)
    with pytest.raises(TimeoutError, match=words) as raised:
        await (await start(runtime, lambda: pay(5))).result()
    assert isinstance(raised.value, UnknownOutcomeError) is not reconciles


@pytest.mark.parametrize(
    ("answer", "result", "requests"), [("by phone", "by phone", 1), (False, "receipt", 2)]
)
async def test_a_person_settles_what_may_happen_at_most_once(runtime, answer, result, requests):
    bank = Bank("lost")
    pay = step(timeout=0.01, retry=AT_ONCE, at_most_once=True)(bank.pay)
    call = await start(runtime, lambda: pay(5))
    await runtime.advance_clock(0)
    [asked] = await runtime.store.actors.asks()
    assert (asked.ask.kind, len(bank.keys)) == ("outcome", 1)
    await runtime.answer(asked.actor, asked.id, answer)
    assert (await call.result(), len(bank.keys), len(set(bank.keys))) == (result, requests, 1)


async def test_a_yes_is_not_taken_for_a_steps_text(runtime):
    pay = step(timeout=0.01, at_most_once=True)(Bank("lost").pay)
    call = await start(runtime, lambda: pay(5))
    for answer in True, "by phone":
        await runtime.advance_clock(0)
        [asked] = await runtime.store.actors.asks()
        await runtime.answer(asked.actor, asked.id, answer)
    assert "Answer with the result itself" in asked.ask.prompt and await call.result() == "by phone"


def team_with(tool, name):
    return RoundRobinGroupChat([AssistantAgent("clerk", scripted(name), tools=[tool])], max_turns=1)


async def test_a_tool_takes_the_options_of_a_step_and_replays(runtime):
    bank = Bank("refused", "unanswered")

    def team():
        tool = FunctionTool(bank.pay, "Pay.", retry=AT_ONCE, timeout=0.01, reconcile=bank.look_up)
        return team_with(tool, tool_call("pay", cents=5))

    async with Conversation(team(), runtime.store, "c") as chat:
        assert (await chat.run(task="Pay")).messages[-1].to_text() == "found"
    await replay(team(), await runtime.store.read("c"))
    assert (len(bank.keys), len(set(bank.keys)), len(bank.paid)) == (2, 1, 1)


@pytest.mark.parametrize("winner", ["signal", "clock"])
async def test_a_hosted_conversation_goes_on_when_the_first_of_its_waits_ends(runtime, winner):
    @workflow
    async def track() -> str:
        """Wait for news of the parcel."""
        waits = {
            asyncio.ensure_future(wait_for("lost")): "signal",
            asyncio.ensure_future(sleep(86_400)): "clock",
        }
        done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        return waits[done.pop()]

    host = await TeamHost.register(runtime, {"post": lambda: team_with(track, tool_call("track"))})
    await host.send("c", "Where is it?")
    assert len((await host.wait("c")).waiting) == 2
    await (host.signal("c", "lost") if winner == "signal" else runtime.advance_clock(90_000))
    assert (await host.wait("c")).status == "idle"
    recording = await runtime.store.read("c")
    assert recording.transcript[-1].message["content"] == winner
    await replay(team_with(track, tool_call("track")), recording)


def payment(*, reconciles):
    async def scenario(runtime):
        bank = Bank()
        pay = step(reconcile=bank.look_up if reconciles else None)(bank.pay)

        async def work():
            await sleep(3600)
            await pay(5)

        call = await start(runtime, work)
        await runtime.advance_clock(7200)
        await call.result()
        return {"payments": len(bank.paid)}

    return scenario


@pytest.mark.slow
async def test_a_crash_test_names_the_commit_after_which_a_payment_is_repeated():
    with pytest.raises(AssertionError, match=r"commit \d \(payer/1: the result of 'pay'\).*payments"):
        await crash_test(payment(reconciles=False))
    assert await crash_test(payment(reconciles=True)) >= 5

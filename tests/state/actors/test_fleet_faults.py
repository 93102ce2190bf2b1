"""Operators who race each other, what an erasure leaves, and damage to one actor's rows."""

import asyncio
from dataclasses import dataclass
from itertools import count

import pytest

from greenroom import (
    Actor,
    Approval,
    AssistantAgent,
    Cancelled,
    Limit,
    LocalRuntime,
    handler,
    open_store,
    sleep,
    step,
    wait_for,
    wait_for_approval,
)
from greenroom.runtime import AgentId
from greenroom.state import AlreadyAnsweredError, NotWaitingError, UnknownConversationError
from greenroom.state.stores import _actor_search
from greenroom.teams import Conversation, RoundRobinGroupChat
from greenroom.testing import scripted
from support.cluster import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def runtime(store):
    async with LocalRuntime(store=store, shutdown_timeout=0) as runtime:
        await Claim.register(runtime, "claim")
        await Doctor.register(runtime, "doctor")
        yield runtime


@step(limit=Limit("crm", per_minute=50, per=lambda owner: owner))
async def upload(owner: str) -> None:
    pass


@step
async def pay() -> None:
    raise ConnectionError("The bank is down.")


class Doctor(Actor):
    @handler
    async def examine(self) -> str:
        return await wait_for("result")


@dataclass
class ClaimState:
    owner: str = ""


class Claim(Actor[ClaimState]):
    indexed = ("owner",)

    @handler
    async def open(self, owner: str) -> None:
        self.state.owner = owner
        await upload(owner)

    @handler
    async def ask(self) -> str:
        return (await wait_for_approval("Pay?")).by

    @handler
    async def refer(self) -> str:
        return await Doctor.ref(self.runtime, "d").examine()

    @handler
    async def fail(self, after_a_wait: bool) -> None:
        if after_a_wait:
            await sleep(1)
        await pay()


async def test_of_answers_that_come_at_once_only_the_one_that_counts_is_accepted(store, runtime):
    for answer in store.actors.answer, runtime.answer:
        call = await Claim.ref(runtime, "c").ask.send()
        await runtime.advance_clock(0)
        [ask] = await store.actors.asks()
        people = ["ann", "bob", "cy", "di"]
        errors = await asyncio.gather(
            *(answer(ask.actor, ask.id, Approval(by == "bob", by=by)) for by in people),
            return_exceptions=True,
        )
        assert [by for by, error in zip(people, errors, strict=True) if not error] == [await call.result()]
        assert all(isinstance(error, AlreadyAnsweredError | NotWaitingError | None) for error in errors)


async def test_a_reply_to_an_erased_actor_is_not_kept(store, runtime):
    claim = Claim.ref(runtime, "c")
    await claim.open("ann")
    await claim.refer.send()
    await runtime.advance_clock(0)
    assert await store.delete_owned("ann") == ["claim/c"]
    await runtime.signal(AgentId("doctor", "d"), "result", "A broken leg")
    await runtime.advance_clock(0)
    actor = await store.actors.read(claim.id)
    assert (actor.summary, actor.messages) == (None, [])


async def test_an_erased_owner_is_named_in_no_limit(store, runtime):
    async def has_ended():
        return not any(use.holders for use in await store.limits())

    for owner in "ann", "bob":
        await Claim.ref(runtime, owner).open(owner)
    await eventually(has_ended, 30)
    await store.delete_owned("ann")
    assert [(use.per, use.started) for use in await store.limits()] == [("bob", 1)]


async def test_the_summary_of_an_idle_actor_ends_no_later_message(store, runtime):
    claim = Claim.ref(runtime, "c")
    await claim.open("ann")
    [idle] = await store.actors.summaries(status="idle")
    await claim.ask.send()
    await runtime.advance_clock(0)
    for action in store.actors.cancel, store.actors.give_up:
        with pytest.raises(NotWaitingError, match="had no message"):
            await action(idle)


@pytest.mark.parametrize(
    "rows",
    [
        "mail SET data = $1 WHERE name = '~pause'",
        "records SET data = $1 WHERE part = 'dead'",
        "records SET data = $1 WHERE part <> 'dead'",
    ],
)
async def test_damaged_rows_hide_no_other_actor(store, runtime, rows):
    for whose in "bad", "good":
        await Claim.ref(runtime, f"{whose}-asks").ask.send()
        await Claim.ref(runtime, f"{whose}-dead").fail.send(False)
        await Claim.ref(runtime, f"{whose}-parked").fail.send(True)
    await runtime.advance_clock(2)
    await store._database.write((f"UPDATE greenroom_durable_{rows} AND actor LIKE '%.bad-%'", b"\x92\x01"))

    found = await store.actors.summaries()
    assert [each.status for each in found] == ["waiting", "dead", "parked"] * 2
    assert [each.step for each in found[3:]] == [None, "pay", "pay"]
    assert len(await store.actors.dead_letters()) == 4
    assert await store.actors.dead_letters(limit=0) == []
    assert "good-asks" in [ask.actor.key for ask in await store.actors.asks()]
    actors = [await store.actors.read(each.id) for each in found[:3]]
    errors = [str(each.error) for actor in actors for each in (actor.summary, *actor.messages)]
    assert "Its record in the store is damaged" in errors


async def test_a_retry_does_not_bring_back_what_is_erased_meanwhile(store, runtime):
    claims = [Claim.ref(runtime, f"c{number}") for number in range(5)]
    for claim in claims:
        await claim.fail.send(False)
    await runtime.advance_clock(0)
    await runtime.stop()
    for claim in claims:
        await asyncio.gather(store.actors.delete(claim.id), store.actors.retry(claim.id))
    assert await store.actors.summaries() == []


async def test_a_label_does_not_outlast_a_conversation_that_is_erased_meanwhile(store):
    async def keep_labelling(name):
        with pytest.raises(UnknownConversationError):
            for number in count():
                await store.label("chat", {f"{name}{number % 20}": "ann"})

    for _ in range(5):
        async with Conversation(
            RoundRobinGroupChat([AssistantAgent("clerk", scripted("Hi"))], max_turns=1), store, "chat"
        ) as chat:
            await chat.run(task="Hello")
        await asyncio.gather(*map(keep_labelling, "abc"), store.delete("chat"))
        assert await store.labels("chat") == {}


async def test_a_signal_that_no_worker_has_taken_is_not_counted_as_a_message(store, runtime):
    await (claim := Claim.ref(runtime, "c")).open("ann")
    await runtime.stop()
    await store.actors.signal(claim.id, "document")
    assert await store.actors.counts() == await store.actors.summaries(status="queued") == []


async def test_an_actor_that_moves_on_as_it_is_listed_leaves_its_place_to_the_next(
    store, runtime, monkeypatch
):
    for key in "abc":
        await Claim.ref(runtime, key).fail.send(True)
    await runtime.advance_clock(2)

    async def then_it_moves_on(*args):
        monkeypatch.undo()
        found = await _actor_search.actor_rows(*args)
        await store.actors.give_up(AgentId("claim", "a"))
        await runtime.advance_clock(0)
        return found

    monkeypatch.setattr(_actor_search, "actor_rows", then_it_moves_on)
    found = await store.actors.summaries(status="stuck", limit=2)
    assert [(each.id.key, str(each.error)) for each in found] == [(key, "The bank is down.") for key in "bc"]


@pytest.mark.parametrize("long_backlog", [2, 5_000])
async def test_a_short_backlog_and_a_long_one_are_listed_alike(store, runtime, monkeypatch, long_backlog):
    monkeypatch.setattr(_actor_search, "_LONG_BACKLOG", long_backlog)
    await Claim.ref(runtime, "asks").ask.send()
    await runtime.advance_clock(0)
    await runtime.stop()
    async with LocalRuntime(store=store) as client:
        for key in "c", "asks", "a", "b":
            await Claim.ref(client, key, type="claim").open.send("ann")
        await Doctor.ref(client, "d", type="doctor").examine.send()
    queued = await store.actors.summaries(status="queued")
    assert [str(each.id) for each in queued] == ["claim/a", "claim/b", "claim/c", "doctor/d"]
    assert await store.actors.summaries(type="claim", status="queued", after=queued[0].id) == queued[1:3]
    assert await store.actors.summaries(status="running") == []


async def test_a_repeat_of_a_call_that_was_cancelled_in_a_wait_hears_so_with_no_hint(monkeypatch):
    class Sleeper(Actor):
        @handler
        async def doze(self) -> None:
            await wait_for("never")

    async with open_store(":memory:") as store, LocalRuntime(store=store) as worker:
        await Sleeper.register(worker, "sleeper")
        call = await Sleeper.ref(worker, "1").doze.options(message_id="once").send()
        await worker.advance_clock(0)
        await call.cancel()
        await worker.advance_clock(0)
        monkeypatch.setattr("greenroom.runtime.durable._hints.Hints.send", lambda *_: None)
        async with LocalRuntime(store=store) as client:
            with pytest.raises(Cancelled):
                await Sleeper.ref(client, "1").doze.options(message_id="once")()

"""Operators who race each other, what an erasure leaves, and damage to one actor's rows."""

import asyncio
from dataclasses import dataclass

import pytest

from greenroom import Actor, Approval, Limit, LocalRuntime, handler, sleep, step, wait_for, wait_for_approval
from greenroom.runtime import AgentId
from greenroom.state import AlreadyAnsweredError, NotWaitingError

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

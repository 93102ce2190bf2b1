"""The claim example, with its days skipped."""

from datetime import timedelta

import pytest

from greenroom import LocalRuntime, open_store
from greenroom.testing import crash_test, scripted
from support.examples import load_example

claims = load_example("claims.py")
DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Outside:
    """Services that act once for each key."""

    def __init__(self):
        self.by_key, self.archive_is_down = {}, False

    async def post(self, request, key):
        if self.archive_is_down and request.startswith("file"):
            raise ConnectionError("The archive is down")
        self.by_key.setdefault(key, request)

    @property
    def done(self):
        return list(self.by_key.values())


@pytest.fixture
def outside(monkeypatch):
    monkeypatch.setattr(claims, "post", (outside := Outside()).post)
    return outside


@pytest.fixture
async def runtime():
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        yield runtime


async def submit(runtime, amount, verdict="COVERED"):
    await claims.register(runtime, scripted("A pipe burst.", verdict))
    claim = claims.Claim.ref(runtime, "1")
    call = await claim.submit.send("ann", "My kitchen is flooded.", amount)
    await runtime.advance_clock(0)
    return claim, call


async def assessed(runtime, amount):
    claim, call = await submit(runtime, amount)
    await runtime.signal(claim.id, "document", "scan")
    await runtime.advance_clock(20 * HOUR + timedelta(seconds=30))
    return claim, call


async def test_the_team_may_refuse_a_claim(runtime, outside):
    _, call = await submit(runtime, 500, "REFUSED")
    assert (await call.result(), outside.done) == ("refused", [])


async def test_with_no_document_it_reminds_after_two_days_and_lapses_after_three(runtime, outside):
    claim, call = await submit(runtime, 500)
    await runtime.advance_clock(47 * HOUR)
    assert outside.done == []
    await runtime.advance_clock(24 * HOUR)
    assert (await claim.status(), outside.done) == ("needs a document", ["remind ann"])
    await runtime.advance_clock(2 * HOUR)
    assert (await call.result(), outside.done) == ("lapsed", ["remind ann"])


@pytest.mark.slow
async def test_a_small_claim_is_paid_once_all_twenty_have_answered(runtime, outside):
    claim, call = await submit(runtime, 500)
    await runtime.signal(claim.id, "document", "scan")
    await runtime.advance_clock(19.5 * HOUR)
    assert (await claim.status(), outside.done) == ("being assessed", [])
    assert len(await runtime.store.actors.summaries(type="assessor")) == 20
    await runtime.advance_clock(HOUR)
    assert (await call.result(), outside.done) == ("paid 445", ["pay ann 445", "file ann scan"])


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(claims, "ASSESSORS", 2)


@pytest.mark.parametrize(
    ("answer", "result", "done"),
    [
        (True, "paid 4900", ["pay ann 4900", "file ann scan"]),
        (False, "declined", []),
    ],
)
async def test_a_large_claim_waits_for_a_manager(runtime, outside, few, answer, result, done):
    claim, call = await assessed(runtime, 5_000)
    [asked] = await runtime.store.actors.asks()
    assert asked.ask.prompt == "Pay 4900 to ann?"
    assert (await claim.status(), outside.done) == ("needs approval", [])
    await runtime.answer(claim.id, asked.id, answer)
    assert (await call.result(), outside.done) == (result, done)


async def test_a_claim_is_withdrawn_while_it_waits_for_a_manager(runtime, outside, few):
    _, call = await assessed(runtime, 5_000)
    await call.cancel()
    assert (await call.result(), outside.done, await runtime.store.actors.asks()) == ("withdrawn", [], [])


@pytest.mark.slow
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_the_payment_is_undone_if_the_claim_is_not_filed(runtime, outside, is_cancelled):
    outside.archive_is_down = True
    _, call = await assessed(runtime, 500)
    assert outside.done == ["pay ann 445"]
    await (call.cancel() if is_cancelled else runtime.advance_clock(DAY))
    assert (await call.result(), outside.done) == ("undone", ["pay ann 445", "take back ann 445"])


@pytest.mark.slow
async def test_a_crash_at_any_commit_changes_nothing(outside, few):
    async def scenario(runtime):
        outside.by_key.clear()
        outside.archive_is_down = True
        await claims.register(runtime, scripted(*["COVERED"] * 4))  # a call that a crash loses is made again
        claim = claims.Claim.ref(runtime, "1")
        call = await claim.submit.send("ann", "My kitchen is flooded.", 5_000)
        await runtime.advance_clock(2.5 * DAY)
        await runtime.signal(claim.id, "document", "scan")
        await runtime.advance_clock(DAY)
        [asked] = await runtime.store.actors.asks()
        await runtime.answer(claim.id, asked.id, True)
        await runtime.advance_clock(DAY)
        assert await call.result() == "undone"
        assert outside.done == ["remind ann", "pay ann 4900", "take back ann 4900"]

    assert await crash_test(scenario) > 20

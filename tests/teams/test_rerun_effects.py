"""A rerun never runs an effect, and what it leaves can never be carried on."""

from contextlib import nullcontext, suppress

import anyio
import httpx2
import pytest

from greenroom.runtime import AgentId, LocalRuntime, MessageContext, RoutedAgent, rpc
from greenroom.service import create_app
from greenroom.state import Recording, ReplayError, RerunError, StateError, open_store, step
from greenroom.teams import Conversation, RoundRobinGroupChat, check, replay, rerun
from support.desk import Custom, said
from support.office import KINDS, Pay, open_office

BANK = AgentId("bank", "one")


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "runs.db") as store:
        yield store


@pytest.fixture
async def office():
    async with open_office() as office:
        yield office


async def record(team, store, answer=True):
    async with Conversation(team, store, "t") as chat:
        await chat.run(task="Pay me")
        if chat.waiting and answer is not None:
            await chat.answer(chat.waiting[0].id, answer)
            await chat.resume()
    await anyio.wait_all_tasks_blocked()


async def ledger_of(office):
    await anyio.wait_all_tasks_blocked()  # a publish or a timer would have been handled by now
    return office.ledger


@pytest.mark.parametrize("kind", KINDS)
async def test_an_effect_on_record_is_read_back_and_any_other_ends_the_rerun(office, store, kind):
    await record(office.team(kind), store)
    assert await ledger_of(office) == [100]
    export = (await store.read("t")).export()

    office.wording = "Finished"
    result = await rerun(office.team(kind), store, "t")
    assert result.changes == []
    assert result.stop_reason.startswith("Maximum number of turns")

    office.amount = 999
    result = await rerun(office.team(kind), store, "t")
    [change] = result.changes
    assert (result.same, change.kind) == (False, "call")
    assert "100" in change.before and "999" in change.after
    assert await ledger_of(office) == [100]
    assert (await store.read("t")).export() == export


@pytest.mark.parametrize("kind", KINDS)
async def test_no_effect_runs_on_a_plain_state(office, kind):
    team = office.team(kind.replace("approved_tool", "tool").replace("approval", "team"))
    await team.run(task="Pay me")
    state = await team.save_state()
    assert await ledger_of(office) == [100]
    is_in_the_state = kind not in ("step", "send", "publish", "schedule")
    assert (await rerun(office.team(kind), state)).same == is_in_the_state
    office.amount = 999
    assert "999" in (await rerun(office.team(kind), state)).changes[0].after
    assert await ledger_of(office) == [100]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "approv" not in kind])
async def test_no_effect_runs_as_a_plain_state_is_replayed_up_to_the_turn(office, kind):
    team = office.team(kind)
    for _ in range(2):
        await team.run(task="Pay me")
    state = await team.save_state()
    unchecked = (await replay(office.team(kind), state)).unchecked
    with pytest.raises(ReplayError) if unchecked else nullcontext():
        assert (await rerun(office.team(kind), state, from_turn=2)).same
    assert await ledger_of(office) == [100, 100]


@pytest.mark.parametrize("kind", ["approved_tool", "nested_approval"])
@pytest.mark.parametrize("answer", [False, None])
@pytest.mark.parametrize("live_tools", [[], ["pay"]])
async def test_a_call_that_was_declined_or_still_waits_never_runs(office, store, kind, answer, live_tools):
    await record(office.team(kind), store, answer)
    result = await rerun(office.team(kind), store, "t", live_tools=live_tools)
    assert result.same
    assert ("declined" in result.messages[-1].to_text()) == (answer is False)

    unguarded = office.team("tool" if kind == "approved_tool" else "nested_team")
    await rerun(unguarded, store, "t", live_tools=live_tools)
    office.amount = 999
    assert not (await rerun(office.team(kind), store, "t", live_tools=live_tools)).same
    assert office.ledger == []


async def test_a_live_tool_runs_only_what_the_record_lacks_and_is_no_change(office, store):
    await record(office.team("tool"), store)
    assert (await rerun(office.team("tool"), store, "t", live_tools=["pay"])).same
    office.amount = 999
    result = await rerun(office.team("tool"), store, "t", live_tools=["pay"])
    assert (result.same, result.messages[-1].to_text(), office.ledger) == (True, "Done: Paid 999", [100, 999])
    with pytest.raises(TypeError, match="a list of names"):
        await rerun(office.team("tool"), store, "t", live_tools="payments")


async def test_an_effect_within_a_live_tool_is_not_live(office, store):
    async def quote(cents: int) -> str:
        """Only looks, or so its name says."""
        return await step("pay", office.pay, cents)

    def team():
        return RoundRobinGroupChat([office.caller("quote", tools=[quote])], max_turns=1)

    await record(team(), store)
    office.amount = 999
    [change] = (await rerun(team(), store, "t", live_tools=["quote"])).changes
    assert (change.after, office.ledger) == ("pay([999])", [100])


def alone(work):
    return RoundRobinGroupChat([Custom(work)], max_turns=1)


async def test_a_recorded_effect_is_given_once(office, store):
    async def pay_twice(_):
        for _ in range(2):
            await step("pay", office.pay, 100)

    await record(office.team("step"), store)
    [change] = (await rerun(alone(pay_twice), store, "t")).changes
    assert (change.cause, office.ledger) == ("custom makes a new call of pay", [100])


async def test_code_that_swallows_the_end_of_a_rerun_gets_no_further(office, store):
    async def insist(_):
        for _ in range(3):
            with suppress(BaseException):
                await step("pay", office.pay, office.amount)
                break

    await record(alone(insist), store)
    office.amount = 999
    result = await rerun(alone(insist), store, "t")
    assert (result.same, said(result.messages), office.ledger) == (False, [("user", "Pay me")], [100])


async def test_a_task_that_outlives_the_rerun_runs_no_effect(office, store):
    go, ended = anyio.Event(), []

    async def late():
        await go.wait()
        try:
            await step("pay", office.pay, 999)
        except BaseException as error:
            ended.append(type(error).__name__)

    async def leave_a_task(_):
        group.start_soon(late)

    await record(office.team("step"), store)
    async with anyio.create_task_group() as group:
        await rerun(alone(leave_a_task), store, "t")
        go.set()
    assert (ended, office.ledger) == (["ConversationError"], [100])


async def test_an_agent_cannot_open_a_conversation_of_its_own(office, store):
    async def delegate(_):
        async with Conversation(office.team("tool"), store, "inner") as chat:
            await chat.run(task="Pay me")

    await record(office.team("step"), store)
    assert not (await rerun(alone(delegate), store, "t")).same
    assert (office.ledger, len(await store.conversations())) == ([100], 1)


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_runtime_that_an_agent_makes_runs_no_effect(office, store, is_stored):
    class Teller(RoutedAgent):
        durable = is_stored

        @rpc
        async def pay(self, message: Pay, ctx: MessageContext) -> None:
            await step("pay", office.pay, message.cents)

        async def save_state(self):
            return {}

        async def load_state(self, state):
            pass

    async def work(_):
        async with LocalRuntime(store=store if is_stored else None) as runtime:
            await Teller.register(runtime, "bank", lambda: Teller("Pays."))
            await runtime.send_message(Pay(office.amount), BANK)

    await record(alone(work), store)
    assert (await rerun(alone(work), store, "t")).same != is_stored
    office.amount = 999
    assert not (await rerun(alone(work), store, "t")).same
    assert office.ledger == [100]


async def test_a_stored_rerun_can_be_read_and_never_carried_on(office, store):
    await record(office.team("tool"), store)
    office.amount = 999
    result = await rerun(team := office.team("tool"), store, "t")
    await store.add(result.recording)
    await store.add(Recording.from_export((await store.read("t-rerun")).export()), to="copy")
    for id in "t-rerun", "copy":
        stored = await store.read(id)
        assert (stored.rerun_of, stored.status, stored.waiting) == ("t", "idle", [])
        assert [shown.message for shown in stored.transcript] == [each.dump() for each in result.messages]
        for attempt in (
            Conversation(office.team("tool"), store, id).__aenter__(),
            store.fork(id, to="fork"),
            store.fork(id, 0, to="fork"),
            store.state_at(id),
            replay(office.team("tool"), store, id),
            rerun(office.team("tool"), store, id),
        ):
            with pytest.raises(RerunError, match="can only be viewed"):
                await attempt
        assert await check(office.team("tool"), stored) is None  # it is in the way of no deploy
        with pytest.raises(StateError):
            await team.load_state(stored.peek())
    await store.delete("copy")
    assert office.ledger == [100]


async def test_the_team_keeps_nothing_of_a_rerun(office, store):
    await record(office.team("tool"), store)
    before = await (team := office.team("tool")).save_state()
    await rerun(team, store, "t")
    assert await team.save_state() == before


@pytest.mark.parametrize("play", [replay, rerun])
async def test_a_team_in_an_open_conversation_is_refused(office, store, play):
    await record(team := office.team("tool"), store)
    export = (await store.read("t")).export()
    async with Conversation(team, store, "t"):
        with pytest.raises(RuntimeError, match="in an open conversation"):
            await play(team, store, "t")
    assert (await store.read("t")).export() == export


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_service_shows_a_stored_rerun_and_does_not_run_it(office, store, tmp_path):
    async with Conversation(office.team("tool"), store, "t", label="desk") as chat:
        await chat.run(task="Pay me")
    await store.add((await rerun(office.team("tool"), store, "t")).recording)
    export = (await store.read("t-rerun")).export()
    service = create_app({"desk": lambda: office.team("tool")}, store=str(tmp_path / "runs.db"))
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(service), base_url="http://localhost")
    async with service.lifespan(), client:
        assert (await client.post("/conversations/t-rerun/runs", json={"task": "Again"})).status_code == 409
        assert "Paid 100" in (await client.get("/conversations/t-rerun/events?follow=false")).text
    assert (office.ledger, (await store.read("t-rerun")).export()) == ([100], export)

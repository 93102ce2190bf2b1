"""A team changes under its open conversations."""

import pytest

from greenroom.agents.tools import FunctionTool
from greenroom.state import StateError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, SelectorGroupChat, Swarm, check, replay
from support.chat import Model, Talker, assistant, calls, said
from support.kinds import flow


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


def talkers(names, turns=1):
    return RoundRobinGroupChat([Talker(name) for name in names], max_turns=turns)


def desk(paid, *others, tool="refund", kind=RoundRobinGroupChat):
    async def refund(order: int) -> str:
        paid.append(order)
        return "Refunded"

    tools = [FunctionTool(refund, "Refund.", name=tool, needs_approval=True)]
    clerk = assistant("clerk", calls(("refund", {"order": 7})), tools=tools, handoffs=["user"])
    return kind([clerk, *(assistant(name, "Hello") for name in others)], max_turns=1)


def selector(members, **options):
    return SelectorGroupChat([*members, Talker("spare")], Model(), selector_func=lambda _: "clerk", **options)


def chain(members, **options):
    return flow(members, [(members[0].name, each.name) for each in members[1:]], **options)


@pytest.mark.parametrize("kind", [RoundRobinGroupChat, Swarm, selector, chain])
async def test_a_waiting_ticket_carries_on_with_a_new_member(store, kind):
    paid = []
    async with Conversation(desk(paid, kind=kind), store, "c") as chat:
        await chat.run(task="Refund 7")
    assert await check(desk(paid, "shipping", kind=kind), await store.read("c")) is None
    async with Conversation(desk(paid, "shipping", kind=kind), store, "c") as chat:
        await chat.answer(chat.waiting[0].id, True)
        await chat.resume()
        assert (chat.status, paid) == ("idle", [7])


async def test_a_new_member_hears_the_thread_and_shifts_nobodys_turn(store):
    async with Conversation(talkers("ab"), store, "c") as chat:
        await chat.run(task="go")
    new = Talker("new")
    team = RoundRobinGroupChat([new, Talker("a"), Talker("b")], max_turns=2)
    async with Conversation(team, store, "c") as chat:
        assert said(await chat.run()) == ["b2", "new3"]
    assert new.heard == ["go", "a1", "b2"]


async def test_a_member_joins_a_team_within_the_team(store):
    def outer(names):
        return RoundRobinGroupChat([talkers(names, len(names))], max_turns=1)

    async with Conversation(outer("a"), store, "c") as chat:
        await chat.run(task="go")
    async with Conversation(outer("ab"), store, "c") as chat:
        assert said(await chat.run()) == ["a1", "b3"]


def drop_b(state):
    state["agent_states"] = {key: part for key, part in state["agent_states"].items() if key[:2] != "b/"}
    return state


async def test_an_upgrade_mends_a_state_that_does_not_load_and_is_committed(store):
    async with Conversation(talkers("ab", 2), store, "c") as chat:
        await chat.run(task="go")
    with pytest.raises(StateError, match="only the state has"):
        await Conversation(talkers("a"), store, "c").__aenter__()
    with pytest.raises(StateError, match="upgrade function raised KeyError"):
        await Conversation(talkers("a"), store, "c", upgrade=lambda state: state["nope"]).__aenter__()
    recording = await store.read("c")
    assert "only the state has ['b']" in await check(talkers("a"), recording)
    assert await check(talkers("a"), recording, upgrade=drop_b) is None
    async with Conversation(talkers("a"), store, "c", upgrade=drop_b):
        pass
    async with Conversation(talkers("a"), store, "c") as chat:
        assert said(await chat.run()) == ["a2"]
    assert (await replay(talkers("ab", 2), store, "c", until=2)).turns == 2


@pytest.mark.parametrize("answer", [None, True])
async def test_check_names_a_call_that_could_no_longer_run_and_makes_none(store, answer):
    paid = []
    async with Conversation(desk(paid), store, "c") as chat:
        await chat.run(task="Refund 7")
        if answer:
            await chat.answer(chat.waiting[0].id, answer)
    before = await store.read("c")
    assert await check(desk(paid), before) is None
    assert "no longer run" in await check(desk(paid, tool="repay"), before)
    assert (paid, (await store.read("c")).export()) == ([], before.export())

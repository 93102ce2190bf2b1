"""Approvals by rule, with reasons, edits and expiry; signals; and a conversation's context."""

import pytest
from pydantic import BaseModel, field_validator

from greenroom.agents.tools import AgentTool, BaseTool, FunctionTool, StaticWorkbench
from greenroom.state import (
    AlreadyAnsweredError,
    Approval,
    current_context,
    open_store,
    step,
    wait_for,
    workflow,
)
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support.chat import assistant, calls


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


def team(*requests, **options):
    return RoundRobinGroupChat([assistant("clerk", calls(*requests), **options)], max_turns=1)


def refunds(paid, **options):
    async def refund(order: int, cents: int = 900) -> str:
        paid.append((order, cents))
        return "Refunded"

    return FunctionTool(refund, "Refund.", **options)


@pytest.mark.parametrize(("arguments", "asks"), [({"cents": 5}, 0), ({"cents": "5000"}, 1), ({}, 1)])
async def test_a_rule_sees_the_arguments_as_the_tool_would(store, arguments, asks):
    tool = refunds(paid := [], needs_approval=lambda cents: cents > 100)
    async with Conversation(team(("refund", {"order": 7, **arguments}), tools=[tool]), store, "c") as chat:
        await chat.run(task="go")
        assert [(ask.tool, ask.arguments) for ask in chat.waiting] == [
            ("refund", {"order": 7, **arguments})
        ] * asks
    assert len(paid) == 1 - asks


async def test_a_rule_that_fails_lets_nothing_run(store):
    tool = refunds(paid := [], needs_approval=lambda cents: cents > "100")
    async with Conversation(team(("refund", {"order": 7}), tools=[tool]), store, "c") as chat:
        [result] = (await chat.run(task="go")).messages[-1].results
    assert (result.is_error, paid) == (True, [])


async def test_a_workbenchs_rule_gets_the_name_and_the_arguments(store):
    seen, paid = [], []

    async def rule(name, arguments):
        seen.append((name, arguments))
        return arguments["order"] == 8

    bench = StaticWorkbench([refunds(paid)], prefix="shop_", needs_approval=rule)
    requests = [("shop_refund", {"order": order}) for order in (7, 8)]
    async with Conversation(team(*requests, workbench=bench), store, "c") as chat:
        await chat.run(task="go")
        [ask] = chat.waiting
        await chat.answer(ask.id, Approval(True, arguments={"order": 8, "cents": 1}))
        await chat.resume()
    assert (sorted(seen, key=str), paid) == (requests, [(7, 900), (8, 1)])


async def test_an_edit_is_checked_runs_is_told_to_the_model_and_replays(store):
    def make():
        return team(("refund", {"order": 7}), tools=[refunds(paid, needs_approval=True)])

    paid = []
    async with Conversation(make(), store, "c") as chat:
        await chat.run(task="go")
        [ask] = chat.waiting
        for wrong in {"order": "seven"}, {"order": 7, "cnets": 5}, {}:
            with pytest.raises(ValueError, match="do not fit"):
                await chat.answer(ask.id, Approval(True, arguments=wrong))
        approval = Approval(True, by="u-3", reason="Half only", arguments={"order": 7, "cents": 450})
        await chat.answer(ask.id, approval)
    async with Conversation(make(), store, "c") as chat:
        said = (await chat.resume()).messages[-1].content
    assert said == (
        'Refunded\nA person changed the arguments to {"order": 7, "cents": 450} before this ran. '
        "Their note: Half only"
    )
    [answered] = (await store.read("c")).answers
    assert (answered.turn, answered.ask, answered.answer) == (1, ask, approval)
    assert (await replay(make(), store, "c")).messages[-1].content == said
    assert paid == [(7, 450)]


async def test_an_edit_that_the_tools_own_check_refuses_is_asked_again(store):
    class Even(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def is_even(cls, n):
            assert not n % 2, "it is odd"
            return n

    class Halve(BaseTool):
        needs_approval = True

        async def run(self, args, cancellation_token):
            return args.n // 2

    async with Conversation(
        team(("halve", {"n": 4}), tools=[Halve(Even, int, "halve", "")]), store, "c"
    ) as chat:
        await chat.run(task="go")
        await chat.answer(chat.waiting[0].id, Approval(True, arguments={"n": 3}))
        await chat.resume()
        assert "it is odd" in chat.waiting[0].prompt
        await chat.answer(chat.waiting[0].id, True)
        assert (await chat.resume()).messages[-1].content == "2"


async def test_an_agent_tool_gets_the_edited_task(store):
    tool = AgentTool(inner := assistant("inner", "Done"))
    tool.needs_approval = True
    async with Conversation(team(("inner", {"task": "all"}), tools=[tool]), store, "c") as chat:
        await chat.run(task="go")
        await chat.answer(chat.waiting[0].id, Approval(True, arguments={"task": "some"}))
        await chat.resume()
    assert inner.model.prompts == [["some"]]


async def test_the_model_hears_why_a_call_was_declined(store):
    tool = refunds(paid := [], needs_approval=True)
    async with Conversation(team(("refund", {"order": 7}), tools=[tool]), store, "c") as chat:
        await chat.run(task="go")
        await chat.answer(chat.waiting[0].id, Approval(False, reason="Too late"))
        assert (await chat.resume()).messages[-1].content.endswith("Their reason: Too late")
    assert paid == []


async def test_an_ask_that_has_expired_is_declined_and_takes_no_late_yes(store):
    tool = refunds(paid := [], needs_approval=True, approval_timeout=0)
    async with Conversation(team(("refund", {"order": 7}), tools=[tool]), store, "c") as chat:
        await chat.run(task="go")
        [ask] = chat.waiting
        assert (await store.overview("c")).due == ask.expires
        with pytest.raises(AlreadyAnsweredError, match="has expired"):
            await chat.answer(ask.id, True)
        assert "in time" in (await chat.resume()).messages[-1].content
    assert paid == []


def shipping(booked, timeout=None):
    @workflow
    async def ship() -> str:
        await step("book", booked.append, current_context().get("user"))
        try:
            return (
                f"{await wait_for('carrier', timeout=timeout)} {await wait_for('carrier', timeout=timeout)}"
            )
        except TimeoutError:
            return "No word"

    return team(("ship", {}), tools=[ship])


async def test_a_tool_waits_for_signals_with_no_process_and_gets_an_early_one_once(store):
    booked = []
    async with Conversation(shipping(booked), store, "c", context={"user": "u-17"}) as chat:
        await chat.signal("carrier", "collected")
        await chat.run(task="go")
        [ask] = chat.waiting
        assert (ask.kind, ask.signal) == ("signal", "carrier")
        with pytest.raises(ValueError, match="takes its signal"):
            await chat.answer(ask.id, "yes")
    async with Conversation(shipping(booked), store, "c") as chat:
        await chat.signal("other", 1)
        assert chat.status == "waiting"
        await chat.signal("carrier", {"at": "door"})
        said = (await chat.resume()).messages[-1].content
    assert (said, booked) == ("collected {'at': 'door'}", ["u-17"])
    assert (await replay(shipping(booked), store, "c")).messages[-1].content == said


async def test_a_wait_for_a_signal_times_out(store):
    async with Conversation(shipping([], timeout=0), store, "c") as chat:
        assert (await chat.run(task="go")).messages[-1].content == "No word"


async def test_an_owner_and_a_context_are_stored_for_good(store):
    about = {"owner": "acme", "context": {"user": "u-17"}}
    async with Conversation(shipping([]), store, "c", **about) as chat:
        await chat.run(task="go")
    for other in {"owner": "globex"}, {"context": {"user": "u-18"}}:
        with pytest.raises(ValueError, match="has another"):
            await Conversation(shipping([]), store, "c", **other).__aenter__()
    with pytest.raises(ValueError, match="plain data"):
        Conversation(shipping([]), store, "d", context={"user": object()})
    await store.fork("c", 0, to="fork")
    fork = await store.read("fork")
    assert (fork.owner, fork.context, current_context()) == (*about.values(), {})

"""Conversations: what is committed, what runs again, and who may write."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import pytest

from greenroom.agents import AssistantAgent, BaseChatAgent, Response, TaskResult, UserProxyAgent
from greenroom.agents.messages import ModelClientStreamingChunkEvent, TextMessage
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.agents.tools import FunctionTool, TeamTool
from greenroom.runtime import CancellationToken, OperationCancelled
from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    DivergenceError,
    OpenTurnError,
    UnknownConversationError,
    idempotency_key,
    open_store,
    step,
)
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, SelectorGroupChat, replay
from greenroom.teams.conditions import MaxMessageTermination
from support.desk import Desk, RuleModel, concierge, said, transcript

TASK = "Refund order 7"


class Worker(BaseChatAgent):
    """Says what `work` returns, and keeps a list of that as its state."""

    produced_message_types = (TextMessage,)

    def __init__(self, work, name="worker"):
        super().__init__(name, "Works.")
        self.work, self.notes = work, []

    async def on_messages(self, messages, cancellation_token):
        self.notes.append(await self.work())
        return Response(chat_message=TextMessage(content=str(self.notes[-1]), source=self.name))

    async def on_reset(self, cancellation_token):
        self.notes = []

    async def save_state(self):
        return {"notes": self.notes}

    async def load_state(self, state):
        self.notes = state["notes"]


def alone(work):
    return RoundRobinGroupChat([Worker(work)], max_turns=1)


async def cut_off_in(desk, tool, chat):
    """Start the task, and cancel the run while `tool` is under way."""
    with anyio.CancelScope() as scope:

        async def hang():
            scope.cancel()
            await anyio.sleep_forever()

        desk.before[tool] = hang
        await chat.run(task=TASK)
    assert scope.cancelled_caught


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_says_what_a_plain_team_does_and_keeps_its_state(store, stream):
    plain = await Desk().team().run(task=TASK)
    team = Desk().team(stream=stream)
    async with Conversation(team, store, "t") as chat:
        result = await chat.run(task=TASK)
        assert (chat.status, chat.turns) == ("idle", 2)
    assert (said(result.messages), result.stop_reason) == (said(plain.messages), plain.stop_reason)
    assert [shown.message for shown in (await store.read("t")).transcript] == [
        m.dump() for m in result.messages
    ]
    async with Conversation(Desk().team(), store, "t") as chat:
        assert await chat.team.save_state() == await team.save_state() == await store.state_at("t")


async def test_each_message_is_committed_before_it_is_seen(store):
    chunks = 0
    async with Conversation(Desk().team(stream=True), store, "t") as chat:
        async for item in chat.run_stream(task=TASK):
            ids = [shown.message["id"] for shown in (await store.read("t")).transcript]
            if not isinstance(item, TaskResult):
                is_chunk = isinstance(item, ModelClientStreamingChunkEvent)
                chunks += is_chunk
                assert (item.id in ids) is not is_chunk
    assert chunks


async def test_only_the_step_that_was_cut_off_runs_again_and_with_the_same_key(store):
    async with Conversation(Desk().team(), store, "whole") as chat:
        await chat.run(task=TASK)
    desk = Desk()
    async with Conversation(desk.team(), store, "cut") as chat:
        await cut_off_in(desk, "refund", chat)
    shown_before = (await store.read("cut")).transcript
    async with Conversation(desk.team(), store, "cut") as chat:
        rest = await chat.run()
    assert (desk.log["model"], desk.log["look_up"], desk.log["refund"]) == (4, 1, 2)
    assert len(set(desk.keys)) == 1
    assert await transcript(store, "cut") == await transcript(store, "whole")
    thread = next(iter((await store.state_at("cut"))["agent_states"].values()))["message_thread"]
    assert thread == [shown.message for shown in shown_before] + [message.dump() for message in rest.messages]


async def test_a_new_task_is_refused_until_the_open_turn_is_abandoned(store):
    desk = Desk()
    async with Conversation(desk.team(), store, "t") as chat:
        await cut_off_in(desk, "refund", chat)
        with pytest.raises(OpenTurnError, match="Turn 1"):
            await chat.run(task="Refund order 8")
        await chat.abandon()
        await chat.run(task="Refund order 8")
    assert len(set(desk.keys)) == 2
    assert (await replay(Desk().team(), store, "t")).messages[1].to_text() == "Refund order 8"


async def test_an_approval_waits_with_no_process_and_one_answer_wins(store):
    desk = Desk()
    async with Conversation(desk.team(needs_approval=True), store, "t") as chat:
        result = await chat.run(task=TASK)
        [ask] = chat.waiting
        assert (await chat.run()).messages == []
        assert chat.waiting == [ask]
    assert result.stop_reason == "Waiting for approval in clerk"
    assert (ask.kind, ask.prompt) == ("approval", 'Run refund({"order": 7, "cents": 1250})?')
    assert (desk.log["refund"], desk.log["email"]) == (0, 1)
    assert [each.status for each in await store.conversations()] == ["waiting"]

    async with Conversation(desk.team(needs_approval=True, system="A new deploy."), store, "t") as chat:
        with pytest.raises(ValueError, match="True or False"):
            await chat.answer(ask.id, "no")
        with pytest.raises(UnknownConversationError):
            await chat.answer("nothing", True)
        await chat.answer(ask.id, True)
        assert (chat.status, chat.waiting) == ("running", [])
        await chat.run()
        with pytest.raises(AlreadyAnsweredError):
            await chat.answer(ask.id, True)
    assert desk.log == {"model": 4, "look_up": 1, "refund": 1, "email": 1}


async def test_a_declined_tool_does_not_run_and_the_model_is_told(store):
    desk = Desk()
    async with Conversation(desk.team(needs_approval=True), store, "t") as chat:
        await chat.run(task=TASK)
        await chat.answer(chat.waiting[0].id, False)
        result = await chat.run()
    assert "declined" in result.messages[-2].to_text()
    assert (
        said((await replay(desk.team(needs_approval=True), store, "t")).messages)[-2:]
        == said(result.messages)[-2:]
    )
    assert desk.log["refund"] == 0


async def test_outside_a_conversation_a_tool_that_needs_approval_never_runs():
    desk = Desk()
    result = await desk.team(needs_approval=True).run(task=TASK)
    assert desk.log["refund"] == 0
    assert "needs approval" in result.messages[-2].to_text()


async def test_an_approval_is_bound_to_its_arguments(store):
    paid = []

    def team(cents):
        def pay(cents: int) -> None:
            paid.append(cents)

        async def work():
            try:
                await FunctionTool(pay, "", needs_approval=True).run_json(
                    {"cents": cents}, CancellationToken()
                )
            except Exception:
                return "swallowed"

        return alone(work)

    async with Conversation(team(5), store, "t") as chat:
        await chat.run(task="pay")
        await chat.answer(chat.waiting[0].id, True)
    async with Conversation(team(500), store, "t") as chat:
        with pytest.raises(DivergenceError, match=r"(?s)Turn 1, worker.*cents.*-5\n\+500"):
            await chat.run()
    async with Conversation(team(5), store, "t") as chat:
        await chat.run()
    assert paid == [5]


@pytest.mark.parametrize(
    ("answer", "calls", "told"),
    [("refunded by hand", 1, "by hand"), (True, 1, "took effect"), (False, 2, "1250")],
)
async def test_an_at_most_once_call_that_was_cut_off_waits_for_a_person(store, answer, calls, told):
    desk = Desk()
    async with Conversation(desk.team(at_most_once=True), store, "t") as chat:
        await cut_off_in(desk, "refund", chat)
    async with Conversation(desk.team(at_most_once=True), store, "t") as chat:
        await chat.run()
        [ask] = chat.waiting
        assert (ask.kind, desk.log["refund"]) == ("outcome", 1)
        await chat.answer(ask.id, answer)
        result = await chat.run()
    assert told in result.messages[-2].to_text()
    await replay(desk.team(at_most_once=True), store, "t")
    assert desk.log["refund"] == calls


async def test_an_ask_resets_neither_the_condition_nor_the_turn_count(store):
    def team(**limits):
        return RoundRobinGroupChat(
            [AssistantAgent("bot", RuleModel(lambda _: "And?")), UserProxyAgent("ann")], **limits
        )

    for id, limits in [
        ("turns", lambda: {"max_turns": 5}),
        ("count", lambda: {"termination_condition": MaxMessageTermination(6)}),
    ]:
        async with Conversation(team(**limits()), store, id) as chat:
            await chat.run(task="Hello")
        for answer in ("one", "two"):
            async with Conversation(team(**limits()), store, id) as chat:
                await chat.answer(chat.waiting[0].id, answer)
                result = await chat.run()
        assert said(result.messages) == [("ann", "two"), ("bot", "And?")]
        assert result.stop_reason.startswith("Maximum number")


async def test_an_ask_deep_in_team_tools_resumes_each_call_in_order(store):
    desk = Desk()

    def team():
        def rule(messages):
            done = isinstance(messages[-1], FunctionExecutionResultMessage)
            return "done" if done else [("desk", {"task": "first"}), ("desk", {"task": "second"})]

        tool = TeamTool(desk.team(needs_approval=True), "desk", "The desk.")
        return RoundRobinGroupChat([AssistantAgent("boss", RuleModel(rule), tools=[tool])], max_turns=1)

    async with Conversation(team(), store, "t") as chat:
        await chat.run(task="go")
    for _ in range(2):
        async with Conversation(team(), store, "t") as chat:
            [ask] = chat.waiting
            await chat.answer(ask.id, True)
            await chat.run()
    assert desk.log == {"model": 8, "look_up": 2, "refund": 2, "email": 2}
    assert len(set(desk.keys)) == 2
    tasks = [message["content"] for message in await transcript(store, "t") if message["source"] == "user"]
    assert tasks == ["go", "first", "second"]
    replayed = team()
    await replay(replayed, store, "t")
    assert await replayed.save_state() == await store.state_at("t")


async def test_a_selectors_choice_is_read_back_in_a_nested_team_too(store, impatient):
    desk = Desk()

    def team(choice):
        inner = RoundRobinGroupChat([desk.team(needs_approval=True)], max_turns=1, name="office")
        return SelectorGroupChat([inner, UserProxyAgent("ann")], RuleModel(lambda _: choice), max_turns=1)

    async with Conversation(team("office"), store, "t") as chat:
        await chat.run(task=TASK)
        await chat.answer(chat.waiting[0].id, True)
    async with Conversation(team("ann"), store, "t") as chat:
        assert (await chat.run()).messages[-1].source == "auditor"
    assert desk.log["refund"] == 1


@dataclass
class Receipt:
    number: int
    at: datetime


async def test_own_steps_are_read_back_whatever_order_they_ended_in(store):
    calls = []

    def team(slow, fail):
        async def issue(number) -> Receipt:
            calls.append(number)
            if number == slow:
                await anyio.sleep(0.05)
            return Receipt(number, datetime(2030, 1, 1, tzinfo=UTC))

        async def branch(first, found):
            found[first] = [await step("issue", issue, first), await step("issue", issue, first + 1)]

        async def work():
            found = {}
            async with anyio.create_task_group() as group:
                for first in (10, 20):
                    group.start_soon(branch, first, found)
                    await anyio.wait_all_tasks_blocked()
            if fail:
                raise ConnectionError("down")
            return [(receipt.number, receipt.at) for first in (10, 20) for receipt in found[first]]

        return alone(work)

    async with Conversation(team(slow=10, fail=True), store, "t") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="go")
        assert chat.status == "failed"
    async with Conversation(team(slow=20, fail=False), store, "t") as chat:
        await chat.run()
    assert sorted(calls) == [10, 11, 20, 21]
    notes = list((await store.state_at("t"))["agent_states"].values())[-1]["agent_state"]["notes"]
    assert notes == [[(number, datetime(2030, 1, 1, tzinfo=UTC)) for number in (10, 11, 20, 21)]]


async def test_a_failed_step_is_tried_again_unless_the_code_went_on(store):
    calls = []

    def call(name, failures):
        calls.append(name)
        if calls.count(name) <= failures:
            raise ConnectionError(name)
        return name

    async def work():
        try:
            return await step("primary", call, "primary", 1)
        except ConnectionError:
            return await step("backup", call, "backup", 1)

    async with Conversation(alone(work), store, "t") as chat:
        with pytest.raises(AgentError, match="backup"):
            await chat.run(task="go")
        assert (await chat.run()).messages[-1].content == "backup"
    await replay(alone(work), store, "t")
    assert calls == ["primary", "backup", "backup"]


async def test_outside_a_conversation_a_step_is_a_call_with_a_fresh_key():
    def keys():
        return {idempotency_key(), idempotency_key()}

    first, second = await step("keys", keys), await step("keys", keys)
    assert len(first) == 1 and first != second


async def test_a_state_that_cannot_be_stored_is_named_and_the_turn_is_not_kept(store):
    values = [object(), "fine"]

    async def work():
        return values.pop(0)

    async with Conversation(alone(work), store, "t") as chat:
        with pytest.raises(ConversationError, match=r"worker.*object"):
            await chat.run(task="go")
        assert said((await chat.run()).messages) == [("worker", "fine")]
        assert chat.turns == 1


async def test_there_is_one_writer(store, location):
    async with open_store(location) as other:
        async with Conversation(Desk().team(), store, "t") as chat:
            await chat.run(task=TASK)
            for each in (store, other):
                with pytest.raises(ConversationBusyError):
                    await Conversation(Desk().team(), each, "t").__aenter__()
                with pytest.raises(ConversationBusyError):
                    await each.delete("t")
        async with Conversation(Desk().team(), other, "t") as chat:
            assert chat.turns == 2


async def test_suspend_stops_between_turns_and_leaves_the_run_to_be_carried_on(store):
    async with (
        Conversation(Desk().team(), store, "t") as chat,
        aclosing(chat.run_stream(task=TASK)) as stream,
    ):
        async for item in stream:
            if getattr(item, "source", None) == "clerk":
                chat.suspend()
    [summary] = await store.conversations(status="running")
    assert summary.turns == 1
    async with Conversation(Desk().team(), store, "t") as chat:
        assert said((await chat.run()).messages) == [("auditor", "All in order. CLOSED")]


@pytest.mark.parametrize(("resumable", "status"), [(False, "idle"), (True, "running")])
async def test_a_cancelled_run_stays_running_only_if_resumable(store, resumable, status):
    desk = Desk()
    async with Conversation(desk.team(), store, "t", resumable=resumable) as chat:
        with anyio.CancelScope() as scope:

            async def cancel():
                scope.cancel()
                await anyio.sleep_forever()

            desk.before["look_up"] = cancel
            await chat.run(task=TASK)
        assert await store.is_open("t")
    assert not await store.is_open("t")
    assert (await store.read("t")).status == status


async def test_an_ask_unwinds_through_an_agents_own_task_group(store):
    paid = []

    def pay() -> None:
        paid.append(1)

    async def work():
        async with anyio.create_task_group() as group:
            group.start_soon(FunctionTool(pay, "", needs_approval=True).run_json, {}, CancellationToken())

    async with Conversation(alone(work), store, "t") as chat:
        await chat.run(task="pay")
        await chat.answer(chat.waiting[0].id, True)
        await chat.run()
    assert paid == [1]


async def test_a_task_that_the_team_refuses_leaves_no_record(store):
    async with Conversation(concierge(), store, "t") as chat:
        await chat.run(task=TASK)
        before = (await store.read("t")).export()
        with pytest.raises(ValueError, match="HandoffMessage"):
            await chat.run(task="Room 12")
        assert (chat.status, (await store.read("t")).export()) == ("idle", before)


async def test_a_cancellation_during_the_last_commit_leaves_the_run_finished(store):
    token = CancellationToken()

    async def cancel_at_the_end():
        while chat.turns < 2:
            await anyio.lowlevel.checkpoint()
        token.cancel()

    async with (
        Conversation(Desk().team(), store, "t", resumable=True) as chat,
        anyio.create_task_group() as group,
    ):
        group.start_soon(cancel_at_the_end)
        with suppress(asyncio.CancelledError, OperationCancelled):
            await chat.run(task=TASK, cancellation_token=token)
    assert (await store.read("t")).status == "idle"


async def test_a_reset_and_a_load_are_committed_and_replayed(store):
    team = Desk().team()
    async with Conversation(team, store, "t") as chat:
        await chat.run(task=TASK)
        first = await team.save_state()
        await team.reset()
        assert await store.state_at("t") == await team.save_state() != first
        await chat.run(task="Refund order 8")
        await team.load_state(first)
        with pytest.raises(RuntimeError, match="another conversation"):
            await Conversation(team, store, "other").__aenter__()
    await team.reset()  # no longer the conversation's affair
    await store.fork("t", to="copy")
    assert await store.state_at("t") == await store.state_at("copy") == first
    assert len((await replay(team, store, "t")).messages) == 14
    assert await team.save_state() == first


async def test_a_reset_is_refused_while_a_turn_is_open(store):
    async with Conversation(Desk().team(needs_approval=True), store, "t") as chat:
        await chat.run(task=TASK)
        with pytest.raises(OpenTurnError):
            await chat.team.reset()
        await chat.abandon()
        await chat.team.reset()


async def test_a_load_into_a_new_conversation_is_kept_with_no_run(store):
    earlier = Desk().team()
    await earlier.run(task=TASK)
    async with Conversation(Desk().team(), store, "t") as chat:
        await chat.team.load_state(await earlier.save_state())
    async with Conversation(Desk().team(), store, "t") as chat:
        assert await chat.team.save_state() == await earlier.save_state()


async def test_a_change_behind_the_conversations_back_is_replayed(store):
    def team(inner):
        return RoundRobinGroupChat([inner], max_turns=1)

    inner = Desk().team()
    async with Conversation(team(inner), store, "t") as chat:
        await chat.run(task=TASK)
        await inner.reset()
        await chat.run(task=TASK)
    replayed = team(Desk().team())
    await replay(replayed, store, "t")
    assert await replayed.save_state() == await store.state_at("t")

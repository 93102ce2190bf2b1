"""A team whose turn or handler runs again ends where it ended the first time."""

from itertools import count
from types import SimpleNamespace

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, open_store, wait_for
from greenroom.agents.models import RequestUsage
from greenroom.agents.tools import FunctionTool, TeamTool
from greenroom.teams import Conversation, RoundRobinGroupChat, SelectorGroupChat, replay, rerun
from greenroom.teams.conditions import (
    ExternalTermination,
    MaxMessageTermination,
    TimeoutTermination,
    TokenUsageTermination,
)
from support.chat import Model, assistant, calls, reply


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


class Spender(Model):
    """Each reply is the same, and costs ten tokens."""

    def __init__(self, result):
        super().__init__()
        self._result = result

    async def create(self, messages, **options):
        return self._result.model_copy(update={"usage": RequestUsage(10, 0)})


@pytest.fixture
def shop(monkeypatch):
    """Each payment takes an hour by the clock that conditions read."""
    paid = []
    monkeypatch.setattr(
        "greenroom.teams.conditions._built_in.time", SimpleNamespace(monotonic=lambda: 3600.0 * len(paid))
    )

    def team(kind, **tool_options):
        stop = ExternalTermination()

        def pay() -> str:
            paid.append(1)
            if len(paid) == 2:
                stop.set()
            return "Paid"

        tool = FunctionTool(pay, "", **tool_options)
        agents = [AssistantAgent(name, Spender(calls(("pay", {}))), tools=[tool]) for name in "ab"]
        if kind == "tokens":
            limit = TokenUsageTermination(40)
            return SelectorGroupChat(
                agents, Spender(reply("a")), allow_repeated_speaker=True, termination_condition=limit
            )
        condition = stop if kind == "external" else TimeoutTermination(7000)
        return RoundRobinGroupChat(agents, termination_condition=condition | MaxMessageTermination(9))

    return SimpleNamespace(paid=paid, team=team)


async def work_through_review(store, cls):
    async with LocalRuntime(store=store) as runtime:
        await cls.register(runtime, "desk")
        call = await (desk := cls.ref(runtime, "1")).work.send()
        await runtime.advance_clock(0)
        await runtime.signal(desk.id, "review")
        await call.result()


KINDS = pytest.mark.parametrize("kind", ["timeout", "external", "tokens"])


@KINDS
async def test_a_team_that_has_ended_in_a_handler_does_not_go_on_after_a_wait(store, shop, kind):
    reasons = []

    class Desk(Actor):
        def __init__(self):
            self.team = shop.team(kind)

        @handler
        async def work(self) -> None:
            reasons.append((await self.team.run(task="Go")).stop_reason)
            await wait_for("review")

    await work_through_review(store, Desk)
    first, second = reasons
    assert (len(shop.paid), second) == (2, first)


@KINDS
async def test_an_inner_team_that_has_ended_is_resumed_replayed_and_rerun_as_it_ran(store, shop, kind):
    def team():
        send = FunctionTool(lambda: "Sent", "", name="send", needs_approval=True)
        tools = [TeamTool(shop.team(kind), "crew", "Works."), send]
        boss = assistant("boss", calls(("crew", {"task": "Go"}), ("send", {})), tools=tools)
        return RoundRobinGroupChat([boss], max_turns=1)

    async with Conversation(team(), store, "c") as chat:
        await chat.run(task="Go")
        await chat.answer(chat.waiting[0].id, True)
        await chat.resume()
        assert (chat.status, len(shop.paid)) == ("idle", 2)
    assert (await replay(team(), store, "c")).turns == 1
    assert (await rerun(team(), store, "c")).same


async def test_a_stop_that_came_between_two_turns_of_a_team_in_a_handler_comes_there_again(store):
    runs, turns = count(), []

    class Desk(Actor):
        @handler
        async def work(self) -> None:
            stop, agent = ExternalTermination(), assistant("a", "Hi")
            if not next(runs):
                stop.set()
            team = RoundRobinGroupChat([agent], termination_condition=stop, max_turns=1)
            turns.append(len((await team.run()).messages))
            await wait_for("review")

    await work_through_review(store, Desk)
    assert turns == [0, 0]


async def test_an_inner_team_that_is_stopped_before_an_ask_ends_after_that_turn(store):
    def team():
        def prepare() -> None:
            stop.set()

        stop, pay = ExternalTermination(), FunctionTool(lambda: "Paid", "", name="pay", needs_approval=True)
        clerk = AssistantAgent("clerk", model, tools=[prepare, pay], max_tool_iterations=2)
        inner = RoundRobinGroupChat([clerk], termination_condition=stop, max_turns=3, name="inner")
        return RoundRobinGroupChat([inner], max_turns=1)

    model = Model(calls(("prepare", {})), calls(("pay", {})))
    async with Conversation(team(), store, "c") as chat:
        await chat.run(task="Go")
        [ask] = chat.waiting
    await replay(team(), store, "c")
    async with Conversation(team(), store, "c") as chat:
        await chat.answer(ask.id, True)
        assert ((await chat.resume()).messages[-1].to_text(), chat.status) == ("Paid", "idle")
    assert (await replay(team(), store, "c")).turns == 1


async def test_a_team_that_was_stopped_as_its_inner_team_was_paused_does_not_go_on_after_a_wait(store):
    paid = []

    class Desk(Actor):
        @handler
        async def work(self) -> None:
            async def pay() -> None:
                paid.append(1)
                await inner.pause()
                stop.set()

            stop, clerk = ExternalTermination(), AssistantAgent("a", Spender(calls(("pay", {}))), tools=[pay])
            inner = RoundRobinGroupChat([clerk], max_turns=3, name="inner")
            await RoundRobinGroupChat([inner], termination_condition=stop, max_turns=2).run(task="Go")
            await wait_for("review")

    await work_through_review(store, Desk)
    assert paid == [1]


async def test_a_budget_counts_the_selectors_call_of_a_turn_that_was_resumed(store, shop):
    async with Conversation(shop.team("tokens", needs_approval=True), store, "c") as chat:
        await chat.run(task="Go")
        while chat.waiting:
            await chat.answer(chat.waiting[0].id, True)
            await chat.resume()
        assert chat.turns == 2
    assert (await replay(shop.team("tokens", needs_approval=True), store, "c")).turns == 2

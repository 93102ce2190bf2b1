"""Never forgotten: whatever gives a turn up, its calls stay with their agent."""

import asyncio
from contextlib import suppress

import anyio
import pytest
from pydantic import BaseModel

from greenroom.agents import (
    AssistantAgent,
    MessageFilterAgent,
    MessageFilterConfig,
    PerSourceFilter,
    RemoteAgent,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from greenroom.agents.memory import ListMemory
from greenroom.agents.tools import AgentTool, BaseToolWithState, StaticWorkbench, TeamTool
from greenroom.runtime import LocalRuntime
from greenroom.state import DivergenceError, open_store, step
from greenroom.teams import AgentError, Conversation, MagenticOneGroupChat, RoundRobinGroupChat, replay
from greenroom.teams.conditions import ExternalTermination
from support.chat import Model, assistant, calls, through_json
from support.faults import crash_at
from support.kinds import flow, ledger
from support.shop import DOWN, Script, Shop, last_prompt, leave_open, paying, solo


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


def clerk_of(shop, *replies, **options):
    tools = [shop.tool(), shop.tool("refund", needs_approval=True), shop.tool("wire", at_most_once=True)]
    return assistant("clerk", *replies, tools=tools, max_tool_iterations=5, **options)


def only_tasks(agent):
    return MessageFilterAgent(
        "picky", agent, MessageFilterConfig(per_source=[PerSourceFilter(source="user")])
    )


def boss_of(tool):
    errand = calls((tool.name, {"task": "Pay"}))
    return assistant("boss", errand, errand, tools=[tool])


WRAPPINGS = {
    "itself": lambda clerk: clerk,
    "filter": only_tasks,
    "nested": lambda clerk: solo(clerk, name="inner"),
    "nested twice": lambda clerk: solo(solo(clerk, name="inner"), name="outer"),
    "agent tool": lambda clerk: boss_of(AgentTool(clerk)),
    "team tool": lambda clerk: boss_of(TeamTool(solo(clerk), "crew", "Pays.")),
    "society": lambda clerk: SocietyOfMindAgent("mind", solo(clerk), Model("In sum")),
    "filtered society": lambda clerk: only_tasks(SocietyOfMindAgent("mind", solo(clerk), Model("In sum"))),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("recorded", [False, True])
async def test_after_a_cancel_the_model_knows_what_became_of_each_call(store, wrapping, recorded):
    shop = Shop(stuck=[2])
    clerk = clerk_of(shop, paying(1), paying(2), "Done")
    team = solo(WRAPPINGS[wrapping](clerk))
    if recorded:
        async with Conversation(team, store, "t") as chat:
            await shop.cancelled(chat)
            await chat.abandon()
        async with Conversation(team, store, "t") as chat:
            await chat.run(task="Any news?")
    else:
        await shop.cancelled(team)
        await team.load_state(through_json(await team.save_state()))
        await team.run(task="Any news?")
    assert "paid 1" in last_prompt(clerk)
    assert "outcome is unknown" in last_prompt(clerk)
    assert shop.tried == [1, 2]


async def test_an_error_in_a_team_with_no_store_keeps_the_calls_and_hears_the_task_once():
    shop = Shop()
    clerk = clerk_of(shop, paying(1), DOWN, "Done")
    team = solo(clerk)
    with pytest.raises(AgentError):
        await team.run(task="Go")
    await team.run()
    assert "paid 1" in last_prompt(clerk)
    assert clerk.model.prompts[-1].count("Go") == 1


async def test_a_remote_agent_is_reminded_of_its_calls(store):
    shop = Shop()
    first, clerk = clerk_of(shop, paying(1), DOWN), clerk_of(shop, "Done")
    made = [first, clerk_of(shop), clerk]  # for the turn, for winding it up, and for the next
    async with LocalRuntime() as runtime:
        await RemoteAgent.host(runtime, "clerk", lambda: made.pop(0))
        async with Conversation(solo(RemoteAgent("clerk", runtime)), store, "t") as chat:
            with pytest.raises(AgentError):
                await chat.run(task="Go")
            await chat.abandon()
            await chat.run(task="Any news?")
    assert "cut short, after these calls" in last_prompt(clerk)
    assert "paid 1" in last_prompt(clerk)


async def test_abandon_makes_no_call_and_says_what_never_started_and_what_nobody_heard(store):
    shop = Shop()
    clerk = clerk_of(shop, calls(("pay", {"order": 1}), ("refund", {"order": 2})), "Done")
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.run(task="Go")
        await chat.abandon()
        assert (chat.waiting, len(clerk.model.prompts), shop.tried) == ([], 1, [1])
        await chat.run(task="Any news?")
    assert "never started" in last_prompt(clerk)
    assert 'Not yet reported to anyone: ["paid 1"]' in clerk.model.prompts[-1]


async def test_abandon_gives_a_nested_team_no_task(store):
    shop = Shop()
    clerk, other = clerk_of(shop, paying(1), DOWN, "Done"), assistant("other", "Seen")
    inner = RoundRobinGroupChat([clerk, other], name="inner", max_turns=2)
    async with Conversation(solo(inner), store, "t") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="Go")
        await chat.abandon()
        await chat.run()
    assert "Not yet reported" in last_prompt(clerk)
    assert other.model.prompts == [["Go", "Done"]]


async def test_a_custom_agent_goes_back_and_is_told_of_its_tool_calls(store):
    shop = Shop(stuck=[2])

    async def work():
        if len(script.heard) == 1:
            for order in 1, 2:
                await shop.tool().run_json({"order": order}, shop.token)

    script = Script(work)
    async with Conversation(solo(script), store, "t") as chat:
        await shop.cancelled(chat)
        script.heard = []
        await chat.abandon()
        await chat.run(task="Any news?")
    [reminder] = [text for text in script.heard if "cut short" in text]
    assert "paid 1" in reminder
    assert "outcome is unknown" in reminder


async def test_with_no_new_task_a_finished_call_is_read_back_once_and_a_cut_off_one_keeps_its_key(store):
    shop = Shop(stuck=[2])
    clerk = clerk_of(shop, paying(1), paying(2), paying(2), paying(1), paying(1), "Done")
    async with Conversation(solo(clerk), store, "t") as chat:
        await shop.cancelled(chat)
        await chat.abandon()
        await chat.run()
    assert shop.tried == [1, 2, 2, 1]
    assert shop.keys[1] == shop.keys[2]
    assert shop.keys[0] != shop.keys[3]


async def test_steps_are_read_back_though_the_turn_is_given_up_again_and_again(store):
    shop = Shop(stuck=[2, 3])

    async def work():
        return [await step("pay", shop.pay, order) for order in (1, 2, 3)]

    async with Conversation(solo(Script(work)), store, "t") as chat:
        for task in "Go", None:
            await shop.cancelled(chat, task)
            await chat.abandon()
        await chat.run()
    assert shop.tried == [1, 2, 2, 3, 3]
    assert len(set(shop.keys)) == 3
    assert (await replay(solo(Script(work)), store, "t")).steps == 3


async def test_after_a_new_task_an_equal_call_is_a_new_effect(store):
    shop = Shop()
    clerk = clerk_of(shop, paying(1), DOWN, paying(1), "Done")
    await leave_open(store, clerk)
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.abandon()
        await chat.run(task="Pay it once more")
    assert len(set(shop.keys)) == 2


async def test_a_cut_off_at_most_once_call_asks_though_its_turn_was_given_up(store):
    shop = Shop(stuck=[1])
    clerk = clerk_of(shop, paying(1, tool="wire"), paying(1, tool="wire"), "Done")
    async with Conversation(solo(clerk), store, "t") as chat:
        await shop.cancelled(chat)
        await chat.abandon()
        await chat.run()
        assert [ask.kind for ask in chat.waiting] == ["outcome"]
    assert shop.tried == [1]


async def test_a_declined_call_asks_again_even_if_its_tool_is_no_longer_gated(store):
    shop = Shop()
    await leave_open(store, clerk_of(shop, paying(1, tool="refund")), answer=False)
    clerk = assistant("clerk", paying(1, tool="refund"), tools=[shop.tool("refund")])
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.abandon()
        await chat.run()
        assert [ask.kind for ask in chat.waiting] == ["approval"]
    assert shop.tried == []


async def test_abandon_is_the_way_out_of_a_divergence(store):
    shop = Shop()

    def script(*orders):
        async def work():
            for order in orders:
                await (step("pay", shop.pay, order) if order else Model(DOWN).create([]))

        return Script(work)

    await leave_open(store, script(1, 0))
    async with Conversation(solo(script(2, 1)), store, "t") as chat:
        with pytest.raises(DivergenceError):
            await chat.resume()
        await chat.abandon()
        await chat.run()
    assert shop.tried == [1, 2]


def test_a_step_that_one_speaker_no_longer_takes_costs_no_other_speaker_its_calls():
    shop = Shop()

    class Slow(Model):
        async def create(self, *args, **options):
            await asyncio.sleep(1)
            return await super().create(*args, **options)

    def team(pays):
        async def work():
            if pays:
                await asyncio.gather(step("pay", shop.pay, 1))
            await Model("Paid").create([])

        model = Slow(paying(2), paying(3, tool="refund"))
        tools = [shop.tool(), shop.tool("refund", needs_approval=True)]
        clerk = AssistantAgent("clerk", model, tools=tools, max_tool_iterations=5)
        return flow([boss_of(AgentTool(clerk)), Script(work)], []), clerk

    async def program(store):
        async with Conversation(team(pays=True)[0], store, "t") as chat:
            await chat.run(task="Go")
        deployed, clerk = team(pays=False)
        async with Conversation(deployed, store, "t") as chat:
            await chat.abandon()
        return str(await clerk.model_context.get_messages())

    assert "paid 2" in crash_at(None, program).result
    assert shop.tried == [1, 2]


async def test_a_stop_that_comes_after_one_speaker_began_to_wait_keeps_its_calls(store):
    shop, stop = Shop(), ExternalTermination()
    clerk = clerk_of(shop, paying(1), paying(2, tool="refund"), "Done")

    async def stop_later():
        while not chat.waiting:
            await anyio.sleep(0)
        await anyio.wait_all_tasks_blocked()
        stop.set()

    team = flow([clerk, Script(stop_later)], [], termination_condition=stop)
    async with Conversation(team, store, "t") as chat:
        await chat.run(task="Go")
        assert (chat.status, chat.waiting) == ("idle", [])
    assert "paid 1" in str(await clerk.model_context.get_messages())


async def test_a_wait_gives_nothing_up_even_for_an_assistant_that_nobody_saves(store):
    clerk = clerk_of(Shop(), paying(1, tool="refund"), "Done")
    async with Conversation(solo(Script(lambda: clerk.run(task="Pay"))), store, "t") as chat:
        await chat.run(task="Go")
        await chat.answer(chat.waiting[0].id, True)
        await chat.resume()
    assert len(clerk.model.prompts[-1]) == 3
    assert "paid 1" in last_prompt(clerk)


async def test_a_stop_that_is_set_before_a_resume_keeps_the_open_turns_calls(store):
    shop, stop = Shop(), ExternalTermination()
    clerk = clerk_of(shop, paying(1), paying(2, tool="refund"), "Done")
    await leave_open(store, clerk)
    async with Conversation(solo(clerk, termination_condition=stop), store, "t") as chat:
        stop.set()
        await chat.resume()
        assert (chat.status, chat.waiting) == ("idle", [])
        await chat.run(task="Any news?")
    assert "paid 1" in last_prompt(clerk)


async def test_a_stop_that_is_set_while_the_conversation_waits_ends_the_wait(store):
    stop, clerk = ExternalTermination(), clerk_of(Shop(), paying(1, tool="refund"))
    async with Conversation(solo(clerk, termination_condition=stop), store, "t") as chat:
        await chat.run(task="Go")
        stop.set()
        await chat.resume()
        assert (chat.status, chat.waiting) == ("idle", [])


@pytest.mark.parametrize("order", [1, -1])
async def test_an_equal_call_is_read_back_though_its_tool_has_moved_to_a_workbench(store, order):
    class Audited(StaticWorkbench):
        async def call_tool(self, *given, **options):
            return await super().call_tool(*given, **options)

    add = Add()
    await leave_open(store, assistant("clerk", paying(order), DOWN, tools=[add], max_tool_iterations=2))
    clerk = assistant("clerk", paying(order), workbench=Audited([add]), max_tool_iterations=1)
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.abandon()
        said = (await chat.run()).messages[-1].to_text()
    assert (said, add.runs) == ("added" if order > 0 else "It bounced", 1)


async def test_the_reminders_of_several_turns_come_oldest_first(store):
    shop, orders = Shop(stuck=[1, 2]), [2, 1]

    async def work():
        if orders:
            await shop.tool().run_json({"order": orders.pop()}, shop.token)

    team = solo(script := Script(work))
    for task in "Go", None:
        await shop.cancelled(team, task)
    await team.run()
    assert ["1}" in text for text in script.heard[-3:]] == [True, False, False]
    assert "2}" in script.heard[-2]


async def test_a_member_that_magentic_one_clears_for_a_new_task_is_reminded(store):
    shop = Shop()
    clerk = clerk_of(shop, paying(1), DOWN, "Done")
    leader = Model(*["Facts", "Plan", ledger("clerk")] * 2, ledger("clerk", done=True), "All done")
    async with Conversation(MagenticOneGroupChat([clerk], leader, max_turns=1), store, "t") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="Go")
        await chat.abandon()
        await chat.run(task="Any news?")
    assert "paid 1" in last_prompt(clerk)


class Item(BaseModel):
    order: int


class Basket(BaseModel):
    orders: list[int] = []


class Add(BaseToolWithState):
    def __init__(self):
        super().__init__(Item, str, Basket, "pay", "Adds.")
        self.basket, self.runs = Basket(), 0

    async def run(self, args, cancellation_token):
        self.basket, self.runs = Basket(orders=[*self.basket.orders, args.order]), self.runs + 1
        if args.order < 0:
            raise ValueError("It bounced")
        return "added"

    def save_state(self):
        return self.basket

    def load_state(self, state):
        self.basket = state


@pytest.mark.parametrize("in_custom_agent", [False, True])
async def test_a_tools_state_has_each_call_once_when_the_turn_is_taken_again(store, in_custom_agent):
    add = Add()
    replies = paying(1), paying(2), DOWN, paying(1), paying(2), paying(3), "Done"
    clerk = assistant("clerk", *replies, tools=[add], max_tool_iterations=5)
    agent = Script(lambda: clerk.run(task="Pay"), clerk) if in_custom_agent else clerk
    await leave_open(store, agent)
    async with Conversation(solo(agent), store, "t") as chat:
        await chat.abandon()
        await chat.run()
    assert (add.basket.orders, add.runs) == ([1, 2, 3], 3)


async def test_a_tools_state_outlasts_abandon_though_a_deploy_has_added_a_memory(store):
    await leave_open(store, assistant("clerk", paying(1), DOWN, tools=[Add()], max_tool_iterations=2))
    clerk = assistant("clerk", tools=[add := Add()], max_tool_iterations=2, memory=[ListMemory()])
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.abandon()
    assert add.basket.orders == [1]


async def test_the_state_that_a_failed_call_left_is_read_back(store):
    await leave_open(store, assistant("clerk", paying(-1), DOWN, tools=[Add()], max_tool_iterations=2))
    clerk = assistant("clerk", "Done", tools=[add := Add()], max_tool_iterations=2)
    async with Conversation(solo(clerk), store, "t") as chat:
        await chat.resume()
    assert (add.basket.orders, add.runs) == ([-1], 0)


@pytest.mark.parametrize("wrapping", ["itself", "nested", "agent tool", "society"])
async def test_a_conversation_with_an_abandoned_turn_replays_and_forks(store, wrapping):
    shop = Shop()

    def team(*replies):
        clerk = clerk_of(shop, *replies)
        return clerk, solo(WRAPPINGS[wrapping](clerk))

    async with Conversation(team(paying(1), paying(2, tool="refund"), "Done")[1], store, "t") as chat:
        await chat.run(task="Go")
        await chat.abandon()
        await store.fork("t", to="copy")
        await chat.run(task="Any news?")
    assert (await replay(team()[1], store, "t")).turns == 1
    clerk, forked = team("Done")
    async with Conversation(forked, store, "copy") as chat:
        await chat.run(task="Any news?")
    assert "paid 1" in last_prompt(clerk)
    assert shop.tried == [1]


async def test_what_a_person_typed_in_a_turn_that_is_given_up_binds_nothing(store):
    async with Conversation(solo(UserProxyAgent("me")), store, "t") as chat:
        await chat.run(task="Go")
        [first] = chat.waiting
        await chat.abandon()
        with suppress(AgentError):
            await chat.run()
        assert [ask.id != first.id for ask in chat.waiting] == [True]

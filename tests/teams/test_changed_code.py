"""Never twice, and a no stays a no: the code changes under an open turn."""

import asyncio
from contextlib import suppress

import pytest

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import (
    AgentTool,
    FunctionTool,
    StaticWorkbench,
    ToolAgent,
    tool_agent_caller_loop,
)
from greenroom.runtime import AgentId, LocalRuntime
from greenroom.state import DivergenceError, open_store, step
from greenroom.teams import AgentError, Conversation, SelectorGroupChat, replay
from support.chat import Model, assistant, calls
from support.shop import DOWN, Script, Shop, last_prompt, leave_open, paying, resume, solo


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@pytest.fixture
def shop():
    return Shop()


def clerk(*replies, **options):
    return assistant("clerk", *replies, max_tool_iterations=4, **options)


def ask(model, text):
    return model.create([UserMessage(content=text, source="user")])


def steps(shop, *plan):
    """An agent that pays each number of `plan`, asks a model each text, and fails at `DOWN`."""

    async def work():
        said = []
        for item in plan:
            if isinstance(item, int):
                said.append(await step("pay", shop.pay, item))
            else:
                said.append((await ask(Model(item if item is DOWN else f"{item}?"), str(item))).content)
        return said

    return Script(work)


class Summarising(ListMemory):
    async def update_context(self, model_context):
        await ask(Model("In short"), "Summarise")
        return await super().update_context(model_context)


class Audited(StaticWorkbench):
    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        return await super().call_tool(name, arguments, cancellation_token, call_id)


async def other_arguments(ticket: str) -> int:
    raise AssertionError("It is not to run")


DEPLOYS = {
    "renamed": lambda shop: {"tools": [shop.tool("pay_v2")]},
    "removed": lambda shop: {},
    "added": lambda shop: {"tools": [shop.tool("spare"), shop.tool()]},
    "gated": lambda shop: {"tools": [shop.tool(needs_approval=True)]},
    "retyped": lambda shop: {"tools": [FunctionTool(other_arguments, "Pays.", name="pay")]},
    "memory": lambda shop: {"tools": [shop.tool()], "memory": [Summarising()]},
    "streaming": lambda shop: {"tools": [shop.tool()], "model_client_stream": True},
    "workbench": lambda shop: {"workbench": Audited([shop.tool()])},
}


@pytest.mark.parametrize("deploy", DEPLOYS)
async def test_a_finished_call_is_read_back_whatever_became_of_its_tool(store, shop, deploy):
    await leave_open(store, clerk(paying(1), DOWN, tools=[shop.tool()]))
    today = clerk("Done", **DEPLOYS[deploy](shop))
    assert await resume(store, today) == "Done"
    assert "paid 1" in str(await today.model_context.get_messages())
    assert shop.tried == [1]


async def test_a_subclass_may_edit_the_prompt_and_call_a_model_first(store, shop):
    await leave_open(store, clerk(paying(1), DOWN, tools=[shop.tool()]))

    class Screened(AssistantAgent):
        async def on_messages_stream(self, messages, cancellation_token):
            await ask(Model("No"), "Is this spam?")
            async for item in super().on_messages_stream(messages, cancellation_token):
                yield item

    today = Screened("clerk", Model("Done"), tools=[shop.tool()], max_tool_iterations=2)
    assert await resume(store, today) == "Done"
    assert shop.tried == [1]


async def test_a_model_that_repeats_the_call_under_its_new_name_diverges(store, shop):
    await leave_open(store, clerk(paying(1), DOWN, tools=[shop.tool()]))
    with pytest.raises(DivergenceError, match="'pay_v2' is new"):
        await resume(store, clerk(paying(1, tool="pay_v2"), tools=[shop.tool("pay_v2")]))
    assert await resume(store, clerk("Done", tools=[shop.tool()])) == "Done"
    assert shop.tried == [1]


@pytest.mark.parametrize("deploy", ["renamed", "removed", "retyped"])
async def test_an_approved_call_that_can_no_longer_run_is_named(store, shop, deploy):
    gated = [shop.tool(needs_approval=True)]
    await leave_open(store, clerk(paying(1), tools=gated), answer=True)
    with pytest.raises(DivergenceError, match=r'pay\({"order": 1}\) was approved'):
        await resume(store, clerk("Done", **DEPLOYS[deploy](shop)))
    assert await resume(store, clerk("Done", tools=gated)) == "Done"
    assert shop.tried == [1]


async def test_a_cut_off_call_whose_tool_is_gone_is_named(store):
    shop = Shop(stuck=[1])
    async with Conversation(solo(clerk(paying(1), tools=[shop.tool()])), store, "t") as chat:
        await shop.cancelled(chat)
    with pytest.raises(DivergenceError, match="was cut off"):
        await resume(store, clerk("Done"))


@pytest.mark.parametrize("deploy", DEPLOYS)
async def test_a_declined_call_never_runs(store, shop, deploy):
    await leave_open(store, clerk(paying(1), tools=[shop.tool(needs_approval=True)]), answer=False)
    today = clerk("Done", **DEPLOYS[deploy](shop))
    assert await resume(store, today) == "Done"
    assert "declined" in str(await today.model_context.get_messages())
    assert shop.tried == []


async def test_an_open_ask_still_waits_when_its_tool_is_no_longer_gated(store, shop):
    await leave_open(store, clerk(paying(1), tools=[shop.tool(needs_approval=True)]))
    assert await resume(store, clerk("Done", tools=[shop.tool()])) == "waiting"
    assert shop.tried == []


async def test_equal_calls_in_one_reply_are_answered_apart(store, shop):
    agent = clerk(paying(1, 1), "Done", tools=[shop.tool(needs_approval=True)])
    async with Conversation(solo(agent), store, "t") as chat:
        await chat.run(task="Go")
        for each, answer in zip(chat.waiting, [False, True], strict=True):
            await chat.answer(each.id, answer)
        await chat.resume()
    assert [result.is_error for result in agent.model.prompts[-1][-1]] == [True, False]
    assert shop.tried == [1]


async def test_an_agent_tool_that_is_renamed_diverges_and_comes_back(store, shop, impatient):
    def boss(name, *replies):
        aide = assistant(name, paying(1), tools=[shop.tool()])
        return clerk(*replies, tools=[AgentTool(aide)])

    await leave_open(store, boss("aide", calls(("aide", {"task": "Pay"})), DOWN))
    with pytest.raises(DivergenceError):
        await resume(store, boss("helper", calls(("helper", {"task": "Pay"})), "Done"))
    today = boss("aide", "Done")
    assert await resume(store, today) == "Done"
    assert "paid 1" in last_prompt(today)
    assert shop.tried == [1]


@pytest.mark.parametrize(
    ("plan", "tried"),
    [
        ((1, "a", 2), [1, 2]),
        (("new", 1, "a", "newer", 2), [1, 2]),
        ((1, 2), [1, 2]),
        ((1, "a", 2, 3), [1, 2, 3]),
        ((1, "a", 2, 1), [1, 2, 1]),
    ],
)
async def test_calls_that_are_no_effects_come_and_go_and_an_effect_may_follow(store, shop, plan, tried):
    await leave_open(store, steps(shop, 1, "a", 2, DOWN))
    await resume(store, steps(shop, *plan))
    assert shop.tried == tried


@pytest.mark.parametrize("plan", [(3, 1, 2), (1, 3, 2), (1, 20), (1,), (2,), (2, 3)])
async def test_an_effect_that_is_put_first_changed_or_dropped_diverges_before_any_starts(store, shop, plan):
    await leave_open(store, steps(shop, 1, 2, DOWN))
    with pytest.raises(DivergenceError):
        await resume(store, steps(shop, *plan))
    assert await resume(store, steps(shop, 1, 2)) == "['paid 1', 'paid 2']"
    assert shop.tried == [1, 2]


async def test_code_that_catches_a_divergence_starts_nothing_after_it(store, shop):
    async def work():
        for order in 3, 1, 4:
            with suppress(Exception):
                await step("pay", shop.pay, order)

    await leave_open(store, steps(shop, 1, DOWN))
    with pytest.raises(DivergenceError):
        await resume(store, Script(work))
    assert shop.tried == [1]


@pytest.mark.parametrize(
    ("prompt", "said"),
    [("Write a short reply to this letter", "old"), ("Write a kind reply to this letter", "new")],
)
async def test_your_own_model_call_is_read_back_only_for_an_equal_prompt(store, prompt, said):
    async def work(text, model):
        reply = await ask(model, text)
        await ask(model, "Last")
        return reply.content

    await leave_open(store, Script(lambda: work("Write a short reply to this letter", Model("old", DOWN))))
    assert await resume(store, Script(lambda: work(prompt, Model("new", "new")))) == said


async def test_equal_steps_in_tasks_keep_their_results_in_any_order(store):
    numbers = iter(range(100))

    async def draw():
        return next(numbers)

    def script(order, model):
        async def work():
            turns = {name: asyncio.Event() for name in order}

            async def task(name):
                await step("begin", str, name)
                await turns[name].wait()
                drawing = step("draw", draw)
                for later in order[order.index(name) + 1 :][:1]:
                    turns[later].set()
                return await drawing

            turns[order[0]].set()
            drawn = await asyncio.gather(*map(task, "abc"))
            await ask(model, "Last")
            return drawn

        return Script(work)

    await leave_open(store, script("cab", Model(DOWN)))
    assert await resume(store, script("abc", Model("Fine"))) == "[1, 2, 0]"


async def test_reading_a_step_back_claims_those_inside_it(store, shop):
    async def both():
        return [await step("pay", shop.pay, order) for order in (1, 2)]

    async def work(model):
        await step("both", both)
        await ask(model, "Last")
        await step("pay", shop.pay, 3)

    await leave_open(store, Script(lambda: work(Model(DOWN))))
    await resume(store, Script(lambda: work(Model("Fine"))))
    assert shop.tried == [1, 2, 3]
    assert len(set(shop.keys)) == 3


@pytest.mark.parametrize("nested", [False, True])
async def test_the_recorded_speaker_stands(store, shop, nested):
    def team(choice):
        members = [
            assistant("clerk", paying(1), tools=[shop.tool(needs_approval=True)]),
            assistant("other", "Hi"),
        ]
        inner = SelectorGroupChat(members, Model(), selector_func=lambda _: choice, max_turns=1, name="inner")
        return solo(inner) if nested else inner

    async with Conversation(team("clerk"), store, "t") as chat:
        await chat.run(task="Go")
        await chat.answer(chat.waiting[0].id, True)
    async with Conversation(team("other"), store, "t") as chat:
        assert (await chat.resume()).messages[-1].to_text() == "paid 1"


async def test_a_selector_function_may_take_steps(store, shop):
    async def choose(thread):
        await step("pay", shop.pay, 1)
        return "clerk"

    def team(reply):
        return SelectorGroupChat(
            [clerk(reply), assistant("other")], Model(), selector_func=choose, max_turns=1
        )

    async with Conversation(team(DOWN), store, "t") as chat:
        with pytest.raises(AgentError):
            await chat.run(task="Go")
    async with Conversation(team("Done"), store, "t") as chat:
        assert (await chat.resume()).messages[-1].to_text() == "Done"
    assert (await replay(team("Unused"), store, "t")).turns == 1
    assert shop.tried == [1]


async def test_a_memory_remembers_the_same_when_the_turn_runs_again(store, shop):
    def remembering(fact, *replies):
        memory = ListMemory(memory_contents=[MemoryContent(content=fact, mime_type="text/plain")])
        return clerk(*replies, tools=[shop.tool()], memory=[memory])

    await leave_open(store, remembering("likes tea", paying(1), DOWN))
    await resume(store, today := remembering("likes coffee", "Done"))
    assert "likes tea" in last_prompt(today)
    assert "coffee" not in last_prompt(today)
    assert (await replay(solo(remembering("likes gin")), store, "t")).turns == 1


class Direct(FunctionTool):
    async def run_json(self, args, cancellation_token, call_id=None):
        return await self.run(self.args_type()(**args), cancellation_token)


class Bypass(StaticWorkbench):
    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        self.overridden.append(name)
        return await super().call_tool(name, arguments, cancellation_token, call_id)


@pytest.mark.parametrize("kind", ["run_json", "call_tool"])
async def test_an_override_waits_for_approval_and_is_not_run_by_a_replay(store, shop, kind):
    overridden = []

    def agent(*replies):
        if kind == "run_json":
            return clerk(*replies, tools=[Direct(shop.pay, "Pays.", needs_approval=True)])
        workbench = Bypass([shop.tool(needs_approval=True)])
        workbench.overridden = overridden
        return clerk(*replies, workbench=workbench)

    await leave_open(store, agent(paying(1)), answer=True)
    assert shop.tried == overridden == []
    await resume(store, agent("Done"))
    await replay(solo(agent()), store, "t")
    assert (shop.tried, len(overridden)) == ([1], kind == "call_tool")


async def test_a_remote_agent_in_this_process_is_a_scope(store, shop):
    for model in Model(paying(1), DOWN), Model("Done"):
        async with LocalRuntime() as runtime:
            options = {"tools": [shop.tool(at_most_once=True)], "max_tool_iterations": 2}
            await RemoteAgent.host(runtime, "far", lambda: AssistantAgent("far", model, **options))  # noqa: B023
            remote = RemoteAgent("far", runtime)
            said = await (resume if shop.tried else leave_open)(store, remote)
    assert (said, shop.tried) == ("Done", [1])


@pytest.mark.parametrize("name", ["pay", "pay_v2"])
async def test_a_tool_agent_is_a_scope(store, shop, name):
    for model, tool in (Model(paying(1, 2), DOWN), shop.tool()), (Model("Done"), shop.tool(name)):
        async with LocalRuntime() as runtime:
            await ToolAgent.register(runtime, "tools", lambda tool=tool: ToolAgent("Tools", [tool]))

            async def work(model=model, tool=tool, runtime=runtime):
                task = [UserMessage(content="Pay", source="user")]
                return await tool_agent_caller_loop(runtime, AgentId("tools", "a"), model, task, [tool])

            said = await (resume if shop.tried else leave_open)(store, Script(work))
    assert "paid 2" in said
    assert shop.tried == [1, 2]

"""Tools and workbenches in a conversation: a call that is read back leaves all as the real one did."""

from collections import Counter
from enum import Enum

import anyio
import pytest
from pydantic import BaseModel

from greenroom.agents.messages import TextMessage, ToolCallExecutionEvent
from greenroom.agents.tools import (
    AgentTool,
    BaseTool,
    BaseToolWithState,
    FunctionTool,
    StaticWorkbench,
    TextResultContent,
    ToolResult,
    Workbench,
)
from greenroom.runtime import CancellationToken
from greenroom.state import open_store
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, replay
from support.chat import assistant, calls, part, said, token_error

PAY = calls(("pay", {}))


class Item(BaseModel):
    item: str = ""


class Cart(BaseModel):
    items: list[str]


def pay() -> str:
    return "paid"


def team(workbench, *replies):
    gate = StaticWorkbench([FunctionTool(pay, "", needs_approval=True)])
    agent = assistant("a", *replies, workbench=[workbench, gate], max_tool_iterations=3)
    return RoundRobinGroupChat([agent], max_turns=1)


def adding(*items):
    return calls(*[("add", {"item": item}) for item in items])


async def resumed(make_workbench, request):
    """Make the calls, wait for a person, finish on a new team, and replay. Gives results and state."""
    async with open_store(":memory:") as store:
        async with Conversation(team(make_workbench(), request, PAY), store, "c") as chat:
            shown = (await chat.run(task="go")).messages
            await chat.answer(chat.waiting[0].id, True)
        async with Conversation(second := team(make_workbench(), "done"), store, "c") as chat:
            shown = [*shown, *(await chat.run()).messages]
        await replay(team(make_workbench()), store, "c")
    results, _ = (message.content for message in shown if isinstance(message, ToolCallExecutionEvent))
    state = part(await second.save_state(), "a")["agent_state"]
    return [result.content for result in results], state.get("workbenches", {}).get("0")


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        ({8, 16, 24, 32, 0, 40}, set[int]),
        (Counter("aab"), dict[str, int]),
        (Enum("Color", {"RED": "red"}, type=str).RED, str),
    ],
)
async def test_a_result_reads_as_it_did_though_an_equal_value_would_not(value, declared):
    def look(limit: float) -> declared:
        return value

    request = calls(("look", '{"limit": NaN}'))
    texts, _ = await resumed(lambda: StaticWorkbench([FunctionTool(look, "")]), request)
    assert texts == [str(value)]


class Report(BaseTool):
    """Its result has no plain form, and only the tool knows how to word it."""

    def __init__(self):
        super().__init__(Item, range, "report", "")

    async def run(self, args, cancellation_token):
        return range(3)

    def return_value_as_string(self, value):
        return f"up to {value.stop}"


async def test_a_tools_own_wording_is_read_back():
    assert (await resumed(lambda: StaticWorkbench([Report()]), calls(("report", {}))))[0] == ["up to 3"]


async def test_a_tools_own_wording_is_not_applied_to_what_a_person_reports():
    token = CancellationToken()

    class CutOff(Report):
        at_most_once = True

        async def run(self, args, cancellation_token):
            token.cancel()
            await anyio.sleep_forever()

    async with open_store(":memory:") as store:
        made = team(StaticWorkbench([CutOff()]), calls(("report", {})), "done")
        async with Conversation(made, store, "c") as chat:
            with pytest.raises(token_error()):
                await chat.run(task="go", cancellation_token=token)
            await chat.run()
            await chat.answer(chat.waiting[0].id, "up to 5")
            assert (await chat.run()).messages[0].content[0].content == "up to 5"


class Add(BaseToolWithState):
    def __init__(self):
        super().__init__(Item, str, Cart, "add", "")
        self.items = []

    async def run(self, args, cancellation_token):
        await anyio.sleep(0.05 if args.item == "slow" else 0)
        self.items.append(args.item)
        return "added"

    def save_state(self):
        return Cart(items=self.items)

    def load_state(self, state):
        self.items = list(state.items)


async def test_parallel_calls_lose_none_of_a_tools_state():
    _, state = await resumed(lambda: StaticWorkbench([Add()]), adding("slow", "quick"))
    assert state == {"tools": {"add": {"items": ["slow", "quick"]}}}


async def test_approvals_in_any_order_lose_none_of_a_tools_state():
    tool = Add()
    tool.needs_approval = True
    made = team(StaticWorkbench([tool]), adding("one", "two"), "done")
    async with open_store(":memory:") as store, Conversation(made, store, "c") as chat:
        await chat.run(task="go")
        while chat.waiting:
            await chat.answer(chat.waiting[-1].id, True)
            await chat.run()
    assert tool.items == ["one", "two"]


class Shelf(Workbench):
    """Its state is empty until something is added. `log` has each call that really ran."""

    def __init__(self, log):
        self.log, self.items = log, {}

    async def list_tools(self):
        return [{"name": "add"}]

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        self.log.append(arguments["item"])
        if self.log == ["fragile"]:
            raise OSError("down")
        self.items[arguments["item"]] = 1
        return ToolResult(name=name, result=[TextResultContent(content="added")])

    async def save_state(self):
        return dict(self.items)

    async def load_state(self, state):
        self.items = dict(state)

    async def start(self):
        pass

    stop = reset = start


class StreamingShelf(Shelf):
    async def call_tool_stream(self, name, arguments=None, cancellation_token=None, call_id=None):
        self.log.append("stream")
        yield TextMessage(content="adding", source="shelf")
        yield await self.call_tool(name, arguments)


@pytest.mark.parametrize(("kind", "ran"), [(Shelf, ["jam"]), (StreamingShelf, ["stream", "jam"])])
async def test_a_workbench_is_called_once_and_keeps_its_state(kind, ran):
    log = []
    assert await resumed(lambda: kind(log), adding("jam")) == (["added"], {"jam": 1})
    assert log == ran


async def test_a_workbench_that_fails_the_turn_is_tried_again():
    made = team(Shelf([]), adding("fragile"), "done")
    async with open_store(":memory:") as store, Conversation(made, store, "c") as chat:
        with pytest.raises(AgentError, match="down"):
            await chat.run(task="go")
        assert said(await chat.run()) == ["done"]


async def test_a_load_empties_a_workbench_that_was_empty():
    agent = assistant("a", adding("jam"), workbench=(shelf := Shelf([])))
    before = await agent.save_state()
    await agent.run()
    await agent.load_state(before)
    assert (shelf.log, shelf.items) == (["jam"], {})


@pytest.mark.parametrize("approved", [True, False])
async def test_an_agent_as_a_tool_may_need_approval(approved):
    def made(*replies):
        tool = AgentTool(inner := assistant("inner", "hello"))
        tool.needs_approval = True
        return team(StaticWorkbench([tool]), *replies), inner.model.prompts

    first, prompts = made(calls(("inner", {"task": "greet"})), "done")
    async with open_store(":memory:") as store:
        async with Conversation(first, store, "c") as chat:
            await chat.run(task="go")
            assert ([ask.prompt for ask in chat.waiting], prompts) == (['Run inner({"task": "greet"})?'], [])
            await chat.answer(chat.waiting[0].id, approved)
            await chat.run()
        await replay(made()[0], store, "c")
    assert len(prompts) == approved


class Tally(BaseTool):
    """Its state is empty until something is added."""

    def __init__(self):
        super().__init__(Item, str, "add", "")
        self.items = {}

    async def run(self, args, cancellation_token):
        await anyio.sleep(0.05 if args.item == "slow" else 0)
        self.items[args.item] = len(self.items)
        return "added"

    async def save_state_json(self):
        return dict(self.items)

    async def load_state_json(self, state):
        self.items = dict(state)


async def test_parallel_calls_take_turns_though_the_tools_state_starts_empty():
    _, state = await resumed(lambda: StaticWorkbench([Tally()]), adding("slow", "quick"))
    assert state == {"tools": {"add": {"slow": 0, "quick": 1}}}


async def test_parallel_calls_lose_none_of_a_workbenchs_state_that_starts_empty():
    class Overtaken(Shelf):
        async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
            while arguments["item"] == "slow" and not self.items:
                await anyio.sleep(0.01)
            return await super().call_tool(name, arguments)

    _, state = await resumed(lambda: Overtaken([]), adding("slow", "quick"))
    assert state == {"slow": 1, "quick": 1}


async def test_parallel_calls_to_a_tool_with_no_state_overlap():
    arrived = []

    async def add(item: str) -> str:
        arrived.append(item)
        while len(arrived) < 2:
            await anyio.sleep(0.01)
        return item

    with anyio.fail_after(30):
        texts, _ = await resumed(lambda: StaticWorkbench([FunctionTool(add, "")]), adding("one", "two"))
    assert texts == ["one", "two"]

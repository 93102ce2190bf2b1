import functools
import threading
from datetime import date
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from greenroom.agents.tools import (
    AgentTool,
    BaseStreamTool,
    BaseToolWithState,
    FunctionTool,
    NotApprovedError,
    StaticWorkbench,
    TeamTool,
    ToolOverride,
)
from greenroom.runtime import CancellationToken
from greenroom.teams import RoundRobinGroupChat
from support.chat import Talker, assistant, calls, failing, said, through_json


class Size(Enum):
    BIG = "big"


class Tree(BaseModel):
    children: list["Tree"] = []


class Nothing(BaseModel):
    pass


class Count(BaseModel):
    value: int


def rich(when: date, size: Size, tree: Tree, unit: Literal["c", "f"] = "c", note: str | None = None):
    return when.year, size, len(tree.children), unit, note


def reserved(json: int, schema: int, keys: int, model_config: int, _id: int, copy: int = 6):
    return json, schema, keys, model_config, _id, copy


def spread(a: int, b: int = 2, /, *rest, c: int, **more):
    return a, b, c


def quoted(a: "list[int]", b: int = Field(5, description="five")):
    return a, b


class Service:
    async def __call__(self, a: int):
        return a

    def method(self, a: int):
        return -a


def secret(a: int, key: str):
    return a, key


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (
            rich,
            {"when": "2020-01-02", "size": "big", "tree": {"children": [{"children": []}]}},
            (2020, Size.BIG, 1, "c", None),
        ),
        (reserved, {"json": 1, "schema": 2, "keys": 3, "model_config": 4, "_id": 5}, (1, 2, 3, 4, 5, 6)),
        (spread, {"a": 1, "c": 3}, (1, 2, 3)),
        (quoted, {"a": [1]}, ([1], 5)),
        (Service(), {"a": 1}, 1),
        (Service().method, {"a": 1}, -1),
        (functools.cache(secret), {"a": 1, "key": "k"}, (1, "k")),
        (functools.partial(secret, key="mine"), {"a": 1}, (1, "mine")),
    ],
)
async def test_a_signature_gives_a_schema_and_a_call(function, arguments, expected):
    tool = FunctionTool(function, "")
    jsonschema.validate(arguments, tool.schema["parameters"])
    assert await tool.run_json(arguments, CancellationToken()) == expected


async def test_a_model_cannot_replace_what_a_partial_has_bound():
    tool = FunctionTool(functools.partial(secret, key="mine"), "")
    assert await tool.run_json({"a": 1, "key": "theirs"}, CancellationToken()) == (1, "mine")


async def test_a_sync_tool_runs_in_a_thread_with_the_token():
    def probe(city: Annotated[str, "Where"], cancellation_token: CancellationToken):
        return threading.get_ident(), cancellation_token

    tool, token = FunctionTool(probe, ""), CancellationToken()
    ident, given = await tool.run_json({"city": "Oslo"}, token)
    assert ident != threading.get_ident() and given is token
    assert tool.schema["parameters"]["properties"] == {
        "city": {"description": "Where", "title": "City", "type": "string"}
    }


def test_bad_signatures_are_named():
    with pytest.raises(TypeError, match="'x' of the tool 'f'"):
        FunctionTool(lambda x: x, "", name="f")
    with pytest.raises(ValueError, match="strict"):
        _ = FunctionTool(quoted, "", strict=True).schema


async def test_a_tool_that_needs_approval_never_runs_without_it():
    with pytest.raises(NotApprovedError):
        await FunctionTool(Service(), "", needs_approval=True).run_json({"a": 1}, CancellationToken())


async def test_a_workbench_offers_a_tool_under_another_name():
    bench = StaticWorkbench([FunctionTool(Service().method, "")], {"method": ToolOverride(name="negate")})
    agent = assistant("a", calls(("negate", {"a": 2}), ("method", {"a": 2})), workbench=bench)
    assert [result.is_error for result in (await agent.run()).messages[-1].results] == [False, True]


class Counter(BaseToolWithState):
    def __init__(self):
        super().__init__(Nothing, int, Count, "count", "")
        self.value = 0

    async def run(self, args, cancellation_token):
        self.value += 1
        return self.value

    def save_state(self):
        return Count(value=self.value)

    def load_state(self, state):
        self.value = state.value


async def test_a_tools_state_is_saved_with_its_agent():
    first, second = (assistant("a", calls(("count", {})), tools=[Counter()]) for _ in range(2))
    await first.run()
    await second.load_state(through_json(await first.save_state()))
    assert said(await second.run()) == ["2"]


async def test_the_last_item_of_a_streaming_tool_is_its_result():
    class Steps(BaseStreamTool):
        async def run(self, args, cancellation_token):
            raise NotImplementedError

        async def run_stream(self, args, cancellation_token):
            for n in range(args.value):
                yield n

    agent = assistant("a", calls(("steps", {"value": 3})), tools=[Steps(Count, int, "steps", "")])
    assert said(await agent.run()) == ["2"]


def agent_tool(inner):
    return AgentTool(inner)


def team_tool(inner):
    return TeamTool(RoundRobinGroupChat([inner], max_turns=1), "inner", "")


def boss(tool, *tasks):
    return assistant("boss", calls(*[("inner", {"task": task}) for task in tasks]), tools=[tool])


@pytest.mark.parametrize("wrap", [agent_tool, team_tool])
class TestRunnerAsTool:
    async def test_parallel_calls_take_turns(self, wrap):
        inner = Talker("inner", failing(2))
        result = await boss(wrap(inner), "x", "y", "z").run()
        assert [each.is_error for each in result.messages[-1].results] == [False, True, False]
        assert (inner.heard, said(result)[:2]) == (["x", "y", "z"], ["x", "inner1"])

    async def test_its_talk_is_saved(self, wrap):
        first, second = boss(wrap(Talker("inner")), "x"), boss(wrap(Talker("inner")), "y")
        await first.run()
        await second.load_state(through_json(await first.save_state()))
        assert said(await second.run())[-1] == "inner: inner2"

    async def test_its_talk_outlives_neither_a_reset_nor_the_load_of_a_state_without_it(self, wrap):
        inner = Talker("inner")
        agent = boss(wrap(inner), "private")
        await agent.run()
        await agent.load_state(await assistant("boss").save_state())
        assert inner.heard == []
        inner.heard.append("private")
        await agent.on_reset(CancellationToken())
        assert inner.heard == []

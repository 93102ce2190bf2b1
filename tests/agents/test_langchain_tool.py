"""LangChainToolAdapter, with langchain-core's own tools."""

import json
import threading
from typing import Annotated

import pytest
from langchain_core.tools import InjectedToolArg, StructuredTool, Tool, tool
from pydantic import AfterValidator, BaseModel

from greenroom.agents.tools import LangChainToolAdapter, StaticWorkbench
from greenroom.runtime import CancellationToken
from greenroom.state import ConfigError
from support.chat import assistant, calls, token_error
from support.langchain_tools import Greeter, add


async def call(langchain_tool, **arguments):
    return await LangChainToolAdapter(langchain_tool).run_json(arguments, CancellationToken())


async def test_an_assistant_calls_a_tool():
    adapter = LangChainToolAdapter(add)
    assert (adapter.name, adapter.description) == ("add", "Add two numbers.")
    assert adapter.schema["parameters"]["required"] == ["a"]
    agent = assistant("a", calls(("add", {"a": 1})), tools=[adapter])
    assert (await agent.run(task="Add.")).messages[-1].content == "3"


async def test_each_way_to_write_a_tool_is_called_as_its_schema_says():
    schema = {"type": "object", "properties": {"word": {"type": "string"}}}
    for each in (
        Greeter(),
        Tool("greet", lambda text: f"Hello, {text}", "Greets."),
        StructuredTool(name="greet", args_schema=schema, func=lambda word: f"Hello, {word}"),
    ):
        [name] = LangChainToolAdapter(each).schema["parameters"]["properties"]
        assert await call(each, **{name: "Ann"}) == "Hello, Ann"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_async_tool_runs_on_the_loop():
    @tool
    async def where() -> int:
        """Name the thread."""
        return threading.get_ident()

    class Async(Greeter):
        async def _arun(self, who: str):
            return threading.get_ident()

    assert await call(where) == await call(Async(), who="Ann") == threading.get_ident()


async def test_arguments_are_validated_once_and_arrive_as_their_types():
    class Line(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]

    @tool
    def total(lines: list[Line]) -> int:
        """Add up."""
        return sum(line.cents for line in lines)

    assert await call(total, lines=[{"cents": 1}, {"cents": "2"}]) == 300
    result = await StaticWorkbench([LangChainToolAdapter(total)]).call_tool("total", {"lines": 1})
    assert result.is_error and "valid list" in result.to_text()


async def test_a_model_neither_sees_nor_gives_an_injected_argument():
    @tool
    def whose(item: str, user: Annotated[str, InjectedToolArg] = "guest") -> str:
        """Name the owner."""
        return f"{user}'s {item}"

    assert list(LangChainToolAdapter(whose).schema["parameters"]["properties"]) == ["item"]
    assert await call(whose, item="hat", user="admin") == "guest's hat"


async def test_cancelling_leaves_a_blocked_tool_behind():
    token, release = CancellationToken(), threading.Event()

    @tool
    def block() -> None:
        """Wait."""
        token.cancel()
        release.wait()

    with pytest.raises(token_error()):
        await LangChainToolAdapter(block).run_json({}, token)
    release.set()


@pytest.mark.parametrize(
    ("original", "arguments", "result"),
    [(add, {"a": 5}, 7), (Greeter(greeting="Moin"), {"who": "Ann"}, "Moin, Ann")],
)
async def test_a_dump_loads_with_trust(original, arguments, result):
    adapter = LangChainToolAdapter(original)
    adapter.at_most_once = True
    config = json.loads(adapter.dump_component().model_dump_json())
    with pytest.raises(ConfigError, match="trusted=True"):
        LangChainToolAdapter.load_component(config)
    loaded = LangChainToolAdapter.load_component(config, trusted=True)
    assert loaded.at_most_once and await loaded.run_json(arguments, CancellationToken()) == result


def test_a_dump_masks_a_key_and_refuses_a_tool_with_no_name():
    dump = LangChainToolAdapter(Greeter(api_key="made-up")).dump_component()
    assert json.loads(dump.model_dump_json())["config"]["settings"] == {"api_key": "**********"}
    with pytest.raises(ConfigError, match="langchain_tool: a config cannot name the tool 'greet'"):
        LangChainToolAdapter(Tool("greet", lambda text: text, "Greets.")).dump_component()


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="Expected a LangChain tool, not function"):
        LangChainToolAdapter(call)

import anyio
import pytest

from greenroom.agents.models import FunctionCall, UserMessage
from greenroom.agents.tools import (
    FunctionTool,
    InvalidToolArgumentsException,
    ToolAgent,
    ToolExecutionException,
    ToolNotFoundException,
    tool_agent_caller_loop,
)
from greenroom.runtime import AgentId, LocalRuntime
from support.chat import Model, calls

TOOLS = AgentId("tools", "default")


def invert(n: int):
    return 1 / n


async def serve(runtime, *functions):
    await ToolAgent.register(
        runtime, "tools", lambda: ToolAgent("", [FunctionTool(f, "") for f in functions])
    )


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "text"),
    [
        ("other", "{}", ToolNotFoundException, "Tool not found: other"),
        ("invert", "{", InvalidToolArgumentsException, "Invalid arguments"),
        ("invert", "", ToolExecutionException, "Field required"),
        ("invert", '{"n": 0}', ToolExecutionException, "division by zero"),
    ],
)
async def test_each_failure_has_its_exception(name, arguments, kind, text):
    async with LocalRuntime() as runtime:
        await serve(runtime, invert)
        with pytest.raises(kind, match=text) as caught:
            await runtime.send_message(FunctionCall("7", arguments, name), TOOLS)
    assert (caught.value.call_id, caught.value.name) == ("7", name)


async def test_the_loop_runs_calls_at_once_and_tells_the_model_of_failures():
    event = anyio.Event()

    async def wait():
        await event.wait()

    async def release():
        event.set()

    model = Model(
        calls(("wait", {}), ("release", {})), calls(("invert", {"n": 2}), ("invert", {"n": 0})), "Done"
    )
    async with LocalRuntime() as runtime:
        await serve(runtime, invert, wait, release)
        new = await tool_agent_caller_loop(
            runtime, TOOLS, model, [UserMessage(content="go", source="user")], []
        )
    assert [(each.content, each.is_error) for each in new[3].content] == [
        ("0.5", False),
        ("Error: division by zero", True),
    ]
    assert [*model.prompts[-1], "Done"] == ["go", *(message.content for message in new)]

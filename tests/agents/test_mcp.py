"""Against a real MCP server, on each transport."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from greenroom import Actor, handler, wait_for
from greenroom.agents.models import Image
from greenroom.agents.tools import ToolOverride
from greenroom.agents.tools.mcp import (
    McpWorkbench,
    SseServerParams,
    StdioMcpToolAdapter,
    StdioServerParams,
    StreamableHttpMcpToolAdapter,
    StreamableHttpServerParams,
    create_mcp_server_session,
    mcp_server_tools,
)
from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import open_store
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, replay
from support import model_server
from support.acting import alive, cut_off, run_example, until
from support.chat import Model, assistant, calls, said
from support.programs import free_port

SERVER = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
TOOLS = ["add", "env_get", "pid", "media", "fail", "note", "wait", "consult"]
KEY = {"x-key": "secret"}

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # a server takes a second to start


def stdio(**options):
    return StdioServerParams(command=sys.executable, args=[SERVER], read_timeout_seconds=60, **options)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(kind, port):
    with subprocess.Popen([sys.executable, SERVER, str(port), kind]) as process:
        try:
            while process.poll() is None and not listening(port):
                time.sleep(0.02)
            yield
        finally:
            process.kill()


def over_http(port):
    return StreamableHttpServerParams(url=f"http://127.0.0.1:{port}/mcp", headers=KEY)


@pytest.fixture(scope="module")
def http():
    with serving("http", port := free_port()):
        yield over_http(port)


@pytest.fixture(scope="module")
def sse():
    with serving("sse", port := free_port()):
        yield SseServerParams(url=f"http://127.0.0.1:{port}/sse", headers=KEY)


@pytest.fixture(params=["stdio", "http", "sse"])
def params(request):
    return stdio() if request.param == "stdio" else request.getfixturevalue(request.param)


async def text(workbench, name, arguments=None):
    result = await workbench.call_tool(name, arguments)
    assert not result.is_error, result
    return result.to_text()


async def test_tools_pages_images_errors_and_cancellation(params, tmp_path):
    async with McpWorkbench(params) as workbench:
        assert workbench.initialize_result.instructions == "Be kind."
        tools = await workbench.list_tools()
        assert [tool["name"] for tool in tools] == TOOLS
        assert (tools[0]["description"], tools[0]["parameters"]["required"]) == (
            "Add two numbers.",
            ["a", "b"],
        )

        words, picture, sound = [part.content for part in (await workbench.call_tool("media")).result]
        assert (words, type(picture)) == ("Look:", Image)
        assert json.loads(sound) == {"type": "audio", "mimeType": "audio/wav"}

        for name, arguments, cause in [
            ("fail", {}, "flour"),
            ("add", {"a": "x"}, "integer"),
            ("gone", {}, "gone"),
        ]:
            result = await workbench.call_tool(name, arguments)
            assert (result.is_error, cause in result.to_text()) == (True, True)

        mark = tmp_path / "mark"
        await cut_off(lambda token: workbench.call_tool("wait", {"path": str(mark)}, token), mark.exists)
        await until(lambda: mark.read_text() == "stopped")
        assert await text(workbench, "add", {"a": 1, "b": 2}) == "3"
    assert workbench.initialize_result is None


async def test_prompts_resources_and_sampling(http):
    async with McpWorkbench(http, model_client=(model := Model("Soup."))) as workbench:
        assert [prompt.name for prompt in (await workbench.list_prompts()).prompts] == ["greet"]
        assert (await workbench.get_prompt("greet", {"name": "Ada"})).messages[0].content.text == "Greet Ada."
        [resource] = (await workbench.list_resources()).resources
        assert (await workbench.read_resource(resource.uri)).contents[0].text == "soup"
        assert (await workbench.list_resource_templates()).resource_templates[0].name == "dish"
        assert await text(workbench, "consult", {"question": "Lunch?"}) == "Soup."
    assert model.prompts == [["Be brief.", "Lunch?"]]


async def test_overrides_rename_and_cannot_clash(http):
    async with McpWorkbench(http, {"add": ToolOverride(name="plus", description="Sum.")}) as workbench:
        assert await text(workbench, "plus", {"a": 1, "b": 2}) == "3"
        assert (await workbench.list_tools())[0]["description"] == "Sum."
    async with McpWorkbench(http, {"add": ToolOverride(name="pid")}) as workbench:
        with pytest.raises(ValueError, match="'add' and 'pid'"):
            await workbench.list_tools()


@pytest.mark.slow
async def test_a_server_that_dies_is_an_error_result_and_is_started_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hidden")
    workbench, notes, pids = McpWorkbench(stdio(env={"GIVEN": "yes"})), tmp_path / "notes", []

    async def ask_pid():
        pids.append(await text(workbench, "pid"))

    async with anyio.create_task_group() as group:  # first used by tasks that end before it does
        group.start_soon(ask_pid)
        group.start_soon(ask_pid)
    result = await workbench.call_tool("note", {"path": str(notes), "die": True})
    assert (result.is_error, "closed the connection" in result.to_text()) == (True, True)
    assert [await text(workbench, "env_get", {"name": n}) for n in ("GIVEN", "SOME_API_KEY")] == [
        "yes",
        "unset",
    ]
    await ask_pid()
    await workbench.stop()
    assert pids[0] == pids[1] != pids[2]
    assert (notes.read_text(), alive(pids[2])) == ("x", False)


@on_asyncio
async def test_an_http_server_may_die_and_return(tmp_path):
    workbench = McpWorkbench(over_http(port := free_port()))
    with serving("http", port):
        result = await workbench.call_tool("note", {"path": str(tmp_path / "notes"), "die": True})
        assert (result.is_error, f"127.0.0.1:{port}" in result.to_text()) == (True, True)
    with pytest.raises(ConnectionError, match="could not be reached"):
        await workbench.list_tools()
    with serving("http", port):
        async with workbench:
            assert await text(workbench, "add", {"a": 1, "b": 2}) == "3"


@pytest.mark.slow
@on_asyncio
async def test_a_listing_survives_an_idle_death_and_a_dropped_workbench_ends_its_server():
    workbench = McpWorkbench(stdio())
    os.kill(int(await text(workbench, "pid")), signal.SIGKILL)
    assert len(await workbench.list_tools()) == len(TOOLS)
    pid = await text(workbench, "pid")
    del workbench

    def has_ended():
        gc.collect()  # the first connection's error may hold the workbench until that has wound down
        return not alive(pid)

    await until(has_ended)


@pytest.mark.slow
@on_asyncio
async def test_endless_pages_are_refused():
    async with McpWorkbench(stdio(env={"ENDLESS": "1"})) as workbench:
        with pytest.raises(ValueError, match="pages of tools"):
            await workbench.list_tools()


async def test_a_server_that_cannot_start_is_named(tmp_path):
    with pytest.raises(ConnectionError, match=r"no-such-server could not be reached.*No such file"):
        await McpWorkbench(StdioServerParams(command=str(tmp_path / "no-such-server"))).start()
    with pytest.raises(ConnectionError, match="false could not be reached"):
        await McpWorkbench(StdioServerParams(command="false")).start()


async def test_a_call_that_takes_too_long_is_an_error_result(http, tmp_path):
    workbench = McpWorkbench(http.model_copy(update={"sse_read_timeout": 0.5}))
    result = await workbench.call_tool("wait", {"path": str(tmp_path / "mark")})
    await workbench.stop()
    assert (result.is_error, "time" in result.to_text().lower()) == (True, True), result


async def test_a_refused_key_is_an_error(http):
    with pytest.raises(ConnectionError, match="could not be reached"):
        await McpWorkbench(http.model_copy(update={"headers": None})).start()


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"\[mcp\]"):
        await McpWorkbench(stdio()).list_tools()


async def test_adapters_are_tools_that_replay(http, tmp_path):
    def team(tools, *replies):
        return RoundRobinGroupChat([assistant("cook", *replies, tools=tools)], max_turns=1)

    tools = await mcp_server_tools(http)
    assert [tool.name for tool in tools] == TOOLS
    assert type(tools[0]) is StreamableHttpMcpToolAdapter
    reply = calls(("note", {"path": str(notes := tmp_path / "notes")}), ("fail", {}))
    async with open_store(tmp_path / "runs.db") as store:
        async with Conversation(team(tools, reply), store, "c") as chat:
            noted, failed = (result := await chat.run(task="Go")).messages[-1].results
        assert said(await replay(team(tools), store, "c")) == said(result)
    assert json.loads(noted.content) == [{"type": "text", "text": "noted"}]
    assert (failed.is_error, "flour" in failed.content, notes.read_text()) == (True, True, "x")
    media = tools[TOOLS.index("media")]
    seen = json.loads(media.return_value_as_string(await media.run_json({}, CancellationToken())))
    assert seen[1] == {"type": "image", "mimeType": "image/png"}
    with pytest.raises(ValueError, match="no tool 'gone'"):
        await StreamableHttpMcpToolAdapter.from_server_params(http, "gone")


@on_asyncio
async def test_adapters_can_share_a_session():
    async with create_mcp_server_session(stdio()) as session:
        await session.initialize()
        tool = (await mcp_server_tools(stdio(), session))[TOOLS.index("pid")]
        first, second = [(await tool.run_json({}, CancellationToken()))[0].text for _ in range(2)]
    assert (type(tool), first, alive(first)) == (StdioMcpToolAdapter, second, False)


async def test_a_conversation_resumes_and_then_replays_with_the_server_gone(http, tmp_path):
    def team(workbench, *replies):
        agent = assistant("cook", *replies, workbench=workbench, max_tool_iterations=3)
        return RoundRobinGroupChat([agent], max_turns=1)

    note = calls(("note", {"path": str(notes := tmp_path / "notes")}), ("fail", {}))
    async with open_store(tmp_path / "runs.db") as store:
        async with (
            McpWorkbench(http) as bench,
            Conversation(team(bench, note, OSError()), store, "c") as chat,
        ):
            with pytest.raises(AgentError):
                await chat.run(task="Go")
        rest = calls(("env_get", {"name": "NO_SUCH"})), "Done."
        async with McpWorkbench(http) as bench, Conversation(team(bench, *rest), store, "c") as chat:
            result = await chat.run()
        assert result.messages[-2].content[0].content == "unset"
        gone = McpWorkbench(StdioServerParams(command=str(tmp_path / "gone")))
        assert said(await replay(team(gone), store, "c")) == ["Go", "Done."]
    assert notes.read_text() == "x"


async def test_a_handler_reads_the_same_prompts_and_resources_after_its_server_has_gone(http, tmp_path):
    benches, runs = [McpWorkbench(http)], []

    class Cook(Actor):
        @handler
        async def plan(self) -> None:
            bench = benches[-1]
            lists = (
                await bench.list_prompts(),
                await bench.list_resources(),
                await bench.list_resource_templates(),
            )
            greetings = [await bench.get_prompt("greet", {"name": name}) for name in ("Ada", "Bo")]
            runs.append([*lists, *greetings, await bench.read_resource("menu://today")])
            await bench.stop()
            benches.append(McpWorkbench(StdioServerParams(command=str(tmp_path / "gone"))))
            await wait_for("go")

    async with open_store(tmp_path / "runs.db") as store, LocalRuntime(store=store) as runtime:
        await Cook.register(runtime, "cook")
        call = await (cook := Cook.ref(runtime, "1")).plan.send()
        await until(lambda: len(benches) > 1)
        await runtime.signal(cook.id, "go")
        await call.result()
    first, second = runs
    assert first == second
    assert [each.messages[0].content.text for each in second[3:5]] == ["Greet Ada.", "Greet Bo."]
    assert second[5].contents[0].text == "soup"


def test_the_example_uses_its_own_server(tmp_path):
    script = (
        model_server.calls(("stock", {"item": "flour"})),
        lambda request: request["messages"][-1]["content"],
    )
    with model_server.ModelServer(*script) as server:
        output = run_example("mcp_tools.py", tmp_path, OPENAI_BASE_URL=server.url)
    assert output.rstrip().endswith("12 bags of flour")


@on_asyncio
async def test_a_call_is_traced_as_any_tools(http):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with LocalRuntime(tracer_provider=provider) as runtime, McpWorkbench(http) as workbench:
        agent = assistant("a", calls(("add", {"a": 1, "b": 2}), ("fail", {})), workbench=workbench)
        await RoundRobinGroupChat([agent], max_turns=1, runtime=runtime).run(task="Add.")
    errors = {span.name: span.attributes.get("error.type") for span in spans.get_finished_spans()}
    assert (errors["execute_tool add"], errors["execute_tool fail"]) == (None, "tool_error")

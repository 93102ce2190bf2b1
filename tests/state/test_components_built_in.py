"""Every built-in component, our own format, and the configs that AutoGen wrote."""

import functools
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import anthropic
import openai
import pytest
from pydantic import BaseModel

import greenroom.agents
import greenroom.teams
from greenroom import agents, teams
from greenroom.agents import context, executors, memory, messages, models, surfers, tools
from greenroom.agents.tools import mcp
from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import ComponentLoader, ConfigError, is_component_class, read_file
from greenroom.teams import conditions
from support.chat import calls, said
from support.langchain_tools import add
from support.model_server import ModelServer
from support.model_server import calls as wire_calls

CONFIGS = Path(__file__).parent / "configs"
PARTS = read_file(CONFIGS / "parts_from_autogen.json")
INFO = {"vision": True, "function_calling": True, "json_output": True, "structured_output": True}
INFO |= {"family": "unknown"}
URL = "http://127.0.0.1:0/v1"
HELLO = [models.SystemMessage(content="Be brief."), models.UserMessage(content="Hi", source="user")]
MCP_TOOL = {"name": "add", "inputSchema": {"type": "object", "properties": {"a": {"type": "integer"}}}}

load = ComponentLoader.load_component


class Order(BaseModel):
    item: str


def double(n: int) -> int:
    return 2 * n


def model(*replies):
    return models.ReplayChatCompletionClient(replies or ["Hi."], INFO)


def agent(name="a", **options):
    return agents.AssistantAgent(name, model(), **options)


def team():
    return teams.RoundRobinGroupChat([agent()], max_turns=1)


def executor():
    return executors.LocalCommandLineCodeExecutor(work_dir="work")


def graph():
    a, b = agent("a"), agent("b")
    builder = teams.DiGraphBuilder().add_node(a).add_node(b, "any").add_edge(a, b, "GO")
    return {"participants": [a, b], "graph": builder.build()}


@functools.cache
def sdk():
    return openai.AsyncOpenAI(api_key="unused", base_url=URL)


def arguments():
    """What builds each class. One that takes nothing need not be here."""
    stop, stdio = conditions.MaxMessageTermination(2), mcp.StdioServerParams(command="server", args=["-v"])
    named = {"name": "x", "model_client": model()}
    hosted = {"name": "x", "description": "", "model": "m", "instructions": "Help."}
    return {
        "AddressPolicy": {"allowed_hosts": ["example.com"], "allow_files": True},
        "AgentTool": {"agent": agent(), "return_value_as_last_message": True},
        "AnthropicChatCompletionClient": {"model": "m", "thinking": {"type": "adaptive"}},
        "AssistantAgent": named
        | {"tools": [double], "handoffs": ["b", agents.Handoff(target="c", message="Over.")]}
        | {"system_message": None, "output_content_type": Order, "memory": [memory.ListMemory()]},
        "AzureOpenAIChatCompletionClient": {"model": "m", "azure_endpoint": URL, "api_version": "1"},
        "BaseAnthropicChatCompletionClient": {
            "client": anthropic.AsyncAnthropic(api_key="unused", base_url=URL)
        }
        | {"create_args": {"model": "m"}},
        "BaseOpenAIChatCompletionClient": {"client": sdk(), "create_args": {"model": "m"}},
        "BufferedChatCompletionContext": {"buffer_size": 2, "initial_messages": HELLO},
        "ChatCompletionCache": {"client": model(), "store": models.InMemoryStore()},
        "CodeExecutorAgent": named | {"code_executor": executor(), "max_retries_on_error": 2},
        "CostTermination": {"max_usd": 0.5},
        "DelegatingChatCompletionClient": {"client": model()},
        "FallbackChatCompletionClient": {"clients": [model(), model()]},
        "FileSurfer": named | {"base_path": Path("."), "max_tool_iterations": 3},
        "FunctionCallTermination": {"function_name": "f"},
        "FunctionTool": {"func": double, "description": "", "needs_approval": True}
        | {"global_imports": ["os", executors.ImportFromModule("a", ["b", executors.Alias("c", "d")])]},
        "FunctionalTermination": {"func": double},
        "GraphFlow": graph(),
        "HandoffTermination": {"target": "user"},
        "HeadAndTailChatCompletionContext": {"head_size": 1, "tail_size": 2},
        "HttpTool": {"name": "t", "host": "127.0.0.1", "port": 1, "json_schema": MCP_TOOL["inputSchema"]},
        "LangChainToolAdapter": {"langchain_tool": add},
        "ListMemory": {"memory_contents": [memory.MemoryContent(content=b"\xff", mime_type="a/b")]},
        "LocalChatCompletionClient": {"model": Path("m.gguf"), "threads": 1, "seed": 1},
        "LocalCommandLineCodeExecutor": {"timeout": 5, "work_dir": Path("work"), "functions": [double]},
        "MagenticOne": {"client": model(), "hil_mode": True, "code_executor": executor()},
        "MagenticOneCoderAgent": named | {"model_context": context.BufferedChatCompletionContext(3)},
        "MagenticOneGroupChat": {"participants": [agent()], "model_client": model(), "max_turns": None},
        "MaxMessageTermination": {"max_messages": 3, "include_agent_event": True},
        "McpWorkbench": {"server_params": stdio, "tool_overrides": {"a": tools.ToolOverride(name="b")}},
        "MessageFilterAgent": {"name": "x", "wrapped_agent": agent()}
        | {"filter": agents.MessageFilterConfig(per_source=[agents.PerSourceFilter(source="user")])},
        "MultimodalWebSurfer": named | {"address_policy": surfers.AddressPolicy(["example.com"])},
        "OllamaChatCompletionClient": {"model": "m", "host": URL, "options": {"seed": 1}, "num_ctx": 99},
        "OpenAIAgent": hosted | {"client": sdk()},
        "OpenAIAssistantAgent": hosted | {"client": sdk()},
        "OpenAIChatCompletionClient": {"model": "m", "timeout": 2.5, "stop": ("a",), "response_format": Order}
        | {"extra_body": {"provider": {"order": ["a"]}}, "logit_bias": {50256: -100}, "model_info": INFO},
        "OpenAIResponsesClient": {"model": "m", "reasoning": {"effort": "low"}},
        "PythonCodeExecutionTool": {"executor": executor()},
        "RateLimitedChatCompletionClient": {"client": model(), "calls_per_minute": 5},
        "RemoteAgent": {"name": "far", "runtime": LocalRuntime()},
        "ReplayChatCompletionClient": {"chat_completions": ["Hi.", calls(("double", {"n": 1}))]},
        "RoundRobinGroupChat": {
            "participants": [agent(), team()],
            "termination_condition": stop & stop | stop,
        }
        | {"custom_message_types": [messages.StructuredMessage[Order]], "emit_team_events": True},
        "SelectorGroupChat": {"participants": [agent(), agent("b")], "model_client": model()}
        | {"selector_func": double, "model_context": context.BufferedChatCompletionContext(3)},
        "SocietyOfMindAgent": named | {"team": team(), "instruction": "Read."},
        "SourceMatchTermination": {"sources": ["a"]},
        "SseMcpToolAdapter": {"server_params": mcp.SseServerParams(url=URL), "tool": MCP_TOOL},
        "StaticStreamWorkbench": {"tools": [tools.AgentTool(agent())]},
        "StaticWorkbench": {"tools": [tools.FunctionTool(double, "Doubles.")]},
        "StdioMcpToolAdapter": {"server_params": stdio, "tool": MCP_TOOL},
        "StreamableHttpMcpToolAdapter": {"server_params": mcp.StreamableHttpServerParams(url=URL)}
        | {"tool": MCP_TOOL},
        "StructuredMessageFactory": {"input_model": Order, "format_string": "{item}"},
        "SummarizingChatCompletionContext": {"model_client": model(), "summary_prompt": "Sum up."},
        "Swarm": {"participants": [agent(handoffs=["user"])], "name": "desk"},
        "TeamTool": {"team": team(), "name": "crew", "description": "A crew."},
        "TextMentionTermination": {"text": "DONE", "sources": ["a"]},
        "TimeoutTermination": {"timeout_seconds": 3},
        "TokenLimitedChatCompletionContext": {"model_client": model(), "tool_schema": [{"name": "f"}]},
        "TokenUsageTermination": {"max_total_token": 10},
        "UserProxyAgent": {"name": "person", "input_func": input},
        "VideoSurfer": named | {"transcriber": surfers.LocalTranscriber(language="de")},
    }


# What these must be given is alive.
REFUSED = {
    "BaseAnthropicChatCompletionClient",
    "BaseOpenAIChatCompletionClient",
    "OpenAIAgent",
    "OpenAIAssistantAgent",
    "RemoteAgent",
}


def built_in_classes():
    found = set()
    for package in (greenroom.agents, greenroom.teams):
        names = [each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
        for module in map(importlib.import_module, [package.__name__, *(n for n in names if "._" not in n)]):
            found |= {
                each
                for name in getattr(module, "__all__", ())
                if inspect.isclass(each := getattr(module, name))
            }
    return sorted(filter(is_component_class, found - {teams.BaseGroupChat}), key=lambda cls: cls.__name__)


@pytest.fixture
def anyio_backend():
    return "asyncio"  # loading is not async


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("cls", built_in_classes(), ids=lambda cls: cls.__name__)
def test_every_built_in_class_keeps_each_argument_or_refuses(cls):
    given = arguments().get(cls.__name__, {})
    if cls.__name__ in REFUSED:
        with pytest.raises(
            ConfigError, match=r"config\.(client: .*Async(OpenAI|Anthropic)|runtime: .*LocalRuntime)"
        ):
            cls(**given).dump_component()
        return
    config = cls(**given).dump_component()
    assert config.component_type and config.provider.startswith("greenroom.") and "._" not in config.provider
    assert config.config.keys() >= given.keys()
    loaded = cls.load_component(json.loads(config.model_dump_json()), trusted=True)
    assert type(loaded) is cls and loaded.dump_component() == config


def without_descriptions(data):
    """They come from docstrings, and are no part of the format."""
    if isinstance(data, dict):
        skipped = "description" if "provider" in data else None
        return {key: without_descriptions(value) for key, value in data.items() if key != skipped}
    return list(map(without_descriptions, data)) if isinstance(data, list) else data


async def test_the_first_format_still_loads_runs_and_is_written():
    frozen = read_file(CONFIGS / "format-1.json")
    loaded = agents.Team.load_component(frozen, trusted=True)
    assert without_descriptions(loaded.dump_component().model_dump()) == frozen
    result = await loaded.run(task="Go")
    assert [message.to_text() for message in result.messages[-2:]] == ["42", "DONE"]
    assert result.stop_reason == "Text 'DONE' mentioned"


def pointed_at(server, name):
    text = (CONFIGS / name).read_text("utf-8")
    return json.loads(text.replace("http://127.0.0.1:0", server.origin))


def answer(body):
    prompt = json.dumps(body)
    if "is_request_satisfied" in prompt:
        ledger = {"is_request_satisfied": True, "is_in_loop": False, "is_progress_being_made": True}
        ledger |= {"next_speaker": "cook", "instruction_or_question": "Cook."}
        return json.dumps({key: {"reason": "Done.", "answer": value} for key, value in ledger.items()})
    return "cook" if "Name one of" in prompt else "PAUSE"


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.glob("autogen_*.json")))
async def test_a_team_from_autogen_runs(name):
    with ModelServer(*[answer] * 10) as server:
        loaded = load(pointed_at(server, name), trusted="tools" in name)
        again = load(loaded.dump_component(), trusted="tools" in name)
        for runner in (loaded, again):
            result = await runner.run(task="Plan a dinner.")
            assert result.messages[-1].to_text().endswith("PAUSE")
            await runner.close()
    half = len(server.requests) // 2
    assert half and server.requests[:half] == server.requests[half:]


@pytest.mark.parametrize("name", ["autogen_roundrobin_tools.json", "autogen_roundrobin_tools.0.4.json"])
async def test_tools_from_autogen_run_once_they_are_trusted(name):
    with ModelServer(wire_calls(("stock", {"item": "rice"})), "PAUSE") as server:
        with pytest.raises(ConfigError, match=r"participants\[0\].*tools\[0\].*trusted=True"):
            load(pointed_at(server, name))
        result = await load(pointed_at(server, name), trusted=True).run(task="Go")
    assert "rice: 4 in the pantry" in str(said(result))


@pytest.mark.parametrize("name", PARTS)
def test_each_part_from_autogen_loads(name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    risky = name in ("function_tool", "executor_agent", "code_tool", "mcp_workbench", "mcp_stdio")
    if risky := risky or name.endswith("surfer"):
        with pytest.raises(ConfigError, match="trusted=True"):
            load(PARTS[name])
    loaded = load(PARTS[name], trusted=risky)
    assert type(loaded).__name__ == PARTS[name]["label"]
    if name != "openai_agent":
        config = loaded.dump_component()
        assert load(config, trusted=risky).dump_component() == config


async def test_what_autogen_spells_differently_keeps_its_meaning():
    [_, reply] = (await load(PARTS["structured"]).run(task="Order")).messages
    assert reply.content.lines[0].count == 1 and reply.to_text().startswith("Order: ")

    root = load(PARTS["function_tool"], trusted=True)
    assert await root.run_json({"x": 9}, CancellationToken()) == 3

    config = load(PARTS["no_system_message"]).dump_component().config
    assert config["system_message"] is None
    assert config["memory"][0]["config"]["memory_contents"][0]["content"] == "Likes tea."

    short = {"provider": "openai_chat_completion_client", "config": {"model": "m"}}
    assert type(load(short)) is models.OpenAIChatCompletionClient


def test_a_config_from_autogen_that_we_cannot_follow_is_refused():
    with pytest.raises(ConfigError, match=r"no counterpart of 'autogen_ext\.models\.x\.Client'"):
        load({"provider": "autogen_ext.models.x.Client", "config": {}})
    with pytest.raises(ConfigError, match="3 is newer than version 2"):
        load(PARTS["structured"] | {"component_version": 3})

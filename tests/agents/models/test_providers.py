"""Rules of real providers that a request has to follow, on the scripted server."""

import json

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from greenroom.agents import AssistantAgent
from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    AzureOpenAIChatCompletionClient,
    FallbackChatCompletionClient,
    FunctionCall,
    ModelRequestError,
    ModelUnavailableError,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
    ReplayChatCompletionClient,
)
from support.model_calls import WEATHER, answered, ask, complete, streamed
from support.model_server import ModelServer, Raw, calls, error

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "flour"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
WEB = [{"type": "web_search_20250305", "name": "web_search"}]
PAUSED = {"blocks": [{"type": "text", "text": "Searching. "}, SEARCH], "stop_reason": "pause_turn"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def claude(server, **options):
    return server.client(AnthropicChatCompletionClient, **options)


def stock() -> str:
    return "3"


def blocks(body):
    return [block for message in body["messages"] for block in message["content"]]


async def test_sampling_goes_with_the_version_of_the_api_that_takes_it():
    with ModelServer(*"abcd", allow=["temperature", "top_k"]) as server:
        await claude(server, model="claude-haiku-4-5", temperature=0).create(ask())
        await claude(server, model="claude-sonnet-4-6").create(ask(), extra_create_args={"top_k": 5})
        await claude(server, model="claude-haiku-4-5").create(ask())
        await claude(server, model="claude-sonnet-5", temperature=1).create(ask())
    assert [body.get("temperature", body.get("top_k")) for body in server.requests] == [0, 5, None, None]
    assert [each["anthropic-version"] == "2023-06-01" for each in server.headers] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("model", ["claude-opus-4-7", "claude-sonnet-5", "claude-haiku-5-5"])
def test_sampling_is_refused_at_once_for_a_model_that_has_none(model):
    with pytest.raises(ValueError, match=f"{model} takes no temperature"):
        AnthropicChatCompletionClient(model, temperature=0)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_paused_turn_runs_to_its_answer_and_returns_whole(stream):
    paused = {**PAUSED, "container": {"id": "box"}}
    with ModelServer(paused, {"blocks": [FOUND], "content": "2 euros."}, "Yes.") as server:
        client = claude(server, model="claude-haiku-4-5", tools=WEB)
        agent = AssistantAgent("scout", client, model_client_stream=stream)
        reply = (await agent.run(task="Flour?")).messages[-1]
        assert client.actual_usage() == client.total_usage() == reply.models_usage
        await agent.run(task="Sure?")
    assert (reply.content, reply.metadata) == ("Searching. 2 euros.", {})
    assert (reply.models_usage.prompt_tokens, reply.models_usage.cost_usd) == (22, pytest.approx(2 * 46e-6))
    assert server.requests[1]["messages"][-1] == {"role": "assistant", "content": PAUSED["blocks"]}
    assert server.requests[1]["container"] == "box"
    whole = [*PAUSED["blocks"], FOUND, {"type": "text", "text": "2 euros."}]
    assert server.requests[2]["messages"][1]["content"] == whole


async def test_a_turn_that_is_paused_for_ever_is_cut_short_and_one_that_fails_is_paid_for():
    with ModelServer(*[PAUSED] * 12, error(500, "Down")) as server:
        client = claude(server, tools=WEB)
        assert ((await client.create(ask())).finish_reason, len(server.requests)) == ("length", 11)
        with pytest.raises(ModelUnavailableError):
            await client.create(ask())
    assert client.total_usage().prompt_tokens == 12 * 11


@pytest.mark.parametrize("ours_first", [False, True])
async def test_a_servers_tool_beside_ours_runs_if_only_our_results_follow(ours_first):
    ours = {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {}}
    both = {"blocks": [ours, SEARCH] if ours_first else [SEARCH, ours], "stop_reason": "tool_use"}
    with ModelServer(both, {"blocks": [FOUND], "content": "3 bags."}, "Yes.", both, "Fine.") as server:
        reflective = AssistantAgent(
            "buyer", claude(server, tools=WEB), tools=[stock], reflect_on_tool_use=True
        )
        hasty = AssistantAgent("buyer", claude(server, tools=WEB), tools=[stock])
        for agent in reflective, hasty:
            await agent.run(task="Flour?")
            await agent.run(task="Sure?")
    assert [SEARCH in blocks(body) for body in server.requests] == [False, True, True, False, False]
    assert ours in blocks(server.requests[-1])


async def test_the_result_of_a_servers_tool_is_left_out_once_its_call_is_trimmed():
    with ModelServer({"blocks": [FOUND], "content": "3 bags."}, "Yes.") as server:
        agent = AssistantAgent("buyer", claude(server, tools=WEB))
        await agent.run(task="Flour?")
        await agent.run(task="Sure?")
    assert [block["type"] for block in blocks(server.requests[1])] == ["text"] * 3


@pytest.mark.parametrize("scope", ["", "workspace "])
async def test_a_spend_limit_is_a_reason_to_fall_back(scope):
    said = f"You have reached your specified {scope}API usage limits. You will regain access on 2027-02-01."
    with ModelServer(Raw({"error": {"type": "invalid_request_error", "message": said}}, 400)) as server:
        client = FallbackChatCompletionClient([claude(server), ReplayChatCompletionClient(["Spare"])])
        assert (await client.create(ask())).content == "Spare"


async def test_gemini_gets_a_stand_in_signature_only_for_another_models_call():
    own = {"google": {"thought_signature": "real"}}
    history = [
        *ask(),
        *answered([FunctionCall("a", "{}", "stock"), FunctionCall("b", "{}", "stock")]),
        *answered([FunctionCall("c", "{}", "stock", {"chat_call": {"extra_content": own}})]),
    ]
    with ModelServer(*"abc", allow=["extra_content"]) as server:
        for model in "gemini-3.1-pro-preview", "gemini-2.5-flash", "gpt-4.1":
            await server.client(model=model).create(history)
    new, *others = (
        [call.get("extra_content") for each in body["messages"] for call in each.get("tool_calls", ())]
        for body in server.requests
    )
    assert new == [{"google": {"thought_signature": "skip_thought_signature_validator"}}, None, own]
    assert others == [[None, None, own]] * 2


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    "kind", [OpenAIChatCompletionClient, OpenAIResponsesClient, AnthropicChatCompletionClient]
)
@pytest.mark.parametrize(
    ("given", "properties", "required", "rule"),
    [
        (
            {
                "properties": {"id": TEXT, "name": TEXT},
                "anyOf": [{"required": ["id"]}, {"required": ["name"]}],
            },
            {"id": TEXT, "name": TEXT},
            [],
            '{"anyOf": [{"required": ["id"]}, {"required": ["name"]}]}',
        ),
        (
            {
                "oneOf": [
                    {"$ref": "#/$defs/A"},
                    {"properties": {"id": NUMBER, "n": TEXT}, "required": ["id", "n"]},
                ],
                "$defs": {"A": {"properties": {"id": TEXT}, "required": ["id"]}},
            },
            {"id": {"anyOf": [TEXT, NUMBER]}, "n": TEXT},
            ["id"],
            "oneOf",
        ),
        (
            {"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": TEXT}}]},
            {"a": TEXT, "b": TEXT},
            ["a"],
            None,
        ),
        (
            {"$ref": "#/$defs/Loop", "$defs": {"Loop": {"$ref": "#/$defs/Loop", "properties": {"a": TEXT}}}},
            {"a": TEXT},
            [],
            None,
        ),
        (
            {
                "properties": {
                    "items": {"type": "array", "required": True},
                    "pair": {"type": "array", "items": [TEXT, NUMBER]},
                    "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
                }
            },
            {
                "items": {"type": "array", "items": {}},
                "pair": {"type": "array", "prefixItems": [TEXT, NUMBER], "items": {}},
                "size": {"type": "number", "exclusiveMinimum": 0},
            },
            ["items"],
            None,
        ),
    ],
)
async def test_a_schema_that_servers_refuse_is_rewritten(kind, given, properties, required, rule):
    tool = {"name": "find", "description": "Finds.", "parameters": {"type": "object", **given}}
    before = json.dumps(tool)
    with ModelServer("ok", allow=["$defs"]) as server:
        await server.client(kind).create(ask(), tools=[tool])
    [sent] = server.requests[0]["tools"]
    sent = sent.get("function", sent)
    schema = sent.get("parameters") or sent["input_schema"]
    Draft202012Validator.check_schema(schema)
    assert schema.keys() <= {"type", "properties", "required", "$defs"}
    assert (schema["properties"], schema["required"]) == (properties, required)
    assert rule in sent["description"] if rule else sent["description"] == "Finds."
    assert json.dumps(tool) == before


async def test_claude_gets_an_alias_for_an_argument_and_the_tool_its_real_name():
    def call_it(body):
        schema = body["tools"][0]["input_schema"]
        assert "$" not in json.dumps(schema)
        return calls(("find", {schema["required"][0]: "new", "top": 1}))

    parameters = {"type": "object", "properties": {"$filter": TEXT, "top": NUMBER}, "required": ["$filter"]}
    with ModelServer(call_it) as server:
        [call] = (
            await claude(server).create(ask(), tools=[{"name": "find", "parameters": parameters}])
        ).content
    assert json.loads(call.arguments) == {"$filter": "new", "top": 1}


@pytest.mark.parametrize(
    ("model", "options", "window"),
    [
        ("claude-sonnet-5", {}, 1_000_000),
        ("claude-haiku-4-5", {}, 200_000),
        ("gpt-5", {}, 400_000),
        ("o3", {"base_url": "http://127.0.0.1:1/v1"}, 200_000),
        ("gpt-5", {"context_window": 50_000}, 50_000),
        ("our-own", {}, 128_000),
    ],
)
def test_the_window_comes_from_the_price_table(model, options, window):
    assert OpenAIChatCompletionClient(model, **options).remaining_tokens([]) == window


NO_TOOLS = error(
    400,
    "Function tools with reasoning_effort are not supported for gpt-6-sol in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_that_takes_tools_only_through_responses_gets_them_there(stream):
    with ModelServer(NO_TOOLS, calls(("stock", {})), "3 bags.", "Hello.") as server:
        client = server.client(model="gpt-6-sol", reasoning_effort="low", max_tokens=50, verbosity="low")
        agent = AssistantAgent(
            "buyer", client, tools=[stock], max_tool_iterations=2, model_client_stream=stream
        )
        assert (await agent.run(task="Flour?")).messages[-1].content == "3 bags."
        assert (await complete(client, stream)).content == "Hello."
    assert [path.rpartition("/")[2] for path in server.paths] == [
        "completions",
        *["responses"] * 2,
        "completions",
    ]
    settings = {"reasoning": {"effort": "low"}, "max_output_tokens": 50, "text": {"verbosity": "low"}}
    assert server.requests[1].items() >= settings.items()
    assert client.total_usage().prompt_tokens == 33
    assert client.total_usage().cost_usd > 0


async def test_a_model_with_no_chat_api_keeps_its_schema_and_a_setting_that_would_be_lost_is_named():
    class Verdict(BaseModel):
        answer: str

    refusal = error(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    with ModelServer(refusal, '{"answer": "yes"}', refusal) as server:
        _, result = await streamed(server.client(model="gpt-5-pro", response_format=Verdict))
        with pytest.raises(ModelRequestError, match="Responses API, which has no seed"):
            await server.client(model="gpt-5-pro", seed=1).create(ask())
    assert (result.content, server.requests[1]["text"]["format"]["name"]) == ('{"answer": "yes"}', "Verdict")


async def test_on_azure_the_deployment_is_the_model_of_such_a_request():
    with ModelServer(NO_TOOLS, Raw({"status": "completed", "output": []})) as server:
        address = {
            "azure_endpoint": server.origin,
            "azure_deployment": "ours",
            "api_version": "2025-04-01-preview",
        }
        await AzureOpenAIChatCompletionClient("gpt-6-sol", api_key="key", **address).create(
            ask(), tools=[WEATHER]
        )
    assert (server.paths[1].partition("?")[0], server.requests[1]["model"]) == ("/openai/responses", "ours")

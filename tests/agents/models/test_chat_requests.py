import asyncio
import gc
import subprocess
import sys
import weakref
from typing import Literal

import anyio
import openai
import pytest
from pydantic import BaseModel

from greenroom.agents.models import (
    AssistantMessage,
    AzureOpenAIChatCompletionClient,
    BaseOpenAIChatCompletionClient,
    FunctionCall,
    Image,
    LocalChatCompletionClient,
    ModelFamily,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
    RequestUsage,
    SystemMessage,
    UserMessage,
)
from support.model_calls import PIXEL, WEATHER, answered, ask, complete
from support.model_server import ModelServer, error

INFO = {
    "vision": True,
    "function_calling": True,
    "json_output": True,
    "structured_output": True,
    "family": "unknown",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Choice(BaseModel):
    speaker: Literal["ann", "bob"]


async def sent(messages, call=None, allow=(), **options):
    with ModelServer("ok", allow=allow) as server:
        client = server.client(**options)
        await client.create(messages, **call or {})
        await client.close()
    return server.requests[0]


async def test_messages_are_those_that_autogen_sends():
    history = [
        SystemMessage(content="Be brief."),
        UserMessage(content=["see", Image.from_base64(PIXEL)], source="ann"),
        AssistantMessage(content="A dot.", thought="hm", source="bot"),
        *answered([FunctionCall("1", "{}", "look")], "red"),
        *answered([FunctionCall("2", "{}", "look")], "", thought="Again."),
    ]
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}", "detail": "auto"}}
    look = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert await sent(history, {"tools": [{"name": "look"}]}) == {
        "model": "scripted",
        "stream": False,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "name": "ann", "content": [{"type": "text", "text": "see"}, picture]},
            {"role": "assistant", "content": "A dot."},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", **look}]},
            {"role": "tool", "tool_call_id": "1", "content": "red"},
            {"role": "assistant", "content": "Again.", "tool_calls": [{"id": "2", **look}]},
            {"role": "tool", "tool_call_id": "2", "content": ""},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "look", "description": "", "parameters": {}, "strict": False},
            }
        ],
        "tool_choice": "auto",
    }


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("hi", {"add_name_prefixes": False}, [{"name": "Zo__B-9f7609", "content": "hi"}]),
        (
            "hi",
            {"add_name_prefixes": True, "include_name_in_message": False},
            [{"content": "Zoë B said:\nhi"}],
        ),
        ("hi", {"model": "mistral-large-latest"}, [{"content": "Zoë B said:\nhi"}]),
        ("", {"model": "gemini-3-pro", "include_name_in_message": False}, [{"content": " "}]),
        ("", {"model": "claude-sonnet-5"}, []),
    ],
)
async def test_user_messages_suit_the_server(text, options, expected):
    body = await sent([*ask(), UserMessage(content=text, source="Zoë B")], **options)
    assert body["messages"][1:] == [{"role": "user", **item} for item in expected]


async def test_system_messages_are_joined_unless_the_model_takes_several():
    history = [SystemMessage(content="a"), *ask(), SystemMessage(content="b")]
    assert [m["content"] for m in (await sent(history, model_info=INFO))["messages"]] == ["a\nb", "hi"]
    assert [m["content"] for m in (await sent(history))["messages"]] == ["a", "hi", "b"]


async def test_tool_choice_and_structured_output():
    class Tool:
        schema = WEATHER

    body = await sent(ask(), {"tools": [Tool()], "tool_choice": Tool(), "json_output": Choice})
    assert body["tool_choice"] == {"type": "function", "function": {"name": "get_weather"}}
    format = body["response_format"]["json_schema"]
    assert format["strict"] and format["schema"]["properties"]["speaker"]["enum"] == ["ann", "bob"]
    body = await sent(ask(), {"tools": [WEATHER], "tool_choice": "none", "json_output": True})
    assert (len(body["tools"]), body["tool_choice"], body["response_format"]) == (
        1,
        "none",
        {"type": "json_object"},
    )


async def test_settings_pass_through_with_those_of_the_call_on_top():
    with ModelServer("ok", allow=["top_k", "min_p"]) as server:
        client = server.client(
            temperature=0,
            seed=1,
            parallel_tool_calls=False,
            extra_body={"top_k": 7},
            extra_headers={"x-a": "1"},
        )
        await client.create(
            ask(), extra_create_args={"seed": 2, "extra_body": {"min_p": 0.1}, "extra_headers": {"x-b": "2"}}
        )
    assert server.requests[0].items() >= {"temperature": 0, "seed": 2, "top_k": 7, "min_p": 0.1}.items()
    assert [server.headers[0][name] for name in ("x-a", "x-b", "authorization")] == [
        "1",
        "2",
        "Bearer test-key",
    ]


@pytest.mark.parametrize(
    "kind",
    [
        OpenAIChatCompletionClient,
        AzureOpenAIChatCompletionClient,
        OpenAIResponsesClient,
        LocalChatCompletionClient,
    ],
)
def test_an_unknown_argument_is_an_error(kind):
    with pytest.raises(TypeError, match=r"temprature.*extra_body"):
        kind(model="m", temprature=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"extra_create_args": {"top_k": 1}}, "top_k"),
        ({"tools": [{"name": "a b"}]}, "'a b'"),
        ({"tool_choice": "any"}, "'any'"),
        ({"tool_choice": WEATHER}, "not among the tools"),
        ({"json_output": dict}, "pydantic model"),
        ({"json_output": Choice}, "structured_output"),
        ({"messages": ask([Image.from_base64(PIXEL)])}, "vision"),
    ],
)
async def test_a_bad_call_is_refused_before_it_is_sent(call, message):
    with ModelServer() as server, pytest.raises(ValueError, match=message):
        client = server.client(model_info={**INFO, "vision": False, "structured_output": False})
        await client.create(**{"messages": ask(), **call})


async def test_a_server_that_needs_tools_for_a_tool_history_gets_them():
    with ModelServer(error(400, "toolConfig must be defined"), "ok") as server:
        result = await server.client().create([*ask(), *answered([FunctionCall("1", "", "look")])])
    first, second = server.requests
    assert result.content == "ok" and "tools" not in first
    assert (second["tools"][0]["function"]["name"], second["tool_choice"]) == ("look", "none")


async def test_edits_to_old_messages_are_sent_and_no_message_is_held():
    history = [*ask(["a"]), *ask("b"), *answered([FunctionCall("1", "{}", "look")])]
    before = copy_of(history)
    with ModelServer("ok", "ok", "ok") as server:
        client = server.client()
        await client.create(history)
        assert history == before
        history[0].content.append("more")
        history[1].source = "ann"
        history[2].content[0].arguments = '{"x": 1}'
        history[3].content[0].content = "redacted"
        await client.create(history)
        await client.create(copy_of(history))
    assert server.requests[0] != server.requests[1] == server.requests[2]
    first = weakref.ref(history[0])
    del history
    gc.collect()
    assert first() is None


def copy_of(messages):
    return [type(message).model_validate(message.model_dump()) for message in messages]


@pytest.mark.parametrize(("options", "deployment"), [({}, "gpt-4o"), ({"azure_deployment": "mine"}, "mine")])
async def test_azure(options, deployment):
    with ModelServer("ok") as server:
        client = AzureOpenAIChatCompletionClient(
            model="gpt-4o",
            azure_endpoint=server.origin,
            api_version="2026-01-01",
            azure_ad_token_provider=lambda: "entra",
            **options,
        )
        assert (await client.create(ask())).content == "ok"
    assert server.paths == [f"/openai/deployments/{deployment}/chat/completions?api-version=2026-01-01"]
    assert server.headers[0]["authorization"] == "Bearer entra"
    assert client.model_info["family"] == ModelFamily.GPT_4O


async def test_an_sdk_client_of_ones_own():
    with ModelServer("ok") as server:
        sdk = openai.AsyncOpenAI(base_url=server.url, api_key="mine")
        client = BaseOpenAIChatCompletionClient(sdk, create_args={"model": "m", "seed": 3})
        await client.create(ask())
        await client.close()
    assert server.requests[0]["seed"] == 3 and sdk.is_closed()


async def test_the_environment_names_the_server_which_may_need_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ModelServer("ok") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert (await OpenAIChatCompletionClient(model="m").create(ask())).content == "ok"


@pytest.mark.filterwarnings("error")
def test_one_client_serves_several_event_loops_and_reuses_connections():
    async def three_calls():
        return [(await complete(client, stream)).content for stream in (False, True, False)]

    with ModelServer(*"abcdefghi") as server:
        client = server.client()
        assert asyncio.run(three_calls()) + anyio.run(three_calls, backend="trio") + asyncio.run(
            three_calls()
        ) == list("abcdefghi")
    assert server.connections < 9
    assert client.total_usage() == RequestUsage(99, 63)


def test_the_sdk_is_not_imported_until_it_is_needed():
    program = (
        "import sys; from greenroom.agents.models import *;"
        "OpenAIChatCompletionClient(model='m'); LocalChatCompletionClient();"
        "assert not {'openai', 'PIL', 'numpy', 'xllamacpp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_token_estimates_cover_text_images_and_tools():
    client = OpenAIChatCompletionClient(model="m", context_window=1000)
    assert client.count_tokens(ask("four" * 100)) == 104
    assert client.remaining_tokens(ask([Image.from_base64(PIXEL)])) == 235
    assert client.count_tokens([], tools=[WEATHER]) > 20


async def test_a_timeout_of_none_lifts_the_sdks_limit():
    with ModelServer("a", "b") as server:
        await server.client().create(ask())
        await server.client(timeout=None).create(ask())
    assert [headers["x-stainless-read-timeout"] for headers in server.headers] == ["600", None]

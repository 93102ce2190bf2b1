import ollama
import pytest

from greenroom.agents.models import Image, ModelRequestError, OllamaChatCompletionClient
from support.model_calls import PIXEL, WEATHER, answered, ask, complete
from support.model_server import ModelServer, calls


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_every_request_sets_the_context_size_and_forbids_trimming():
    with ModelServer("a", "b") as server:
        await server.client(OllamaChatCompletionClient).create(ask())
        options = {"options": ollama.Options(num_ctx=2048, seed=1), "max_tokens": 9, "think": False}
        client = server.client(OllamaChatCompletionClient, **options)
        await client.create(ask(), json_output=True, extra_create_args={"options": {"seed": 2}, "top_k": 3})
    plain, tuned = server.requests
    assert (plain["options"], plain["truncate"], plain["shift"]) == ({"num_ctx": 8192}, False, False)
    assert tuned["options"] == {"num_ctx": 2048, "seed": 2, "top_k": 3, "num_predict": 9}
    assert (tuned["format"], tuned["think"], client.remaining_tokens([])) == ("json", False, 2048)
    with pytest.raises(ValueError, match="num_ctx"):
        OllamaChatCompletionClient("m", context_window=1, num_ctx=2)


@pytest.mark.parametrize("stream", [False, True])
async def test_thinking_returns_with_its_call_and_the_makers_price_does_not_apply(stream):
    with ModelServer({**calls(("get_weather", {})), "thinking": "Hm."}, "ok") as server:
        client = server.client(OllamaChatCompletionClient, model="deepseek-r1")
        first = await complete(client, stream, tools=[WEATHER], tool_choice="required")
        history = [*ask(), *answered(first.content, thought=first.thought)]
        await complete(client, stream, history, tools=[WEATHER], tool_choice="none")
    forced, after = server.requests
    assert "Call one of your tools" in forced["messages"][-1]["content"] and "tools" not in after
    assert (after["messages"][1]["thinking"], after["messages"][1]["content"]) == ("Hm.", "")
    assert after["messages"][2]["tool_name"] == "get_weather" and first.usage.cost_usd is None


@pytest.mark.parametrize(
    ("host", "address"),
    [
        (None, "http://127.0.0.1:11434"),
        (":1", "http://127.0.0.1:1"),
        ("[::1]/x/", "http://[::1]:11434/x"),
        ("https://localhost", "https://localhost"),
    ],
)
def test_a_host_is_read_as_ollama_reads_it(host, address, monkeypatch):
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    assert OllamaChatCompletionClient("m", host=host).describe_model()["server"] == address


async def test_a_picture_goes_only_to_a_model_that_can_see():
    picture = ask([Image.from_base64(PIXEL)])
    with ModelServer(*"abcd") as server:
        client, server.capabilities = server.client(OllamaChatCompletionClient), ["completion"]
        await client.create(ask())
        with pytest.raises(ModelRequestError, match="cannot see"):
            await client.create(picture)
        server.capabilities = ["completion", "vision"]
        for _ in range(2):
            await client.create(picture)
        assert server.described == ["scripted"] * 2
        server.capabilities = None  # as behind a gateway
        assert (await server.client(OllamaChatCompletionClient).create(picture)).content == "d"

import json

import anthropic
import pytest
from pydantic import BaseModel, Field

from greenroom.agents import AssistantAgent
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    BaseAnthropicChatCompletionClient,
    ChatCompletionClient,
    ModelAuthenticationError,
    ModelRefusalError,
    ModelUnavailableError,
    SystemMessage,
)
from support.model_calls import WEATHER, ask, complete
from support.model_server import ModelServer, calls, error

THINKING = [
    {"type": "thinking", "thinking": "Let me see.", "signature": "one"},
    {"type": "redacted_thinking", "data": "two"},
    {"type": "thinking", "thinking": "", "signature": "three"},
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def claude(server, **options):
    return server.client(AnthropicChatCompletionClient, **options)


def look() -> str:
    return "Red."


@pytest.mark.parametrize("stream", [False, True])
async def test_thinking_returns_unchanged_and_in_order_after_a_save(stream):
    call = calls(("look", {}), content="Looking.")
    with ModelServer(
        {**call, "blocks": THINKING}, {"content": "Red.", "blocks": THINKING[:1]}, "ok"
    ) as server:
        client = claude(server, thinking={"type": "adaptive"})
        options = {"tools": [look], "max_tool_iterations": 2, "model_client_stream": stream}
        first, second = (AssistantAgent("a", client, **options) for _ in "12")
        result = await first.run(task="Which colour?")
        await second.load_state(json.loads(json.dumps(await first.save_state())))
        await second.run(task="Sure?")
    assert [each.content for each in result.messages[-2:]] == ["Let me see.", "Red."]
    use = {"type": "tool_use", "id": call["tool_calls"][0]["id"], "name": "look", "input": {}}
    assert [each["content"] for each in server.requests[2]["messages"] if each["role"] == "assistant"] == [
        [*THINKING, {"type": "text", "text": "Looking."}, use],
        [THINKING[0], {"type": "text", "text": "Red."}],
    ]


async def test_thinking_that_trimming_has_made_invalid_is_dropped_for_good():
    refusal = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    with ModelServer({**calls(("look", {})), "blocks": THINKING}, refusal, "a", "b") as server:
        agent = AssistantAgent(
            "a", claude(server), tools=[look], model_context=BufferedChatCompletionContext(5)
        )
        for task in "123":
            await agent.run(task=task)
    assert ["thinking" in str(body) for body in server.requests] == [False, True, False, False]
    assert "tool_use" in str(server.requests[-1])


@pytest.mark.parametrize("stream", [False, True])
async def test_cached_tokens_are_counted_and_priced(stream):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 300}
    usage |= {"cache_creation": {"ephemeral_1h_input_tokens": 100, "ephemeral_5m_input_tokens": 200}}
    with ModelServer({"content": "ok", "usage": usage}) as server:
        client = claude(server, model="claude-haiku-4-5", cache_control={"type": "ephemeral"})
        used = (await complete(client, stream)).usage
    assert server.requests[0]["cache_control"] == {"type": "ephemeral"}
    assert (used.prompt_tokens, used.cached_tokens, used.cache_write_tokens) == (1400, 1000, 300)
    # For a million: $1 read, $0.10 from the cache, $1.25 or $2 into it, and $5 written.
    assert used.cost_usd == pytest.approx((100 + 1000 * 0.1 + 200 * 1.25 + 100 * 2 + 7 * 5) / 1e6)


async def test_settings_schemas_and_tool_choices():
    class Score(BaseModel):
        points: int = Field(ge=0)

    class Tags(BaseModel):
        tags: dict[str, str]

    history = [SystemMessage(content="a"), *ask(), SystemMessage(content="b")]
    with ModelServer(*"abcd") as server:
        client = claude(server, output_config={"effort": "low"})
        await client.create(
            history, json_output=Score, tools=[{**WEATHER, "strict": True}], tool_choice=WEATHER
        )
        await client.create(
            ask(), tools=[WEATHER], tool_choice="required", extra_create_args={"max_tokens": 30_000}
        )
        await client.create(ask(), json_output=Tags)
        await claude(server, model="claude-opus-5-5").create(ask(), tools=[WEATHER], tool_choice=WEATHER)
    named, long, open_object, unforced = server.requests
    assert (named["system"], named["max_tokens"], named["output_config"]["effort"]) == ("a\nb", 4096, "low")
    assert named["output_config"]["format"]["schema"] == anthropic.transform_schema(Score)
    assert named["tool_choice"] == {"type": "tool", "name": "get_weather"} and named["tools"][0]["strict"]
    assert long["stream"] and long["tool_choice"] == {"type": "any"}
    assert "format" not in open_object["output_config"] and "tags" in str(open_object["messages"])
    assert unforced["tool_choice"] == {"type": "auto"} and "get_weather" in str(unforced["messages"][-1])


@pytest.mark.parametrize("stream", [False, True])
async def test_each_early_stop(stream):
    reasons = ["refusal", "schema_enforcement_failed", "max_tokens", "model_context_window_exceeded"]
    with ModelServer(*[{"content": "Well", "stop_reason": reason} for reason in reasons]) as server:
        client = claude(server)
        for kind in ModelRefusalError, ModelUnavailableError:
            with pytest.raises(kind):
                await complete(client, stream)
        assert [(await complete(client, stream)).finish_reason for _ in "12"] == ["length", "length"]


async def test_an_sdk_client_of_ones_own_and_a_config_from_autogen():
    with ModelServer("a", "b") as server:
        async with anthropic.AsyncAnthropic(base_url=server.origin, api_key="mine") as sdk:
            await BaseAnthropicChatCompletionClient(sdk, create_args={"model": "m"}).create(ask())
        config = {
            "model": "m",
            "max_tokens": 4096,
            "temperature": 1.0,
            "base_url": server.origin,
            "api_key": "k",
        }
        provider = "autogen_ext.models.anthropic.AnthropicChatCompletionClient"
        await ChatCompletionClient.load_component({"provider": provider, "config": config}).create(ask())
    assert server.requests[0] == server.requests[1] and "mine" in str(server.headers[0])


async def test_a_missing_key_is_named(monkeypatch):
    with (
        ModelServer(error(401, "Who?")) as server,
        pytest.raises(ModelAuthenticationError, match="ANTHROPIC_API"),
    ):
        monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        await claude(server, api_key=None).create(ask())

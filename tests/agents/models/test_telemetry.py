"""The spans and metrics of calls to models."""

import pytest
from opentelemetry import trace

from greenroom import Actor, LocalRuntime, handler, open_store, wait_for
from greenroom.agents import AssistantAgent
from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    AzureOpenAIChatCompletionClient,
    ChatCompletionCache,
    FallbackChatCompletionClient,
    ModelRequestError,
    OllamaChatCompletionClient,
    OpenAIChatCompletionClient,
    OpenAIResponsesClient,
    ReplayChatCompletionClient,
)
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.model_calls import ask, complete
from support.model_server import ModelServer, Raw, calls, error
from support.stores import until
from support.telemetry import Telemetry

TOKENS = "gen_ai.client.inference.usage"

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def telemetry(monkeypatch):
    return Telemetry().install(monkeypatch)


def totals(telemetry):
    """Of the counters."""
    found = telemetry.collect().items()
    names = (TOKENS, "greenroom.model")
    return {name: sum(p.value for p in points) for name, points in found if name.startswith(names)}


async def test_a_chat_span_and_its_metrics(telemetry):
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    choice = {"index": 0, "message": {"role": "assistant", "content": "{}"}, "finish_reason": "stop"}
    with ModelServer(Raw({"model": "small-2", "choices": [choice], "usage": usage})) as server:
        client = server.client(temperature=0.5, stop=["Ada"], prices={"input": 1e6, "output": 2e6})
        await client.create(ask(), json_output=True, extra_create_args={"model": "small", "max_tokens": 50})
    labels = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.response.model": "small-2",
        "server.address": "127.0.0.1",
        "server.port": int(server.origin.rpartition(":")[2]),
    }
    [span] = telemetry.spans()
    assert (span.name, span.kind) == ("chat small", trace.SpanKind.CLIENT)
    assert dict(span.attributes) == {
        **labels,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.output.type": "json",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 3,
        "greenroom.model.cost": 19,
    }
    assert totals(telemetry) == {
        f"{TOKENS}.input_tokens": 9,
        f"{TOKENS}.output_tokens": 5,
        f"{TOKENS}.cache_read.input_tokens": 4,
        f"{TOKENS}.reasoning.output_tokens": 3,
        "greenroom.model.cost": 19,
    }
    [duration] = telemetry.collect()["gen_ai.client.inference.duration"]
    assert (duration.count, duration.attributes) == (1, labels)


@both_ways
@pytest.mark.parametrize(
    ("kind", "options", "provider"),
    [
        (OpenAIResponsesClient, {}, "openai"),
        (AzureOpenAIChatCompletionClient, {"api_version": "1"}, "azure.ai.openai"),
        (AnthropicChatCompletionClient, {}, "anthropic"),
        (OllamaChatCompletionClient, {}, "ollama"),
    ],
)
async def test_each_client_names_its_provider(telemetry, kind, options, provider, stream):
    with ModelServer("Hello there.") as server:
        usage = (await complete(server.client(kind, **options), stream)).usage
    [span] = telemetry.spans("chat")
    assert span.attributes["gen_ai.provider.name"] == provider
    assert span.attributes.get("gen_ai.request.stream") == (stream or None)
    assert span.attributes["gen_ai.usage.input_tokens"] == usage.prompt_tokens > 0
    assert totals(telemetry)["greenroom.model.unpriced_calls"] == 1


async def test_a_provider_is_known_by_its_address(telemetry):
    class Scripted(ReplayChatCompletionClient):
        def describe_model(self):
            return OpenAIChatCompletionClient("gemini-2.5-pro", api_key="key").describe_model()

    await Scripted(["Hi."]).create(ask())
    [span] = telemetry.spans()
    assert (span.attributes["gen_ai.provider.name"], span.attributes["server.port"]) == ("gcp.gemini", 443)


@both_ways
async def test_each_model_that_is_tried_has_a_span_and_a_cached_reply_has_none(telemetry, stream):
    with ModelServer(error(429, "Slow down."), "Hi.") as server:
        fallback = FallbackChatCompletionClient([server.client(model="first"), server.client(model="second")])
        client = ChatCompletionCache(fallback)
        for _ in range(2):
            await complete(client, stream)
    errors = [(span.name, span.attributes.get("error.type")) for span in telemetry.spans()]
    assert errors == [("chat first", "ModelRateLimitError"), ("chat second", None)]
    assert totals(telemetry)[f"{TOKENS}.input_tokens"] == 11
    durations = telemetry.collect()["gen_ai.client.inference.duration"]
    assert {point.attributes.get("error.type") for point in durations} == {"ModelRateLimitError", None}


async def test_tokens_count_once_through_a_subclass_and_a_users_wrapper(telemetry):
    class Polite(OpenAIChatCompletionClient):
        async def create(self, messages, **options):
            return await super().create([*messages, *ask("Please.")], **options)

    class BestOfTwo(ReplayChatCompletionClient):
        async def create(self, messages, **options):
            await polite.create(messages)
            return await polite.create(messages)

    with ModelServer("One.", "Two.") as server:
        polite = server.client(Polite)
        await BestOfTwo([]).create(ask())
    assert [span.attributes.get("gen_ai.usage.input_tokens") for span in telemetry.spans()] == [11, 11, None]
    assert totals(telemetry)[f"{TOKENS}.input_tokens"] == 22


async def test_a_streams_span_is_not_its_readers_and_ends_when_the_reader_leaves(telemetry):
    stream = ReplayChatCompletionClient(["One two three."]).create_stream(ask())
    await anext(stream)
    assert not trace.get_current_span().is_recording()
    await stream.aclose()
    [span] = telemetry.spans()
    assert span.attributes["gen_ai.response.finish_reasons"] == ("error",)


async def test_spans_name_their_conversation_and_hold_no_text(telemetry):
    def look_up(name: str):
        raise LookupError(f"There is no {name}")

    with ModelServer(calls(("look_up", {"name": "Ada"})), error(400, "Ada is not allowed")) as server:
        agent = AssistantAgent("clerk", server.client(), tools=[look_up], reflect_on_tool_use=True)
        team = RoundRobinGroupChat([agent], max_turns=1)
        async with open_store(":memory:") as store, Conversation(team, store, "ticket-7") as chat:
            with pytest.raises((ModelRequestError, RuntimeError), match="Ada"):
                await chat.run(task="Find Ada.")
    spans = telemetry.spans(("chat", "execute_tool", "invoke_agent"))
    assert [(span.name, span.attributes.get("error.type"), span.status.is_ok) for span in spans] == [
        ("chat scripted", None, True),
        ("execute_tool look_up", "LookupError", False),
        ("chat scripted", "ModelRequestError", False),
        ("invoke_agent clerk", "ModelRequestError", False),
    ]
    assert spans[0].attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {"ticket-7"}
    assert {span.attributes["gen_ai.agent.name"] for span in spans} == {"clerk"}
    assert not [span.name for span in telemetry.spans() if "Ada" in span.to_json()]


async def test_a_reply_that_is_read_back_after_a_wait_counts_once(telemetry):
    model = ReplayChatCompletionClient(["It looks fine."])

    def look() -> str:
        return "seen"

    class Review(Actor):
        @handler
        async def run(self) -> None:
            await model.create(ask("Is it fine?"))
            await FunctionTool(look, "Look.").run_json({}, CancellationToken())
            await wait_for("go")

    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await Review.register(runtime, "review")
        review = Review.ref(runtime, "r-1")
        call = await review.run.send()

        async def waits():
            return (await store.actors.read(review.id)).waiting

        await until(waits)
        await runtime.signal(review.id, "go")
        await call.result()
    assert len(telemetry.spans("process")) == 2
    assert len(telemetry.spans("execute_tool")) == 1
    [span] = telemetry.spans("chat")
    assert span.attributes["gen_ai.conversation.id"] == "review/r-1"
    assert totals(telemetry)[f"{TOKENS}.output_tokens"] == model.total_usage().completion_tokens

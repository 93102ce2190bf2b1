"""What every client that talks to a server must do."""

import asyncio
import copy
import json

import anyio
import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent
from greenroom.agents.models import (
    AnthropicChatCompletionClient,
    AssistantMessage,
    AzureOpenAIChatCompletionClient,
    ChatCompletionCache,
    ChatCompletionClient,
    ContextOverflowError,
    DelegatingChatCompletionClient,
    FallbackChatCompletionClient,
    FunctionCall,
    Image,
    ModelAuthenticationError,
    ModelRateLimitError,
    ModelRequestError,
    ModelUnavailableError,
    OllamaChatCompletionClient,
    OpenAIResponsesClient,
    RateLimitedChatCompletionClient,
    RequestUsage,
    SystemMessage,
    UserMessage,
)
from greenroom.runtime import CancellationToken, OperationCancelled
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support.model_calls import PIXEL, WEATHER, answered, ask, complete, streamed
from support.model_server import DROP, HANG, ModelServer, Raw, calls, error

PRICES = {"input": 1e6, "output": 2e6}
CLIENTS = {
    "chat": lambda make: make(),
    "azure": lambda make: make(AzureOpenAIChatCompletionClient, api_version="1"),
    "responses": lambda make: make(OpenAIResponsesClient),
    "anthropic": lambda make: make(AnthropicChatCompletionClient),
    "ollama": lambda make: make(OllamaChatCompletionClient),
    "cache": lambda make: ChatCompletionCache(make()),
    "delegating": lambda make: DelegatingChatCompletionClient(make()),
    "fallback": lambda make: FallbackChatCompletionClient([make()]),
    "limited": lambda make: RateLimitedChatCompletionClient(make(), max_concurrent=1),
}

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=CLIENTS)
async def client(request, server):
    client = CLIENTS[request.param](lambda *kind, **options: server.client(*kind, prices=PRICES, **options))
    yield client
    await client.close()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_text_usage_and_cost(client, server):
    server.replies += ["One.", "Deux \x85 兩 words."]
    first = await client.create([SystemMessage(content="Be brief."), *ask()])
    chunks, second = await streamed(client)
    assert (first.content, first.finish_reason, first.cached) == ("One.", "stop", False)
    assert len(chunks) > 1 and "".join(chunks) == second.content == "Deux \x85 兩 words."
    assert first.usage == second.usage == client.actual_usage() == RequestUsage(11, 7)
    assert (client.total_usage().model, client.total_usage().cost_usd) == ("scripted", 50)
    assert "Be brief." in json.dumps(server.requests[0])
    assert 0 < client.count_tokens(ask()) < client.count_tokens(ask(), tools=[WEATHER])
    assert client.remaining_tokens(ask()) == client.remaining_tokens([]) - client.count_tokens(ask())


@both_ways
async def test_parallel_calls_and_their_results(client, server, stream):
    cities = [{"city": "Oslo"}, {"city": "São Paulo"}]
    server.replies += [calls(*[("get_weather", each) for each in cities], content="Checking."), "Fine."]
    first = await complete(client, stream, tools=[WEATHER])
    assert (first.finish_reason, first.thought) == ("function_calls", "Checking.")
    assert [json.loads(call.arguments) for call in first.content] == cities
    assert len({call.id for call in first.content} - {""}) == 2
    history = [*ask(), *answered(first.content, "Sunny", first.thought)]
    assert (await complete(client, stream, history, tools=[WEATHER], tool_choice="none")).content == "Fine."
    assert [json.dumps(server.requests[1]).count(text) for text in ("Sunny", "Oslo", "Checking.")] == [
        2,
        1,
        1,
    ]


async def test_a_picture_a_schema_and_a_speaker_reach_the_server(client, server):
    class Answer(BaseModel):
        shade_of_red: str

    server.replies += ['{"shade_of_red": "dark"}']
    question = UserMessage(content=["Which?", Image.from_base64(PIXEL)], source="法务")
    result = await client.create([question], json_output=Answer)
    assert Answer.model_validate_json(result.content).shade_of_red == "dark"
    body = json.dumps(server.requests[0], ensure_ascii=False)
    assert PIXEL in body and "shade_of_red" in body and "法务" in body


async def test_an_awkward_history_is_accepted(client, server):
    server.replies += ["ok"]
    bad = FunctionCall("call:1", '{"city": "Par', "no such tool")
    history = [
        *ask(),
        *answered([bad], ""),
        *ask(""),
        *answered([bad]),
        AssistantMessage(content="", source="a"),
    ]
    history += [AssistantMessage(content="Hm.", source="a"), SystemMessage(content="Remember.")]
    assert (await client.create(history, tools=[WEATHER])).content == "ok"
    assert '"Par' not in json.dumps(server.requests[0])


@both_ways
async def test_a_reply_cut_short_says_so_and_has_no_call(client, server, stream):
    server.replies += [{**calls(("get_weather", {}), content="I will"), "cut": True}]
    result = await complete(client, stream, tools=[WEATHER])
    assert (result.finish_reason, result.content) == ("length", "I will")


@both_ways
async def test_each_failure_has_its_type_and_no_key_and_spares_the_client(client, server, stream):
    for reply, kind in [
        (error(401, "Bad key test-key"), ModelAuthenticationError),
        (error(429, "Slow down"), ModelRateLimitError),
        (error(400, "prompt is too long"), ContextOverflowError),
        (error(404, "No such model"), ModelRequestError),
        (error(529, "Overloaded"), ModelUnavailableError),
        (Raw(b"<h1>Welcome</h1>"), ModelUnavailableError),
        (Raw([{}]), ModelUnavailableError),
        (Raw([{}, DROP]), ModelUnavailableError),
        (Raw([{"type": "error", "error": {"type": "overloaded_error"}}]), ModelUnavailableError),
    ]:
        server.replies.append(reply)
        with pytest.raises(kind) as caught:
            await complete(client, stream)
        assert "test-key" not in str(caught.value)
    server.replies.append("Fine.")
    assert (await complete(client, stream)).content == "Fine."


@both_ways
async def test_a_token_stops_the_call_and_hangs_up(client, server, stream):
    token = CancellationToken()

    async def cancel():
        await anyio.to_thread.run_sync(server.hanging.wait, 60)
        token.cancel()

    server.replies += [Raw([{}, HANG]), "Fine."]
    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with pytest.raises((asyncio.CancelledError, OperationCancelled)):
            await complete(client, stream, cancellation_token=token)
    assert await anyio.to_thread.run_sync(server.hung_up.wait, 60)
    assert (await client.create(ask())).content == "Fine."


async def test_an_unknown_setting_is_refused(client):
    with pytest.raises(ValueError, match="temprature"):
        await client.create(ask(), extra_create_args={"temprature": 0})


async def test_a_copy_and_a_loaded_config_send_the_same_request(client, server):
    server.replies += ["a", "b", "c"]
    for each in copy.deepcopy(client), ChatCompletionClient.load_component(client.dump_component()), client:
        await each.create(ask())
        await each.close()
        assert each.describe_model() == client.describe_model()
    assert server.requests[0] == server.requests[1] == server.requests[2]
    assert all("test-key" in str(headers) for headers in server.headers)
    assert "test-key" not in json.dumps(client.describe_model()) + client.dump_component().model_dump_json()


@pytest.mark.parametrize("location", [":memory:"])
async def test_a_conversation_replays_without_the_server(client, server, store):
    def team():
        return RoundRobinGroupChat([AssistantAgent("a", client, model_client_stream=True)], max_turns=2)

    server.replies += ["One.", "Two."]
    async with Conversation(team(), store, "talk") as talk:
        result = await talk.run(task="Count")
    replayed = await replay(team(), store, "talk")
    for reply in result.messages[-1], replayed.messages[-1]:
        assert (reply.content, reply.models_usage.cost_usd) == ("Two.", 25)
    assert len(server.requests) == 2

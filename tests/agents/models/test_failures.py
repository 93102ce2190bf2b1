import asyncio
import logging
import socket
import traceback

import anyio
import pytest

from greenroom.agents.models import (
    AzureOpenAIChatCompletionClient,
    ContextOverflowError,
    ModelAuthenticationError,
    ModelRateLimitError,
    ModelRefusalError,
    ModelRequestError,
    ModelUnavailableError,
    OpenAIChatCompletionClient,
)
from greenroom.runtime import CancellationToken, OperationCancelled
from support.model_calls import ask, complete, streamed
from support.model_server import DONE, DROP, HANG, ModelServer, Raw, chunk, error

KEY = "sk-not-a-real-key"
START = chunk({"content": "a"})
FAILURES = [
    (error(401, f"Bad key {KEY}"), ModelAuthenticationError, r"Bad key \[redacted\]"),
    (error(429, "Slow down"), ModelRateLimitError, "Slow down"),
    (error(400, "Too much", "context_length_exceeded"), ContextOverflowError, "Too much"),
    (error(400, "It exceeds the available context size"), ContextOverflowError, "exceeds"),
    (error(400, "Filtered", "content_filter"), ModelRefusalError, "Filtered"),
    ({"refusal": "I cannot"}, ModelRefusalError, "I cannot"),
    (Raw([chunk({}, "content_filter")]), ModelRefusalError, "filter"),
    (error(404, "No such model"), ModelRequestError, "No such model"),
    (Raw(b"<h1>Bad gateway</h1>", 502), ModelUnavailableError, "Bad gateway"),
    (Raw(b"<h1>Welcome</h1>"), ModelUnavailableError, "protocol"),
    (Raw({"choices": []}), ModelUnavailableError, "complete"),
    (Raw({"error": {"message": f"{KEY} is busy", "code": 429}}), ModelRateLimitError, "is busy"),
    (Raw([START]), ModelUnavailableError, "before it was complete"),
    (Raw([START, DROP]), ModelUnavailableError, "connection to 127.0.0.1"),
    (Raw([START, {"error": {"message": f"Crashed on {KEY}"}}, DONE]), ModelUnavailableError, "Crashed"),
    (Raw([START, b"data: {broken\n\n"]), ModelUnavailableError, "protocol"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_failure_has_its_type_holds_no_key_and_spares_the_client(stream, caplog):
    caplog.set_level(logging.DEBUG)
    with ModelServer() as server:
        client = server.client(api_key=KEY)
        for reply, kind, text in FAILURES:
            server.replies.extend([reply, "fine"])
            with pytest.raises(kind, match=text) as caught:
                await complete(client, stream)
            assert caught.value.__context__ is None
            assert KEY not in "".join(traceback.format_exception(caught.value))
            assert (await complete(client, stream)).content == "fine"
    assert KEY not in caplog.text + repr(client) + repr(vars(client))


@pytest.mark.parametrize(
    "credentials",
    [
        {"api_key": KEY},
        {"azure_ad_token": KEY},
        {"azure_ad_token_provider": lambda: KEY},
        {"api_key": "other", "extra_headers": {"X-Proxy-Token": f"Bearer {KEY}"}},
    ],
)
async def test_other_credentials_are_redacted_too(credentials):
    with ModelServer(error(401, f"Bad: {KEY}")) as server:
        client = AzureOpenAIChatCompletionClient(
            "m", azure_endpoint=server.origin, api_version="1", **credentials
        )
        with pytest.raises(ModelAuthenticationError, match=r"Bad: \[redacted\]"):
            await client.create(ask())
    assert KEY in str(server.headers[0])


async def test_a_passing_failure_is_retried():
    with ModelServer(error(429, "wait"), error(503, "wait"), "ok") as server:
        assert (await server.client(max_retries=2).create(ask())).content == "ok"


async def test_a_dead_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelUnavailableError, match="ConnectError"):
            await OpenAIChatCompletionClient(model="m", base_url=url, max_retries=0).create(ask())


async def test_a_silent_server_times_out():
    with ModelServer(Raw([HANG])) as server, pytest.raises(ModelUnavailableError, match="Timeout"):
        await streamed(server.client(timeout=0.5))


def test_a_key_that_cannot_be_sent_is_not_shown():
    with pytest.raises(ValueError, match="HTTP header") as caught:
        OpenAIChatCompletionClient(model="m", api_key=f"{KEY}\nx")
    assert KEY not in repr(caught.value)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_token_stops_the_call_and_hangs_up(stream):
    token = CancellationToken()

    async def cancel():
        await anyio.to_thread.run_sync(server.hanging.wait, 60)
        token.cancel()

    with ModelServer(Raw([START, HANG]), "fine") as server:
        client = server.client()
        async with anyio.create_task_group() as group:
            group.start_soon(cancel)
            with pytest.raises((asyncio.CancelledError, OperationCancelled)):
                await complete(client, stream, cancellation_token=token)
        assert await anyio.to_thread.run_sync(server.hung_up.wait, 60)
        assert (await client.create(ask())).content == "fine"


@pytest.mark.filterwarnings("error:.*(httpx|httpcore|_events|exchange)")
async def test_closing_a_stream_hangs_up():
    with ModelServer(Raw([START, HANG])) as server:
        client = server.client()
        stream = client.create_stream(ask())
        assert await anext(stream) == "a"
        await stream.aclose()
        assert await anyio.to_thread.run_sync(server.hung_up.wait, 60)
        await client.close()

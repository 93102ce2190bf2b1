import asyncio
import time

import anyio
import pytest
import trio
import trio.testing

from greenroom.agents.models import (
    DelegatingChatCompletionClient,
    FallbackChatCompletionClient,
    ModelRateLimitError,
    ModelRequestError,
    ModelUnavailableError,
    RateLimitedChatCompletionClient,
    ReplayChatCompletionClient,
    RequestUsage,
)
from greenroom.runtime import CancellationToken, OperationCancelled
from support.model_calls import ask, complete, streamed
from support.model_server import DROP, ModelServer, Raw, chunk, error


def pair(server):
    return FallbackChatCompletionClient([server.client(model="first"), server.client(model="second")])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_rate_limit_or_an_outage_moves_on_and_nothing_else_does(stream):
    with ModelServer(error(429, "Wait"), "a", error(503, "Down"), "b", "c", error(404, "No")) as server:
        client = pair(server)
        models = [(await complete(client, stream)).usage.model for _ in range(3)]
        with pytest.raises(ModelRequestError):
            await complete(client, stream)
        await client.close()
    assert models == ["second", "second", "first"] and len(server.requests) == 6
    assert client.total_usage() == RequestUsage(33, 21) and client.actual_usage().model == "first"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_last_failure_names_the_others(stream):
    with ModelServer(error(503, "Down"), error(429, "Wait")) as server:
        with pytest.raises(ModelRateLimitError, match=r"(?s)Wait.*first failed.*Down"):
            await complete(pair(server), stream)
        assert len(server.requests) == 2


async def test_a_stream_that_has_begun_does_not_move_on():
    with ModelServer(Raw([chunk({"content": "a"}), DROP])) as server, pytest.raises(ModelUnavailableError):
        await streamed(pair(server))


def test_a_fallback_promises_only_what_every_model_can_do():
    with ModelServer() as server:
        client = FallbackChatCompletionClient([server.client(), server.client(model="gpt-4")])
    assert not client.model_info["vision"] and client.remaining_tokens([]) == 8192
    assert client.describe_model()["fallbacks"][0]["model"] == "gpt-4"


@pytest.mark.parametrize(
    "build",
    [
        lambda client: FallbackChatCompletionClient([]),
        lambda client: FallbackChatCompletionClient(client),
        lambda client: RateLimitedChatCompletionClient(client),
        lambda client: RateLimitedChatCompletionClient(client, calls_per_minute=0),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"clients|max_concurrent"):
        build(ReplayChatCompletionClient([]))


class Held(DelegatingChatCompletionClient):
    """Notes when each call starts, and keeps it until `go` is set."""

    def __init__(self):
        super().__init__(ReplayChatCompletionClient(["a b"] * 9))
        self.starts, self.go = [], anyio.Event()

    async def create(self, messages, **options):
        self.starts.append(time.monotonic())
        await self.go.wait()
        return await super().create(messages, **options)


async def test_calls_past_the_cap_wait_and_a_token_ends_the_wait():
    held, token = Held(), CancellationToken()
    client = RateLimitedChatCompletionClient(held, max_concurrent=2)

    async def cancelled():
        with pytest.raises((asyncio.CancelledError, OperationCancelled)):
            await client.create(ask(), cancellation_token=token)
        held.go.set()

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(client.create, ask())
        await anyio.wait_all_tasks_blocked()
        group.start_soon(cancelled)
        await anyio.wait_all_tasks_blocked()
        assert len(held.starts) == 2
        token.cancel()
    assert len(held.starts) == 4


async def test_a_failure_a_closed_stream_and_a_last_item_each_free_their_place():
    client = RateLimitedChatCompletionClient(ReplayChatCompletionClient(["a b", "c", "d"]), max_concurrent=1)
    closed, read = client.create_stream(ask()), client.create_stream(ask())
    await anext(closed)
    await closed.aclose()
    assert [await anext(read), (await anext(read)).content, (await client.create(ask())).content] == [*"ccd"]
    await read.aclose()
    for _ in range(2):
        with pytest.raises(ValueError, match="No more"):
            await client.create(ask())


def test_no_minute_holds_more_calls_than_its_cap(monkeypatch):
    async def main():
        held = Held()
        held.go.set()
        client = RateLimitedChatCompletionClient(held, calls_per_minute=2)
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", trio.current_time)
            await client.create(ask())
            await anyio.sleep(50)
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(client.create, ask())
        return held.starts

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == [0, 50, 60, 110, 120]

import json

import pytest
from pydantic import create_model
from pydantic_core import to_json

from greenroom.agents.models import (
    CacheStore,
    ChatCompletionCache,
    InMemoryStore,
    ReplayChatCompletionClient,
    RequestUsage,
)
from support.model_calls import WEATHER, ask, complete, streamed
from support.model_server import ModelServer


class JsonStore(CacheStore):
    def __init__(self):
        self.texts = {}

    def get(self, key, default=None):
        return json.loads(self.texts[key]) if key in self.texts else default

    def set(self, key, value):
        self.texts[key] = to_json(value)


@pytest.mark.parametrize("store", [InMemoryStore, JsonStore])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_repeated_call_is_answered_from_the_store(store, stream):
    with ModelServer("a b") as server:
        cache = ChatCompletionCache(server.client(), store())
        first = await complete(cache, stream)
        assert first.cached is False
        first.content = "edited"
        chunks, again = await streamed(cache)
        assert "".join(chunks) == again.content == "a b" and again.cached
        assert await cache.create(ask()) == again
    assert cache.total_usage() == RequestUsage(11, 7)


async def test_every_setting_is_part_of_the_key():
    store = InMemoryStore()
    clients = [{}, {"model": "other"}, {"temperature": 1}, {"add_name_prefixes": True}]
    arguments = [
        {"messages": ask("other")},
        {"tools": [WEATHER]},
        {"tools": [WEATHER], "tool_choice": "none"},
        {"json_output": True},
        {"json_output": create_model("Answer", a=int)},
        {"json_output": create_model("Answer", b=int)},
        {"extra_create_args": {"seed": 1}},
    ]
    cases = [(options, {}) for options in clients] + [({}, call) for call in arguments]
    with ModelServer(*map(str, range(len(cases)))) as server:
        for n, (options, call) in [*enumerate(cases)] * 2:
            cache = ChatCompletionCache(server.client(**options), store)
            assert (await cache.create(**{"messages": ask(), **call})).content == str(n)


async def test_an_unfinished_stream_is_not_kept():
    cache = ChatCompletionCache(ReplayChatCompletionClient(["a b", "c"]))
    stream = cache.create_stream(ask())
    await anext(stream)
    await stream.aclose()
    assert (await cache.create(ask())).content == "c"


def test_the_default_store_forgets_what_was_used_longest_ago():
    store = ChatCompletionCache(ReplayChatCompletionClient([])).store
    for number in range(1_001):
        store.set(str(number), number)
        assert store.get("0") == 0
    assert [store.get(key) for key in ("1", "2", "1000")] == [None, 2, 1000]
    with pytest.raises(ValueError, match="max_entries"):
        InMemoryStore(0)

"""A client that remembers another's replies."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cache
from typing import Any, Generic, TypeVar, Unpack

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from greenroom.state import ComponentBase

from .._client import ChatCompletionClient
from .._types import CreateResult, LLMMessage, schema_of
from ._delegating import CreateOptions, DelegatingChatCompletionClient

T = TypeVar("T")

CHAT_CACHE_VALUE_TYPE = CreateResult | list[str | CreateResult]


class CacheStore(ABC, ComponentBase[Any], Generic[T]):
    """Values by key. Subclass it to keep replies on disk or on a server."""

    component_type = "cache_store"

    @abstractmethod
    def get(self, key: str, default: T | None = None) -> T | None: ...

    @abstractmethod
    def set(self, key: str, value: T) -> None: ...


class InMemoryStore(CacheStore[T]):
    """Keeps the `max_entries` values that were used last or, with None, all of them."""

    def __init__(self, max_entries: int | None = 1_000) -> None:
        if max_entries is not None and not (type(max_entries) is int and max_entries > 0):
            raise ValueError(f"max_entries is a whole number above 0, or None, not {max_entries!r}.")
        self.store: OrderedDict[str, T] = OrderedDict()
        self._max_entries = max_entries

    def get(self, key: str, default: T | None = None) -> T | None:
        with suppress(KeyError):
            self.store.move_to_end(key)
        return self.store.get(key, default)

    def set(self, key: str, value: T) -> None:
        self.store.pop(key, None)
        self.store[key] = value
        if self._max_entries is not None and len(self.store) > self._max_entries:
            self.store.popitem(last=False)


class ChatCompletionCache(DelegatingChatCompletionClient):
    """Answers a repeated call from `store`, with `cached=True`. Only finished replies are kept.

    The key covers every argument of the call, the model, and the settings of a built-in client.

    The default store keeps the 1,000 replies that were used last. A cached reply costs nothing.
    """

    def __init__(
        self, client: ChatCompletionClient, store: CacheStore[CHAT_CACHE_VALUE_TYPE] | None = None
    ) -> None:
        super().__init__(client)
        self.store = InMemoryStore[CHAT_CACHE_VALUE_TYPE]() if store is None else store

    async def create(self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]) -> CreateResult:
        key = self.__key(messages, options)
        if hit := self.__find(key):
            return hit[1]
        result = await self.client.create(messages, **options)
        self.store.set(key, copy.deepcopy(result))
        return result

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[str | CreateResult, None]:
        key = self.__key(messages, options)
        if hit := self.__find(key):
            for chunk in hit[0]:
                yield chunk
            yield hit[1]
            return
        seen: list[str | CreateResult] = []
        async with aclosing(self.client.create_stream(messages, **options)) as stream:
            async for item in stream:
                seen.append(item)
                if isinstance(item, CreateResult):
                    self.store.set(key, copy.deepcopy(seen))
                yield item

    def __key(self, messages: Sequence[LLMMessage], options: CreateOptions) -> str:
        choice = options.get("tool_choice", "auto")
        model = self.client._greenroom_identity()
        call = [
            list(messages),
            [schema_of(tool) for tool in options.get("tools", ())],
            choice if isinstance(choice, str) else schema_of(choice),
            options.get("json_output"),
            dict(options.get("extra_create_args", {})),
        ]
        text = json.dumps(to_jsonable_python([model, call], fallback=_describe), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def __find(self, key: str) -> tuple[list[str], CreateResult] | None:
        """The chunks and the result kept for a call. A store may give back their dumped form."""
        if (stored := self.store.get(key)) is None:
            return None
        value = _adapter().validate_python(stored)
        items = value if isinstance(value, list) else [value]
        (result,) = (item for item in items if isinstance(item, CreateResult))
        chunks = [item for item in items if isinstance(item, str)]
        if not chunks and result.content and isinstance(result.content, str):
            chunks = [result.content]
        free = replace(result.usage, cost_usd=0.0)
        return chunks, result.model_copy(update={"cached": True, "usage": free}, deep=True)


@cache
def _adapter() -> TypeAdapter[CHAT_CACHE_VALUE_TYPE]:
    return TypeAdapter(CHAT_CACHE_VALUE_TYPE)


def _describe(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return repr(value)

"""A client that remembers another's replies."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase

from ._client import ChatCompletionClient
from ._info import ModelInfo
from ._metered import MeteredClient
from ._types import CreateResult, JsonOutput, LLMMessage, RequestUsage, ToolChoice, Tools, schema_of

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
    """A dictionary, with no limit on its size."""

    def __init__(self) -> None:
        self.store: dict[str, T] = {}

    def get(self, key: str, default: T | None = None) -> T | None:
        return self.store.get(key, default)

    def set(self, key: str, value: T) -> None:
        self.store[key] = value


class ChatCompletionCache(ChatCompletionClient):
    """Answers a repeated call from `store`, with `cached=True`. Only finished replies are kept.

    The key covers every argument of the call, the model, and the settings of a built-in client.
    """

    def __init__(
        self, client: ChatCompletionClient, store: CacheStore[CHAT_CACHE_VALUE_TYPE] | None = None
    ) -> None:
        self.client = client
        self.store = InMemoryStore[CHAT_CACHE_VALUE_TYPE]() if store is None else store
        self.model_name = getattr(client, "model_name", None)
        self._adapter: TypeAdapter[CHAT_CACHE_VALUE_TYPE] = TypeAdapter(CHAT_CACHE_VALUE_TYPE)

    async def create(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
    ) -> CreateResult:
        key = self._key(messages, tools, tool_choice, json_output, extra_create_args)
        if hit := self._find(key):
            return hit[1]
        result = await self.client.create(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            json_output=json_output,
            extra_create_args=extra_create_args,
            cancellation_token=cancellation_token,
        )
        self.store.set(key, copy.deepcopy(result))
        return result

    async def create_stream(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
    ) -> AsyncGenerator[str | CreateResult, None]:
        key = self._key(messages, tools, tool_choice, json_output, extra_create_args)
        if hit := self._find(key):
            for chunk in hit[0]:
                yield chunk
            yield hit[1]
            return
        stream = self.client.create_stream(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            json_output=json_output,
            extra_create_args=extra_create_args,
            cancellation_token=cancellation_token,
        )
        seen: list[str | CreateResult] = []
        async with aclosing(stream):
            async for item in stream:
                seen.append(item)
                if isinstance(item, CreateResult):
                    self.store.set(key, copy.deepcopy(seen))
                yield item

    @property
    def model_info(self) -> ModelInfo:
        return self.client.model_info

    def actual_usage(self) -> RequestUsage:
        return self.client.actual_usage()

    def total_usage(self) -> RequestUsage:
        return self.client.total_usage()

    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return self.client.count_tokens(messages, tools=tools)

    def remaining_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return self.client.remaining_tokens(messages, tools=tools)

    async def close(self) -> None:
        await self.client.close()

    def _key(
        self,
        messages: Sequence[LLMMessage],
        tools: Tools,
        tool_choice: ToolChoice,
        json_output: JsonOutput,
        extra_create_args: Mapping[str, Any],
    ) -> str:
        client = self.client
        settings = client._settings() if isinstance(client, MeteredClient) else None
        choice = tool_choice if isinstance(tool_choice, str) else schema_of(tool_choice)
        model = [type(client).__qualname__, self.model_name, client.model_info, settings]
        call = [
            list(messages),
            [schema_of(tool) for tool in tools],
            choice,
            json_output,
            dict(extra_create_args),
        ]
        text = json.dumps(to_jsonable_python([model, call], fallback=_describe), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _find(self, key: str) -> tuple[list[str], CreateResult] | None:
        """The chunks and the result kept for a call. A store may give back their dumped form."""
        if (stored := self.store.get(key)) is None:
            return None
        value = self._adapter.validate_python(stored)
        items = value if isinstance(value, list) else [value]
        (result,) = (item for item in items if isinstance(item, CreateResult))
        chunks = [item for item in items if isinstance(item, str)]
        if not chunks and result.content and isinstance(result.content, str):
            chunks = [result.content]
        return chunks, result.model_copy(update={"cached": True}, deep=True)


def _describe(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return repr(value)

"""A memory that finds what is near in meaning, in a Chroma database."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self
from uuid import NAMESPACE_OID, uuid5

from pydantic import BaseModel, ConfigDict

from greenroom.runtime import CancellationToken, call_function
from greenroom.state import Component, idempotency_key

from ..context import ChatCompletionContext
from ..models import AssistantMessage, LLMMessage, SystemMessage, UserMessage
from ._base import Memory, MemoryContent, MemoryMimeType, MemoryQueryResult, UpdateContextResult
from ._chroma_collection import Collection, Match
from ._chroma_configs import (
    ChromaDBVectorMemoryConfig,
    DatabaseConfig,
    HttpChromaDBVectorMemoryConfig,
    PersistentChromaDBVectorMemoryConfig,
)

# A type is stored as `MemoryMimeType.TEXT`, as in AutoGen's databases.
_MIME_TYPES = {str(each): each for each in MemoryMimeType}


class _EitherConfig(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="allow")

    client_type: str = "persistent"


class ChromaDBVectorMemory(Memory, Component[_EitherConfig]):
    """Shows the model the memories that are nearest to the last message. It needs the `chromadb` extra.

    Chroma's calls run in threads, so an `add` that you cancel may still be stored. In a conversation, a write
    that runs again is stored once. A collection that AutoGen made opens as it is.
    """

    component_config_schema = _EitherConfig
    component_risk = "opens a database at any path or address, and downloads models"

    def __init__(self, config: ChromaDBVectorMemoryConfig | None = None) -> None:
        config = PersistentChromaDBVectorMemoryConfig() if config is None else config
        if not isinstance(config, DatabaseConfig):
            raise TypeError(
                "config must be a PersistentChromaDBVectorMemoryConfig or an HttpChromaDBVectorMemoryConfig, "
                f"not {type(config).__name__}"
            )
        self._config = config
        self._collection = Collection(config)

    @property
    def collection_name(self) -> str:
        return self._config.collection_name

    async def update_context(self, model_context: ChatCompletionContext) -> UpdateContextResult:
        said = map(_said, reversed(await model_context.get_messages()))
        last = next(filter(None, said), None)
        found = await self.query(last) if last else MemoryQueryResult(results=[])
        if found.results:
            lines = "\n".join(f"{n}. {_text(memory)}" for n, memory in enumerate(found.results, 1))
            await model_context.add_message(SystemMessage(content=f"You remember, nearest first:\n{lines}"))
        return UpdateContextResult(memories=found)

    async def query(
        self, query: str | MemoryContent, cancellation_token: CancellationToken | None = None, **kwargs: Any
    ) -> MemoryQueryResult:
        """`kwargs`, such as `where`, go to Chroma. A result's metadata gains its `score` and `id`."""
        text = query if isinstance(query, str) else _text(query)
        matches = await _in_thread(partial(self._collection.nearest, text, kwargs), cancellation_token)
        least = self._config.score_threshold
        return MemoryQueryResult(
            results=[_memory(match) for match in matches if least is None or match.score >= least]
        )

    async def add(self, content: MemoryContent, cancellation_token: CancellationToken | None = None) -> None:
        metadata = {**(content.metadata or {}), "mime_type": str(content.mime_type)}
        # A write that was cut off may have been stored, and runs again under the same key.
        text = _text(content)
        id = uuid5(NAMESPACE_OID, ascii((idempotency_key(), text, sorted(metadata.items()))))
        await _in_thread(partial(self._collection.put, str(id), text, metadata), cancellation_token)

    async def clear(self) -> None:
        await call_function(self._collection.clear)

    async def reset(self) -> None:
        """Delete every collection of the database."""
        if not self._config.allow_reset:
            raise RuntimeError("reset() deletes the whole database, so it needs allow_reset=True")
        await call_function(self._collection.reset)

    async def close(self) -> None:
        """The next use opens the database again."""
        await call_function(self._collection.close)

    def _to_config(self) -> DatabaseConfig:
        return self._config

    @classmethod
    def _from_config(cls, config: _EitherConfig) -> Self:
        is_http = config.client_type == "http"
        kind = HttpChromaDBVectorMemoryConfig if is_http else PersistentChromaDBVectorMemoryConfig
        return cls(kind.model_validate(dict(config)))


async def _in_thread(function: Callable[[], Any], token: CancellationToken | None) -> Any:
    with (token or CancellationToken()).scope():
        return await call_function(function)


def _said(message: LLMMessage) -> str:
    if not isinstance(message, UserMessage | AssistantMessage):
        return ""
    parts = [message.content] if isinstance(message.content, str) else message.content
    return "\n".join(part for part in parts if isinstance(part, str))


def _text(memory: MemoryContent) -> str:
    if isinstance(memory.content, str):
        return memory.content
    if isinstance(memory.content, dict) and memory.mime_type is MemoryMimeType.JSON:
        return json.dumps(memory.content, ensure_ascii=False)
    raise ValueError(
        f"Chroma holds text, or a dict as MemoryMimeType.JSON, not {type(memory.content).__name__} "
        f"as {memory.mime_type}"
    )


def _memory(match: Match) -> MemoryContent:
    stored_type = str(match.metadata.get("mime_type", MemoryMimeType.TEXT))
    mime_type = _MIME_TYPES.get(stored_type, stored_type)
    content: str | dict[str, Any] = match.text
    if mime_type is MemoryMimeType.JSON and match.text.startswith("{"):
        with suppress(ValueError):  # AutoGen stores a dict's repr
            content = json.loads(match.text)
    metadata = {**match.metadata, "score": match.score, "id": match.id}
    return MemoryContent(content=content, mime_type=mime_type, metadata=metadata)

"""The interface of a memory, and what it holds."""

from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from enum import Enum
from functools import partial
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
)

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase

from .._overrides import wrap_overrides
from ..context import ChatCompletionContext
from ..models import Image
from ._recording import recorded_query, recorded_update, recorded_write


class MemoryMimeType(Enum):
    TEXT = "text/plain"
    JSON = "application/json"
    MARKDOWN = "text/markdown"
    IMAGE = "image/*"
    BINARY = "application/octet-stream"


class MemoryContent(BaseModel):
    model_config = ConfigDict(defer_build=True)

    content: str | bytes | dict[str, Any] | Image
    mime_type: MemoryMimeType | str
    metadata: dict[str, Any] | None = None

    # In JSON, bytes and images would come back as text and as a mapping, so they are tagged.
    @field_serializer("content", mode="wrap", when_used="json")
    def _tag(self, content: Any, default: SerializerFunctionWrapHandler) -> Any:
        if isinstance(content, Image):
            return {"$image": content.to_base64()}
        return {"$bytes": b64encode(content).decode()} if isinstance(content, bytes) else default(content)

    @field_validator("content", mode="before")
    @classmethod
    def _untag(cls, content: Any) -> Any:
        match content:
            case {"$image": str(data)}:
                return Image.from_base64(data)
            case {"$bytes": str(data)}:
                return b64decode(data)
        return content

    @field_validator("mime_type")
    @classmethod
    def _name_known_type(cls, mime_type: MemoryMimeType | str) -> MemoryMimeType | str:
        return next((known for known in MemoryMimeType if known.value == mime_type), mime_type)


class MemoryQueryResult(BaseModel):
    model_config = ConfigDict(defer_build=True)

    results: list[MemoryContent]


class UpdateContextResult(BaseModel):
    model_config = ConfigDict(defer_build=True)

    memories: MemoryQueryResult


class Memory(ABC, ComponentBase[Any]):
    """A store that an assistant consults before each reply. It is no part of a saved state.

    In a conversation, every subclass's lookups and writes are recorded, with no code of its own.
    """

    component_type = "memory"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(
            cls,
            update_context=partial(recorded_update, result=UpdateContextResult),
            query=partial(recorded_query, result=MemoryQueryResult),
            add=partial(recorded_write, verb="add"),
            clear=partial(recorded_write, verb="clear"),
        )

    def _greenroom_note_write(self, key: str) -> None:
        """The write with this idempotency key has been made."""

    def _greenroom_has_lost(self, key: str) -> bool:
        """Whether it lacks a write that is on record, as one does that lived in a process which has ended."""
        return False

    @abstractmethod
    async def update_context(self, model_context: ChatCompletionContext) -> UpdateContextResult:
        """Add what is relevant to the context, and return it."""

    @abstractmethod
    async def query(
        self, query: str | MemoryContent, cancellation_token: CancellationToken | None = None, **kwargs: Any
    ) -> MemoryQueryResult: ...

    @abstractmethod
    async def add(
        self, content: MemoryContent, cancellation_token: CancellationToken | None = None
    ) -> None: ...

    @abstractmethod
    async def clear(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

"""The roots of what agents say (chat messages) and what they report on the way (events)."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from os import urandom
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from greenroom.runtime._internal import current_scope
from greenroom.state._internal import message_bits, message_key, message_time

from ..models import RequestUsage, UserMessage

_STAMPS = frozenset({"id", "created_at"})
_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def _uuid(bits: bytes | None = None) -> str:
    """As `str(uuid4())`, which would take a third of the time that it takes to make a message."""
    digits = (bits or urandom(16)).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{_VARIANT[digits[16]]}{digits[17:20]}-{digits[20:]}"


def new_id() -> str:
    """For a message that is yet to be written."""
    scope = current_scope.get()
    return _uuid(message_bits(scope, key) if scope and (key := message_key(scope, None)) else None)


class BaseMessage(BaseModel, ABC):
    model_config = ConfigDict(defer_build=True)

    @abstractmethod
    def to_text(self) -> str:
        """The message as a person would read it."""

    def dump(self) -> Mapping[str, Any]:
        """The message as JSON data, tagged with its `type`."""
        data = self.model_dump(mode="json")
        data.setdefault("type", type(self).__name__)
        return data

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Self:
        return cls.model_validate(data)


class _Sourced(BaseMessage):
    id: str = Field(default_factory=_uuid)
    source: str
    models_usage: RequestUsage | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    created_at: datetime = Field(default_factory=partial(datetime.now, UTC))

    def model_post_init(self, context: Any, /) -> None:
        """In a durable handler, take the id and the time that every run gives this message."""
        if (scope := current_scope.get()) and scope.recorder and (unset := _STAMPS - self.model_fields_set):
            fields = vars(self)
            text = content if type(content := fields.get("content")) is str else None
            if key := message_key(scope, [type(self).__name__, fields.get("source"), text]):
                if "created_at" in unset:
                    fields["created_at"] = message_time(scope, key, self.created_at)
                if "id" in unset:
                    fields["id"] = _uuid(message_bits(scope, key))


class BaseChatMessage(_Sourced):
    """A message that the other agents of a team receive."""

    @abstractmethod
    def to_model_text(self) -> str:
        """The message as text for a model."""

    @abstractmethod
    def to_model_message(self) -> UserMessage:
        """The message as another agent's model sees it."""


class BaseTextChatMessage(BaseChatMessage):
    content: str

    def to_text(self) -> str:
        return self.content

    def to_model_text(self) -> str:
        return self.content

    def to_model_message(self) -> UserMessage:
        return UserMessage(content=self.content, source=self.source)


class BaseAgentEvent(_Sourced):
    """A report for whoever watches the run. Other agents never receive it."""


AnyMessage = BaseAgentEvent | BaseChatMessage

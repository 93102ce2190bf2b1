"""Rebuilds messages from their dumps."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import Field

from . import _chat, _events
from ._base import AnyMessage, BaseAgentEvent, BaseChatMessage

_ChatMessage = (
    _chat.TextMessage
    | _chat.MultiModalMessage
    | _chat.StopMessage
    | _chat.ToolCallSummaryMessage
    | _chat.HandoffMessage
)
_AgentEvent = (
    _events.ToolCallRequestEvent
    | _events.ToolCallExecutionEvent
    | _events.MemoryQueryEvent
    | _events.UserInputRequestedEvent
    | _events.ModelClientStreamingChunkEvent
    | _events.ThoughtEvent
    | _events.SelectSpeakerEvent
    | _events.SelectorEvent
    | _events.CodeGenerationEvent
    | _events.CodeExecutionEvent
)
ChatMessage = Annotated[_ChatMessage, Field(discriminator="type")]
AgentEvent = Annotated[_AgentEvent, Field(discriminator="type")]

_BUILT_IN = {kind.__name__: kind for kind in get_args(_ChatMessage | _AgentEvent)}


class MessageFactory:
    """Knows the built-in message types, and any others that are registered with it."""

    def __init__(self) -> None:
        self._types: Mapping[str, type[AnyMessage]] = _BUILT_IN

    def is_registered(self, message_type: type[AnyMessage]) -> bool:
        return message_type.__name__ in self._types

    def register(self, message_type: type[AnyMessage]) -> None:
        if not issubclass(message_type, BaseChatMessage | BaseAgentEvent):
            raise ValueError(f"{message_type} is neither a BaseChatMessage nor a BaseAgentEvent")
        if self.is_registered(message_type):
            raise ValueError(f"Message type {message_type.__name__} is already registered")
        # A class whose `type` field is not its name is saved under that field.
        tag = getattr(message_type.model_fields.get("type"), "default", None)
        alias = {tag: message_type} if isinstance(tag, str) else {}
        self._types = {**alias, **self._types, message_type.__name__: message_type}

    def create(self, data: Mapping[str, Any]) -> AnyMessage:
        if not isinstance(data, Mapping) or "type" not in data:
            raise ValueError("a message must be a mapping with a 'type' field")
        if data["type"] not in self._types:
            raise ValueError(
                f"Unknown message type: {data['type']}. List it in the team's custom_message_types."
            )
        return self._types[data["type"]].load(data)

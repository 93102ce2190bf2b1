"""Chat messages, which agents exchange, and events, which they report."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._base import AnyMessage, BaseAgentEvent, BaseChatMessage, BaseMessage, BaseTextChatMessage
from ._chat import (
    HandoffMessage,
    MultiModalMessage,
    StopMessage,
    StructuredContentType,
    StructuredMessage,
    TextMessage,
    ToolCallSummaryMessage,
)
from ._events import (
    CodeExecutionEvent,
    CodeGenerationEvent,
    MemoryQueryEvent,
    ModelClientStreamingChunkEvent,
    SelectorEvent,
    SelectSpeakerEvent,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    UserInputRequestedEvent,
)
from ._factory import AgentEvent, ChatMessage, MessageFactory

if TYPE_CHECKING:
    from ._structured import StructuredMessageFactory, schema_to_pydantic_model
else:
    __getattr__, __dir__ = load_on_use(__name__, "._structured")

__all__ = [
    "AgentEvent",
    "AnyMessage",
    "BaseAgentEvent",
    "BaseChatMessage",
    "BaseMessage",
    "BaseTextChatMessage",
    "ChatMessage",
    "CodeExecutionEvent",
    "CodeGenerationEvent",
    "HandoffMessage",
    "MemoryQueryEvent",
    "MessageFactory",
    "ModelClientStreamingChunkEvent",
    "MultiModalMessage",
    "SelectSpeakerEvent",
    "SelectorEvent",
    "StopMessage",
    "StructuredContentType",
    "StructuredMessage",
    "StructuredMessageFactory",
    "TextMessage",
    "ThoughtEvent",
    "ToolCallExecutionEvent",
    "ToolCallRequestEvent",
    "ToolCallSummaryMessage",
    "UserInputRequestedEvent",
    "schema_to_pydantic_model",
]

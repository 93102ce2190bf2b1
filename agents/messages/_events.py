"""The built-in events."""

from typing import Any, Literal

from pydantic import BaseModel

from .._code_blocks import CodeBlock, CodeResult
from ..memory import MemoryContent
from ..models import FunctionCall, FunctionExecutionResult
from ._base import BaseAgentEvent


class _ContentEvent(BaseAgentEvent):
    content: Any

    def to_text(self) -> str:
        return str(self.content)


class ToolCallRequestEvent(_ContentEvent):
    content: list[FunctionCall]
    type: Literal["ToolCallRequestEvent"] = "ToolCallRequestEvent"


class ToolCallExecutionEvent(_ContentEvent):
    content: list[FunctionExecutionResult]
    type: Literal["ToolCallExecutionEvent"] = "ToolCallExecutionEvent"


class MemoryQueryEvent(_ContentEvent):
    content: list[MemoryContent]
    type: Literal["MemoryQueryEvent"] = "MemoryQueryEvent"


class ThoughtEvent(_ContentEvent):
    """A model's reasoning, or the text that it wrote beside tool calls."""

    content: str
    type: Literal["ThoughtEvent"] = "ThoughtEvent"


class ModelClientStreamingChunkEvent(_ContentEvent):
    """A piece of the message whose id is `full_message_id`. Chunks are streamed, and never kept."""

    content: str
    full_message_id: str | None = None
    type: Literal["ModelClientStreamingChunkEvent"] = "ModelClientStreamingChunkEvent"

    model_post_init = BaseModel.model_post_init  # nothing refers to a chunk by its own id


class SelectSpeakerEvent(_ContentEvent):
    content: list[str]
    type: Literal["SelectSpeakerEvent"] = "SelectSpeakerEvent"


class SelectorEvent(_ContentEvent):
    """What a selector's model wrote."""

    content: str
    type: Literal["SelectorEvent"] = "SelectorEvent"


class UserInputRequestedEvent(_ContentEvent):
    request_id: str
    content: Literal[""] = ""
    type: Literal["UserInputRequestedEvent"] = "UserInputRequestedEvent"


class CodeGenerationEvent(_ContentEvent):
    retry_attempt: int
    content: str
    code_blocks: list[CodeBlock]
    type: Literal["CodeGenerationEvent"] = "CodeGenerationEvent"


class CodeExecutionEvent(BaseAgentEvent):
    retry_attempt: int
    result: CodeResult
    type: Literal["CodeExecutionEvent"] = "CodeExecutionEvent"

    def to_text(self) -> str:
        return self.result.output

"""The built-in chat messages."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, computed_field

from ..models import FunctionCall, FunctionExecutionResult, Image, LLMMessage, UserMessage
from ._base import BaseChatMessage, BaseTextChatMessage

StructuredContentType = TypeVar("StructuredContentType", bound=BaseModel, covariant=True)


class TextMessage(BaseTextChatMessage):
    type: Literal["TextMessage"] = "TextMessage"


class StopMessage(BaseTextChatMessage):
    """A request to end the run."""

    type: Literal["StopMessage"] = "StopMessage"


class HandoffMessage(BaseTextChatMessage):
    """Passes the conversation to `target`, with model messages that it should see first."""

    target: str
    context: list[LLMMessage] = Field(default_factory=list)
    type: Literal["HandoffMessage"] = "HandoffMessage"


class ToolCallSummaryMessage(BaseTextChatMessage):
    """An agent's tool results, given as its reply."""

    type: Literal["ToolCallSummaryMessage"] = "ToolCallSummaryMessage"
    tool_calls: list[FunctionCall]
    results: list[FunctionExecutionResult]


class MultiModalMessage(BaseChatMessage):
    """Text and images."""

    content: list[str | Image]
    type: Literal["MultiModalMessage"] = "MultiModalMessage"

    def to_text(self) -> str:
        return "\n".join(part if isinstance(part, str) else "<image>" for part in self.content)

    def to_model_text(self, image_placeholder: str | None = "[image]") -> str:
        """With no placeholder, an image appears in base64."""

        def show(image: Image) -> str:
            return f" {image.to_base64() if image_placeholder is None else image_placeholder}"

        return "".join(part if isinstance(part, str) else show(part) for part in self.content)

    def to_model_message(self) -> UserMessage:
        return UserMessage(content=self.content, source=self.source)


class _Fields(Formatter):
    """A format string can come from a saved state, so it may not reach into Python's internals."""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "._" in field_name:
            raise ValueError(f"format_string may not read the private attribute in {field_name!r}")
        return super().get_field(field_name, args, kwargs)


class StructuredMessage(BaseChatMessage, Generic[StructuredContentType]):
    """A pydantic model as a message. It reads as JSON, or as `format_string` filled with its fields."""

    content: StructuredContentType
    format_string: str | None = None

    def dump(self) -> Mapping[str, Any]:
        # Content is validated by its aliases, so it is saved by them.
        return self.model_dump(mode="json", by_alias=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def type(self) -> str:
        return self.__class__.__name__

    def to_text(self) -> str:
        if self.format_string is None:
            return self.content.model_dump_json()
        return _Fields().vformat(self.format_string, (), self.content.model_dump())

    def to_model_text(self) -> str:
        return self.to_text()

    def to_model_message(self) -> UserMessage:
        return UserMessage(content=self.content.model_dump_json(), source=self.source)

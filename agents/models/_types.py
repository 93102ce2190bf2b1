"""What goes to a model and what comes back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from operator import not_
from typing import Annotated, Any, Literal, NotRequired, Protocol

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict  # pydantic refuses typing.TypedDict before Python 3.12

from greenroom.state._internal import Sealable

from ._image import Image

ProviderData = Annotated[dict[str, Any] | None, Field(exclude_if=not_)]


class _SealableData(Sealable):
    __slots__ = ("_is_sealed",)

    def __getstate__(self) -> object:
        return vars(self)


@dataclass
class FunctionCall(_SealableData):
    """A model's request to run a tool. `arguments` is JSON text, which may be invalid.

    `provider_data` holds opaque fields, such as a thought signature, that the server wants back with the
    call. Dumps leave it out when it is empty.
    """

    id: str
    arguments: str
    name: str
    provider_data: ProviderData = field(default=None, repr=False)


class _Deferred(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Message(Sealable, _Deferred):
    # A client keeps its encoding of the message here: a slot is no part of a dump, a copy or a comparison,
    # and is freed with the message.
    __slots__ = ("_encoded", "_is_sealed")

    def dump(self) -> dict[str, Any]:
        """The message as JSON data."""
        # What `model_dump` calls. A saved turn dumps four, and that wrapper would double the time of each.
        data: dict[str, Any] = self.__pydantic_serializer__.to_python(self, mode="json")
        return data


class SystemMessage(Message):
    """Instructions from the developer."""

    content: str
    type: Literal["SystemMessage"] = "SystemMessage"


class UserMessage(Message):
    """Input from a person or another agent, named by `source`."""

    content: str | list[str | Image]
    source: str
    type: Literal["UserMessage"] = "UserMessage"


class AssistantMessage(Message):
    """An earlier reply of the model: text or tool calls. `provider_data` is that of its `CreateResult`."""

    content: str | list[FunctionCall]
    thought: str | None = None
    source: str
    type: Literal["AssistantMessage"] = "AssistantMessage"
    provider_data: ProviderData = Field(default=None, repr=False)


class FunctionExecutionResult(Sealable, _Deferred):
    """The outcome of the tool call whose id is `call_id`."""

    __slots__ = ("_is_sealed",)

    content: str
    name: str
    call_id: str
    is_error: bool | None = None


class FunctionExecutionResultMessage(Message):
    """The outcomes of the tool calls in the message before."""

    content: list[FunctionExecutionResult]
    type: Literal["FunctionExecutionResultMessage"] = "FunctionExecutionResultMessage"


LLMMessage = Annotated[
    SystemMessage | UserMessage | AssistantMessage | FunctionExecutionResultMessage,
    Field(discriminator="type"),
]


_Count = Annotated[int, Field(exclude_if=not_)]


@dataclass
class RequestUsage:
    """Tokens read and written. Only those two counts are compared, and dumps leave out what is not known.

    `cached_tokens` and `cache_write_tokens` are a part of `prompt_tokens`, and `reasoning_tokens` of
    `completion_tokens`. `cost_usd` is None where the price is unknown, and so is a sum that includes it.

    `model` is the model that answered. The price is that at the client's address or, if that is no known
    provider's, at the model's maker. A local model costs 0, and a model on Ollama has no price until you give
    it one.
    """

    prompt_tokens: int
    completion_tokens: int
    _: KW_ONLY
    cached_tokens: _Count = field(default=0, compare=False)
    cache_write_tokens: _Count = field(default=0, compare=False)
    reasoning_tokens: _Count = field(default=0, compare=False)
    model: Annotated[str | None, Field(exclude_if=not_)] = field(default=None, compare=False)
    cost_usd: Annotated[float | None, Field(exclude_if=lambda cost: cost is None)] = field(
        default=None, compare=False
    )

    def __add__(self, other: "RequestUsage") -> "RequestUsage":
        """The sum names a model if both sides name the same. `RequestUsage(0, 0)` adds nothing."""
        parts = [each for each in (self, other) if not each.is_empty]
        models = {each.model for each in parts}
        costs = [each.cost_usd for each in parts if each.cost_usd is not None]
        return RequestUsage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            model=models.pop() if len(models) == 1 else None,
            cost_usd=sum(costs) if parts and len(costs) == len(parts) else None,
        )

    @property
    def is_empty(self) -> bool:
        """Whether this stands for no call at all, as opposed to a call whose usage was not reported."""
        return not (self.prompt_tokens or self.completion_tokens or self.model) and self.cost_usd is None


FinishReasons = Literal["stop", "length", "function_calls", "content_filter", "unknown"]
CUT_SHORT = ("length", "content_filter")


@dataclass
class TopLogprob:
    """A token that the model might have chosen."""

    logprob: float
    bytes: list[int] | None = None


class ChatCompletionTokenLogprob(_Deferred):
    """A token that the model chose, and its likeliest alternatives."""

    token: str
    logprob: float
    top_logprobs: list[TopLogprob] | None = None
    bytes: list[int] | None = None


class CreateResult(_Deferred):
    """A model's whole reply. `thought` is its reasoning, or the text it wrote beside tool calls.

    `provider_data` is what the server wants back with a reply of text. Tool calls carry their own.

    A stream shows reasoning between `<think>` and `</think>`. An assistant's message that was cut short has
    the `finish_reason` in its `metadata`.
    """

    finish_reason: FinishReasons
    content: str | list[FunctionCall]
    usage: RequestUsage
    cached: bool
    logprobs: list[ChatCompletionTokenLogprob] | None = None
    thought: str | None = None
    provider_data: ProviderData = Field(default=None, repr=False)


class ParametersSchema(TypedDict):
    """The JSON schema of a tool's arguments."""

    type: str
    properties: dict[str, Any]
    required: NotRequired[Sequence[str]]
    additionalProperties: NotRequired[bool]


class ToolSchema(TypedDict):
    """A tool as a model sees it."""

    name: str
    description: NotRequired[str]
    parameters: NotRequired[ParametersSchema]
    strict: NotRequired[bool]


class HasSchema(Protocol):
    """Anything that can describe itself as a tool."""

    @property
    def schema(self) -> ToolSchema: ...


Tools = Sequence[HasSchema | ToolSchema]
ToolChoice = HasSchema | Literal["auto", "required", "none"]
JsonOutput = bool | type[BaseModel] | None


def schema_of(tool: HasSchema | ToolSchema) -> ToolSchema:
    return tool if isinstance(tool, dict) else tool.schema

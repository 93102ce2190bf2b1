"""The interface of a model client."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, ClassVar

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase

from .._overrides import wrap_overrides
from ._info import ModelCapabilities, ModelInfo
from ._recording import recorded_create, recorded_stream
from ._types import CreateResult, JsonOutput, LLMMessage, RequestUsage, ToolChoice, Tools


class ChatCompletionClient(ABC, ComponentBase[Any]):
    """A model. Every subclass's calls are traced, and recorded in a conversation, with no code of its own.

    A built-in client knows a provider by the model's name, its `family` or the server's address, and follows
    that provider's rules:

    - For Claude, Mistral, Ollama and local models, it names the speaker in the text, and adds "Continue." to
      a history that ends on the model's own message.
    - For Claude and Mistral, it sends one system message, drops blank messages, and rewrites the ids of tool
      calls that they would refuse.
    - For Claude, it gives an alias to an argument whose name it would refuse, such as `$filter`. The tool
      gets the real name.
    - For Gemini, it sends one system message, and pads blank ones. From Gemini 3 on, another model's call
      gets Google's stand-in for a thought signature.
    - For DeepSeek, it sends its reasoning back with every earlier reply.

    Servers refuse a whole request for one tool's schema, so every built-in client rewrites the forms that
    they do not take. An `anyOf`, `oneOf`, `allOf`, `not`, `if` or `$ref` at the root becomes one object with
    all the properties, and the rule goes into the tool's description. An array gets `items`, and the forms of
    older drafts are brought up to date.
    """

    component_type = "model"

    _greenroom_provider: ClassVar[str | None] = None
    """The name of its protocol's provider in spans and metrics, if that is not the name of its class."""
    _greenroom_delegates: ClassVar[bool] = False
    """Whether it only stands in front of other clients, and so has no span of its own."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls, create=recorded_create, create_stream=recorded_stream)

    @abstractmethod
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
        """One reply. `json_output` asks for any JSON (True) or for JSON that fits a pydantic model."""

    @abstractmethod
    def create_stream(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
    ) -> AsyncGenerator[str | CreateResult, None]:
        """The reply's text piece by piece, then the whole result."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def actual_usage(self) -> RequestUsage: ...

    @abstractmethod
    def total_usage(self) -> RequestUsage: ...

    @abstractmethod
    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int: ...

    @abstractmethod
    def remaining_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int: ...

    @property
    @abstractmethod
    def model_info(self) -> ModelInfo: ...

    def describe_model(self) -> dict[str, Any]:
        """The client, its model and the settings that shape a reply, as JSON data that holds no secret."""
        return {"client": type(self).__name__, "model": getattr(self, "model_name", None)}

    def _greenroom_identity(self) -> object:
        """What tells this client's replies from another's. It is hashed, so it may hold secrets."""
        return [type(self).__qualname__, self.describe_model(), self.model_info]

    @property
    def capabilities(self) -> ModelCapabilities:
        warnings.warn("capabilities is deprecated: use model_info", DeprecationWarning, stacklevel=2)
        return self.model_info

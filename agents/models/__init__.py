"""Model clients, and the messages they exchange with a model."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._errors import (
    ContextOverflowError,
    ModelAuthenticationError,
    ModelError,
    ModelRateLimitError,
    ModelRefusalError,
    ModelRequestError,
    ModelUnavailableError,
)
from ._image import Image
from ._info import ModelCapabilities, ModelFamily, ModelInfo, validate_model_info
from ._types import (
    AssistantMessage,
    ChatCompletionTokenLogprob,
    CreateResult,
    FinishReasons,
    FunctionCall,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    ParametersSchema,
    RequestUsage,
    SystemMessage,
    ToolSchema,
    TopLogprob,
    UserMessage,
)

if TYPE_CHECKING:
    from ._client import ChatCompletionClient
    from ._prices import TokenPrices
    from ._replay import ReplayChatCompletionClient
    from .anthropic._client import AnthropicChatCompletionClient, BaseAnthropicChatCompletionClient
    from .local._client import LocalChatCompletionClient
    from .ollama._client import OllamaChatCompletionClient
    from .openai._chat import (
        AzureOpenAIChatCompletionClient,
        BaseOpenAIChatCompletionClient,
        OpenAIChatCompletionClient,
    )
    from .openai._responses import OpenAIResponsesClient
    from .wrappers._cache import CHAT_CACHE_VALUE_TYPE, CacheStore, ChatCompletionCache, InMemoryStore
    from .wrappers._delegating import CreateOptions, DelegatingChatCompletionClient
    from .wrappers._fallback import FallbackChatCompletionClient
    from .wrappers._rate_limited import RateLimitedChatCompletionClient
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        "._client",
        "._prices",
        ".wrappers._delegating",
        ".wrappers._cache",
        ".wrappers._fallback",
        ".wrappers._rate_limited",
        # A program loads only the providers that it names.
        AnthropicChatCompletionClient=".anthropic._client",
        AzureOpenAIChatCompletionClient=".openai._chat",
        BaseAnthropicChatCompletionClient=".anthropic._client",
        BaseOpenAIChatCompletionClient=".openai._chat",
        LocalChatCompletionClient=".local._client",
        OllamaChatCompletionClient=".ollama._client",
        OpenAIChatCompletionClient=".openai._chat",
        OpenAIResponsesClient=".openai._responses",
        ReplayChatCompletionClient="._replay",
    )

__all__ = [
    "CHAT_CACHE_VALUE_TYPE",
    "AnthropicChatCompletionClient",
    "AssistantMessage",
    "AzureOpenAIChatCompletionClient",
    "BaseAnthropicChatCompletionClient",
    "BaseOpenAIChatCompletionClient",
    "CacheStore",
    "ChatCompletionCache",
    "ChatCompletionClient",
    "ChatCompletionTokenLogprob",
    "ContextOverflowError",
    "CreateOptions",
    "CreateResult",
    "DelegatingChatCompletionClient",
    "FallbackChatCompletionClient",
    "FinishReasons",
    "FunctionCall",
    "FunctionExecutionResult",
    "FunctionExecutionResultMessage",
    "Image",
    "InMemoryStore",
    "LLMMessage",
    "LocalChatCompletionClient",
    "ModelAuthenticationError",
    "ModelCapabilities",
    "ModelError",
    "ModelFamily",
    "ModelInfo",
    "ModelRateLimitError",
    "ModelRefusalError",
    "ModelRequestError",
    "ModelUnavailableError",
    "OllamaChatCompletionClient",
    "OpenAIChatCompletionClient",
    "OpenAIResponsesClient",
    "ParametersSchema",
    "RateLimitedChatCompletionClient",
    "ReplayChatCompletionClient",
    "RequestUsage",
    "SystemMessage",
    "TokenPrices",
    "ToolSchema",
    "TopLogprob",
    "UserMessage",
    "validate_model_info",
]

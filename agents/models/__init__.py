"""Model clients, and the messages they exchange with a model."""

from ._client import ChatCompletionClient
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
from ._replay import ReplayChatCompletionClient
from ._types import (
    AssistantMessage,
    ChatCompletionTokenLogprob,
    CreateResult,
    FinishReasons,
    FunctionCall,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    HasSchema,
    LLMMessage,
    ParametersSchema,
    RequestUsage,
    SystemMessage,
    ToolSchema,
    TopLogprob,
    UserMessage,
)

__all__ = [
    "AssistantMessage",
    "ChatCompletionClient",
    "ChatCompletionTokenLogprob",
    "ContextOverflowError",
    "CreateResult",
    "FinishReasons",
    "FunctionCall",
    "FunctionExecutionResult",
    "FunctionExecutionResultMessage",
    "HasSchema",
    "Image",
    "LLMMessage",
    "ModelAuthenticationError",
    "ModelCapabilities",
    "ModelError",
    "ModelFamily",
    "ModelInfo",
    "ModelRateLimitError",
    "ModelRefusalError",
    "ModelRequestError",
    "ModelUnavailableError",
    "ParametersSchema",
    "ReplayChatCompletionClient",
    "RequestUsage",
    "SystemMessage",
    "ToolSchema",
    "TopLogprob",
    "UserMessage",
    "validate_model_info",
]

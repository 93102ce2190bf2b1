"""What an agent remembers of the talk, and how much of it the model sees."""

from ._base import ChatCompletionContext, ChatCompletionContextState
from ._summarizing import SummarizingChatCompletionContext
from ._token_limited import TokenLimitedChatCompletionContext, ask_within
from ._windows import (
    BufferedChatCompletionContext,
    HeadAndTailChatCompletionContext,
    UnboundedChatCompletionContext,
)

__all__ = [
    "BufferedChatCompletionContext",
    "ChatCompletionContext",
    "ChatCompletionContextState",
    "HeadAndTailChatCompletionContext",
    "SummarizingChatCompletionContext",
    "TokenLimitedChatCompletionContext",
    "UnboundedChatCompletionContext",
    "ask_within",
]

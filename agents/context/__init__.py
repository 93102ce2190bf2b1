"""What an agent remembers of the talk, and how much of it the model sees."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._base import ChatCompletionContext, ChatCompletionContextState, ask_within

if TYPE_CHECKING:
    from ._summarizing import SummarizingChatCompletionContext
    from ._token_limited import TokenLimitedChatCompletionContext
    from ._windows import (
        BufferedChatCompletionContext,
        HeadAndTailChatCompletionContext,
        UnboundedChatCompletionContext,
    )
else:
    __getattr__, __dir__ = load_on_use(__name__, "._windows", "._token_limited", "._summarizing")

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

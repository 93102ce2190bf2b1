"""The contexts that count messages. None of them parts a tool call from its results."""

from collections.abc import Sequence

from ..models import (
    LLMMessage,
    UserMessage,
)
from ._base import ChatCompletionContext
from ._cuts import head_end, tail_start


def positive(name: str, value: int) -> int:
    if value <= 0:
        raise ValueError(f"{name} must be greater than 0.")
    return value


class UnboundedChatCompletionContext(ChatCompletionContext):
    """Shows the model everything."""

    append_only = True

    async def get_messages(self) -> list[LLMMessage]:
        return self._messages.copy()


class BufferedChatCompletionContext(ChatCompletionContext):
    """Shows the model the last `buffer_size` messages."""

    append_only = True

    def __init__(self, buffer_size: int, initial_messages: Sequence[LLMMessage] | None = None) -> None:
        super().__init__(initial_messages)
        self._buffer_size = positive("buffer_size", buffer_size)

    async def get_messages(self) -> list[LLMMessage]:
        return self._messages[tail_start(self._messages, self._buffer_size) :]


class HeadAndTailChatCompletionContext(ChatCompletionContext):
    """Shows the model the first and the last messages, and how many lie between."""

    append_only = True

    def __init__(
        self, head_size: int, tail_size: int, initial_messages: Sequence[LLMMessage] | None = None
    ) -> None:
        super().__init__(initial_messages)
        self._head_size = positive("head_size", head_size)
        self._tail_size = positive("tail_size", tail_size)

    async def get_messages(self) -> list[LLMMessage]:
        messages = self._messages
        head, tail = head_end(messages, self._head_size), tail_start(messages, self._tail_size)
        if len(messages) <= self._head_size + self._tail_size or tail <= head:
            return messages.copy()
        gap = UserMessage(content=f"Skipped {tail - head} messages.", source="System")
        return [*messages[:head], gap, *messages[tail:]]

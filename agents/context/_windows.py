"""The built-in contexts. None of them parts a tool call from its results."""

from bisect import bisect_left
from collections.abc import Sequence

from ..models import (
    ChatCompletionClient,
    FunctionExecutionResultMessage,
    LLMMessage,
    ToolSchema,
    UserMessage,
)
from ._base import ChatCompletionContext


def _splits_call(messages: Sequence[LLMMessage], cut: int) -> bool:
    return 0 <= cut < len(messages) and isinstance(messages[cut], FunctionExecutionResultMessage)


def _tail_start(messages: Sequence[LLMMessage], size: int) -> int:
    """Where the last `size` messages start, less any results whose call is cut off.

    If that would leave nothing, the call comes along: the model has to see the results it asked for.
    """
    start = cut = max(0, len(messages) - size)
    while _splits_call(messages, start):
        start += 1
    return _head_end(messages, cut) if start == len(messages) else start


def _head_end(messages: Sequence[LLMMessage], size: int) -> int:
    while size and _splits_call(messages, size):
        size -= 1
    return size


def _positive(name: str, value: int) -> int:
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
        self._buffer_size = _positive("buffer_size", buffer_size)

    async def get_messages(self) -> list[LLMMessage]:
        return self._messages[_tail_start(self._messages, self._buffer_size) :]


class HeadAndTailChatCompletionContext(ChatCompletionContext):
    """Shows the model the first and the last messages, and how many lie between."""

    append_only = True

    def __init__(
        self, head_size: int, tail_size: int, initial_messages: Sequence[LLMMessage] | None = None
    ) -> None:
        super().__init__(initial_messages)
        self._head_size = _positive("head_size", head_size)
        self._tail_size = _positive("tail_size", tail_size)

    async def get_messages(self) -> list[LLMMessage]:
        messages = self._messages
        head, tail = _head_end(messages, self._head_size), _tail_start(messages, self._tail_size)
        if len(messages) <= self._head_size + self._tail_size or tail <= head:
            return messages.copy()
        gap = UserMessage(content=f"Skipped {tail - head} messages.", source="System")
        return [*messages[:head], gap, *messages[tail:]]


class TokenLimitedChatCompletionContext(ChatCompletionContext):
    """Drops messages from the middle until the rest fit `token_limit`, or else the model's window."""

    append_only = True

    def __init__(
        self,
        model_client: ChatCompletionClient,
        *,
        token_limit: int | None = None,
        tool_schema: Sequence[ToolSchema] | None = None,
        initial_messages: Sequence[LLMMessage] | None = None,
    ) -> None:
        super().__init__(initial_messages)
        self._model_client, self._tool_schema = model_client, list(tool_schema or ())
        self._token_limit = token_limit if token_limit is None else _positive("token_limit", token_limit)

    async def get_messages(self) -> list[LLMMessage]:
        if self._fits(self._messages):
            return self._messages.copy()
        total = len(self._messages)
        dropped = bisect_left(range(total), True, key=lambda drop: self._fits(self._keep(total - drop)))
        return self._keep(total - dropped)

    def _keep(self, count: int) -> list[LLMMessage]:
        """About `count` messages, half from each end. An odd one goes to the newer half."""
        messages = self._messages
        tail = _tail_start(messages, count - count // 2)
        return messages[: min(_head_end(messages, count // 2), tail)] + messages[tail:]

    def _fits(self, messages: Sequence[LLMMessage]) -> bool:
        if self._token_limit is None:
            return self._model_client.remaining_tokens(messages, tools=self._tool_schema) >= 0
        return self._model_client.count_tokens(messages, tools=self._tool_schema) <= self._token_limit

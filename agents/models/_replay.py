"""A scripted client for tests."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from greenroom.runtime import CancellationToken

from ._info import ModelFamily, ModelInfo
from ._metered import MeteredClient
from ._types import CreateResult, JsonOutput, LLMMessage, RequestUsage, ToolChoice, Tools

_TEXT_ONLY = ModelInfo(
    vision=False,
    function_calling=False,
    json_output=False,
    family=ModelFamily.UNKNOWN,
    structured_output=False,
)


class ReplayChatCompletionClient(MeteredClient):
    """Gives the scripted replies in order, then raises ValueError. A word counts as one token.

    `create_calls` lists the arguments of each `create`. To script tool calls, pass a `model_info` that
    allows them.
    """

    def __init__(
        self, chat_completions: Sequence[str | CreateResult], model_info: ModelInfo | None = None
    ) -> None:
        if isinstance(chat_completions, str):
            raise TypeError("chat_completions must be a list of replies, not one string.")
        super().__init__(model_info or _TEXT_ONLY)
        self.chat_completions = list(chat_completions)
        self.create_calls: list[dict[str, Any]] = []
        self.__position = 0
        self.__cached = True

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
        result = self.__next(messages)
        self.create_calls.append(
            {
                "messages": list(messages),
                "tools": list(tools),
                "tool_choice": tool_choice,
                "json_output": json_output,
                "extra_create_args": dict(extra_create_args),
                "cancellation_token": cancellation_token,
            }
        )
        return result

    async def create_stream(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
    ) -> AsyncGenerator[str | CreateResult, None]:
        result = self.__next(messages)
        if isinstance(text := self.chat_completions[self.__position - 1], str):
            for word in re.findall(r"\S+\s*|\s+", text):
                yield word
        yield result

    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return sum(len(message.content.split()) for message in messages if isinstance(message.content, str))

    def reset(self) -> None:
        """Go back to the first reply, with no usage."""
        self.__position = 0
        self._greenroom_last = self._greenroom_total = RequestUsage(0, 0)

    def set_cached_bool_value(self, value: bool) -> None:
        """Set `cached` in the results made from strings."""
        self.__cached = value

    @property
    def _greenroom_window(self) -> int:
        return 10_000

    async def close(self) -> None:
        pass

    def __next(self, messages: Sequence[LLMMessage]) -> CreateResult:
        if self.__position >= len(self.chat_completions):
            raise ValueError(f"No more mock responses available: all {self.__position} have been used.")
        reply = self.chat_completions[self.__position]
        self.__position += 1
        if isinstance(reply, str):
            usage = RequestUsage(self.count_tokens(messages), len(reply.split()))
            reply = CreateResult(finish_reason="stop", content=reply, usage=usage, cached=self.__cached)
        self._greenroom_spend(reply.usage)
        return reply

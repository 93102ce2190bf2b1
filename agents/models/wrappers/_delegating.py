"""The base of a client that stands in front of another."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypedDict, Unpack

from greenroom.runtime import CancellationToken

from .._client import ChatCompletionClient
from .._info import ModelInfo
from .._types import CreateResult, JsonOutput, LLMMessage, RequestUsage, ToolChoice, Tools


class CreateOptions(TypedDict, total=False):
    """The keyword arguments of `create` and `create_stream`."""

    tools: Tools
    tool_choice: ToolChoice
    json_output: JsonOutput
    extra_create_args: Mapping[str, Any]
    cancellation_token: CancellationToken | None


class DelegatingChatCompletionClient(ChatCompletionClient):
    """Passes everything on to `client`. A subclass overrides what it changes.

    A conversation records the outermost call only, so a replay calls neither the subclass nor `client`.
    """

    _greenroom_delegates = True

    def __init__(self, client: ChatCompletionClient) -> None:
        if not isinstance(client, ChatCompletionClient):
            raise TypeError(f"Expected a ChatCompletionClient, not {type(client).__name__}.")
        self.client = client
        self.model_name = getattr(client, "model_name", None)

    async def create(self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]) -> CreateResult:
        return await self.client.create(messages, **options)

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[str | CreateResult, None]:
        async with aclosing(self.client.create_stream(messages, **options)) as stream:
            async for item in stream:
                yield item

    @property
    def model_info(self) -> ModelInfo:
        return self.client.model_info

    def describe_model(self) -> dict[str, Any]:
        return self.client.describe_model()

    def actual_usage(self) -> RequestUsage:
        return self.client.actual_usage()

    def total_usage(self) -> RequestUsage:
        return self.client.total_usage()

    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return self.client.count_tokens(messages, tools=tools)

    def remaining_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return self.client.remaining_tokens(messages, tools=tools)

    async def close(self) -> None:
        await self.client.close()

    def _greenroom_identity(self) -> object:
        return [super()._greenroom_identity(), self.client._greenroom_identity()]

"""A client that tries others in turn."""

import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Unpack

from .._client import ChatCompletionClient
from .._errors import ModelError, ModelRateLimitError, ModelUnavailableError
from .._info import ModelInfo
from .._types import CreateResult, LLMMessage, RequestUsage, Tools
from ._delegating import CreateOptions, DelegatingChatCompletionClient

_logger = logging.getLogger("greenroom.models")

_PASSING = (ModelRateLimitError, ModelUnavailableError)


class FallbackChatCompletionClient(DelegatingChatCompletionClient):
    """Asks the next of `clients` when one meets a rate limit or an outage. Each call starts at the first.

    A stream that has begun does not move on, since its reader has seen a part of the reply.

    Give the earlier clients a low `max_retries` to move on sooner. Its `model_info` is what all the clients
    can do, and its window is the smallest of theirs.
    """

    def __init__(self, clients: Sequence[ChatCompletionClient]) -> None:
        if not (
            isinstance(clients, Sequence)
            and clients
            and all(isinstance(each, ChatCompletionClient) for each in clients)
        ):
            raise ValueError("clients must be a list of one or more ChatCompletionClient.")
        super().__init__(clients[0])
        self.clients = list(clients)
        self._latest = self.client

    async def create(self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]) -> CreateResult:
        failures: list[str] = []
        while True:
            client = self.clients[len(failures)]
            try:
                result = await client.create(messages, **options)
            except _PASSING as error:
                if not self._moves_on(error, failures):
                    raise
            else:
                self._latest = client
                return result

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[str | CreateResult, None]:
        failures: list[str] = []
        while True:
            client, started = self.clients[len(failures)], False
            try:
                async with aclosing(client.create_stream(messages, **options)) as stream:
                    async for item in stream:
                        self._latest, started = client, True
                        yield item
                return
            except _PASSING as error:
                if started or not self._moves_on(error, failures):
                    raise

    @property
    def model_info(self) -> ModelInfo:
        """What all of the models can do, since any may be asked."""
        info = self.client.model_info.copy()
        for ability in "vision", "function_calling", "json_output", "structured_output":
            info[ability] = all(each.model_info.get(ability) for each in self.clients)
        return info

    def describe_model(self) -> dict[str, Any]:
        first, *others = [each.describe_model() for each in self.clients]
        return {**first, "fallbacks": [*first.get("fallbacks", ()), *others]}

    def actual_usage(self) -> RequestUsage:
        return self._latest.actual_usage()

    def total_usage(self) -> RequestUsage:
        distinct = {id(each): each for each in self.clients}.values()
        return sum((each.total_usage() for each in distinct), RequestUsage(0, 0))

    def remaining_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        return min(each.remaining_tokens(messages, tools=tools) for each in self.clients)

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for client in self.clients:
                stack.push_async_callback(client.close)

    def _greenroom_identity(self) -> object:
        return [each._greenroom_identity() for each in self.clients]

    def _moves_on(self, error: ModelError, failures: list[str]) -> bool:
        """Note the failure. The last client's error is the one raised, and it names the others."""
        client = self.clients[len(failures)]
        failure = f"{getattr(client, 'model_name', None) or type(client).__name__} failed: {error}"
        if len(failures) + 1 < len(self.clients):
            _logger.warning("Trying the next model, as %s", failure)
            failures.append(failure)
            return True
        for earlier in failures:
            error.add_note(f"Before that, {earlier}")
        return False

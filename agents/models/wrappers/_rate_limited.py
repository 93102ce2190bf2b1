"""A client that makes calls wait their turn."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from typing import Unpack
from uuid import uuid4

from greenroom.runtime import CancellationToken
from greenroom.state import Limit
from greenroom.state._internal import Claim, GiveBack, checked_limit, take_in_process, take_share

from .._client import ChatCompletionClient
from .._types import CreateResult, LLMMessage
from ._delegating import CreateOptions, DelegatingChatCompletionClient


class RateLimitedChatCompletionClient(DelegatingChatCompletionClient):
    """Each call first waits for a share of `limit`, whose `per` takes no arguments.

    `max_concurrent` and `calls_per_minute` give it a limit of its own instead, which no store counts. Only
    the agents that use this object share that one.

    A call and its client's retries count as one.
    """

    def __init__(
        self,
        client: ChatCompletionClient,
        *,
        limit: Limit | None = None,
        max_concurrent: int | None = None,
        calls_per_minute: int | None = None,
    ) -> None:
        super().__init__(client)
        counts = [each for each in (max_concurrent, calls_per_minute) if each is not None]
        if bool(counts) == (limit is not None) or not all(type(each) is int and each > 0 for each in counts):
            raise ValueError(
                "Give either a limit, or else max_concurrent, calls_per_minute or both, as whole numbers "
                "above 0."
            )
        self._take = take_in_process if limit is None else take_share
        self._limit = checked_limit(limit, "limit") or Limit(
            uuid4().hex, concurrent=max_concurrent, per_minute=calls_per_minute
        )

    async def create(self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]) -> CreateResult:
        give_back = await self._share(options.get("cancellation_token"))
        try:
            return await self.client.create(messages, **options)
        finally:
            give_back()

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[str | CreateResult, None]:
        give_back = await self._share(options.get("cancellation_token"))
        try:
            async with aclosing(self.client.create_stream(messages, **options)) as stream:
                async for item in stream:
                    if isinstance(item, CreateResult):
                        give_back()  # the reader may never ask for more, or may call again first
                    yield item
        finally:
            give_back()

    async def _share(self, token: CancellationToken | None) -> GiveBack:
        with token.scope() if token else nullcontext():
            return await self._take(Claim.of(self._limit, self.model_name or "model"))

"""A client that makes calls wait their turn."""

import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, Unpack

import anyio
import anyio.lowlevel

from greenroom.runtime import CancellationToken

from .._client import ChatCompletionClient
from .._types import CreateResult, LLMMessage
from ._delegating import CreateOptions, DelegatingChatCompletionClient

_MINUTE = 60.0


class RateLimitedChatCompletionClient(DelegatingChatCompletionClient):
    """Lets at most `max_concurrent` calls run at once, and `calls_per_minute` start in any minute.

    The others wait, in order. Agents that share this object share its limits.
    """

    def __init__(
        self,
        client: ChatCompletionClient,
        *,
        max_concurrent: int | None = None,
        calls_per_minute: int | None = None,
    ) -> None:
        super().__init__(client)
        limits = [each for each in (max_concurrent, calls_per_minute) if each is not None]
        if not limits or not all(isinstance(each, int) and each > 0 for each in limits):
            raise ValueError("Give max_concurrent, calls_per_minute or both, as whole numbers above 0.")
        self._limits = _Limits(max_concurrent, calls_per_minute)

    async def create(self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]) -> CreateResult:
        async with self._limits.turn(options.get("cancellation_token")):
            return await self.client.create(messages, **options)

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[str | CreateResult, None]:
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._limits.turn(options.get("cancellation_token")))
            async with aclosing(self.client.create_stream(messages, **options)) as stream:
                async for item in stream:
                    if isinstance(item, CreateResult):
                        await turn.aclose()  # the reader may never ask for more, or may call again first
                    yield item


@dataclass
class _Queues:
    loop: object
    running: anyio.Semaphore | None
    starting: anyio.Lock


class _Limits:
    """Waiting belongs to an event loop, so each has its own queues. The minute is the same for all."""

    def __init__(self, max_concurrent: int | None, calls_per_minute: int | None) -> None:
        self._max_concurrent = max_concurrent
        self._starts: deque[float] = deque(maxlen=calls_per_minute or 0)
        self._starts_lock = threading.Lock()
        self._thread = threading.local()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of an agent calls the same server

    @asynccontextmanager
    async def turn(self, token: CancellationToken | None) -> AsyncIterator[None]:
        queues = self._queues()
        async with AsyncExitStack() as held:
            with token.scope() if token else nullcontext():
                if queues.running:
                    await held.enter_async_context(queues.running)
                async with queues.starting:
                    while wait := self._try_start():
                        await anyio.sleep(wait)
            yield

    def _try_start(self) -> float:
        """Note a start and return 0, or else return the seconds until there may be room for one."""
        with self._starts_lock:
            now, starts = time.monotonic(), self._starts
            if starts and len(starts) == starts.maxlen and now < starts[0] + _MINUTE:
                return starts[0] + _MINUTE - now
            starts.append(now)
            return 0

    def _queues(self) -> _Queues:
        loop = anyio.lowlevel.current_token().native_token
        queues: _Queues | None = getattr(self._thread, "queues", None)
        if queues is None or queues.loop is not loop:
            running = anyio.Semaphore(self._max_concurrent) if self._max_concurrent else None
            queues = self._thread.queues = _Queues(loop, running, anyio.Lock())
        return queues

"""Background work, and patience with servers that are away."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from .._support._logging import logger

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Tasks:
    """Tasks that start in an empty context, outside the cancel scopes of whoever starts them."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.Task(work, context=Context())
        self._running.add(task)
        task.add_done_callback(self._end)

    async def wait(self, timeout: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    async def cancel(self) -> None:
        while self._running:  # again and again, since `wait_for` can swallow a cancellation
            for task in self._running:
                task.cancel()
            await self.wait(0.1)

    def _end(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A task of the cluster failed", exc_info=error)


async def retry_forever(call: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Call until it succeeds. The call must be safe to repeat, even if it only seemed to fail."""
    failures = 0
    while True:
        try:
            return await call(*args)
        except Exception as error:
            failures += 1
            if failures % 100 == 10:  # a short outage would otherwise be reported once for each actor
                logger.warning("A call to a server keeps failing, and will be tried again: %r", error)
        await asyncio.sleep(min(0.05 * failures, 0.5))

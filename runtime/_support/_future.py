"""A result that is still to come, on either event loop."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from ._event_loop import NO_WAIT, detach, new_wakeup
from ._logging import logger

T = TypeVar("T")


class Future(Generic[T]):
    """Unlike asyncio's, it calls back at once, and a waiter that is cancelled leaves it as it is."""

    __slots__ = ("_callbacks", "error", "is_done", "result")

    result: T

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    @staticmethod
    def of(work: Callable[[], Awaitable[T]]) -> "Future[T]":
        """Start work that goes on even if whoever waits for it gives up."""

        async def run() -> None:
            try:
                future.end(await work())
            except BaseException as error:
                future.end(error=error)
                if not isinstance(error, Exception):
                    raise

        future: Future[T] = Future()
        detach(run)
        return future

    def then(self, callback: Callable[[], object]) -> None:
        if self.is_done:
            callback()
        else:
            self._callbacks.append(callback)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        """Only the first call counts."""
        if self.is_done:
            return
        self.is_done, self.result, self.error = True, result, error
        for callback in self._callbacks:
            try:
                callback()
            except Exception:
                logger.exception("A callback failed")
        self._callbacks.clear()

    def settled(self) -> Awaitable[None]:
        if self.is_done:
            return NO_WAIT
        self._callbacks.append((signal := new_wakeup()).set)
        return signal.wait()

    async def get(self) -> T:
        await self.settled()
        if self.error is not None:
            raise self.error
        return self.result


DONE = Future[None]()
DONE.end()

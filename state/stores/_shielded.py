"""Work that must not be left half done."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import anyio

from greenroom.runtime import detach

T = TypeVar("T")


class ShieldedTask(Generic[T]):
    """Runs in a task of its own, since asyncio's `Task.cancel` passes through anyio's shields."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._done, self._outcome = anyio.Event(), Future[T]()
        detach(self._run, work)

    async def result(self) -> T:
        with anyio.CancelScope(shield=True):
            await self._done.wait()
        return self._outcome.result()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            self._outcome.set_result(await work())
        except BaseException as error:
            self._outcome.set_exception(error)
        self._done.set()

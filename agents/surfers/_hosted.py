"""Keeps an asyncio-only resource in a thread with an event loop of its own.

So it serves callers on any loop, and can still be closed when theirs has ended.
"""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from threading import Thread
from typing import Any, Generic, TypeVar

import anyio

from greenroom.runtime import future_done

T = TypeVar("T")
R = TypeVar("R")


class Hosted(Generic[T]):
    """Enters `resource` at once. It is left on `close`, or when this object is dropped."""

    def __init__(self, resource: AbstractAsyncContextManager[T]) -> None:
        self._ready: Future[tuple[asyncio.AbstractEventLoop, T]] = Future()
        self._ended: Future[None] = Future()
        stop: Future[None] = Future()
        self._stop = weakref.finalize(self, stop.set_result, None)
        Thread(target=_host, args=(resource, self._ready, stop, self._ended), daemon=True).start()

    async def call(self, function: Callable[[T], Coroutine[Any, Any, R]]) -> R:
        """Run `function` on the resource, in its loop. Raises whatever kept the resource from opening."""
        loop, value = (await future_done(self._ready)).result()
        future = asyncio.run_coroutine_threadsafe(function(value), loop)
        try:
            return (await future_done(future)).result()
        finally:
            future.cancel()

    async def close(self) -> None:
        self._stop()
        with anyio.CancelScope(shield=True):
            await future_done(self._ended)


def _host(
    resource: AbstractAsyncContextManager[Any], ready: Future[Any], stop: Future[None], ended: Future[None]
) -> None:
    async def keep() -> None:
        async with resource as value:
            ready.set_result((asyncio.get_running_loop(), value))
            await asyncio.wrap_future(stop)

    try:
        asyncio.run(keep())
    except Exception as error:
        if ready.done():
            raise
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        ready.set_exception(error)
    finally:
        ended.set_result(None)

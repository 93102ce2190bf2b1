"""A handle with which anyone, on any thread, can stop work in progress."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from ._support._event_loop import cancel_scope, cancellation, threadsafe
from ._support._logging import logger

FutureT = TypeVar("FutureT", bound=asyncio.Future[Any])


class CancellationToken:
    """Cancels the work that it was passed to. It belongs to no thread or event loop."""

    def __init__(self) -> None:
        self._cancelled = False
        # No lock: `pop` is atomic, and whoever pops a callback is the one to call it.
        self._callbacks: dict[object, Callable[[], object]] = {}

    def cancel(self) -> None:
        """Cancel, and call each callback once. One that fails is logged, and the rest still run."""
        self._cancelled = True
        for key in self._callbacks.copy():
            self._fire(key)

    def is_cancelled(self) -> bool:
        return self._cancelled

    def raise_if_cancelled(self) -> None:
        """Raise `asyncio.CancelledError`, or `OperationCancelled` on trio, if cancelled."""
        if self._cancelled:
            raise cancellation()

    def add_callback(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call `callback` on cancellation, or now if that is past. Returns a function that removes it."""
        key = object()
        self._callbacks[key] = callback
        if self._cancelled:
            self._fire(key)
        return partial(self._callbacks.pop, key, None)

    def link_future(self, future: FutureT) -> FutureT:
        """Cancel an asyncio future with this token. The link ends when the future does."""
        if self._cancelled:
            future.cancel()
        else:
            unlink = self.add_callback(threadsafe(future.cancel, future.get_loop()))
            future.add_done_callback(lambda _: unlink())
        return future

    def scope(self) -> AbstractContextManager[None, None]:
        """A block that is cancelled with this token, and then raises as `raise_if_cancelled` does."""
        return _TokenScope(self)

    def _fire(self, key: object) -> None:
        callback = self._callbacks.pop(key, None)
        if callback is not None:
            try:
                callback()
            except Exception:
                logger.exception("A cancellation callback failed")


class _TokenScope:
    __slots__ = ("_scope", "_token", "_unlink")

    def __init__(self, token: CancellationToken) -> None:
        self._token = token

    def __enter__(self) -> None:
        self._token.raise_if_cancelled()
        self._scope = cancel_scope().__enter__()
        self._unlink = self._token.add_callback(threadsafe(self._scope.cancel))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._unlink()
        if self._scope.__exit__(kind, error, traceback) and error is not None:
            raise cancellation() from None

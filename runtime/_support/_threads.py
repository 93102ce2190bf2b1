"""Blocking calls that may never return, such as a prompt that nobody answers."""

import atexit
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from threading import Thread, get_ident
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .._errors import error_of_exit

T = TypeVar("T")


async def call_function(function: Callable[[], Any]) -> Any:
    """Await an async function; run any other in a thread, which a cancellation leaves behind."""
    is_async = inspect.iscoroutinefunction(function)
    try:
        result = function() if is_async else (await future_done(start_daemon(function))).result()
        return await result if is_async or inspect.isawaitable(result) else result
    except SystemExit as exit:
        raise error_of_exit(exit) from exit


def start_daemon(function: Callable[[], T]) -> Future[T]:
    """Call `function` in a thread that cannot keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


async def future_done(future: Future[T]) -> Future[T]:
    """Wait for a future that another thread completes. Cancelling the wait leaves the future alone."""
    from anyio import from_thread  # slow to import, and many programs start no thread

    done, loop, home = anyio.Event(), anyio.lowlevel.current_token(), get_ident()

    def wake(_: object) -> None:
        if get_ident() == home:
            done.set()
        else:
            with suppress(RuntimeError):  # the event loop has ended
                from_thread.run_sync(done.set, token=loop)

    future.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        if not future.done():
            atexit.unregister(_let_go_of_stdin)
            atexit.register(_let_go_of_stdin)
    return future


def _let_go_of_stdin() -> None:
    """Python aborts at exit if it must close a piped stdin that a thread still reads. This needs no lock."""
    with suppress(AttributeError, ValueError):
        sys.__stdin__.buffer.raw.close()  # type: ignore[union-attr]

"""Blocking calls that may never return, such as a prompt that nobody answers."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from threading import Thread, get_ident
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel

T = TypeVar("T")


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


async def wait_for(future: Future[T]) -> T:
    done, loop, home = anyio.Event(), anyio.lowlevel.current_token(), get_ident()

    def wake(_: object) -> None:
        if get_ident() == home:
            done.set()
        else:
            with suppress(RuntimeError):  # the event loop has ended
                anyio.from_thread.run_sync(done.set, token=loop)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()

"""What anyio does not offer, written once for asyncio and once for trio."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVarTuple

from ._errors import OperationCancelled

Args = TypeVarTuple("Args")

logger = logging.getLogger("greenroom.runtime")

# asyncio holds its tasks weakly, so one that nobody awaits could be collected halfway.
_detached: set[asyncio.Task[None]] = set()


def detach(async_fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
    """Start a task outside every task group and cancel scope, in a copy of the caller's context.

    It is cancelled when `asyncio.run` or `trio.run` ends. An exception that escapes it is logged.
    """
    if loop := asyncio._get_running_loop():
        # Not `create_task`: an eager task factory would run it before the caller has finished its step.
        task = asyncio.Task(_log_failure(async_fn, args), loop=loop)
        _detached.add(task)
        task.add_done_callback(_detached.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(_log_failure, async_fn, args, context=copy_context())


async def _log_failure(async_fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
    try:
        await async_fn(*args)
    except (Exception, OperationCancelled):
        logger.exception("The detached task %r failed", async_fn)


def cancellation() -> BaseException:
    """The exception that a cancelled token raises here. Only trio itself may raise `trio.Cancelled`."""
    return asyncio.CancelledError() if asyncio._get_running_loop() else OperationCancelled()


def threadsafe(fn: Callable[[], object], loop: asyncio.AbstractEventLoop | None = None) -> Callable[[], None]:
    """Wrap `fn` so that a call from any thread, or a signal handler, runs it in this event loop."""
    if home := loop or asyncio._get_running_loop():

        def call() -> None:
            if asyncio._get_running_loop() is home and asyncio.current_task():
                fn()
            elif not home.is_closed():
                home.call_soon_threadsafe(fn)

    else:
        import trio

        token = trio.lowlevel.current_trio_token()

        def call() -> None:
            if trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is token:
                fn()
            else:
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(fn)

    return call

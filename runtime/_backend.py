"""What anyio does not offer, written once for asyncio and once for trio."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, Self, TypeVarTuple, cast

import anyio

from ._errors import OperationCancelled
from ._logging import logger

Args = TypeVarTuple("Args")

# asyncio holds its tasks weakly, so one that nobody awaits could be collected halfway.
_detached: set[asyncio.Task[None]] = set()


def detach(async_fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
    """Start a task outside every task group and cancel scope, in a copy of the caller's context.

    It always starts, and is cancelled when `asyncio.run` or `trio.run` ends. An exception that escapes
    it is logged.
    """
    if loop := asyncio._get_running_loop():
        coroutine = _start_even_if_cancelled(async_fn, args)
        coroutine.send(None)
        _spawn(coroutine, loop, copy_context())
    else:
        import trio

        trio.lowlevel.spawn_system_task(_log_failure, async_fn, args, context=copy_context())


def _spawn(
    coroutine: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop, context: Context
) -> asyncio.Task[None]:
    # Not `create_task`: an eager task factory would run it before the caller has finished its step.
    task = asyncio.Task(coroutine, loop=loop, context=context)
    _detached.add(task)
    task.add_done_callback(_detached.discard, context=context)
    return task


async def _start_even_if_cancelled(async_fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
    try:
        await asyncio.sleep(0)  # `detach` has run it this far, so the task's first step lands here
    except asyncio.CancelledError:
        task = cast(asyncio.Task[None], asyncio.current_task())
        task.uncancel()
        task.cancel()
    await _log_failure(async_fn, args)


async def _log_failure(async_fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
    try:
        await async_fn(*args)
    except (Exception, OperationCancelled):
        logger.exception("The detached task %r failed", async_fn)


def cancellation() -> BaseException:
    """The exception that a cancelled token raises here. Only trio itself may raise `trio.Cancelled`."""
    return asyncio.CancelledError() if asyncio._get_running_loop() else OperationCancelled()


def call_soon_here() -> Callable[[Callable[[], object]], None]:
    """A function that queues a call in this event loop, if it still runs. Safe anywhere, finalizers too."""
    queue: Callable[[Callable[[], object]], object]
    if loop := asyncio._get_running_loop():
        queue = loop.call_soon_threadsafe
    else:
        import trio

        queue = trio.lowlevel.current_trio_token().run_sync_soon

    def call_soon(fn: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has ended
            queue(fn)

    return call_soon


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


def call_unless_exiting(fn: Callable[[], object]) -> None:
    """Call `fn` shortly, unless the current task was cancelled because its event loop is closing.

    asyncio does not say why a task was cancelled, but a closing loop is gone before the timer is due.
    On trio nothing else can cancel a detached task.
    """
    if loop := asyncio._get_running_loop():
        loop.call_later(0.05, fn, context=Context())


class WorkerTask:
    """A detached task in an empty context. It starts on the loop's next turn, and then calls `on_start`."""

    can_run_early = False
    started = False
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, work: Callable[[Self], Coroutine[Any, Any, None]], on_start: Callable[[Self], None]):
        import trio

        async def main() -> None:
            self.started = True
            on_start(self)
            await work(self)

        trio.lowlevel.spawn_system_task(_log_failure, main, (), context=Context())

    def cancelling(self) -> int:
        """Whether something other than a cancel scope of its own has cancelled this task."""
        return anyio.current_effective_deadline() == -math.inf

    def run_early(self) -> bool:
        """Run the task now, until it suspends. Returns whether that cancelled the calling task."""
        raise NotImplementedError


class _AsyncioWorkerTask(WorkerTask, Coroutine[Any, Any, None]):
    """Can run before its first turn, like an eager task, and do so again each time that it parks.

    While it does, it is asyncio's current task, so timeouts and cancel scopes bind to it and not to the
    caller. This object is the coroutine that asyncio drives: it picks up where the early runs left off.
    """

    can_run_early = True
    loop: asyncio.AbstractEventLoop

    def __init__(self, work: Callable[[Self], Coroutine[Any, Any, None]], on_start: Callable[[Self], None]):
        self.loop = asyncio.get_running_loop()
        self._on_start = on_start
        self._awaited: asyncio.Future[Any] | None = None
        self._finished = False
        self._coroutine = work(self)
        self._task = _spawn(self, self.loop, Context())
        self.cancelling = self._task.cancelling  # type: ignore[method-assign]

    def run_early(self) -> bool:
        loop, task = self.loop, self._task
        caller = cast(asyncio.Task[Any], asyncio.current_task(loop))
        cancellations = caller.cancelling()
        asyncio._leave_task(loop, caller)
        asyncio._enter_task(loop, task)
        try:
            self._awaited = self._coroutine.send(None)
            if self._awaited is not None:
                self._awaited._asyncio_future_blocking = False  # as a task does, or nobody else may await it
        except BaseException as end:
            self._finished = True
            if not isinstance(end, StopIteration):
                raise
        finally:
            asyncio._leave_task(loop, task)
            asyncio._enter_task(loop, caller)
        return caller.cancelling() > cancellations

    def send(self, value: Any) -> Any:
        if not self.started and (awaited := self._start()) is not None:
            awaited._asyncio_future_blocking = True
            return awaited
        return self._coroutine.send(value)

    def throw(self, error: Any, *_: Any) -> Any:  # type: ignore[override]
        if not self.started and (awaited := self._start()) is not None and awaited.cancel(*error.args):
            awaited._asyncio_future_blocking = True
            return awaited
        return self._coroutine.throw(error)

    def _start(self) -> asyncio.Future[Any] | None:
        self.started = True
        self._on_start(self)
        awaited = self._awaited
        del self._awaited, self._task
        if self._finished:
            raise StopIteration
        return awaited

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, None]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # debuggers and anyio read `cr_frame` and its kin


def start_worker(
    work: Callable[[WorkerTask], Coroutine[Any, Any, None]], on_start: Callable[[WorkerTask], None]
) -> WorkerTask:
    return (_AsyncioWorkerTask if asyncio._get_running_loop() else WorkerTask)(work, on_start)

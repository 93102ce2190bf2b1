"""What anyio does not offer, written once for asyncio and once for trio."""

import asyncio
import math
import sys
import types
from asyncio import _enter_task, _leave_task
from collections.abc import Awaitable, Callable, Container, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple, cast
from weakref import ref

import anyio

from .._errors import OperationCancelled
from ._logging import logger

if TYPE_CHECKING:
    from anyio.abc import AsyncBackend

T = TypeVar("T")
Args = TypeVarTuple("Args")

_TURNS_TO_SETTLE = 16

# asyncio holds its tasks weakly, so one that nobody awaits could be collected halfway.
_detached: set[asyncio.Task[None]] = set()
_forget = _detached.discard

# Before Python 3.12, `current_task` is this lookup in a Python function. A request makes two.
_task_of: Callable[[asyncio.AbstractEventLoop], Any] = (
    asyncio.current_task if sys.version_info >= (3, 12) else vars(asyncio.tasks)["_current_tasks"].get
)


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
    task.add_done_callback(_forget, context=context)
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
    except (GeneratorExit, KeyboardInterrupt, SystemExit):
        raise
    except anyio.get_cancelled_exc_class():
        raise
    except BaseException:  # on trio it would end the whole run
        logger.exception("The detached task %r failed", async_fn)


def callback_context() -> Context:
    """An empty context for asyncio's callbacks, in which anyio finds the loop though no task runs."""
    context = Context()
    if sniffio := sys.modules.get("sniffio"):  # which anyio asks, if it is installed
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    return context


def cancellation() -> BaseException:
    """The exception that a cancelled token raises here. Only trio itself may raise `trio.Cancelled`."""
    return asyncio.CancelledError() if asyncio._get_running_loop() else OperationCancelled()


def is_cancellation(error: BaseException) -> bool:
    kinds = anyio.get_cancelled_exc_class(), OperationCancelled
    return (
        error.split(kinds)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)
    )


def is_being_cancelled() -> bool:
    """Whether the task itself is cancelled. If not, code in it has only raised a cancellation."""
    task = asyncio._get_running_loop() and asyncio.current_task()
    return bool(task and task.cancelling()) or anyio.current_effective_deadline() == -math.inf


def current_task() -> object:
    """Only to compare with another. None outside an event loop."""
    if loop := asyncio._get_running_loop():
        return _task_of(loop)
    trio = sys.modules.get("trio")
    return trio.lowlevel.current_task() if trio and trio.lowlevel.in_trio_task() else None


def excuse_task() -> None:
    """Keep asyncio from logging the current task's error, should nobody ask for it."""
    if asyncio._get_running_loop() and (task := asyncio.current_task()):
        task.add_done_callback(lambda task: task.cancelled() or task.exception())


async def let_others_run() -> None:
    """Let other tasks act on what has just happened, until none is ready to run.

    A busy loop always has one, so this stops after more turns than it takes news to pass through a few layers
    of `wait_for`, `gather` and task groups.
    """
    if (loop := asyncio._get_running_loop()) is None:
        for _ in range(_TURNS_TO_SETTLE):
            if not sys.modules["trio"].lowlevel.current_statistics().tasks_runnable:
                return
            await anyio.lowlevel.checkpoint()
    else:
        _set_when_idle(loop, settled := _AsyncioWakeup(loop), _TURNS_TO_SETTLE)
        await settled.wait()


def next_timer(belongs: Callable[[Context], bool]) -> float:
    """When the first timer is due that was set in such a context. Only asyncio's own loops say."""
    timers = getattr(asyncio._get_running_loop(), "_scheduled", ())
    due = (each.when() for each in timers if not each.cancelled() and belongs(each._context))
    return min(due, default=math.inf)


def _set_when_idle(loop: asyncio.AbstractEventLoop, signal: "_AsyncioWakeup", turns: int) -> None:
    """A callback costs a fraction of waking a task, whose stack is deep, on each turn of a busy loop."""
    if turns and getattr(loop, "_ready", True):  # only asyncio's own loops say
        loop.call_soon(_set_when_idle, loop, signal, turns - 1)
    else:
        signal.set()


@types.coroutine
def in_context(context: Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine with each of its steps in `context`, and with no task of its own."""
    step: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            signal = context.run(step, value)
        except StopIteration as end:
            return cast(T, end.value)
        finally:
            del value
        try:
            step, value = coroutine.send, (yield signal)
        except BaseException as error:
            step, value, signal = coroutine.throw, error, None  # which refers to the error


def threadsafe(fn: Callable[[], object], loop: asyncio.AbstractEventLoop | None = None) -> Callable[[], None]:
    """Wrap `fn` so that a call from any thread, or a signal handler, runs it in this event loop."""
    if home := loop or asyncio._get_running_loop():
        return partial(_call_in_asyncio, home, fn)
    import trio

    return partial(_call_in_trio, trio.lowlevel.current_trio_token(), fn)


def _call_in_asyncio(home: asyncio.AbstractEventLoop, fn: Callable[[], object]) -> None:
    if asyncio._get_running_loop() is home and asyncio.current_task():
        fn()
    elif not home.is_closed():
        home.call_soon_threadsafe(fn)


def _call_in_trio(token: Any, fn: Callable[[], object]) -> None:
    import trio

    if trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is token:
        fn()
    else:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(fn)


class Wakeup(Protocol):
    """An event for one waiter."""

    def set(self) -> None: ...

    def wait(self) -> Awaitable[None]: ...


class HandlerTask:
    """A detached task in an empty context. The loop starts it on its next turn."""

    started: bool
    run_early: Callable[[], bool] | None = None
    """Run it now, until it suspends. Returns whether that cancelled the calling task. Not on trio."""

    def cancelling(self) -> int:
        """Outside its own cancel scopes: whether something has cancelled this task."""
        return anyio.current_effective_deadline() == -math.inf

    def start_again(self, on_start: Callable[["HandlerTask"], None]) -> None:
        """Count as not started from its next bare yield, so that it can be run early. Not on trio."""

    def end(self) -> None:
        """Let go of its task, which refers back to it."""


TaskBody = Callable[[HandlerTask], Coroutine[Any, Any, None]]


class Loop(Protocol):
    """The running event loop. Looking it up costs more than many a handler, so a busy scheduler keeps it."""

    def is_running(self) -> bool: ...

    def checkpoint_if_cancelled(self) -> Awaitable[None]: ...

    def signal(self) -> Wakeup: ...

    def call_soon(self, fn: Callable[[], object]) -> object:
        """Safe on any thread and in a finalizer. Raises RuntimeError if the loop has ended."""

    def call_later(self, fn: Callable[[], object]) -> object:
        """On the loop's next turn. Only its own thread may call this."""

    def call_unless_exiting(self, fn: Callable[[], object]) -> None:
        """Call `fn` shortly, unless the current task was cancelled because the loop is closing."""

    def start_worker(self, work: TaskBody, on_start: Callable[[HandlerTask], None]) -> HandlerTask: ...


def current_loop() -> Loop:
    """Raises `anyio.NoEventLoopError` outside one."""
    if loop := asyncio._get_running_loop():
        return _AsyncioLoop(loop)
    if "trio" in sys.modules and sys.modules["trio"].lowlevel.in_trio_run():
        return _TrioLoop()
    raise anyio.NoEventLoopError("No event loop is running")


def cancel_scope(*, shield: bool = False) -> anyio.CancelScope:
    """For the scopes of each message. `anyio.CancelScope()` looks its backend up, and is set up twice."""
    return (_asyncio_scope() if asyncio._get_running_loop() else anyio.CancelScope)(shield=shield)


def new_wakeup() -> Wakeup:
    loop = asyncio._get_running_loop()
    return _AsyncioWakeup(loop) if loop else current_loop().signal()


class _TrioLoop:
    def __init__(self) -> None:
        import trio

        self.checkpoint_if_cancelled = trio.lowlevel.checkpoint_if_cancelled
        self.signal = trio.Event
        self.call_soon = self.call_later = trio.lowlevel.current_trio_token().run_sync_soon
        self._spawn = trio.lowlevel.spawn_system_task

    def is_running(self) -> bool:
        return True  # trio ends every task before it stops

    def call_unless_exiting(self, fn: Callable[[], object]) -> None:
        """Nothing but the end of the run cancels a system task."""

    def start_worker(self, work: TaskBody, on_start: Callable[[HandlerTask], None]) -> HandlerTask:
        async def main() -> None:
            worker.started = True
            on_start(worker)
            await work(worker)

        worker = HandlerTask()
        worker.started = False
        self._spawn(_log_failure, main, (), context=Context())
        return worker


class _AsyncioLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_running = loop.is_running
        self.call_soon = loop.call_soon_threadsafe
        self._loop, self._backend, self._known_to_anyio = loop, _asyncio_backend(), _tasks_known_to_anyio()

    def checkpoint_if_cancelled(self) -> Awaitable[None]:
        # anyio takes a sixth of a request to find that a task has never been in one of its cancel scopes.
        if self._known_to_anyio is None or ref(_task_of(self._loop)) in self._known_to_anyio:
            return self._backend.checkpoint_if_cancelled()
        return NO_WAIT

    def signal(self) -> Wakeup:
        return _AsyncioWakeup(self._loop)

    def call_later(self, fn: Callable[[], object]) -> None:
        self._loop.call_soon(fn, context=callback_context())

    def call_unless_exiting(self, fn: Callable[[], object]) -> None:
        # asyncio does not say why a task was cancelled, but a closing loop is gone before this is due.
        self._loop.call_later(0.05, fn, context=Context())

    def start_worker(self, work: TaskBody, on_start: Callable[[HandlerTask], None]) -> HandlerTask:
        return _AsyncioHandlerTask(self._loop, work, on_start)


@cache
def _asyncio_backend() -> type["AsyncBackend"]:
    return anyio.lowlevel.current_token().backend_class


@cache
def _asyncio_scope() -> type[anyio.CancelScope]:
    return type(anyio.CancelScope())


@cache
def _tasks_known_to_anyio() -> Container[object] | None:
    """Weak references to them. Only a short cut, since the table is private. None if this anyio has none."""
    states = getattr(sys.modules[_asyncio_backend().__module__], "_task_states", None)
    return getattr(states, "data", None)


class _NoWait:
    __await__: Any = ().__iter__


NO_WAIT: Awaitable[None] = _NoWait()
"""For a function that has nothing to wait for this time. It costs less than a coroutine."""


class _AsyncioWakeup:
    __slots__ = ("_future",)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._future: asyncio.Future[None] = loop.create_future()

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self._future


class _AsyncioHandlerTask(HandlerTask, Coroutine[Any, Any, None]):
    """Can run before its first turn, like an eager task, and do so again each time that it parks.

    While it does, it is asyncio's current task, so timeouts and cancel scopes bind to it and not to the
    caller. This object is the coroutine that asyncio drives: it picks up where the early runs left off.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, work: TaskBody, on_start: Callable[[HandlerTask], None]
    ):
        self._loop, self._finished = loop, False
        self.start_again(on_start)
        self._coroutine = work(self)
        self._task = _spawn(self, loop, Context())
        self.cancelling = self._task.cancelling  # type: ignore[method-assign]

    def start_again(self, on_start: Callable[[HandlerTask], None]) -> None:
        self.started, self._on_start = False, on_start
        self._awaited: asyncio.Future[Any] | None = None

    def end(self) -> None:
        del self._task, self.cancelling

    def run_early(self) -> bool:
        loop, task = self._loop, self._task
        caller: asyncio.Task[Any] = _task_of(loop)
        cancellations = caller.cancelling()
        _leave_task(loop, caller)
        _enter_task(loop, task)
        try:
            self._awaited = self._coroutine.send(None)
            if self._awaited is not None:
                self._awaited._asyncio_future_blocking = False  # as a task does, or nobody else may await it
        except BaseException as end:
            self._finished = True
            if not isinstance(end, StopIteration):
                raise
        finally:
            _leave_task(loop, task)
            _enter_task(loop, caller)
        return caller.cancelling() > cancellations

    def send(self, value: Any) -> Any:
        if not self.started and (awaited := self._start()) is not None:
            awaited._asyncio_future_blocking = True
            return awaited
        return self._coroutine.send(value)

    def throw(self, error: Any, *_: Any) -> Any:
        if not self.started and (awaited := self._start()) is not None and awaited.cancel(*error.args):
            awaited._asyncio_future_blocking = True
            return awaited
        return self._coroutine.throw(error)

    def _start(self) -> asyncio.Future[Any] | None:
        self.started = True
        self._on_start(self)
        awaited = self._awaited
        del self._awaited, self._on_start
        if self._finished:
            raise StopIteration
        return awaited

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, None]:
        return self._coroutine.__await__()

    # Debuggers and anyio read these.
    cr_await = property(lambda self: self._coroutine.cr_await)
    cr_code = property(lambda self: self._coroutine.cr_code)
    cr_frame = property(lambda self: self._coroutine.cr_frame)
    cr_running = property(lambda self: self._coroutine.cr_running)
    cr_suspended = property(lambda self: self._coroutine.cr_suspended)

"""Waits with no end in sight, as for a person or a paused team, which a stop from outside interrupts."""

from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from greenroom.runtime import CancellationToken, OperationCancelled
from greenroom.runtime._internal import turn_local
from greenroom.state import Scope, Suspended

_wait_enders: ContextVar[tuple[CancellationToken, ...]] = turn_local("greenroom.wait_enders", ())


@contextmanager
def waits_end_with(token: CancellationToken) -> Iterator[None]:
    """In this block, cancelling `token` makes each open-ended wait raise `Suspended`."""
    restore = _wait_enders.set((*_wait_enders.get(), token))
    try:
        yield
    finally:
        _wait_enders.reset(restore)


def gives_turn_up(error: BaseException) -> bool:
    """Whether `error` ends the turn for good. One that waits for a person runs again from its start."""
    if not isinstance(error, Suspended):
        return not isinstance(error, GeneratorExit)
    scope = Scope.current()
    resumes = scope is not None and scope.recorder is not None and scope.recorder.policy.resumable
    return not resumes or any(ender.is_cancelled() for ender in _wait_enders.get())


@contextmanager
def open_ended_wait(token: CancellationToken) -> Iterator[None]:
    """Mark the block as a wait on a person, in the run that `token` cancels. See `waits_end_with`."""
    enders = _wait_enders.get()
    try:
        with ExitStack() as stack:
            for ender in enders:
                stack.enter_context(ender.scope())
            yield
    except (CancelledError, OperationCancelled):
        if any(ender.is_cancelled() for ender in enders) and not token.is_cancelled():
            raise Suspended from None
        raise

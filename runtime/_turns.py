"""What a runtime knows of the turn that sends a message: an actor outside the team inherits none of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar, copy_context
from os import urandom
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from ._cancellation import CancellationToken
from ._ids import AgentId, TopicId
from ._support._event_loop import detach
from .serialization._codec import Codec

T = TypeVar("T")
Args = TypeVarTuple("Args")

_defaults: dict[ContextVar[Any], Any] = {}


class EffectKey(str):
    """A step's key as a `message_id`. The step has seen to it that each try sends the same message."""

    __slots__ = ()


class WaitingKey(EffectKey):
    """That of a request whose sender is a durable handler, at a place where it may wait."""

    __slots__ = ()


class DefaultTimeout(float):
    """One that the caller did not choose. It does not bound a handler's wait for a callee that waits."""

    __slots__ = ()


class CalleeWaits(BaseException):
    """The reply to a request under a `WaitingKey` will come to its sender's inbox."""

    def __init__(self, address: str, name: str) -> None:
        self.address, self.name = address, name
        self.timeout: float | None = None


class Outgoing(NamedTuple):
    """A message on its way out of a turn."""

    verb: str
    to: AgentId | TopicId
    message: Any
    codec: Codec
    origin: object = None
    """The recorder under which the runtime was made. Such a runtime is the turn's own."""


def turn_local(name: str, default: T) -> ContextVar[T]:
    """A context variable that is back at its default in any actor outside the team."""
    variable = ContextVar(name, default=default)
    _defaults[variable] = default
    return variable


current_scope: ContextVar[Any] = turn_local("greenroom.scope", None)
"""Set throughout a turn, and in any tool or step. It has a `recorder` and an `outbox`."""


current_handler: ContextVar[Any] = ContextVar("greenroom.handler", default=None)
"""The durable handler that the running code is part of, or was called by."""


def after_commit(async_fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
    """Start a task once the running durable handler or recorded turn has committed, or never if it fails.

    Elsewhere it starts now. It is detached, in an empty context, and its steps are not recorded.
    """

    def start() -> None:
        Context().run(lambda: detach(async_fn, *args))

    handler, scope = current_handler.get(), current_scope.get()
    if is_unwinding():
        return
    if handler and handler.holds_sends:
        handler.after_commit(start, getattr(async_fn, "__qualname__", ""))
    elif scope and scope.recorder and scope.runs_again and not scope.is_over:
        # A workflow that has ended is read back, so its end is the commit that counts.
        (scope.in_step[-1] if scope.in_step else scope.recorder).after_commit += (start,)
    else:
        start()


def is_unwinding() -> bool:
    """Whether the running code is ending only because its handler or turn waits. It will run again later."""
    scope = current_scope.get()
    return bool(scope and scope.recorder and (scope.recorder.is_sealed or scope.is_unwound))


def refuse_stray(what: str) -> None:
    """Raise if the running task has outlived its durable handler or its recorded turn."""
    if scope := current_scope.get():
        scope.refuse_stray(what)


def send_from_turn(outgoing: Outgoing, send: Callable[[str | None], Awaitable[Any]]) -> Awaitable[Any]:
    """Call `send`, with the message's idempotency key if it has one, or give what an earlier try got."""
    scope = current_scope.get()
    return send(None) if scope is None else scope.outbox.send(outgoing, send)


class Timer(NamedTuple):
    """One of `send_later`'s. Its functions take its key, and give its token."""

    start: Callable[[str], CancellationToken]
    find: Callable[[str], CancellationToken]
    delay: float
    now: Callable[[], float]


def schedule_from_turn(outgoing: Outgoing, timer: Timer) -> CancellationToken:
    """Start a timer or, if an earlier try did, find that one."""
    scope = current_scope.get()
    return timer.start(urandom(16).hex()) if scope is None else scope.outbox.schedule(outgoing, timer)


def current_recorder() -> object:
    scope = current_scope.get()
    return scope and scope.recorder


class outside_turn:
    """A block in which every turn-local variable is at its default."""

    __slots__ = ("_tokens",)

    def __enter__(self) -> None:
        self._tokens = [each.set(_defaults[each]) for each in copy_context() if each in _defaults]

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for token in self._tokens:
            token.var.reset(token)


def joins_turn(cls: type | None) -> bool:
    """Whether actors of this class are parts of a team, which work within the turn that calls them."""
    return getattr(cls, "_joins_turn", False)

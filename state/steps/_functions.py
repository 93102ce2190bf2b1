"""`step`, and the other ways in which code asks for a function's call to be recorded."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar, overload
from uuid import uuid4

from greenroom.runtime import call_function
from greenroom.runtime._internal import current_scope

from ._scope import Scope
from ._step import Step
from ._values import Arguments, dump_value, load_value, return_type

T = TypeVar("T")


@overload
def step(name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]: ...
@overload
def step(name: str, fn: Callable[..., T], *args: Any) -> Awaitable[T]: ...
def step(name: str, fn: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    """Call `fn(*args)` and, in a conversation or a durable actor, record its result, so that it runs once.

    A function that is not async runs in a thread. The arguments identify the step, and are recorded too.
    """
    # Not a coroutine function: the step takes its place now, not when it is first scheduled.
    call = begin_call(name, fn, *args)
    if call is not None and call.copies_arguments:
        args = deepcopy(args, {id(owner): owner for owner in call.scope.owners.values()})
    return _run(call, partial(fn, *args))


def begin_call(name: str, fn: Callable[..., Any] | None, *args: Any) -> Step | None:
    """The step for a call of `fn` with these arguments."""
    if (scope := Scope.current()) is None:
        return None
    arguments = Arguments(args, scope)
    step = Step.begin("step", name, arguments.describe, known_by=arguments.identify)
    if step is not None:
        step.refusal = step.refusal or arguments.refusal(step.title)
        step.calls(fn, *args)
    return step


def lookup(name: str, fn: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Like `step`, for a call that changes nothing, and so may be added or dropped under an open turn."""
    return _run(begin_lookup(name), partial(fn))


def begin_lookup(name: str) -> Step | None:
    return Step.begin("step" if Scope.lacks("lookup") else "lookup", name, list)


async def _run(step: Step | None, function: partial[Any]) -> Any:
    declared = return_type(function) if step else None
    dump, load = partial(dump_value, declared=declared), partial(load_value, declared=declared)
    return await record(step, partial(call_function, function), dump, load)


async def record(
    step: Step | None,
    call: Callable[[], Awaitable[T]],
    dump: Callable[[T], Any],
    load: Callable[[Any], T],
    told: Callable[[str], Any] = str,
) -> T:
    """Run an effect as `step` or, outside a conversation, just run it."""
    with as_effect(step):
        return await (step.run(call, dump, load, told) if step else call())


def as_effect(step: Step | None) -> AbstractContextManager[None]:
    """Where there is no step to give the block an `idempotency_key()`, give it a fresh one."""
    return nullcontext() if step else Scope(None, effect_key=uuid4().hex)


def idempotency_key() -> str:
    """A key for the running tool call or step: the same each time it is tried, and never another's.

    It is ASCII, so it can go in a header. Outside a conversation each call or step has a fresh key.
    """
    scope = current_scope.get()
    return (scope and scope.effect_key) or uuid4().hex

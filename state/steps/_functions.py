"""`step`, and the other ways in which code asks for a function's call to be recorded."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from datetime import timedelta
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload
from uuid import uuid4

from greenroom.runtime import CancellationToken, RetryPolicy, call_function
from greenroom.runtime._internal import LEAVES, current_scope

from ._limit import Limit
from ._options import StepOptions, Try, limited, timed, with_retries
from ._scope import Scope
from ._step import Step
from ._values import Arguments, result_codec
from ._workflow import is_workflow, workflow

T = TypeVar("T")
S = TypeVar("S", bound=Step)
P = ParamSpec("P")


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Callable[P, Coroutine[Any, Any, T]]: ...


@overload
def step(
    name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **keywords: P.kwargs
) -> Awaitable[T]: ...
@overload
def step(name: str, fn: Callable[P, T], /, *args: P.args, **keywords: P.kwargs) -> Awaitable[T]: ...
@overload
def step(fn: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
@overload
def step(fn: Callable[P, T], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
@overload
def step(
    *,
    name: str | None = None,
    retry: RetryPolicy | None = None,
    timeout: float | timedelta | None = None,
    key: Callable[..., str] | None = None,
    reconcile: Callable[[str], Any] | None = None,
    at_most_once: bool = False,
    limit: Limit | None = None,
) -> _Decorator: ...
def step(name: Any = None, fn: Any = None, /, *args: Any, **keywords: Any) -> Any:
    """Record a call's result in a durable actor or a conversation, so that it is not made again.

    `@step` and `@step(...)` make every call of a function a step, and `step(name, fn, ...)` makes one call.
    A function that is not async runs in a thread. The arguments identify the step, and are recorded too.

    A step that your code cancelled is not run again. On a later run, it blocks until it is cancelled again.
    When a handler ends, its running steps get 5 seconds to finish.

    Args:
        name: What the record calls it, in place of the function's name.
        retry: Which errors it is tried again after, and when. Every try has the same key.
        timeout: For each try, whose outcome is then unknown.
        key: Takes the function's arguments, and gives the idempotency key.
        reconcile: Takes the key after an unknown outcome. It gives the result, or None if nothing happened.
        at_most_once: After an unknown outcome that nothing settles, a person is asked.
        limit: Each try first waits for a share of it, which does not count toward `timeout`.
    """
    if fn is None:  # so no keyword is meant for a function
        name, fn = keywords.pop("name", name), keywords.pop("fn", None)
    if isinstance(name, str) and callable(fn):
        # Not a coroutine function: the step takes its place now, not when it is first scheduled.
        return _run(*_begin(Step, name, partial(fn, *args, **keywords), fn, args, keywords))
    if fn is None and not args:
        options = StepOptions(**keywords)
        return (
            as_step(name, None, options) if callable(name) else partial(as_step, name=name, options=options)
        )
    raise TypeError("step takes a name, a function and its arguments, or is used as @step or @step(...)")


def as_step(
    fn: Callable[..., Any], name: str | None, options: StepOptions, *, is_tool: bool = False
) -> Callable[..., Any]:
    """A tool's result is only read by a model, so any words of a person's may stand in for it."""
    name, signature = name or fn.__name__, inspect.signature(fn)
    title, is_plain = f"the step {name!r}", options == StepOptions()
    if options.limit and is_workflow(fn):  # it would hold its share through a wait, which may last for days
        raise TypeError(f"{name!r} is made of steps, and may wait. Put the limit on one of those steps.")

    @workflow  # its own code is only steps, so it may run again
    @wraps(fn, updated=())
    async def call(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)  # so that it is all one how an argument is passed
        function = partial(fn, *bound.args, **bound.kwargs)
        if is_plain:
            return await _run(*_begin(Step, name, function, fn, bound.args, bound.kwargs))
        own_key, claim = options.key_for(function), options.claim_for(name, function)
        key_outside = own_key or uuid4().hex

        def begin() -> tuple[Try | None, Callable[[], Awaitable[Any]]]:
            step, copy = _begin(Try, name, function, fn, bound.args, bound.kwargs)
            run = partial(_run, step, copy, partial(timed, title, options), key_outside, is_tool)
            if step is None:
                return None, partial(limited, claim, run)
            step.own_key, step.claim = own_key, claim
            return step, run

        return await with_retries(options, begin)

    return call


def _begin(
    kind: type[S], name: str, function: partial[Any], fn: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[S | None, partial[Any]]:
    """The step for a call, and the call with the copies of its arguments that the step is to get."""
    given = (*args, dict(sorted(keywords.items()))) if keywords else args
    values, tokens = (*args, *keywords.values()), []
    if CancellationToken in map(type, values):  # a tool is given one, which is no part of what it is asked
        tokens = [each for each in values if type(each) is CancellationToken]
        named = {name: each for name, each in sorted(keywords.items()) if each not in tokens}
        given = (*(each for each in args if each not in tokens), named)
    step = _begin_call(kind, name, fn, given)
    if step is not None and (keywords or not LEAVES.issuperset(map(type, args))) and step.copies_arguments:
        shared = {id(each): each for each in (*step.scope.owners.values(), *tokens)}
        args, keywords = deepcopy((args, keywords), shared)
        function = partial(fn, *args, **keywords)
    return step, function


def begin_call(name: str, fn: Callable[..., Any] | None, *args: Any) -> Step | None:
    """The step for a call of `fn` with these arguments."""
    return _begin_call(Step, name, fn, args)


def _begin_call(kind: type[S], name: str, fn: Any, args: Sequence[Any]) -> S | None:
    if (scope := Scope.current()) is None:
        return None
    arguments = Arguments(args, scope)
    step = kind.begin("step", name, arguments.describe, known_by=arguments.identify)
    if step is not None:
        if arguments.problem and not step.refusal:
            step.refusal = arguments.refusal(step.title)
        step.calls(fn, *args)
    return step


def lookup(name: str, fn: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Like `step`, for a call that changes nothing, and so may be added or dropped under an open turn."""
    return _run(begin_lookup(name), partial(fn))


def begin_lookup(name: str) -> Step | None:
    return Step.begin("step" if Scope.lacks("lookup") else "lookup", name, list)


def _run(
    step: Step | None,
    function: partial[Any],
    call: Callable[[partial[Any]], Awaitable[Any]] = call_function,
    key_outside: str | None = None,
    takes_any_text: bool = False,
) -> Coroutine[Any, Any, Any]:
    if step is None:
        return _unrecorded(partial(call, function), key_outside)
    dump, load, told = result_codec(function)
    return step.run(partial(call, function), dump, load, str if takes_any_text else told)


def record(
    step: Step | None,
    call: Callable[[], Awaitable[T]],
    dump: Callable[[T], Any],
    load: Callable[[Any], T],
    told: Callable[[str], Any] = str,
) -> Coroutine[Any, Any, T]:
    """Run an effect as `step` or, outside a conversation, just run it."""
    return step.run(call, dump, load, told) if step else _unrecorded(call)


async def _unrecorded(call: Callable[[], Awaitable[T]], key: str | None = None) -> T:
    with Scope(None, effect_key=key or uuid4().hex):
        return await call()


def as_effect(step: Step | None) -> AbstractContextManager[None]:
    """Where there is no step to give the block an `idempotency_key()`, give it a fresh one."""
    return nullcontext() if step else Scope(None, effect_key=uuid4().hex)


def idempotency_key() -> str:
    """A key for the running tool call or step: the same each time it is tried, and never another's.

    It is ASCII, so it can go in a header. Outside a conversation each call or step has a fresh key.
    """
    scope = current_scope.get()
    return (scope and scope.effect_key) or uuid4().hex

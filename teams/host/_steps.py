"""A host's methods, called from a durable handler or a recorded turn, are steps there."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from inspect import signature
from typing import Any, TypeVar, cast

from greenroom.runtime._internal import outside_turn
from greenroom.state import dump_value, idempotency_key, load_value
from greenroom.state._internal import lookup, patient_reads

from ..conversation._nested import begin_command, is_nested

M = TypeVar("M", bound=Callable[..., Awaitable[Any]])


def command(method: M) -> M:
    """An effect. It goes under its step's key unless it has its own, so one that is cut off enters once."""
    parameters = signature(method)

    @wraps(method)
    async def as_step(*args: Any, **options: Any) -> Any:
        if not is_nested():
            with patient_reads():
                return await method(*args, **options)
        _, id, *given = parameters.bind(*args, **options).arguments.values()
        step = begin_command(method.__name__, id, *given)
        assert step is not None

        async def call() -> Any:
            if "idempotency_key" in parameters.parameters and options.get("idempotency_key") is None:
                options["idempotency_key"] = idempotency_key()
            with outside_turn(), patient_reads():
                return await method(*args, **options)

        return await step.run(call, partial(dump_value, declared=Any), partial(load_value, declared=Any))

    return cast(M, as_step)


def reading(method: M) -> M:
    """Code that runs again reads what it read the first time."""

    @wraps(method)
    async def as_lookup(host: Any, id: str) -> Any:
        async def call() -> Any:
            with outside_turn(), patient_reads():
                return await method(host, id)

        return await (lookup(f"{method.__name__} {id}", call) if is_nested() else method(host, id))

    return cast(M, as_lookup)

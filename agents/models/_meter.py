"""Counts every model call in a block of code, whether or not a message reports it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from greenroom.runtime._internal import turn_local
from greenroom.state._internal import reply_listeners

from ._types import CreateResult, RequestUsage

_meters: ContextVar[tuple[list[RequestUsage], ...]] = turn_local("greenroom.meters", ())


@contextmanager
def metering() -> Iterator[list[RequestUsage]]:
    calls: list[RequestUsage] = []
    token = _meters.set((*_meters.get(), calls))

    def hear(reply: object) -> None:
        calls.append(CreateResult.model_validate(reply).usage)

    listening = reply_listeners.set((*reply_listeners.get(), hear))
    try:
        yield calls
    finally:
        reply_listeners.reset(listening)
        _meters.reset(token)


def count_call(usage: RequestUsage) -> None:
    for calls in _meters.get():
        calls.append(usage)


def unreported(calls: Iterable[RequestUsage], reported: Iterable[RequestUsage | None]) -> list[RequestUsage]:
    """The calls that messages do not account for, one by one or in a sum."""
    left = list(calls)
    for usage in filter(None, reported) if left else ():
        if usage in left:
            left.remove(usage)
        elif left:
            left = [_less(sum(left, RequestUsage(0, 0)), usage)]
    return [usage for usage in left if usage.prompt_tokens or usage.completion_tokens]


def _less(total: RequestUsage, part: RequestUsage) -> RequestUsage:
    cost = None if total.cost_usd is None else max(0.0, total.cost_usd - (part.cost_usd or 0))
    prompt = max(0, total.prompt_tokens - part.prompt_tokens)
    completion = max(0, total.completion_tokens - part.completion_tokens)
    return replace(total, prompt_tokens=prompt, completion_tokens=completion, cost_usd=cost)

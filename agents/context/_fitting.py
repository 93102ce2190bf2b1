"""Chooses the messages that fit in a number of tokens. The work grows with that number, not the history."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from ..models import LLMMessage
from ._cuts import head_end, shortened, tail_start

Count = Callable[[Sequence[LLMMessage]], int]

_SHORTEST = 60  # characters. A text cut further says nothing
_LONGEST_TOKEN = 16  # characters


def largest(limit: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that `holds` is true of, or 0. No much larger one is tried."""
    high = 1
    while high < limit and holds(high):
        high *= 2
    candidates = range(high // 2 + 1, min(high, limit) + 1)
    return min(high // 2, limit) + bisect_left(candidates, True, key=lambda number: not holds(number))


def essentials(messages: Sequence[LLMMessage]) -> tuple[set[int], set[int]]:
    """The places of what no prompt can do without, and of what it should have too.

    Those are the last thing said to the agent and the newest message with its call; then the opening
    instructions, the first task and the user's latest.
    """
    places = range(len(messages))

    def latest(test: Callable[[str], bool]) -> int | None:
        said = ((at, messages[at]) for at in reversed(places))
        return next((at for at, each in said if each.type == "UserMessage" and test(each.source)), None)

    opening = next((at for at in places if messages[at].type != "SystemMessage"), 0)
    first = next((at for at in places if messages[at].type == "UserMessage"), None)
    pictures = bool(messages) and getattr(messages[-1], "source", None) == "tool"  # they follow a result
    newest = places[head_end(messages, max(0, len(messages) - 1 - pictures)) :]
    needed = {*newest, latest(lambda source: source != "tool")}
    wanted = {*range(opening), first, latest(lambda source: source == "user")}
    return {at for at in needed if at is not None}, {at for at in needed | wanted if at is not None}


def shorten_to(messages: Sequence[LLMMessage], room: int, count: Count) -> list[LLMMessage] | None:
    """All of the messages within `room`, if that can be. Tools' results give way first."""

    def cut(results: int, others: int | None) -> list[LLMMessage]:
        lengths = [results if each.type == "FunctionExecutionResultMessage" else others for each in messages]
        return [each if n is None else shortened(each, n) for each, n in zip(messages, lengths, strict=True)]

    if count(messages) <= room:
        return list(messages)
    most = max(room, _SHORTEST) * _LONGEST_TOKEN
    length = largest(most, lambda n: count(cut(n, None)) <= room)
    if length >= max(room // 2, _SHORTEST):
        return cut(length, None)
    if count(cut(_SHORTEST, _SHORTEST)) > room:
        return None
    length = _SHORTEST + largest(most, lambda n: count(cut(_SHORTEST + n, _SHORTEST + n)) <= room)
    return cut(length, length)


def fit(messages: Sequence[LLMMessage], room: int, count: Count) -> list[LLMMessage] | None:
    """The essentials, and as many others from both ends as fit. None if not even the essentials do."""
    total = len(messages)
    if total == largest(total, lambda size: count(messages[total - size :]) <= room):
        return list(messages)
    for places in map(sorted, reversed(essentials(messages))):
        if (cut := shorten_to([messages[at] for at in places], room, count)) is not None:
            break
    else:
        return None
    kept = dict(zip(places, cut, strict=True))

    @cache
    def shown(at: int) -> LLMMessage:
        if at in kept:
            return kept[at]
        if count([messages[at]]) <= room // 2:
            return messages[at]
        # Or one long result would hide everything before it.
        return (shorten_to([messages[at]], room // 4, count) or [messages[at]])[0]

    def keep(size: int) -> list[LLMMessage]:
        """About `size` messages, half from each end. An odd one goes to the newer half."""
        tail = 0 if size == total else tail_start(messages, size - size // 2)
        head = head_end(messages, size // 2)
        return [shown(at) for at in sorted({*range(head), *kept, *range(tail, total)})]

    return keep(largest(total, lambda size: count(keep(size)) <= room))

"""Says how a round went today, against how it went in the record."""

import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial

from greenroom.agents.messages import BaseChatMessage
from greenroom.runtime import call_function
from greenroom.state._internal import Call, Entry

from ..._message_types import MessageTypes
from ..._stop import Stop
from .._result import Change
from ._past import Round, Turn, is_among
from ._steps import NewRound

Judge = Callable[[str, str], bool | Awaitable[bool]]


class Comparison:
    """`first` is the record's number for the round's first turn."""

    def __init__(self, recorded: Round, today: NewRound, first: int, live_tools: Collection[str]) -> None:
        self._recorded, self._today, self._first, self._live_tools = recorded, today, first, live_tools
        pairs = list(zip(recorded.turns, today.turns, strict=False))
        parted = (at for at, (then, now) in enumerate(pairs) if sorted(then.speakers) != sorted(now.speakers))
        self._parted = next(parted, None)
        self._in_step = pairs[: self._parted]

    def changes(self) -> list[Change]:
        return [*self._speakers(), *self._calls(), *self._ending()]

    async def wording(self, judge: Judge, message_types: MessageTypes) -> list[Change]:
        changes = []
        for index, turns in enumerate(self._in_step):
            then, now = (message_types.load(turn.messages) for turn in turns)
            for source in dict.fromkeys(each.source for each in now if isinstance(each, BaseChatMessage)):
                before, after = _words(then, source), _words(now, source)
                if before and before != after and not await _agrees(judge, before, after):
                    cause = f"{source} says something else"
                    changes.append(Change("wording", self._first + index, source, before, after, cause))
        return changes

    def _speakers(self) -> Iterator[Change]:
        """Only the first: those after it follow from it."""
        if (at := self._parted) is not None:
            before, after = (", ".join(each.turns[at].speakers) for each in (self._recorded, self._today))
            yield Change(
                "speaker", self._first + at, after, before, after, f"{after} speaks in place of {before}"
            )

    def _calls(self) -> Iterator[Change]:
        recorded, today = self._recorded, self._today
        step = len(self._in_step)
        parts = [(at, at + 1) for at in range(step)]
        parts.append((step, max(len(recorded.turns), len(today.turns))))  # the rest count as one
        last = max(len(today.turns) - 1, 0)
        expected = [entry for turn in recorded.turns for entry in turn.calls]
        for start, end in parts:
            # Of the turns that it never got to, a rerun that was halted says nothing.
            reached = min(end, last + 1) if today.is_halted or today.failure else end
            then, now = self._made(recorded.turns, start, reached), self._made(today.turns, start, end)
            dropped = [(at, entry) for at, entry in then if not is_among(entry, [e for _, e in now])]
            here = [entry for turn in recorded.turns[start:end] for entry in turn.calls]
            for at, entry in now:
                if is_among(entry, expected) and not is_among(entry, here):
                    yield self._call_change(at, None, entry)
            if today.refused and start <= last < end:
                yield from self._refused(last, [entry for _, entry in dropped])
            elif not (today.failure and start <= last < end):
                yield from (self._call_change(at, entry, None) for at, entry in dropped)

    def _made(self, turns: Sequence[Turn], start: int, end: int) -> list[tuple[int, Entry]]:
        calls = ((at, entry) for at, turn in enumerate(turns[start:end], start) for entry in turn.calls)
        return [(at, entry) for at, entry in calls if entry.name not in self._live_tools]

    def _refused(self, at: int, dropped: list[Entry]) -> Iterator[Change]:
        """Each call that ended the rerun, against the recorded one whose place it takes."""
        recorded, refused = self._recorded, self._today.refused
        calls = [entry for turn in recorded.turns for entry in turn.calls]
        if recorded.is_open and at == len(recorded.turns) - 1 and self._parted is None:
            is_stuck = any(entry.outcome is None for entry in recorded.turns[at].calls)
            if not dropped and not is_stuck:
                return  # the record was cut off before it got so far
        spare = [*dropped, *(e for e in calls if is_among(e, recorded.held) and not is_among(e, dropped))]
        namesakes = [_pop(spare, call, by_name=True) for call in refused]
        spare = [entry for entry in spare if is_among(entry, dropped)]
        for call, entry in zip(refused, namesakes, strict=True):
            yield self._call_change(at, entry or _pop(spare, call, by_name=False), call)

    def _call_change(self, at: int, before: Entry | None, after: Call | Entry | None) -> Change:
        call = after or before
        assert call is not None
        if after is None:
            cause = f"no longer calls {call.name}"
        elif call.kind == "input":
            cause = "is asked for an answer that the record does not hold"
        elif before is None:
            cause = f"makes a new call of {call.name}"
        elif before.name != after.name:
            cause = f"calls {after.name} in place of {before.name}"
        else:
            cause = f"calls {call.name} with other arguments{_differing(before.input, after.input)}"
        then, now = (_call_text(each) if each else None for each in (before, after))
        return Change("call", self._first + at, call.actor, then, now, f"{call.actor} {cause}")

    def _ending(self) -> Iterator[Change]:
        recorded, today = self._recorded, self._today
        played = len(today.turns)
        at = min(played, len(recorded.turns))
        if played > at and self._parted is None:
            before, after = _ends(recorded), f"goes on with {', '.join(today.turns[at].speakers)}"
        elif today.is_halted or self._ends_alike():
            return
        else:
            rest = recorded.turns[played:]
            before = f"goes on with {', '.join(rest[0].speakers)}" if rest else _ends(recorded)
            after = _ends(today)
        cause = _masked(f"the run {after}, but in the record it {before}")
        yield Change("ending", self._first + max(at - 1, 0), "the team", before, after, cause)

    def _ends_alike(self) -> bool:
        recorded, today = self._recorded, self._today
        if len(recorded.turns) != len(today.turns) and self._parted is None:
            return False
        if today.failure or recorded.failure:
            return bool(today.failure and recorded.failure)
        if recorded.stop and today.stop:
            return recorded.is_plain or _is_same_stop(recorded.stop, today.stop)
        return recorded.is_open or recorded.stop is today.stop


def _pop(entries: list[Entry], call: Call, *, by_name: bool) -> Entry | None:
    for index, entry in enumerate(entries):
        if entry.actor == call.actor and (entry.name == call.name or not by_name):
            return entries.pop(index)
    return None


def _call_text(call: Call | Entry) -> str:
    if call.kind == "input":
        return "is asked for input"
    declined = ", declined" if isinstance(call, Entry) and call.approved is False else ""
    return f"{call.name}({json.dumps(call.input, ensure_ascii=False, default=str)}){declined}"


def _differing(before: object, after: object) -> str:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return ""
    return (
        f": {', '.join(sorted(key for key in before | after if before.get(key, ...) != after.get(key, ...)))}"
    )


def _ends(round: Round) -> str:
    if round.failure:
        return f"fails ({round.failure})"
    return f"stops ({round.stop.reason})" if round.stop else "goes on"


def _is_same_stop(recorded: Stop, today: Stop) -> bool:
    """A policy's reason may be a model's words, and a condition's may count tokens."""
    return recorded.kind == today.kind == "policy" or _masked(recorded.reason) == _masked(today.reason)


def _masked(text: str) -> str:
    return re.sub(r"\b\d+\b", "N", text)


def _words(messages: Sequence[object], source: str) -> str:
    said = (each for each in messages if isinstance(each, BaseChatMessage) and each.source == source)
    return "\n\n".join(each.to_text() for each in said)


async def _agrees(judge: Judge, before: str, after: str) -> bool:
    verdict = await call_function(partial(judge, before, after))
    if not isinstance(verdict, bool):
        raise TypeError(f"A judge returns True if two texts agree, and otherwise False, not {verdict!r:.80}")
    return verdict

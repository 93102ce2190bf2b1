"""When a scheduled message is due."""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from ._ids import AgentId

MAX_NAME_LENGTH = 200
SCHEDULE, TIMER = "schedule:", "timer:"
"""How the names of timers begin, which `schedule` and `send_later` set."""

Span = timedelta | float

_CRON_NAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Clock:
    """The time by which a runtime's timers are due. A test may move it."""

    __slots__ = ("offset", "target")

    def __init__(self) -> None:
        self.offset = 0.0
        self.target = 0.0
        """The offset to which it is being moved."""

    def now(self) -> float:
        return time.time() + self.offset

    def horizon(self) -> float:
        """After which a recurring schedule is next due. So it fires once in a jump, as a missed one does."""
        return time.time() + max(self.offset, self.target)


class When(NamedTuple):
    """The next time, in seconds since 1970, and the rule for those after it."""

    due: float
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None
    start: str | None = None
    """The `after` or `at` that came with `every`. It is part of the rule, and `due` soon forgets it."""

    @classmethod
    def given(
        cls,
        now: float,
        after: Span | None,
        at: datetime | None,
        every: Span | None,
        cron: str | None,
        timezone: str | None,
    ) -> Self:
        """Check the arguments of `schedule`."""
        named = {"after": after, "at": at, "every": every, "cron": cron}
        chosen = [name for name, value in named.items() if value is not None]
        if len(chosen) != 1 and chosen not in (["after", "every"], ["at", "every"]):
            raise ValueError("A schedule takes one of after, at, every and cron, or every with after or at")
        if timezone is not None and cron is None:
            raise ValueError("A timezone goes with cron only")
        if cron is not None:
            if (due := _next_cron(cron, timezone, now)) is None:
                raise ValueError(f"The cron expression {cron!r} never comes due")
            return cls(due, None, cron, timezone)
        period = None if every is None else seconds_of("every", every)
        if period == 0:
            raise ValueError("every must be more than 0 seconds")
        if after is not None:
            delay = seconds_of("after", after)
            return cls(now + delay, period, start=f"after {delay}" if period else None)
        if at is None:
            return cls(now + (period or 0), period)
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise ValueError(f"at must be a datetime with a timezone, not {at!r}")
        return cls(max(at.timestamp(), 1.0), period, start=f"at {at.timestamp()}" if period else None)

    @property
    def recurs(self) -> bool:
        return self.every is not None or self.cron is not None

    def recurs_as(self, other: "When | None") -> bool:
        return self.recurs and other is not None and self[1:] == other[1:]

    def next(self, now: float) -> Self | None:
        """The first time after this one that is still to come. So misses do not add up."""
        now = max(now, self.due)
        if self.every is not None:
            return self._replace(due=self.due + ((now - self.due) // self.every + 1) * self.every)
        due = None if self.cron is None else _next_cron(self.cron, self.timezone, now)
        return None if due is None else self._replace(due=due)


def is_same_message(one: Any, other: Any) -> bool:
    with suppress(Exception):  # an array, say, has no plain answer
        return one is other or (type(one) is type(other) and bool(one == other))
    return False


def seconds_of(name: str, span: Span) -> float:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a timedelta or a number of seconds from 0 up, not {span!r}")
    return float(seconds)


def check_seconds(**settings: float) -> None:
    for name, seconds in settings.items():
        if not seconds >= 0:
            raise ValueError(f"{name} must be 0 or more, not {seconds!r}")


def check_schedule(name: str, recipient: AgentId) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(
            f"A schedule's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
        )
    if not isinstance(recipient, AgentId):
        raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")


def _next_cron(expression: str, timezone: str | None, now: float) -> float | None:
    from zoneinfo import ZoneInfo

    from cronsim import CronSim, CronSimError

    try:
        zone = UTC if timezone is None else ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"There is no timezone {timezone!r}") from None
    fields = _CRON_NAMES.get(expression.strip().lower(), expression)
    try:
        times = (each.timestamp() for each in CronSim(fields, datetime.fromtimestamp(now, zone)))
        return next((due for due in times if due > now), None)  # an hour comes twice when clocks go back
    except CronSimError as error:
        raise ValueError(f"The cron expression {expression!r} is not valid: {error}") from None

"""Waiting for a person, or for a signal."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

AskKind = Literal["input", "approval", "outcome", "signal", "reply"]


class Suspended(BaseException):
    """Unwinds a turn that must wait for a person. Clean up if you must, but let it pass."""


@dataclass(frozen=True, slots=True)
class Ask:
    """A question that an actor or a conversation waits on.

    `input` takes text. `approval` takes True, False or an `Approval`. `outcome` is about a call whose result
    is not known: it takes that result as text, True if the call took effect, or False to run it again.
    `signal` takes no answer, and ends when the `signal` that it names comes or, for a `sleep`, when it
    expires. An actor's `reply` takes none either, and ends when the actor that it has called replies.
    """

    id: str
    kind: AskKind
    prompt: str
    actor: str
    tool: str | None = None
    arguments: Mapping[str, Any] | None = field(default=None, hash=False)
    signal: str | None = None
    expires: datetime | None = None


@dataclass(frozen=True, slots=True)
class Approval:
    """An answer to an `approval` ask. The model hears the `reason`, and `arguments` replace the call's."""

    approved: bool
    _: KW_ONLY
    by: str | None = None
    reason: str | None = None
    arguments: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.approved, bool):
            raise TypeError(f"approved is True or False, not {self.approved!r}")
        if not (isinstance(self.by, str | None) and isinstance(self.reason, str | None)):
            raise TypeError("An approval's by and reason are text")
        if not isinstance(self.arguments, Mapping | None):
            raise TypeError(f"An approval's arguments are a mapping, not {type(self.arguments).__name__}")

    def __bool__(self) -> bool:
        return self.approved

    @classmethod
    def from_record(cls, ask: Mapping[str, Any]) -> Self:
        """Of an ask's record that has its answer."""
        return cls(ask["answer"], **ask.get("approval", {}))


@dataclass(frozen=True, slots=True)
class Answered:
    """An ask and what came of it. An approval's `answer` is an `Approval`."""

    turn: int
    ask: Ask
    answer: Any
    at: datetime
    expired: bool = False


def seconds(span: float | timedelta | None, name: str) -> float | None:
    length = span.total_seconds() if isinstance(span, timedelta) else span
    if length is not None and not 0 <= length < 1e10:
        raise ValueError(f"{name} is a time span from 0 up, or None, not {span!r}")
    return length


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)

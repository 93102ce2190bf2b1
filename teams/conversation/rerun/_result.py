"""What a rerun gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from greenroom.agents.messages import AnyMessage
from greenroom.agents.models import RequestUsage
from greenroom.state import Recording

from .._result import Change


class TurnPair(NamedTuple):
    """The dumps of a turn's messages, on record and today. A task counts with the turn before it."""

    turn: int
    before: list[Mapping[str, Any]]
    after: list[Mapping[str, Any]]
    is_task: bool = False

    @property
    def is_reworded(self) -> bool:
        """Whether the turn was taken both times, with other words."""
        then, now = (
            [each["content"] for each in side if "content" in each and not each["type"].endswith("Event")]
            for side in (self.before, self.after)
        )
        return bool(then and now and then != now)


@dataclass(frozen=True, slots=True)
class RerunResult:
    changes: list[Change]
    messages: list[AnyMessage]
    """The new transcript, with the turns that were not played again."""
    pairs: list[TurnPair]
    """The two transcripts side by side."""
    stop_reason: str | None
    turns: int
    """How many were played live, counting one that a call ended."""
    usage: RequestUsage
    """The tokens and cost of today's calls."""
    recording: Recording
    """For `Store.add` or `export`. It can be viewed, and holds no state from which to carry on."""
    unchecked: list[str] = field(default_factory=list)
    """Those whose calls a plain state does not hold, so that their saved messages stood in for them."""

    @property
    def same(self) -> bool:
        """Whether the speakers, calls and endings are as recorded, and any judge agrees."""
        return not self.changes

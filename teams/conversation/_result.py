"""What a replay gives."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from greenroom.agents import TaskResult


@dataclass(frozen=True, slots=True)
class Change:
    """One way in which today's team departs from a record. `turn` is counted as in the record."""

    kind: Literal["speaker", "call", "ending", "wording", "model", "divergence"]
    turn: int
    actor: str
    before: str | None
    after: str | None
    cause: str
    """The change without its particulars, so that it is equal wherever the same thing happened."""

    def __str__(self) -> str:
        return f"Turn {self.turn}, {self.actor}: {self.before or 'nothing'} -> {self.after or 'nothing'}"


class ReplayResult(TaskResult):
    """The messages of a replay, and how much of the record it checked."""

    turns: int = 0
    """Finished turns."""
    steps: int = 0
    """Steps that were read back, those of an open turn too."""
    open_turn: bool = False
    """Whether it went on into an open turn, as far as that is recorded."""
    model_changes: list[Change] = Field(default_factory=list)
    """Where an actor first has another model or other settings than on record."""
    unchecked: list[str] = Field(default_factory=list)
    """Those whose calls a plain state does not hold, so that their saved messages stood in for them."""

"""What a replay gives."""

from greenroom.agents import TaskResult


class ReplayResult(TaskResult):
    """The messages of a replay, and how much of the record it checked."""

    turns: int = 0
    """Finished turns."""
    steps: int = 0
    """Steps that were read back, those of an open turn too."""
    open_turn: bool = False
    """Whether it went on into an open turn, as far as that is recorded."""

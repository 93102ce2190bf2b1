"""What other layers need of this one. None of it is promised to users."""

from .journal._open_turn import OpenTurn

__all__ = ["OpenTurn"]

"""Shows a run to a person: in colour on a terminal, and as plain text anywhere else."""

from ._console import Console, print_message
from ._input import UserInputManager

__all__ = ["Console", "UserInputManager", "print_message"]

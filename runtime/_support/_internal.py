"""What other layers need of this folder. None of it is promised to users."""

from ._members import implementer

__all__ = ["implementer"]

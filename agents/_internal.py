"""What other layers need of this one. None of it is promised to users."""

from ._waits import open_ended_wait, waits_end_with

__all__ = ["open_ended_wait", "waits_end_with"]

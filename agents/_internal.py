"""What other layers need of this one. None of it is promised to users."""

from ._call_log import CallNote, is_reminder, listed, pass_up, reminder
from ._filter import unwrapped
from ._parts import Notes, Part, SharedStateError, make, parts_of, title_of
from ._waits import gives_turn_up, open_ended_wait, waits_end_with
from .models._meter import metering, unreported
from .tools._call import text_of
from .tools._errors import explain

__all__ = [
    "CallNote",
    "Notes",
    "Part",
    "SharedStateError",
    "explain",
    "gives_turn_up",
    "is_reminder",
    "listed",
    "make",
    "metering",
    "open_ended_wait",
    "parts_of",
    "pass_up",
    "reminder",
    "text_of",
    "title_of",
    "unreported",
    "unwrapped",
    "waits_end_with",
]

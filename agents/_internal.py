"""What other layers need of this one. None of it is promised to users."""

from ._call_log import CallNote, current_note, is_reminder, listed, pass_up, reminder
from ._filter import unwrapped
from ._parts import Notes, Part, SharedStateError, make, parts_of, title_of
from ._waits import gives_turn_up, open_ended_wait, waits_end_with
from .models._meter import metering, unreported
from .tools._call import note_ending

__all__ = [
    "CallNote",
    "Notes",
    "Part",
    "SharedStateError",
    "current_note",
    "gives_turn_up",
    "is_reminder",
    "listed",
    "make",
    "metering",
    "note_ending",
    "open_ended_wait",
    "parts_of",
    "pass_up",
    "reminder",
    "title_of",
    "unreported",
    "unwrapped",
    "waits_end_with",
]

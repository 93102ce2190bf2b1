"""What `teams.conversation` needs of the journal. None of it is promised to users."""

from ._answers import answer_fields
from ._dry_run import DryRun
from ._log import host_type, team_of
from ._open_turn import OpenTurn
from ._playback import WindUp
from ._requests import REQUEST, request_of
from ._rerun import RerunJournal
from ._writer import checked_about, checked_signal

__all__ = [
    "REQUEST",
    "DryRun",
    "OpenTurn",
    "RerunJournal",
    "WindUp",
    "answer_fields",
    "checked_about",
    "checked_signal",
    "host_type",
    "request_of",
    "team_of",
]

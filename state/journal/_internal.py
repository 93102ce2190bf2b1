"""What other layers need of the journal. None of it is promised to users."""

from .._inbox import (
    WAKE,
    Hosting,
    Item,
    conversation_address,
    inbox_type,
    items_in,
    queued_among,
    tasks_among,
    team_of,
    wake_mail,
)
from .._requests import REQUEST, request_of
from ..legacy._steps import index_by_content
from ..steps._signals import checked_signal
from ._answers import answer_fields
from ._head import TurnRecord
from ._open_turn import OpenTurn
from ._playback import DryRun, WindUp
from ._rerun import RerunJournal
from ._timeline import Failure, Section, Timeline, failures_of, prompt_of
from ._writer import checked_about, checked_labels

__all__ = [
    "REQUEST",
    "WAKE",
    "DryRun",
    "Failure",
    "Hosting",
    "Item",
    "OpenTurn",
    "RerunJournal",
    "Section",
    "Timeline",
    "TurnRecord",
    "WindUp",
    "answer_fields",
    "checked_about",
    "checked_labels",
    "checked_signal",
    "conversation_address",
    "failures_of",
    "inbox_type",
    "index_by_content",
    "items_in",
    "prompt_of",
    "queued_among",
    "request_of",
    "tasks_among",
    "team_of",
    "wake_mail",
]

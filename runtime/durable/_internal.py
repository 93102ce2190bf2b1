"""What a store needs to keep durable actors. None of it is promised to users."""

from .._schedules import SCHEDULE
from ..serialization._codec import payload_of, type_name_of
from ._history import DEAD, MessageHistory
from ._ledger import Commit, Look, Mail, MailChange, StepHost, Wait
from ._letters import Letter, address_of, id_at, subject_token
from ._mail import Stored, waiting
from ._records import CANCELLED, Receipt, decode_error, load_dead

__all__ = [
    "CANCELLED",
    "DEAD",
    "SCHEDULE",
    "Commit",
    "Letter",
    "Look",
    "Mail",
    "MailChange",
    "MessageHistory",
    "Receipt",
    "StepHost",
    "Stored",
    "Wait",
    "address_of",
    "decode_error",
    "id_at",
    "load_dead",
    "payload_of",
    "subject_token",
    "type_name_of",
    "waiting",
]

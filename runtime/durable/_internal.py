"""What a store and a host need of the engine. None of it is promised to users."""

from .._schedules import SCHEDULE
from .._support._future import Future
from ..local._parts import RuntimeParts
from ..local._sender import Phase
from ..serialization._codec import payload_of, type_name_of
from ._attempt import Outbox
from ._crashes import Crashes
from ._driver import Driver
from ._engine import Engine
from ._history import DEAD, MessageHistory, Parts, failure_part
from ._letters import CONVERSATION, Letter, address_of, derived_id, id_at, new_id, subject_token
from ._mail import Stored, waiting
from ._records import CANCELLED, Receipt, decode_error, encode_error, load_dead, result_of
from ._requests import GONE
from ._storage import (
    AT_ONCE,
    EVERYONE,
    PAGE,
    PARKED,
    URGENT,
    Acquired,
    Append,
    Channel,
    Commit,
    Due,
    Inbox,
    Lease,
    LeaseLost,
    Look,
    Mail,
    MailChange,
    News,
    StepHost,
    Wait,
)
from ._topics import Subscriber

__all__ = [
    "AT_ONCE",
    "CANCELLED",
    "CONVERSATION",
    "DEAD",
    "EVERYONE",
    "GONE",
    "PAGE",
    "PARKED",
    "SCHEDULE",
    "URGENT",
    "Acquired",
    "Append",
    "Channel",
    "Commit",
    "Crashes",
    "Driver",
    "Due",
    "Engine",
    "Future",
    "Inbox",
    "Lease",
    "LeaseLost",
    "Letter",
    "Look",
    "Mail",
    "MailChange",
    "MessageHistory",
    "News",
    "Outbox",
    "Parts",
    "Phase",
    "Receipt",
    "RuntimeParts",
    "StepHost",
    "Stored",
    "Subscriber",
    "Wait",
    "address_of",
    "decode_error",
    "derived_id",
    "encode_error",
    "failure_part",
    "id_at",
    "load_dead",
    "new_id",
    "payload_of",
    "result_of",
    "subject_token",
    "type_name_of",
    "waiting",
]

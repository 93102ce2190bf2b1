"""What a store and a host need of the engine. None of it is promised to users."""

from .._schedules import SCHEDULE
from .._support._future import Future
from ..local._parts import RuntimeParts
from ..local._sender import Phase
from ..serialization._codec import decode_value, payload_of, type_name_of
from ._attempt import Attempt, Delivery, Handler, Outbox
from ._calls import Calls
from ._crash_test import crash_at
from ._crashes import Crashes
from ._driver import Driver
from ._engine import Engine
from ._history import DEAD, GIVEN_UP, MessageHistory, Parts, failure_part, soft_cancel_part, status_part
from ._letters import CONVERSATION, OWN, SIGNAL, Letter, address_of, derived_id, id_at, new_id, subject_token
from ._mail import Stored, waiting
from ._pauses import ASKING, DIVERGED, FAILED, MARKER, PAUSED, Marker, Pause, Signal, news, reply_news
from ._records import CANCELLED, GONE, Receipt, decode_error, encode_error, load_dead, result_of
from ._storage import (
    AT_ONCE,
    EVERYONE,
    PAGE,
    PARKED,
    STARTED,
    URGENT,
    Acquired,
    Append,
    Channel,
    Commands,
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
    "ASKING",
    "AT_ONCE",
    "CANCELLED",
    "CONVERSATION",
    "DEAD",
    "DIVERGED",
    "EVERYONE",
    "FAILED",
    "GIVEN_UP",
    "GONE",
    "MARKER",
    "OWN",
    "PAGE",
    "PARKED",
    "PAUSED",
    "SCHEDULE",
    "SIGNAL",
    "STARTED",
    "URGENT",
    "Acquired",
    "Append",
    "Attempt",
    "Calls",
    "Channel",
    "Commands",
    "Commit",
    "Crashes",
    "Delivery",
    "Driver",
    "Due",
    "Engine",
    "Future",
    "Handler",
    "Inbox",
    "Lease",
    "LeaseLost",
    "Letter",
    "Look",
    "Mail",
    "MailChange",
    "Marker",
    "MessageHistory",
    "News",
    "Outbox",
    "Parts",
    "Pause",
    "Phase",
    "Receipt",
    "RuntimeParts",
    "Signal",
    "StepHost",
    "Stored",
    "Subscriber",
    "Wait",
    "address_of",
    "crash_at",
    "decode_error",
    "decode_value",
    "derived_id",
    "encode_error",
    "failure_part",
    "id_at",
    "load_dead",
    "new_id",
    "news",
    "payload_of",
    "reply_news",
    "result_of",
    "soft_cancel_part",
    "status_part",
    "subject_token",
    "type_name_of",
    "waiting",
]

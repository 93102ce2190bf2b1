"""What a store and a host need of the engine. None of it is promised to users."""

from typing import TYPE_CHECKING

from .._schedules import SCHEDULE
from .._support._future import Future
from .._support._lazy import load_on_use
from ..serialization._codec import decode_value, payload_of, type_name_of
from ._crashes import Crashes, Suspects
from ._history import DEAD, GIVEN_UP, MessageHistory, Parts, failure_part, soft_cancel_part, status_part
from ._labels import NO_VALUE, Index, Labels, label_of, labels_of
from ._letters import CONVERSATION, OWN, SIGNAL, Letter, address_of, derived_id, id_at, new_id, subject_token
from ._mail import Stored, waiting
from ._pauses import (
    ASKING,
    DIVERGED,
    FAILED,
    MARKER,
    PAUSED,
    RETRYING,
    Marker,
    Pause,
    Signal,
    news,
    reply_news,
    retry_news,
)
from ._records import (
    CANCELLED,
    DAMAGE,
    DAMAGED,
    GONE,
    Receipt,
    decode_error,
    encode_error,
    load_dead,
    result_of,
)
from ._storage import (
    AT_ONCE,
    EVERYONE,
    FIRST,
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
    HostHint,
    Inbox,
    Lease,
    LeaseLost,
    Look,
    Mail,
    MailChange,
    StepHost,
    Wait,
)

if TYPE_CHECKING:
    from ..local._parts import RuntimeParts
    from ..local._sender import Phase
    from ._attempt import Attempt, Handler, Outbox
    from ._calls import Calls
    from ._crash_test import crash_at
    from ._delivery import Delivery
    from ._driver import Driver
    from ._engine import Engine
    from ._hosted import HostedTeam
    from ._topics import Subscriber
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        "..local._sender",
        "..local._parts",
        "._delivery",
        "._attempt",
        "._topics",
        "._driver",
        "._hosted",
        "._calls",
        "._engine",
        "._crash_test",
    )

__all__ = [
    "ASKING",
    "AT_ONCE",
    "CANCELLED",
    "CONVERSATION",
    "DAMAGE",
    "DAMAGED",
    "DEAD",
    "DIVERGED",
    "EVERYONE",
    "FAILED",
    "FIRST",
    "GIVEN_UP",
    "GONE",
    "MARKER",
    "NO_VALUE",
    "OWN",
    "PAGE",
    "PARKED",
    "PAUSED",
    "RETRYING",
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
    "HostHint",
    "HostedTeam",
    "Inbox",
    "Index",
    "Labels",
    "Lease",
    "LeaseLost",
    "Letter",
    "Look",
    "Mail",
    "MailChange",
    "Marker",
    "MessageHistory",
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
    "Suspects",
    "Wait",
    "address_of",
    "crash_at",
    "decode_error",
    "decode_value",
    "derived_id",
    "encode_error",
    "failure_part",
    "id_at",
    "label_of",
    "labels_of",
    "load_dead",
    "new_id",
    "news",
    "payload_of",
    "reply_news",
    "result_of",
    "retry_news",
    "soft_cancel_part",
    "status_part",
    "subject_token",
    "type_name_of",
    "waiting",
]

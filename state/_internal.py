"""What other layers need of this one. None of it is promised to users."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._compare import gist
from ._context import REMOTE_AGENT, Setting, in_context, is_hosted
from ._edit import LEFT_OUT
from ._errors import has_unknown_outcome, note_outcome
from ._patch import diff
from ._patience import patient_reads
from ._snapshot import Sealable, load_snapshot, takes_snapshots
from ._stamps import message_bits, message_key, message_time
from .components._trust import may_borrow_secrets, need_trust
from .steps._ask import seconds
from .steps._doubt import ask_outcome
from .steps._functions import as_effect, as_step, begin_call, begin_lookup, lookup, record
from .steps._index import StepIndex, digest
from .steps._limit import Claim, GiveBack, checked_limit, take_in_process, take_share
from .steps._log import EFFECTS, Call, Entry, Record, StepLog, ancestors
from .steps._options import StepOptions
from .steps._queue import CallQueue
from .steps._read_back import reply_listeners, report_replies
from .steps._recorder import Policy
from .steps._signals import READING, as_first_read, recorded_reading
from .steps._spent import time_on_record
from .steps._values import UNNAMED, describe, prompt_summary

if TYPE_CHECKING:
    from ._edit import edit_message, edit_state
    from .components._code import read_function, write_function
    from .components._names import find, name_of
    from .components._secrets import without_secrets
    from .components._signature import Constructor
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        "._edit",
        ".components._secrets",
        ".components._names",
        ".components._code",
        ".components._signature",
    )

__all__ = [
    "EFFECTS",
    "LEFT_OUT",
    "READING",
    "REMOTE_AGENT",
    "UNNAMED",
    "Call",
    "CallQueue",
    "Claim",
    "Constructor",
    "Entry",
    "GiveBack",
    "Policy",
    "Record",
    "Sealable",
    "Setting",
    "StepIndex",
    "StepLog",
    "StepOptions",
    "ancestors",
    "as_effect",
    "as_first_read",
    "as_step",
    "ask_outcome",
    "begin_call",
    "begin_lookup",
    "checked_limit",
    "describe",
    "diff",
    "digest",
    "edit_message",
    "edit_state",
    "find",
    "gist",
    "has_unknown_outcome",
    "in_context",
    "is_hosted",
    "load_snapshot",
    "lookup",
    "may_borrow_secrets",
    "message_bits",
    "message_key",
    "message_time",
    "name_of",
    "need_trust",
    "note_outcome",
    "patient_reads",
    "prompt_summary",
    "read_function",
    "record",
    "recorded_reading",
    "reply_listeners",
    "report_replies",
    "seconds",
    "take_in_process",
    "take_share",
    "takes_snapshots",
    "time_on_record",
    "without_secrets",
    "write_function",
]

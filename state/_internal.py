"""What other layers need of this one. None of it is promised to users."""

from ._context import Setting, in_context, is_hosted
from ._edit import edit_message, edit_state
from ._patch import diff
from .components._code import read_function, write_function
from .components._names import find, name_of
from .components._secrets import without_secrets
from .components._signature import Constructor
from .components._trust import may_borrow_secrets, need_trust
from .steps._ask import seconds
from .steps._claims import digest
from .steps._log import EFFECTS, Entry, Record, StepLog, ancestors
from .steps._recorder import Call
from .steps._step import as_effect, lookup, record, reply_listeners
from .steps._values import describe

__all__ = [
    "EFFECTS",
    "Call",
    "Constructor",
    "Entry",
    "Record",
    "Setting",
    "StepLog",
    "ancestors",
    "as_effect",
    "describe",
    "diff",
    "digest",
    "edit_message",
    "edit_state",
    "find",
    "in_context",
    "is_hosted",
    "lookup",
    "may_borrow_secrets",
    "name_of",
    "need_trust",
    "read_function",
    "record",
    "reply_listeners",
    "seconds",
    "without_secrets",
    "write_function",
]

"""What other layers need of this one. None of it is promised to users."""

from .components._code import read_function, write_function
from .components._names import find, name_of
from .components._secrets import without_secrets
from .components._signature import Constructor
from .components._trust import may_borrow_secrets, need_trust
from .journal._open_turn import OpenTurn

__all__ = [
    "Constructor",
    "OpenTurn",
    "find",
    "may_borrow_secrets",
    "name_of",
    "need_trust",
    "read_function",
    "without_secrets",
    "write_function",
]

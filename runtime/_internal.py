"""What other layers need of this one. None of it is promised to users."""

from ._support._logging import logger
from ._support._members import implementer
from ._turns import EffectKey, Outgoing, current_scope, outside_turn, turn_local
from .serialization._codec import decode_value, encode_value
from .serialization._exceptions import dump_error, load_error, plain_error

__all__ = [
    "EffectKey",
    "Outgoing",
    "current_scope",
    "decode_value",
    "dump_error",
    "encode_value",
    "implementer",
    "load_error",
    "logger",
    "outside_turn",
    "plain_error",
    "turn_local",
]

"""What other layers need of this one. None of it is promised to users."""

from ._context import watch_cancellation
from ._errors import OtherCodeError, error_of_exit, exit_as_error
from ._metrics import Reading, find_metrics, gauge_sources
from ._retries import jittered
from ._signatures import enclosing_locals
from ._state_edits import Change, StateEdit, agents_aside, with_changes
from ._support._event_loop import (
    NO_WAIT,
    Wakeup,
    callback_context,
    cancel_scope,
    cancellation,
    current_loop,
    current_task,
    excuse_task,
    is_being_cancelled,
    is_cancellation,
    let_others_run,
    new_wakeup,
    next_timer,
)
from ._support._future import DONE, Future
from ._support._logging import logger
from ._support._members import implementer
from ._tracing import current_tracer, gen_ai_attributes, mark_failed
from ._turns import (
    CalleeWaits,
    EffectKey,
    Outgoing,
    Timer,
    WaitingKey,
    current_scope,
    outside_turn,
    turn_local,
)
from .serialization._classes import hints_of, is_model
from .serialization._codec import decode_value, encode_value, msgpack_serializers
from .serialization._exceptions import dump_error, load_error, plain_error
from .serialization._packing import LEAVES, join_packed, list_header, pack_plain, unpack_plain
from .serialization._sealed import HOW_TO_EDIT, SealedList
from .serialization._values import (
    TAG,
    UnknownShapeError,
    adapter_for,
    canonical,
    from_data,
    identity,
    to_data,
    unpack_to_show,
    without_classes,
)

__all__ = [
    "DONE",
    "HOW_TO_EDIT",
    "LEAVES",
    "NO_WAIT",
    "TAG",
    "CalleeWaits",
    "Change",
    "EffectKey",
    "Future",
    "OtherCodeError",
    "Outgoing",
    "Reading",
    "SealedList",
    "StateEdit",
    "Timer",
    "UnknownShapeError",
    "WaitingKey",
    "Wakeup",
    "adapter_for",
    "agents_aside",
    "callback_context",
    "cancel_scope",
    "cancellation",
    "canonical",
    "current_loop",
    "current_scope",
    "current_task",
    "current_tracer",
    "decode_value",
    "dump_error",
    "enclosing_locals",
    "encode_value",
    "error_of_exit",
    "excuse_task",
    "exit_as_error",
    "find_metrics",
    "from_data",
    "gauge_sources",
    "gen_ai_attributes",
    "hints_of",
    "identity",
    "implementer",
    "is_being_cancelled",
    "is_cancellation",
    "is_model",
    "jittered",
    "join_packed",
    "let_others_run",
    "list_header",
    "load_error",
    "logger",
    "mark_failed",
    "msgpack_serializers",
    "new_wakeup",
    "next_timer",
    "outside_turn",
    "pack_plain",
    "plain_error",
    "to_data",
    "turn_local",
    "unpack_plain",
    "unpack_to_show",
    "watch_cancellation",
    "with_changes",
    "without_classes",
]

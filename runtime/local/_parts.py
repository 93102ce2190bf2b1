"""The parts of a local runtime that its durable half works with."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._ids import AgentId
from .._schedules import Clock, When
from .._subscriptions import SubscriptionIndex
from ..serialization._codec import Codec
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._sender import Sender


class RuntimeParts(NamedTuple):
    codec: Codec
    clock: Clock
    actors: Actors
    dispatcher: Dispatcher
    sender: Sender
    subscriptions: SubscriptionIndex
    set_timer: Callable[[str, AgentId, Any, AgentId | None, When | None], None]
    """Sets or removes one that is kept in memory."""

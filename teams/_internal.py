"""What the command and the service need of this layer. None of it is promised to users."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple, Self

from ._chart import Chart, chart_of, next_speakers
from .conversation._handoff import as_reply
from .conversation._redeploy import Upgrade
from .conversation._saved_thread import members
from .host._events import CURSOR, Event, Token
from .host._exchanges import Exchange, Exchanges
from .host._factories import Factories, Factory, call_factory, needs_context
from .host._host import NOBODY, TeamHost, request_id
from .host._inbox import IfBusy
from .host._readings import Readings
from .host._runner import Services

__all__ = [
    "CURSOR",
    "NOBODY",
    "Chart",
    "Exchange",
    "Exchanges",
    "Factories",
    "Factory",
    "HostParts",
    "IfBusy",
    "Token",
    "Upgrade",
    "as_reply",
    "call_factory",
    "chart_of",
    "members",
    "needs_context",
    "next_speakers",
    "request_id",
]


class HostParts(NamedTuple):
    factories: Factories
    readings: Readings
    services: Services
    is_running: Callable[[str], bool]
    batches: Callable[[str, str, bool], Awaitable[AsyncGenerator[list[Event], None]]]

    @classmethod
    def of(cls, host: TeamHost) -> Self:
        return cls(host._factories, host._readings, host._services, host._is_running, host._batches)

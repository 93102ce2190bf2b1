"""What all the durable actors of one runtime share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio

from .._ids import AgentId, TopicId
from .._schedules import Clock, When
from .._traffic import Traffic
from ..serialization._codec import Codec
from ._history import MessageHistory
from ._ledger import Ledger, MailChange
from ._letters import Letter


@dataclass(slots=True)
class Outbox:
    letters: dict[str, Letter] = field(default_factory=dict)
    timers: dict[tuple[str, str], MailChange] = field(default_factory=dict)
    actions: list[Callable[[], object]] = field(default_factory=list)
    """What happens in this process only, just after the commit."""

    def extend(self, other: Outbox) -> None:
        self.letters |= other.letters
        self.timers |= other.timers
        self.actions += other.actions


class Transport(Protocol):
    """The way that a runtime's mail travels."""

    mail_is_in_store: bool
    """If not, the transport keeps each letter until it is handled, and carries the publishes of receipts."""

    async def hold_publish(
        self,
        outbox: Outbox,
        message: Any,
        topic: TopicId,
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> None:
        """Put what a handler publishes in its outbox."""

    def timer_in_memory(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> Callable[[], object] | None:
        """What sets the timer or, with no `when`, removes it. None if the recipient's timers are stored."""

    def notice(self, changes: Sequence[MailChange]) -> None:
        """This runtime has just stored some mail."""

    def in_background(self, work: Callable[[], Any]) -> None:
        """Run an async function in a task that closing the runtime waits for."""


@dataclass(slots=True)
class Engine:
    ledger: Ledger
    codec: Codec
    clock: Clock
    transport: Transport
    handover_timeout: float
    traffic: Traffic
    one_suspect: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(1))
    """Held by a handler that may be what kills its processes."""
    kept: dict[tuple[str, str], MessageHistory] = field(default_factory=dict)
    """By actor and letter, the records of a try that an outage kept from storing them all."""

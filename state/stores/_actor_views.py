"""A stored actor, as it is shown. None of it needs the actor's code."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from greenroom.runtime import AgentId, SerializationError
from greenroom.runtime.durable._internal import (
    CANCELLED,
    Letter,
    decode_error,
    id_at,
    payload_of,
    type_name_of,
)

from ..steps._ask import Ask


@dataclass(frozen=True, slots=True)
class StoredValue:
    """A message or a reply: the name of its type, and its fields or, for plain data, itself."""

    type: str
    data: Any


@dataclass(frozen=True, slots=True)
class ActorSummary:
    id: AgentId
    mail: int
    schedules: int
    dead_letters: int


@dataclass(frozen=True, slots=True)
class WaitingMessage:
    id: str
    message: StoredValue
    sender: AgentId | None
    started: bool


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    name: str | None
    """None for a timer of `send_later`."""
    message: StoredValue
    due: datetime
    every: timedelta | None
    cron: str | None
    timezone: str | None


@dataclass(frozen=True, slots=True)
class RecordedStep:
    kind: str
    name: str
    input: Any
    key: str | None
    """Its idempotency key, if it is an effect."""
    status: Literal["done", "failed", "unfinished"]
    result: Any
    """What it gave, as it is recorded, or the text of its error."""


@dataclass(frozen=True, slots=True)
class RecordedMessage:
    id: str
    message_id: str | None
    type: str | None
    sender: AgentId | None
    at: datetime
    status: Literal["handled", "failed", "cancelled", "unfinished"]
    reply: StoredValue | None
    error: Exception | None
    steps: list[RecordedStep]


@dataclass(frozen=True, slots=True)
class StoredDeadLetter:
    id: str
    recipient: AgentId
    sender: AgentId | None
    message: StoredValue
    error: Exception
    at: datetime
    is_parked: bool = False
    """Whether its actor takes no other message until it is retried or given up."""


@dataclass(frozen=True, slots=True)
class StoredAsk:
    actor: AgentId
    ask: Ask
    since: datetime

    @property
    def id(self) -> str:
        return self.ask.id


@dataclass(frozen=True, slots=True)
class StoredActor:
    id: AgentId
    state: Any
    """None if it has committed none."""
    mail: list[WaitingMessage]
    schedules: list[StoredSchedule]
    messages: list[RecordedMessage]
    """Those still on record, oldest first."""
    dead_letters: list[StoredDeadLetter]
    waiting: list[Ask]
    """What its handler waits for: people, signals, times and replies."""


def stored_value(body: bytes) -> StoredValue:
    """Damaged bytes are given as they are, with no type."""
    if name := type_name_of(body):
        with suppress(SerializationError):
            return StoredValue(name, payload_of(body)[1])
    return StoredValue("", body)


def stored_dead_letter(
    letter: Letter, outcome: bytes, written: float, *, is_parked: bool = False
) -> StoredDeadLetter:
    message, error = stored_value(letter.body), decode_error(outcome)
    return StoredDeadLetter(
        letter.id, id_at(letter.to), id_of(letter.sender), message, error, date_of(written), is_parked
    )


def error_of(outcome: bytes) -> Exception | None:
    return None if outcome == CANCELLED else decode_error(outcome)


def id_of(text: str | None) -> AgentId | None:
    return AgentId.from_str(text) if text else None


def date_of(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, 253_402_300_799), UTC)  # the end of the year 9999

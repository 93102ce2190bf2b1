"""A stored actor, as it is shown. None of it needs the actor's code."""

from contextlib import suppress
from dataclasses import dataclass, field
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

ActorStatus = Literal["parked", "retrying", "waiting", "running", "queued", "dead", "idle"]


@dataclass(frozen=True, slots=True)
class StoredValue:
    """A message or a reply: the name of its type, and its fields or, for plain data, itself."""

    type: str
    data: Any

    @property
    def title(self) -> str:
        """The method that it calls, or else its type."""
        return str(self.data["method"]) if self.type == "MethodCall" else self.type


@dataclass(frozen=True, slots=True)
class ActorSummary:
    """Where an actor stands, and why.

    `fields` are the indexed fields, as text. The error has the name and text that it was raised with, even
    where its class is not loaded.

    A dead letter holds up no later message, so an actor can have one and be busy too. A search for `dead` or
    `stuck` finds it all the same. A call whose caller waits in the same process is not stored until its first
    step, and its actor shows as `idle` until then.
    """

    id: AgentId
    mail: int
    schedules: int
    dead_letters: int
    """With a message that has parked it."""
    status: ActorStatus
    since: datetime | None
    fields: dict[str, str | None] = field(hash=False)
    """Its indexed fields, as text."""
    message: str | None = None
    """The id of the message that the status is about. Of several dead letters, it is the latest."""
    title: str | None = None
    """The method that this message calls, or else its type."""
    step: str | None = None
    """The step that is running, or that raised the error."""
    error: Exception | None = field(default=None, compare=False)
    waiting: list[Ask] = field(default_factory=list, hash=False)
    """What its handler waits for: people, signals, times and replies."""
    until: datetime | None = None
    """When a wait expires, or the next try is due."""
    limit: str | None = None
    """The name of the `Limit` for which a running message's step waits."""


@dataclass(frozen=True, slots=True)
class ActorCount:
    type: str
    status: ActorStatus
    actors: int
    since: datetime
    """Of the one that has had the status for longest."""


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
class RecordedWait:
    ask: Ask
    started: datetime
    ended: datetime | None
    answer: Any
    """A person's answer, or a signal's value."""
    expired: bool


@dataclass(frozen=True, slots=True)
class RecordedStep:
    kind: str
    name: str
    input: Any
    key: str | None
    """Its idempotency key, if it is an effect."""
    status: Literal["done", "failed", "cancelled", "waiting", "unfinished"]
    result: Any
    """What it gave, as it is recorded, or the text of its error."""
    error: Exception | None = field(compare=False)
    started: datetime
    ended: datetime | None
    waits: list[RecordedWait]


@dataclass(frozen=True, slots=True)
class RecordedMessage:
    id: str
    message_id: str | None
    type: str | None
    sender: AgentId | None
    at: datetime
    """Of its latest record."""
    status: Literal["handled", "failed", "cancelled", "unfinished"]
    reply: StoredValue | None
    error: Exception | None
    steps: list[RecordedStep]
    method: str | None
    """The one that it calls, if it is a typed actor's."""
    started: datetime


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
    cursor: str = field(default="", repr=False, compare=False)
    """Pass the last one as `after`, for the next page."""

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
    summary: ActorSummary | None
    """With the totals of its mail, schedules and dead letters. None if there is no such actor."""
    earlier_messages: int
    """How many more are on record than `messages` holds."""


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

"""A conversation as an address: what waits in its inbox to enter its journal."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from greenroom.runtime import pack, unpack
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    CONVERSATION,
    PARKED,
    Letter,
    Mail,
    MailChange,
    Stored,
    derived_id,
    new_id,
    waiting,
)

Verb = Literal["task", "carry_on", "answer", "signal", "cancel", "withdraw"]

WAKE = "wake:"
"""The name of the mail that has a host look at a conversation: during a run, or when something falls due."""


def team_of(label: str) -> str:
    """`greenroom run` labels a conversation with `module:factory`, and a service with the factory's name."""
    return label.rpartition(":")[2]


def conversation_address(id: str) -> str:
    return CONVERSATION + id


def inbox_type(label: str) -> str:
    """The type of a conversation's mail, by which the hosts of its team find it."""
    return CONVERSATION + team_of(label)


def wake_mail(id: str, label: str, due: float) -> MailChange:
    """It replaces an earlier one, which mail that is due at once would not."""
    address = conversation_address(id)
    return MailChange(
        address, WAKE, Mail(address, WAKE, "", max(due, 1.0), False, None, b"", inbox_type(label))
    )


class Hosting(NamedTuple):
    """The state of a conversation's address."""

    published: int
    """How many of its changes of status."""
    left_since: float | None = None
    """When a host first left it to others, since it could not build or load the team."""


@dataclass(slots=True)
class Item:
    id: str
    verb: Verb
    data: dict[str, Any] = field(default_factory=dict)
    digest: str = ""
    """Of a task, to tell a repeat from another task under the same key."""
    is_awaited: bool = False
    """Its sender waits to hear that it was taken, so it may still be refused."""
    born: float = 0.0
    """The conversation's, since an id may be deleted and used again."""

    @property
    def mark(self) -> dict[str, Any]:
        """The field by which the journal's record says that it holds this."""
        return {"request": [self.id, self.digest]}

    def is_outdated(self, changes: Sequence[tuple[str, str | None, int]]) -> bool:
        """Whether a run has ended or begun since its sender looked. One that waits or goes on has not."""
        seen = self.data.get("seen", len(changes))
        statuses = [status for status, _, _ in changes[max(seen - 1, 0) :]]
        return seen < len(changes) and (not seen or "idle" in statuses or "failed" in statuses)

    def as_letter(self, conversation: str, reply_to: str | None) -> Letter:
        body = pack([self.id, self.verb, self.data, self.digest, self.born])
        address = conversation_address(conversation)
        return Letter(derived_id(self.id), address, body, reply_to=reply_to, format=2, attempt=new_id())

    def as_mail(self, conversation: str, label: str, reply_to: str | None) -> MailChange:
        return waiting(self.as_letter(conversation, reply_to), AT_ONCE, inbox_type(label))

    @classmethod
    def load(cls, stored: Stored) -> Self:
        id, verb, data, digest, born = unpack(stored.letter.body)
        return cls(id, verb, data, digest, bool(stored.letter.reply_to) and stored.mail.due != PARKED, born)


def items_in(mail: Iterable[Mail]) -> list[Item]:
    items = []
    for each in mail:
        if each.name != WAKE:
            with suppress(ValueError):  # its holder removes what is damaged
                items.append(Item.load(Stored.load(each)))
    return items


def tasks_among(items: Sequence[Item]) -> list[Item]:
    withdrawn = {item.data["task"] for item in items if item.verb == "withdraw"}
    return [item for item in items if item.verb == "task" and item.id not in withdrawn]


def queued_among(items: Sequence[Item]) -> list[Item]:
    """The tasks that wait behind a run."""
    return [task for task in tasks_among(items) if not task.is_awaited]

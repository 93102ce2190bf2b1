"""How an actor stands still in the middle of a message, with no task, no memory and no cost to the poll.

A message is paused when its handler waits, when it is to be tried again later, or when it has failed in a way
that nothing may pass. Its letter is then parked, and a marker goes to the head of the inbox. The marker has a
type that no worker hosts, so every look at the address sees it and no poll does. A holder that sees it runs
nothing. It parks the other mail, until news ends the pause. The commit that ends the message unparks it all.

News is mail for a message that has begun: an answer, a reply or a cancel. It becomes a part of that
message's history. A signal is for whichever message waits for it next, so it stays parked until one does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgpack

from ..serialization._packing import pack_plain
from ..serialization._values import pack, unpack
from ._history import reply_part
from ._letters import OWN, Letter, dump_letters, load_letters, new_id
from ._mail import Stored, waiting
from ._storage import AT_ONCE, FIRST, PARKED, URGENT, Mail, MailChange

MARKER, ALARM = f"{OWN}pause", f"{OWN}alarm"

# The types of markers, by which they are listed.
PAUSED, ASKING, RETRYING, FAILED, DIVERGED = "?", "?ask", "?retry", "?failed", "?diverged"

WAITS = b"w"
"""In place of an outcome: the message is stored, and its caller need not stay on the line."""


class Pause(NamedTuple):
    until: float | None = None
    signals: Sequence[str] = ()
    callees: Sequence[str] = ()
    """The addresses whose replies it waits for."""
    asks: bytes = b""
    """All that it waits for, as the step layer describes it."""
    needs_person: bool = False
    error: bytes | None = None
    """With which it has failed. The actor is then parked."""
    has_diverged: bool = False
    retrying: bytes | None = None
    """The error after which the message, or one of its steps, is to be tried again."""

    @property
    def type(self) -> str:
        if self.error:
            return DIVERGED if self.has_diverged else FAILED
        return ASKING if self.needs_person else RETRYING if self.retrying else PAUSED


class Marker(NamedTuple):
    pause: Pause
    letter: Letter
    name: str
    """Of the letter in the inbox."""
    since: float

    @classmethod
    def load(cls, mail: Mail) -> Self:
        pause, letters, name, since = msgpack.unpackb(mail.data)
        return cls(Pause(*pause), load_letters(letters)[0], name, since)

    def changes(self) -> list[MailChange]:
        pause, letter, address = self.pause, self.letter, self.letter.to
        own_type = address.partition(".")[0]
        data = msgpack.packb([pause, dump_letters([letter]), self.name, self.since])
        marker = Mail(address, MARKER, letter.id, FIRST, False, None, data, pause.type)
        changes = [MailChange(address, MARKER, marker), waiting(letter, PARKED, name=self.name)]
        if pause.until is not None:
            alarm = Mail(address, ALARM, "", max(pause.until, 1.0), False, None, b"", own_type)
            changes.append(MailChange(address, ALARM, alarm))
        return changes


class Signal(NamedTuple):
    name: str
    value: Any
    at: float
    mail: Mail | None = None

    @classmethod
    def load(cls, stored: Stored) -> Self:
        name, value, at = unpack(stored.letter.body)
        return cls(name, value, at, stored.mail)

    def as_mail(self, address: str, id: str | None) -> MailChange:
        return waiting(Letter(id or new_id(), address, pack(list(self[:3])), "signal", format=2), URGENT)


def news(address: str, letter: str, part: str, data: bytes = b"") -> MailChange:
    """A part for the history of a letter, unless it has that already. It ends the letter's pause."""
    return waiting(Letter(letter, address, data, "news", part, format=2), URGENT)


def retry_news(address: str, letter: str) -> MailChange:
    return news(address, letter, f"retry/{new_id()}")


def reply_news(letter: Letter, now: float, outcome: bytes) -> MailChange:
    """For the handler that waits for this letter's reply."""
    assert letter.waiter is not None
    return news(*letter.waiter, reply_part(letter.id + letter.attempt), pack_plain([now, outcome]))


def parked(stored: Stored, letter: Letter | None = None) -> MailChange:
    return _moved(stored, letter or stored.letter, PARKED)


def unparked(stored: Stored) -> MailChange:
    return _moved(stored, stored.letter, stored.when.due if stored.when else AT_ONCE)


def _moved(stored: Stored, letter: Letter, due: float) -> MailChange:
    """It keeps its number, and so its place."""
    mail = stored.mail
    data = mail.data if letter is stored.letter else msgpack.packb([dump_letters([letter]), stored.when])
    return MailChange(mail.address, mail.name, mail._replace(due=due, data=data), mail.letter)

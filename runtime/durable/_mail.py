"""Letters that wait in an inbox: mail, timers, and those that are half handled."""

from typing import Any, NamedTuple, Self

import msgpack

from .._errors import SerializationError
from .._ids import AgentId
from .._schedules import When
from ..serialization._codec import Codec, encode_value, type_name_of
from ._letters import Letter, address_of, derived_id, dump_letters, load_letters, sender_address, text_of
from ._storage import AT_ONCE, STARTED, Mail, MailChange


class Stored(NamedTuple):
    """Mail, decoded."""

    mail: Mail
    letter: Letter
    when: When | None
    """Only a timer has this. It waits under its own name, and all other mail under its letter's."""

    @classmethod
    def load(cls, mail: Mail) -> Self:
        """Damaged mail gives a letter that can't be decoded, and so fails alone."""
        try:
            letters, when = msgpack.unpackb(mail.data)
            return cls(mail, load_letters(letters)[0], when and When(*when))
        except (SerializationError, ValueError, TypeError, IndexError):
            return cls(mail, Letter(mail.letter, mail.address, b"?" + mail.data, format=2), None)

    @property
    def stored_type_name(self) -> str | None:
        return type_name_of(self.letter.body)

    def taken(self, now: float) -> MailChange:
        """Remove it or, if it recurs, move it on."""
        mail = self.mail
        if when := self.when and self.when.next(now):
            letter = self.letter._replace(id=derived_id(self.letter.id, "next"))
            return timer(mail.name, letter, when)._replace(if_letter=mail.letter)
        return MailChange(mail.address, mail.name, None, mail.letter)


def waiting(letter: Letter, due: float = AT_ONCE, type: str | None = None, name: str = "") -> MailChange:
    """An actor's type is part of its address. A conversation's has to be given."""
    return _put(name or letter.name, letter, due, None, type)


def started(name: str, letter: Letter) -> MailChange:
    return _put(name, letter, STARTED, None, None)


def timer(name: str, letter: Letter, when: When) -> MailChange:
    return _put(name, letter, when.due, when, None)


def timer_change(
    codec: Codec,
    name: str,
    recipient: AgentId,
    message: Any,
    sender: AgentId | None,
    when: When | None,
    id: str,
) -> MailChange:
    if when is None:
        return MailChange(address_of(recipient), name, None)
    body = encode_value(codec, message)
    return timer(name, Letter(id, address_of(recipient), body, sender=text_of(sender), format=2), when)


def _put(name: str, letter: Letter, due: float, when: When | None, type: str | None) -> MailChange:
    data, type = (
        msgpack.packb([dump_letters([letter]), when], buf_size=1024),
        type or letter.to.partition(".")[0],
    )
    mail = Mail(letter.to, name, letter.id, due, due == STARTED, sender_address(letter), data, type)
    return MailChange(letter.to, name, mail)

"""Letters that wait in the store: mail, timers, and those that are half handled."""

from typing import Any, NamedTuple, Self

import msgpack

from .._errors import SerializationError
from .._ids import AgentId
from .._schedules import When
from ..serialization._codec import Codec, encode_value, type_name_of
from ._ledger import AT_ONCE, STARTED, Mail, MailChange
from ._letters import Letter, address_of, derived_id, dump_letters, load_letters, sender_address, text_of


class Stored(NamedTuple):
    """Mail, decoded. Unless it is a timer, it is named by its letter's id."""

    mail: Mail
    letter: Letter
    when: When | None

    @classmethod
    def load(cls, mail: Mail) -> Self:
        """Damaged mail gives a letter that can't be decoded, and so fails alone."""
        try:
            letters, when = msgpack.unpackb(mail.data)
            return cls(mail, load_letters(letters)[0], when and When(*when))
        except (SerializationError, ValueError, TypeError, IndexError):
            return cls(mail, Letter(mail.letter, mail.actor, b"?" + mail.data, format=2), None)

    @property
    def is_timer(self) -> bool:
        return self.mail.name != self.mail.letter

    @property
    def stored_type_name(self) -> str | None:
        return type_name_of(self.letter.body)

    def taken(self, now: float) -> MailChange:
        """Remove it or, if it recurs, move it on."""
        mail = self.mail
        if when := self.when and self.when.next(now):
            letter = self.letter._replace(id=derived_id(self.letter.id, "next"))
            return timer(mail.name, letter, when)._replace(if_letter=mail.letter)
        return MailChange(mail.actor, mail.name, None, mail.letter)


def waiting(letter: Letter, due: float = AT_ONCE) -> MailChange:
    return _put(letter.id, letter, due, False, None)


def started(letter: Letter, due: float = STARTED) -> MailChange:
    return _put(letter.id, letter, due, True, None)


def timer(name: str, letter: Letter, when: When) -> MailChange:
    return _put(name, letter, when.due, False, when)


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


def _put(name: str, letter: Letter, due: float, is_started: bool, when: When | None) -> MailChange:
    data = msgpack.packb([dump_letters([letter]), when])
    mail = Mail(letter.to, name, letter.id, due, is_started, sender_address(letter), data)
    return MailChange(letter.to, name, mail)

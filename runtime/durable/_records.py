"""What is on record about a letter: how each try at it ended, and its dead letter."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgpack

from .._errors import SerializationError, UndeliverableException
from .._ids import AgentId
from .._supervision import DeadLetter
from .._support._event_loop import cancellation
from .._support._logging import logger
from ..serialization._codec import Codec, decode_value, type_name_of
from ..serialization._exceptions import dump_error, load_error, plain_error
from ..serialization._packing import pack_plain, unpack_plain
from ..serialization._values import UnknownShapeError
from ._letters import Letter, dump_letters, id_at, load_letters

# The first byte of an outcome that is not a value.
_ERROR, CANCELLED = b"e", b"c"


class Receipt(NamedTuple):
    """How a letter ended. It holds nothing of the message but its type."""

    outcome: bytes
    publishes: Sequence[Letter] = ()  # that a cluster of release 0.2.0 or older had yet to send
    digest: str | None = None
    message_id: str | None = None
    sender: str | None = None
    type_name: str | None = None  # None as release 0.1.0 wrote it
    method: str | None = None  # if the message is a call of one

    @classmethod
    def of(cls, letter: Letter, outcome: bytes, message: Any = None) -> Self:
        """`message` is the letter's, if that has been decoded."""
        if letter.verb != "handle":
            name: str = letter.verb
        else:
            name = type_name_of(letter.body) if message is None else type(message).__name__
        method = getattr(message, "_method_name", None)
        return cls(outcome, (), letter.digest, letter.message_id, letter.sender, name, method)

    @classmethod
    def load(cls, data: bytes) -> Self:
        outcome, publishes, *details = msgpack.unpackb(data)
        return cls(outcome, load_letters(publishes) if publishes else (), *details)

    def dump(self) -> bytes:
        data: bytes = msgpack.packb([self.outcome, None, *self[2:]], buf_size=256)
        return data

    @property
    def is_failure(self) -> bool:
        return self.outcome[:1] in (_ERROR, CANCELLED)

    def is_for(self, letter: Letter) -> bool:
        return None in (self.digest, letter.digest) or self.digest == letter.digest


def result_of(codec: Codec, outcome: bytes) -> Any:
    """Return or raise what a handler did."""
    if outcome == CANCELLED:
        raise cancellation()
    if outcome[:1] == _ERROR:
        raise decode_error(outcome)
    try:
        return decode_value(codec, outcome, whole=True)
    except UnknownShapeError as error:
        reply = decode_value(codec, outcome)  # its handler has committed, so a part is better than an error
        logger.warning("A reply has lost a field. %s", error)
        return reply


def encode_error(error: BaseException) -> bytes:
    return _ERROR + pack_plain(dump_error(error))


GONE = encode_error(
    UndeliverableException(
        "The message left its inbox unhandled, as when its actor is deleted, or its record has expired"
    )
)
"""The reply to a letter that is no longer in its inbox, and has no receipt."""


DAMAGE = ValueError, TypeError, LookupError, AttributeError
"""What decoding raises for a row that is not as it was written."""
DAMAGED = encode_error(SerializationError("Its record in the store is damaged"))
"""In place of the outcome that such a row held."""


def decode_error(outcome: bytes) -> Exception:
    try:
        data = unpack_plain(outcome[1:])
        if isinstance(data, list):  # as release 0.1.0 stored it
            classes, text, args, fields = data
            data = plain_error(classes, text, {**fields, "args": args})
        return load_error(data)
    except DAMAGE:
        return load_error(unpack_plain(DAMAGED[1:]))


def dump_dead(letter: Letter, outcome: bytes) -> bytes:
    data: bytes = msgpack.packb([dump_letters([letter]), outcome])
    return data


def load_dead(address: str, id: str, data: bytes) -> tuple[Letter, bytes]:
    """The letter that failed, and its outcome. Damage gives a letter that can't be decoded, as in mail."""
    try:
        *fields, outcome = msgpack.unpackb(data)
        if len(fields) == 1:
            return load_letters(fields[0])[0], outcome
        _, sender, body = fields  # as release 0.1.0 stored it
        return Letter(id, address, body, sender=sender), outcome
    except DAMAGE:
        return Letter(id, address, b"?" + data, format=2), DAMAGED


def dead_letter(codec: Codec, letter: Letter, outcome: bytes) -> DeadLetter:
    """A message that cannot be decoded here is given as its bytes."""
    message = letter.body
    with suppress(SerializationError):
        message = decode_value(codec, letter.body)
    sender = AgentId.from_str(letter.sender) if letter.sender else None
    return DeadLetter(message, id_at(letter.to), sender, decode_error(outcome))

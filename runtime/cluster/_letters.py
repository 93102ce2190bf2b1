"""What travels between workers. Decoding builds plain data, registered types and imported exceptions only."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

import msgpack
from pydantic import Field, TypeAdapter

from .._errors import SerializationError
from .._ids import AgentId
from .._supervision import DeadLetter
from .._support._event_loop import cancellation
from ..serialization._codec import Codec, decode_value
from ..serialization._exceptions import dump_error, load_error, plain_error
from ..serialization._packing import pack, unpack

MAX_ADDRESS = 2_000  # a line of the NATS protocol holds 4,096 bytes, and a key of an index about 2,700

# The first byte of an outcome that is not a value.
_ERROR, CANCELLED = b"e", b"c"

Id = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Verb = Literal["handle", "metadata", "save_state", "load_state"]


class Letter(NamedTuple):
    """One message for one actor. However often a letter with this id arrives there, it commits once."""

    id: Id
    to: str  # an address
    body: bytes
    verb: Verb = "handle"
    message_id: str | None = None
    sender: Annotated[str, Field(pattern=r"^[\w\-.]+/")] | None = None
    topic: str | None = None
    reply_to: Id | None = None  # the runtime that waits for the outcome
    chain: Sequence[tuple[str, Id]] = ()  # the address and the request of each handler that waits for it

    @property
    def reenters(self) -> str | None:
        """The recipient's own request that led to this letter, if one did."""
        return next((request for caller, request in reversed(self.chain) if caller == self.to), None)


_LETTERS = TypeAdapter(list[Letter])


def dump_letters(letters: Sequence[Letter]) -> bytes:
    data: bytes = msgpack.packb(letters)
    return data


def load_letters(data: bytes) -> list[Letter]:
    try:
        return _LETTERS.validate_python(msgpack.unpackb(data))
    except ValueError as error:
        raise SerializationError("Cannot decode the mail: it does not hold letters") from error


def derived_id(*parts: str) -> str:
    return hashlib.sha256(msgpack.packb(parts)).hexdigest()[:32]


def subject_token(text: str) -> str:
    """Text with nothing in it that means something in a NATS subject."""
    return quote(text, safe="").replace(".", "%2E") or "%"


def address_of(id: AgentId) -> str:
    address = f"{subject_token(id.type)}.{subject_token(id.key)}"
    if len(address) > MAX_ADDRESS:
        raise ValueError(f"The id {str(id)[:40]!r}... is over {MAX_ADDRESS:,} bytes when percent-encoded")
    return address


def id_at(address: str) -> AgentId:
    type, key = ("" if token == "%" else unquote(token) for token in address.split("."))
    return AgentId(type, key)


def result_of(codec: Codec, outcome: bytes) -> Any:
    """Return or raise what a handler did."""
    if outcome == CANCELLED:
        raise cancellation()
    if outcome[:1] == _ERROR:
        raise decode_error(outcome)
    return decode_value(codec, outcome)


def encode_error(error: BaseException) -> bytes:
    return _ERROR + pack(dump_error(error))


def decode_error(outcome: bytes) -> Exception:
    data = unpack(outcome[1:])
    if isinstance(data, list):  # as release 0.1.0 stored it
        classes, text, args, fields = data
        data = plain_error(classes, text, {**fields, "args": args})
    return load_error(data)


def dump_dead_letter(letter: Letter, outcome: bytes) -> bytes | None:
    """The record of a letter that failed, unless its caller is told instead."""
    if letter.reply_to or outcome == CANCELLED:
        return None
    data: bytes = msgpack.packb([letter.to, letter.sender, letter.body, outcome])
    return data


def load_dead_letter(codec: Codec, data: bytes) -> DeadLetter:
    """A message that cannot be decoded here is given as its bytes."""
    address, sender, message, outcome = msgpack.unpackb(data)
    with suppress(SerializationError):
        message = decode_value(codec, message)
    return DeadLetter(message, id_at(address), sender and AgentId.from_str(sender), decode_error(outcome))

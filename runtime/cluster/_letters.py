"""What travels between workers. Decoding builds plain data, registered types and imported exceptions only."""

import hashlib
import sys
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
from ..serialization._codec import Codec, UnknownPayload
from ..serialization._packing import pack, unpack

MAX_ADDRESS = 2_000  # a line of the NATS protocol holds 4,096 bytes, and a key of an index about 2,700

# The first byte of a body or an outcome.
_PLAIN, _TYPED, _ERROR, CANCELLED = b"p", b"t", b"e", b"c"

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


def encode(codec: Codec, value: Any) -> bytes:
    """A message or a reply: plain data, or an object of a registered type."""
    if type(value).__module__ in ("builtins", "datetime", "decimal", "uuid"):
        return _PLAIN + pack(value)
    return _TYPED + codec.encode(value)


def decode(codec: Codec, body: bytes) -> Any:
    if body[:1] not in (_PLAIN, _TYPED):
        raise SerializationError("Cannot decode the data: it is not an encoded message")
    value = codec.decode(body[1:]) if body[:1] == _TYPED else unpack(body[1:])
    if isinstance(value, UnknownPayload):
        raise SerializationError(f"The message type {value.type_name} is not registered where it arrived")
    return value


def result_of(codec: Codec, outcome: bytes) -> Any:
    """Return or raise what a handler did."""
    if outcome == CANCELLED:
        raise cancellation()
    if outcome[:1] == _ERROR:
        raise decode_error(outcome)
    return decode(codec, outcome)


def encode_error(error: BaseException) -> bytes:
    """An exception's classes and text, with its arguments and attributes where they are plain data."""
    classes = [[cls.__module__, cls.__qualname__] for cls in type(error).__mro__]
    text = str(error).encode(errors="replace").decode()[:100_000]
    fields = {name: value for name, value in vars(error).items() if _is_plain(value)}
    return _ERROR + pack([classes, text, error.args if _is_plain(error.args) else [text], fields])


def decode_error(outcome: bytes) -> Exception:
    """The exception as the nearest of its classes that is imported here. No `__init__` is called."""
    classes, text, args, fields = unpack(outcome[1:])
    for module, name in classes:
        cls: Any = sys.modules.get(module)
        for part in name.split("."):
            cls = getattr(cls, "__dict__", {}).get(part)
        if isinstance(cls, type) and issubclass(cls, Exception):
            with suppress(Exception):  # it cannot be made, or shown, from plain data
                error = cls.__new__(cls, *args)
                error.args = tuple(args)
                vars(error).update(fields)
                if str(error) != text:
                    error.args = (text,)
                if [module, name] != classes[0]:
                    error.add_note(f"It was raised as {'.'.join(classes[0])}.")
                return error
    return RuntimeError(f"{classes[0][1]}: {text}")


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
        message = decode(codec, message)
    return DeadLetter(message, id_at(address), sender and AgentId.from_str(sender), decode_error(outcome))


def _is_plain(value: Any) -> bool:
    try:
        return len(pack([[value]])) < 1_000_000
    except SerializationError:
        return False

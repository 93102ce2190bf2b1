"""Messages as they travel and wait. Decoding builds plain data and registered types only."""

import hashlib
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

import msgpack

from .._errors import SerializationError
from .._ids import AgentId, TopicId
from .._tracing import current_trace
from .._turns import EffectKey
from ..serialization._codec import payload_of, type_name_of
from ..serialization._values import canonical

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT = 2


class _Matching:
    """As pydantic's `Field(pattern=...)`, which would load pydantic in a program that reads no mail."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), "pattern": self._pattern}


Id = Annotated[str, _Matching(r"^[0-9a-f]{32}$")]
Verb = Literal[
    "handle", "metadata", "save_state", "load_state", "delete", "cancel", "result", "news", "signal"
]

CONVERSATION = "#"
"""How the address of a conversation begins. No actor's can."""

OWN = "~"
"""How the names of mail begin that is no message: news, signals, and what marks a pause."""
SIGNAL = f"{OWN}signal "


class Letter(NamedTuple):
    """One message for one actor. However often a letter with this id arrives there, it commits once."""

    id: Id
    to: str  # an address
    body: bytes
    verb: Verb = "handle"
    message_id: str | None = None
    sender: Annotated[str, _Matching(r"^[\w\-.]+/")] | None = None
    topic: str | None = None
    reply_to: Id | None = None  # the runtime that waits for the outcome
    chain: Sequence[tuple[str, Id]] = ()  # the address and the request of each handler that waits for it
    format: Literal[1, 2] = 1  # release 0.1.0 wrote no more fields, and knew its steps by position
    attempt: Id | Literal[""] = ""  # a copy has the same, and a caller's retry another
    digest: str | None = None  # of the message, if the sender chose the id
    waiter: tuple[str, Id] | None = None  # the address and the letter of a sender that may wait for the reply
    is_detached: bool = False  # its sender is not on the line, so any waiter gets the reply as news
    trace: str | None = None  # the span that sent it

    @property
    def recipient(self) -> AgentId:
        return id_at(self.to)

    @property
    def name(self) -> str:
        """In an inbox. Each try at a request has its own, and so has its cancel."""
        match self.verb:
            case "cancel":
                return f"{self.id}{self.attempt}!"
            case "result":
                return f"{self.id}{self.attempt}={self.waiter and self.waiter[1]}"
            case "news":
                return f"{OWN}{self.id} {self.message_id}"
            case "signal":
                return SIGNAL + self.id
        return self.id + self.attempt

    def detached(self) -> "Letter":
        return self._replace(is_detached=True)

    def retried(self) -> "Letter":
        """The next try at a dead letter. Two who retry the same failure send the same try."""
        attempt = derived_id(self.id, self.attempt, "retry")
        return self._replace(attempt=attempt, reply_to=None, chain=(), waiter=None)

    @property
    def title(self) -> str:
        """In an error's words."""
        return f"the {type_name_of(self.body)} with the id {self.message_id or self.id!r}"

    @property
    def reenters(self) -> str | None:
        """The recipient's own request that led to this letter, if one did."""
        return dict(self.chain).get(self.to)


@cache
def _letters() -> "TypeAdapter[list[Letter]]":
    from pydantic import TypeAdapter

    return TypeAdapter(list[Letter])


def dump_letters(letters: Sequence[Letter]) -> bytes:
    data: bytes = msgpack.packb(letters, buf_size=1024)
    return data


def load_letters(data: bytes) -> list[Letter]:
    try:
        return _letters().validate_python(msgpack.unpackb(data))
    except ValueError as error:
        problem = f"it does not hold letters of format {FORMAT} or older"
        raise SerializationError(f"Cannot decode the mail: {problem}") from error


def new_id() -> str:
    return os.urandom(16).hex()


def derived_id(*parts: str) -> str:
    return hashlib.sha256(msgpack.packb(parts, buf_size=256)).hexdigest()[:32]


def digest_of(message_id: str | None, body: bytes) -> str | None:
    """What a retry must repeat. A step's key needs none, since it is given to one message only."""
    if message_id is None or isinstance(message_id, EffectKey):
        return None
    return hashlib.sha256(canonical(payload_of(body))).hexdigest()[:32]


def published(
    body: bytes,
    topic: TopicId,
    recipients: Sequence[tuple[str, AgentId]],
    sender: AgentId | None,
    message_id: str | None,
    id: str,
) -> list[Letter]:
    """A letter for each subscription and its recipient. An equal publish under one `message_id` is a copy."""
    basis = (
        id if message_id is None else derived_id(message_id, str(topic), digest_of(message_id, body) or "")
    )
    details, trace = (text_of(message_id) or id, text_of(sender), text_of(topic)), current_trace()
    return [
        Letter(
            derived_id(basis, pattern, to.type),
            address_of(to),
            body,
            "handle",
            *details,
            format=2,
            trace=trace,
        )
        for pattern, to in recipients
    ]


def text_of(name: AgentId | TopicId | str | None) -> str | None:
    """Refuse now what could not be packed later, in a write that others share."""
    if name is None:
        return None
    return str.encode(str(name) if isinstance(name, AgentId | TopicId) else name).decode()


@lru_cache(4096)
def subject_token(text: str) -> str:
    """Text as a part of an address: in ASCII, and with no dot."""
    return quote(text, safe="").replace(".", "%2E") or "%"


def address_of(id: AgentId) -> str:
    return f"{subject_token(id.type)}.{subject_token(id.key)}"


@lru_cache(4096)
def id_at(address: str) -> AgentId:
    type, key = address.split(".")
    return AgentId(unquote(type), "" if key == "%" else unquote(key))


def sender_address(letter: Letter) -> str | None:
    return address_of(AgentId.from_str(letter.sender)) if letter.sender else None

"""What a worker knows of a letter while it has it. None of this is stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextvars import Context
from itertools import count
from typing import TYPE_CHECKING, Any, Self

from .._context import MessageContext
from .._ids import AgentId, TopicId
from .._support._future import Future
from ..local._actor import ActorCell
from ..local._mailbox import Envelope
from ._history import MessageHistory
from ._letters import Letter, derived_id, new_id, text_of
from ._mail import Stored
from ._storage import Commit

if TYPE_CHECKING:
    from ._attempt import Handler

_numbers = count()


class Request(MessageContext):
    """The context of a message that a durable actor gets, or of a request that one makes."""

    outlives_envelope = True
    delivery: Delivery | None = None
    letter: Letter | None = None  # once it has been sent
    running: Handler | None = None
    calls: Counter[bytes] | None = None  # the messages that have re-entered by way of it

    def __init__(
        self,
        sender: AgentId | None,
        address: str,
        given_id: str | None,
        is_step: bool = False,
        position: str | None = None,
    ) -> None:
        basis = position or given_id
        self.letter_id = new_id() if basis is None else derived_id(text_of(basis) or "", address)
        self.given_id, self.is_step, self.by_position = given_id, is_step or bool(position), bool(position)
        MessageContext.__init__(
            self, sender, None, True, None, self.letter_id if given_id is None else given_id
        )

    @property
    def only_commits(self) -> bool:  # type: ignore[override]
        return self.delivery is not None and self.delivery.is_decided

    @classmethod
    def of(cls, letter: Letter) -> Self:
        request = cls(id_or_none(letter.sender), letter.to, None)
        request.letter_id, request._id = letter.id, letter.message_id or letter.id
        if letter.topic:
            request.topic_id, request.is_rpc = TopicId.from_str(letter.topic), False
        return request


class Delivery:
    """A letter on its way through its actor's driver."""

    history: MessageHistory
    stored: Stored | None = None
    message: Any = None
    """Once it has been decoded."""
    # A request from this process comes with these.
    context: Context | None = None
    caller: Envelope[ActorCell] | None = None
    request: Request | None = None
    envelope: Envelope[ActorCell] | None = None
    failure: BaseException | None = None
    is_started = False
    """Whether it is in the inbox as half handled."""
    start: Future[None] | None = None
    """The commit that put it there, if this worker made it."""
    is_suspect = False
    """Whether the actor's last holder may have died of it."""
    is_repeat = False
    """Whether another delivery of its letter may have a commit on its way."""
    may_be_stale = True
    """Whether it has had to wait since it was read, or another's commit was on its way then."""
    is_call = False
    """Whether it has come back to a running handler."""
    along: Commit | None = None
    """What must be stored with its next records."""
    held_up: Sequence[Stored] = ()
    """The mail that is parked behind it, as it ends."""
    is_decided = False
    is_elsewhere = False
    """Whether it has become mail, for whichever worker holds the actor."""

    def __init__(self, letter: Letter, *, has_caller: bool, needs_receipt: bool) -> None:
        self.letter, self.number = letter, next(_numbers)
        self.has_caller = has_caller
        """Whether someone is told of its failure."""
        self.needs_receipt = needs_receipt
        """Whether it could come again."""
        self.name = letter.name
        """Under which it is in the inbox once it has started."""
        self.names: tuple[str, ...] = (self.name,)
        self.ended: Future[bytes] = Future()

    @property
    def is_in_inbox(self) -> bool:
        """For certain, as half handled. If not, none of its effects has begun."""
        return self.is_started and (self.start is None or (self.start.is_done and not self.start.error))

    @classmethod
    def of(cls, stored: Stored) -> Self:
        letter, mail = stored.letter, stored.mail
        # A durable handler whose request this is will ask again, and be told.
        has_caller = bool(letter.waiter or (not letter.is_detached and (letter.reply_to or letter.chain)))
        delivery = cls(letter, has_caller=has_caller, needs_receipt=True)
        delivery.stored, delivery.is_started = stored, bool(mail.started)
        delivery.name = delivery.name if stored.when else mail.name
        delivery.names = delivery.name, mail.name
        return delivery


def id_or_none(text: str | None) -> AgentId | None:
    return AgentId.from_str(text) if text else None

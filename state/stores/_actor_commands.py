"""Signals, answers and cancels for actors. Each is checked against the store, and is then mail."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from greenroom.runtime import pack
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    MARKER,
    OWN,
    PARKED,
    Inbox,
    Letter,
    MailChange,
    Marker,
    MessageHistory,
    Signal,
    Stored,
    derived_id,
    encode_error,
    id_at,
    news,
    soft_cancel_part,
)

from .._errors import AlreadyAnsweredError, Cancelled, ConversationError, NotWaitingError
from ..journal._answers import answer_fields
from ..steps._handler import read_steps
from ..steps._news import answer_part
from ..steps._signals import MAX_SIGNALS, checked_signal

if TYPE_CHECKING:
    from ._storage import DatabaseStorage


class ActorCommands:
    """`Commands` gives the contract."""

    def __init__(self, storage: DatabaseStorage) -> None:
        self._storage = storage

    async def signal(
        self, address: str, name: str, value: Any, now: float, key: str | None, is_busy: bool
    ) -> MailChange:
        signal, storage = Signal(name, checked_signal(name, value), now), self._storage
        # The mail is read first, since a message that ends in between leaves a state.
        inbox = await storage.head(address, PARKED)
        if not (is_busy or inbox.mail) and await storage.state(address) is None:
            raise NotWaitingError(
                f"{id_at(address)} has no state and no mail, so the signal {name!r} is refused"
            )
        is_awaited = (marker := _marker_of(inbox)) and name in marker.pause.signals
        if inbox.has_more and not is_awaited and await storage.count_signals(address) >= MAX_SIGNALS:
            raise ConversationError(
                f"{id_at(address)} keeps {MAX_SIGNALS:,} signals already, which is the limit"
            )
        return signal.as_mail(address, key and derived_id(key))

    async def answer(self, address: str, ask_id: str, value: Any, now: float) -> MailChange:
        inbox = await self._storage.head(address, AT_ONCE)
        letter = current_letter(inbox)
        # After the inbox, since a worker moves an answer from there to here.
        history = MessageHistory(letter and await self._storage.history(address, letter.id))
        if letter is None or (ask := read_steps(letter.id, history)[0].asks.get(ask_id)) is None:
            raise NotWaitingError(f"{id_at(address)} is not waiting on an ask {ask_id!r}")
        mail = news(address, letter.id, answer_part(ask), pack({"at": now, **answer_fields(ask, value)}))
        is_on_its_way = answer_part(ask) in history.parts or any(
            each.name == mail.name for each in inbox.mail
        )
        has_expired = "expired" in ask or (ask.get("expires", math.inf) <= now and not is_on_its_way)
        if has_expired or is_on_its_way or "answer" in ask or not await self._storage.put_first(mail):
            fate = "has expired" if has_expired else "is answered already"
            raise AlreadyAnsweredError(f"The ask {ask_id!r} of {id_at(address)} {fate}")
        return mail

    async def cancel(self, address: str, running: Letter | None) -> MailChange:
        if (letter := running or current_letter(await self._storage.head(address, AT_ONCE))) is None:
            raise NotWaitingError(f"{id_at(address)} has no message to cancel")
        return self.cancel_of(address, letter.name)

    def cancel_of(self, address: str, request: str) -> MailChange:
        outcome = encode_error(Cancelled("The message was cancelled"))
        return news(address, request[:32], soft_cancel_part(request[32:]), outcome)


def _marker_of(inbox: Inbox) -> Marker | None:
    return Marker.load(inbox.mail[0]) if inbox.mail and inbox.mail[0].name == MARKER else None


def current_letter(inbox: Inbox) -> Letter | None:
    """The letter that is paused or half handled, or else the next."""
    if marker := _marker_of(inbox):
        return marker.letter
    letters = (Stored.load(mail) for mail in inbox.mail if not mail.name.startswith(OWN))
    return next(
        (each.letter for each in letters if each.letter.verb == "handle" and not each.letter.reenters), None
    )

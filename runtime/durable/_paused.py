"""What the holder of a paused actor does with its mail. `_pauses.py` says what a pause is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import DeadlockError
from ._delivery import Delivery
from ._history import MessageHistory, cancel_part, reply_part, soft_cancel_part, status_part
from ._letters import Letter, id_at
from ._mail import Stored, started
from ._outcomes import Failed, Settled, commit_for
from ._pauses import ALARM, MARKER, WAITS, Marker, Signal, parked, unparked
from ._records import encode_error
from ._storage import PARKED, Commit, Inbox, Lease, MailChange

if TYPE_CHECKING:
    from ._engine import Engine


async def tend(engine: Engine, lease: Lease, inbox: Inbox) -> None:
    """In one commit, park or answer a page of mail, and end the pause if any of it is news."""
    marker, commit = Marker.load(inbox.mail[0]), Commit()
    head, pause, address = marker.letter, marker.pause, lease.address
    replies: list[tuple[Letter, bytes]] = []
    histories: dict[str, MessageHistory] = {}
    goes_on, awaited = False, None
    for mail in inbox.mail[1:]:
        if mail.name == ALARM:
            goes_on = True
            continue
        delivery = Delivery.of(stored := Stored.load(mail))
        letter = stored.letter
        outcome: Settled | Failed | None = None
        history = delivery.history = histories.setdefault(
            letter.id, MessageHistory(inbox.histories.get(letter.id))
        )
        if letter.verb == "signal":
            goes_on |= Signal.load(stored).name in pause.signals
            outcome = Settled(b"")
        elif letter.verb in ("news", "cancel"):
            goes_on |= note_news(letter, history) and letter.verb == "news" and letter.id == head.id
            if letter.id != head.id and (cancelled := await _cancelled_by(engine, letter)):
                commit.change(unparked(cancelled))  # for the next look to end it
            outcome = Settled(b"")
        elif receipt := history.settled(letter):
            outcome = Settled(receipt.outcome, receipt)
        elif letter.verb == "handle" and letter.id != head.id and (reply := history.cancelled_with(letter)):
            outcome = Failed(reply, is_cancelled=True)
        elif letter.chain and pause.callees:
            awaited = awaited or await _awaited_by(engine, marker)
            outcome = _deadlock(letter, *awaited)
        if outcome is None:
            # A caller's retry of the very message that has failed sets it going, and gets its outcome.
            goes_on |= bool(pause.error) and letter.id == head.id and letter.verb == "handle"
            commit.change(parked(stored, letter.detached() if letter.waiter else None))
            if letter.reply_to:
                commit.record(letter.id, {status_part(letter): WAITS})
                replies.append((letter, WAITS))
        else:
            commit.absorb(commit_for(delivery, outcome, engine.clock))
            replies.append((letter, outcome.reply))
    if goes_on:
        commit.change(MailChange(address, MARKER, None))
        commit.change(MailChange(address, ALARM, None))
        commit.change(started(marker.name, head))
        commit.record(head.id, {status_part(head): WAITS})
    if commit.mail:
        await lease.commit(commit).get()
    for letter, reply in replies:
        engine.requests.reply(letter, reply)


def note_news(letter: Letter, history: MessageHistory) -> bool:
    """Add news, or a caller's word that it has given up, to its letter's history. Says if it was new."""
    part = letter.message_id or "" if letter.verb == "news" else cancel_part(letter)
    if not history.parts and part.startswith(reply_part("")):
        return False  # the actor that asked has been deleted, and must keep nothing of the reply
    # Once a handler has waited, it no longer depends on its caller.
    if part in history.parts or (letter.verb == "cancel" and (history.has_waited or history.settled(letter))):
        return False
    history.note_news(part, letter.body)
    return True


async def _cancelled_by(engine: Engine, news: Letter) -> Stored | None:
    """The parked letter, if any, that this news asks to cancel."""
    part, prefix = news.message_id or "", soft_cancel_part("")
    if news.verb != "news" or not part.startswith(prefix):
        return None
    mail = await engine.storage.named(news.to, news.id + part.removeprefix(prefix))
    return Stored.load(mail) if mail and mail.due == PARKED else None


async def _awaited_by(engine: Engine, marker: Marker) -> tuple[dict[str, str], set[str]]:
    """The addresses that a paused actor waits for, however indirectly, and those of them that are paused.

    Each of the former has one that waits for it.
    """
    waiters, paused = dict.fromkeys(marker.pause.callees, marker.letter.to), set()
    for address in (unread := list(waiters)):
        if mail := await engine.storage.named(address, MARKER):
            paused.add(address)
        for callee in Marker.load(mail).pause.callees if mail else ():
            if callee not in waiters:
                waiters[callee] = address
                unread.append(callee)
    return waiters, paused


def _deadlock(letter: Letter, waiters: dict[str, str], paused: set[str]) -> Failed | None:
    """The call that would close a cycle is the one to fail."""
    # The marker of a paused caller says what it waits for, and that may no longer be what the chain says.
    sender, *callers = (address for address, _ in reversed(letter.chain))
    held_up = sender, *(each for each in callers if each not in paused)
    if (last := next((address for address in held_up if address in waiters), None)) is None:
        return None
    cycle = [last]
    while (waiter := waiters[cycle[-1]]) != letter.to:
        cycle.append(waiter)
    names = " -> ".join(str(id_at(each)) for each in (letter.to, *reversed(cycle), letter.to))
    return Failed(encode_error(DeadlockError(f"These actors wait on each other: {names}")))

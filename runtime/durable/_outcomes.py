"""How a try at a letter ends, and the one commit that each ending makes.

- One commit. A letter's receipt commits with the actor's state, its publishes and its timers, and with the
  letter's removal from the inbox. One that fails commits its failure and its steps only.
- Once. A letter that has a receipt is not handled again, nor is a try that has failed.
- Finished. A letter is in the inbox before its first record is, and goes ahead of all others from then on.
"""

from typing import NamedTuple

from ._attempt import Delivery, Outbox
from ._history import MessageHistory
from ._letters import sender_address
from ._mail import started, waiting
from ._records import CANCELLED, Receipt
from ._storage import Commit, MailChange


class Replied(NamedTuple):
    reply: bytes
    state: bytes | None
    """None if it has not changed."""
    outbox: Outbox


class Failed(NamedTuple):
    reply: bytes
    """The error, as its caller gets it."""
    error: BaseException | None = None
    in_handler: bool = False
    """Whether the agent had the message by then, so that the error is supervised."""


class Answered(NamedTuple):
    """The try has a reply that is not to be the letter's own: that of an earlier try, or a refusal."""

    reply: bytes
    receipt: Receipt | None = None


class Interrupted(NamedTuple):
    """It was cut off, and is to run again."""

    error: BaseException


class Unreadable:
    """This worker's code can't take the letter. Another's may."""


Outcome = Replied | Failed | Answered | Interrupted | Unreadable


def commit_for(delivery: Delivery, outcome: Outcome, now: float) -> Commit:
    letter, history, commit = delivery.letter, delivery.history, Commit()
    parts = history.take_unsaved()
    match outcome:
        case Replied(reply, state, outbox):
            commit.state = state
            if delivery.needs_receipt:
                parts |= history.success(Receipt.of(letter, reply))
            for id, call in outbox.calls.items():
                commit.record(id, history.success(call))
            _remove(commit, delivery, now)
            for change in *outbox.timers.values(), *map(waiting, outbox.letters.values()):
                commit.change(change)
        case Failed(reply):
            if delivery.needs_receipt:
                is_dead = not delivery.has_caller and reply != CANCELLED
                parts |= history.failure(letter, Receipt.of(letter, reply), is_dead=is_dead)
            _remove(commit, delivery, now)
        case Answered(reply, None) if letter.reply_to:
            parts |= MessageHistory().failure(letter, Receipt(reply, type_name=""), is_dead=False)
            _remove(commit, delivery, now)
        case Answered(_, receipt):
            _remove(commit, delivery, now)
            for each in receipt.publishes if receipt and delivery.stored else ():
                commit.change(waiting(each))
    if parts:
        commit.record(letter.id, parts, sender_address(letter))
    return commit


def progress_of(delivery: Delivery, now: float) -> Commit:
    """What a handler has recorded so far. The first such commit puts its letter at the head of the inbox."""
    letter, stored, commit = delivery.letter, delivery.stored, Commit()
    if not delivery.is_started:
        delivery.is_started = delivery.needs_receipt = True
        delivery.history.open(letter)
        commit.change(started(delivery.name, letter))
        if stored and stored.when:
            commit.change(stored.taken(now))
    commit.record(letter.id, delivery.history.take_unsaved(), sender_address(letter))
    return commit


def _remove(commit: Commit, delivery: Delivery, now: float) -> None:
    if delivery.is_started:
        commit.change(MailChange(delivery.letter.to, delivery.name, None))
    elif delivery.stored:
        commit.change(delivery.stored.taken(now))

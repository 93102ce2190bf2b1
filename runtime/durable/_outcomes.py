"""How a try at a letter ends, and the one commit that each ending makes.

- One commit. A letter's receipt commits with the actor's state, its publishes and its timers, and with the
  letter's removal from the inbox. One that fails commits its failure and its steps only.
- Once. A letter that has a receipt is not handled again, nor is a try that has failed.
- Finished. A letter is in the inbox before its first record is, and goes ahead of all others from then on.
"""

import time
from typing import NamedTuple

from .._schedules import Clock
from ._attempt import Outbox
from ._delivery import Delivery
from ._history import MessageHistory, status_part
from ._letters import Letter, sender_address
from ._mail import started, waiting
from ._pauses import WAITS, Marker, Pause, parked, reply_news, unparked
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
    is_cancelled: bool = False

    @property
    def is_fault(self) -> bool:
        return not self.is_cancelled and self.reply != CANCELLED


class Paused(NamedTuple):
    """It waits, is to be tried again, or has parked its actor. Only a wait has a state and an outbox."""

    pause: Pause
    state: bytes | None = None
    outbox: Outbox | None = None
    error: BaseException | None = None

    @property
    def reply(self) -> bytes:
        return self.pause.error or WAITS


class Settled(NamedTuple):
    """The try has a reply that is not to be the letter's own: that of an earlier try, or a refusal."""

    reply: bytes
    receipt: Receipt | None = None


class Interrupted(NamedTuple):
    """It was cut off, and is to run again."""

    error: BaseException


class Unreadable:
    """This worker's code can't take the letter. Another's may."""


Outcome = Replied | Failed | Paused | Settled | Interrupted | Unreadable


def commit_for(delivery: Delivery, outcome: Outcome, clock: Clock, worker: str | None = None) -> Commit:
    letter, history, commit = delivery.letter, delivery.history, Commit()
    parts = history.take_unsaved()
    if delivery.along and isinstance(outcome, Replied | Failed | Paused):
        _take_along(commit, delivery)
    if history.holds_actor and delivery.is_started and isinstance(outcome, Replied | Failed):
        commit.state = history.state_if_given_up  # unless it has replied
        parts |= history.release_actor()
        for stored in delivery.held_up:
            commit.change(unparked(stored))
    match outcome:
        case Replied(reply, state, outbox):
            commit.state = state
            if delivery.needs_receipt:
                parts |= history.success(Receipt.of(letter, reply, delivery.message))
            for id, call in outbox.calls.items():
                commit.record(id, history.success(call))
            _remove(commit, delivery, clock)
            _send(commit, outbox)
        case Paused(pause, state, outbox):
            commit.state, parts[status_part(letter)] = state, reply_for(letter, outcome)
            if delivery.stored and delivery.stored.when and not delivery.is_started:
                commit.change(delivery.stored.taken(clock.horizon()))
            kept = letter._replace(reply_to=letter.reply_to or worker, is_detached=True)
            for change in Marker(pause, kept, delivery.name, time.time()).changes():
                commit.change(change)
            _send(commit, Outbox() if outbox is None else outbox)
        case Settled() if letter.verb == "signal" and delivery.stored and not history.parts:
            commit.change(parked(delivery.stored))
        case Failed(reply):
            if delivery.needs_receipt:
                is_dead = not delivery.has_caller and outcome.is_fault and not history.has_waited
                parts |= history.failure(letter, Receipt.of(letter, reply, delivery.message), is_dead=is_dead)
                commit.is_work |= is_dead
            _remove(commit, delivery, clock)
        case Settled(reply, None) if letter.reply_to and letter.verb != "result":
            parts |= MessageHistory().failure(letter, Receipt(reply, type_name=""), is_dead=False)
            _remove(commit, delivery, clock)
        case Settled(_, receipt):
            _remove(commit, delivery, clock)
            for each in receipt.publishes if receipt and delivery.stored else ():
                commit.change(waiting(each))
    if letter.is_detached and letter.waiter and isinstance(outcome, Replied | Failed | Settled):
        commit.change(reply_news(letter, clock.horizon(), outcome.reply))
    if parts:
        commit.record(letter.id, parts, sender_address(letter))
    return commit


def reply_for(letter: Letter, outcome: Replied | Failed | Paused | Settled) -> bytes:
    """A handler that can wait does so until a parked callee is mended or given up. Any other is told."""
    return WAITS if letter.waiter and isinstance(outcome, Paused) else outcome.reply


def progress_of(delivery: Delivery, clock: Clock) -> Commit:
    """What a handler has recorded so far. The first such commit puts its letter at the head of the inbox."""
    letter, stored, commit = delivery.letter, delivery.stored, Commit(is_work=True)
    if not delivery.is_started:
        delivery.is_started = delivery.needs_receipt = True
        delivery.history.open(letter, delivery.message)
        commit.change(started(delivery.name, letter))
        if stored and stored.when:
            commit.change(stored.taken(clock.horizon()))
    commit.record(letter.id, delivery.history.take_unsaved(), sender_address(letter))
    _take_along(commit, delivery)
    return commit


def _take_along(commit: Commit, delivery: Delivery) -> None:
    if delivery.along is not None:
        commit.absorb(delivery.along)
        delivery.along = None


def _send(commit: Commit, outbox: Outbox) -> None:
    commit.labels, commit.is_work = outbox.labels, True
    if outbox.timers or outbox.letters:
        for change in *outbox.timers.values(), *map(waiting, outbox.letters.values()):
            commit.change(change)


def _remove(commit: Commit, delivery: Delivery, clock: Clock) -> None:
    if delivery.is_started:
        commit.change(MailChange(delivery.letter.to, delivery.name, None))
    elif delivery.stored:
        commit.change(delivery.stored.taken(clock.horizon()))

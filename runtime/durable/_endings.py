"""What follows a letter's last commit, and the ending of an actor that is deleted."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..local._actor import ActorCell
from ..serialization._codec import decode_value, encode_value
from ._delivery import Delivery
from ._history import RECEIPT
from ._outcomes import Failed, Paused, Replied, Settled, reply_for
from ._pauses import WAITS
from ._records import Receipt, dead_letter
from ._storage import Lease

if TYPE_CHECKING:
    from ._engine import Engine

_WITH_OUTBOX, _WITH_ERROR = (Replied, Paused), (Failed, Paused)


def announce(engine: Engine, delivery: Delivery, outcome: Replied | Failed | Paused | Settled) -> bytes:
    """The outcome is stored, so start its tasks and tell whoever waits for it. Gives the reply."""
    letter = delivery.letter
    if isinstance(outcome, _WITH_OUTBOX) and outcome.outbox:
        for action in outcome.outbox.actions:
            action()
    reply = reply_for(letter, outcome)
    if letter.reply_to:
        engine.requests.reply(letter, reply)
    if isinstance(outcome, _WITH_ERROR):
        _report_failure(engine, delivery, outcome)
        delivery.failure = None if reply == WAITS else outcome.error
    return reply


def _report_failure(engine: Engine, delivery: Delivery, outcome: Failed | Paused) -> None:
    letter, is_parked = delivery.letter, isinstance(outcome, Paused) and outcome.pause.error is not None
    if is_parked or (isinstance(outcome, Failed) and outcome.is_fault and not delivery.has_caller):
        dead = dead_letter(engine.codec, letter, outcome.reply)
        engine.dispatcher.on_dead_letter(replace(dead, error=outcome.error or dead.error))
    for each in delivery.held_up if is_parked else ():
        if each.letter.id == letter.id and not each.letter.waiter:  # a retry that set it going
            engine.requests.reply(each.letter, outcome.reply)


async def delete_actor(engine: Engine, lease: Lease, actor: ActorCell, delivery: Delivery) -> bytes:
    """Gives the reply. A caller in another process gets a receipt too, which is all that stays."""
    letter, reply = delivery.letter, encode_value(engine.codec, None)
    await lease.flushed().get()
    if not delivery.history.settled(letter):
        await engine.worker.erase([lease], sent=decode_value(engine.codec, letter.body))
        for key in [key for key in engine.kept if key[0] == lease.address]:
            del engine.kept[key]
        await engine.actors.discard(actor)
        actor.directive, actor.failures = None, ()
    if letter.reply_to:
        await engine.storage.put(lease.address, letter.id, RECEIPT, Receipt.of(letter, reply).dump())
        engine.requests.reply(letter, reply)
    return reply

"""Timers that are stored as they are set, and those that a token calls off."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from .._cancellation import CancellationToken
from .._errors import SerializationError
from .._ids import AgentId
from .._schedules import SCHEDULE, TIMER, When, is_same_message
from .._support._event_loop import threadsafe
from .._support._future import DONE, Future
from .._turns import Outgoing, Timer, schedule_from_turn, send_from_turn
from ..serialization._codec import decode_value
from ._attempt import Handler, Outbox, holding_handler
from ._letters import address_of, derived_id
from ._mail import Stored, timer_change
from ._storage import MailChange

if TYPE_CHECKING:
    from ._engine import Engine


async def set_timer(
    engine: Engine, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
) -> None:
    """From outside a handler, store a timer or, with no `when`, remove it."""

    async def store(key: str | None) -> None:
        id = derived_id(key or token_hex(16))
        change = timer_change(engine.codec, name, recipient, message, sender, when, id)
        with engine.storage.patient_reads():
            if not await _is_set_already(engine, change):
                await engine.post(change)

    verb = f"{'schedule' if when else 'unschedule'} {name}"
    await send_from_turn(Outgoing(verb, recipient, message, engine.codec), store)


async def drop_unchanged(engine: Engine, outbox: Outbox) -> None:
    """Take out the schedules that a handler has only declared again."""
    for key, change in list(outbox.timers.items()):
        if key not in outbox.unscheduled and await _is_set_already(engine, change):
            del outbox.timers[key]


async def _is_set_already(engine: Engine, change: MailChange) -> bool:
    """If so, nothing is written: a copy of the due time could undo a firing that commits meanwhile."""
    if change.mail is None or not change.name.startswith(SCHEDULE):
        return False
    new = Stored.load(change.mail)
    if not (new.when and new.when.recurs):
        return False
    mail = await engine.storage.named(change.address, change.name)
    if mail is None or not new.when.recurs_as((old := Stored.load(mail)).when):
        return False
    if old.letter.body == new.letter.body:
        return True
    with suppress(SerializationError):  # equal sets and dicts may be stored in different orders
        messages = (decode_value(engine.codec, each.letter.body, whole=True) for each in (old, new))
        return is_same_message(*messages)
    return False


def send_later(
    engine: Engine, delay: float, message: Any, recipient: AgentId, sender: AgentId | None
) -> CancellationToken:
    """A timer with no name of the user's, which its token calls off."""
    handler, when = holding_handler(engine), When(engine.clock.now() + delay)

    def token_of(key: str, stored: Future[None] = DONE) -> CancellationToken:
        token = CancellationToken()
        token.add_callback(threadsafe(partial(_call_off, engine, handler, recipient, TIMER + key, stored)))
        return token

    def start(key: str) -> CancellationToken:
        async def store() -> None:
            try:
                if not token.is_cancelled():
                    await engine.post(change)
            finally:
                stored.end()

        change = timer_change(engine.codec, TIMER + key, recipient, message, sender, when, token_hex(16))
        token = token_of(key, stored := Future[None]())
        engine.in_background(store)
        return token

    if handler is None:
        timer = Timer(start, token_of, delay, engine.clock.now)
        return schedule_from_turn(Outgoing("schedule", recipient, message, engine.codec), timer)
    key = handler.timer_key(recipient, message)
    handler.set_timer(TIMER + key, recipient, message, sender, when)
    return token_of(key)


def _call_off(
    engine: Engine, setter: Handler | None, recipient: AgentId, name: str, stored: Future[None]
) -> None:
    async def remove() -> None:
        await stored.settled()
        await engine.post(MailChange(address_of(recipient), name, None))

    if handler := holding_handler(engine) or (setter if setter and setter.is_open else None):
        handler.set_timer(name, recipient, None, None, None)
    elif in_memory := engine.timer_in_memory(name, recipient, None, None, None):
        in_memory()
    else:
        engine.in_background(remove)

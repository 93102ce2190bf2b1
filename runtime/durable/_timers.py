"""Timers that are stored as they are set, and those that a token calls off."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import anyio

from .._cancellation import CancellationToken
from .._errors import SerializationError
from .._ids import AgentId
from .._schedules import SCHEDULE, TIMER, When, is_same_message
from .._support._event_loop import threadsafe
from .._turns import Outgoing, is_sealed, schedule_from_turn, send_from_turn
from ..serialization._codec import decode_value
from ._attempt import Outbox, holding_handler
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
    handler = holding_handler(engine)
    name, when = (
        TIMER + (handler.timer_name() if handler else token_hex(16)),
        When(engine.clock.now() + delay),
    )
    token, is_stored = CancellationToken(), anyio.Event()

    async def remove() -> None:
        await is_stored.wait()
        await engine.post(MailChange(address_of(recipient), name, None))

    def call_off() -> None:
        if is_sealed():
            return
        if canceller := holding_handler(engine):
            canceller.set_timer(name, recipient, None, None, None)
        elif handler and handler.is_open:
            handler.set_timer(name, recipient, None, None, None)
        elif in_memory := engine.timer_in_memory(name, recipient, None, None, None):
            in_memory()
        else:
            engine.in_background(remove)

    async def store(change: MailChange) -> None:
        try:
            if not token.is_cancelled():
                await engine.post(change)
        finally:
            is_stored.set()

    def start() -> CancellationToken:
        change = timer_change(engine.codec, name, recipient, message, sender, when, token_hex(16))
        engine.in_background(partial(store, change))
        return token

    token.add_callback(threadsafe(call_off))
    if handler:
        handler.set_timer(name, recipient, message, sender, when)
        is_stored.set()
        return token
    return schedule_from_turn(Outgoing("schedule", recipient, message, engine.codec), start)

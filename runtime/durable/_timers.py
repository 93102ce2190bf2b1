"""Timers that are stored as they are set, and those that a token calls off."""

from __future__ import annotations

from functools import partial
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import anyio

from .._cancellation import CancellationToken
from .._ids import AgentId
from .._schedules import TIMER, When
from .._support._event_loop import threadsafe
from .._turns import Outgoing, schedule_from_turn, send_from_turn
from ._attempt import holding_handler
from ._letters import address_of, derived_id
from ._mail import timer_change
from ._storage import MailChange

if TYPE_CHECKING:
    from ._engine import Engine


async def set_timer(
    engine: Engine, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
) -> None:
    """From outside a handler, store a timer or, with no `when`, remove it."""

    async def store(key: str | None) -> None:
        id = derived_id(key or token_hex(16))
        await engine.post(timer_change(engine.codec, name, recipient, message, sender, when, id))

    verb = f"{'schedule' if when else 'unschedule'} {name}"
    await send_from_turn(Outgoing(verb, recipient, message, engine.codec), store)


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

"""Calls that come back to a durable actor within one process, as when A asks B and B asks A.

Such a call can't wait its turn, since the actor waits for it. `Handler.answer` takes one from another worker.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from .._cancellation import CancellationToken
from .._errors import DeadlockError
from .._ids import AgentId
from ..local._actor import ActorCell
from ..local._mailbox import Envelope, waiting_for
from ..serialization._codec import payload_of
from ..serialization._values import canonical
from ._attempt import Handler, WayOut
from ._delivery import Delivery, Request
from ._letters import derived_id
from ._records import result_of

if TYPE_CHECKING:
    from ._engine import Engine

TOO_LATE = object()
"""In place of a reply, if the actor does not wait for the call after all. It is then an ordinary request."""


async def come_back(
    engine: Engine, delivery: Delivery, recipient: AgentId, token: CancellationToken | None
) -> Any:
    """A call for an actor that waits for it runs at once, and commits with the message that led to it."""
    request = delivery.request
    kind = engine.actors.types.get(recipient.type)
    actor = kind.actors.get(recipient.key) if kind else None
    while actor and request and (callers := actor.callers_here(delivery.caller)):
        if actor.changing:
            raise DeadlockError(f"{recipient} was called by its own factory, `load_state` or `close`")
        if delivery.letter.verb == "delete":
            raise RuntimeError("An actor can't be deleted by a call from its own handler: use after_commit")
        request.delivery, delivery.is_call = delivery, True
        try:
            reply = await engine.sender.request(delivery.message, recipient, request, token)
        finally:
            request.delivery, delivery.is_call = None, False
        if reply is not TOO_LATE:
            return reply
        await engine.dispatcher.until_done(callers[-1])
        delivery.letter = delivery.letter._replace(chain=())
    return TOO_LATE


async def reenter(engine: Engine, envelope: Envelope[ActorCell], delivery: Delivery) -> Any:
    codec, call, request = engine.codec, delivery.letter, delivery.request
    outer = next((each.ctx for each in envelope.actor.callers_here(envelope.caller)), None)
    if not (isinstance(outer, Request) and outer.running and outer.running.attempt.is_open and request):
        return TOO_LATE
    attempt = outer.running.attempt
    way_out = attempt.requests.get(call.reenters or "")
    if way_out is None or not way_out.request.is_step:
        handler = Handler(attempt, call, request)
        return result_of(codec, await handler.run_within(outer.running.outbox, delivery.message))
    if not delivery.needs_receipt and (nearest := nearest_way_out(envelope.caller, request)):
        # Its sender is not durable, so it is known by what it says.
        step, content = nearest.request, canonical(payload_of(call.body))
        step.calls = step.calls or Counter()
        step.calls[content] += 1
        call = call._replace(id=derived_id(step.letter_id, content.hex(), str(step.calls[content])))
    if call.id in attempt.answered:
        return result_of(codec, attempt.answered[call.id])
    async with way_out.handler.callback(way_out.request.letter_id, call):
        handler = Handler(attempt, call, request)
        return result_of(codec, await handler.run_within(way_out.handler.outbox, delivery.message))


def nearest_way_out(caller: Envelope[ActorCell] | None, request: Request) -> WayOut | None:
    """The nearest durable handler that waits for a request, with the request of its own that led there."""
    for envelope in waiting_for(caller):
        if isinstance(ctx := envelope.ctx, Request):
            if ctx.running:
                return WayOut(ctx.running, request, envelope)
            request = ctx
    return None

"""Requests that a durable actor gets or makes, and the chains of calls that they form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from secrets import token_hex
from typing import Any

from .._context import MessageContext
from .._ids import AgentId
from ..durable._attempt import Delivery, Handler
from ..durable._history import MessageHistory
from ..durable._letters import Letter, Verb, address_of, derived_id, digest_of, text_of
from ..durable._records import result_of
from ..serialization._codec import Codec, decode_value, encode_value, payload_of
from ..serialization._values import canonical
from ._actor import Actor
from ._mailbox import Envelope


class Request(MessageContext):
    __slots__ = ("address", "calls", "given_id", "handler", "has_arrived", "letter_id", "verb")

    def __init__(
        self, sender: AgentId | None, recipient: AgentId, message_id: str | None, verb: Verb = "handle"
    ) -> None:
        self.address, self.given_id, self.verb = address_of(recipient), message_id, verb
        self.letter_id = (
            token_hex(16) if message_id is None else derived_id(text_of(message_id) or "", self.address)
        )
        self.handler: Handler | None = None
        """The durable handler of which it is a step."""
        self.has_arrived = False
        """Whether its recipient has looked at its records."""
        self.calls: Counter[bytes] | None = None  # the messages that have re-entered by way of it
        super().__init__(sender, None, True, None, self.letter_id if message_id is None else message_id)


def chain_of(envelope: Envelope[Actor] | None) -> Iterator[Envelope[Actor]]:
    """An envelope, and then each that waits for the one before."""
    while envelope is not None and not envelope.done:
        yield envelope
        envelope = envelope.caller


def handlers_above(envelope: Envelope[Actor] | None) -> Iterator[tuple[Handler, Request]]:
    """The durable handlers that wait for an envelope, the nearest first, each with its request."""
    for each in chain_of(envelope):
        if isinstance(each.ctx, Request) and each.ctx.handler:
            yield each.ctx.handler, each.ctx


def delivery_of(codec: Codec, envelope: Envelope[Actor]) -> Delivery:
    """The handler gets a copy of the message, as it would in another process or on a second try."""
    ctx, body = envelope.ctx, encode_value(codec, envelope.message)
    request = ctx if isinstance(ctx, Request) else Request(ctx.sender, envelope.actor.id, None)
    chain = next((handler.chain(step.letter_id) for handler, step in handlers_above(envelope)), [])
    letter = Letter(
        request.letter_id,
        request.address,
        body,
        request.verb,
        text_of(ctx.message_id),
        text_of(ctx.sender),
        text_of(ctx.topic_id),
        chain=chain,
        format=2,
        attempt=token_hex(16),
        digest=digest_of(request.given_id, body),
    )
    keyed = request.given_id is not None
    return Delivery(
        letter, MessageHistory(), None, ctx, decode_value(codec, body), has_caller=True, needs_receipt=keyed
    )


async def reenter(outer: Handler, envelope: Envelope[Actor]) -> Any:
    """Handle a call that has come back to an actor, as a part of the try at its message."""
    attempt, codec = outer.attempt, outer.attempt.engine.codec
    delivery = delivery_of(codec, envelope)
    call, steps = delivery.letter, list(handlers_above(envelope))
    if call.verb == "delete":
        raise RuntimeError("An actor can't be deleted by a call from its own handler: use after_commit")
    if isinstance(envelope.ctx, Request):
        envelope.ctx.has_arrived = True
    way_out = next((step for step in steps if step[0].attempt is attempt), None)
    if way_out is None:
        handler = Handler(attempt, call, envelope.ctx)
        return result_of(codec, await handler.run_within(outer.outbox, delivery.message))
    if not delivery.needs_receipt:  # its sender is not durable, so it is known by what it says
        nearest, content = steps[0][1], canonical(payload_of(call.body))
        nearest.calls = nearest.calls or Counter()
        nearest.calls[content] += 1
        call = call._replace(id=derived_id(nearest.letter_id, content.hex(), str(nearest.calls[content])))
    if call.id in attempt.answered:
        return result_of(codec, attempt.answered[call.id])
    async with way_out[0].callback(way_out[1].letter_id, call):
        handler = Handler(attempt, call, envelope.ctx)
        return result_of(codec, await handler.run_within(way_out[0].outbox, delivery.message))

"""Requests that a durable actor gets or makes, and the chains of calls that they form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from secrets import token_hex
from typing import Any

from .._context import MessageContext
from .._errors import SerializationError
from .._ids import AgentId
from ..durable._attempt import Delivery, Handler
from ..durable._letters import Letter, Verb, address_of, derived_id, digest_of, text_of
from ..durable._records import result_of
from ..serialization._codec import Codec, encode_value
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
    """The message goes by reference. It is encoded now all the same, since its handler may edit it."""
    ctx, body, unstorable = envelope.ctx, b"", None
    request = ctx if isinstance(ctx, Request) else Request(ctx.sender, envelope.actor.id, None)
    try:
        body = encode_value(codec, envelope.message)
    except SerializationError as error:
        if request.given_id is not None:
            raise SerializationError(f"A message with a message_id must be storable. {error}") from error
        unstorable = error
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
    return Delivery(letter, {}, None, ctx, envelope.message, unstorable, has_caller=True, needs_receipt=keyed)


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
    if way_out and delivery.unstorable is None:
        if not delivery.needs_receipt:  # its sender is not durable, so it is known by what it says
            nearest = steps[0][1]
            nearest.calls = nearest.calls or Counter()
            nearest.calls[call.body] += 1
            call = call._replace(
                id=derived_id(nearest.letter_id, call.body.hex(), str(nearest.calls[call.body]))
            )
        if call.id in attempt.answered:
            return result_of(codec, attempt.answered[call.id])
        await way_out[0].record_call(way_out[1].letter_id, call)
    return await Handler(attempt, call, envelope.ctx).run(envelope.message)

"""Follows a request that is overdue from worker to worker, to the handler that holds it up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import SerializationError
from .._ids import AgentId
from .._supervision import RunningHandler, chain_text
from ..durable._letters import address_of
from ..serialization._values import pack, unpack

if TYPE_CHECKING:
    from ._broker import Broker

SUBJECT = "waits"
_MOST_HOPS = 16


def dump_handler(handler: RunningHandler | None) -> bytes:
    return pack(handler and [handler.message_type, handler.seconds, list(map(str, handler.waits_on))])


async def trace(broker: Broker, actor: AgentId) -> str:
    """The chain from `actor`, to follow a sentence. It is empty if no worker says what that is handling."""
    chain: dict[AgentId, RunningHandler] = {}
    while actor not in chain and len(chain) < _MOST_HOPS:
        try:
            name, seconds, waits_on = unpack(await broker.ask_workers(SUBJECT, address_of(actor).encode()))
            chain[actor] = handler = RunningHandler(
                actor, name, seconds, tuple(map(AgentId.from_str, waits_on))
            )
        except (SerializationError, TypeError, ValueError):  # no answer, or it is handling nothing
            break
        if not handler.waits_on:
            break
        actor = handler.waits_on[0]
    return f". {chain_text(list(chain.values()))}" if chain else ""

"""Publishes to durable actors. Their subscriptions are stored, so that any process reaches them."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._ids import AgentId, TopicId
from .._subscriptions import Subscription, stored_form
from .._turns import joins_turn
from ..serialization._codec import encode_value
from ._attempt import Outbox
from ._letters import Letter, published
from ._mail import waiting

if TYPE_CHECKING:
    from ._engine import Engine

Subscriber = tuple[str, AgentId]
"""What tells one subscription of an actor from another, and the actor."""

_STALE_SECONDS = 1.0


class Topics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._declared: set[str] = set()
        self.declaring = 0
        """While types are being registered no mail is taken, or its handlers would miss subscribers."""

    async def declare(self, added: Subscription | None = None) -> None:
        """Store the durable types that are new with their subscriptions, and one that was just `added`."""
        engine = self._engine
        types = engine.actors.durable_types - self._declared
        new = [each for type in types for each in engine.subscriptions.of_type(type)]
        if added and (engine.options.is_cluster or getattr(added, "agent_type", None) in self._declared):
            new.append(added)
        if types or new:
            self.declaring += 1
            try:
                await engine.storage.declare(list(types), list(set(filter(None, map(stored_form, new)))))
                await engine.hosted.keep_indexes(types)
            finally:
                self.declaring -= 1
                engine.poller.look_soon()
            self._declared |= types

    async def subscribers(
        self, topic: TopicId, sender: AgentId | None, *, lazily: bool = False
    ) -> list[Subscriber]:
        """For a type that a local runtime has, its own subscriptions decide. For any other, the stored ones.

        A topic that only reaches actors in memory must not cost a read each time, so its stored
        subscriptions may be a second old. So may any, if asked for `lazily`.
        """
        engine, types = self._engine, self._engine.actors.types
        routes = [] if engine.options.is_cluster else engine.subscriptions.route(topic)
        for type, key in routes:
            if type in types and not types[type].is_class_known and AgentId(type, key) != sender:
                await engine.learn_class(AgentId(type, key))
        found = [(type, key) for type, key in routes if type in engine.actors.durable_types]
        stored: list[tuple[str, str]] = []
        if not routes or not all(
            type in types and joins_turn(types[type].expected_class) for type, _ in routes
        ):
            max_age = _STALE_SECONDS if lazily or (routes and not found) else 0
            stored = await engine.storage.subscribers(topic.type, max_age)
        if engine.options.is_cluster:
            everyone = [(pattern, AgentId(type, topic.source)) for pattern, type in stored]
        else:
            found += [(type, topic.source) for _, type in stored if type not in types]
            everyone, seen = [], Counter[tuple[str, str]]()
            for route in found:
                seen[route] += 1
                everyone.append((f"{seen[route]} {route[1]}", AgentId(*route)))
        return [each for each in everyone if each[1] != sender and engine.address_of(each[1])]

    async def publish(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None
    ) -> None:
        """From outside a durable handler."""
        engine = self._engine
        await engine.sender.enter(ctx, token)
        with engine.dispatcher.busy():
            if not (subscribers := await self.subscribers(topic, ctx.sender)):
                return await engine.sender.broadcast(message, topic, ctx, token, has_entered=True)
            letters = self._letters(message, topic, subscribers, ctx.sender, ctx.message_id, "")
            await engine.sender.make_room(topic, ctx, token)
            with anyio.CancelScope(shield=not engine.options.is_cluster):
                await engine.post(*map(waiting, letters))
            return engine.sender.deliver(message, topic, ctx, token, stored=bool(subscribers))

    async def hold(
        self,
        outbox: Outbox,
        message: Any,
        topic: TopicId,
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> None:
        """Put what a handler publishes in its outbox."""
        subscribers = await self.subscribers(topic, sender)
        await self._engine.sender.make_room(topic, MessageContext(sender, topic, False), None)
        self.add(outbox, message, topic, subscribers, sender, message_id, id)

    def add(
        self,
        outbox: Outbox,
        message: Any,
        topic: TopicId,
        subscribers: list[Subscriber],
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> None:
        letters = self._letters(message, topic, subscribers, sender, message_id, id)
        outbox.letters.update((letter.id, letter) for letter in letters)
        ctx = MessageContext(sender, topic, False, None, message_id or id)
        outbox.actions.append(partial(self._engine.sender.deliver, message, topic, ctx, None, bool(letters)))

    def _letters(
        self,
        message: Any,
        topic: TopicId,
        subscribers: list[Subscriber],
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> list[Letter]:
        if not subscribers:
            return []
        return published(
            encode_value(self._engine.codec, message), topic, subscribers, sender, message_id, id
        )

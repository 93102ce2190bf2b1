"""How a local runtime's mail reaches durable actors: through the store, whichever process then handles it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import anyio

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import DeadlockError
from .._ids import AgentId, TopicId
from .._schedules import When
from .._support._event_loop import detach
from .._support._logging import logger
from ..durable._attempt import Handler, holding_handler
from ..durable._engine import Engine, Outbox
from ..durable._ledger import AT_ONCE, Ledger, MailChange
from ..durable._letters import Letter, Verb, address_of, id_at, published
from ..durable._mail import Stored, waiting
from ..durable._poller import Poller
from ..durable._records import DEAD_LETTER_LIMIT, result_of
from ..durable._timers import send_later, set_timer
from ..serialization._codec import encode_value
from ._actor import current
from ._durable import DurableActors
from ._mailbox import Envelope
from ._requests import Request, chain_of, handlers_above
from ._sender import Phase

if TYPE_CHECKING:
    from ._parts import RuntimeParts

_PRUNE_SECONDS = 60


class StoreTransport:
    mail_is_in_store = True

    def __init__(
        self, parts: RuntimeParts, ledger: Ledger, retention: float, handover_timeout: float
    ) -> None:
        self.engine = Engine(
            ledger, parts.codec, parts.clock, self, handover_timeout, parts.dispatcher.traffic
        )
        self.actors = DurableActors(self.engine, parts.actors, parts.dispatcher, parts.sender)
        self._parts, self._retention = parts, retention
        self._types, self._sender, self._dispatcher = parts.actors.types, parts.sender, parts.dispatcher
        self._durable_types = parts.actors.durable_types
        self._poller = Poller(self.engine, self._hosted, partial(self.actors.wake, polled=True))
        self._polling: anyio.CancelScope | None = None
        self._writes: set[anyio.Event] = set()  # of timers, whose setters do not wait
        parts.actors.committed_state, parts.actors.on_durable_type = self.actors.state_of, self.poll
        parts.dispatcher.handle_durably = self.actors.handle

    # Looking for mail

    def poll(self) -> None:
        """Start looking for stored mail, if the runtime runs and has a durable type."""
        if self._polling is None and self._sender.phase is Phase.RUNNING and self._durable_types:
            with suppress(anyio.NoEventLoopError):  # then the next registration or message does
                self._polling = anyio.CancelScope()
                Context().run(detach, self._keep_polling, self._polling)

    async def wake_all(self) -> None:
        """Queue whatever is due now."""
        for ended in list(self._writes):
            await ended.wait()
        await Poller(self.engine, self._hosted, self.actors.wake).poll_all()

    def stop_polling(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
            self._polling = None

    async def settle(self) -> None:
        """After a stop: finish storing what was accepted, and let go of every actor."""
        for ended in list(self._writes):
            await ended.wait()
        await self.actors.locks.release_all()

    async def state_if_elsewhere(self, id: AgentId) -> bytes | None:
        """What is committed, unless this runtime has the actor, and so knows better."""
        address = address_of(id)
        return None if address in self.actors.locks.held else await self.engine.ledger.state(address)

    def _hosted(self) -> list[str]:
        return list(self._durable_types)

    async def _keep_polling(self, scope: anyio.CancelScope) -> None:
        with scope:
            async with anyio.create_task_group() as group:
                group.start_soon(self._keep_pruning)
                await self._poller.run()
                group.cancel_scope.cancel()

    async def _keep_pruning(self) -> None:
        period = min(max(self._retention / 2, 0.05), _PRUNE_SECONDS)
        for pause in chain([min(period, 1)], repeat(period)):  # soon, since the process may not last
            await anyio.sleep(pause)
            try:
                await self.engine.ledger.prune(self._retention, DEAD_LETTER_LIMIT)
            except Exception as error:
                logger.info("Old records could not be deleted: %s", error)

    # What the engine needs

    def notice(self, changes: Sequence[MailChange]) -> None:
        for change in changes:
            if change.mail and change.mail.due == AT_ONCE and id_at(change.actor).type in self._durable_types:
                self.actors.wake(change.actor)
        self._poller.expect(changes)

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        async def run(ended: anyio.Event) -> None:
            try:
                await work()
            finally:
                self._writes.remove(ended)
                ended.set()

        self._writes.add(ended := anyio.Event())
        Context().run(detach, run, ended)

    def timer_in_memory(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> Callable[[], object] | None:
        if self.stores_timers(recipient):
            return None
        return partial(self._parts.set_timer, name, recipient, message, sender, when)

    async def hold_publish(
        self,
        outbox: Outbox,
        message: Any,
        topic: TopicId,
        sender: AgentId | None,
        message_id: str | None,
        id: str,
    ) -> None:
        ctx = MessageContext(sender, topic, False, None, message_id or id)
        letters = self._letters(message, topic, sender, message_id, id)
        await self._sender.make_room(topic, ctx, None)
        outbox.letters.update((letter.id, letter) for letter in letters)
        outbox.actions.append(partial(self._sender.deliver, message, topic, ctx, None, stored=bool(letters)))

    # Sending

    def holder(self) -> Handler | None:
        return holding_handler(self.engine)

    def stores_timers(self, recipient: AgentId) -> bool:
        """A type that is not registered here may be in another process."""
        return recipient.type in self._durable_types or recipient.type not in self._types

    async def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        with self._dispatcher.busy():
            await set_timer(self.engine, name, recipient, message, sender, when)

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, sender: AgentId | None
    ) -> CancellationToken:
        return send_later(self.engine, delay, message, recipient, sender)

    async def publish(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None
    ) -> None:
        """From outside a durable handler."""
        if not self._stored_subscribers(topic, ctx.sender):
            return await self._sender.broadcast(message, topic, ctx, token)
        changes = list(map(waiting, self._letters(message, topic, ctx.sender, ctx.message_id, "")))
        await self._sender.make_room(topic, ctx, token)
        with self._dispatcher.busy(), anyio.CancelScope(shield=True):
            await self.engine.ledger.post(changes)
            self.notice(changes)
            self._sender.deliver(message, topic, ctx, token, stored=True)
        return None

    def _stored_subscribers(self, topic: TopicId, sender: AgentId | None) -> list[AgentId]:
        routes = self._parts.subscriptions.route(topic)
        return [
            id for type, key in routes if type in self._durable_types and (id := AgentId(type, key)) != sender
        ]

    def _letters(
        self, message: Any, topic: TopicId, sender: AgentId | None, message_id: str | None, id: str
    ) -> list[Letter]:
        recipients, seen = [], Counter[AgentId]()
        for recipient in self._stored_subscribers(topic, sender):  # once for each subscription
            seen[recipient] += 1
            recipients.append((f"{seen[recipient]} {recipient.key}", recipient))
        body = encode_value(self.engine.codec, message) if recipients else b""
        return published(body, topic, recipients, sender, message_id, id) if recipients else []

    def request_context(
        self, ctx: MessageContext, recipient: AgentId, handler: Handler | None, key: str | None
    ) -> MessageContext:
        """For a request that a durable actor may get, or makes."""
        self.poll()
        request = Request(ctx.sender, recipient, ctx._id if isinstance(ctx._id, str) else key)
        request.handler = handler if key else None
        return request

    async def request(
        self,
        message: Any,
        recipient: AgentId,
        ctx: MessageContext,
        token: CancellationToken | None,
        key: str | None,
    ) -> Any:
        assert isinstance(ctx, Request)
        await self._refuse_early_return(ctx)
        if handler := ctx.handler:
            await handler.prepare(ctx.letter_id, key)
        try:
            return await self._sender.request(message, recipient, ctx, token)
        except Exception as error:
            if ctx.has_arrived or not (handler and key and handler.has_tried(key)):
                raise
            return await self._earlier_outcome(ctx, handler, error)

    async def command(self, verb: Verb, value: Any, id: AgentId) -> None:
        request = Request(None, id, None, verb)
        actor = self._parts.actors.find(id.type, id.key)
        if self._sender.phase is Phase.RUNNING or any(envelope.scope for envelope in actor.running):
            await self._sender.request(value, id, request, None)
        else:
            await self.actors.handle_unqueued(Envelope(value, request, actor, None))

    # Chains of calls that a crash has cut

    async def _refuse_early_return(self, request: Request) -> None:
        """A half-handled request can't call back to its sender until that has made it again."""
        callers = list(chain_of(current.get()))
        if not (callers and isinstance(stored := callers[-1].message, Stored)):
            return
        waits_for_it = any(caller == request.address for caller, _ in stored.letter.chain)
        is_here = any(each.actor.id == id_at(request.address) for each in callers)
        if waits_for_it and not is_here and await self.engine.ledger.started(request.address):
            error = DeadlockError(
                f"{id_at(request.address)} has yet to resume the message that led to this one"
            )
            for handler in filter(
                None, [request.handler, *(above for above, _ in handlers_above(callers[0]))]
            ):
                handler.attempt.interrupt(error)
            raise error

    async def _earlier_outcome(self, request: Request, handler: Handler, error: Exception) -> Any:
        """A request that could not be made again may have been handled by the try before, or still be."""
        ledger = self.engine.ledger
        try:
            is_open = request.letter_id in await ledger.started(request.address)
            receipt = (await ledger.look(request.address, request.letter_id)).history.receipt
        except Exception as outage:
            handler.attempt.interrupt(outage)
            raise
        if receipt:
            return result_of(self.engine.codec, receipt.outcome)
        if is_open:
            handler.attempt.interrupt(error)
        raise error

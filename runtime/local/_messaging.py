"""The calls of a local runtime that send: requests, publishes, timers and schedules."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import anyio

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import MessageDroppedException
from .._ids import AgentId, TopicId
from .._intervention import InterventionHandler, intervene
from .._schedules import SCHEDULE, Clock, When, check_schedule
from .._supervision import DeadLetter, DeadLetterLog
from .._tracing import message_span
from .._turns import (
    CalleeWaits,
    DefaultTimeout,
    Outgoing,
    Timer,
    current_scope,
    is_unwinding,
    joins_turn,
    outside_turn,
    refuse_stray,
    schedule_from_turn,
    send_from_turn,
)
from ..serialization._codec import Codec
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._parts import DurableEngine
from ._sender import Sender
from ._timers import Timers
from ._waits import chain_in

_turn_scope = current_scope.get  # Python 3.11 would bind it again for each message


class Messaging:
    """The sending half of `LocalRuntime`, which sets its fields."""

    codec: Codec
    _actors: Actors
    _clock: Clock
    _dead_letters: DeadLetterLog
    _dispatcher: Dispatcher
    _durable: DurableEngine | None
    _interventions: tuple[InterventionHandler, ...]
    _origin: object
    _sender: Sender
    _timers: Timers

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Ask an actor, and return what its handler returns, or raise what it raises.

        Cancelling the call cancels the handler, and the call ends once that has unwound. After `timeout`
        seconds the same happens, and the call raises TimeoutError.
        """
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        ctx = MessageContext(sender, None, True, None, message_id)
        if _turn_scope() is not None and not self._joins_turn(recipient):
            is_handlers = bool(self._durable and self._durable.holder())
            request = partial(
                self._request, message, recipient, ctx, cancellation_token, timeout, is_handlers
            )
            return await send_from_turn(self._outgoing("send", recipient, message), request)
        if timeout is not None or self._interventions or self._dispatcher.tracer:
            return await self._request(message, recipient, ctx, cancellation_token, timeout, False)
        if self._durable and self._may_be_stored(recipient):
            ctx = self._durable.request_context(ctx, recipient, None, False)
            return await self._durable.request(message, recipient, ctx, cancellation_token, None)
        return await self._sender.request(message, recipient, ctx, cancellation_token)

    def _may_be_stored(self, recipient: AgentId) -> bool:
        """A type that is not registered here may be durable in another process."""
        return self._actors.may_be_durable(recipient.type) or recipient.type not in self._actors.types

    async def _request(
        self,
        message: Any,
        recipient: AgentId,
        ctx: MessageContext,
        token: CancellationToken | None,
        timeout: float | None,
        is_handlers: bool,
        key: str | None = None,
    ) -> Any:
        request: Callable[..., Awaitable[Any]] = self._sender.request
        meanwhile: AbstractContextManager[None] = nullcontext()
        if self._durable and (is_handlers or self._may_be_stored(recipient)):
            meanwhile = self._dispatcher.not_busy()  # the engine knows whether its handler runs or waits
            ctx = self._durable.request_context(ctx, recipient, key, is_handlers)
            request = partial(self._durable.request, key=key)
        sender, ctx._id = ctx.sender, ctx._id or key
        with self._span("send", recipient, message, ctx), self._dispatcher.busy():
            chain = ""
            with anyio.move_on_after(timeout):
                message = await self._intervene(
                    "on_send", message, token, message_context=ctx, recipient=recipient
                )
                try:
                    with meanwhile:
                        reply = await request(message, recipient, ctx, token)
                except CalleeWaits as callee:
                    callee.timeout = None if isinstance(timeout, DefaultTimeout) else timeout
                    raise
                except anyio.get_cancelled_exc_class() as cancellation:
                    chain = chain_in(cancellation)
                    raise
                return await self._intervene("on_response", reply, token, sender=recipient, recipient=sender)
            raise TimeoutError(f"{recipient} did not reply within {timeout} s{chain}")

    async def publish_message(
        self,
        message: Any,
        topic_id: TopicId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> None:
        """Put a message in the mailbox of every subscriber but `sender`, or, if this raises, of none.

        It waits while one of them is full. Once it has returned, only the token can cancel the handlers.
        """
        if not isinstance(topic_id, TopicId):
            raise TypeError(f"A topic must be a TopicId, not {topic_id!r}")
        ctx = MessageContext(sender, topic_id, False, None, message_id)
        if self._durable and self._durable.holder():
            await self._publish(message, topic_id, ctx, cancellation_token)
        elif _turn_scope() is not None:
            publish = partial(self._publish, message, topic_id, ctx, cancellation_token)
            await send_from_turn(self._outgoing("publish", topic_id, message), publish)
        elif self._interventions or self._dispatcher.tracer:
            await self._publish(message, topic_id, ctx, cancellation_token)
        elif self._durable:
            await self._durable.publish(message, topic_id, ctx, cancellation_token)
        else:
            await self._sender.broadcast(message, topic_id, ctx, cancellation_token)

    async def _publish(
        self,
        message: Any,
        topic_id: TopicId,
        ctx: MessageContext,
        cancellation_token: CancellationToken | None,
        key: str | None = None,
    ) -> None:
        sender, ctx._id = ctx.sender, ctx._id or key
        given_id = ctx._id if isinstance(ctx._id, str) else None
        with self._span("publish", topic_id, message, ctx), self._dispatcher.busy():
            try:
                message = await self._intervene(
                    "on_publish", message, cancellation_token, message_context=ctx
                )
            except MessageDroppedException:
                return None
            except Exception as error:
                return self._dead_letters.add(DeadLetter(message, topic_id, sender, error))
            if self._durable is None:
                return await self._sender.broadcast(message, topic_id, ctx, cancellation_token)
            if handler := self._durable.holder():
                await self._sender.enter(ctx, cancellation_token)
                await handler.publish(message, topic_id, sender, given_id)
                return None
            return await self._durable.publish(message, topic_id, ctx, cancellation_token)

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, *, sender: AgentId | None = None
    ) -> CancellationToken:
        """Send a message after `delay` seconds, unless the token is cancelled or the runtime stops first.

        The reply is dropped, and a failure becomes a dead letter. One for a durable actor outlasts a stop.
        """
        if not delay >= 0:
            raise ValueError(f"A delay must be 0 seconds or more, not {delay!r}")
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        self._sender.admit(is_rpc=True)
        refuse_stray("a timer")
        is_durable = recipient.type in self._actors.durable_types or self._actors.all_are_durable
        if self._durable and (is_durable or self._durable.holder()):
            own = self._durable.send_later(delay, message, recipient, sender)
        else:
            send = partial(self._send_when_due, message, recipient, sender)
            timer = Timer(partial(self._timers.start, delay, send), self._timers.find, delay, self._clock.now)
            own = schedule_from_turn(self._outgoing("schedule", recipient, message), timer)
        token = CancellationToken()  # a `finally` block that a wait unwinds must not call the timer off
        token.add_callback(lambda: None if is_unwinding() else own.cancel())
        own.add_callback(token.cancel)
        return token

    async def schedule(
        self,
        name: str,
        message: Any,
        recipient: AgentId,
        *,
        after: timedelta | float | None = None,
        at: datetime | None = None,
        every: timedelta | float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        sender: AgentId | None = None,
    ) -> None:
        """Send a message `after` a time, `at` one, `every` so often, or by `cron` in a `timezone` (UTC).

        It replaces the recipient's schedule of that name, but one that recurs by the same rule with the same
        message keeps its due time. For a durable recipient it is stored.
        """
        when = When.given(self._clock.now(), after, at, every, cron, timezone)
        await self._set_timer(name, recipient, message, sender, when)

    async def unschedule(self, name: str, recipient: AgentId) -> None:
        """Remove a recipient's schedule, if it has one of that name."""
        await self._set_timer(name, recipient, None, None, None)

    async def _set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        check_schedule(name, recipient)
        self._sender.admit(is_rpc=True)
        refuse_stray("a schedule")
        name = SCHEDULE + name
        if self._durable and when:
            await self._durable.learn_class(recipient)
        if self._durable and (handler := self._durable.holder()):
            handler.set_timer(name, recipient, message, sender, when)
        elif self._durable and self._durable.stores_timers(recipient):
            await self._durable.set_timer(name, recipient, message, sender, when)
        else:
            with outside_turn():
                self._set_timer_in_memory(name, recipient, message, sender, when)

    def _set_timer_in_memory(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        send = partial(self._send_when_due, message, recipient, sender)
        self._timers.set(recipient, name, when, message, send)

    async def _send_when_due(self, message: Any, recipient: AgentId, sender: AgentId | None) -> None:
        try:
            await self.send_message(message, recipient, sender=sender)
        except Exception as error:
            self._dead_letters.add(DeadLetter(message, recipient, sender, error))

    def _outgoing(self, verb: str, to: AgentId | TopicId, message: Any) -> Outgoing:
        return Outgoing(verb, to, message, self.codec, self._origin)

    def _joins_turn(self, recipient: AgentId) -> bool:
        kind = self._actors.types.get(recipient.type)
        return kind is not None and joins_turn(kind.expected_class)

    async def _intervene(
        self, hook: str, message: Any, token: CancellationToken | None, **details: Any
    ) -> Any:
        if not self._interventions:
            return message
        with token.scope() if token else nullcontext():
            return await intervene(self._interventions, hook, message, **details)

    def _span(
        self, operation: str, destination: AgentId | TopicId, message: Any, ctx: MessageContext
    ) -> AbstractContextManager[None, None]:
        tracer = self._dispatcher.tracer
        return message_span(tracer, operation, destination, message, ctx) if tracer else nullcontext()  # type: ignore[return-value]

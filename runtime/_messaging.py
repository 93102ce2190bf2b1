"""The ways into a local runtime: requests, publishes and timers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import IntEnum
from time import monotonic
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from ._actor import Actor
from ._actors import Actors
from ._backend import detach, threadsafe
from ._cancellation import CancellationToken
from ._context import MessageContext, current
from ._dispatch import Dispatcher
from ._errors import MessageDroppedException, OperationCancelled, RuntimeStoppedError, UnknownRecipientError
from ._ids import AgentId, TopicId
from ._intervention import InterventionHandler, intervene
from ._logging import report_dead_letter
from ._mailbox import Delivery
from ._registry import Registry
from ._supervision import DeadLetter
from ._tracing import message_span


class Phase(IntEnum):
    NEW = 0  # messages wait for `start`
    RUNNING = 1
    DRAINING = 2  # only running handlers may send and publish
    STOPPING = 3  # only running handlers may send
    STOPPED = 4
    CLOSED = 5


_RUNNING = Phase.RUNNING  # looking up a member is slow on Python 3.11


class Messaging(Registry):
    """The sending half of `LocalRuntime`, which sets these attributes."""

    _actors: Actors
    _dispatcher: Dispatcher
    _phase: Phase
    _mailbox_size: float
    _interventions: Sequence[InterventionHandler]
    _timers: set[CancellationToken]
    _dead_letters: list[DeadLetter]
    _dead_letter_limit: int
    _dead_letter_count: int
    _on_dead_letter: Callable[[DeadLetter], object] | None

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
        if timeout is None and not self._interventions and not self._dispatcher.tracer:
            return await self._request(message, recipient, ctx, cancellation_token)

        with self._span("send", recipient, message, ctx), self._dispatcher.busy():
            token = cancellation_token
            with anyio.move_on_after(timeout):
                message = await self._intervene(
                    "on_send", message, token, message_context=ctx, recipient=recipient
                )
                reply = await self._request(message, recipient, ctx, token)
                return await self._intervene("on_response", reply, token, sender=recipient, recipient=sender)
            raise TimeoutError(f"{recipient} did not reply within {timeout} s")

    async def _request(
        self, message: Any, recipient: AgentId, ctx: MessageContext, token: CancellationToken | None
    ) -> Any:
        dispatcher, caller = self._dispatcher, current.get()
        await self._enter(ctx, token)
        actor = self._actors.find(recipient.type, recipient.key)
        if (actor.queue or actor.line) and self._is_full(actor) and not actor.callers_here(caller):
            await self._wait_for_room([actor], ctx, token)
            actor = self._actors.find(recipient.type, recipient.key)
        delivery = Delivery(message, ctx, actor, caller, token)
        dispatcher.post(delivery)
        interrupted = dispatcher.scheduler.run_now()
        if not delivery.done:
            await dispatcher.wait_for_reply(delivery, token)
        elif interrupted:
            await checkpoint()
        if delivery.error is None:
            return delivery.result
        try:
            raise delivery.error
        finally:
            delivery.error = None  # its traceback refers to the delivery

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
        if not self._interventions and not self._dispatcher.tracer:
            return await self._broadcast(message, topic_id, ctx, cancellation_token)

        with self._span("publish", topic_id, message, ctx), self._dispatcher.busy():
            try:
                message = await self._intervene(
                    "on_publish", message, cancellation_token, message_context=ctx
                )
            except MessageDroppedException:
                return None
            except Exception as error:
                return self._bury(DeadLetter(message, topic_id, sender, error))
            return await self._broadcast(message, topic_id, ctx, cancellation_token)

    async def _broadcast(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None
    ) -> None:
        await self._enter(ctx, token)
        actors, missing = self._subscribers(topic, ctx.sender)
        for actor in actors:
            if (actor.queue or actor.line) and self._is_full(actor):
                await self._wait_for_room(actors, ctx, token)
                actors, missing = self._subscribers(topic, ctx.sender)
                break
        post, sender = self._dispatcher.post, ctx.sender
        for actor in actors:
            post(Delivery(message, MessageContext(sender, topic, False, None, ctx), actor, None, token))
        self._dispatcher.scheduler.wake()
        for recipient, error in missing:
            self._bury(DeadLetter(message, recipient, sender, error))

    def _subscribers(
        self, topic: TopicId, sender: AgentId | None
    ) -> tuple[list[Actor], list[tuple[AgentId, Exception]]]:
        """The actors that a topic reaches, and the ids that it should but cannot."""
        actors, find = [], self._actors.find
        missing: list[tuple[AgentId, Exception]] = []
        for type, key in self._subscriptions.route(topic):
            if sender is None or type != sender.type or key != sender.key:
                try:
                    actors.append(find(type, key))
                except UnknownRecipientError as error:
                    missing.append((AgentId(type, key), error))
        return actors, missing

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, *, sender: AgentId | None = None
    ) -> CancellationToken:
        """Send a message after `delay` seconds, unless the token is cancelled or the runtime stops first.

        The reply is dropped, and a failure becomes a dead letter.
        """
        if not delay >= 0:
            raise ValueError(f"A delay must be 0 seconds or more, not {delay!r}")
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        self._admit(is_rpc=True)
        timer, deadline = CancellationToken(), anyio.current_time() + delay

        async def fire() -> None:
            current.set(None)  # a new chain: whoever set the timer is not waiting for it
            try:
                with anyio.CancelScope() as scope:
                    timer.add_callback(threadsafe(scope.cancel))
                    await anyio.sleep_until(deadline)
            finally:
                self._timers.discard(timer)
            if not timer.is_cancelled():
                try:
                    with suppress(OperationCancelled):  # as asyncio ignores a task that is cancelled
                        await self.send_message(message, recipient, sender=sender)
                except Exception as error:
                    self._bury(DeadLetter(message, recipient, sender, error))

        detach(fire)
        self._timers.add(timer)
        return timer

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    # The way to a mailbox

    def _enter(self, ctx: MessageContext, token: CancellationToken | None) -> Awaitable[None]:
        """Refuse a sender that is cancelled or too late, and make one that is hogging the loop give way."""
        if token is not None:
            token.raise_if_cancelled()
        if self._phase is not _RUNNING:
            self._admit(ctx.is_rpc)
        scheduler = self._dispatcher.scheduler
        if monotonic() > scheduler.slice_end:
            return self._give_way(ctx, token)
        return scheduler.loop().checkpoint_if_cancelled()

    async def _give_way(self, ctx: MessageContext, token: CancellationToken | None) -> None:
        with self._dispatcher.busy():
            await self._dispatcher.scheduler.give_way()
        self._check_again(ctx, token)

    def _check_again(self, ctx: MessageContext, token: CancellationToken | None) -> None:
        """After a wait. A sender that came before a drain began is part of what drains."""
        if token is not None:
            token.raise_if_cancelled()
        if self._phase > Phase.DRAINING:
            self._admit(ctx.is_rpc)

    def _admit(self, is_rpc: bool) -> None:
        if self._phase <= Phase.RUNNING:
            return
        if not (self._in_own_handler() and self._phase <= (Phase.STOPPING if is_rpc else Phase.DRAINING)):
            raise RuntimeStoppedError(f"The runtime is {self._phase.name.lower()}")

    def _in_own_handler(self) -> bool:
        """Whether one of this runtime's handlers is waiting for the current code."""
        delivery = current.get()
        while delivery and not delivery.done:
            if delivery.actor.kind is self._kinds.get(delivery.actor.id.type):
                return True
            delivery = delivery.caller
        return False

    def _is_full(self, actor: Actor) -> bool:
        return actor.line is not None or len(actor.queue or ()) >= self._mailbox_size

    async def _wait_for_room(
        self, actors: list[Actor], ctx: MessageContext, token: CancellationToken | None
    ) -> None:
        # Each line is joined once. Waiting for room in all of them at the same moment could take for ever.
        try:
            for actor in actors:
                if self._is_full(actor):
                    await self._dispatcher.wait_for_room(actor, self._mailbox_size, current.get(), token)
        finally:
            for actor in actors:
                actor.drop_if_unused()
        self._check_again(ctx, token)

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

    def _bury(self, letter: DeadLetter) -> None:
        self._dead_letters.append(letter)
        if len(self._dead_letters) > self._dead_letter_limit:
            del self._dead_letters[0]
        self._dead_letter_count += 1
        report_dead_letter(letter, self._on_dead_letter)

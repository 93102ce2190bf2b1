"""Carries each delivery from its mailbox, through its handler, to exactly one end."""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from ._actor import Actor, Fate
from ._actors import Actors
from ._backend import Loop, Signal, cancellation, threadsafe
from ._cancellation import CancellationToken
from ._context import MessageContext, current, handling
from ._errors import OperationCancelled
from ._mailbox import Delivery, Place, Wait, find_deadlock
from ._protocols import Agent
from ._scheduler import Scheduler
from ._supervision import DeadLetter
from ._tracing import message_span

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


class Dispatcher:
    def __init__(self, actors: Actors, on_dead_letter: Callable[[DeadLetter], None]) -> None:
        self.scheduler = Scheduler(self._handle)
        self.tracer: Tracer | None = None
        self.pending = 0  # deliveries that are not done, and senders that are about to make one
        self.handled = 0
        self.failures = 0
        self._actors, actors.occupy = actors, self.occupy
        self._on_dead_letter = on_dead_letter
        self._unregistered: set[Actor] = set()  # while they still have messages, which a stop must end
        # These two are bound to an event loop, so they go when the runtime falls idle.
        self._idle: anyio.Event | None = None
        self._waiters_loop: Loop | None = None

    def post(self, delivery: Delivery) -> None:
        """Put a delivery in its mailbox. The caller must then wake the scheduler."""
        self.pending += 1
        if delivery.caller is not None:
            delivery.caller.begin_wait(delivery)
        if delivery.actor.put(delivery):
            self.scheduler.ready.append(delivery)

    @contextmanager
    def occupy(self, actor: Actor) -> Iterator[None]:
        """Count this task as a handler of an idle actor, so that a deadlock which runs through it is seen."""
        delivery = Delivery(None, MessageContext(None, None, True), actor, None)
        delivery.scope = anyio.CancelScope()  # it has started, so a stop waits for it
        self.pending += 1
        actor.put(delivery)
        current.set(delivery)
        try:
            yield
        finally:
            self._finish(delivery, None)
            self.scheduler.wake()

    # Handling

    async def _handle(self, delivery: Delivery) -> None:
        actor = delivery.actor
        current.set(delivery)
        if handling.get() is not None:
            handling.set(None)
        error = None
        try:
            agent, token = actor.agent, delivery.token
            if token is not None:
                token.raise_if_cancelled()
            unusual = actor.fate or actor.durable or self.tracer or (token and not delivery.ctx.is_rpc)
            if agent is None or unusual:
                delivery.result = await self._handle_with_care(delivery)
            else:
                if actor.queue and actor.limit > 1:  # it may have been built since these were queued
                    self._start_next(actor)
                delivery.result = await agent.on_message(delivery.message, delivery.ctx)
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = self._on_error(delivery, raised)
        try:
            if actor.fate:
                await self._actors.settle(actor)
        finally:
            self.handled += 1
            self._finish(delivery, error)
        if isinstance(error, KeyboardInterrupt | SystemExit) and not delivery.ctx.is_rpc:
            raise error

    async def _handle_with_care(self, delivery: Delivery) -> Any:
        """The steps that most messages need none of: activation, a publisher's token, a span, a commit."""
        actor = delivery.actor
        with ExitStack() as stack:
            if delivery.token and not delivery.ctx.is_rpc:  # a caller watches its token itself
                stack.callback(delivery.token.add_callback(threadsafe(partial(self.cancel, delivery))))
            if self.tracer:
                stack.enter_context(
                    message_span(self.tracer, "process", actor.id, delivery.message, delivery.ctx)
                )
            agent: Agent | None = actor.agent
            if agent is None or actor.fate:
                agent = await self._actors.activate(actor)
            self._start_next(actor)
            result = await agent.on_message(delivery.message, delivery.ctx)
            if actor.durable:
                await self._actors.commit(actor, agent, delivery.caller)
            return result

    def _on_error(self, delivery: Delivery, error: BaseException) -> BaseException:
        actor = delivery.actor
        if isinstance(error, BaseExceptionGroup):
            cancelled, rest = error.split(anyio.get_cancelled_exc_class())
            if cancelled:
                error = rest or cancellation()
        if type(error) in (anyio.get_cancelled_exc_class(), OperationCancelled):
            delivery.ctx.cancellation_token.cancel()
            error = delivery.cancelled_with or cancellation()  # the original belongs to the worker's scope
        elif isinstance(error, Exception):
            self.failures += 1
            self._actors.supervise(actor)
            if actor.fate:
                self._reconsider_queue(actor)
        if actor.durable and actor.agent is not None and not actor.fate:
            actor.fate = Fate.RESTART  # what it changed was not committed, so go back to what was
        return error

    def _finish(self, delivery: Delivery, error: BaseException | None) -> None:
        actor = delivery.actor
        delivery.done = True
        actor.remove(delivery)
        if actor.queue:
            self._start_next(actor)
        if actor.fate and not actor.running:
            self._unregistered.discard(actor)
        if actor.agent is None:
            actor.drop_if_unused()
        elif self._actors.idle_timeout is not None:
            self._actors.touch(actor)
        if error is not None:
            if delivery.ctx.is_rpc:
                delivery.error = error
            elif not isinstance(error, CancelledError | OperationCancelled):
                self._bury(delivery, error)
        if delivery.waiters:
            for waiter in delivery.waiters:
                waiter.set()
            delivery.waiters = ()
        del delivery.context  # it refers back to the delivery
        if delivery.caller is not None:
            delivery.caller.end_wait(delivery)
            delivery.caller = None
        self.pending -= 1
        if not self.pending and (self._idle or self._waiters_loop):
            self._fall_idle()

    def _start_next(self, actor: Actor) -> None:
        while delivery := actor.next_to_start():
            self.scheduler.ready.append(delivery)
        # A call that came back too late is now an ordinary one, and may close a cycle.
        for delivery in list(actor.returning or ()):
            if not delivery.done and not actor.callers_here(delivery.caller):
                self._end_if_stuck(delivery)

    def _reconsider_queue(self, actor: Actor) -> None:
        """An actor that is to stop refuses its queue; one that is to restart now lets less in at once."""
        for delivery in list(actor.queue or ()):
            if refusal := actor.refusal():
                self.cancel(delivery, refusal)
            elif delivery.caller and not delivery.done and len(actor.running) > 1:
                self._end_if_stuck(delivery)
        for place in actor.line or ():
            place.turn.set()

    def _end_if_stuck(self, delivery: Delivery) -> None:
        if deadlock := find_deadlock(delivery):
            self.cancel(delivery, deadlock)

    def _bury(self, delivery: Delivery, error: BaseException) -> None:
        self._on_dead_letter(DeadLetter(delivery.message, delivery.actor.id, delivery.ctx.sender, error))

    # Ending early

    def cancel(self, delivery: Delivery, reason: BaseException | None = None) -> None:
        """End a delivery with `reason`: now if it has not started, or else when its handler has unwound."""
        if delivery.done or delivery.cancelled_with:
            return
        delivery.cancelled_with = reason or cancellation()
        if delivery.scope is None:
            self._finish(delivery, delivery.cancelled_with)
            self.scheduler.wake()
        else:
            delivery.scope.cancel()
            delivery.ctx.cancellation_token.cancel()

    def refuse_waiting(self, actors: list[Actor], reason: Callable[[Actor], BaseException | None]) -> None:
        """End the deliveries to `actors` that have not started."""
        for actor in actors:
            for delivery in [*(actor.queue or ()), *actor.running]:
                if delivery.scope is None:
                    self.cancel(delivery, reason(actor))

    async def abort(self, reason: Callable[[Actor], BaseException]) -> None:
        """End every delivery, and wait until the handlers have unwound."""
        actors = [*self._actors.all(), *self._unregistered.copy()]
        self.refuse_waiting(actors, reason)
        running = [delivery for actor in actors for delivery in actor.running]
        for delivery in running:
            self.cancel(delivery, reason(delivery.actor))
        for delivery in running:
            await self._unwound(delivery)

    def refuse_unregistered(self, actors: list[Actor]) -> None:
        """Safe in a finalizer: it only marks the actors, and leaves the rest to the event loop."""
        for actor in actors:
            actor.fate = Fate.UNREGISTERED
            if actor.running:
                self._unregistered.add(actor)
        if loop := self._waiters_loop:
            with suppress(RuntimeError):
                loop.call_soon(partial(self.refuse_waiting, actors, Actor.refusal))

    # Waiting

    async def wait_for_reply(self, delivery: Delivery, token: CancellationToken | None) -> None:
        """Wait until a request is done. If the wait is cancelled, so is the request, and it unwinds first."""
        finished = self._signal_when_done(delivery)
        try:
            self._before_waiting(delivery, delivery.caller)
            if token is None:
                await finished.wait()
            else:
                with token.scope():
                    await finished.wait()
        except GeneratorExit:
            raise
        except BaseException:
            self.cancel(delivery)
            await self._unwound(delivery)
            if isinstance(delivery.error, Exception):
                self._bury(delivery, delivery.error)
            raise

    async def _unwound(self, delivery: Delivery) -> None:
        """Wait until a delivery is done, whatever cancels the wait."""
        interruption = None
        while not delivery.done:
            try:
                with anyio.CancelScope(shield=True):
                    await self._signal_when_done(delivery).wait()
            except CancelledError as error:  # `Task.cancel` ignores shields
                interruption = error
        if interruption:
            raise interruption

    def _signal_when_done(self, delivery: Delivery) -> Signal:
        signal = self.scheduler.loop().signal()
        delivery.waiters += (signal,)
        return signal

    async def wait_for_room(
        self, actor: Actor, size: float, caller: Delivery | None, token: CancellationToken | None
    ) -> None:
        """Wait in line until an actor's mailbox holds fewer than `size` messages."""
        place = Place(actor, size)
        line = actor.line = actor.line or deque()
        line.append(place)
        if caller:
            caller.begin_wait(place)
        try:
            with self.busy(), token.scope() if token else nullcontext():
                while line[0] is not place or place.room() <= 0:
                    self._before_waiting(place, caller)
                    await place.turn.wait()
                    place.turn = anyio.Event()
        finally:
            if caller:
                caller.end_wait(place)
            line.remove(place)
            actor.line = line or None
            actor.call_next_in_line()

    def _before_waiting(self, wait: Wait, caller: Delivery | None) -> None:
        self._waiters_loop = self.scheduler.loop()
        if caller and wait not in wait.actor.running and (deadlock := find_deadlock(wait)):
            raise deadlock

    # Idleness

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep the runtime from looking idle while a sender is on its way to a mailbox."""
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1
            if not self.pending:
                self._fall_idle()

    async def until_idle(self) -> None:
        self.scheduler.wake()  # for what an earlier event loop left
        while self.pending:
            self._idle = self._idle or anyio.Event()
            await self._idle.wait()

    def _fall_idle(self) -> None:
        if self._idle:
            self._idle.set()
        self._idle = self._waiters_loop = None

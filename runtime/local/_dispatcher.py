"""Carries each envelope from its mailbox, through its handler, to exactly one end."""

from __future__ import annotations

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio

from .._agent import has_state
from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import (
    DeadlockError,
    OperationCancelled,
    RuntimeStoppedError,
    UndeliverableException,
    error_of_exit,
)
from .._state_edits import undone_on_failure
from .._supervision import DeadLetter, DeadLetterLog
from .._support._event_loop import Loop, Wakeup, cancellation, threadsafe
from .._tracing import message_span
from ._actor import ActorCell, Directive, current
from ._lifecycle import Actors
from ._mailbox import BlockedSender, Envelope, Wait, find_deadlock
from ._scheduler import Scheduler
from ._waits import note_chain

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

COMMIT_PATIENCE = 0.5
"""Seconds for which a caller that has given up waits for the commit of a handler that has ended."""

_set_current = current.set  # Python 3.11 would bind it again for each message


class Passivation:
    """What an actor counts as handling while it is saved and closed."""


@dataclass(slots=True)
class _Pause:
    """Takes a place in an actor's mailbox, for work that must come between two messages."""

    work: Callable[[], Awaitable[None]]
    error: Exception | None = None


class Dispatcher:
    handle_durably: Callable[[Envelope[ActorCell]], Awaitable[Any]]  # set if the store can keep mail

    def __init__(self, actors: Actors, dead_letters: DeadLetterLog) -> None:
        self.scheduler = Scheduler(self._handle)
        self.tracer: Tracer | None = None
        self.pending = 0  # envelopes that are not done, and senders that are about to make one
        self.handled = 0
        self.failures = 0
        self._actors, actors.occupy = actors, self.occupy
        self.on_dead_letter, self.traffic = dead_letters.add, dead_letters.traffic
        self._unregistered: set[ActorCell] = set()  # while they still have messages, which a stop must end
        # These two are bound to an event loop, so they go when the runtime falls idle.
        self._idle: anyio.Event | None = None
        self._waiters_loop: Loop | None = None

    def post(self, envelope: Envelope[ActorCell]) -> None:
        """Put an envelope in its mailbox. The caller must then wake the scheduler."""
        self.pending += 1
        if envelope.caller is not None:
            envelope.caller.begin_wait(envelope)
        if envelope.actor.put(envelope):
            self.scheduler.ready.append(envelope)

    def starts_at_once(self, envelope: Envelope[ActorCell]) -> bool:
        return envelope in envelope.actor.running and self.scheduler.is_unlimited

    def post_to_all(
        self, actors: list[ActorCell], message: Any, publish: MessageContext, token: CancellationToken | None
    ) -> None:
        """`post` an envelope for each subscriber. None of them has a caller."""
        ready, sender, topic = self.scheduler.ready, publish.sender, publish.topic_id
        self.pending += len(actors)
        for actor in actors:
            envelope = Envelope(
                message, MessageContext(sender, topic, False, None, publish), actor, None, token
            )
            if actor.put(envelope):
                ready.append(envelope)

    @contextmanager
    def occupy(self, actor: ActorCell) -> Iterator[None]:
        """Count this task as a handler of an idle actor, so that a deadlock which runs through it is seen."""
        envelope = Envelope(Passivation(), MessageContext(None, None, True), actor, None)
        envelope.scope = anyio.CancelScope()  # it has started, so a stop waits for it
        envelope.started = monotonic()
        self.pending += 1
        actor.put(envelope)
        current.set(envelope)
        try:
            yield
        finally:
            self._finish(envelope, None)
            self.scheduler.wake()

    # Handling

    async def _handle(self, envelope: Envelope[ActorCell]) -> None:
        actor = envelope.actor
        _set_current(envelope)
        error = None
        try:
            agent, token = actor.agent, envelope.token
            if token is not None:
                token.raise_if_cancelled()
            unusual = actor.directive or actor.durable or self.tracer or (token and not envelope.ctx.is_rpc)
            if agent is None or unusual or self.traffic.on_message:
                is_stored = (
                    actor.id.type in self._actors.durable_types and type(envelope.message) is not _Pause
                )
                envelope.result = await (self.handle_durably if is_stored else self._handle_slowly)(envelope)
            else:
                if actor.queue and actor.limit > 1:  # it may have been built since these were queued
                    self._start_next(actor)
                envelope.result = await agent.on_message(envelope.message, envelope.ctx)
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = self.on_error(envelope, raised)
        try:
            if actor.directive:
                await self._actors.settle(actor)
        finally:
            self.handled += 1
            self._finish(envelope, error)
        if error is not None:
            if isinstance(error, KeyboardInterrupt) and not envelope.ctx.is_rpc:
                raise error
            del error  # its traceback refers to this frame

    async def _handle_slowly(self, envelope: Envelope[ActorCell]) -> Any:
        """The steps that most messages need none of: activation, a publisher's token, a span, a commit."""
        actor = envelope.actor
        if type(envelope.message) is _Pause:
            return await self._pause(envelope, envelope.message)
        with ExitStack() as stack:
            if envelope.token and not envelope.ctx.is_rpc:  # a caller watches its token itself
                stack.callback(envelope.token.add_callback(threadsafe(partial(self.cancel, envelope))))
            agent = actor.agent
            if self.tracer:
                stack.enter_context(
                    message_span(self.tracer, "process", actor.id, envelope.message, envelope.ctx)
                )
            if agent is None or actor.directive:
                agent = await self._actors.activate(actor)
                if actor.id.type in self._actors.durable_types:
                    raise UndeliverableException(
                        f"{actor.id} has turned out to be durable, so send this again"
                    )
            self._start_next(actor)
            if self.traffic.on_message:
                self.traffic.on_message(envelope.message, actor.id, envelope.ctx)
            if not actor.durable:
                return await agent.on_message(envelope.message, envelope.ctx)
            has_come_back = actor.callers_here(envelope.caller)
            async with undone_on_failure(agent) if has_come_back else nullcontext():
                result = await agent.on_message(envelope.message, envelope.ctx)
            await self._actors.commit(actor, agent, envelope.caller)
            return result

    async def between_messages(self, actor: ActorCell, work: Callable[[], Awaitable[None]]) -> None:
        """Do something with an actor at a moment when it has no message half handled."""
        if actor.callers_here(caller := current.get()):
            raise DeadlockError(f"The state of {actor.id} was asked for from within one of its own messages")
        if not any(envelope.scope for envelope in actor.running):
            return await work()
        # It has a token and is no request, so it takes the slow path, where it is told from a message.
        envelope = Envelope(
            _Pause(work), MessageContext(None, None, False), actor, caller, CancellationToken()
        )
        self.post(envelope)
        self.scheduler.wake()
        await self.wait_for_reply(envelope, None)
        if envelope.message.error:
            raise envelope.message.error
        return None

    async def _pause(self, envelope: Envelope[ActorCell], pause: _Pause) -> None:
        def others() -> Iterator[Envelope[ActorCell]]:
            """An actor may handle several messages at once."""
            return (
                each for each in envelope.actor.running if each.scope and type(each.message) is not _Pause
            )

        try:
            while other := next(others(), None):
                await self._signal_when_done(other).wait()
            await pause.work()
        except Exception as error:
            pause.error = error

    def on_error(self, envelope: Envelope[ActorCell], error: BaseException) -> BaseException:
        """Supervise the actor of a handler that has raised. Gives the error for the envelope to end with."""
        actor = envelope.actor
        if isinstance(error, BaseExceptionGroup):
            cancelled, rest = error.split(anyio.get_cancelled_exc_class())
            if cancelled:
                error = rest or cancellation()
        if isinstance(error, SystemExit):
            error = error_of_exit(error)
        if type(error) in (anyio.get_cancelled_exc_class(), OperationCancelled):
            envelope.ctx.cancellation_token.cancel()
            error = envelope.cancelled_with or cancellation()  # the original belongs to the worker's scope
        elif isinstance(error, Exception):
            self.failures += 1
            self._actors.supervise(actor)
            if actor.directive:
                self._reconsider_queue(actor)
        agent = actor.agent
        if (
            actor.durable
            and agent
            and not actor.directive
            and (has_state(agent) or getattr(agent, "durable", False))
        ):
            actor.directive = Directive.RESTART  # what it changed was not committed, so go back to what was
        return error

    def _finish(self, envelope: Envelope[ActorCell], error: BaseException | None) -> None:
        actor = envelope.actor
        envelope.done = True
        actor.remove(envelope)
        if actor.queue:
            self._start_next(actor)
        if actor.directive and not actor.running:
            self._unregistered.discard(actor)
        if actor.agent is None:
            actor.drop_if_unused()
        elif self._actors.idle_timeout is not None:
            self._actors.touch(actor)
        if error is not None:
            if envelope.ctx.is_rpc:
                envelope.error = error
            elif not (
                isinstance(error, CancelledError | OperationCancelled) or envelope.ctx.outlives_envelope
            ):
                self._dead_letter(envelope, error)
        if envelope.waiters:
            for waiter in envelope.waiters:
                waiter.set()
            envelope.waiters = ()
        del envelope.context  # it refers back to the envelope
        if envelope.caller is not None:
            envelope.caller.end_wait(envelope)
            envelope.caller = None
        self.pending -= 1
        if not self.pending and (self._idle or self._waiters_loop):
            self._signal_idle()

    def _start_next(self, actor: ActorCell) -> None:
        actor.start_queued(self.scheduler.ready)
        if actor.returning:
            # A call that came back too late is now an ordinary one, and may close a cycle.
            for envelope in actor.returning.copy():
                if not envelope.done and not actor.callers_here(envelope.caller):
                    self._end_if_stuck(envelope)

    def _reconsider_queue(self, actor: ActorCell) -> None:
        """An actor that is to stop refuses its queue; one that is to restart now lets less in at once."""
        for envelope in list(actor.queue or ()):
            if (refusal := actor.refusal()) and actor.id.type not in self._actors.durable_types:
                self.cancel(envelope, refusal)
            elif envelope.caller and not envelope.done and len(actor.running) > 1:
                self._end_if_stuck(envelope)
        for blocked in actor.line or ():
            blocked.turn.set()

    def _end_if_stuck(self, envelope: Envelope[ActorCell]) -> None:
        if deadlock := find_deadlock(envelope):
            self.cancel(envelope, deadlock)

    def _dead_letter(self, envelope: Envelope[ActorCell], error: BaseException) -> None:
        self.on_dead_letter(DeadLetter(envelope.message, envelope.actor.id, envelope.ctx.sender, error))

    # Ending early

    def cancel(self, envelope: Envelope[ActorCell], reason: BaseException | None = None) -> None:
        """End an envelope with `reason`: now if it has not started, or else when its handler has unwound."""
        if envelope.done or envelope.cancelled_with:
            return
        envelope.cancelled_with = reason or cancellation()
        if envelope.scope is None:
            self._finish(envelope, envelope.cancelled_with)
            self.scheduler.wake()
        else:
            envelope.scope.cancel()
            envelope.ctx.cancellation_token.cancel()

    def refuse_waiting(
        self, actors: list[ActorCell], reason: Callable[[ActorCell], BaseException | None]
    ) -> None:
        """End the envelopes to `actors` that have not started."""
        for actor in actors:
            for envelope in [*(actor.queue or ()), *actor.running]:
                if envelope.scope is None:
                    self.cancel(envelope, reason(actor))

    async def abort(self, reason: Callable[[ActorCell], BaseException]) -> None:
        """End every envelope, and wait until the handlers have unwound."""
        actors = [*self._actors.all(), *self._unregistered.copy()]
        self.refuse_waiting(actors, reason)
        running = [envelope for actor in actors for envelope in actor.running]
        for envelope in running:
            self.cancel(envelope, reason(envelope.actor))
        for envelope in running:
            await self.unwound(envelope)

    def refuse_unregistered(self, actors: list[ActorCell]) -> None:
        """Safe in a finalizer: it only marks the actors, and leaves the rest to the event loop."""
        for actor in actors:
            actor.directive = Directive.UNREGISTERED
            if actor.running:
                self._unregistered.add(actor)
        if loop := self._waiters_loop:
            with suppress(RuntimeError):
                loop.call_soon(partial(self.refuse_waiting, actors, ActorCell.refusal))

    # Waiting

    async def wait_for_reply(self, envelope: Envelope[ActorCell], token: CancellationToken | None) -> None:
        """Wait until a request is done. If the wait is cancelled, so is the request, and it unwinds first."""
        finished = self._signal_when_done(envelope)
        try:
            self._before_waiting(envelope, envelope.caller)
            if token is None:
                await finished.wait()
            else:
                with token.scope():
                    await finished.wait()
        except GeneratorExit:
            raise
        except BaseException as error:
            await self.abandon(envelope, error)
            raise

    async def abandon(self, envelope: Envelope[ActorCell], cause: BaseException) -> None:
        """Cancel a request whose caller waits no longer, and let it unwind."""
        if not isinstance(cause, Exception):
            note_chain(cause, envelope)
        self.cancel(envelope)
        if envelope.ctx.outlives_envelope:
            # It may have an outage to wait out. A cancel scope around a `gather` cancels this task again on
            # each pass of the event loop, so to hold out against that would spin for as long.
            while not envelope.done:
                with anyio.move_on_after(COMMIT_PATIENCE, shield=True):
                    await self.until_done(envelope)
                if envelope.ctx.only_commits:
                    break
        else:
            await self.unwound(envelope)
        is_resumed = envelope.ctx.outlives_envelope and isinstance(envelope.error, RuntimeStoppedError)
        if isinstance(envelope.error, Exception) and not is_resumed:
            self._dead_letter(envelope, envelope.error)

    async def until_done(self, envelope: Envelope[ActorCell]) -> None:
        if not envelope.done:
            await self._signal_when_done(envelope).wait()

    async def unwound(self, envelope: Envelope[ActorCell]) -> None:
        """Wait until an envelope is done, whatever cancels the wait."""
        interruption = None
        while not envelope.done:
            try:
                with anyio.CancelScope(shield=True):
                    await self._signal_when_done(envelope).wait()
            except CancelledError as error:  # `Task.cancel` ignores shields
                interruption = error
        if interruption:
            raise interruption

    def _signal_when_done(self, envelope: Envelope[ActorCell]) -> Wakeup:
        signal = self.scheduler.loop().signal()
        envelope.waiters += (signal,)
        return signal

    async def wait_for_room(
        self,
        actor: ActorCell,
        size: float,
        caller: Envelope[ActorCell] | None,
        token: CancellationToken | None,
    ) -> None:
        """Wait in line until an actor's mailbox holds fewer than `size` messages."""
        blocked = BlockedSender(actor, size)
        line = actor.line = actor.line or deque()
        line.append(blocked)
        if caller:
            caller.begin_wait(blocked)
        try:
            with self.busy(), token.scope() if token else nullcontext():
                while line[0] is not blocked or blocked.room() <= 0:
                    self._before_waiting(blocked, caller)
                    await blocked.turn.wait()
                    blocked.turn = anyio.Event()
        except anyio.get_cancelled_exc_class() as error:
            note_chain(error, blocked)
            raise
        finally:
            if caller:
                caller.end_wait(blocked)
            line.remove(blocked)
            actor.line = line or None
            actor.wake_next_sender()

    def _before_waiting(self, wait: Wait, caller: Envelope[ActorCell] | None) -> None:
        self._waiters_loop = self.scheduler.loop()
        if caller and wait not in wait.actor.running and (deadlock := find_deadlock(wait)):
            raise deadlock

    # Idleness

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep the runtime from looking idle while a sender is on its way to a mailbox."""
        self.hold()
        try:
            yield
        finally:
            self.let_go()

    @contextmanager
    def not_busy(self) -> Iterator[None]:
        """Within `busy`, for a part that keeps its own count."""
        self.let_go()
        try:
            yield
        finally:
            self.hold()

    def hold(self) -> None:
        self.pending += 1

    def let_go(self) -> None:
        self.pending -= 1
        if not self.pending:
            self._signal_idle()

    async def until_idle(self) -> None:
        self.scheduler.wake()  # for what an earlier event loop left
        while self.pending:
            self._idle = self._idle or anyio.Event()
            await self._idle.wait()

    def _signal_idle(self) -> None:
        if self._idle:
            self._idle.set()
        self._idle = self._waiters_loop = None

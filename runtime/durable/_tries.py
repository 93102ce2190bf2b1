"""From a letter to its outcome: load the actor, run the handler, and judge how that has ended."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from .._agent import has_state, require_state
from .._errors import (
    DuplicateMessageError,
    OtherCodeError,
    RuntimeStoppedError,
    SerializationError,
    UndeliverableException,
)
from .._protocols import Agent
from .._support._event_loop import is_being_cancelled, is_cancellation
from .._support._future import Future
from .._support._logging import logger
from .._tracing import message_span, span_of
from ..local._actor import ActorCell, Directive
from ..local._mailbox import Envelope
from ..local._sender import Phase
from ..serialization._codec import decode_value, encode_value
from ..serialization._values import UnknownShapeError, pack
from ._attempt import Attempt, Handler, Seal
from ._crashes import Crashes
from ._delivery import Delivery
from ._history import DEAD
from ._labels import indexed_fields, labels_of
from ._letters import subject_token
from ._mail import Stored
from ._outcomes import (
    Failed,
    Outcome,
    Paused,
    Replied,
    Settled,
    Unreadable,
    progress_of,
)
from ._pauses import Pause
from ._records import CANCELLED, GONE, encode_error
from ._storage import Lease
from ._timers import drop_unchanged

if TYPE_CHECKING:
    from ._engine import Engine


class Holder(Protocol):
    """The driver, as its running attempt knows it."""

    engine: Engine

    def let_calls_in(self) -> None: ...

    def stop_looking(self) -> None: ...


class LeasedAttempt(Attempt):
    def __init__(
        self, holder: Holder, lease: Lease, envelope: Envelope[ActorCell], delivery: Delivery
    ) -> None:
        Attempt.__init__(self, holder.engine, delivery)
        self._holder, self.lease, self.envelope = holder, lease, envelope

    def commit_progress(self) -> Future[None]:
        return commit_progress(self.engine, self.lease, self.delivery)

    def let_calls_in(self) -> None:
        self._holder.let_calls_in()

    async def state(self) -> bytes | None:
        """Its labels go in the outbox."""
        actor = self.envelope.actor
        agent: Any = actor.agent
        if agent is None or not has_state(agent):
            return None
        if pack_state := getattr(agent, "_pack_state", None):
            packed: bytes = await pack_state(actor.carried)
            values: Callable[[str], object] = partial(getattr, agent.state)
        else:
            saved = {**actor.carried, **await agent.save_state()}
            packed, values = pack(saved), saved.get
        if hasattr(agent, "indexed") and (fields := indexed_fields(type(agent))):
            self.outbox.labels = labels_of(fields, values)
        return packed

    def seal(self, seal: Seal) -> None:
        super().seal(seal)
        self._holder.stop_looking()


def commit_progress(engine: Engine, lease: Lease, delivery: Delivery) -> Future[None]:
    if not (delivery.history.unsaved or delivery.along):
        return lease.flushed()
    if delivery.is_started:
        return lease.commit(progress_of(delivery, engine.clock))
    delivery.start = lease.commit(progress_of(delivery, engine.clock))
    return delivery.start


async def outcome_of(attempt: LeasedAttempt) -> Outcome | None:
    """None if it is a timer that has been replaced or called off since it was read."""
    engine, lease, delivery, history = attempt.engine, attempt.lease, attempt.delivery, attempt.history
    letter = delivery.letter
    if delivery.is_repeat:
        await lease.flushed().get()
    if (stored := delivery.stored) and stored.when and delivery.may_be_stale:
        await lease.flushed().get()
        if not await engine.storage.has_mail(lease.address, stored.mail.name, letter.id).get():
            return None
    if history.parts:
        if receipt := history.settled(letter):
            return Settled(receipt.outcome, receipt)
        if history.has_other_message(letter):
            problem = f"{letter.recipient} has had another message with the id {letter.message_id!r}"
            return Settled(encode_error(DuplicateMessageError(problem)))
        if dead := history.parts.get(DEAD):  # its sender is trying again
            discard = partial(engine.storage.discard_dead, lease.address, letter.id, dead)
            attempt.outbox.actions.append(partial(engine.in_background, discard))
    if letter.verb == "result":  # it came behind its message, which would have left a record
        return Settled(GONE)
    if engine.kept and (kept := engine.kept.pop((lease.address, letter.id), None)):
        attempt.take_over(kept)
    outcome = await (_try if engine.dispatcher.tracer is None else _try_in_span)(attempt)
    if isinstance(outcome, Failed):
        outcome = after_failure(engine, lease, delivery, outcome)
    elif attempt.outbox.timers:
        await drop_unchanged(engine, attempt.outbox)
    if history.holds_actor and not (isinstance(outcome, Paused) and not outcome.pause.error):
        held_up = await engine.storage.parked(lease.address, signals=False)
        delivery.held_up = [Stored.load(mail) for mail in held_up if mail.name != delivery.name]
    return outcome


async def _try(attempt: LeasedAttempt) -> Outcome:
    engine, lease, delivery, handler = attempt.engine, attempt.lease, attempt.delivery, None
    letter, history, actor = delivery.letter, delivery.history, attempt.envelope.actor
    if history.parts and (reply := history.cancelled_with(letter)):
        return Failed(reply, is_cancelled=True)
    try:
        if delivery.stored:
            delivery.message = decode_value(engine.codec, letter.body, whole=True)
    except UnknownShapeError as error:
        return _left_to_others(engine, delivery, error) or _failed(SerializationError(str(error)))
    except SerializationError as error:
        return _failed(error)
    try:
        if delivery.is_suspect:
            await attempt.count_crash(is_certain=lease.follows_a_crash)
        agent = actor.agent
        if agent is None or actor.directive or history.holds_actor or actor.loaded != lease.state:
            try:
                agent = await _load(lease, actor, attempt)
                if lease.state not in (None, actor.loaded) and hasattr(agent, "_unpack_state"):
                    agent._unpack_state(lease.state)  # newer code may have made the last wait
            except Exception as error:
                is_states = lease.state is not None and not isinstance(error, UndeliverableException)
                is_newer = isinstance(error, OtherCodeError)
                may_wait = is_newer or (
                    is_states and await engine.worker.has_peer(subject_token(actor.id.type))
                )
                if may_wait and (left := _left_to_others(engine, delivery, error)):
                    if delivery.is_suspect:  # its next holder counts this again, and nothing has died
                        history.set_crashes(max(history.crashes - 1, int(Crashes.FORGIVEN)))
                    return left
                raise
        if history.parts and (reply := history.cancelled_with(letter)):
            return Failed(reply, is_cancelled=True)
        attempt.agent, attempt.starts_from, attempt.committed = agent, actor.loaded, lease.state
        handler = Handler(attempt, letter, delivery.request)
        reply = await handler.run(delivery.message)
        if attempt.sealed:  # it has caught the cancellation
            return await _waiting(attempt)
        if attempt.running:
            await attempt.finish_calls()
        attempt.is_open = False
        encoded = encode_value(engine.codec, reply)
        if letter.verb == "load_state":
            actor.carried = {}
        state = await attempt.state()
        if state is None and getattr(agent, "durable", False):
            require_state(agent, unless_bare=True)  # the handler may have given it a field
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        if attempt.sealed and not (attempt.interruption or lease.fault):
            return await _waiting(attempt)
        if attempt.interruption or lease.fault or _is_cut_off(engine, attempt.envelope, error):
            raise
        if handler is None:
            return _failed(error)
        is_untouched = not delivery.is_started
        if (
            isinstance(error, OtherCodeError)
            and is_untouched
            and await engine.worker.has_peer(subject_token(actor.id.type))
        ):
            actor.directive = actor.directive or Directive.RESTART
            return _left_to_others(engine, delivery, error) or _failed(error)
        if handler.is_past_wait():
            await _keep_held_agents(attempt, lease.state)
        fate = handler.fate_of(error)
        if fate == "diverged" and not history.was_passed:
            return _paused(lease, delivery, Pause(error=encode_error(error), has_diverged=True), error)
        return Failed(handler.outcome_of(error), error, True, fate == "cancelled")
    attempt.check()
    return Replied(encoded, None if state == lease.state else state, attempt.outbox)


async def _waiting(attempt: LeasedAttempt) -> Paused:
    assert attempt.sealed is not None
    (pause, state, waits), lease = attempt.sealed, attempt.lease
    attempt.history.note_wait(attempt.sends.so_far(), waits)
    await _keep_held_agents(attempt, state)
    paused = _paused(lease, attempt.delivery, pause)
    return paused._replace(state=None if state == lease.state else state, outbox=attempt.outbox)


async def _keep_held_agents(attempt: Attempt, state: bytes | None) -> None:
    """A handler that has waited may get no further, and then leaves `state`, which is that of its last wait.

    But its agents must not forget the calls that they have made since. A turn that was open has just been
    given up, so those calls are in their histories too.
    """
    if state and (repack := getattr(attempt.agent, "_repack_held", None)):
        with suppress(Exception):  # an agent that can't be saved now stays as it was at the wait
            later = await repack(state)
            attempt.history.set_state_if_given_up(None if later == state else later)


def after_failure(engine: Engine, lease: Lease, delivery: Delivery, failed: Failed) -> Outcome:
    """Stored mail outlasts a model's outage. A handler that has waited is not passed, whatever failed."""
    history, error = delivery.history, failed.error
    may_retry = failed.is_fault and (history.has_waited or not delivery.has_caller)
    if may_retry and error and (delay := engine.options.retry(error, history.retries)) is not None:
        history.note_retry()
        return _paused(lease, delivery, Pause(until=engine.clock.now() + delay, retrying=failed.reply))
    if history.has_waited and not failed.is_cancelled:
        error = error if failed.is_fault else RuntimeError("The handler let a task's cancellation out")
        return _paused(lease, delivery, Pause(error=encode_error(error) if error else failed.reply), error)
    return failed


def _paused(lease: Lease, delivery: Delivery, pause: Pause, error: BaseException | None = None) -> Paused:
    history = delivery.history
    history.open(delivery.letter, delivery.message)
    history.hold_actor(lease.state)
    if history.unreadable_since(delivery.letter) is not None and not pause.error:
        history.set_unreadable(delivery.letter, None)  # others have their time anew for its next run
    history.set_crashes(int(Crashes.FORGIVEN))
    return Paused(pause, error=error)


async def _load(lease: Lease, actor: ActorCell, attempt: Attempt) -> Agent:
    """An agent that holds what is committed. Another worker may have committed since it was built."""
    while True:
        agent = await attempt.engine.actors.activate(actor)
        if actor.loaded == attempt.history.start_from(lease.state) or lease.fault:
            return agent
        await attempt.engine.actors.discard(actor)


def _left_to_others(engine: Engine, delivery: Delivery, error: Exception) -> Unreadable | None:
    """Unless they have had their time."""
    letter, history, now = delivery.letter, delivery.history, time.time()
    if (since := history.unreadable_since(letter)) is None and engine.options.handover_timeout:
        logger.warning("%s is left to a worker with other code. %s", letter.recipient, error)
        history.set_unreadable(letter, since := now)
    return Unreadable() if now < (since or 0) + engine.options.handover_timeout else None


def _is_cut_off(engine: Engine, envelope: Envelope[ActorCell], error: BaseException) -> bool:
    if isinstance(envelope.cancelled_with or error, RuntimeStoppedError):
        return engine.phase >= Phase.STOPPING
    return is_cancellation(error) and envelope.cancelled_with is None and is_being_cancelled()


async def _try_in_span(attempt: LeasedAttempt) -> Outcome:
    engine, delivery = attempt.engine, attempt.delivery
    tracer, message, parent = engine.dispatcher.tracer, delivery.message, None
    assert tracer is not None and delivery.request is not None
    if delivery.stored:
        parent = span_of(delivery.letter.trace) if delivery.letter.trace else None
        with suppress(SerializationError):
            message = decode_value(engine.codec, delivery.letter.body)
    with message_span(tracer, "process", attempt.envelope.actor.id, message, delivery.request, parent):
        return await _try(attempt)


def _failed(error: BaseException) -> Failed:
    return Failed(encode_error(error) if isinstance(error, Exception) else CANCELLED, error)

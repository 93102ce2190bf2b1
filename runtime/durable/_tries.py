"""From a letter to its outcome: load the actor, run the handler, and judge how that has ended."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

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
from .._support._logging import logger
from .._tracing import message_span, span_of
from ..local._actor import ActorCell, Directive
from ..local._mailbox import Envelope
from ..local._sender import Phase
from ..serialization._codec import decode_value, encode_value
from ..serialization._values import UnknownShapeError, pack
from ._attempt import Attempt, Delivery, Handler, Outbox
from ._crashes import Crashes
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
)
from ._pauses import Pause
from ._records import CANCELLED, GONE, encode_error
from ._storage import Lease
from ._timers import drop_unchanged

if TYPE_CHECKING:
    from ._engine import Engine


async def outcome_of(lease: Lease, envelope: Envelope[ActorCell], attempt: Attempt) -> Outcome | None:
    """None if it is a timer that has been replaced or called off since it was read."""
    engine, delivery, history = attempt.engine, attempt.delivery, attempt.history
    letter = delivery.letter
    if delivery.is_repeat:
        await lease.flushed().get()
    if (stored := delivery.stored) and stored.when:
        await lease.flushed().get()
        if not await engine.storage.has_mail(lease.address, stored.mail.name, letter.id).get():
            return None
    if history.parts:
        if receipt := history.settled(letter):
            return Settled(receipt.outcome, receipt)
        if history.has_other_message(letter):
            problem = f"{letter.recipient} has had another message with the id {letter.message_id!r}"
            return Settled(encode_error(DuplicateMessageError(problem)))
    if letter.verb == "result":  # it came behind its message, which would have left a record
        return Settled(GONE)
    if engine.kept and (kept := engine.kept.pop((lease.address, letter.id), None)):
        attempt.take_over(kept)
    with _span(engine, envelope.actor, delivery):
        outcome = await _try(lease, envelope, attempt)
    if isinstance(outcome, Failed):
        outcome = after_failure(engine, lease, delivery, outcome)
    elif attempt.outbox.timers:
        await drop_unchanged(engine, attempt.outbox)
    if history.holds_actor and not (isinstance(outcome, Paused) and not outcome.pause.error):
        held_up = await engine.storage.parked(lease.address, signals=False)
        delivery.held_up = [Stored.load(mail) for mail in held_up if mail.name != delivery.name]
    return outcome


async def _try(lease: Lease, envelope: Envelope[ActorCell], attempt: Attempt) -> Outcome:
    engine, delivery, handler = attempt.engine, attempt.delivery, None
    letter, history, actor = delivery.letter, delivery.history, envelope.actor
    if history.parts and (reply := history.cancelled_with(letter)):
        return Failed(reply, is_cancelled=True)
    try:
        message = decode_value(engine.codec, letter.body, whole=True) if delivery.stored else delivery.message
    except UnknownShapeError as error:
        return _left_to_others(engine, delivery, error) or _failed(SerializationError(str(error)))
    except SerializationError as error:
        return _failed(error)
    delivery.method = getattr(message, "_method_name", None)
    try:
        if delivery.is_suspect:
            await attempt.count_crash()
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
                        history.set_crashes(history.crashes - 1)
                    return left
                raise
        if history.parts and (reply := history.cancelled_with(letter)):
            return Failed(reply, is_cancelled=True)
        attempt.agent, handler = agent, Handler(attempt, letter, delivery.request)
        reply = await handler.run(message)
        if attempt.sealed:  # it has caught the cancellation
            return _waiting(lease, attempt)
        if attempt.running:
            await attempt.finish_calls()
        attempt.is_open = False
        encoded = encode_value(engine.codec, reply)
        if getattr(agent, "durable", False):
            require_state(agent, unless_bare=True)  # the handler may have given it a field
        if letter.verb == "load_state":
            actor.carried = {}
        state = await packed_state(actor, attempt.outbox)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        if attempt.sealed and not (attempt.interruption or lease.fault):
            return _waiting(lease, attempt)
        if attempt.interruption or lease.fault or _is_cut_off(engine, envelope, error):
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
        fate = handler.fate_of(error)
        if fate == "diverged":
            return _paused(lease, delivery, Pause(error=encode_error(error), has_diverged=True), error)
        return Failed(handler.outcome_of(error), error, True, fate == "cancelled")
    attempt.check()
    return Replied(encoded, None if state == lease.state else state, attempt.outbox)


def _waiting(lease: Lease, attempt: Attempt) -> Paused:
    assert attempt.sealed is not None
    (pause, state), history = attempt.sealed, attempt.history
    history.note_wait(attempt.all_sent)
    paused = _paused(lease, attempt.delivery, pause)
    return paused._replace(state=None if state == lease.state else state, outbox=attempt.outbox)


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
    history.open(delivery.letter, delivery.method)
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


def _span(engine: Engine, actor: ActorCell, delivery: Delivery) -> AbstractContextManager[None]:
    if (tracer := engine.dispatcher.tracer) is None or delivery.request is None:
        return nullcontext()
    message, parent = delivery.message, None
    if delivery.stored:
        parent = span_of(delivery.letter.trace) if delivery.letter.trace else None
        with suppress(SerializationError):
            message = decode_value(engine.codec, delivery.letter.body)
    return message_span(tracer, "process", actor.id, message, delivery.request, parent)


async def packed_state(actor: ActorCell, outbox: Outbox) -> bytes | None:
    """Its labels go in the outbox."""
    agent: Any = actor.agent
    if agent is None or not has_state(agent):
        return None
    if pack_state := getattr(agent, "_pack_state", None):
        packed: bytes = await pack_state(actor.carried)
        values: Callable[[str], object] = partial(getattr, agent.state)
    else:
        saved = actor.carried | dict(await agent.save_state())
        packed, values = pack(saved), saved.get
    if fields := indexed_fields(type(agent)):
        outbox.labels = labels_of(fields, values)
    return packed


def _failed(error: BaseException) -> Failed:
    return Failed(encode_error(error) if isinstance(error, Exception) else CANCELLED, error)

"""Takes a durable actor's envelopes through the engine.

Stored mail is handled in envelopes of its own, so that it starts new chains and is cancelled with no caller.
A request, or a wake-up from the poller, takes the lock and then steps back for each letter that was due.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import Any, cast

import anyio

from .._context import MessageContext
from .._errors import DeadlockError, RuntimeStoppedError, SerializationError, UnknownRecipientError
from .._protocols import Agent
from .._support._event_loop import Signal, is_being_cancelled, is_cancellation
from .._support._logging import logger
from .._tracing import message_span
from ..durable._attempt import Delivery, context_of
from ..durable._engine import Engine
from ..durable._history import MessageHistory
from ..durable._letters import address_of, id_at
from ..durable._mail import Stored
from ..durable._owner import Handled, HandOver, Owner
from ..durable._records import dead_letter, result_of
from ..serialization._codec import decode_value
from ._actor import Actor, Blameless, StepBack
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._locks import Lease, Locks
from ._mailbox import Envelope
from ._requests import Request, delivery_of, handlers_above, reenter
from ._sender import Phase, Sender

_WAKE = object()  # the message of an envelope that only brings in stored mail
_PAGE = 64
_MOST_WAKES = 1_000  # from the poller, at a time
_ASIDE_SECONDS = 0.5


class DurableActors:
    def __init__(self, engine: Engine, actors: Actors, dispatcher: Dispatcher, sender: Sender) -> None:
        self.locks = Locks(engine.ledger, dispatcher.cancel)
        self._engine, self._ledger = engine, engine.ledger
        self._actors, self._dispatcher, self._sender = actors, dispatcher, sender
        self._wakes: dict[str, Envelope[Actor]] = {}  # that have yet to look at the store
        self._mail_runs: set[Envelope[Actor]] = set()  # all that have not ended
        self._handed_over: dict[str, float] = {}  # until when an actor is left to other processes

    def wake(self, address: str, *, polled: bool = False) -> bool:
        """Have an actor's stored mail handled, unless that is under way."""
        if address in self._wakes:
            return False
        if self._sender.phase > Phase.DRAINING or self._is_handed_over(address):
            return False
        id = id_at(address)
        try:
            actor = self._actors.find(id.type, id.key)
        except UnknownRecipientError:  # its mail waits for a process in which it runs
            return False
        if polled and (actor.running or len(self._mail_runs) >= _MOST_WAKES):
            actor.drop_if_unused()
            return False
        self._wakes[address] = envelope = _own_envelope(_WAKE, actor)
        self._mail_runs.add(envelope)
        envelope.waiters = (cast(Signal, _OnDone(partial(self._forget, address, envelope))),)
        self._dispatcher.post(envelope)
        self._dispatcher.scheduler.wake()
        return True

    def _forget(self, address: str, wake: Envelope[Actor]) -> None:
        self._mail_runs.discard(wake)
        if self._wakes.get(address) is wake:
            del self._wakes[address]

    async def state_of(self, actor: Actor) -> bytes | None:
        """What is committed."""
        address = address_of(actor.id)
        lease = self.locks.held.get(address)
        if lease and lease.owner and not lease.owner.is_over:
            return lease.owner.claim.state
        return await self._ledger.state(address)

    async def handle(self, envelope: Envelope[Actor]) -> Any:
        actor, address = envelope.actor, address_of(envelope.actor.id)
        if actor.callers_here(envelope.caller):
            return await self._come_back(envelope, address)
        if isinstance(envelope.message, Stored):
            return await self._handle_stored(envelope, envelope.message)
        if envelope.message is _WAKE:
            return await self._bring_in_mail(envelope, address)
        try:
            if isinstance(envelope.ctx, Request) and envelope.ctx.verb == "delete":
                return await self.delete(actor, sent=envelope.message)
            return await self._handle_request(envelope, address)
        finally:
            if (lease := self.locks.held.get(address)) and lease.waiting is not envelope:
                self.locks.used(lease)

    async def delete(self, actor: Actor, *, sent: bool) -> None:
        lease = await self._lease(actor, address_of(actor.id))
        try:
            await (await self._owner(lease)).claim.erase(sent=sent)
        finally:
            self.locks.release(lease)
            for key in [key for key in self._engine.kept if key[0] == lease.address]:
                del self._engine.kept[key]
            await self._actors.discard(actor)

    async def handle_unqueued(self, envelope: Envelope[Actor]) -> None:
        """A `load_state` or a delete, while the runtime starts no messages."""
        actor, delivery = envelope.actor, delivery_of(self._engine.codec, envelope)
        if delivery.letter.verb == "delete":
            return await self.delete(actor, sent=envelope.message)
        lease = await self._lease(actor, delivery.letter.to)
        try:
            await self._owner(lease)
            if error := (await self._deliver(lease, envelope, delivery)).error:
                raise error
        except BaseException:
            await self._actors.discard(actor)
            raise
        finally:
            self.locks.release(lease)

    # The three kinds of envelope

    async def _handle_request(self, envelope: Envelope[Actor], address: str) -> Any:
        try:
            delivery = delivery_of(self._engine.codec, envelope)
            while True:
                while self._is_handed_over(address):
                    await anyio.sleep(_ASIDE_SECONDS)
                lease = await self._lease(envelope.actor, address)
                delivery.stored = await self._next_stored(lease, envelope, delivery.letter.id)
                if self.locks.held.get(address) is lease:
                    break
        except Exception as error:
            raise Blameless(error) from None
        if delivery.stored and delivery.stored.letter.id != delivery.letter.id:
            raise StepBack(_own_envelope(delivery.stored, envelope.actor))
        delivery.history, lease.history, lease.waiting = lease.history, delivery.history, None
        delivery.is_suspect = bool(delivery.stored and delivery.stored.mail.started)
        if isinstance(envelope.ctx, Request):
            envelope.ctx.has_arrived = True
        handled = await self._deliver(lease, envelope, delivery)
        _raise_if_failed(handled)
        try:
            return result_of(self._engine.codec, handled.receipt.outcome)
        except Exception as error:
            raise Blameless(error) from None

    async def _bring_in_mail(self, envelope: Envelope[Actor], address: str) -> None:
        if self._wakes.get(address) is envelope:
            del self._wakes[address]
        lease = None
        try:
            if not self._is_handed_over(address):
                lease = await self.locks.take(envelope.actor, address, wait=False)
            may_go_on = lease and (lease.is_new or not lease.is_wanted)
            if lease and may_go_on and (stored := await self._next_stored(lease, envelope, "")):
                raise StepBack(_own_envelope(stored, envelope.actor))
        except Exception as error:
            logger.warning("The mail of %s has to wait: %s", envelope.actor.id, error)
        if lease:
            lease.waiting = None
            self.locks.used(lease)

    async def _handle_stored(self, envelope: Envelope[Actor], stored: Stored) -> None:
        letter, lease = stored.letter, self.locks.held.get(stored.letter.to)
        if lease is None or lease.owner is None:
            return
        # A durable handler whose request this is will ask again, and be told.
        delivery = Delivery(letter, MessageHistory(), stored, has_caller=bool(letter.chain))
        delivery.is_suspect = stored.mail.started or (lease.is_new and lease.owner.claim.last_was_barren)
        try:
            delivery.history = (await self._ledger.look(letter.to, letter.id)).history
            handled = await self._deliver(lease, envelope, delivery)
        except HandOver:
            self._handed_over[letter.to] = monotonic() + _ASIDE_SECONDS
            self.locks.release(lease)
            return
        except BaseException as error:
            lease.backlog.clear()
            lease.waiting = None
            envelope.ctx.is_rpc = not isinstance(error, KeyboardInterrupt)  # which is raised
            raise
        if handled.is_dead_letter:
            dead = dead_letter(self._engine.codec, letter, handled.receipt.outcome)
            self._dispatcher.on_dead_letter(
                dead if handled.error is None else replace(dead, error=handled.error)
            )
        _raise_if_failed(handled)

    async def _come_back(self, envelope: Envelope[Actor], address: str) -> Any:
        lease = self.locks.held.get(address)
        attempt = lease.owner.attempt if lease and lease.owner else None
        if attempt and attempt.is_open and attempt.running:
            return await reenter(next(iter(attempt.running.values())), envelope)
        if envelope.actor.changing:
            raise DeadlockError(f"{envelope.actor.id} was called by its own factory, `load_state` or `close`")
        raise StepBack(None)  # too late to commit with the message that led to it

    # The lock, and the mail that goes first

    def _is_handed_over(self, address: str) -> bool:
        if self._handed_over.get(address, math.inf) < monotonic():
            del self._handed_over[address]
        return address in self._handed_over

    async def _lease(self, actor: Actor, address: str) -> Lease:
        lease = await self.locks.take(actor, address, wait=True)
        assert lease is not None
        return lease

    async def _owner(self, lease: Lease) -> Owner:
        if lease.owner is None or lease.owner.is_over:
            lease.owner, lease.waiting = None, None
            lease.backlog.clear()
            lease.owner, lease.is_new = Owner(self._engine, await self._ledger.claim(lease.address)), True
        return lease.owner

    async def _next_stored(self, lease: Lease, envelope: Envelope[Actor], letter: str) -> Stored | None:
        """The next of the letters that were due when `envelope` came. It lets go of a lock that was lost."""
        owner = await self._owner(lease)
        if lease.waiting is not envelope:
            look, now = await self._ledger.look(lease.address, letter), self._engine.clock.now()
            if look.epoch != owner.claim.epoch:
                self.locks.release(lease)
                return None
            lease.waiting, lease.history = envelope, look.history
            lease.read_until = now if look.next_due is not None and look.next_due <= now else None
        if not lease.backlog and lease.read_until is not None:
            page = list(map(Stored.load, await self._ledger.mail(lease.address, lease.read_until, _PAGE)))
            # A timer is read afresh just before its turn, since any handler may call it off.
            lease.backlog += [*page[:1], *takewhile(lambda each: not each.is_timer, page[1:])]
            if len(lease.backlog) == len(page) < _PAGE:
                lease.read_until = None
        return lease.backlog.popleft() if lease.backlog else None

    # One letter

    async def _deliver(self, lease: Lease, envelope: Envelope[Actor], delivery: Delivery) -> Handled:
        actor, owner = envelope.actor, lease.owner
        assert owner is not None
        delivery.interrupts, lease.is_new = partial(self._interrupts, envelope), False
        try:
            with self._span(actor, delivery):
                handled = await owner.handle(delivery, partial(self._agent, actor, owner))
        except (HandOver, GeneratorExit):
            raise
        except BaseException as error:
            lease.backlog.clear()
            await self._leave_for_later(owner, envelope, delivery, error)
            if isinstance(error, Exception):
                raise Blameless(error) from None
            raise
        if handled.ran and handled.error is None:
            actor.loaded = owner.claim.state
        return handled

    def _span(self, actor: Actor, delivery: Delivery) -> AbstractContextManager[None]:
        if (tracer := self._dispatcher.tracer) is None:
            return nullcontext()
        message = delivery.message
        if delivery.context is None:
            with suppress(SerializationError):
                message = decode_value(self._engine.codec, delivery.letter.body)
        return message_span(
            tracer, "process", actor.id, message, delivery.context or context_of(delivery.letter)
        )

    async def _agent(self, actor: Actor, owner: Owner) -> Agent:
        """An agent that holds what is committed. Another process may have committed since it was loaded."""
        while True:
            agent = await self._actors.activate(actor)
            if actor.loaded == owner.claim.state or owner.is_over:
                return agent
            await self._actors.discard(actor)

    def _interrupts(self, envelope: Envelope[Actor], error: BaseException) -> bool:
        if isinstance(envelope.cancelled_with or error, RuntimeStoppedError):
            return self._sender.phase >= Phase.STOPPING
        return is_cancellation(error) and envelope.cancelled_with is None and is_being_cancelled()

    async def _leave_for_later(
        self, owner: Owner, envelope: Envelope[Actor], delivery: Delivery, error: BaseException
    ) -> None:
        # The letter may yet be finished, so no durable caller may take this for its failure.
        for handler, _ in handlers_above(envelope) if isinstance(error, Exception) else ():
            handler.attempt.interrupt(error)
        with anyio.CancelScope(shield=True), suppress(Exception):
            if isinstance(error, DeadlockError):
                await owner.set_aside(delivery, self._engine.clock.now() + _ASIDE_SECONDS)
            elif self._sender.phase >= Phase.STOPPING:
                await owner.set_aside(delivery)
            elif isinstance(error, Exception):
                logger.warning("A message to %s was cut off: %s", envelope.actor.id, error)


class _OnDone:
    """A `Signal` that nobody waits for."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.set = callback


def _raise_if_failed(handled: Handled) -> None:
    if isinstance(handled.error, Exception) and not handled.is_handlers:
        raise Blameless(handled.error)
    if handled.error is not None:
        raise handled.error


def _own_envelope(message: object, actor: Actor) -> Envelope[Actor]:
    """In an empty context. It passes for a request, so that the dispatcher makes no dead letter of it."""
    return Context().run(Envelope, message, MessageContext(None, None, True), actor, None)

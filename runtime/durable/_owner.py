"""An actor in the process that owns it.

- One writer. An owner first claims a new epoch, and the ledger refuses the commits of all earlier ones. An
  owner whose commit is refused, or may have been lost, commits nothing more.
- One commit. A letter's receipt commits with the actor's state, its publishes and its timers, and with the
  letter's removal from the store. One that fails commits its failure and its steps only.
- Once. A letter that has a receipt is not handled again, nor is a try that has failed.
- Finished. A letter is kept somewhere before its first record is, and goes ahead of all others from then on.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from .._agent import has_state, require_state
from .._errors import DuplicateMessageError, SerializationError, UndeliverableException
from .._protocols import Agent
from .._support._event_loop import detach
from .._support._logging import logger
from ..serialization._codec import decode_value, encode_value
from ..serialization._values import UnknownShapeError, pack
from ._attempt import Attempt, Delivery, Handler
from ._engine import Engine
from ._history import MessageHistory, Parts
from ._ledger import Claim, Commit, MailChange
from ._letters import id_at, sender_address
from ._mail import started, waiting
from ._records import CANCELLED, Receipt, encode_error

MAX_DEATHS = 5  # over one letter with no progress, before it is taken to be what kills its processes
# So that what merely ran beside the culprit gets through, suspects start apart, and then run alone.
_APART_AT, _APART_SECONDS = 2, 0.5
_MOST_KEPT = 10_000


class HandOver(Exception):
    """This process can't decode the letter whole. One with other code may."""


class Handled(NamedTuple):
    receipt: Receipt
    ran: bool = False
    """Whether this try ran the handler, and did not only find the receipt of an earlier one."""
    error: BaseException | None = None
    is_dead_letter: bool = False
    is_handlers: bool = False
    """Whether `error` came once the agent had the message, and so is supervised."""


class Owner:
    def __init__(self, engine: Engine, claim: Claim) -> None:
        self.claim = claim
        self.attempt: Attempt | None = None
        self.is_over = False
        """Whether the actor must be claimed again, since what is stored may not be what this owner knows."""
        self._engine = engine
        self._is_in_store = False  # the current letter, as half handled

    async def handle(self, delivery: Delivery, build: Callable[[], Awaitable[Agent]]) -> Handled:
        """Handle a letter, and commit. If this raises, the letter is left for another try."""
        letter, stored = delivery.letter, delivery.stored
        self._is_in_store = bool(stored and stored.mail.started)
        if receipt := delivery.history.settled(letter):
            if stored and not receipt.publishes:
                await self.carried(delivery)
            return Handled(receipt)
        if kept := self._engine.kept.pop((letter.to, letter.id), None):
            delivery.history.take_over(kept)
        attempt = self.attempt = Attempt(self._engine, delivery, lambda parts: self._flush(delivery, parts))
        try:
            return await self._try(attempt, build)
        except HandOver:
            raise
        except BaseException as error:
            attempt.interrupt(error)
            if attempt.history.unsaved and len(self._engine.kept) < _MOST_KEPT:
                self._engine.kept[letter.to, letter.id] = attempt.history
            raise
        finally:
            self.attempt, attempt.is_open = None, False
            attempt.stop_being_alone()

    async def carried(self, delivery: Delivery) -> None:
        """Remove a stored letter whose receipt's publishes are in their mailboxes."""
        await self._commit(delivery, {}, self._removal(delivery))

    async def set_aside(self, delivery: Delivery, until: float | None = None) -> None:
        """Commit what is left of a try that was cut off on purpose, and let other mail pass `until` then."""
        letter = delivery.letter
        if self._is_in_store and not self.is_over:
            self._engine.kept.pop((letter.to, letter.id), None)
            delivery.history.set_crashes(-1)  # the next owner will count one
            mail = [] if until is None else [started(letter, until)]
            await self._commit(delivery, dict(delivery.history.unsaved), mail)

    async def _try(self, attempt: Attempt, build: Callable[[], Awaitable[Agent]]) -> Handled:
        delivery, letter = attempt.delivery, attempt.delivery.letter
        if delivery.history.has_other_message(letter):
            problem = f"{id_at(letter.to)} has had another message with the id {letter.message_id!r}"
            return await self._refuse(attempt, DuplicateMessageError(problem))
        if outcome := delivery.history.cancelled_with(letter):
            return await self._fail(attempt, outcome, None)
        handler = None
        try:
            message = delivery.message if delivery.context else await self._decode(attempt)
            if delivery.is_suspect:
                await self._count_death(attempt)
            agent = attempt.agent = await build()
            if outcome := delivery.history.cancelled_with(letter):
                return await self._fail(attempt, outcome, None)
            handler = Handler(attempt, letter, delivery.context)
            attempt.has_begun = True
            reply = await handler.run(message)
            await attempt.finish_calls()
            attempt.is_open = False
            outcome = encode_value(self._engine.codec, reply)
            if getattr(agent, "durable", False):
                require_state(agent, unless_bare=True)  # the handler may have given it a field
            state = pack(dict(await agent.save_state())) if has_state(agent) else None
        except (HandOver, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            if self.is_over or attempt.interruption is error or delivery.interrupts(error):
                raise
            attempt.check()
            return await self._fail(attempt, handler.outcome_of(error) if handler else _outcome(error), error)
        attempt.check()
        try:
            return Handled(await self._succeed(attempt, outcome, state), True)
        except SerializationError as error:
            return await self._fail(attempt, encode_error(error), error)

    # Before the handler

    async def _decode(self, attempt: Attempt) -> Any:
        delivery, engine = attempt.delivery, self._engine
        try:
            return decode_value(engine.codec, delivery.letter.body, whole=True)
        except UnknownShapeError as error:
            letter, history = delivery.letter, delivery.history
            if history.unreadable_since(letter) is None and engine.handover_timeout:
                logger.warning("%s is left to a process with other code. %s", letter.recipient, error)
                history.set_unreadable(letter, time.time())
                await self._commit(delivery, dict(history.unsaved))
            if time.time() < (history.unreadable_since(letter) or 0) + engine.handover_timeout:
                raise HandOver from error
            raise SerializationError(str(error)) from None

    async def _count_death(self, attempt: Attempt) -> None:
        deaths = attempt.history.crashes + 1
        if deaths >= MAX_DEATHS:
            attempt.history.set_crashes(0)  # for whoever retries it
            id = id_at(attempt.delivery.letter.to)
            raise UndeliverableException(f"{deaths} processes died or went silent as {id} had this message")
        if deaths >= _APART_AT:
            await self._engine.one_suspect.acquire()
            attempt.is_alone = True
        attempt.history.set_crashes(deaths)
        await attempt.flush()
        if deaths == _APART_AT:
            detach(_let_others_start, attempt)

    # Commits

    async def _flush(self, delivery: Delivery, parts: Parts) -> None:
        letter, stored, mail = delivery.letter, delivery.stored, []
        if not self._is_in_store and (stored or self._engine.transport.mail_is_in_store):
            mail = [started(letter)]
            if stored and stored.is_timer:
                mail.append(stored.taken(self._engine.clock.now()))
            delivery.needs_receipt = True
        await self._commit(delivery, parts | delivery.history.opening(letter), mail)
        self._is_in_store |= bool(mail)

    async def _succeed(self, attempt: Attempt, outcome: bytes, state: bytes | None) -> Receipt:
        delivery, outbox = attempt.delivery, attempt.outbox
        letters, mail = list(outbox.letters.values()), [*self._removal(delivery), *outbox.timers.values()]
        if self._engine.transport.mail_is_in_store:
            letters, mail = [], [*mail, *map(waiting, letters)]
        elif letters and delivery.stored:  # it stays until they are carried
            mail.append(started(delivery.letter))
        receipt = Receipt.of(delivery.letter, outcome, letters)
        parts = attempt.history.success(receipt) if delivery.needs_receipt else {}
        state = None if state == self.claim.state else state
        if parts or mail or state is not None:
            with anyio.CancelScope(shield=True):
                await self._commit(delivery, parts, mail, state)
        for action in outbox.actions:
            action()
        return receipt

    async def _fail(self, attempt: Attempt, outcome: bytes, error: BaseException | None) -> Handled:
        delivery, letter = attempt.delivery, attempt.delivery.letter
        attempt.is_open = False
        for call in list(attempt.running.values()):  # which a task of the handler has left behind
            call.cancel(CANCELLED)
        receipt = Receipt.of(letter, outcome)
        is_dead = not delivery.has_caller and outcome != CANCELLED
        if delivery.needs_receipt:
            parts = attempt.history.failure(letter, receipt, is_dead=is_dead)
            with anyio.CancelScope(shield=True):
                await self._commit(delivery, parts, self._removal(delivery))
        return Handled(receipt, error is not None, error, is_dead, attempt.has_begun)

    async def _refuse(self, attempt: Attempt, error: Exception) -> Handled:
        """Leave the records of the id's first message as they are."""
        receipt = Receipt(encode_error(error), type_name="")
        if (letter := attempt.delivery.letter).reply_to:
            await self._commit(attempt.delivery, MessageHistory().failure(letter, receipt, is_dead=False))
        return Handled(receipt)

    def _removal(self, delivery: Delivery) -> list[MailChange]:
        letter, stored = delivery.letter, delivery.stored
        changes = [stored.taken(self._engine.clock.now())] if stored and stored.is_timer else []
        # A flush that was cancelled may have stored it too.
        if stored or (self._engine.transport.mail_is_in_store and delivery.needs_receipt):
            changes.append(MailChange(letter.to, letter.id, None))
        return changes

    async def _commit(
        self,
        delivery: Delivery,
        parts: Parts,
        mail: list[MailChange] | None = None,
        state: bytes | None = None,
    ) -> None:
        letter = delivery.letter
        # Of several changes to one name, the handler's own comes last and stands.
        changes = list({change[:2]: change for change in mail or ()}.values())
        try:
            commit = Commit(letter.id, sender_address(letter), parts, changes, state)
            if self.is_over or not await self.claim.commit(commit):
                raise UndeliverableException(f"{id_at(letter.to)} was taken over or deleted meanwhile")
        except SerializationError:
            raise
        except BaseException as error:
            if isinstance(error, Exception) or state is not None:
                self.is_over = True
                if self.attempt:
                    self.attempt.interrupt(error)
            raise
        delivery.history.saved(parts)
        self._engine.transport.notice(changes)


async def _let_others_start(attempt: Attempt) -> None:
    await anyio.sleep(_APART_SECONDS)
    attempt.stop_being_alone()


def _outcome(error: BaseException) -> bytes:
    return encode_error(error) if isinstance(error, Exception) else CANCELLED

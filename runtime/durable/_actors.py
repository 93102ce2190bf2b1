"""The driver of a durable actor: from a request or the inbox, through its handler, to one commit.

There is one queue, which is the actor's mailbox in memory. Stored mail joins it a page at a time. A request
from this process joins it after one look at the inbox, so that it comes behind the mail that was there before
it. It is not stored until its first effect. If another worker holds the actor, or more than a page of mail
waits, the request is put in the inbox instead.

A handler does not wait for its commit unless something depends on that. So on a busy actor the next handler
runs while the last commit is on its way, and the commits of many are merged. A reply always waits.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import anyio

from .._agent import unsaved_fields
from .._errors import (
    ActorStoppedError,
    RuntimeStoppedError,
    SerializationError,
)
from .._ids import AgentId
from .._support._future import Future
from .._support._logging import logger
from ..local._actor import ActorCell, ActorType, Directive
from ..local._mailbox import Envelope, find_deadlock
from ..local._sender import Phase
from ._attempt import Attempt, WayOut
from ._crashes import Crashes
from ._delivery import Delivery, Request
from ._driver import Driver
from ._endings import announce, delete_actor
from ._history import MessageHistory
from ._mail import Stored
from ._outcomes import (
    Failed,
    Interrupted,
    Outcome,
    Paused,
    Replied,
    Settled,
    Unreadable,
    commit_for,
)
from ._paused import note_news, tend
from ._pauses import MARKER, Signal
from ._records import encode_error
from ._storage import PAGE, URGENT, Commit, Inbox, Lease, LeaseLost, Look
from ._tries import LeasedAttempt, after_failure, commit_progress, outcome_of

if TYPE_CHECKING:
    from ._engine import Engine

_MOST_KEPT = 10_000
_NUMBER = attrgetter("number")
_STOPPED = Directive.STOPPED  # looking up a member is slow on Python 3.11


class ActorDriver(Driver):
    def __init__(self, engine: Engine, id: AgentId, address: str) -> None:
        super().__init__(engine, address.partition(".")[0], address)
        self.id = id
        self.attempt: Attempt | None = None
        self._arrivals: list[Delivery] = []  # requests from this process, which wait for a look
        self._admitting: list[Delivery] = []  # those for which it is on its way
        self._open: dict[Delivery, None] = {}  # queued, running or committing
        self._stored = 0  # how many of those are from the inbox
        self._early_calls: list[Delivery] = []
        # Deliveries of one letter share its history, since what a look has read may be stale by their turn.
        self._histories: dict[str, MessageHistory] = {}
        self._kind: ActorType | None = None  # under which the open deliveries were queued
        self._one_command: anyio.Lock | None = None
        self._has_more = self._is_posting = self._is_tending = self._asks_for_all = self._is_wary = False
        self._looked_at_rest = False  # so that no commit of its own can have changed what it has read

    @property
    def has_work(self) -> bool:
        return bool(self._open or self._arrivals or self._is_posting or self._is_tending)

    @property
    def is_under_way(self) -> bool:
        return bool(self._open) or self._is_tending

    @property
    def is_stopped(self) -> bool:
        """By its supervision. Its mail then waits, but on a cluster, where that would stop it everywhere."""
        kind = self.engine.actors.types.get(self.id.type)
        actor = kind and kind.actors.get(self.id.key)
        return bool(actor and actor.directive is _STOPPED and not self.engine.options.is_cluster)

    @property
    def is_hosted(self) -> bool:
        return self.type in self.engine.hosted and not self.is_stopped

    def _refusal(self) -> ActorStoppedError:
        return ActorStoppedError(f"{self.id} was stopped after a failure")

    def hand_over(self, last: Commit | None = None) -> Future[None]:
        if self.is_stopped:
            self.engine.requests.withdraw(self.address, self._refusal)
        return super().hand_over(last)

    def has_mail(self, name: str) -> bool:
        return self._has_more or any(name in each.names for each in self._open)

    # From a request or the inbox to the mailbox

    def send(self, delivery: Delivery) -> None:
        self._arrivals.append(delivery)
        self.is_passing = False
        self.wake()

    def next_look(self) -> Look | None:
        engine = self.engine
        if self._is_posting or self._is_tending or engine.phase is Phase.NEW:
            return None
        if engine.phase >= Phase.STOPPED:
            self._fail(self._take_arrivals(), engine.stopped())
            return None
        if self.lease and isinstance(self.lease.fault, LeaseLost) and not self._arrivals:
            self.release()  # to acquire it with no need would bring back the address of a deleted actor
            engine.poller.look_soon()
            return None
        if not self.may_look:
            if self.is_stopped:
                self._fail(self._take_arrivals(), self._refusal())
            self._post(self._take_arrivals())
            if not (self.lease and self.attempt):  # which may be sent a call or a cancel
                return None
        elif engine.stores_requests:
            self._post(self._take_arrivals())
        self._admitting, self._looked_at_rest = self._take_arrivals(), not self._open
        self._asks_for_all = self._stored <= PAGE // 2 and self.type in engine.hosted
        return Look(
            engine.clock.now() if self._asks_for_all else URGENT,
            [name for each in self._open for name in each.names],
            [each.letter.id for each in self._admitting if each.needs_receipt],
            bool(self._admitting) and not (self._stored or self._has_more),
        )

    def take(self, lease: Lease, inbox: Inbox, *, is_new: bool) -> None:
        kind = self.engine.actors.types.get(self.id.type)
        if self._open and kind is not self._kind and (inbox.mail or self._admitting):
            # Its type was unregistered meanwhile, so this could not join the mailbox that the others are in.
            self.missed(None)
            return self.start_over(LeaseLost())
        self._kind = self._kind if self._open else kind
        requests, self._admitting = self._admitting, []
        if self.engine.phase >= Phase.STOPPING:
            requests = self._refuse_outsiders(requests)
            if not (requests or self.attempt) or self.engine.phase >= Phase.STOPPED:
                return self._fail(requests, self.engine.stopped())
        if is_new:
            self._histories.clear()
            self._is_wary = lease.follows_a_crash
        if inbox.mail and inbox.mail[0].name == MARKER:
            return self._tend(lease, inbox, requests)
        is_suspect = is_new and lease.follows_a_crash
        for mail in inbox.mail:
            delivery = Delivery.of(stored := Stored.load(mail))
            delivery.is_suspect = mail.started or (is_suspect and mail.due != URGENT)
            is_suspect &= mail.due == URGENT
            self._begin(delivery, inbox)
            self._stored += 1
            if stored.letter.verb in ("cancel", "news", "signal"):
                self._hear(lease, delivery, stored)
            elif not self._answer_from_record(lease, delivery):
                (self._early_calls.append if mail.due == URGENT else self._enqueue)(delivery)
        self._has_more = inbox.has_more or not self._asks_for_all
        if self._has_more:
            self._post(requests)
        else:
            requests = [each for each in requests if not each.ended.is_done]
            for delivery in requests:  # all first, since an answer may end at once and drop the histories
                self._begin(delivery, inbox)
            for delivery in requests:
                if not self._answer_from_record(lease, delivery):
                    self._enqueue(delivery)
        if len(self._histories) > len(self._open):
            self._histories = {each.letter.id: self._histories[each.letter.id] for each in self._open}
        if self._early_calls:
            self.let_calls_in()
        if self._has_more and self._stored <= PAGE // 2 and self.is_hosted:
            self._has_news = True
        return None

    def _refuse_outsiders(self, requests: list[Delivery]) -> list[Delivery]:
        """A runtime that is stopping lets only its running handlers finish."""
        self._fail([each for each in requests if not each.caller], self.engine.stopped())
        return [each for each in requests if each.caller]

    def missed(self, error: BaseException | None) -> None:
        requests, self._admitting = self._admitting, []
        if error is None:
            self._arrivals = sorted([*requests, *self._arrivals], key=_NUMBER)
            self._has_news |= bool(self._arrivals)
        else:
            self._fail(requests, error)

    def _begin(self, delivery: Delivery, inbox: Inbox) -> None:
        id = delivery.letter.id
        if id in self._histories:
            delivery.history, delivery.is_repeat = self._histories[id], True
        else:
            delivery.history = self._histories[id] = MessageHistory(inbox.histories.get(id))
        self._open[delivery] = None

    def _answer_from_record(self, lease: Lease, delivery: Delivery) -> bool:
        """Without queueing, since the actor's running handler may be waiting for this very caller."""
        if delivery.history.parts and (receipt := delivery.history.settled(delivery.letter)):
            self._commit(lease, delivery, Settled(receipt.outcome, receipt))
            return True
        return False

    def _enqueue(self, delivery: Delivery, caller: Envelope[ActorCell] | None = None) -> None:
        dispatcher, actor = self.engine.dispatcher, self.engine.actors.place(self.id)
        if actor is None:  # its type has been unregistered
            return self._put_back(delivery)
        request = delivery.request = delivery.request or Request.of(delivery.letter)
        request.delivery = delivery
        context = delivery.context or Context()
        envelope = delivery.envelope = context.run(
            Envelope, delivery.stored or delivery.message, request, actor, caller or delivery.caller
        )
        envelope.waiters = (_OnDone(self, delivery, envelope),)
        dispatcher.post(envelope)
        is_alone = self._looked_at_rest and len(self._open) == 1
        delivery.may_be_stale = not (is_alone and dispatcher.starts_at_once(envelope))
        if envelope.caller and envelope not in actor.running and (deadlock := find_deadlock(envelope)):
            dispatcher.cancel(envelope, deadlock)
        dispatcher.scheduler.wake()
        return None

    def on_refused(self, delivery: Delivery, error: BaseException | None) -> None:
        """It was cancelled or refused in the queue."""
        if delivery.stored or self.type not in self.engine.hosted or isinstance(error, LeaseLost):
            self._put_back(delivery)
        else:
            self._close(delivery, error=error)

    def _put_back(self, delivery: Delivery) -> None:
        """It has done nothing. Stored mail will be read again, and a request goes round once more."""
        delivery.envelope = None
        if not delivery.stored:
            delivery.is_decided = delivery.is_repeat = delivery.is_started = False
            delivery.failure = None
            self._arrivals.append(delivery)
            self._arrivals.sort(key=_NUMBER)
            self._has_news = True
        self._forget(delivery)

    def _take_arrivals(self) -> list[Delivery]:
        arrivals, self._arrivals = [each for each in self._arrivals if not each.ended.is_done], []
        return arrivals

    def _post(self, requests: list[Delivery]) -> None:
        """Put requests in the inbox. Later ones wait for that, so that they keep their order."""

        def conclude() -> None:
            self._is_posting = False
            self.wake()

        if requests:
            self._is_posting = True
            self.engine.requests.post(self.id.type, requests).then(conclude)

    def _fail(self, requests: Iterable[Delivery], error: BaseException) -> None:
        for delivery in requests:
            delivery.ended.end(error=error)

    # What other workers send to a running handler

    def _hear(self, lease: Lease, delivery: Delivery, stored: Stored) -> None:
        """A note in a letter's history stands even if that letter has yet to be read."""
        letter, history, signal = delivery.letter, delivery.history, None
        if letter.verb == "signal":
            signal = None if history.parts else Signal.load(stored)
        else:
            # In a commit of its own, since the handler's records may not be stored before its letter is.
            delivery.history = MessageHistory(history.parts)
            if note_news(letter, delivery.history) and letter.verb == "cancel":
                for each in self._open:
                    if each.request and each.request.running and f"{each.letter.name}!" == letter.name:
                        each.request.running.cancel(letter.body)
        self._commit(lease, delivery, Settled(b""))
        if self.attempt:
            self.attempt.hear(signal)

    def _tend(self, lease: Lease, inbox: Inbox, requests: list[Delivery]) -> None:
        """The actor is paused, so even a request from this process is mail."""

        async def work() -> None:
            try:
                await tend(self.engine, lease, inbox)
            except Exception as error:
                logger.info("The mail of %s could not be parked, and is read again: %s", self.id, error)
            else:
                self._has_news = True  # the pause may have ended, or the inbox have another page
            finally:
                self._is_tending = False
                self._has_news |= bool(self._arrivals)
                self.proceed()

        self._has_more = False
        self._histories.clear()
        self._post(requests)
        if len(inbox.mail) > 1 and self.is_hosted:
            self._is_tending = True
            self.engine.in_background(work)

    def let_calls_in(self) -> None:
        """Start the calls that have come back from other workers, if the requests that led to them are open.

        After a crash a call may arrive before its request has been made again, so it waits as long as a
        letter is half handled. Once there is none, nothing waits for it here, and it is ordinary mail.
        """
        for call in self._early_calls.copy():
            if way_out := self._way_out(call):
                self._early_calls.remove(call)
                call.is_call = True
                self._enqueue(call, way_out.envelope)
            elif not any(each.is_started for each in self._open):
                self._early_calls.remove(call)
                self._enqueue(call)

    def cut_off_if_interrupted(self) -> None:
        """A call has come back. A try that can't commit can't answer it, and may wait for its sender."""
        if self.attempt and self.attempt.interruption:
            self.start_over(LeaseLost())

    def _way_out(self, call: Delivery) -> WayOut | None:
        attempt = self.attempt
        return attempt.requests.get(call.letter.reenters or "") if attempt and attempt.is_open else None

    # One letter

    async def handle_unqueued(self, delivery: Delivery) -> None:
        """A `load_state` or a delete, while the actor starts no messages."""
        self._one_command = self._one_command or anyio.Lock()
        async with self._one_command:
            if self.is_stopped:
                self.proceed()  # which releases its lease
                await self.until_idle()
            await self._handle_unqueued(delivery)

    async def _handle_unqueued(self, delivery: Delivery) -> None:
        engine = self.engine
        actor = engine.actors.place(self.id) or engine.actors.find(self.id.type, self.id.key)
        lease, inbox, _ = await engine.worker.acquire(self.address, Look(URGENT)).get()
        if lease is None:
            self._post([delivery])
            return await delivery.ended.settled()
        assert delivery.request is not None
        self.lease = lease
        try:
            self._begin(delivery, inbox)
            with suppress(Exception):  # the caller has it from the delivery
                await self.handle(Envelope(delivery.message, delivery.request, actor, None), delivery)
            await delivery.ended.settled()
        finally:
            with anyio.CancelScope(shield=True):
                if delivery.failure or delivery.ended.error:
                    await engine.actors.discard(actor)
                await self.release().settled()
        return None

    async def handle(self, envelope: Envelope[ActorCell], delivery: Delivery) -> None:
        """An error that this raises is the handler's, and its caller here is given that very object."""
        lease, actor = self.lease, envelope.actor
        if delivery.is_call:
            return await self._handle_call(envelope, delivery)
        if lease is None or lease.fault or (delivery.stored and not self.is_hosted):
            return self._put_back(delivery)
        if delivery.letter.verb == "delete":
            return await self._delete(lease, actor, delivery)
        attempt = self.attempt = LeasedAttempt(self, lease, envelope, delivery)
        try:
            outcome = await outcome_of(attempt)
        except GeneratorExit:
            raise
        except BaseException as error:
            attempt.interrupt(error)
            outcome = Interrupted(attempt.interruption or error)
        finally:
            self.attempt = None
            attempt.close()
        if outcome is None:
            self._has_news = True
            return self._put_back(delivery)
        outcome = await self._conclude(lease, envelope, delivery, outcome)
        if isinstance(outcome, Replied):
            actor.loaded = lease.state
        elif isinstance(outcome, Failed) and outcome.in_handler and outcome.error:
            if not delivery.stored:
                raise outcome.error
            self.engine.dispatcher.on_error(envelope, outcome.error)
        elif isinstance(outcome, Paused):
            with anyio.CancelScope(shield=True):
                await self.engine.actors.discard(actor)
        elif isinstance(outcome, Interrupted):
            actor.directive = actor.directive or Directive.RESTART  # it has changes that were not committed
            if not isinstance(outcome.error, Exception):
                raise outcome.error
        return None

    def stop_looking(self) -> None:
        """News that is read from now on would not reach the run, and must be there for the pause to see."""
        self._is_stale = self._has_news = True

    def state_to_load(self, lease: Lease) -> bytes | None:
        return self.attempt.history.start_from(lease.state) if self.attempt else lease.state

    # Commits

    async def _conclude(
        self, lease: Lease, envelope: Envelope[ActorCell], delivery: Delivery, outcome: Outcome
    ) -> Outcome:
        """Commit an outcome, and wait for that if the next handler might not be able to go on without it."""
        delivery.is_decided = True
        if isinstance(outcome, Interrupted):
            with anyio.CancelScope(shield=True):
                await self._leave_unfinished(lease, delivery, envelope.cancelled_with or outcome.error)
        elif isinstance(outcome, Unreadable):
            self.engine.keep_until(self.hand_over(commit_for(delivery, outcome, self.engine.clock)))
            self.start_over(LeaseLost())
            self._put_back(delivery)
        else:
            if delivery.history.holds_actor:
                self.start_over(LeaseLost())  # what has queued meanwhile is parked, or comes behind what was
            committing = self._commit(lease, delivery, outcome)
            # After a crash, the letter at the head of the inbox is blamed. So that must be the one that runs.
            if self._is_wary or delivery.is_suspect or not isinstance(outcome, Replied) or outcome.outbox:
                with anyio.CancelScope(shield=True):
                    await committing.settled()
                if delivery in self._open and (error := committing.error):  # the store refuses its mail
                    failure = after_failure(
                        self.engine, lease, delivery, Failed(encode_error(error), error, True)
                    )
                    return await self._conclude(lease, envelope, delivery, failure)
        return outcome

    def _commit(
        self, lease: Lease, delivery: Delivery, outcome: Replied | Failed | Paused | Settled
    ) -> Future[None]:
        engine, delivery.is_decided = self.engine, True
        commit = commit_for(delivery, outcome, engine.clock, engine.worker.id)
        is_empty = not (commit.records or commit.mail) and commit.state is None
        if self.is_passing and lease is self.lease and self._is_last(outcome):
            committing = self.release(commit)
        else:
            committing = lease.flushed() if is_empty else lease.commit(commit)
        committing.then(partial(self._on_commit, delivery, outcome, commit, committing))
        return committing

    def _is_last(self, outcome: Outcome) -> bool:
        """Whether nothing is known to follow its commit, so that the lease can go with that."""
        is_alone = len(self._open) == 1 and not (self._has_more or self._has_news or self.is_looking)
        return is_alone and isinstance(outcome, Replied) and not outcome.outbox and self.may_retire

    def _on_commit(
        self,
        delivery: Delivery,
        outcome: Replied | Failed | Paused | Settled,
        commit: Commit,
        committing: Future[None],
    ) -> None:
        letter = delivery.letter
        if (error := committing.error) is not None:
            if isinstance(error, SerializationError) and isinstance(outcome, Replied) and outcome.outbox:
                return None
            if isinstance(error, LeaseLost) and delivery.needs_receipt and not delivery.is_in_inbox:
                return self._put_back(delivery)  # if the commit was stored after all, its receipt will say so
            return self._close(delivery, error=error)
        for id, (parts, _) in commit.records.items():
            history = (
                delivery.history if id == letter.id else self._histories.setdefault(id, MessageHistory())
            )
            history.parts |= parts
        return self._close(delivery, announce(self.engine, delivery, outcome))

    async def _leave_unfinished(self, lease: Lease, delivery: Delivery, error: BaseException) -> None:
        self.start_over(LeaseLost())  # so that nothing passes it
        if self.engine.phase >= Phase.STOPPING and delivery.is_started and not lease.fault:
            delivery.history.set_crashes(int(Crashes.FORGIVEN))
            await commit_progress(self.engine, lease, delivery).settled()
        elif isinstance(error, Exception) and not isinstance(error, LeaseLost | RuntimeStoppedError):
            logger.warning("A message to %s was cut off: %s", self.id, error)
        if isinstance(error, LeaseLost) and not delivery.is_in_inbox:
            self._put_back(delivery)
        else:
            self._close(delivery, error=error)

    def _close(
        self, delivery: Delivery, reply: bytes | None = None, error: BaseException | None = None
    ) -> None:
        engine = self.engine
        if error is not None and delivery.is_started and len(engine.kept) < _MOST_KEPT:
            engine.kept[self.address, delivery.letter.id] = delivery.history
        if isinstance(error, LeaseLost) and delivery.is_started and not delivery.stored:
            engine.requests.follow(delivery)  # its next holder finishes it
        else:
            delivery.ended.end(reply, error)
        self._forget(delivery)

    def _forget(self, delivery: Delivery) -> None:
        del self._open[delivery]
        if delivery.request:
            delivery.request.delivery = None  # or they would refer to each other
        if delivery.stored:
            self._stored -= 1
            self._is_wary &= bool(self._stored)
            self._has_news |= self._has_more and self._stored in (0, PAGE // 2)
        if not self._open and not self.is_looking:
            self._histories.clear()
        if self._early_calls:
            self.let_calls_in()
        self.proceed()

    def interrupt(self, cause: Exception) -> None:
        self._has_more, calls, self._early_calls = False, self._early_calls, []
        for delivery in calls:
            self._put_back(delivery)
        for delivery in list(self._open):
            if (envelope := delivery.envelope) and envelope.scope is None:
                self.engine.dispatcher.cancel(envelope, LeaseLost())
        if attempt := self.attempt:
            attempt.interrupt(cause)
            # In an outage a running step may as well end, since this worker will keep its result.
            if isinstance(cause, LeaseLost) and attempt.delivery.envelope:
                self.engine.dispatcher.cancel(attempt.delivery.envelope, cause)

    # Calls that come back, and deletion

    async def _handle_call(self, envelope: Envelope[ActorCell], call: Delivery) -> None:
        """One from another worker. It is a part of the running try, and only its reply is committed now."""
        way_out, lease, call.is_call = self._way_out(call), self.lease, False
        if not (lease and way_out):
            call.envelope = None
            self._early_calls.append(call)
            self.let_calls_in()
        elif not lease.fault:
            handler, request = way_out.handler, way_out.request
            reply = call.history.cancelled_with(call.letter) or await handler.answer(
                request.letter_id if request.is_step else None, call.letter, call.request
            )
            self._commit(lease, call, Settled(reply))

    async def _delete(self, lease: Lease, actor: ActorCell, delivery: Delivery) -> None:
        delivery.is_decided = True
        try:
            with anyio.CancelScope(shield=True):
                reply = await delete_actor(self.engine, lease, actor, delivery)
        except Exception as error:
            self._close(delivery, error=error)
        else:
            self._close(delivery, reply)

    @property
    def may_retire(self) -> bool:
        """An actor on a cluster need not save its state. One that has some then stays with its worker."""
        kind = self.engine.actors.types.get(self.id.type)
        actor = kind.actors.get(self.id.key) if kind and self.lease else None
        return not (actor and actor.agent) or unsaved_fields(actor.agent) == actor.as_built

    def retire(self) -> None:
        if (actor := self.engine.actors.place(self.id)) is not None:
            self.engine.actors.retire(actor)


class _OnDone:
    """A `Wakeup` that nobody waits for. It looks out for an envelope that ends with its fate undecided."""

    __slots__ = ("_delivery", "_driver", "_envelope")

    def __init__(self, driver: ActorDriver, delivery: Delivery, envelope: Envelope[ActorCell]) -> None:
        self._driver, self._delivery, self._envelope = driver, delivery, envelope

    def set(self) -> None:
        if not self._delivery.is_decided and self._delivery.envelope is self._envelope:
            self._driver.on_refused(self._delivery, self._envelope.error)

    wait: Any

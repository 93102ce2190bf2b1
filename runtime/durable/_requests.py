"""The caller's side of a request: sending it, waiting for its reply, and giving it up.

A request for an actor that another worker holds is mail, and its reply is its receipt. A hint usually brings
the reply first. Each poll looks in the store for those whose hints were lost, and for cycles among them.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .._cancellation import CancellationToken
from .._errors import DeadlockError, SerializationError, UnknownRecipientError
from .._ids import AgentId
from .._supervision import WAITING_ON
from .._support._future import Future
from .._tracing import current_trace
from .._turns import CalleeWaits, WaitingKey
from ..local._actor import current
from ..local._dispatcher import COMMIT_PATIENCE
from ..local._mailbox import Envelope, Mailbox
from ..local._sender import Phase
from ..serialization._codec import decode_value, encode_value
from ._attempt import WayOut
from ._deadlocks import Awaited, Deadlocks
from ._delivery import Delivery, Request
from ._history import FINAL, RECEIPT, MessageHistory, failure_part, status_part
from ._letters import CONVERSATION, Letter, Verb, digest_of, new_id, text_of
from ._mail import waiting
from ._pauses import WAITS
from ._records import CANCELLED, GONE, result_of
from ._reentry import TOO_LATE, come_back, nearest_way_out
from ._storage import AT_ONCE, URGENT, MailChange, Reply

if TYPE_CHECKING:
    from ._engine import Engine


class Requests:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.awaited: dict[str, list[Awaited]] = {}
        """By the letter's name."""
        self._deadlocks = Deadlocks(engine.storage, engine.worker.id)

    def ask(
        self,
        message: Any,
        recipient: AgentId,
        request: Request,
        token: CancellationToken | None,
        key: str | None,
        verb: Verb = "handle",
    ) -> Awaitable[Any]:
        """`key` is that of the step which the request is."""
        way_out = nearest_way_out(caller, request) if (caller := current.get()) else None
        if way_out is None or way_out.request is not request:
            return self._send(message, recipient, request, token, verb, way_out)
        may_wait = isinstance(key, WaitingKey) and way_out.handler.may_wait
        send = partial(self._send, message, recipient, request, token, verb, way_out, may_wait)
        return self._ask_for_handler(way_out, key, send)

    async def _ask_for_handler(
        self, way_out: WayOut, key: str | None, send: Callable[[], Awaitable[Any]]
    ) -> Any:
        attempt, request = way_out.handler.attempt, way_out.request
        if request.is_step:
            await way_out.handler.prepare(request.letter_id, key)
        attempt.requests[request.letter_id] = way_out
        try:
            attempt.let_calls_in()
            return await send()
        finally:
            attempt.requests.pop(request.letter_id, None)

    async def _send(
        self,
        message: Any,
        recipient: AgentId,
        request: Request,
        token: CancellationToken | None,
        verb: Verb,
        way_out: WayOut | None,
        may_wait: bool = False,
    ) -> Any:
        engine, caller = self._engine, current.get()
        if recipient.type not in engine.actors.durable_types and recipient.type in engine.actors.types:
            await engine.actors.learn_class(recipient)
            if recipient.type not in engine.actors.durable_types:
                return await engine.sender.request(message, recipient, request, token)
        # Nothing here gives way to other tasks, so that requests reach the driver in order.
        if token is not None:
            token.raise_if_cancelled()
        engine.sender.admit(is_rpc=True)
        await engine.dispatcher.scheduler.loop().checkpoint_if_cancelled()
        delivery = self.delivery_of(message, recipient, request, verb, way_out)
        if way_out and may_wait:
            delivery.letter = delivery.letter._replace(
                waiter=(way_out.handler.letter.to, way_out.handler.letter.id)
            )
        delivery.caller, request.letter = caller, delivery.letter
        if way_out and way_out.handler.is_asked_to_cancel:
            way_out.handler.hear()  # the cancel came before this letter had a name to pass it on to
        if caller and (reply := await come_back(engine, delivery, recipient, token)) is not TOO_LATE:
            return reply
        engine.dispatcher.hold()
        try:
            if delivery.letter.reenters:
                (posting := engine.worker.post([self._expect(delivery)])).then(
                    lambda: self._on_posted(delivery, posting.error)
                )
            else:
                engine.drivers.of_actor(recipient, delivery.letter.to).send(delivery)
            await (_unless_cancelled(delivery.ended, token) if token else delivery.ended.settled())
            if (envelope := delivery.envelope) and not envelope.done:
                await engine.dispatcher.unwound(envelope)
        except GeneratorExit:
            raise
        except BaseException as error:
            await self._give_up(delivery, way_out, error)
            raise
        finally:
            engine.dispatcher.let_go()
        if delivery.ended.result == WAITS:
            if delivery.letter.waiter:
                raise CalleeWaits(delivery.letter.to, delivery.letter.name)
            await self.await_end(delivery, token, way_out)
        return self.reply_of(delivery, way_out)

    async def await_end(
        self, delivery: Delivery, token: CancellationToken | None = None, way_out: WayOut | None = None
    ) -> None:
        """Of a message that may wait for long. The runtime counts as idle meanwhile."""
        if self._engine.phase >= Phase.STOPPED:
            raise self._engine.stopped()
        delivery.ended = Future()
        awaited = self._await_delivery(delivery)
        awaited.is_posted = awaited.knows_it_waits = True
        self._engine.in_background(partial(self._look_for, [awaited]))  # its hint may have come already
        try:
            await (_unless_cancelled(delivery.ended, token) if token else delivery.ended.settled())
        except GeneratorExit:
            raise
        except BaseException as error:
            if delivery.request:
                await self._give_up(delivery, way_out, error)
            delivery.ended.end(CANCELLED)
            raise

    def delivery_of(
        self, message: Any, recipient: AgentId, request: Request, verb: Verb, way_out: WayOut | None
    ) -> Delivery:
        """The handler gets a copy of the message, as it would in another process or on a second try."""
        codec, given_id = self._engine.codec, request.given_id
        body = encode_value(codec, message)
        letter = Letter(
            request.letter_id,
            self._engine.address_of(recipient),
            body,
            verb,
            text_of(given_id),
            text_of(request.sender),
            None,
            None,
            way_out.handler.chain(way_out.request.letter_id) if way_out else (),
            2,
            new_id(),
            digest_of(given_id, body),
            trace=current_trace() if self._engine.dispatcher.tracer else None,
        )
        if request.by_position:  # it is what release 0.1.0 may have sent already
            letter = letter._replace(format=1, attempt="", digest=None)
        delivery = Delivery(
            letter, has_caller=True, needs_receipt=given_id is not None or request.by_position
        )
        if recipient.type in self._engine.actors.durable_types:
            delivery.message = decode_value(codec, body)
        delivery.request, delivery.context = request, copy_context()
        return delivery

    def reply_of(self, delivery: Delivery, way_out: WayOut | None) -> Any:
        envelope, error = delivery.envelope, delivery.ended.error
        if envelope:
            envelope.error = delivery.envelope = None  # its traceback refers to the envelope
        if error is None and isinstance(delivery.failure, Exception):
            raise delivery.failure
        if error is None:
            return result_of(self._engine.codec, delivery.ended.result)
        # The letter may yet be finished, so no durable caller may take this for its failure.
        is_final = isinstance(error, DeadlockError | UnknownRecipientError | SerializationError)
        if way_out and isinstance(error, Exception) and not is_final:
            way_out.handler.attempt.interrupt(error)
        raise error

    async def _give_up(self, delivery: Delivery, way_out: WayOut | None, error: BaseException) -> None:
        engine = self._engine
        if delivery.is_elsewhere and not delivery.ended.is_done:
            error.add_note(f"{WAITING_ON}{delivery.letter.recipient}, through its inbox")
            # A caller that is only cut off will ask again.
            if engine.phase < Phase.STOPPED and not (way_out and way_out.handler.attempt.interruption):
                self._cancel(delivery.letter)
        elif delivery.envelope:
            await engine.dispatcher.abandon(delivery.envelope, error)
            if delivery.is_decided and not delivery.is_elsewhere:
                with anyio.move_on_after(COMMIT_PATIENCE, shield=True):
                    await delivery.ended.settled()
        delivery.ended.end(CANCELLED)

    def _cancel(self, letter: Letter) -> None:
        cancel = letter._replace(verb="cancel", body=CANCELLED, reply_to=None, chain=())
        self._engine.keep_until(self._engine.worker.post([waiting(cancel, URGENT)]))

    # Requests that are mail

    def post(self, type: str, requests: list[Delivery]) -> Future[None]:
        """Put requests for an actor of this type in its inbox, or else fail them."""

        def post(is_known: bool, error: BaseException | None = None) -> None:
            waiting = [each for each in requests if not each.ended.is_done]
            if waiting and is_known:
                posting = engine.worker.post([self._expect(each) for each in waiting])
                posting.then(lambda: conclude(waiting, posting.error))
            else:
                problem = f"Recipient not found: no agent type {type!r} is registered"
                conclude(waiting, error or UnknownRecipientError(problem))

        def conclude(posted: list[Delivery], error: BaseException | None) -> None:
            for delivery in posted:
                self._on_posted(delivery, error)
            ended.end()

        engine, ended = self._engine, Future[None]()
        if type in engine.actors.types:
            post(True)
        else:
            declared = engine.storage.is_declared(type)
            declared.then(lambda: post(bool(declared.result), declared.error))
        return ended

    def _expect(self, delivery: Delivery) -> MailChange:
        """Turn a request into mail, whose reply will end it."""
        delivery.letter = letter = delivery.letter._replace(reply_to=self._engine.worker.id)
        self._await_delivery(delivery)
        return waiting(letter, URGENT if letter.reenters else AT_ONCE)

    def follow(self, delivery: Delivery) -> None:
        """Wait for a request that was begun here, and is another worker's to finish."""
        self._await_delivery(delivery)
        self._on_posted(delivery, None)

    def _await_delivery(self, delivery: Delivery) -> Awaited:
        delivery.is_elsewhere, caller = True, delivery.caller
        self._add(awaited := Awaited(delivery.letter, delivery.ended, caller))
        if caller and delivery.request:  # so that it is seen to wait
            wait = Envelope(None, delivery.request, Mailbox(delivery.letter.recipient), None)
            caller.begin_wait(wait)
            delivery.ended.then(partial(caller.end_wait, wait))
        return awaited

    def await_reply(self, letter: Letter, posting: Future[bool]) -> Future[bytes]:
        """For mail that is no actor's. Ending the future ends the wait."""
        self._add(awaited := Awaited(letter, Future()))
        posting.then(partial(setattr, awaited, "is_posted", True))
        return awaited.reply

    def _add(self, awaited: Awaited) -> None:
        def remove() -> None:
            self.awaited[name].remove(awaited)
            if not self.awaited[name]:
                del self.awaited[name]

        self.awaited.setdefault(name := awaited.letter.name, []).append(awaited)
        awaited.reply.then(remove)
        self._engine.keep_polling()

    def _on_posted(self, delivery: Delivery, error: BaseException | None) -> None:
        if error is not None:
            delivery.ended.end(error=error)
        for awaited in self.awaited.get(delivery.letter.name, ()):
            awaited.is_posted = True

    def reply(self, letter: Letter, outcome: bytes) -> None:
        """Tell the caller of a letter, whose outcome is committed."""
        engine = self._engine
        if letter.reply_to == engine.worker.id or letter.is_detached:  # anyone may have attached to that
            self.hear(Reply(letter.id, letter.attempt, outcome))
        if letter.reply_to not in (None, engine.worker.id):
            assert letter.reply_to is not None
            is_short = len(outcome) <= engine.hints.most_bytes
            engine.hints.send(
                letter.reply_to, Reply(letter.id, letter.attempt, outcome if is_short else None)
            )

    def hear(self, reply: Reply) -> None:
        for awaited in self.awaited.get(reply.letter + reply.attempt, [])[:]:
            if reply.outcome is None:
                self._engine.in_background(partial(self._look_for, [awaited]))
            elif not (reply.outcome == WAITS and awaited.knows_it_waits):
                awaited.reply.end(reply.outcome)

    def withdraw(self, address: str, error: Callable[[], Exception]) -> None:
        """End the requests from here that wait in an inbox."""
        for awaited in [
            each for alike in self.awaited.values() for each in alike if each.letter.to == address
        ]:
            self._cancel(awaited.letter)
            awaited.reply.end(error=error())

    def fail_all(self, error: Exception) -> None:
        for awaited in [each for alike in self.awaited.values() for each in alike]:
            awaited.reply.end(error=error)

    # At each poll

    async def chase(self) -> None:
        everything = [each for alike in self.awaited.values() for each in alike if each.is_posted]
        await self._look_for(everything)
        for awaited, deadlock in (await self._deadlocks.find(everything)).items():
            self._cancel(awaited.letter)
            awaited.reply.end(error=deadlock)

    async def _look_for(self, replies: list[Awaited]) -> None:
        def keys(letter: Letter) -> list[tuple[str, str, str]]:
            parts = RECEIPT, FINAL, failure_part(letter), status_part(letter)
            return [(letter.to, letter.id, part) for part in parts]

        storage = self._engine.storage
        looks = [storage.has_mail(each.letter.to, each.letter.name, each.letter.id) for each in replies]
        are_there = [await look.get() for look in looks]
        found = await storage.read(list({key for each in replies for key in keys(each.letter)}))
        for awaited, is_there in zip(replies, are_there, strict=True):
            letter = awaited.letter
            history = MessageHistory({key[2]: found[key] for key in keys(letter) if key in found})
            status = history.parts.get(status_part(letter))
            if is_there and letter.to.startswith(CONVERSATION):
                continue
            receipt = history.settled(letter)
            if letter.is_detached and receipt and receipt.is_failure:
                # A dead letter may have been retried since, and whoever attaches to it wants to know.
                retry = await self._engine.calls.open_try(letter)
                question = (retry.letter if retry else letter)._replace(verb="result")
                parts = {key[2]: data for key, data in (await storage.read(keys(question))).items()}
                receipt = MessageHistory(parts).settled(question)
                status, is_there = parts.get(status_part(question)), retry is not None
            if receipt:
                awaited.reply.end(receipt.outcome)
            elif status and not (status == WAITS and awaited.knows_it_waits):
                awaited.reply.end(status)
            elif not is_there:
                # Only a delete removes a delete.
                awaited.reply.end(encode_value(self._engine.codec, None) if letter.verb == "delete" else GONE)


async def _unless_cancelled(ended: Future[bytes], token: CancellationToken) -> None:
    with token.scope():
        await ended.settled()

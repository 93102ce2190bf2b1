"""What is sent to a durable actor with no wait for a reply, and how such a call is found again.

From a handler or a turn each of these is a step, so a second run sends nothing twice.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .._errors import UnknownRecipientError
from .._ids import AgentId
from .._tracing import current_trace
from .._turns import CalleeWaits, Outgoing, WaitingKey, current_handler, send_from_turn
from ..serialization._codec import encode_value
from ._actors import ActorDriver
from ._attempt import Handler
from ._delivery import Delivery
from ._history import DEAD, failure_part, soft_cancel_part
from ._letters import Letter, derived_id, digest_of, new_id, text_of
from ._mail import Stored, waiting
from ._records import Receipt, load_dead
from ._storage import AT_ONCE, PARKED, Mail, MailChange

if TYPE_CHECKING:
    from ._engine import Engine

_CALL_ID = re.compile(r"([0-9a-f]{32}){1,2}")


class Calls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def send(
        self, message: Any, to: AgentId, sender: AgentId | None, message_id: str | None, after: float
    ) -> str:
        """Store a request. Its name in the inbox is the id of the call."""
        engine, address = self._engine, self._engine.address_of(to)

        async def send(key: str | None) -> str:
            engine.sender.admit(is_rpc=True)
            if to.type not in engine.actors.types and not await engine.storage.is_declared(to.type).get():
                raise UnknownRecipientError(f"Recipient not found: no agent type {to.type!r} is registered")
            given, body = key if message_id is None else message_id, encode_value(engine.codec, message)
            id, digest = new_id() if given is None else derived_id(given, address), digest_of(given, body)
            # With the digest as its attempt, an equal retry is the same call, and another message is not.
            letter = Letter(
                id, address, body, "handle", text_of(given), text_of(sender), None, engine.worker.id
            )
            letter = letter._replace(
                format=2, attempt=digest or "", digest=digest, is_detached=True, trace=current_trace()
            )
            if message_id is not None and (failed := await self._failed_try(letter)):
                await self._post(waiting(failed.retried()))
            # Mail that is due later would replace its first copy, which may have begun.
            elif not (after and given and await engine.storage.has_mail(address, letter.name, id).get()):
                await self._post(waiting(letter, engine.clock.now() + after if after else AT_ONCE))
            return letter.name

        name: str = await self._as_step("post", to, message, send)
        return name

    async def _failed_try(self, letter: Letter) -> Letter | None:
        """The latest, unless it was cancelled. Its dead letter may have been discarded."""

        async def read(letter: Letter, *parts: str) -> dict[str, bytes]:
            found = await self._engine.storage.read([(letter.to, letter.id, part) for part in parts])
            return {part: data for (_, _, part), data in found.items()}

        failed = None
        while parts := await read(letter, DEAD, failure_part(letter), soft_cancel_part(letter.attempt)):
            if DEAD in parts:
                dead = load_dead(letter.to, letter.id, parts[DEAD])[0]
                return dead if dead.digest == letter.digest else None
            if soft_cancel_part(letter.attempt) in parts:
                return None
            failed, letter = letter, letter.retried()
        return failed

    async def open_try(self, call: Letter) -> Stored | None:
        """The call as it is in its inbox. After a retry, that is under another name than its id."""
        found = map(Stored.load, await self._engine.storage.mail_of(call))
        return next((e for e in found if e.letter.verb == "handle" and e.letter.digest == call.digest), None)

    async def result(self, to: AgentId, call: str) -> Any:
        engine, letter = self._engine, self.letter_of(to, call)

        async def result(key: str | None) -> Any:
            if isinstance(key, WaitingKey) and (handler := current_handler.get()):
                await self._ask_for_result(handler, letter)
            delivery = Delivery(letter, has_caller=True, needs_receipt=True)
            await engine.requests.await_end(delivery)
            return engine.requests.reply_of(delivery, None)

        return await self._as_step("result", to, call, result)

    async def _ask_for_result(self, handler: Handler, call: Letter) -> None:
        """Send a question that comes behind the call and is answered from its receipt, and wait for that."""
        if stored := await self.open_try(call):
            call = call._replace(attempt=stored.letter.attempt)
        elif (heard := handler.history.reply(call.name)) and Receipt(heard[1]).is_failure:
            return  # it would hear that again, though a retry may have succeeded since
        waiter = handler.letter.to, handler.letter.id
        question = call._replace(verb="result", waiter=waiter, chain=handler.chain(call.id))
        due = stored.mail.due if stored and self._is_delayed(stored.mail) else AT_ONCE
        await self._post(waiting(question, due))
        if due != AT_ONCE and not ((stored := await self.open_try(call)) and self._is_delayed(stored.mail)):
            await self._end_delays(call)  # a cancel has come in between
        raise CalleeWaits(call.to, call.name)

    async def cancel_call(self, to: AgentId, call: str) -> None:
        engine, letter = self._engine, self.letter_of(to, call)

        async def cancel(_: str | None) -> None:
            if stored := await self.open_try(letter):
                changes = [engine.storage.commands.cancel_of(letter.to, stored.letter.name)]
                if not self._is_delayed(stored.mail):
                    return await self._post(*changes)
                await self._post(*changes, _due_at_once(stored.mail))
            return await self._end_delays(letter)

        await self._as_step("cancel", to, call, cancel)

    async def _end_delays(self, call: Letter) -> None:
        """So that those who wait for a delayed call hear of its cancel at once."""
        if delayed := list(filter(self._is_delayed, await self._engine.storage.mail_of(call))):
            await self._post(*map(_due_at_once, delayed))

    def _is_delayed(self, mail: Mail) -> bool:
        return self._engine.clock.now() < mail.due < PARKED

    def letter_of(self, to: AgentId, call: str) -> Letter:
        """As much of a call's letter as its id tells."""
        if not (isinstance(call, str) and _CALL_ID.fullmatch(call)):
            raise ValueError(f"{call!r:.80} is not the id of a call. That is the `id` of what `send` gave")
        letter = Letter(call[:32], self._engine.address_of(to), b"", format=2, attempt=call[32:])
        return letter._replace(digest=call[32:] or None, is_detached=True)

    async def signal(self, id: AgentId, name: str, value: Any, message_id: str | None) -> None:
        engine, address = self._engine, self._engine.address_of(id)

        async def signal(key: str | None) -> None:
            is_busy = (driver := engine.drivers.get(address)) is not None and driver.has_work
            now, key = engine.clock.now(), key if message_id is None else f"{name} {text_of(message_id)}"
            await self._post(await engine.storage.commands.signal(address, name, value, now, key, is_busy))

        await self._as_step("signal", id, [name, value], signal)

    async def answer(self, id: AgentId, ask_id: str, value: Any) -> None:
        engine, address = self._engine, self._engine.address_of(id)

        async def answer(_: str | None) -> None:
            await self._post(await engine.storage.commands.answer(address, ask_id, value, engine.clock.now()))

        await self._as_step("answer", id, ask_id, answer)

    async def cancel(self, id: AgentId) -> None:
        engine, address = self._engine, self._engine.address_of(id)

        async def cancel(_: str | None) -> None:
            driver = engine.drivers.get(address)
            running = (
                driver.attempt.delivery.letter if isinstance(driver, ActorDriver) and driver.attempt else None
            )
            await self._post(await engine.storage.commands.cancel(address, running))

        await self._as_step("cancel", id, None, cancel)

    def _as_step(
        self, verb: str, to: AgentId, content: Any, work: Callable[[str | None], Awaitable[Any]]
    ) -> Awaitable[Any]:
        async def patiently(key: str | None) -> Any:
            with self._engine.storage.patient_reads():
                return await work(key)

        return send_from_turn(Outgoing(verb, to, content, self._engine.codec), patiently)

    async def _post(self, *changes: MailChange) -> None:
        with self._engine.dispatcher.busy():
            await self._engine.worker.post(changes).get()


def _due_at_once(mail: Mail) -> MailChange:
    return MailChange(mail.address, mail.name, mail._replace(due=AT_ONCE), mail.letter)

"""An actor's mail, on the worker that holds its token. The engine's `Owner` handles each letter.

- In order. The mailbox is read in order, and a letter starts only when the one before it has ended.
- Nothing lost. Mail is trimmed only after its publishes are in their mailboxes. A new owner reads from the
  start of what is left, and sends the publishes and replies of its receipts again.
- Half handled first. Timers wait in the store. One that was begun goes ahead of the mailbox, and the others
  wait until the letter that the last owner may have begun has ended.
- An owner whose commit is refused stops, and leaves the token alone.

So an actor's place in its mailbox is its receipts, and no sequence number of JetStream's is ever stored.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

import anyio

from .._agent import close_agent, has_state
from .._errors import ActorStoppedError, SerializationError
from .._ids import AgentId
from .._protocols import Agent
from .._supervision import DeadLetter, Restart, RunningHandler, Stop, add_failure
from .._support._logging import logger
from ..durable._attempt import Delivery
from ..durable._engine import Engine
from ..durable._history import RECEIPT
from ..durable._ledger import AT_ONCE, Claim
from ..durable._letters import Letter, derived_id, id_at, load_letters
from ..durable._mail import Stored
from ..durable._owner import Handled, HandOver, Owner
from ..durable._records import Receipt, dead_letter
from ..serialization._codec import decode_value, encode_value, type_name_of
from ..serialization._values import unpack
from ._post import Post, read_notice
from ._tasks import retry_forever

if TYPE_CHECKING:
    from ._broker import Token

_TRIM_EVERY = 4  # parcels: a successor has to read through those that are left
_HANDOVER_PAUSE = 0.2  # seconds, so that workers which all lack the code do not spin


@dataclass(frozen=True, slots=True)
class HostServices:
    """What a runtime gives the actors that it hosts."""

    post: Post
    engine: Engine
    idle_timeout: float
    retention: float
    build: Callable[[AgentId], Awaitable[Agent]]
    on_dead_letter: Callable[[DeadLetter], None]
    erases_mail: Callable[[AgentId], bool]


class Mailbox:
    def __init__(self, services: HostServices, token: Token) -> None:
        self.token = token
        """The latest: JetStream may deliver an actor's token to the worker that has it already."""
        self.id = id_at(token.address)
        self._services, self._post, self._address = services, services.post, token.address
        self._broker, self._ledger = services.post.broker, services.post.ledger
        self._scope = anyio.CancelScope()
        self._news = asyncio.Event()
        self._leaving = self._fenced = self._suspicious = self._stopped = False
        self._store_has_mail = self._is_caught_up = False
        self._owner: Owner | None = None
        self._agent: Agent | None = None
        self._delivery: Delivery | None = None
        self._cancelled: dict[tuple[str, str], bytes] = {}  # since the parcel's records were read
        self._failures: tuple[float, ...] = ()
        self._trim_at = self._delivered_at = 0.0

    @property
    def epoch(self) -> int | None:
        return self._owner.claim.epoch if self._owner else None

    @property
    def has_agent(self) -> bool:
        return self._agent is not None

    def handler(self) -> RunningHandler | None:
        if self._delivery is None:
            return None
        name, seconds = type_name_of(self._delivery.letter.body), monotonic() - self._delivered_at
        return RunningHandler(self.id, name, seconds, self._post.awaited_by(self._address))

    async def run(self) -> None:
        """Serve the actor until it is idle, or told to leave, or someone else's."""
        used = None
        while self.token is not used and monotonic() < self.token.expires:
            used, self._fenced = self.token, False
            try:
                with anyio.CancelScope() as self._scope:
                    await self._serve()
            finally:
                self._owner = None
                await self._drop_agent()
            if not self._fenced:
                used = self.token
                await retry_forever(self._broker.release, used)

    def leave(self) -> None:
        """Hand the actor on after the current letter."""
        self._leaving = True
        self._news.set()

    def abandon(self, *, fenced: bool) -> None:
        """Stop now. The next owner tries the current letter again."""
        self._fenced |= fenced
        if self._owner and self._owner.attempt:
            self._owner.attempt.interrupt(asyncio.CancelledError())
        self._scope.cancel()

    def look_in_mailbox(self) -> None:
        """And trim it, if all that it holds is handled."""
        self._trim_at = 0
        self._news.set()

    def look_in_store(self) -> None:
        self._store_has_mail = True
        self._news.set()

    # The mailbox

    async def _serve(self) -> None:
        if self._leaving:
            return
        listening = self._broker.listening
        async with (
            listening(f"wake.{self._address}", self._hear_mail),
            listening(f"cancel.{self._address}", self._hear_cancel),
            listening(f"call.{self._address}", self._post.hear_call),
        ):
            if (claim := await retry_forever(self._claim)) is None:
                self._fenced = True
                return
            self._owner, self._suspicious = Owner(self._services.engine, claim), self.token.redelivered
            try:
                await self._read_mail()
            except HandOver:
                await asyncio.sleep(_HANDOVER_PAUSE)
            except Exception as error:
                logger.info("%s is left to its next owner: %s", self.id, error)
                self._fenced = True

    async def _claim(self) -> Claim | None:
        # A late claim would be safe, but would push out the worker that has the token by now.
        return await self._ledger.claim(self._address) if monotonic() < self.token.expires else None

    async def _read_mail(self) -> None:
        cursor, untrimmed, idle_at = 0, 0, monotonic() + self._services.idle_timeout
        self._is_caught_up = False
        await self._read_store_first()
        while not self._leaving:
            self._news.clear()
            if mail := await retry_forever(self._broker.next_mail, self._address, cursor):
                if not await self._open_parcel(*mail):
                    break
                cursor, untrimmed, idle_at = mail[0], untrimmed + 1, monotonic() + self._services.idle_timeout
                self._trim_at = monotonic() + self._broker.lease / 4
                if untrimmed < _TRIM_EVERY:
                    continue
            elif self._store_has_mail:
                self._suspicious, self._is_caught_up = False, True
                await self._read_store(self._services.engine.clock.now())
                idle_at = monotonic() + self._services.idle_timeout
            elif (left := idle_at - monotonic()) <= 0:
                break
            else:
                self._suspicious, self._is_caught_up = False, True
                # With nothing to trim it sleeps until it is idle. If a notice is lost, the host wakes it.
                with anyio.move_on_after(min(left, self._trim_at - monotonic()) if untrimmed else left):
                    await self._news.wait()
                    continue
            if untrimmed:
                await self._trim(cursor)
                untrimmed = 0
        if untrimmed:
            await self._trim(cursor)

    async def _trim(self, through: int) -> None:
        trim = self._broker.erase if self._services.erases_mail(self.id) else self._broker.trim
        await retry_forever(trim, self._address, through)

    async def _open_parcel(self, sequence: int, data: bytes) -> bool:
        """Whether all of it was handled."""
        try:
            letters = load_letters(await self._post.unwrap(data))
            if any(letter.to != self._address for letter in letters):
                raise SerializationError("Cannot decode the mail: it is in the wrong mailbox")
        except SerializationError:  # its dead letter has the bytes
            letters = [Letter(derived_id(str(sequence)), self._address, b"?" + data, format=2)]
        self._cancelled.clear()
        ids = dict.fromkeys(letter.id for letter in letters)
        looks = await asyncio.gather(*(retry_forever(self._ledger.look, self._address, id) for id in ids))
        records = {id: look.history for id, look in zip(ids, looks, strict=True)}
        for letter in letters:
            if self._store_has_mail and self._is_caught_up:
                await self._read_store(self._services.engine.clock.now())
            if self._leaving:
                return False
            history = records.pop(letter.id, None)
            if history is None:  # it has come twice
                history = (await retry_forever(self._ledger.look, self._address, letter.id)).history
            if letter.verb == "delete" and not history.settled(letter):
                await self._delete(letter, sequence)
                continue
            self._is_caught_up |= not history.settled(letter)
            receipt = await self._handle(Delivery(letter, history, has_caller=bool(letter.reply_to)))
            await self._post.send_all(receipt.publishes)
            await self._post.reply(letter, receipt.outcome)
        return True

    async def _hear_mail(self, data: bytes) -> None:
        self._store_has_mail |= bool(data)
        self._news.set()

    async def _hear_cancel(self, notice: bytes) -> None:
        id, attempt, outcome = read_notice(notice)
        self._cancelled[id, attempt] = outcome
        if self._delivery and self._delivery.letter.id == id:
            self._delivery.history.cancel(self._delivery.letter._replace(attempt=attempt), outcome)
        running = self._owner.attempt.running if self._owner and self._owner.attempt else {}
        if id in running and running[id].letter.attempt == attempt:
            running[id].cancel(outcome)

    # Mail in the store: timers, retried dead letters, and what a local runtime has left

    async def _read_store_first(self) -> None:
        next_due = (await retry_forever(self._ledger.look, self._address, "")).next_due
        if next_due is not None and next_due <= AT_ONCE:
            await self._read_store(AT_ONCE)
        self._store_has_mail = next_due is not None and next_due <= self._services.engine.clock.now()

    async def _read_store(self, until: float) -> None:
        self._store_has_mail = False
        # One at a time, since any handler may call a timer off.
        while not self._leaving and (
            found := await retry_forever(self._ledger.mail, self._address, until, 1)
        ):
            stored = Stored.load(found[0])
            history = (await retry_forever(self._ledger.look, self._address, stored.letter.id)).history
            delivery = Delivery(stored.letter, history, stored, has_caller=bool(stored.letter.chain))
            assert self._owner is not None
            died_before_a_commit = self.token.redelivered and self._owner.claim.last_was_barren
            delivery.is_suspect = stored.mail.started or died_before_a_commit
            receipt = await self._handle(delivery)
            if receipt.publishes:
                await self._post.send_all(receipt.publishes)
                await self._owner.carried(delivery)

    # One letter

    async def _handle(self, delivery: Delivery) -> Receipt:
        letter, owner = delivery.letter, self._owner
        assert owner is not None
        if not (delivery.stored or delivery.history.settled(letter)):
            delivery.is_suspect, self._suspicious = self._suspicious, False
        if outcome := self._cancelled.get((letter.id, letter.attempt)):
            delivery.history.cancel(letter, outcome)
        delivery.interrupts = lambda _: self._scope.cancel_called
        self._delivery, self._delivered_at = delivery, monotonic()
        try:
            handled = await _in_own_context(lambda: owner.handle(delivery, self._ready_agent))
        finally:
            self._delivery = None
        if handled.is_dead_letter:
            self._services.on_dead_letter(
                dead_letter(self._services.engine.codec, letter, handled.receipt.outcome)
            )
        if handled.error is not None and self._agent is not None and handled.is_handlers:
            await self._recover(self._agent, handled.error)
        return handled.receipt

    async def _delete(self, letter: Letter, sequence: int) -> None:
        """Earlier mail goes first, since without its receipts it would be handled again."""
        codec, owner = self._services.engine.codec, self._owner
        assert owner is not None
        await self._trim(sequence - 1)
        self._owner = None  # so that its lease is renewed though it has no epoch
        await self._drop_agent()
        await owner.claim.erase(sent=decode_value(codec, letter.body))
        self._owner = Owner(self._services.engine, await self._ledger.claim(self._address))
        self._stopped, self._failures = False, ()
        receipt = Receipt.of(letter, encode_value(codec, None))
        await retry_forever(self._ledger.put, self._address, letter.id, RECEIPT, receipt.dump())
        await self._post.reply(letter, receipt.outcome)

    # The agent

    async def _ready_agent(self) -> Agent:
        if self._stopped:
            raise ActorStoppedError(f"{self.id} was stopped after a failure")
        if self._agent is None:
            self._agent = await self._build()
        return self._agent

    async def _build(self) -> Agent:
        agent = await self._services.build(self.id)
        try:
            if getattr(agent, "max_concurrency", 1) != 1:
                raise ValueError(f"On a cluster, {type(agent).__name__}.max_concurrency must be 1")
            if self._owner and (state := self._owner.claim.state) is not None:
                await agent.load_state(unpack(state))
        except BaseException:
            await close_agent(agent, self.id)
            raise
        return agent

    async def _recover(self, agent: Agent, failure: BaseException) -> None:
        """Apply the class's supervision. An agent with state always goes back to what was committed."""
        policy = getattr(agent, "supervision", None) if isinstance(failure, Exception) else None
        if isinstance(policy, Restart):
            self._failures = add_failure(self._failures, policy)
            self._stopped = len(self._failures) > policy.limit
        elif isinstance(policy, Stop):
            self._stopped = True
        if has_state(agent) or isinstance(policy, Restart | Stop):
            await self._drop_agent()

    async def _drop_agent(self) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            await close_agent(agent, self.id)


async def _in_own_context(handle: Callable[[], Awaitable[Handled]]) -> Handled:
    """In a task of its own, so that what one handler sets in its context does not reach the next."""
    outcome: list[Handled | Exception] = []

    async def run() -> None:
        try:
            outcome.append(await handle())
        except Exception as error:
            outcome.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run)
    await anyio.lowlevel.checkpoint_if_cancelled()  # a try that is abandoned has no outcome
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]

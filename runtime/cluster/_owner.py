"""An actor on the worker that holds its token.

- One writer. An owner first claims a new epoch, and the ledger refuses the commits of all earlier ones. An
  owner that is refused stops, and leaves the token alone.
- Once. A letter's receipt, which holds its outcome and its publishes, commits with the actor's state. A
  letter that has a receipt is not handled again.
- In order. The mailbox is read in order, and a letter starts only when the one before it has a receipt.
- Nothing lost. Mail is trimmed only after its publishes are in their mailboxes. A new owner reads from the
  start of what is left, and sends the publishes and replies of its receipts again.

So an actor's place in its mailbox is its receipts, and no sequence number of JetStream's is ever stored.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import anyio

from .._agent import close_agent, has_state
from .._errors import ActorStoppedError, SerializationError, UndeliverableException
from .._ids import AgentId
from .._protocols import Agent
from .._supervision import Restart, Stop, add_failure
from ..serialization._codec import Codec
from ..serialization._packing import pack, unpack
from ._attempt import Attempt, Handler
from ._letters import Letter, derived_id, dump_dead_letter, encode_error, id_at, load_letters
from ._post import Post, dump_receipt, load_receipt
from ._store import CANCEL, DEAD, RECEIPT, Parts
from ._tasks import retry_forever

if TYPE_CHECKING:
    from ._broker import Token

MAX_TAKEOVERS = 5  # of one letter, before it is taken to be what kills its workers
_TAKEOVERS = "takeovers"
_TRIM_EVERY = 4  # parcels: a successor has to read through those that are left


@dataclass(frozen=True, slots=True)
class HostServices:
    """What a runtime gives the actors that it hosts."""

    post: Post
    codec: Codec
    idle_timeout: float
    build: Callable[[AgentId], Awaitable[Agent]]
    on_dead_letter: Callable[[bytes], None]


class Owner:
    def __init__(self, services: HostServices, token: Token) -> None:
        self.token = token
        """The latest: JetStream may deliver an actor's token to the worker that has it already."""
        self.id = id_at(token.address)
        self.epoch: int | None = None
        self._services, self._post, self._address = services, services.post, token.address
        self._broker, self._ledger = services.post.broker, services.post.ledger
        self._scope = anyio.CancelScope()
        self._news = asyncio.Event()
        self._leaving = self._fenced = self._suspicious = False
        self._commits, self._one_commit = 0, asyncio.Lock()
        self._state: bytes | None = None
        self._agent: Agent | None = None
        self._attempt: Attempt | None = None
        self._cancelled: dict[str, bytes] = {}  # since the parcel's records were read
        self._failures: tuple[float, ...] = ()
        self._stopped = False

    async def run(self) -> None:
        """Serve the actor until it is idle, or told to leave, or someone else's."""
        used = None
        while self.token is not used and monotonic() < self.token.expires:
            used, self._fenced = self.token, False
            try:
                with anyio.CancelScope() as self._scope:
                    await self._serve()
            finally:
                self.epoch = None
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
        if self._attempt:
            self._attempt.abandoned = True
        self._scope.cancel()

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
            if claim := await retry_forever(self._claim):
                (self.epoch, self._state), self._suspicious = claim, self.token.redelivered
                await self._read_mail()
            else:
                self._fenced = True

    async def _claim(self) -> tuple[int, bytes | None] | None:
        # A late claim would be safe, but would push out the worker that has the token by now.
        return await self._ledger.claim(self._address) if monotonic() < self.token.expires else None

    async def _read_mail(self) -> None:
        cursor, untrimmed, idle_at = 0, 0, monotonic() + self._services.idle_timeout
        while not self._leaving:
            self._news.clear()
            if mail := await retry_forever(self._broker.next_mail, self._address, cursor):
                if not await self._open_parcel(*mail):
                    break
                cursor, untrimmed, idle_at = mail[0], untrimmed + 1, monotonic() + self._services.idle_timeout
                if untrimmed < _TRIM_EVERY:
                    continue
            elif (left := idle_at - monotonic()) <= 0:
                break
            else:
                self._suspicious = False
                with anyio.move_on_after(min(left, self._broker.lease / 4)):  # the notice may be lost
                    await self._news.wait()
                    continue
            if untrimmed:
                await retry_forever(self._broker.trim, self._address, cursor)
                untrimmed = 0
        if untrimmed:
            await retry_forever(self._broker.trim, self._address, cursor)

    async def _open_parcel(self, sequence: int, data: bytes) -> bool:
        """Whether all of it was handled."""
        try:
            letters = load_letters(await self._post.unwrap(data))
            if any(letter.to != self._address for letter in letters):
                raise SerializationError("Cannot decode the mail: it is in the wrong mailbox")
        except SerializationError as error:
            await self._conclude(Letter(derived_id(str(sequence)), self._address, data), encode_error(error))
            return True
        self._cancelled.clear()
        records = await retry_forever(self._ledger.read, [(self._address, letter.id) for letter in letters])
        for letter in letters:
            if self._leaving:
                return False
            parts = records.setdefault((self._address, letter.id), {})
            if RECEIPT not in parts:
                parts[RECEIPT] = await self._handle(letter, parts)
            outcome, publishes = load_receipt(parts[RECEIPT])
            await self._post.send_all(publishes)
            await self._post.reply(letter, outcome)
        return True

    async def _hear_mail(self, _: bytes) -> None:
        self._news.set()

    async def _hear_cancel(self, notice: bytes) -> None:
        id, outcome = notice[:32].decode(), notice[32:]
        self._cancelled[id] = outcome
        if self._attempt and id in self._attempt.running:
            self._attempt.running[id].cancel(outcome)

    # One letter

    async def _handle(self, letter: Letter, parts: Parts) -> bytes:
        """Handle a letter, and commit. Returns its receipt."""
        try:
            await self._admit(letter, parts)
            agent = self._agent = await self._build() if self._agent is None else self._agent
        except Exception as error:
            return await self._conclude(letter, encode_error(error))
        if outcome := parts.get(CANCEL) or self._cancelled.get(letter.id):
            return await self._conclude(letter, outcome)

        attempt = self._attempt = Attempt(
            self._post, self._services.codec, agent, parts, partial(self._commit, letter)
        )
        handler = Handler(attempt, letter)
        outcome, state = await handler.run(), None
        self._attempt = None
        failure = handler.error
        if failure is None and has_state(agent):
            try:
                state = pack(await agent.save_state())
            except Exception as error:
                failure, outcome = error, encode_error(error)
        if failure is not None:
            await self._recover(agent, failure)
            return await self._conclude(letter, outcome)
        receipt = dump_receipt(outcome, list(attempt.outbox.values()))
        await self._commit(letter, {RECEIPT: receipt}, None if state == self._state else state)
        return receipt

    async def _admit(self, letter: Letter, parts: Parts) -> None:
        if self._stopped:
            raise ActorStoppedError(f"{self.id} was stopped after a failure")
        if self._suspicious:  # the last owner may have died of this letter
            self._suspicious = False
            takeovers = unpack(parts[_TAKEOVERS]) + 1 if _TAKEOVERS in parts else 1
            if takeovers >= MAX_TAKEOVERS:
                raise UndeliverableException(f"{takeovers} workers went silent as {self.id} had this message")
            await self._commit(letter, {_TAKEOVERS: pack(takeovers)})

    async def _conclude(self, letter: Letter, outcome: bytes) -> bytes:
        """Commit a letter that failed, and so changes and publishes nothing."""
        parts = {RECEIPT: dump_receipt(outcome, [])}
        if dead := dump_dead_letter(letter, outcome):
            parts[DEAD] = dead
        await self._commit(letter, parts)
        if dead:
            self._services.on_dead_letter(dead)
        return parts[RECEIPT]

    async def _commit(self, letter: Letter, parts: Parts, state: bytes | None = None) -> None:
        async with self._one_commit:
            self._commits += 1
            if self.epoch is None or not await retry_forever(
                self._ledger.commit, self._address, self.epoch, self._commits, state, letter.id, parts
            ):
                self.abandon(fenced=True)
                await anyio.lowlevel.checkpoint_if_cancelled()
                raise asyncio.CancelledError  # in a task that the handler started, or behind a shield
            self._state = state or self._state

    # The agent

    async def _build(self) -> Agent:
        agent = await self._services.build(self.id)
        try:
            if getattr(agent, "max_concurrency", 1) != 1:
                raise ValueError(f"On a cluster, {type(agent).__name__}.max_concurrency must be 1")
            if self._state is not None:
                await agent.load_state(unpack(self._state))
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
        agent, self._agent, self._attempt = self._agent, None, None
        if agent is not None:
            await close_agent(agent, self.id)

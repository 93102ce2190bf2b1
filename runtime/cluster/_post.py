"""The sending side: letters into mailboxes, and outcomes back to their callers.

- Order. One parcel for each recipient is on its way at a time, and letters that come meanwhile share the
  next. A parcel is sent until JetStream confirms it. So a letter may arrive twice, but its first copy
  never overtakes an earlier letter.
- Outcomes. A reply is only a notice. The receipt in the ledger is the truth, and a caller that has waited
  for a while looks there.
- Re-entry. A letter for an actor that waits for it would never leave the mailbox. It goes to the actor's
  owner as a notice, again and again until it is answered.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from secrets import token_hex
from typing import TYPE_CHECKING

from .._errors import SerializationError, UnknownRecipientError
from .._ids import AgentId
from ..durable._history import BLOB, RECEIPT, MessageHistory, cancel_part, failure_part
from ..durable._ledger import Ledger
from ..durable._letters import Letter, dump_letters, id_at, load_letters, sender_address
from ..durable._records import encode_error
from ._tasks import Tasks, retry_forever

if TYPE_CHECKING:
    from ._broker import Broker

_PARCEL_LETTERS = 100
_POLL_SECONDS = 1.0
# The first byte of whatever goes through NATS.
_INLINE, _STORED = b"=", b"@"


@dataclass(slots=True)
class _Parcel:
    letters: list[Letter] = field(default_factory=list)
    size: int = 0
    stored: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True, eq=False)
class _Request:
    letter: Letter
    inbox: asyncio.Queue[bytes | Letter] = field(default_factory=asyncio.Queue)
    overdue: bool = False


class Post:
    def __init__(self, broker: Broker, ledger: Ledger) -> None:
        self.broker, self.ledger = broker, ledger
        self.id = token_hex(16)
        self.tasks = Tasks()
        self._lanes: dict[str, deque[_Parcel]] = {}  # by address: the parcels that have not left yet
        self._requests: dict[str, list[_Request]] = {}  # by letter. Two callers may repeat one id
        self._types: set[str] = set()

    # Letters

    def send(self, letter: Letter) -> asyncio.Event:
        """Put a letter on its way, which nothing calls off. The event is set once it is in its mailbox."""
        lane = self._lanes.get(letter.to)
        if lane is None:
            lane = self._lanes[letter.to] = deque()
            self.tasks.start(self._carry(letter.to, lane))
        full = lane and lane[-1].size + len(letter.body) > self.broker.max_bytes // 2
        full = full or letter.verb == "delete"  # which is to find no earlier letter left in the mailbox
        if not lane or full or len(lane[-1].letters) == _PARCEL_LETTERS:
            lane.append(_Parcel())
        lane[-1].letters.append(letter)
        lane[-1].size += len(letter.body)
        return lane[-1].stored

    async def send_all(self, letters: Sequence[Letter]) -> None:
        for stored in [self.send(letter) for letter in letters]:
            await stored.wait()

    async def _carry(self, address: str, lane: deque[_Parcel]) -> None:
        agent_type = id_at(address).type
        while lane:
            parcel = lane.popleft()
            # Checked here, as a sender that waited for this before it joined the lane could be overtaken.
            if error := await self.unknown(agent_type):
                for letter in parcel.letters:
                    self._deliver(letter.id, letter.attempt, encode_error(error))
                parcel.letters = [letter for letter in parcel.letters if not letter.reply_to]
            if parcel.letters:
                data, sender = dump_letters(parcel.letters), sender_address(parcel.letters[0])
                await self.broker.post(address, await self._wrap(address, data, sender))
            parcel.stored.set()
        del self._lanes[address]

    async def unknown(self, agent_type: str) -> UnknownRecipientError | None:
        """The error for a request to this type, if no worker has ever registered it."""
        if agent_type in self._types or await retry_forever(self.broker.is_declared, agent_type):
            self._types.add(agent_type)
            return None
        return UnknownRecipientError(f"Recipient not found: no worker has registered the type {agent_type!r}")

    async def _wrap(self, address: str, data: bytes, sender: str | None = None) -> bytes:
        """What is too large for NATS is stored as a record of the actor that it is to or from."""
        if len(data) < self.broker.max_bytes:
            return _INLINE + data
        name = token_hex(16)
        await retry_forever(self.ledger.put, address, name, BLOB, data, sender)
        return _STORED + name.encode() + address.encode()

    async def unwrap(self, data: bytes) -> bytes:
        if data[:1] == _INLINE:
            return data[1:]
        key = data[33:].decode("latin-1"), data[1:33].decode("latin-1"), BLOB
        is_reference = data[:1] == _STORED and key[1].isalnum() and key[0].isprintable()
        if is_reference and (found := await retry_forever(self.ledger.read, [key])):
            return found[key]
        raise SerializationError("Cannot decode the mail: it holds no letters, and refers to none")

    # Requests

    @contextmanager
    def request(self, letter: Letter) -> Iterator[asyncio.Queue[bytes | Letter]]:
        """Send a request. The queue gets the letters that re-enter by way of it, and then its outcome."""
        request = _Request(letter)
        self._requests.setdefault(letter.id, []).append(request)
        if letter.reenters:
            self.tasks.start(self._tell_owner(letter))
        else:
            self.send(letter)
        try:
            yield request.inbox
        finally:
            self._requests[letter.id].remove(request)
            if not self._requests[letter.id]:
                del self._requests[letter.id]

    def awaited_by(self, address: str) -> tuple[AgentId, ...]:
        """The actors whose replies the handler of this one is waiting for."""
        letters = (request.letter for alike in self._requests.values() for request in alike)
        found = (id_at(letter.to) for letter in letters if letter.chain and letter.chain[-1][0] == address)
        return tuple(dict.fromkeys(found))

    def give_up(self, letter: Letter, outcome: bytes) -> None:
        """Have a request end with `outcome`, whether its handler is running or has yet to start."""

        async def cancel() -> None:
            await retry_forever(self.ledger.put, letter.to, letter.id, cancel_part(letter), outcome)
            await self.broker.notify(f"cancel.{letter.to}", notice_about(letter, outcome))

        self.tasks.start(cancel())

    async def reply(self, letter: Letter, outcome: bytes) -> None:
        if letter.reply_to:
            await self.broker.notify(
                f"reply.{letter.reply_to}", await self._wrap(letter.to, notice_about(letter, outcome))
            )

    async def hear_reply(self, notice: bytes) -> None:
        self._deliver(*read_notice(await self.unwrap(notice)))

    async def hear_call(self, notice: bytes) -> None:
        for letter in load_letters(await self.unwrap(notice)):
            for request in self._requests.get(letter.reenters or "", [])[:1]:
                request.inbox.put_nowait(letter)

    async def chase(self) -> None:
        """For ever, make up for lost notices."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            requests = [request for alike in self._requests.values() for request in alike]
            overdue = [request.letter for request in requests if request.overdue]
            for request in requests:
                request.overdue = True
            for letter in overdue:
                if letter.reenters:
                    await self._tell_owner(letter)
            wanted = {(each.to, each.id, part) for each in overdue for part in (RECEIPT, failure_part(each))}
            found = await retry_forever(self.ledger.read, list(wanted))
            for letter in overdue:
                keys = ((letter.to, letter.id, part) for part in (RECEIPT, failure_part(letter)))
                if receipt := MessageHistory({key[2]: found[key] for key in keys if key in found}).settled(
                    letter
                ):
                    self._deliver(letter.id, letter.attempt, receipt.outcome)

    async def _tell_owner(self, letter: Letter) -> None:
        await self.broker.notify(f"call.{letter.to}", await self._wrap(letter.to, dump_letters([letter])))

    def _deliver(self, id: str, attempt: str, outcome: bytes) -> None:
        for request in self._requests.get(id, ()):
            if request.letter.attempt == attempt:
                request.inbox.put_nowait(outcome)


def notice_about(letter: Letter, outcome: bytes) -> bytes:
    return f"{letter.id}{letter.attempt:32}".encode() + outcome


def read_notice(data: bytes) -> tuple[str, str, bytes]:
    """A letter's id and attempt, and its outcome."""
    return data[:32].decode(), data[32:64].decode().strip(), data[64:]

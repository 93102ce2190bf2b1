"""What every protocol does with a conversation, under the service's access rules and limits.

A protocol keeps nothing of its own. Whether a request is a repeat, and what it led to, is in the journal.
"""

import hashlib
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from fastapi import HTTPException

from greenroom.agents.messages import BaseChatMessage
from greenroom.state import Answered, Approval, Ask, ConversationBusyError, UnknownConversationError
from greenroom.teams import KeyReusedError, Ticket
from greenroom.teams._internal import Exchange, Exchanges, Token, request_id

from .._errors import plain_cause
from .._routes import Visit

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Outcome:
    state: Literal["working", "asking", "done", "cancelled", "failed"]
    asks: list[Ask] = field(default_factory=list)
    failure: str = ""
    """As a client may be told it."""


class ProtocolSession:
    """One request's use of one conversation, which may not exist yet. Get one from `open`."""

    def __init__(self, visit: Visit, team: str, id: str) -> None:
        self.id, self._team = id, team
        self._backend, self._host, self._access = visit.backend, visit.backend.host, visit.access
        self._exchanges: Exchanges | None = None
        self._ticket: Ticket | None = None

    @classmethod
    async def open(cls, visit: Visit, team: str, id: str) -> Self:
        if not (0 < len(id) <= 200 and id.isprintable()):
            raise HTTPException(422, "A conversation's id is 1 to 200 printable characters")
        await visit.access.require(id, "read")
        session = cls(visit, team, id)
        await session._refresh()
        return session

    # Looking

    @property
    def exchanges(self) -> list[Exchange]:
        return self._exchanges.all if self._exchanges else []

    @property
    def asks(self) -> list[Ask]:
        """The open ones that a person can answer."""
        return [ask for ask in self._ticket.waiting if ask.kind != "signal"] if self._ticket else []

    def find(self, key: str) -> tuple[Exchange, int] | None:
        """Where a task or an answer that came under `key` went, and where its replies start."""
        return self._exchanges.by_request.get(request_id(self.id, key)) if self._exchanges else None

    def answered(self, ask_id: str) -> Answered | None:
        answers = self._exchanges.recording.answers if self._exchanges else []
        return next((each for each in answers if each.ask.id == ask_id), None)

    def messages(self, start: int, end: int | None) -> list[Message]:
        """As of the last look, though the recording is shared and may have grown since."""
        if not (self._exchanges and self._ticket):
            return []
        end = self._ticket.messages if end is None else end
        return [shown.message for shown in self._exchanges.recording.transcript[start:end]]

    def end_of(self, exchange: Exchange) -> int:
        return exchange.replies + len(self.messages(exchange.replies, exchange.end))

    def outcome(self, exchange: Exchange) -> Outcome:
        if exchange.status == "failed":
            return Outcome("failed", failure=plain_cause(exchange.ending, exchange.failed_in))
        if exchange.is_over:
            return Outcome("cancelled" if exchange.ending == "cancelled" else "done")
        asks = [ask for ask in self.asks if ask.id in exchange.asks]
        return Outcome("asking", asks) if asks else Outcome("working")

    async def follow(self, exchange: Exchange, start: int) -> AsyncGenerator[Token | Message, None]:
        """An exchange's messages from `start`, and its tokens, until it is over or asks something."""
        position = start
        async with aclosing(self._host.events(self.id, after=str(start))) as events:
            async for event in events:
                if event.kind == "deleted" or self._exchanges is None:
                    raise UnknownConversationError(f"The conversation {self.id!r} was deleted")
                self._exchanges.update()
                if exchange.end is not None and position >= exchange.end:
                    return
                if event.kind == "token":
                    yield event.data
                elif event.kind == "message":
                    position += 1
                    yield event.data.message
                else:
                    self._ticket = event.data
                    is_current = exchange.end is None and position == len(
                        self._exchanges.recording.transcript
                    )
                    if is_current and self.outcome(exchange).state != "working":
                        return

    async def _refresh(self) -> None:
        parts = self._backend.parts
        if (reading := await parts.readings.find(self.id)) is None:
            return
        # Another owner may have taken the id since `open` found it free.
        if self._ticket is None and not await self._access.may_list(self.id, reading.ticket.owner):
            raise UnknownConversationError(f"There is no conversation {self.id!r}")
        if parts.factories.find(reading.ticket.label) != self._team:
            raise HTTPException(409, f"The conversation belongs to the team {reading.ticket.label!r}")
        self._reading = reading  # held, so that `follow` reads into the same recording
        if self._exchanges is None or self._exchanges.recording is not reading.recording:
            self._exchanges = Exchanges(reading.recording)
        self._exchanges.update()
        self._ticket = reading.ticket

    # Acting

    async def send(self, task: Sequence[BaseChatMessage], key: str) -> Exchange:
        """Start an exchange, unless `key` has started one."""
        await self._access.require(self.id, "send")
        if not self.find(key):
            try:
                await self._start(task, key)
            except ConversationBusyError:
                await self._refresh()
                if not self.find(key):  # otherwise it is busy with a copy of this request
                    raise
            await self._refresh()
        if not (found := self.find(key)):
            raise HTTPException(503, "The task is stored, but has not started", {"Retry-After": "5"})
        exchange = found[0]
        if self.messages(exchange.start, exchange.replies)[-1]["content"] != task[-1].dump()["content"]:
            raise KeyReusedError("This id was used for a different message")
        return exchange

    async def _start(self, task: Sequence[BaseChatMessage], key: str) -> None:
        ticket = self._ticket
        # No protocol has a way to clear a failed turn away, so the next task does that.
        is_stuck = ticket is not None and ticket.status == "failed" and ticket.turn_is_open
        if is_stuck:
            await self._access.require(self.id, "cancel")
        self._backend.require_room()
        if is_stuck:
            await self._host.cancel(self.id, idempotency_key=self._moment)
        await self._host.send(
            self.id,
            task,
            team=self._team,
            owner=self._access.named_owner,
            context=None if ticket else await self._access.context(),
            if_busy="reject",
            idempotency_key=key,
        )

    async def retry(self, exchange: Exchange) -> None:
        """If the latest exchange had failed, carry it on from its last step."""
        if exchange.end is None and self._ticket and self._ticket.status == exchange.status == "failed":
            await self._access.require(self.id, "send")
            self._backend.require_room()
            with suppress(ConversationBusyError):
                await self._host.carry_on(self.id, idempotency_key=self._moment)
            await self._refresh()

    async def answer(self, *answers: tuple[Ask, str | bool | Approval, str]) -> None:
        """Each has its own key. None is given unless the request may give all."""
        for ask, _, _ in answers:
            await self._access.require(self.id, "answer" if ask.kind == "input" else "approve")
        for ask, value, key in answers:
            if ask.kind == "approval" and not isinstance(value, str):
                said = value if isinstance(value, Approval) else Approval(value)
                by = await self._access.user(None)
                value = Approval(said.approved, by=by, reason=said.reason, arguments=said.arguments)
            try:
                await self._host.answer(self.id, ask.id, value, idempotency_key=key)
            except ValueError as error:
                raise HTTPException(422, str(error)) from None
        await self._refresh()

    async def cancel(self) -> None:
        await self._access.require(self.id, "cancel")
        await self._host.cancel(self.id, idempotency_key=self._moment)
        await self._refresh()

    @property
    def _moment(self) -> str:
        """A key for acting on the status last seen, so that copies of a request act on it once."""
        return f"status {self._ticket.fields['changes'] if self._ticket else 0}"


def require_team(visit: Visit, team: str) -> None:
    if team not in visit.backend.host.teams:
        raise HTTPException(404, f"There is no team {team!r:.80}. Choose from {visit.backend.host.teams}.")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


async def caller(visit: Visit) -> str:
    """Goes into an id that a client did not choose, so that two callers never get the same one."""
    return digest(visit.access.named_owner, await visit.access.user(None))

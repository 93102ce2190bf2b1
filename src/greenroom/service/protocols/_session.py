"""What every protocol does with a conversation, under the service's access rules and limits.

A protocol keeps nothing of its own. Whether a request is a repeat, and what it led to, is in the journal.
"""

import hashlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from fastapi import HTTPException

from greenroom.agents.messages import BaseChatMessage
from greenroom.state import (
    Answered,
    Approval,
    Ask,
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    Overview,
    UnknownConversationError,
)
from greenroom.teams import KeyReusedError, Ticket
from greenroom.teams._internal import Exchange, Exchanges, Token, request_id

from .._access import ANY_OWNER
from .._errors import explain, logger, plain_cause
from .._routes import Visit
from ._requests import STOPPING, first_of, shutdown

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Outcome:
    state: Literal["working", "asking", "done", "cancelled", "failed"]
    asks: list[Ask] = field(default_factory=list)
    failure: str = ""
    """As a client may be told it."""


class ProtocolSession:
    """One request's use of one conversation, which may not exist yet. Get one from `open`."""

    def __init__(self, visit: Visit, team: str, name: str) -> None:
        self.name = name
        """What the client calls the conversation."""
        self.id = name
        """Its id in the store, which is not the name if another owner had that first."""
        self._visit, self._team = visit, team
        self._backend, self._host, self._access = visit.backend, visit.host, visit.access
        self._exchanges: Exchanges | None = None
        self._ticket: Ticket | None = None

    @classmethod
    async def open(cls, visit: Visit, team: str, name: str) -> Self:
        if not (0 < len(name) <= 200 and name.isprintable()):
            raise HTTPException(422, "A conversation's id is 1 to 200 printable characters")
        session = cls(visit, team, name)
        session.id = await session._stored_id()
        await session._under_free_id(session._read)
        return session

    @classmethod
    async def existing(cls, visit: Visit, team: str, id: str) -> Self | None:
        """By its id in the store, if the team has such a conversation and the request may read it."""
        overview = await _overview(visit, id)
        if overview is None or visit.backend.parts.factories.find(overview.label) != team:
            return None
        if not await visit.access.may_list(id, overview.owner):
            return None
        session = cls(visit, team, id)
        await session._refresh()
        if isinstance(visit.access.owner, str | None):
            name = id.rpartition("~")[0]
            session.name = name if derived_id(name, visit.access.owner) == id else id
        return session

    async def _stored_id(self) -> str:
        """Clients choose names, so two owners may choose the same one. Each gets a conversation."""
        if (owner := self._access.owner) is ANY_OWNER:
            return self.name
        if await _overview(self._visit, own := derived_id(self.name, owner)):
            return own
        first = await _overview(self._visit, self.name)
        return own if first and first.owner != owner else self.name

    async def _under_free_id(self, act: Callable[[], Awaitable[None]]) -> None:
        """Another owner may take the name between our finding it free and our first task."""
        try:
            await act()
        except ConversationError:
            if self._ticket or (id := await self._stored_id()) == self.id:
                raise
            self.id = id
            await self._read()
            await act()

    async def _read(self) -> None:
        await self._access.require(self.id, "read", may_be_new=True)
        await self._refresh()

    # Looking

    @property
    def exchanges(self) -> list[Exchange]:
        return self._exchanges.all if self._exchanges else []

    @property
    def own_exchanges(self) -> list[Exchange]:
        """Those that were sent to this conversation. A fork also holds copies of its parent's."""
        requests = self._exchanges.by_request if self._exchanges else {}
        return [each for each in self.exchanges if each.request in requests]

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

    def task_of(self, exchange: Exchange) -> list[Message]:
        return self.messages(exchange.start, exchange.replies)

    def require_existing(self) -> None:
        if self._ticket is None:
            raise UnknownConversationError(f"There is no conversation {self.name!r}")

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

    async def until_answered(self, exchange: Exchange) -> None:
        """Wait for an exchange's open asks to change, whoever answers or cancels them."""
        asked = self.outcome(exchange)
        async with aclosing(self._host.events(self.id, after=str(self.end_of(exchange)))) as events:
            async for event in events:
                if event.kind == "deleted" or self._exchanges is None:
                    raise UnknownConversationError(f"The conversation {self.id!r} was deleted")
                if event.kind == "status":
                    self._exchanges.update()
                    self._ticket = event.data
                    if self.outcome(exchange) != asked:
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

    async def send(self, task: Sequence[BaseChatMessage], key: str, *, interrupt: bool = False) -> Exchange:
        """Start an exchange, unless `key` has started one. With `interrupt`, it cancels one that is open."""

        async def start() -> None:
            await self._access.require(self.id, "send", may_be_new=True)
            if not self.find(key):
                try:
                    await self._start(task, key, interrupt)
                except ConversationBusyError:
                    await self._refresh()
                    if not self.find(key):  # otherwise it is busy with a copy of this request
                        raise
                await self._refresh()

        await self._under_free_id(start)
        found = self.find(key) or await first_of(
            partial(self._until_started, key), partial(shutdown, STOPPING)
        )
        if self.task_of(found[0])[-1]["content"] != task[-1].dump()["content"]:
            raise KeyReusedError("This id was used for a different message")
        return found[0]

    async def _until_started(self, key: str) -> tuple[Exchange, int]:
        """A task may wait for a share of `run_limit`. An error would have its client send it again."""
        after = str(self._ticket.messages if self._ticket else 0)
        async with aclosing(self._host.events(self.id, after=after)) as events:
            async for event in events:
                if event.kind == "status":
                    await self._refresh()
                    if found := self.find(key):
                        return found
                    if all(task.id != request_id(self.id, key) for task in self._reading.inbox.tasks):
                        raise HTTPException(409, "The task was removed before it started")
                    if self._reading.inbox.is_stalled:
                        raise HTTPException(500, "The task is stored, but its team could not start")
        raise UnknownConversationError(f"The conversation {self.id!r} was deleted")

    async def _start(self, task: Sequence[BaseChatMessage], key: str, interrupt: bool) -> None:
        ticket = self._ticket
        # No protocol has a way to clear a failed turn away, so the next task does that.
        is_stuck = ticket is not None and ticket.status == "failed" and ticket.turn_is_open
        gives_up = is_stuck or (interrupt and any(not each.is_over for each in self.own_exchanges[-1:]))
        if gives_up:
            await self._access.require(self.id, "cancel")
        if not self._backend.parts.is_running(self.id):
            self._backend.require_room()
        if gives_up:
            await self._host.cancel(self.id, idempotency_key=self._moment)
        await self._host.send(
            self.id,
            task,
            team=self._team,
            owner=self._access.sender,
            context=await self._access.context(),
            if_busy="reject",
            idempotency_key=key,
        )

    async def fork(self, after: Exchange | None, to: str) -> Self:
        """The conversation `to`, which knows what this one did when `after` ended. With None, nothing."""
        if after is not None:
            await self._access.require(to, "fork", may_be_new=True)
            await self._access.require(self.id, "fork")
            # Either way, a copy of this request has made the fork or is making it.
            with suppress(ConversationExistsError, ConversationBusyError):
                await self._host.store.fork(self.id, after.last_turn, to=to)
        return await self.open(self._visit, self._team, to)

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

    async def cancel(self, exchange: Exchange) -> None:
        """Stop an exchange and give its turn up, unless it is over."""
        await self._refresh()
        if not exchange.is_over:
            await self._access.require(self.id, "cancel")
            await self._host.cancel(self.id, idempotency_key=self._moment)
            await self._refresh()

    async def cancel_unattended(self, exchange: Exchange) -> None:
        """Cancel for a client that has hung up, and so can't be told of a refusal."""
        try:
            await self.cancel(exchange)
        except Exception as error:
            logger.warning("The run of %r was not cancelled: %s", self.id, explain(error).detail)

    @property
    def _moment(self) -> str:
        """A key for acting on the status last seen, so that copies of a request act on it once."""
        return f"status {self._ticket.fields['changes'] if self._ticket else 0}"


def require_team(visit: Visit, team: str) -> None:
    if team not in visit.backend.host.teams:
        raise HTTPException(404, f"There is no team {team!r:.80}. Choose from {visit.backend.host.teams}.")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def derived_id(id: str, *parts: Any) -> str:
    """It starts like `id`, so an `authorize` that goes by a tenant's prefix lets it through."""
    return f"{id[:167]}~{digest(id, *parts)}"


async def _overview(visit: Visit, id: str) -> Overview | None:
    with suppress(UnknownConversationError):
        return await visit.backend.store.overview(id)
    return None


async def caller(visit: Visit) -> str:
    """Goes into an id that a client did not choose, so that two callers never get the same one."""
    return digest(visit.access.named_owner, await visit.access.user(None))

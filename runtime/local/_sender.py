"""The way from a sender to a mailbox."""

from __future__ import annotations

from collections.abc import Awaitable
from enum import IntEnum
from time import monotonic
from typing import Any

from anyio.lowlevel import checkpoint

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import RuntimeStoppedError, UnknownRecipientError
from .._ids import AgentId, TopicId
from .._subscriptions import SubscriptionIndex
from .._supervision import DeadLetter, DeadLetterLog
from .._support._event_loop import NO_WAIT
from ._actor import ActorCell, current
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._mailbox import Envelope, waiting_for


class Phase(IntEnum):
    NEW = 0  # messages wait for `start`
    RUNNING = 1
    DRAINING = 2  # only running handlers may send and publish
    STOPPING = 3  # only running handlers may send
    STOPPED = 4
    CLOSED = 5


# Python 3.11 is slow to look up an enum's member, and a method of an imported name.
_RUNNING, _current_envelope = Phase.RUNNING, current.get
_BACKLOG = 64  # messages that are ready to start


class Sender:
    """Admits requests and publishes, and puts them in mailboxes."""

    __slots__ = (
        "_actors",
        "_dead_letters",
        "_dispatcher",
        "_mailbox_size",
        "_subscriptions",
        "holds_publishes",
        "phase",
    )

    def __init__(
        self,
        actors: Actors,
        dispatcher: Dispatcher,
        subscriptions: SubscriptionIndex,
        dead_letters: DeadLetterLog,
        mailbox_size: float,
    ) -> None:
        self.phase = Phase.NEW
        self.holds_publishes = False
        """Whether a publish to a stopped runtime waits for the next start."""
        self._actors = actors
        self._dispatcher = dispatcher
        self._subscriptions = subscriptions
        self._dead_letters = dead_letters
        self._mailbox_size = mailbox_size

    async def request(
        self, message: Any, recipient: AgentId, ctx: MessageContext, token: CancellationToken | None
    ) -> Any:
        dispatcher, caller = self._dispatcher, _current_envelope()
        if (turn := self.enter(ctx, token)) is not NO_WAIT:
            await turn
        actor = self._actors.find(recipient.type, recipient.key)
        if (actor.queue or actor.line) and self._is_full(actor) and not actor.callers_here(caller):
            await self._wait_for_room([actor], ctx, token)
            actor = self._actors.find(recipient.type, recipient.key)
        envelope = Envelope(message, ctx, actor, caller, token)
        dispatcher.post(envelope)
        interrupted = dispatcher.scheduler.run_now()
        if not envelope.done:
            await dispatcher.wait_for_reply(envelope, token)
        elif interrupted:
            await checkpoint()
        if envelope.error is None:
            return envelope.result
        try:
            raise envelope.error
        finally:
            envelope.error = None  # its traceback refers to the envelope

    async def broadcast(
        self,
        message: Any,
        topic: TopicId,
        ctx: MessageContext,
        token: CancellationToken | None,
        has_entered: bool = False,
    ) -> None:
        if not has_entered:
            # Posting is quicker than handling. A publisher that ran ahead would only fill mailboxes.
            if len((scheduler := self._dispatcher.scheduler).ready) >= _BACKLOG and scheduler.run_now():
                await checkpoint()
            await self.enter(ctx, token)
        actors, missing = self._subscribers(topic, ctx.sender)
        for actor in actors:
            if (actor.queue or actor.line) and self._is_full(actor):
                await self._wait_for_room(actors, ctx, token)
                actors, missing = self._subscribers(topic, ctx.sender)
                break
        if not (actors or missing):
            self._dead_letters.traffic.note_unheard(message, topic)
        self._post_all(message, topic, ctx, token, actors, missing)

    async def make_room(self, topic: TopicId, ctx: MessageContext, token: CancellationToken | None) -> None:
        """The first half of `broadcast`, for a publish that is stored or committed before it is delivered."""
        if actors := self._subscribers(topic, ctx.sender)[0]:
            await self._wait_for_room(actors, ctx, token)

    def deliver(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None, stored: bool
    ) -> None:
        """The second half. `stored` says whether it has durable subscribers too."""
        actors, missing = self._subscribers(topic, ctx.sender)
        if not (actors or missing or stored):
            self._dead_letters.traffic.note_unheard(message, topic)
        self._post_all(message, topic, ctx, token, actors, missing)

    def _post_all(
        self,
        message: Any,
        topic: TopicId,
        ctx: MessageContext,
        token: CancellationToken | None,
        actors: list[ActorCell],
        missing: list[tuple[AgentId, Exception]],
    ) -> None:
        self._dispatcher.post_to_all(actors, message, ctx, token)
        self._dispatcher.scheduler.wake()
        for recipient, error in missing:
            self._dead_letters.add(DeadLetter(message, recipient, ctx.sender, error))

    def _subscribers(
        self, topic: TopicId, sender: AgentId | None
    ) -> tuple[list[ActorCell], list[tuple[AgentId, Exception]]]:
        """The actors that a topic reaches in memory, and the ids that it should but cannot."""
        actors, find, stored = [], self._actors.find, self._actors.durable_types
        missing: list[tuple[AgentId, Exception]] = []
        for type, key in self._subscriptions.route(topic):
            if (sender is None or type != sender.type or key != sender.key) and type not in stored:
                try:
                    actors.append(find(type, key))
                except UnknownRecipientError as error:
                    if not self._actors.all_are_durable:  # or another worker has the type
                        missing.append((AgentId(type, key), error))
        return actors, missing

    # The way to a mailbox

    def enter(self, ctx: MessageContext, token: CancellationToken | None) -> Awaitable[None]:
        """Refuse a sender that is cancelled or too late, and make one that is hogging the loop give way."""
        if token is not None:
            token.raise_if_cancelled()
        if self.phase is not _RUNNING:
            self.admit(ctx.is_rpc)
        scheduler = self._dispatcher.scheduler
        if monotonic() > scheduler.slice_end:
            return self._give_way(ctx, token)
        return scheduler.loop().checkpoint_if_cancelled()

    async def _give_way(self, ctx: MessageContext, token: CancellationToken | None) -> None:
        with self._dispatcher.busy():
            await self._dispatcher.scheduler.give_way()
        self._check_again(ctx, token)

    def _check_again(self, ctx: MessageContext, token: CancellationToken | None) -> None:
        """After a wait. A sender that came before a drain began is part of what drains."""
        if token is not None:
            token.raise_if_cancelled()
        if self.phase > Phase.DRAINING:
            self.admit(ctx.is_rpc)

    def admit(self, is_rpc: bool) -> None:
        if self.phase <= Phase.RUNNING:
            return
        if self.in_own_handler():
            is_allowed = self.phase <= (Phase.STOPPING if is_rpc else Phase.DRAINING)
        else:
            is_allowed = self.holds_publishes and not is_rpc and self.phase is Phase.STOPPED
        if not is_allowed:
            raise RuntimeStoppedError(f"The runtime is {self.phase.name.lower()}")

    def in_own_handler(self) -> bool:
        """Whether one of this runtime's handlers is waiting for the current code."""
        types = self._actors.types
        return any(each.actor.kind is types.get(each.actor.id.type) for each in waiting_for(current.get()))

    def _is_full(self, actor: ActorCell) -> bool:
        return actor.line is not None or len(actor.queue or ()) >= self._mailbox_size

    async def _wait_for_room(
        self, actors: list[ActorCell], ctx: MessageContext, token: CancellationToken | None
    ) -> None:
        # Each line is joined once. Waiting for room in all of them at the same moment could take for ever.
        try:
            for actor in actors:
                if self._is_full(actor):
                    await self._dispatcher.wait_for_room(actor, self._mailbox_size, current.get(), token)
        finally:
            for actor in actors:
                actor.drop_if_unused()
        self._check_again(ctx, token)

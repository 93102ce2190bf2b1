"""A conversation's durable actor. Its handlers only record, and a runner outside them does the work."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Protocol

from greenroom.runtime import MessageContext, RoutedAgent, TopicId, after_commit, message_handler
from greenroom.runtime._internal import dump_error
from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    Overview,
    Status,
    Store,
    UnknownConversationError,
)

from ._errors import InboxFullError, KeyReusedError
from ._inbox import Inbox, Item

IfBusy = Literal["queue", "interrupt", "reject"]

STATUS_TOPIC = "greenroom.status"
"""The type of the topics that carry `StatusChanged`. A topic's source is the conversation's id."""

WATCH_SECONDS = 5  # between looks for a run whose process has died
_WATCH, _REFUSALS_KEPT, _MOST_COMMANDS = "watch", 20, 1000


@dataclass(frozen=True)
class StatusChanged:
    """It holds no text of the conversation's, so none outlasts a delete in a subscriber's mail."""

    id: str
    team: str
    owner: str | None
    status: Status
    ending: str | None
    turns: int


@dataclass
class Submit:
    item: Item | None
    """With none, it only has the conversation looked at."""
    if_busy: IfBusy = "queue"


@dataclass
class Submitted:
    is_queued: bool = False
    error: dict[str, Any] | None = None
    """Not raised, since a handler that fails has its actor closed."""


@dataclass
class Report:
    """From the runner, which holds the journal's lock."""

    born: float
    seen: list[str]
    done: dict[str, dict[str, Any] | None]
    """The items that have entered the journal, and those that were refused, each with its error."""
    first_change: int
    changes: list[StatusChanged] = field(default_factory=list)
    is_resting: bool = False
    due: float | None = None


@dataclass
class Watch:
    pass


class Runners(Protocol):
    store: Store
    inbox_limit: int

    async def wake(self, id: str, team: str, inbox: Inbox) -> None:
        """Have the conversation's runner look at its inbox, or start one."""

    def is_running(self, id: str) -> bool: ...

    async def may_take_over(self, id: str) -> bool: ...

    async def let_go(self, id: str) -> None:
        """The actor is leaving this process."""


class ConversationActor(RoutedAgent):
    durable = True
    erase_mail = True  # so that a delete leaves no task's text in NATS

    def __init__(self, runners: Runners, team: str) -> None:
        super().__init__("A conversation")
        self._runners, self._team, self._inbox = runners, team, Inbox()

    @message_handler
    async def on_submit(self, message: Submit, ctx: MessageContext) -> Submitted:
        try:
            overview = await self._runners.store.overview(self.id.key)
            if self._inbox.born != overview.fields["born"]:
                self._inbox = Inbox(born=overview.fields["born"], published=overview.fields["changes"])
            is_queued = message.item is not None and self._admit(message.item, message.if_busy, overview)
        except ConversationError as error:
            return Submitted(error=dump_error(error))
        self._inbox.is_resting = False
        await self.schedule(_WATCH, Watch(), every=WATCH_SECONDS)
        self._wake()
        return Submitted(is_queued)

    @message_handler
    async def on_report(self, message: Report, ctx: MessageContext) -> None:
        inbox = self._inbox
        if message.born not in (inbox.born, 0):
            return
        inbox.items = [item for item in inbox.items if item.id not in message.done and message.born]
        refusals = {id: error for id, error in message.done.items() if error}
        inbox.refusals = dict([*(inbox.refusals | refusals).items()][-_REFUSALS_KEPT:])
        for number, change in enumerate(message.changes, message.first_change):
            if number == inbox.published:
                await self.publish_message(change, TopicId(STATUS_TOPIC, self.id.key))
                inbox.published += 1
        was_resting = inbox.is_resting
        inbox.is_resting = message.is_resting and all(item.id in message.seen for item in inbox.items)
        if inbox.is_resting and message.due is None:
            await self.unschedule(_WATCH)
        elif inbox.is_resting and message.due is not None:
            await self.schedule(
                _WATCH, Watch(), at=datetime.fromtimestamp(message.due, UTC), every=WATCH_SECONDS
            )
        elif was_resting:
            await self.schedule(_WATCH, Watch(), every=WATCH_SECONDS)

    @message_handler
    async def on_watch(self, message: Watch, ctx: MessageContext) -> None:
        if not self._runners.is_running(self.id.key) and await self._runners.may_take_over(self.id.key):
            self._wake()

    def _wake(self) -> None:
        inbox = replace(self._inbox, items=self._inbox.items.copy())
        after_commit(self._runners.wake, self.id.key, self._team, inbox)

    def _admit(self, item: Item, if_busy: IfBusy, overview: Overview) -> bool:
        """Put an item in the inbox. True if it has to wait for the runs ahead of it."""
        inbox = self._inbox
        if earlier := next((each for each in inbox.items if each.id == item.id), None):
            if earlier.digest != item.digest:
                raise KeyReusedError("This idempotency key was used for a different task")
            return not earlier.is_awaited
        is_busy = overview.status in ("running", "waiting", "retrying") or bool(inbox.tasks)
        match item.verb:
            case "task" if is_busy or overview.turn_is_open:
                if if_busy == "reject":
                    raise ConversationBusyError(_why_busy(overview))
                if len(inbox.tasks) >= (limit := self._runners.inbox_limit):
                    raise InboxFullError(f"The conversation has {limit} tasks queued, which is the limit")
                inbox.items += [Item(f"{item.id} cancel", "cancel")] * (if_busy == "interrupt") + [item]
                inbox.refusals.pop(item.id, None)
                return True
            case "carry_on" if overview.status in ("running", "waiting"):
                raise ConversationBusyError(_why_busy(overview))
            case "answer":
                self._check_ask(item.data["ask"], overview)
            case "signal" if len(inbox.items) >= _MOST_COMMANDS:
                raise InboxFullError(
                    f"The conversation has {_MOST_COMMANDS:,} signals queued, which is the limit"
                )
        item.is_awaited = not (item.verb == "signal" and overview.status == "running")
        inbox.items.append(item)
        inbox.refusals.pop(item.id, None)
        return not item.is_awaited

    def _check_ask(self, id: str, overview: Overview) -> None:
        if any(item.verb == "answer" and item.data["ask"] == id for item in self._inbox.items):
            raise AlreadyAnsweredError(f"The ask {id!r} of {overview.id!r} is answered already")
        if all(ask.id != id for ask in overview.waiting):
            raise UnknownConversationError(f"{overview.id!r} is not waiting on an ask {id!r}")

    async def save_state(self) -> Mapping[str, Any]:
        return self._inbox.dump()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._inbox = Inbox.load(state)

    async def close(self) -> None:
        await self._runners.let_go(self.id.key)


def _why_busy(overview: Overview) -> str:
    if overview.status == "waiting":
        return "The conversation is waiting. Answer its asks, or cancel it."
    if overview.turn_is_open and overview.status in ("idle", "failed"):
        return "The last turn is unfinished. Start a run with no task to carry on, or cancel it."
    return "The conversation is running. Wait for it, or cancel it."

"""A conversation with what waits in its inbox, as a sender sees it, and which commands it admits."""

from dataclasses import dataclass
from typing import Literal, Self

from greenroom.runtime.durable._internal import PARKED
from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    Overview,
    Store,
    UnknownConversationError,
)
from greenroom.state.journal._internal import Item, items_in, queued_among, tasks_among

from ._errors import InboxFullError, KeyReusedError

IfBusy = Literal["queue", "interrupt", "reject"]

_MOST_COMMANDS = 1000


@dataclass(frozen=True, slots=True)
class HostedInbox:
    overview: Overview
    items: list[Item]
    due: float
    """When a host is next to look at it."""
    admitted: int
    """A post is stored only if this count still stands, so no two senders judge by the same inbox."""
    is_empty: bool
    """Whether it has no mail at all, not even that which wakes a host."""

    @classmethod
    async def read(cls, store: Store, id: str) -> Self:
        overview, mail, admitted = await store._overview_and_inbox(id)
        own = [item for item in items_in(mail) if item.born == overview.fields["born"]]
        return cls(overview, own, min((each.due for each in mail), default=PARKED), admitted, not mail)

    @property
    def tasks(self) -> list[Item]:
        return tasks_among(self.items)

    @property
    def queued(self) -> list[Item]:
        return queued_among(self.items)

    @property
    def is_stalled(self) -> bool:
        """Whether its next task could not start, and waits for `carry_on`."""
        return self.overview.status == "failed" and self.due == PARKED and bool(self.tasks)

    def admit(self, item: Item, if_busy: IfBusy, limit: int) -> list[Item]:
        """What to post for a command, which is nothing if it is here already. Or raise why it is refused."""
        overview = self.overview
        item.born, item.is_awaited = overview.fields["born"], False
        if earlier := next((each for each in self.items if each.id == item.id), None):
            if earlier.digest != item.digest:
                raise KeyReusedError("This idempotency key was used for a different task")
            return []
        is_under_way = overview.status in ("running", "waiting") or any(
            each.verb == "carry_on" for each in self.items
        )
        is_busy = is_under_way or overview.status == "retrying" or bool(self.tasks)
        match item.verb:
            case "task" if is_busy or overview.turn_is_open:
                if if_busy == "reject":
                    raise ConversationBusyError(_why_busy(overview))
                if len(self.tasks) >= limit:
                    raise InboxFullError(f"The conversation has {limit} tasks queued, which is the limit")
                return [Item(f"{item.id} cancel", "cancel", born=item.born)] * (if_busy == "interrupt") + [
                    item
                ]
            case "carry_on" if is_under_way:
                raise ConversationBusyError(_why_busy(overview))
            case "withdraw" if all(task.id != item.data["task"] for task in self.queued):
                raise ConversationBusyError("That task is no longer queued. It has started, or was removed.")
            case "answer":
                self._check_ask(item.data["ask"])
            case "signal" if len(self.items) >= _MOST_COMMANDS:
                raise InboxFullError(
                    f"The conversation has {_MOST_COMMANDS:,} signals queued, which is the limit"
                )
        item.is_awaited = not (item.verb in ("signal", "withdraw") and overview.status == "running")
        return [item]

    def _check_ask(self, id: str) -> None:
        if any(item.verb == "answer" and item.data["ask"] == id for item in self.items):
            raise AlreadyAnsweredError(f"The ask {id!r} of {self.overview.id!r} is answered already")
        if all(ask.id != id for ask in self.overview.waiting):
            raise UnknownConversationError(f"{self.overview.id!r} is not waiting on an ask {id!r}")


def _why_busy(overview: Overview) -> str:
    if overview.status == "waiting":
        return "The conversation is waiting. Answer its asks, or cancel it."
    if overview.turn_is_open and overview.status in ("idle", "failed"):
        return "The last turn is unfinished. Start a run with no task to carry on, or cancel it."
    return "The conversation is running. Wait for it, or cancel it."

"""Moves a conversation's inbox into its journal and runs its team, in whichever process has the lock."""

import asyncio
import logging
import time
from contextlib import aclosing, suppress
from typing import Any, Literal, Protocol

import anyio

from greenroom.agents import TaskResult
from greenroom.runtime import AgentRuntime, OperationCancelled, RuntimeStoppedError
from greenroom.runtime._internal import dump_error
from greenroom.state import (
    Approval,
    ConversationBusyError,
    ConversationError,
    DamagedJournalError,
    Journal,
    Store,
    StoreError,
)

from .._team import engine_of
from ..conversation._handoff import as_reply
from ._actor import Report, StatusChanged
from ._chats import Chats, HostedChat
from ._errors import KeyReusedError, TaskRefusedError
from ._feed import Feed
from ._inbox import Inbox, Item, actor_of, read_inbox

logger = logging.getLogger("greenroom.host")

_LOCK_SECONDS = 2  # for which a lock is tried. After that it is left to its holder, and to the watch
_BREAK_SECONDS = 0.5  # someone who holds a lock only to write one record has let go by then
_OUTAGE_PAUSE = 1
CANCELLED = "Cancelled"

Work = tuple[Literal["cancel", "resume", "task"], Item | None]


class Services(Protocol):
    runtime: AgentRuntime
    store: Store
    feed: Feed
    chats: Chats
    slots: anyio.Semaphore
    is_cluster: bool
    is_closing: bool


class Runner:
    def __init__(self, services: Services, id: str, team: str, inbox: Inbox) -> None:
        self.id, self.inbox = id, inbox
        self.actor = actor_of(team, id)
        self.chat: HostedChat | None = None
        self.life = anyio.CancelScope()
        """Cancelled to leave the conversation to another process."""
        self.ended = anyio.Event()
        self._services, self._store, self._team = services, services.store, team
        self._run = anyio.CancelScope()
        self._has_news = self._is_stalled = False
        self._refused: dict[str, dict[str, Any]] = {}
        self._reported: Report | None = None

    def hear(self, inbox: Inbox) -> None:
        self.inbox, self._has_news, self._is_stalled = inbox, True, False
        if any(item.verb == "cancel" and self._is_new(item) for item in inbox.items):
            self._run.cancel()

    async def serve(self) -> None:
        """Until nothing is left that could start."""
        since, has_held = anyio.current_time(), False
        while not self._services.is_closing:
            try:
                if not (has_held or self._services.is_cluster or await self._store.is_unattended(self.id)):
                    raise ConversationBusyError
                self._has_news = False
                work, has_held = await self._take_stock(), True
                if work is not None:
                    await self._do(*work)
                elif not self._has_news:
                    return
                since = anyio.current_time()
            except ConversationBusyError:
                if (waited := anyio.current_time() - since) > _LOCK_SECONDS:
                    return
                if self._services.is_cluster and waited > _BREAK_SECONDS:
                    await self._store.break_lock(self.id)  # the actor is here, so that holder is frozen
                await anyio.sleep(min(0.2, 0.005 + waited / 2))
            except DamagedJournalError:
                raise
            except StoreError as error:
                logger.error("Cannot store %r, and will keep trying: %s", self.id, error)
                await anyio.sleep(_OUTAGE_PAUSE)
                since = anyio.current_time()

    # Under the lock, with no team

    async def _take_stock(self) -> Work | None:
        async with self._store.journal(self.id, keep=True) as journal:
            self.inbox = await read_inbox(self._store, self.actor)
            if journal.head.born != self.inbox.born:  # it was deleted
                await self._services.runtime.send_message(Report(0, [], {}, 0, is_resting=True), self.actor)
                return None
            for item in self.inbox.items:
                try:
                    await self._record(journal, item)
                except (ConversationError, ValueError) as error:
                    journal.check()
                    self._refuse(item, error)
            if journal.expire():
                await journal.flush()
            work = None if self._is_stalled else self._next_work(journal)
            await self._report(journal, is_resting=work is None)
        return work

    async def _record(self, journal: Journal, item: Item) -> None:
        head, data = journal.head, item.data
        if item.id in head.requests:
            if head.requests[item.id] != item.digest:
                raise KeyReusedError("This idempotency key was used for a different task")
        elif item.verb == "answer":
            value = Approval(data["value"], **data["approval"]) if "approval" in data else data["value"]
            await journal.answer(data["ask"], value, **item.mark)
        elif item.verb == "signal":
            await journal.signal(data["name"], data["value"], **item.mark)
        elif item.verb == "carry_on":
            journal.note_end("running", None, **item.mark)
            await journal.flush()
        elif item.verb == "cancel" and not head.turn_record.has_calls:  # so no agent has anything to keep
            journal.note({"kind": "request", **item.mark})
            await (journal.abandon(reason=CANCELLED) if head.turn_is_open else journal.flush())

    def _next_work(self, journal: Journal) -> Work | None:
        head = journal.head
        items = [
            item for item in self.inbox.items if item.id not in head.requests and item.id not in self._refused
        ]
        if cancel := next((item for item in items if item.verb == "cancel"), None):
            return "cancel", cancel
        if head.status == "running" or (head.status == "retrying" and (head.due or 0) <= time.time()):
            return "resume", None
        task = next((item for item in items if item.verb == "task"), None)
        return ("task", task) if task and not head.turn_is_open else None

    def _is_new(self, item: Item) -> bool:
        is_repeat = self.chat is not None and item.id in self.chat.journal.head.requests
        return not (is_repeat or (self._reported and item.id in self._reported.done))

    def _refuse(self, item: Item, error: Exception) -> None:
        if not item.is_awaited:
            logger.error("A %s for %r was refused: %s", item.verb, self.id, error)
        self._refused[item.id] = dump_error(error)

    async def _report(self, journal: Journal, *, is_resting: bool = False) -> None:
        head, inbox = journal.head, self.inbox
        seen = [item.id for item in inbox.items]
        done = {id: self._refused.get(id) for id in seen if id in head.requests or id in self._refused}
        changes = [
            StatusChanged(self.id, self._team, head.owner, *each) for each in head.changes[inbox.published :]
        ]
        due = None if self._is_stalled else head.due
        report = Report(head.born, seen, done, inbox.published, changes, is_resting, due)
        if done or changes or is_resting or inbox.is_resting:
            with suppress(RuntimeStoppedError):  # whoever comes next reads the same from the journal
                await self._services.runtime.send_message(report, self.actor)
                self._refused = {id: error for id, error in self._refused.items() if id not in done}
        self._reported = report
        self._services.feed.poke(self.id)

    # With the team

    async def _do(self, verb: str, item: Item | None) -> None:
        if verb == "cancel":
            await self._with_team(verb, item)
            return
        with anyio.CancelScope() as self._run:  # a cancel does not wait for room
            await self._services.slots.acquire()
        if not self._run.cancelled_caught:
            try:
                await self._with_team(verb, item)
            finally:
                self._services.slots.release()

    async def _with_team(self, verb: str, item: Item | None) -> None:
        try:
            async with self._services.chats.open(
                self.id, self._team, item if verb == "task" else None
            ) as chat:
                self.chat = chat
                try:
                    await self._work_in(chat, verb, item)
                finally:
                    self.chat = None  # before it closes, since a handler may look at its journal meanwhile
        except (ConversationBusyError, StoreError):
            raise
        except Exception as error:
            await self._cannot_start(item, error)
        finally:
            self._services.feed.end(self.id)

    async def _work_in(self, chat: HostedChat, verb: str, item: Item | None) -> None:
        # Judged again, since the lock was free for a moment.
        if self._next_work(chat.journal) != (verb, item) or self._services.is_closing:
            return
        if verb != "cancel":
            await self._play(chat, item)
        elif item is not None:
            chat.journal.note({"kind": "request", **item.mark})
            await (chat.abandon(CANCELLED) if chat.journal.head.turn_is_open else chat.journal.flush())

    async def _play(self, chat: HostedChat, item: Item | None) -> None:
        task = (
            engine_of(chat.team).message_types.load(item.data["messages"], chat_only=True) if item else None
        )
        if task is not None and len(task) == 1:
            task = [await as_reply(task[0], chat.team)]
        runs, reason = len(chat.journal.head.changes), None
        try:
            with anyio.CancelScope() as self._run:
                self.hear(self.inbox)  # a cancel may have come while the team was built
                reason = await self._stream(chat, task)
        except (asyncio.CancelledError, OperationCancelled):
            if self.life.cancel_called or anyio.current_effective_deadline() < 0 or _is_task_cancelled():
                raise
            await chat.abandon(CANCELLED)  # an agent raised it, and would do so on every resume
        except Exception as error:
            head = chat.journal.head
            if chat.journal.fault or len(head.changes) == runs or head.status == "running":
                raise  # the journal does not say why it ended
            logger.error("The run of %r failed", self.id, exc_info=error)
        if item and item.id not in chat.journal.head.requests and not self._run.cancel_called:
            self._refuse(
                item, TaskRefusedError(f"The team took no task: {reason or chat.journal.head.reason}")
            )

    async def _stream(self, chat: HostedChat, task: Any) -> str | None:
        has_begun, reason = False, None
        async with aclosing(chat.run_stream(task=task)) as stream:
            async for message in stream:
                if self._services.is_closing:
                    chat.suspend()
                if isinstance(message, TaskResult):
                    reason = message.stop_reason
                    continue
                self._services.feed.hear(self.id, message)
                if task and not has_begun:
                    has_begun = True
                    await self._report(chat.journal)
        return reason

    async def _cannot_start(self, item: Item | None, error: Exception) -> None:
        """The team could not be built or loaded, or would not take the run. That must not read as running."""
        logger.error("The team of %r could not start", self.id, exc_info=error)
        if item is not None and (item.is_awaited or item.verb == "cancel"):
            self._refuse(item, error)
        else:
            self._is_stalled = True  # a queued task stays, for a later deploy
        async with self._store.journal(self.id, keep=True) as journal:
            if journal.head.born:
                await journal.end_run("failed", f"The team could not start. {error}", type(error).__name__)


def _is_task_cancelled() -> bool:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return bool(task and task.cancelling())

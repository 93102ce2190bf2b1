"""The driver of a hosted conversation. It moves the inbox into the journal, and runs the team.

Each commit of the journal carries the rest with it: the removal of the items that have entered it, the
changes of status for subscribers, and a piece of mail that stays due while there is work. If this process
dies, the poll of another finds that mail. When nothing more can start, the last commit parks the tasks that
have to wait, sets that mail to the next expiry or retry, and releases the lease. Mostly that is the commit
that ends the run.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Literal

import anyio

from greenroom.agents.messages import AnyMessage
from greenroom.runtime import OperationCancelled, TopicId, detach
from greenroom.runtime._internal import Future, cancel_scope, pack_plain, unpack_plain
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    PARKED,
    Commit,
    Crashes,
    Driver,
    Engine,
    Inbox,
    Lease,
    LeaseLost,
    Look,
    MailChange,
    MessageHistory,
    Outbox,
    Phase,
    Stored,
    Subscriber,
    encode_error,
    new_id,
    waiting,
)
from greenroom.state import (
    ConversationBusyError,
    ConversationError,
    DamagedJournalError,
    Journal,
    Limit,
    Status,
    Store,
    StoreError,
)
from greenroom.state._internal import Claim
from greenroom.state.journal._internal import WAKE, Hosting, Item, inbox_type, tasks_among, wake_mail

from .._team import actors_of
from ..conversation._handoff import as_reply
from ..conversation._recorded_run import CANCELLED
from ._chats import Chats, HostedChat
from ._errors import KeyReusedError, TaskRefusedError, deleted_meanwhile, moved_on
from ._feed import Feed
from ._pending import Dropped, Entry, Pending, logger

STATUS_TOPIC = "greenroom.status"
"""The type of the topics that carry `StatusChanged`. A topic's source is the conversation's id."""

Work = tuple[Literal["cancel", "resume", "task", "enter"], Item | None]
"""A task that has a cancel behind it only enters. It is then on record, as if the cancel had come later."""


@dataclass(frozen=True)
class StatusChanged:
    """It holds no text of the conversation's, so none outlasts a delete in a subscriber's mail."""

    id: str
    team: str
    owner: str | None
    status: Status
    ending: str | None
    turns: int


@dataclass(slots=True)
class Services:
    """What the runners of one host share."""

    engine: Engine
    store: Store
    feed: Feed
    chats: Chats
    slots: anyio.Semaphore
    run_limit: Limit | None
    is_closing: bool = False


class Runner(Driver):
    def __init__(self, services: Services, team: str, address: str) -> None:
        super().__init__(services.engine, inbox_type(team), address)
        self.id = address[1:]
        self.chat: HostedChat | None = None
        self._services, self._team = services, team
        self._life: anyio.CancelScope | None = None  # while it serves
        self._run = cancel_scope()
        self._task: str | None = None  # the id of the task that is being played
        self._next_task: str | None = None  # or of the one that waits for room
        self._pending = Pending(self.engine, self.id)
        self._hosting, self._subscribers = Hosting(0), list[Subscriber]()
        self._parked: set[str] = set()
        self._cancels_behind: set[str] = set()  # by id, those that wait for the task to enter
        self._messages = 0  # that the journal had at its last commit
        self._has_wake = self._is_stalled = self._is_left = self._is_playing = self._is_suspect = False
        self.is_letting_go = False
        """Whether the commit that ended its run has the release with it, and it has only to clear up."""

    # As a driver

    @property
    def has_work(self) -> bool:
        return self._life is not None

    is_under_way = has_work

    def has_mail(self, name: str) -> bool:
        return self._life is not None and (name == WAKE or name in self._pending.known)

    def next_look(self) -> Look | None:
        if self._life is None:
            may_start = self.may_look and self.engine.phase is Phase.RUNNING
            return Look(PARKED) if may_start else None
        if self.lease is None or self.is_letting_go:  # it is being released, and is acquired again after that
            self._has_news = True
            return None
        return Look(PARKED, [WAKE, *self._pending.known])

    def take(self, lease: Lease, inbox: Inbox, *, is_new: bool) -> None:
        if self._life is None:
            self._pending, self._has_wake = Pending(self.engine, self.id), False
            self._life, self._is_suspect = cancel_scope(), lease.follows_a_crash
            Context().run(detach, self._serve, lease, self._life)
        for mail in inbox.mail:
            if mail.name == WAKE:
                self._has_wake = mail.due <= self.engine.clock.now()
            elif mail.name not in self._pending.known:
                history = MessageHistory(inbox.histories.get(mail.letter))
                self._is_stalled &= not self._pending.add(Stored.load(mail), history)
        self._has_news |= inbox.has_more
        self._cancel_if_asked()
        if self._is_playing and any(item.verb == "signal" for item in self._pending.items):
            self.engine.in_background(self._pass_signals_on)

    async def _pass_signals_on(self) -> None:
        """A wait of the running turn may be racing a step, and must not have to outlast that."""
        with suppress(ConversationError):  # the run hears of a fault itself
            for entry in self._pending:
                if entry.item.verb == "signal" and self.chat and self._is_playing and not self.is_letting_go:
                    await self._record(self.chat.journal, entry)

    def _cancel_if_asked(self) -> None:
        head = self.chat.journal.head if self.chat else None
        for entry in self._pending:
            item = entry.item
            if item.verb == "withdraw" and item.data["task"] in (self._task, self._next_task):
                if head and item.data["task"] in head.requests:  # it came a moment too late
                    item.verb = "cancel"
                else:
                    self._run.cancel()
            if (
                item.verb != "cancel"
                or item.id in self._cancels_behind
                or (head and item.id in head.requests)
            ):
                continue
            if head and item.is_outdated(head.changes):
                # It stays outdated, so its sender need not wait for this run's next commit to hear that.
                self._pending.drop(entry, refusal := encode_error(moved_on()))
                self.engine.requests.reply(entry.stored.letter, refusal)
            else:
                self._run.cancel()

    def missed(self, error: BaseException | None) -> None:
        if error is None:
            self._has_news |= not self.is_elsewhere
        else:
            logger.error("Cannot reach the store for %r, and will keep trying: %s", self.id, error)

    def interrupt(self, cause: Exception) -> None:
        # In an outage the run ends by itself, and its running steps may as well give their results first.
        if isinstance(cause, LeaseLost) and self._life is not None:
            self._life.cancel()

    def retire(self) -> None:
        """It holds nothing between runs."""

    async def _serve(self, lease: Lease, life: anyio.CancelScope) -> None:
        last: Commit | None = None
        then = None
        try:
            with life:
                async with self._services.store._journal_under(lease, keep=True) as journal:
                    try:
                        await self._work(lease, journal)
                        last, then = (Commit(), None) if self.is_letting_go else self._at_rest(journal)
                    finally:
                        journal.attach = None
        except Exception as error:
            if not (lease.fault and isinstance(error, StoreError | ConversationBusyError)):
                logger.error("Cannot run %r, and will try again", self.id, exc_info=error)
            if isinstance(error, DamagedJournalError):
                await self._pending.refuse_all(error)
        finally:
            # Whatever has been read since it came to rest is still due, and is read again.
            self._has_news |= last is not None and not self._pending.names <= self._parked
            if isinstance(lease.fault, StoreError):  # it keeps the address, to store what it has kept
                self._end(None, None)
            else:
                is_done = last is not None and not (self._is_left or self._services.is_closing)
                released = self.release(last) if is_done else self.hand_over(last)
                released.then(partial(self._end, released, then))

    def _end(self, released: Future[None] | None, then: Callable[[], None] | None) -> None:
        self._life, self.is_letting_go = None, False
        if then and released and released.error is None:
            then()
        self._services.feed.end(self.id)
        self._services.feed.changed(self.id)
        self.proceed()

    # With no team

    async def _work(self, lease: Lease, journal: Journal) -> None:
        """Until nothing is left that could start."""
        head, self._is_stalled, self._messages = journal.head, False, journal.head.messages
        self._is_left = bool(head.born) and inbox_type(head.label) != self.type
        self._hosting = Hosting(*unpack_plain(lease.state)) if lease.state else Hosting(len(head.changes))
        journal.attach, journal.now = partial(self._attach, journal), self.engine.clock.now
        while not (self._services.is_closing or self._is_left or self.is_letting_go):
            self._subscribers = await self.engine.topics.subscribers(self._topic, None, lazily=True)
            await self.until_looked()  # a long inbox comes in pages
            seen = self._pending.names
            for entry in self._pending:
                await self._record(journal, entry)
            if journal.expire():
                await journal.flush()
            if not self._pending.names <= seen:
                continue
            if self._is_stalled or (work := self._next_work(journal)) is None:
                return
            await self._do(journal, *work)

    @property
    def _topic(self) -> TopicId:
        return TopicId(STATUS_TOPIC, self.id)

    async def _record(self, journal: Journal, entry: Entry) -> None:
        head, item, data = journal.head, entry.item, entry.item.data
        try:
            if item.born != head.born:
                self._pending.drop(entry, encode_error(deleted_meanwhile(self.id)))
            elif item.id in head.requests:
                if head.requests[item.id] != item.digest:
                    raise KeyReusedError("This idempotency key was used for a different task")
                self._pending.drop(entry)
            elif item.is_outdated(head.changes):
                raise moved_on()
            elif item.verb == "withdraw":
                for each in self._pending:
                    if each.item.id == data["task"]:
                        self._pending.drop(each)
                journal.note({"kind": "request", **item.mark})
                await journal.flush()
            elif item.verb in ("answer", "signal"):
                await journal.take_news(item)
            elif item.verb == "carry_on":
                has_task = any(each.verb == "task" for each in self._pending.items)
                if has_task and not head.turn_is_open:  # it was that task which could not start
                    journal.note({"kind": "request", **item.mark})
                elif _has_only_refused(journal):
                    journal.note_end("idle", "The last task was refused", **item.mark)
                else:
                    journal.note_end("running", None, **item.mark)
                await journal.flush()
            # With no calls, no agent has anything to keep.
            elif item.verb == "cancel" and not (
                head.turn_record.has_calls or self._task_before(item, journal)
            ):
                journal.note({"kind": "request", **item.mark})
                await (journal.abandon(reason=CANCELLED) if head.turn_is_open else journal.flush())
        except (ConversationError, ValueError) as error:
            journal.check()
            if not await self._pending.refuse(entry, error):
                logger.error("A %s for %r was refused: %s", item.verb, self.id, error)
                self._pending.drop(entry)

    def _task_before(self, cancel: Item, journal: Journal) -> Item | None:
        """The task that is about to start, or would have if there were room, and that a cancel is so for."""
        if journal.head.turn_is_open:
            return None
        earlier = takewhile(lambda each: each is not cancel, self._pending.items)
        return next(iter(tasks_among(list(earlier))), None)

    def _next_work(self, journal: Journal) -> Work | None:
        head, items = journal.head, self._pending.items
        if cancel := next((item for item in items if item.verb == "cancel"), None):
            return ("enter", task) if (task := self._task_before(cancel, journal)) else ("cancel", cancel)
        if head.status == "running" or (head.status == "retrying" and (head.due or 0) <= journal.now()):
            return "resume", None
        task = next(iter(tasks_among(items)), None)
        return ("task", task) if task and not head.turn_is_open else None

    # What goes with a commit

    def _attach(self, journal: Journal, commit: Commit) -> Callable[[], None] | None:
        head, engine, outbox = journal.head, self.engine, Outbox()
        for entry in self._pending:
            if head.requests.get(entry.item.id) == entry.item.digest:
                self._pending.drop(entry)
        dropped, published = self._pending.take_dropped(), self._hosting.published
        for stored, _ in dropped:
            commit.change(stored.taken(0))
        if self._is_playing and self._has_nothing_left(journal):
            self.is_letting_go = commit.release = True
            self._set_wake(commit, journal)
        elif not (self._has_wake or commit.release):
            self._has_wake = True
            commit.change(wake_mail(self.id, self._team, AT_ONCE))
        for change in head.changes[published:]:
            message = StatusChanged(self.id, self._team, head.owner, *change)
            engine.topics.add(outbox, message, self._topic, self._subscribers, None, None, new_id())
        for letter in outbox.letters.values():
            commit.change(waiting(letter))
        self._hosting = self._hosting._replace(published=len(head.changes))
        if head.born and (state := pack_plain(list(self._hosting))) != journal.lease.state:
            commit.state = state
        has_news, self._messages = dropped or outbox or head.messages != self._messages, head.messages
        return partial(self._on_commit, dropped, outbox) if has_news else None

    def _has_nothing_left(self, journal: Journal) -> bool:
        """Whether the run has ended, and nothing is known that could start another."""
        is_expecting = self._pending or self._has_news or self.is_looking
        return journal.head.status in ("idle", "waiting") and not (is_expecting or self._services.is_closing)

    def _on_commit(self, dropped: Dropped, outbox: Outbox) -> None:
        self._pending.on_removed(dropped)
        for action in outbox.actions:
            action()
        self._services.feed.changed(self.id)

    def _at_rest(self, journal: Journal) -> tuple[Commit, Callable[[], None] | None]:
        last = Commit(release=True)
        then = self._attach(journal, last)
        self._parked = self._pending.names
        if self._services.is_closing or self._is_left:
            return last, then
        for _, stored in self._pending:
            if stored.mail.due != PARKED:
                last.change(self._parking(stored))
        self._set_wake(last, journal)
        return last, then

    def _set_wake(self, last: Commit, journal: Journal) -> None:
        if (due := journal.head.due) is None or self._is_stalled:
            last.change(MailChange(self.address, WAKE, None))
        else:
            last.change(wake_mail(self.id, self._team, due))

    def _parking(self, stored: Stored) -> MailChange:
        mail = stored.mail
        return MailChange(self.address, mail.name, mail._replace(due=PARKED), mail.letter)

    # With the team

    async def _do(self, journal: Journal, verb: str, item: Item | None) -> None:
        if verb in ("cancel", "enter"):
            await self._with_team(journal, verb, item)
            return
        limit, slots = self._services.run_limit, self._services.slots
        try:
            claim = Claim.of(limit, "run", journal.head.owner) if limit else None
        except Exception as error:
            await self._cannot_start(journal, item, error)
            return
        with ExitStack() as room:
            with cancel_scope() as self._run:  # a cancel does not wait for room
                self._next_task = item.id if item else None
                if claim:  # first, so that one owner's queue takes no slots from the others
                    room.callback(await self._take_share(journal.lease, claim, item))
                await slots.acquire()
                room.callback(slots.release)
            self._next_task = None
            if not self._run.cancelled_caught:
                await self._with_team(journal, verb, item)

    async def _take_share(self, lease: Lease, claim: Claim, task: Item | None) -> Callable[[], None]:
        def accept() -> None:
            """Its sender must not wait for the run to start. Parked mail is that of a task that is queued."""
            if task and task.is_awaited:
                stored, commit = self._pending.entry_of(task).stored, Commit()
                task.is_awaited, self._has_wake = False, True
                commit.change(self._parking(stored))
                commit.change(wake_mail(self.id, self._team, AT_ONCE))
                (parking := lease.commit(commit)).then(
                    lambda: None if parking.error else self._pending.tell_sender(stored, None)
                )

        return await lease.shares.take(claim, self.address, accept)

    async def _with_team(self, journal: Journal, verb: str, item: Item | None) -> None:
        is_suspect, self._is_suspect, suspects = self._is_suspect, False, self._services.store._suspects
        if is_suspect and (deaths := journal.head.deaths) >= Crashes.FATAL:
            logger.error("The run of %r failed: %s", self.id, error := await journal.end_as_deadly(deaths))
            await self._hold_back(item, error)
            return
        try:
            # A run counts itself with its first commit. The last holder may have died before that.
            if is_suspect:
                await suspects.wait_for_turn(self.id, journal.head.deaths)
                journal.note({"kind": "build"})
                await journal.flush()
            task = item if item and item.verb == "task" else None
            async with self._services.chats.open(journal, self._team, task) as chat:
                self.chat, self._hosting = chat, self._hosting._replace(left_since=None)
                try:
                    await self._work_in(chat, verb, item)
                finally:
                    self.chat = None
        except Exception as error:
            journal.check()
            if self.is_letting_go:
                logger.error("The team of %r could not be closed", self.id, exc_info=error)
            else:
                await self._cannot_start(journal, item, error)
        finally:
            suspects.end_turn(self.id)
            self._services.feed.end(self.id)

    async def _work_in(self, chat: HostedChat, verb: str, item: Item | None) -> None:
        # Judged again, since a cancel may have come while the team was built.
        if self._next_work(chat.journal) != (verb, item) or self._services.is_closing:
            return
        if verb != "cancel":
            self._task, self._is_playing = item.id if item else None, True
            for each, _ in self._pending if verb == "enter" else ():
                if each.verb == "cancel":
                    self._cancels_behind.add(each.id)
                    each.data.pop("seen", None)  # it was judged already, and this run is none that it missed
            try:
                await self._play(chat, item)
            finally:
                self._task, self._is_playing, self._cancels_behind = None, False, set()
        elif item is not None:
            chat.journal.note({"kind": "request", **item.mark})
            await (chat.abandon(CANCELLED) if chat.journal.head.turn_is_open else chat.journal.flush())

    async def _play(self, chat: HostedChat, item: Item | None) -> None:
        journal, head = chat.journal, chat.journal.head
        task = (
            actors_of(chat.team).message_types.load(item.data["messages"], chat_only=True) if item else None
        )
        if task is not None and len(task) == 1:
            task = [await as_reply(task[0], chat.team)]
        runs, reason, chat.on_message = len(head.changes), None, self._hear
        try:
            with cancel_scope() as self._run:
                self._cancel_if_asked()
                await self._pass_signals_on()
                reason = (await chat.run(task=task)).stop_reason
        except (asyncio.CancelledError, OperationCancelled):
            if anyio.current_effective_deadline() < 0 or _is_task_cancelled():
                raise
            await chat.abandon(CANCELLED)  # an agent raised it, and would do so on every resume
        except Exception as error:
            if journal.fault or len(head.changes) == runs or head.status == "running":
                raise  # the journal does not say why it ended
            logger.error("The run of %r failed", self.id, exc_info=error)
            reason = str(error)
        self._cancel_if_asked()  # its task may have entered just as it was withdrawn
        if (
            item
            and item.id not in head.requests
            and not (self._run.cancel_called or self._services.is_closing)
        ):
            refusal = TaskRefusedError(f"The team took no task: {reason or head.reason}")
            if not await self._hold_back(item, refusal):
                await journal.end_run("failed", str(refusal), TaskRefusedError.__name__)

    def _hear(self, message: AnyMessage) -> None:
        if (self._services.is_closing or self._cancels_behind) and self.chat:
            self.chat.suspend()
        self._services.feed.hear(self.id, message)

    async def _cannot_start(self, journal: Journal, item: Item | None, error: Exception) -> None:
        """The team could not be built or loaded, or would not take the run. That must not read as running."""
        since = self._hosting.left_since or time.time()
        if time.time() < since + self.engine.options.handover_timeout and await self.engine.worker.has_peer(
            self.type
        ):
            if self._hosting.left_since is None:
                logger.warning("%r is left to a worker with other code. %s", self.id, error)
            self._hosting, self._is_left = self._hosting._replace(left_since=since), True
            return
        logger.error("The team of %r could not start", self.id, exc_info=error)
        self._hosting = self._hosting._replace(left_since=None)
        await self._hold_back(item, error)
        await journal.end_run("failed", f"The team could not start. {error}", type(error).__name__)

    async def _hold_back(self, item: Item | None, error: Exception) -> bool:
        """Says whether its sender has been refused. What was accepted stays in the inbox, for `carry_on`."""
        for entry in self._pending:
            is_stopped = entry.item is item or entry.item.verb == "cancel"
            if is_stopped and await self._pending.refuse(entry, error) and entry.item is item:
                return True
        self._is_stalled = True
        return False


def _has_only_refused(journal: Journal) -> bool:
    """Whether it failed with no task taken, so that to carry on would be a round that nobody asked for."""
    statuses = [status for status, _, _ in journal.head.changes[-2:]]
    return statuses in (["failed"], ["idle", "failed"])


def _is_task_cancelled() -> bool:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return bool(task and task.cancelling())

"""Runs many conversations apart from their callers, with no HTTP."""

import hashlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar
from uuid import uuid4

import anyio

from greenroom.agents import Task, task_messages
from greenroom.runtime import AgentRuntime, RetryPolicy, try_get_known_serializers_for_type
from greenroom.runtime._internal import Future, encode_value
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    GONE,
    NO_VALUE,
    Engine,
    HostedTeam,
    Lease,
    LeaseLost,
    Letter,
    result_of,
    waiting,
)
from greenroom.state import (
    AlreadyAnsweredError,
    Approval,
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    Limit,
    Store,
    UnknownConversationError,
)
from greenroom.state._internal import checked_limit, seconds
from greenroom.state.journal._internal import (
    REQUEST,
    Item,
    answer_fields,
    checked_about,
    checked_labels,
    checked_signal,
    conversation_address,
    inbox_type,
    request_of,
    wake_mail,
)

from ..conversation._redeploy import Upgrade
from ._chats import Chats
from ._errors import KeyReusedError, UnknownTeamError, deleted_meanwhile
from ._events import Event, Reader
from ._factories import Factories, Factory
from ._feed import Feed
from ._inbox import HostedInbox, IfBusy
from ._pending import give_verdict, logger
from ._readings import Readings
from ._runner import Runner, Services, StatusChanged
from ._steps import command, reading
from ._ticket import Ticket, guard_of

T = TypeVar("T")

PATIENCE = 10  # seconds for which a call waits for a lease, or to hear that it has been acted on
_CHECK_SECONDS = 0.5  # after which `wait` reads the journal of a conversation that nobody runs
NOBODY: Any = object()  # as the owner for `send`, which then refuses a conversation that has one
_UNWIND_SECONDS = 2  # for which `close` waits for the runs that it has cut off


class TeamHost:
    """Get one from `register`. Any number of processes may host the same teams on one store.

    Each method returns once what it was given is stored. A run goes on in a task of the host's own.
    """

    def __init__(
        self,
        runtime: AgentRuntime,
        chats: Chats,
        factories: Factories,
        limits: tuple[int, int, Limit | None, float],
    ) -> None:
        self.runtime, self.store, self._factories = runtime, chats.store, factories
        self._inbox_limit, max_runs, run_limit, self._shutdown_timeout = limits
        self._is_client = False
        self._engine: Engine = runtime._durable  # type: ignore[attr-defined]
        self._feed, self._readings = Feed(self._engine, self._is_running), Readings(self.store)
        slots = anyio.Semaphore(max_runs, fast_acquire=True)
        self._services = Services(self._engine, self.store, self._feed, chats, slots, run_limit)

    @classmethod
    async def register(
        cls,
        runtime: AgentRuntime,
        teams: Mapping[str, Factory],
        *,
        upgrade: Upgrade | Mapping[str, Upgrade] | None = None,
        retry: RetryPolicy | None = None,
        approval_timeout: float | timedelta | None = None,
        inbox_limit: int = 100,
        max_runs: int = 1000,
        run_limit: Limit | None = None,
        shutdown_timeout: float = 20,
    ) -> Self:
        """Host `teams`, each a function that makes a new team, on a runtime that has a store.

        `upgrade`, for all teams or by name, mends a state that its team can't load. At most `inbox_limit`
        tasks wait for one conversation, and `max_runs` run at once in this process. Each run also needs a
        share of `run_limit`, which all processes count together, and whose `per` takes the owner.
        """
        if not isinstance(store := getattr(runtime, "store", None), Store):
            raise ValueError(
                "A TeamHost needs a runtime with a store: LocalRuntime(store=...), from open_store"
            )
        if inbox_limit < 1 or max_runs < 1:
            raise ValueError("inbox_limit and max_runs must be at least 1")
        factories = Factories(teams)
        if isinstance(upgrade, Mapping) and (strangers := upgrade.keys() - teams.keys()):
            raise ValueError(f"upgrade names {sorted(strangers)}, which is not among the teams")
        chats = Chats(
            store, factories, upgrade, retry or RetryPolicy(), seconds(approval_timeout, "approval_timeout")
        )
        limits = inbox_limit, max_runs, checked_limit(run_limit, "run_limit"), shutdown_timeout
        host = cls(runtime, chats, factories, limits)
        engine = host._engine
        if taken := [name for name in factories.names if inbox_type(name) in engine.hosted.teams]:
            raise ValueError(f"The runtime hosts the team {taken[0]!r} already")
        runtime.add_message_serializer(try_get_known_serializers_for_type(StatusChanged))
        for name in factories.names:
            engine.hosted.teams[inbox_type(name)] = HostedTeam(
                partial(Runner, host._services, name), max_runs
            )
        engine.listeners.append(host._feed.listen)
        engine.closers.append(host.close)
        await engine.hints.listen()
        await engine.hosted.announce()
        engine.start()
        await host.adopt()
        return host

    @classmethod
    async def client(cls, runtime: AgentRuntime) -> Self:
        """A host that has no team's code, and passes commands for existing conversations to those that do."""
        host = await cls.register(runtime, {})
        host._is_client = True
        return host

    @property
    def teams(self) -> list[str]:
        return list(self._factories.names)

    def _for_one_request(self) -> Self:
        """A view that acts on no conversation whose owner has changed since its store first found it."""
        view = copy(self)
        view.store = self.store._with_fixed_owners({})
        return view

    # Commands

    @command
    async def send(
        self,
        id: str,
        task: Task,
        *,
        team: str | None = None,
        owner: str | None = None,
        context: Mapping[str, Any] | None = None,
        labels: Mapping[str, object] | None = None,
        if_busy: IfBusy = "queue",
        idempotency_key: str | None = None,
    ) -> None:
        """Give a conversation a task. A new one takes `team`, `owner` and `context` from this call.

        `labels` are added to those that it has, for `store.conversations(where=...)`.
        The task runs with `context` or, if that is None, with the conversation's first.
        A task for one that is busy waits its turn, cancels the run (`"interrupt"`), or raises
        `ConversationBusyError` (`"reject"`). A repeat of an `idempotency_key` does nothing.
        """
        if if_busy not in ("queue", "interrupt", "reject"):
            raise ValueError(f'if_busy is "queue", "interrupt" or "reject", not {if_busy!r}')
        about, marks = checked_about(None if owner is NOBODY else owner, context), checked_labels(labels)
        item = _task_item(id, task, about.get("context"), idempotency_key)
        inbox = (known := await self._find(id)) or await self._create(id, team, about, marks)
        overview = inbox.overview
        if team is not None and self._factories.find(overview.label) != team:
            raise UnknownTeamError(f"The conversation belongs to the team {overview.label!r}")
        if owner is not None and overview.owner != about.get("owner"):
            raise ConversationExistsError(f"The conversation {id!r} is not this owner's")
        if await self._is_repeat(inbox, item, idempotency_key):
            return
        try:
            await self._submit(inbox, item, if_busy)
        except Exception:
            if known is None:
                await self._drop_if_empty(id)
            raise
        # A new one has had them with its first commit, unless another sender made it.
        if labels and (known or not marks.items() <= (await self.store.labels(id)).items()):
            await self.store._with_fixed_owners({id: overview.owner}).label(id, labels)

    @command
    async def carry_on(
        self, id: str, *, as_of: str | None = None, idempotency_key: str | None = None
    ) -> None:
        """Try a failed run again or, if the last one ended, start another round with no task.

        With a ticket's `as_of`, it raises `ConversationBusyError` if a run has ended or begun since.
        """
        inbox, request = await HostedInbox.read(self.store, id), _command_id(id, "carry_on", idempotency_key)
        item = Item(request, "carry_on", guard_of(as_of, inbox.overview))
        if not await self._is_repeat(inbox, item, idempotency_key):
            await self._submit(inbox, item)

    @command
    async def withdraw(self, id: str, task: str) -> None:
        """Remove a queued task, by its id in `queued`. One that starts at that moment is cancelled."""
        item = Item(request_id(id, None), "withdraw", {"task": task})
        await self._submit(await HostedInbox.read(self.store, id), item)

    @command
    async def answer(
        self, id: str, ask_id: str, answer: str | bool | Approval, *, idempotency_key: str | None = None
    ) -> None:
        """Answer an ask. The run carries on once every ask has its answer.

        A repeat of an `idempotency_key` does nothing, where a second answer would raise.
        """
        request, digest = request_id(id, idempotency_key), "" if idempotency_key is None else ask_id
        inbox = await HostedInbox.read(self.store, id)
        try:
            if not (asks := [ask for ask in inbox.overview.fields["asks"] if ask["id"] == ask_id]):
                raise UnknownConversationError(f"{id!r} is not waiting on an ask {ask_id!r}")
            data = {"ask": ask_id, "at": self._engine.clock.now(), **answer_fields(asks[0], answer)}
            is_repeat = any(each.id == request for each in inbox.items)
            if data["at"] >= asks[0].get("expires", math.inf) and not is_repeat:
                raise AlreadyAnsweredError(f"The ask {ask_id!r} of {id!r} has expired")
            if not await self._submit(inbox, Item(request, "answer", data, digest)):
                # One who has it open by hand may have answered just as this was posted.
                head = (await self._readings.get(id)).recording._head
                if ask_id in head.answered and request not in head.requests:
                    raise AlreadyAnsweredError(f"The ask {ask_id!r} of {id!r} is answered already")
        except UnknownConversationError:
            recording = (await self._readings.get(id)).recording
            if recording._head.requests.get(request) == ask_id:
                return
            for earlier in recording.answers:
                if earlier.ask.id == ask_id:
                    fate = "has expired" if earlier.expired else "is answered already"
                    raise AlreadyAnsweredError(f"The ask {ask_id!r} of {id!r} {fate}") from None
            raise

    @command
    async def signal(
        self, id: str, name: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> None:
        """Deliver a signal to a tool's `wait_for`. One that comes early is kept."""
        data = {"name": name, "value": checked_signal(name, value), "at": self._engine.clock.now()}
        item = Item(_command_id(id, f"signal {name}", idempotency_key), "signal", data)
        await self._submit(await HostedInbox.read(self.store, id), item)

    @command
    async def cancel(self, id: str, *, as_of: str | None = None, idempotency_key: str | None = None) -> None:
        """Stop the run, wherever it is, and give up the open turn with its asks. Queued tasks then start.

        With a ticket's `as_of`, it raises `ConversationBusyError` if a run has ended or begun since.
        """
        inbox, request = await HostedInbox.read(self.store, id), _command_id(id, "cancel", idempotency_key)
        is_unhosted = self._is_client and not inbox.admitted
        # Such a cancel would stay in an inbox that nobody reads, while the conversation's opener goes on.
        if is_unhosted and not await self._engine.worker.has_peer(inbox_type(inbox.overview.label)):
            raise ValueError(
                f"No host has run {id!r}, and none of its team is running. Open it and call abandon()."
            )
        item = Item(request, "cancel", guard_of(as_of, inbox.overview))
        if not (await self._is_repeat(inbox, item, idempotency_key) or await self._submit(inbox, item)):
            raise ConversationBusyError(
                f"The run did not stop in {PATIENCE} seconds. It is open in a process that is stuck or is "
                "not a host, or its agent resists cancellation. The cancel is stored, and stands."
            )

    @command
    async def delete(self, id: str, *, forks: bool = False) -> list[str]:
        """Erase a conversation that is not running and, if `forks`, all that descend from it."""
        await self.store.overview(id)
        return await self._erase(await self.store.family(id) if forks else [id])

    @command
    async def delete_owned(self, owner: str) -> list[str]:
        """Erase an owner's conversations, of which none may be running, and actors, as the store does."""
        owner = checked_about(owner, None)["owner"]
        erased = await self._erase([each.id for each in await self.store.conversations(owner=owner)])
        return erased + await self.store._delete_rest_of(owner)

    async def adopt(self) -> None:
        """Take up the runs that `greenroom run` or an older release has left `running`."""
        for id, label in await self.store._running_unhosted():
            if self._factories.find(label) and await self.store.is_unattended(id):
                await self._engine.worker.post([wake_mail(id, label, AT_ONCE)]).get()

    async def close(self) -> None:
        """End the runs here at their next turn boundary. They stay `running`, for the next host."""
        engine, self._services.is_closing = self._engine, True
        if self.close not in engine.closers:
            return
        types = set(map(inbox_type, self._factories.names))
        for type in types:
            engine.hosted.teams.pop(type, None)
        runners = [
            each for each in engine.drivers.values() if isinstance(each, Runner) and each.type in types
        ]
        if chats := {runner: runner.chat for runner in runners if runner.chat}:
            logger.warning("Stopping once the open turns have ended: %d to go", len(chats))
        for chat in chats.values():
            chat.suspend()
        try:
            with anyio.move_on_after(self._shutdown_timeout):
                for runner in chats:
                    await runner.until_idle()
        finally:
            for runner in runners:
                runner.start_over(LeaseLost())
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):  # in an outage that goes on behind
                await Future.of(partial(self._let_go, runners)).get()
            with suppress(ValueError):  # another call has been here first
                engine.closers.remove(self.close)

    async def _let_go(self, runners: list[Runner]) -> None:
        for runner in runners:
            await runner.until_idle()
            self._engine.drivers.forget(runner)
        await self._services.chats.close()

    # Looking

    @reading
    async def get(self, id: str) -> Ticket:
        return Ticket.of(await HostedInbox.read(self.store, id))

    @reading
    async def queued(self, id: str) -> dict[str, list[Mapping[str, Any]]]:
        """The tasks that wait behind the current run, in order: by id, the dumps of its messages."""
        return {task.id: task.data["messages"] for task in (await HostedInbox.read(self.store, id)).queued}

    @reading
    async def wait(self, id: str) -> Ticket:
        """Until it is waiting, idle or failed, with nothing queued that could start.

        Raises `DamagedJournalError` if it has work that can't start for that reason.
        """
        next_check = anyio.current_time() + _CHECK_SECONDS
        with self._feed.watch(id) as watch:  # first, so that no change is missed
            while True:
                watch.stale = False
                if not self._is_running(id):
                    ticket = Ticket.of(inbox := await HostedInbox.read(self.store, id))
                    if ticket.status != "retrying" and self._is_at_rest(ticket, inbox):
                        return ticket
                    if anyio.current_time() >= next_check and not await self.store.is_open(id):
                        await self.store.read(id)  # if it is damaged, no host will ever move it on
                        next_check = anyio.current_time() + 30 * _CHECK_SECONDS
                while not watch.stale:
                    await watch.wait()

    async def events(self, id: str, *, after: str = "0", follow: bool = True) -> AsyncGenerator[Event, None]:
        """The history, then live messages, tokens and statuses. Unless `follow`, until no run is going."""
        async with aclosing(await self._batches(id, after, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def _batches(self, id: str, after: str, follow: bool) -> AsyncGenerator[list[Event], None]:
        def is_over(ticket: Ticket, inbox: HostedInbox) -> bool:
            return not follow and self._is_at_rest(ticket, inbox)

        return Reader(self._readings, self._feed, await self._readings.get(id), after).batches(is_over)

    def _is_at_rest(self, ticket: Ticket, inbox: HostedInbox) -> bool:
        # A viewer has no host to wait for. A client has one, if a command is there.
        is_served = self._factories.names or (self._is_client and inbox.items)
        has_work = is_served and inbox.due <= self._engine.clock.now()
        # The two may have been read at different moments.
        is_same = (ticket.status, ticket.messages) == (inbox.overview.status, inbox.overview.messages)
        return ticket.status != "running" and is_same and not has_work

    def _is_running(self, id: str) -> bool:
        """In this process."""
        runner = self._engine.drivers.get(conversation_address(id))
        return runner is not None and runner.has_work

    async def _find(self, id: str) -> HostedInbox | None:
        with suppress(UnknownConversationError):
            return await HostedInbox.read(self.store, id)
        return None

    # Passing a command on

    async def _create(
        self, id: str, team: str | None, about: Mapping[str, Any], labels: dict[str, str]
    ) -> HostedInbox:
        names = self._factories.names
        name = names[0] if team is None and len(names) == 1 else team
        if name is None or name not in names:
            raise UnknownTeamError(f"team must be one of {names}")

        async def create() -> HostedInbox:
            try:
                async with self.store.journal(id, keep=True) as journal:
                    if not journal.head.born:
                        journal.describe(name, about.get("owner"), about.get("context"))
                        journal.labels = {name: text for name, text in labels.items() if text != NO_VALUE}
                        journal.attach = lambda commit: setattr(commit, "release", True)
                        try:
                            await journal.flush()
                        finally:
                            journal.attach = None
            except ConversationBusyError:
                if await self._find(id) is None:
                    raise
            inbox = await HostedInbox.read(self.store, id)
            if inbox.items:  # of a sender that was first, whose runner may have found the lease taken here
                self._engine.drivers.wake(inbox_type(inbox.overview.label), conversation_address(id))
            return inbox

        return await patiently(create)

    async def _drop_if_empty(self, id: str) -> None:
        """A first task that is refused leaves no conversation behind."""

        async def drop() -> None:
            inbox = await HostedInbox.read(self.store, id)
            if not (inbox.overview.messages or inbox.items):  # or it would wait for another sender's run
                await self.store._delete_if_unused(id)
                self._feed.changed(id)

        with suppress(ConversationError):
            await patiently(drop)

    async def _is_repeat(self, inbox: HostedInbox, item: Item, key: str | None) -> bool:
        """A busy runner would see that only later, when the repeat might have interrupted its run."""
        overview = inbox.overview
        if key is None or (overview.status == "idle" and not (overview.turn_is_open or inbox.items)):
            return False
        earlier = (await self._readings.get(overview.id)).recording._head.requests.get(item.id)
        if earlier not in (None, item.digest):
            raise KeyReusedError("This idempotency key was used for a different task")
        return earlier is not None

    async def _submit(self, inbox: HostedInbox, item: Item, if_busy: IfBusy = "queue") -> bool:
        """Whether it has been acted on. If not, it is stored, and will be."""
        engine, id, label = self._engine, inbox.overview.id, inbox.overview.label
        if inbox.overview.fields.get("is_rerun"):  # its runner could never open it, and would try for ever
            (await self.store.read(id)).require_real()
        if not self._is_client:
            self._factories.require(label)
        engine.sender.admit(is_rpc=True)
        while True:
            if items := inbox.admit(item, if_busy, self._inbox_limit):
                if (is_acted_on := await self._post(inbox, items)) is not None:
                    return is_acted_on
                # Another sender was first. Or this post was stored after all, and the store's reply was lost.
                inbox = await HostedInbox.read(self.store, id)
            elif left := await self._after_its_copy(inbox, item):
                inbox = left
            else:
                return False
            if inbox.overview.fields["born"] != item.born:
                raise deleted_meanwhile(id)
            if (await self._readings.get(id)).recording._head.requests.get(item.id) == item.digest:
                return True

    async def _post(self, inbox: HostedInbox, items: list[Item]) -> bool | None:
        """Whether the last was acted on, or None if the inbox is no longer as it was read."""
        engine, id, item = self._engine, inbox.overview.id, items[-1]
        item.is_awaited &= item.verb != "task" or self._services.slots.value > 0
        letters = [each.as_letter(id, engine.worker.id if each.is_awaited else None) for each in items]
        mail = [waiting(letter, AT_ONCE, inbox_type(inbox.overview.label)) for letter in letters]
        posting = engine.worker.post(
            mail, (conversation_address(id), inbox.admitted), self._last_lease(inbox)
        )
        reply = engine.requests.await_reply(letters[-1], posting)
        try:
            if not await posting.get():
                return None
            is_heard = item.is_awaited and await self._hear_verdict(letters[-1], reply)
        finally:
            reply.end(GONE)
        if not is_heard or reply.result == GONE:
            # One that is at rest may have been pruned just before the post, which then goes nowhere.
            is_at_rest = inbox.overview.status in ("idle", "failed")
            if is_at_rest and (await self.store.overview(id)).fields["born"] != item.born:
                raise deleted_meanwhile(id)
            self._feed.changed(id)
        return is_heard

    def _last_lease(self, inbox: HostedInbox) -> Lease | None:
        """If the next run is this host's to start. In a cluster it is that of whoever hears first."""
        engine, journal = self._engine, self.store._journals.recent.get(inbox.overview.id)
        is_free = inbox.is_empty and not (engine.options.is_cluster or self._is_running(inbox.overview.id))
        return (
            journal.lease
            if journal and is_free and inbox_type(inbox.overview.label) in engine.hosted
            else None
        )

    async def _after_its_copy(self, inbox: HostedInbox, item: Item) -> HostedInbox | None:
        """The inbox once an equal item has left it. None if that has been accepted, and stays for now."""
        with self._feed.watch(inbox.overview.id) as watch, anyio.move_on_after(PATIENCE):
            while copy := next((each for each in inbox.items if each.id == item.id), None):
                if not copy.is_awaited:
                    return None
                while not watch.stale:
                    await watch.wait()
                watch.stale, inbox = False, await HostedInbox.read(self.store, inbox.overview.id)
            return inbox
        return None

    async def _hear_verdict(self, letter: Letter, reply: Future[bytes]) -> bool:
        with anyio.move_on_after(PATIENCE):
            await reply.settled()
        is_heard = reply.is_done and reply.error is None
        accepted = encode_value(self._engine.codec, None)
        outcome = reply.result if is_heard else await give_verdict(self._engine, letter, accepted)
        if outcome != GONE:  # which here means that it has entered the journal
            result_of(self._engine.codec, outcome)
        return is_heard

    async def _erase(self, ids: list[str]) -> list[str]:
        async def erase(id: str) -> None:
            runner = self._engine.drivers.get(conversation_address(id))
            if isinstance(runner, Runner) and runner.is_letting_go:  # it may yet keep the team
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            await self._services.chats.forget(id)
            with suppress(UnknownConversationError):
                inbox = await HostedInbox.read(self.store, id)
                may_wait_for_room = inbox.queued and inbox.overview.status != "running"
                if not (may_wait_for_room and await self.store._delete_from_host(id)):
                    await self.store.delete(id)
            self._readings.forget(id)
            self._feed.changed(id)

        for id in ids:
            if (
                (inbox := await self._find(id))
                and inbox.overview.status == "running"
                and await self.store.is_open(id)
            ):
                raise ConversationBusyError("The conversation is running. Cancel it first.")
        for id in reversed(ids):  # descendants first, so that a second try finds the rest
            await patiently(partial(erase, id))
        return ids


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try until the conversation's lease is free. A run holds it for a moment after its last commit."""
    deadline, pause = anyio.current_time() + PATIENCE, 0.005
    while anyio.current_time() < deadline:
        with suppress(ConversationBusyError):
            return await attempt()
        await anyio.sleep(pause := min(pause * 2, 0.25))
    return await attempt()


def request_id(id: str, key: str | None) -> str:
    """With the conversation's id in it, so that a fork's copy of a task does not match."""
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= 1000):
        raise ValueError(f"An idempotency key is text of 1 to 1,000 characters, not {key!r:.80}")
    return uuid4().hex if key is None else hashlib.sha256(f"{id}\n{key}".encode()).hexdigest()[:32]


def _command_id(id: str, verb: str, key: str | None) -> str:
    return request_id(id, None if key is None else f"{verb}\n{key}")


def _task_item(id: str, task: Task, context: Mapping[str, Any] | None, key: str | None) -> Item:
    if not (dumps := [dict(message.dump()) for message in task_messages(task)]):
        raise ValueError(
            "A task is text, a chat message or a list of them. To go on with none, use carry_on."
        )
    dumps[0]["metadata"] = {**dumps[0]["metadata"], REQUEST: request_id(id, key)}
    request, digest = request_of(dumps)["request"]
    return Item(request, "task", {"messages": dumps, "context": context}, digest)

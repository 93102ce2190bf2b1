"""Runs many conversations apart from their callers, with no HTTP."""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar
from uuid import uuid4

import anyio

from greenroom.agents import Task, task_messages
from greenroom.runtime import (
    AgentId,
    AgentRuntime,
    BaseAgent,
    MessageContext,
    try_get_known_serializers_for_type,
)
from greenroom.runtime._internal import load_error
from greenroom.state import (
    AlreadyAnsweredError,
    Approval,
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    Overview,
    Store,
    UnknownConversationError,
)
from greenroom.state._internal import seconds
from greenroom.state.journal._internal import (
    REQUEST,
    answer_fields,
    checked_about,
    checked_signal,
    request_of,
)

from ..conversation._redeploy import Upgrade
from ._actor import ConversationActor, IfBusy, StatusChanged, Submit, Submitted
from ._chats import Chats, RetryPolicy
from ._errors import KeyReusedError, UnknownTeamError
from ._events import Event, Reader
from ._factories import Factories, Factory
from ._inbox import Inbox, Item, actor_of, read_inbox
from ._readings import Readings
from ._runners import Runners
from ._steps import command, reading
from ._ticket import Ticket

T = TypeVar("T")

PATIENCE = 10  # seconds for which a call waits for a lock, or to hear that it has been acted on


class TeamHost:
    """Get one from `register`. Any number of processes may host the same teams on one store.

    Each method returns once what it was given is stored. A run goes on in a task of the host's own.
    """

    def __init__(self, runners: Runners, factories: Factories, shutdown_timeout: float) -> None:
        self.runtime, self.store = runners.runtime, runners.store
        self._runners, self._factories, self._shutdown_timeout = runners, factories, shutdown_timeout
        self._readings = Readings(self.store, self._inbox)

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
        shutdown_timeout: float = 20,
    ) -> Self:
        """Host `teams`, each a function that makes a new team, on a runtime that has a store.

        `upgrade`, for all teams or by name, mends a state that its team can't load. At most `inbox_limit`
        tasks wait for one conversation, and `max_runs` run at once in this process.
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
        host = cls(
            runners := Runners(runtime, store, chats, max_runs, inbox_limit), factories, shutdown_timeout
        )
        runtime.add_message_serializer(try_get_known_serializers_for_type(StatusChanged))
        for name in factories.names:
            await ConversationActor.register(
                runtime, actor_of(name, "").type, partial(ConversationActor, runners, name)
            )
        if not runners.is_cluster:
            await runtime.register_agent_instance(
                _Closer(host.close), AgentId(f"host.{uuid4().hex}", "closer")
            )
        await host.adopt()
        return host

    @property
    def teams(self) -> list[str]:
        return list(self._factories.names)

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
        if_busy: IfBusy = "queue",
        idempotency_key: str | None = None,
    ) -> None:
        """Give a conversation a task. A new one takes `team`, `owner` and `context` from this call.

        The task runs with `context` or, if that is None, with the conversation's first.
        A task for one that is busy waits its turn, cancels the run (`"interrupt"`), or raises
        `ConversationBusyError` (`"reject"`). A repeat of an `idempotency_key` does nothing.
        """
        if if_busy not in ("queue", "interrupt", "reject"):
            raise ValueError(f'if_busy is "queue", "interrupt" or "reject", not {if_busy!r}')
        about = checked_about(owner, context)
        item = _task_item(id, task, about.get("context"), idempotency_key)
        overview = (known := await self._find(id)) or await self._create(id, team, about)
        if team is not None and self._factories.find(overview.label) != team:
            raise UnknownTeamError(f"The conversation belongs to the team {overview.label!r}")
        if owner is not None and overview.owner != owner:
            raise ConversationExistsError(f"The conversation {id!r} is not this owner's")
        if idempotency_key is not None and (overview.status != "idle" or overview.turn_is_open):
            # Its runner would see the repeat only later, when it might have interrupted its own run.
            earlier = (await self._readings.get(id)).recording._head.requests.get(item.id)
            if earlier == item.digest:
                return
            if earlier is not None:
                raise KeyReusedError("This idempotency key was used for a different task")
        try:
            await self._submit(overview, item, if_busy)
        except Exception:
            if known is None:
                await self._drop_if_empty(id, item)
            raise

    @command
    async def carry_on(self, id: str, *, idempotency_key: str | None = None) -> None:
        """Try a failed run again or, if the last one ended, start another round with no task."""
        await self._submit(
            await self.store.overview(id), Item(_command_id(id, "carry_on", idempotency_key), "carry_on")
        )

    @command
    async def answer(
        self, id: str, ask_id: str, answer: str | bool | Approval, *, idempotency_key: str | None = None
    ) -> None:
        """Answer an ask. The run carries on once every ask has its answer.

        A repeat of an `idempotency_key` does nothing, where a second answer would raise.
        """
        request, digest = request_id(id, idempotency_key), "" if idempotency_key is None else ask_id
        overview = await self.store.overview(id)
        try:
            if not (asks := [ask for ask in overview.fields["asks"] if ask["id"] == ask_id]):
                raise UnknownConversationError(f"{id!r} is not waiting on an ask {ask_id!r}")
            data = {"ask": ask_id, **answer_fields(asks[0], answer)}
            await self._submit(overview, Item(request, "answer", data, digest))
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
        data = {"name": name, "value": checked_signal(name, value)}
        item = Item(_command_id(id, f"signal {name}", idempotency_key), "signal", data)
        await self._submit(await self.store.overview(id), item)

    @command
    async def cancel(self, id: str, *, idempotency_key: str | None = None) -> None:
        """Stop the run, wherever it is, and give up the open turn with its asks. Queued tasks then start."""
        item = Item(_command_id(id, "cancel", idempotency_key), "cancel")
        if not await self._submit(await self.store.overview(id), item):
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
        """Erase all of an owner's conversations. None may be running."""
        owner = checked_about(owner, None)["owner"]
        return await self._erase([each.id for each in await self.store.conversations(owner=owner)])

    async def adopt(self) -> None:
        """Take up the runs that `greenroom run` or an older release has left `running`."""
        for each in await self.store.conversations(status="running"):
            is_ours = self._factories.find(each.label) and not self._runners.is_running(each.id)
            if is_ours and await self.store.is_unattended(each.id):
                await self.runtime.schedule("adopt", Submit(None), actor_of(each.label, each.id), after=0)

    async def close(self) -> None:
        """End the runs here at their next turn boundary. They stay `running`, for the next host."""
        await self._runners.close(self._shutdown_timeout)

    # Looking

    @reading
    async def get(self, id: str) -> Ticket:
        overview = await self.store.overview(id)
        return Ticket.of(overview, await self._inbox(overview))

    @reading
    async def wait(self, id: str) -> Ticket:
        """Until it is waiting, idle or failed, with nothing queued that could start."""

        async def settled() -> Ticket | None:
            ticket = await self.get(id)
            return ticket if ticket.status != "retrying" and await self._is_at_rest(ticket) else None

        return await self._until(id, settled)

    async def events(self, id: str, *, after: str = "0", follow: bool = True) -> AsyncGenerator[Event, None]:
        """The history, then live messages, tokens and statuses. Unless `follow`, until no run is going."""
        async with aclosing(await self._batches(id, after, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def _batches(self, id: str, after: str, follow: bool) -> AsyncGenerator[list[Event], None]:
        async def is_over(ticket: Ticket) -> bool:
            return not follow and await self._is_at_rest(ticket)

        return Reader(self._readings, self._runners.feed, await self._readings.get(id), after).batches(
            is_over
        )

    async def _is_at_rest(self, ticket: Ticket) -> bool:
        if ticket.status == "running":
            return False
        inbox = await read_inbox(self.store, actor_of(ticket.label, ticket.id))
        is_resting = inbox.is_resting or inbox.born != ticket.fields["born"] or not self._factories.names
        # A whole run may have passed between the two reads.
        return is_resting and (await self.store.overview(ticket.id)).fields == ticket.fields

    async def _inbox(self, overview: Overview) -> Inbox:
        runner = self._runners.by_id.get(overview.id)
        if runner and runner.chat and not runner.inbox.tasks:
            return runner.inbox  # most reads are of a run that is here, with nothing behind it
        return await read_inbox(self.store, actor_of(overview.label, overview.id))

    async def _find(self, id: str) -> Overview | None:
        with suppress(UnknownConversationError):
            return await self.store.overview(id)
        return None

    # Passing a command on

    async def _create(self, id: str, team: str | None, about: Mapping[str, Any]) -> Overview:
        names = self._factories.names
        name = names[0] if team is None and len(names) == 1 else team
        if name is None or name not in names:
            raise UnknownTeamError(f"team must be one of {names}")

        async def create() -> Overview:
            if overview := await self._find(id):
                return overview
            async with self.store.journal(id, keep=True) as journal:
                if not journal.head.born:
                    journal.describe(name, about.get("owner"), about.get("context"))
                    await journal.flush()
            return await self.store.overview(id)

        return await patiently(create)

    async def _drop_if_empty(self, id: str, first: Item) -> None:
        """A first task that is refused leaves no conversation behind."""
        with suppress(ConversationError):
            overview = await self.store.overview(id)
            inbox = await read_inbox(self.store, actor_of(overview.label, id))
            if first.id in inbox.refusals and not (overview.messages or inbox.items):
                await self._erase([id])

    async def _submit(self, overview: Overview, item: Item, if_busy: IfBusy = "queue") -> bool:
        """Whether it has been acted on. If not, it is stored, and will be."""
        if overview.fields.get("is_rerun"):  # its runner could never open it, and would try for ever
            (await self.store.read(overview.id)).require_real()
        self._factories.require(overview.label)
        actor = actor_of(overview.label, overview.id)
        reply: Submitted = await self.runtime.send_message(Submit(item, if_busy), actor)
        if reply.error:
            raise load_error(reply.error)

        async def taken() -> Inbox | None:
            inbox = await read_inbox(self.store, actor)
            return None if any(each.id == item.id for each in inbox.items) else inbox

        if reply.is_queued or (item.verb == "task" and not self._runners.slots.value):
            return False
        with anyio.move_on_after(PATIENCE):
            if refusal := (await self._until(overview.id, taken)).refusals.get(item.id):
                raise load_error(refusal)
            return True
        return False

    async def _until(self, id: str, look: Callable[[], Awaitable[T | None]]) -> T:
        """A runner in this process says when to look again. One in another is looked for, soon at first."""
        with self._runners.feed.watch(id) as watch:
            pause = 0.01
            while True:
                watch.stale = False
                if (found := await look()) is not None:
                    return found
                with anyio.move_on_after(pause if pause < 0.5 and not self._runners.is_running(id) else None):
                    while not watch.stale:
                        await watch.wait()
                pause = min(1, pause * 1.5)

    async def _erase(self, ids: list[str]) -> list[str]:
        async def erase(id: str) -> None:
            if (overview := await self._find(id)) is None:
                return
            if self._factories.find(overview.label):
                await self._runners.chats.forget(id)
                await self.runtime.delete_actor(actor_of(overview.label, id))
            await self.store.delete(id)
            self._runners.feed.poke(id)

        for id in ids:
            if (
                (overview := await self._find(id))
                and overview.status == "running"
                and await self.store.is_open(id)
            ):
                raise ConversationBusyError("The conversation is running. Cancel it first.")
        for id in reversed(ids):  # descendants first, so that a second try finds the rest
            await patiently(partial(erase, id))
        return ids


class _Closer(BaseAgent):
    """Stops the host's runs when their runtime closes."""

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self._close = close

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> None:
        """It gets none."""

    async def close(self) -> None:
        await self._close()


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try until the conversation's lock is free. A run holds it for a moment after its last commit."""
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

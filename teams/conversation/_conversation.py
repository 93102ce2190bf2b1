"""A team whose every turn and step is committed to a store."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, aclosing, asynccontextmanager
from datetime import datetime
from typing import Any, Self

import anyio

from greenroom.agents import Task, TaskResult
from greenroom.agents.messages import AnyMessage, BaseChatMessage, ModelClientStreamingChunkEvent
from greenroom.runtime import CancellationToken
from greenroom.state import (
    Ask,
    ConversationError,
    Journal,
    OpenTurnError,
    Status,
    Store,
    Suspended,
    snapshot_of,
    thaw,
)
from greenroom.state._internal import OpenTurn

from .._run import Boundary, Run
from .._team import BaseGroupChat, engine_of


class Conversation:
    """Opens with `async with`, which takes the conversation's lock and loads its state into `team`.

    `label` names the team in listings; by default it is the team's name. If `resumable`, a run that is
    cancelled stays `running`, as after a crash, until it is carried on or abandoned.
    """

    def __init__(
        self, team: BaseGroupChat, store: Store, id: str, *, label: str | None = None, resumable: bool = False
    ) -> None:
        if not isinstance(team, BaseGroupChat):
            raise TypeError(
                f"A conversation needs a team, not {type(team).__name__}. "
                "For one agent, use RoundRobinGroupChat([agent], max_turns=1)."
            )
        self.team, self.id = team, id
        self._engine = engine_of(team)
        self._store, self._label, self._resumable = store, label or team.name, resumable
        if not self._label.isprintable():
            raise ValueError(f"A conversation's label is printable text, not {self._label!r}")
        self._stack: AsyncExitStack | None = None
        self._opened: Journal | None = None
        self._run: _RecordedRun | None = None
        self._suspended = False

    @property
    def waiting(self) -> list[Ask]:
        """The asks that have no answer yet."""
        return self._journal.head.waiting

    @property
    def status(self) -> Status:
        """`running` also means that a run was cut off or has its answers, and `run()` will carry it on."""
        return self._journal.head.status

    @property
    def turns(self) -> int:
        """How many turns have ended, over all runs."""
        return self._journal.head.turns

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("The conversation is open already")
        if self._engine.around_load is not None:
            raise RuntimeError("The team is in another conversation, which is still open")
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        try:
            if self._run is not None:
                await self._run.relay.stop()
        finally:
            self._run = None
            if stack is not None:
                self._engine.around_load = None
                await stack.aclose()

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        """Work on `task` or, with none, carry on. The run also ends when it has to wait for a person."""
        return await self._engine.result(
            await self._prepare(task, cancellation_token, False, output_task_messages)
        )

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        """Like `run`, but yields each message once it is committed, and the result last."""
        run = await self._prepare(task, cancellation_token, True, output_task_messages)
        async with aclosing(self._engine.stream(run)) as stream:
            async for item in stream:
                yield item

    async def answer(self, ask_id: str, answer: str | bool) -> None:
        """Commit the answer to an ask. The next `run()` acts on it."""
        await (await self._ready()).answer(ask_id, answer)

    async def abandon(self) -> None:
        """Give up the open turn and its asks, so that a new task can be given. Its effects are not undone."""
        await self._make_way()
        journal = await self._ready()
        if journal.head.turn_is_open:
            await journal.abandon()
            await self._load(journal, thaw(journal.state))

    def suspend(self) -> None:
        """End the run at its next turn boundary, or when it is cancelled, with the status still `running`.

        For a shutdown: whoever opens the conversation next knows to carry on.
        """
        self._suspended = True

    @property
    def _journal(self) -> Journal:
        if self._stack is None or self._opened is None:
            raise RuntimeError("The conversation is not open: use `async with Conversation(...)`")
        return self._opened

    async def _open(self) -> None:
        async with AsyncExitStack() as stack:
            journal = await stack.enter_async_context(self._store.journal(self.id))
            await self._load(journal, journal.state)
            self._opened, self._stack = journal, stack.pop_all()
        self._engine.around_load = self._recording_load

    async def _load(self, journal: Journal, state: Mapping[str, Any]) -> None:
        if state:
            await self._restore(state)
            journal.adopt(await snapshot_of(self.team))

    async def _restore(self, state: Mapping[str, Any]) -> None:
        """Load the team, with no record of it."""
        hook, self._engine.around_load = self._engine.around_load, None
        try:
            await self.team.load_state(state)
        finally:
            self._engine.around_load = hook

    @asynccontextmanager
    async def _recording_load(self) -> AsyncIterator[None]:
        """Around the user's own `reset` or `load_state` of the team."""
        journal = await self._ready()
        self._refuse_open_turn()
        yield
        journal.catch_up(self._label, await snapshot_of(self.team))
        await journal.flush()

    async def _ready(self) -> Journal:
        """The journal. After a failure of the store, it and the team go back to what was committed."""
        if self._journal.fault is not None and self._stack is not None:
            await self._make_way()
            await self._stack.aclose()
            first = self._run.opening if self._run else None
            await self._open()
            if first and not self._journal.state:  # not even the task was committed
                await self._restore(thaw(first))
        return self._journal

    async def _make_way(self) -> None:
        if not await self._engine.make_way():
            raise ValueError("The conversation is already running.")

    def _refuse_open_turn(self) -> None:
        if self._journal.head.turn_is_open:
            raise OpenTurnError(
                f"Turn {self.turns + 1} of {self.id!r} is unfinished. "
                "Carry on with run() and no task, or abandon() it."
            )

    async def _prepare(self, task: Task, token: CancellationToken | None, streaming: bool, echo: bool) -> Run:
        messages = self._engine.read_task(task)
        await self._make_way()
        await self._ready()
        if messages:
            self._refuse_open_turn()
        self._engine.admit(messages)  # a run that is refused leaves no record
        self._suspended = False
        return _RecordedRun(self, messages, token, streaming, echo)


class _RecordedRun(Run):
    def __init__(
        self,
        chat: Conversation,
        task: list[BaseChatMessage],
        token: CancellationToken | None,
        streaming: bool,
        echo_task: bool,
    ) -> None:
        super().__init__(task, token, streaming=streaming, echo_task=echo_task)
        self._chat, self._journal = chat, chat._journal
        self._turn = OpenTurn(self._journal)
        self.opening: Mapping[str, Any] | None = None

    async def play(self, turns: Callable[[], Awaitable[str | None]]) -> TaskResult:
        chat, journal = self._chat, self._journal
        chat._run = self
        self.opening = await snapshot_of(chat.team)
        journal.catch_up(chat._label, self.opening)
        journal.begin_run()
        try:
            if not self.task:
                # A dead writer's last commit may still be on its way. This shuts it out before a step runs.
                await journal.flush()
            reason = await turns()
        except Suspended:
            self._turn.check()
            waits = dict.fromkeys(f"{ask.kind} in {ask.actor}" for ask in journal.head.waiting)
            reason = f"Waiting for {', '.join(waits)}"
            await journal.end_run("waiting", reason)
        except Exception as error:
            fault = self._turn.fault
            await journal.end_run("failed", str(fault or error))
            if fault is None or fault is error:
                raise
            raise fault from None
        except BaseException:
            if journal.fault is None and journal.head.status == "running":  # or its last turn has ended it
                status: Status = "waiting" if journal.head.waiting else "idle"
                goes_on = chat._suspended or chat._resumable
                with anyio.CancelScope(shield=True):
                    await journal.end_run("running" if goes_on else status, "Cancelled")
            raise
        else:
            if journal.head.status == "running":
                await (journal.flush() if reason is None else journal.end_run("idle", reason))
        finally:
            self._turn.closed = True
        return self.result(reason)

    async def proceed(self) -> bool:
        return await super().proceed() and not self._chat._suspended

    def scope(self) -> AbstractContextManager[None]:
        self._turn = OpenTurn(self._journal)
        return self._turn.scope()

    def chose(self, speakers: Sequence[str]) -> None:
        self._turn.check_speakers(speakers)

    def verdict(self, boundary: Boundary, stop_reason: str | None) -> str | None:
        self._turn.finish(whole=boundary == "turn")
        return stop_reason

    async def show(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            dump = message.dump()
            if earlier := self._turn.find_shown(dump):
                take_identity(message, earlier)
                return
            await self._journal.show(dump)
        self.deliver(message)

    async def commit(
        self, boundary: Boundary, messages: Sequence[AnyMessage], stop_reason: str | None
    ) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._journal.commit(
                    boundary, messages, await snapshot_of(self._chat.team), stop_reason
                )
        except BaseException as error:
            # The team is now ahead of its journal.
            self._journal.fault = self._journal.fault or ConversationError(
                f"Cannot commit the turn: {error!r}"
            )
            raise
        await super().commit(boundary, messages, stop_reason)


def take_identity(message: AnyMessage, recorded: Mapping[str, Any]) -> None:
    """Give a message that was made again the id and time that it had, wherever it is held."""
    vars(message).update(id=recorded["id"], created_at=datetime.fromisoformat(recorded["created_at"]))

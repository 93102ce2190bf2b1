"""A team whose every turn and step is committed to a store."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Self

import anyio

from greenroom.agents import Task, TaskResult
from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.runtime import CancellationToken, pack, unpack
from greenroom.state import (
    Approval,
    Ask,
    Journal,
    OpenTurnError,
    StateError,
    Status,
    Store,
    snapshot_of,
    thaw,
)
from greenroom.state._internal import in_context, load_snapshot, seconds
from greenroom.state.journal._internal import Item, checked_about, checked_labels, checked_signal

from .._stop import Stop
from .._team import BaseGroupChat, actors_of
from ._apart import kept_apart
from ._edits import boundaries_of, decide
from ._nested import CommandSteps, Stream, not_open
from ._recorded_run import CANCELLED, Options, RecordedRun
from ._redeploy import Upgrade, load_into
from ._wind_up import wind_up


class Conversation:
    """Opens with `async with`, which takes the conversation's lease and loads its state into `team`.

    `label` names the team in listings; by default it is the team's name. If `resumable`, a run that is
    cancelled stays `running`, as after a crash, until it is carried on or abandoned.
    `owner` and `context`, which is plain data, are stored with it for good. `upgrade` mends a state that
    the team can't load. An ask for approval is declined after `approval_timeout`, unless its tool has one.

    While it is open, the team's `reset` and `load_state` are committed too, and raise `OpenTurnError` if a
    turn is unfinished. Any other change to the team's state is committed when the next run starts.
    """

    _task_context: Mapping[str, Any] | None = None  # that a host's next task was sent with
    _retry: Callable[[Exception, int], float | None] | None = None

    def __init__(
        self,
        team: BaseGroupChat,
        store: Store,
        id: str,
        *,
        label: str | None = None,
        resumable: bool = False,
        owner: str | None = None,
        context: Mapping[str, Any] | None = None,
        upgrade: Upgrade | None = None,
        approval_timeout: float | timedelta | None = None,
        labels: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(team, BaseGroupChat):
            raise TypeError(
                f"A conversation needs a team, not {type(team).__name__}. "
                "For one agent, use RoundRobinGroupChat([agent], max_turns=1)."
            )
        self.team, self.id = team, id
        self._actors = actors_of(team)
        self._store, self._label, self._resumable = store, label or team.name, resumable
        if not self._label.isprintable():
            raise ValueError(f"A conversation's label is printable text, not {self._label!r}")
        self._about, self._upgrade = checked_about(owner, context), upgrade
        self._approval_timeout = seconds(approval_timeout, "approval_timeout")
        self._labels = dict(labels or {})
        checked_labels(labels)
        self._loaded: object = None  # the journal's state, as of when the team last matched it
        self._stack: AsyncExitStack | None = None
        self._opened: Journal | None = None
        self._run: RecordedRun | None = None
        self._commands = CommandSteps(id, self._actors.message_types)
        self._ended_by_edit: Stop | None = None  # which the first run has yet to report

    @property
    def waiting(self) -> list[Ask]:
        """The asks that have no answer yet."""
        return self._commands.standing.waiting

    @property
    def status(self) -> Status:
        """`running` also means that a run was cut off or has its answers, and `resume()` will carry it on."""
        return self._commands.standing.status

    @property
    def turns(self) -> int:
        """How many turns have ended, over all runs."""
        return self._commands.standing.turns

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("The conversation is open already")
        if self._actors.around_load is not None:
            raise RuntimeError("The team is in another conversation, which is still open")
        await self._open()
        try:
            await self._commands.note_opening()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack, self._commands.journal = self._stack, None, None
        try:
            if self._run is not None:
                await self._run.relay.stop()
        finally:
            at_rest = (
                self._opened and not self._opened.head.turn_is_open and not (self._run and self._run.is_ahead)
            )
            self._loaded, self._run = self._opened and at_rest and self._opened.state, None
            if stack is not None:
                self._actors.around_load = None
                await stack.aclose()

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        """Work on `task` or, with none, carry on. The run also ends when it has to wait for a person."""
        play = partial(self._play, task, cancellation_token, output_task_messages)
        return await self._commands.run(play, "run", task)

    async def resume(self, *, cancellation_token: CancellationToken | None = None) -> TaskResult:
        """Finish a run that is open: one that was cut off, failed or waits. Otherwise do nothing."""
        return await self._commands.run(partial(self._resume, cancellation_token), "resume")

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        """Like `run`, but yields each message once it is committed, and the result last."""
        play = partial(self._play_aloud, task, cancellation_token, output_task_messages)
        async with aclosing(self._commands.stream(play, "run", task)) as stream:
            async for item in stream:
                yield item

    async def answer(self, ask_id: str, answer: str | bool | Approval) -> None:
        """Commit the answer to an ask. The next `run()` acts on it."""

        async def commit(journal: Journal, mark: Mapping[str, Any]) -> None:
            await journal.answer(ask_id, answer, **mark)

        await self._commands.run(partial(self._once, commit), "answer", ask_id, answer)

    async def signal(self, name: str, value: Any = None) -> None:
        """Commit a signal for `wait_for`. One that nothing waits for yet is kept."""

        async def commit(journal: Journal, mark: Mapping[str, Any]) -> None:
            journal.catch_up(self._label, await snapshot_of(self.team))
            await journal.signal(name, checked_signal(name, value), **mark)

        await self._commands.run(partial(self._once, commit), "signal", name, value)

    async def abandon(self, reason: str | None = None) -> None:
        """Give up the open turn and its asks, so that a new task can be given.

        Its effects are not undone. Each agent keeps its calls, with what became of them. Readers of
        the journal see `reason` as the way that the run ended.
        """

        async def commit(journal: Journal, mark: Mapping[str, Any]) -> None:
            if journal.head.turn_is_open:
                await self._give_up(journal, reason, await journal.take_earlier_commands())

        await self._make_way()
        await self._commands.run(partial(self._once, commit), "abandon")

    async def _give_up(self, journal: Journal, reason: str | None, cancels: list[Item]) -> None:
        try:
            await self._load(journal, journal.state)
            kept = await wind_up(self.team, journal)
            for cancel in cancels:  # or a host would take it for a cancel of a later run
                journal.note({"kind": "request", **cancel.mark})
            await journal.abandon(kept, reason)
        finally:
            with anyio.CancelScope(shield=True):
                await self._load(journal, journal.state)

    def suspend(self) -> None:
        """End the run at its next turn boundary, or when it is cancelled, with the status still `running`.

        For a shutdown: whoever opens the conversation next knows to carry on.
        """
        if self._run is not None:
            self._run.suspended = True

    @property
    def _journal(self) -> Journal:
        if self._stack is None or self._opened is None:
            raise not_open()
        return self._opened

    async def _once(
        self, commit: Callable[[Journal, Mapping[str, Any]], Awaitable[None]], key: str | None
    ) -> TaskResult:
        journal = await self._ready()
        if key not in journal.head.requests:
            await commit(journal, {"request": [key, ""]} if key else {})
        return TaskResult.model_construct(messages=[], stop_reason=None)

    async def _resume(self, token: CancellationToken | None, key: str | None) -> TaskResult:
        await self._make_way()
        head = (await self._ready()).head
        is_at_rest = head.status == "idle" and not head.turn_is_open and not self._journal.caught_up
        if is_at_rest and key not in head.requests:
            return TaskResult(messages=[], stop_reason=head.reason)
        return await self._play(None, token, True, key)

    async def _play(
        self, task: Task, token: CancellationToken | None, echo: bool, key: str | None
    ) -> TaskResult:
        run = await self._take_up(task, token, False, echo, key)
        return run if isinstance(run, TaskResult) else await self._actors.result(run)

    async def _play_aloud(
        self, task: Task, token: CancellationToken | None, echo: bool, key: str | None
    ) -> Stream:
        run = await self._take_up(task, token, True, echo, key)
        for message in list((run if isinstance(run, TaskResult) else run.result(None)).messages):
            yield message
        if isinstance(run, TaskResult):
            yield run
            return
        async with aclosing(self._actors.stream(run)) as stream:
            async for item in stream:
                yield item

    async def _take_up(
        self, task: Task, token: CancellationToken | None, streaming: bool, echo: bool, key: str | None
    ) -> RecordedRun | TaskResult:
        """The run, with what an earlier try at it has shown, or its result if nothing is left to do."""
        messages = self._actors.read_task(task)
        await self._make_way()
        head, earlier, ended = (await self._ready()).head, list[AnyMessage](), None
        if key in head.requests:  # an earlier try at this step has begun the run
            began = int(head.requests[key or ""])
            if head.messages > began:
                earlier, messages = await self._shown_since(began + (0 if echo else len(messages))), []
            if head.status == "idle" and not (head.turn_is_open or messages) and head.ending != "cancelled":
                ended = TaskResult(messages=[], stop_reason=head.reason)
        run = ended or await self._prepare(messages, token, streaming, echo, key)
        if isinstance(run, TaskResult):
            return TaskResult.model_construct(messages=earlier or run.messages, stop_reason=run.stop_reason)
        run.follow(earlier)
        return run

    async def _shown_since(self, start: int) -> list[AnyMessage]:
        transcript = (await self._store.read(self.id)).transcript
        return self._actors.message_types.load([shown.message for shown in transcript[start:]])

    async def _open(self) -> None:
        async with AsyncExitStack() as stack:
            journal = await stack.enter_async_context(self._open_journal())
            await stack.enter_async_context(self._kept_apart(journal))
            if self._about:
                journal.describe(self._label, self._about.get("owner"), self._about.get("context"))
            if self._labels and journal.state:
                await self._store.label(self.id, self._labels)
            elif self._labels:
                journal.labels = checked_labels({k: v for k, v in self._labels.items() if v is not None})
            if journal.state and journal.state is not self._loaded:
                with in_context(*journal.head.setting):
                    await self._fit(journal, journal.state)
            if journal.head.is_edited and not journal.head.turn_record.has_begun:
                await self._follow_edits(journal)
            self._opened, self._commands.journal, self._stack = journal, journal, stack.pop_all()
        self._actors.around_load = self._recording_load

    def _open_journal(self) -> AbstractAsyncContextManager[Journal]:
        return self._store.journal(self.id)

    def _kept_apart(self, journal: Journal) -> AbstractAsyncContextManager[None]:
        return kept_apart(self.team, journal, self._about.get("owner"))

    async def _fit(self, journal: Journal, state: Mapping[str, Any]) -> None:
        self._actors.around_load = None
        if journal.lacks_classes:
            with StateError.at():
                # This names the class, unless it is no longer in the state.
                state = unpack(pack(thaw(state)))
        if await load_into(self.team, state, self._upgrade):
            await journal.upgrade(await snapshot_of(self.team))
        else:
            journal.adopt(await snapshot_of(self.team))

    async def _follow_edits(self, journal: Journal) -> None:
        """A fork is made with no team at hand, so the first that opens it decides what its edits lead to."""
        boundaries = boundaries_of(await self._store.read(self.id))
        decided = await decide(self.team, await self.team.save_state(), boundaries)
        decided.require_possible()
        await self._restore(decided.state)
        if decided.departure and not decided.stop and journal.head.status == "idle":
            journal.note_end("idle", None)  # the reason for which the run had ended holds no more
        await journal.commit("load", [], await snapshot_of(self.team), decided.stop)
        self._ended_by_edit = decided.stop

    async def _load(self, journal: Journal, state: Mapping[str, Any]) -> None:
        if state:
            await self._restore(state)
            journal.adopt(await snapshot_of(self.team))

    async def _restore(self, state: Mapping[str, Any]) -> None:
        """Load the team, with no record of it."""
        hook, self._actors.around_load = self._actors.around_load, None
        try:
            await load_snapshot(self.team, state)
        finally:
            self._actors.around_load = hook

    @asynccontextmanager
    async def _recording_load(self) -> AsyncIterator[None]:
        """Around the user's own `reset` or `load_state` of the team."""
        journal = await self._ready()
        self._refuse_open_turn()
        yield
        journal.catch_up(self._label, await snapshot_of(self.team))
        await journal.flush()

    async def _ready(self) -> Journal:
        """The journal. After a failure of the store, it is opened again, with what the store was missing."""
        if self._journal.fault is not None and self._stack is not None:
            await self._make_way()
            await self._store._try_again(self._journal)
            await self._stack.aclose()
            first = self._run.opening if self._run else None
            await self._open()
            if first and not self._journal.state:  # not even the task was committed
                await self._restore(first)
        return self._journal

    async def _make_way(self) -> None:
        if not await self._actors.make_way():
            raise ValueError("The conversation is already running.")

    def _refuse_open_turn(self) -> None:
        if self._journal.head.turn_is_open:
            raise OpenTurnError(
                f"Turn {self._journal.head.turns + 1} of {self.id!r} is unfinished. "
                "Carry on with resume(), or abandon() it."
            )

    async def _prepare(
        self,
        messages: list[BaseChatMessage],
        token: CancellationToken | None,
        streaming: bool,
        echo: bool,
        key: str | None,
    ) -> RecordedRun | TaskResult:
        journal = self._journal
        caught_up, journal.caught_up = journal.caught_up, False
        ending, self._ended_by_edit = self._ended_by_edit, None
        if cancels := await journal.take_earlier_commands():
            await self._give_up(journal, CANCELLED, cancels)
            if not messages:
                return TaskResult(messages=[], stop_reason=CANCELLED)
        journal.expire()
        if messages:
            self._refuse_open_turn()
        elif ending and journal.head.status == "idle" and not journal.head.turn_is_open:
            return TaskResult(messages=[], stop_reason=ending.reason)
        elif caught_up and journal.head.status == "idle" and not journal.head.turn_is_open:
            return await self._late_result()
        if self._run is not None and (journal.head.turn_is_open or self._run.is_ahead):
            await self._load(journal, journal.state)  # the turn starts again as in a new process
        self._actors.admit(messages)  # a run that is refused leaves no record
        options = Options(
            self._label,
            self._resumable,
            self._store._suspects,
            self._on_start,
            self._approval_timeout,
            self._retry,
            self._task_context,
        )
        run = RecordedRun(self.team, journal, options, messages, token, streaming=streaming, echo_task=echo)
        if key is not None:
            run.mark = {"request": [key, journal.head.requests.get(key, str(journal.head.messages))]}
        return run

    def _on_start(self, run: RecordedRun) -> None:
        self._run = run

    async def _late_result(self) -> TaskResult:
        """Of a run whose last commit had to wait for the store."""
        recording = await self._store.read(self.id)
        last = [shown.message for shown in recording.transcript if shown.turn == recording.turns]
        return TaskResult(messages=self._actors.message_types.load(last), stop_reason=recording.reason)

"""A run whose messages, steps and boundaries go into a journal."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import anyio

from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage, BaseChatMessage, ModelClientStreamingChunkEvent
from greenroom.runtime import CancellationToken
from greenroom.runtime._internal import cancel_scope, watch_cancellation
from greenroom.runtime.durable._internal import Crashes, Suspects
from greenroom.state import ConversationError, Journal, Status, Suspended, snapshot_of
from greenroom.state._internal import in_context
from greenroom.state.journal._internal import OpenTurn

from .._errors import AgentError
from .._run import NO_SCOPE, Boundary, Choice, Run
from .._stop import Stop
from .._team import BaseGroupChat

CANCELLED = "Cancelled"


@dataclass(frozen=True, slots=True)
class Options:
    label: str
    resumable: bool
    suspects: Suspects
    on_start: Callable[["RecordedRun"], None]
    approval_timeout: float | None
    retry: Callable[[Exception, int], float | None] | None
    """Given a run's error and how often it has been tried again, the seconds until the next try, if any."""
    context: Mapping[str, Any] | None
    """The one that the run's task was sent with."""


class RecordedRun(Run):
    resumes = True
    _before: tuple[int, tuple[Status, str | None, str | None]]  # the journal's messages and status

    def __init__(
        self,
        team: BaseGroupChat,
        journal: Journal,
        options: Options,
        task: list[BaseChatMessage],
        token: CancellationToken | None,
        *,
        streaming: bool,
        echo_task: bool,
    ) -> None:
        super().__init__(task, token, streaming=streaming, echo_task=echo_task)
        self._team, self._journal, self._options = team, journal, options
        self._turn = OpenTurn(journal)
        self._began_stopped = False  # of the open turn
        self._is_unwinding: Callable[[], bool] = bool  # of the manager's handler
        self.opening: Mapping[str, Any] | None = None
        """The team as the run found it, until the first commit."""
        self.mark: Mapping[str, Any] = {}
        """More fields for the record of its start."""
        self.suspended = False
        self.is_ahead = False
        """Whether the team has passed a boundary that the journal could not take."""

    def follow(self, earlier: Sequence[AnyMessage]) -> None:
        """Its result begins with what an earlier try at the same run has shown."""
        self._shown += earlier

    async def play(self, turns: Callable[[], Awaitable[str | None]]) -> TaskResult:
        self._options.on_start(self)
        journal = self._journal
        self.opening = await snapshot_of(self._team)
        journal.catch_up(self._options.label, self.opening)
        await self._stop_if_deadly()
        try:
            head = journal.head
            self._before = head.messages, (head.status, head.reason, head.ending)
            journal.begin_run(**self.mark)
            context = head.context_for(self._options.context) if self.task else head.setting.context
            with in_context(context, head.is_hosted):
                return self.result(await self._play(turns))
        finally:
            self._turn.recorder.closed = True
            self._turn.let_go()
            self._is_unwinding = bool  # it leads back here
            self._options.suspects.end_turn(self._journal.id)

    async def _stop_if_deadly(self) -> None:
        journal = self._journal
        if (deaths := journal.head.earlier_deaths) >= Crashes.FATAL:
            raise await journal.end_as_deadly(deaths)
        await self._options.suspects.wait_for_turn(journal.id, deaths)

    async def _play(self, turns: Callable[[], Awaitable[str | None]]) -> str | None:
        journal = self._journal
        try:
            if not self.task:
                await journal.flush()  # so that the run is counted, should it kill its process
            reason = await self._take(turns)
        except Suspended as wait:
            if self._turn.recorder.fault is not None:
                await self._fail(self._turn.recorder.fault)
            self._turn.recorder.give_up(wait)
            waits = dict.fromkeys(f"{ask.kind} in {ask.actor}" for ask in journal.head.waiting)
            await journal.end_run("waiting", reason := f"Waiting for {', '.join(waits)}")
        except BaseException as error:
            if self.task and journal.head.messages == self._before[0] and journal.fault is None:
                await self._leave_as_it_was(error)
            elif isinstance(error, Exception):
                await self._fail(error)
            elif journal.fault is None and journal.head.status == "running":  # or its last turn has ended it
                self._turn.recorder.give_up(error)
                status: Status = "waiting" if journal.head.waiting else "idle"
                goes_on = self.suspended or self._options.resumable
                with anyio.CancelScope(shield=True), suppress(ConversationError):
                    await journal.end_run("running" if goes_on else status, CANCELLED, "cancelled")
            raise
        else:
            if journal.head.status == "running":
                await journal.end_run("running" if reason is None else "idle", reason)
        return reason

    async def _leave_as_it_was(self, error: BaseException) -> None:
        """The task is not committed. If the run stayed open, to resume it would be a round with no task."""
        self._turn.recorder.give_up(error)
        with anyio.CancelScope(shield=True), suppress(ConversationError):
            if self._journal.head.turn_record.has_begun:
                self._journal.note({"kind": "abandon", "at": time.time()})
            await self._journal.end_run(*self._before[1])

    async def _take(self, turns: Callable[[], Awaitable[str | None]]) -> str | None:
        try:
            return await turns()
        except Suspended:
            if not self.external_stop.is_cancelled() or self._turn.recorder.fault is not None:
                raise
        # An agent that began to wait before the stop has kept no calls. It does when it takes the turn again.
        self.task = []
        return await turns()

    @property
    def gives_up_waiting(self) -> bool:
        return super().gives_up_waiting and (self._began_stopped or not self._journal.head.waiting)

    async def _fail(self, error: Exception) -> None:
        journal, fault = self._journal, self._turn.recorder.fault or error
        if journal.fault is None or journal.is_behind:
            self._turn.recorder.give_up(error)
        if journal.is_behind and journal.head.status == "running":
            journal.note_end("running", None)  # it did not die
        journal.check()
        cause = fault.__cause__ if isinstance(fault, AgentError) and fault.__cause__ else fault
        delay = self._options.retry and self._options.retry(fault, journal.head.retries)
        why = str(fault), type(cause).__name__
        agent = fault.agent if isinstance(fault, AgentError) else None
        if delay is None:
            journal.note_end("failed", *why, agent=agent)
        else:
            journal.note_end("retrying", *why, agent=agent, retry_at=journal.now() + delay)
        await journal.flush()
        raise fault

    async def proceed(self) -> bool:
        return await super().proceed() and not self.suspended

    def scope(self) -> AbstractContextManager[None]:
        self._began_stopped = self.external_stop.is_cancelled()
        self._is_unwinding = watch_cancellation()
        self._turn.let_go()
        self._turn = OpenTurn(self._journal, self._is_cancelled)
        self._turn.approval_timeout = self._options.approval_timeout
        return self._turn.scope()

    def _is_cancelled(self) -> bool:
        return self._is_unwinding() or self.token.is_cancelled()

    def chosen(self) -> Choice:
        return Choice(self._turn.turn_record.speakers, self._turn.choose_speakers)

    def verdict(self, boundary: Boundary, stop: Stop | None) -> Stop | None:
        self._turn.recorder.finish(whole=boundary == "turn")
        return stop

    async def show(self, message: AnyMessage) -> None:
        if not isinstance(message, ModelClientStreamingChunkEvent):
            dump = message.dump()
            if earlier := self._turn.find_shown(dump):
                take_identity(message, earlier)
                return
            await self._journal.show(dump)
        elif self._turn.recorder.repeats_chunks():
            return
        self.deliver(message)

    async def commit(self, boundary: Boundary, messages: Sequence[AnyMessage], stop: Stop | None) -> None:
        after_commit = self._turn.recorder.after_commit if boundary != "stop" else ()
        # The next turn need not wait for the disk unless someone is told of this one. A run's first commit
        # is waited for too: it holds the task, or shows that a crash from here on is not the last one again.
        wait = bool(stop or self.on_message or after_commit or self.opening is not None)
        self.is_ahead = True
        with cancel_scope(shield=True) if wait else NO_SCOPE:
            snapshot = await snapshot_of(self._team)
            await self._journal.commit(boundary, messages, snapshot, stop, self._options.context, wait=wait)
        self.is_ahead, self.opening = False, None
        for start in after_commit:
            start()
        await super().commit(boundary, messages, stop)
        if boundary == "turn" and wait:
            self._options.suspects.end_turn(self._journal.id)

    async def until_stored(self) -> None:
        await self._journal.until_stored()


def take_identity(message: AnyMessage, recorded: Mapping[str, Any]) -> None:
    """Give a message that was made again the id and time that it had, wherever it is held."""
    vars(message).update(id=recorded["id"], created_at=datetime.fromisoformat(recorded["created_at"]))

"""The actor that owns a team's thread and gives out its turns."""

from collections.abc import Awaitable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import anyio

from greenroom.agents import run_parallel
from greenroom.agents._internal import metering, open_ended_wait, waits_end_with
from greenroom.agents.messages import AnyMessage, BaseChatMessage, SelectSpeakerEvent, StopMessage
from greenroom.agents.models import RequestUsage
from greenroom.runtime import (
    AgentId,
    BaseAgent,
    MessageContext,
    RuntimeStoppedError,
    TopicId,
)
from greenroom.runtime._internal import outside_turn
from greenroom.state import (
    History,
    Scope,
    Snapshot,
    Snapshotted,
    StateError,
    Suspended,
    thaw,
)
from greenroom.state._internal import as_first_read, report_replies

from ._errors import SpeakerError, attribute_errors
from ._message_types import MessageTypes
from ._messages import Committed, Contribution, Restart, Rollback, Start, TakeTurn
from ._policy import Floor, SpeakerPolicy
from ._progress import Progress
from ._run import NO_SCOPE, Boundary, Run
from ._stop import EXTERNAL_STOP, Stop


class Manager(Snapshotted, BaseAgent):
    """A turn is chosen, spoken and judged first, and committed last. One that fails leaves no trace."""

    max_concurrency = None
    _joins_turn = True

    def __init__(
        self,
        policy: SpeakerPolicy[Any],
        progress: Progress,
        message_types: MessageTypes,
        members: Mapping[str, AgentId],
        unheard: Sequence[list[Committed]],
        topic: TopicId,
        emits_events: bool,
    ) -> None:
        super().__init__("The manager of a team")
        self._policy, self._progress, self._message_types = policy, progress, message_types
        self._members, self._topic, self._emits_events = members, topic, emits_events
        self._thread: list[AnyMessage] = []
        self._committed: dict[str, Any] | None = None  # the policy and progress at the last boundary
        self._wake: anyio.Event | None = None
        self._paused = False
        self._unheard = unheard  # by each member
        self.between_commits = anyio.Lock(fast_acquire=True)
        """Hold this to see every actor at the same boundary."""

    @property
    def name(self) -> str:
        """The source of its own messages."""
        return self._policy.manager_name

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if self._wake is not None:
            self._wake.set()

    def admit(self, task: Sequence[BaseChatMessage]) -> None:
        self._policy.admit(task, self._thread)

    async def snapshot(self) -> Snapshot:
        return {**(self._committed or await self._take()), "message_thread": History(self._thread)}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._policy.state.read(state, "message_thread")
        with StateError.at("message_thread"):
            thread = self._message_types.load(state["message_thread"])
        await self._restore(state)
        self._policy.validate()
        self._policy.recover(thread)
        self._thread = thread

    async def reset(self) -> None:
        self._thread = []
        self._policy._load(self._policy._initial)
        await self._progress.reset()

    async def on_message_impl(self, message: Start, ctx: MessageContext) -> str | None:
        run = message.run
        if self._progress.spent:
            return "The group chat has already terminated."
        self.admit(run.task)
        self._committed = await self._take()
        try:
            await self._tell_all(Rollback(running=True))
            with waits_end_with(run.external_stop):
                return await self._play(run)
        except BaseException:
            with anyio.CancelScope(shield=True):
                with outside_turn():  # if the run is tried again, any request to stop is on its record
                    await self._progress.reset()
                await self._restore(thaw(self._committed))
            raise
        finally:
            try:
                # If the runtime has stopped, the team has its containers recover.
                with anyio.CancelScope(shield=True), suppress(RuntimeStoppedError):
                    await self._tell_all(Rollback(running=False))
            finally:
                self._committed = None

    async def _play(self, run: Run) -> str | None:
        is_retry = self._is_retry(run.task)
        self._progress.begin(run.external_stop)
        if run.task and (self._progress.unfinished or self._progress.turn) and not is_retry:
            await self._progress.reset()
            self._progress.begin(run.external_stop)
        stop = None
        if is_retry:
            await Run.commit(run, "task", self._thread[-len(run.task) :], None)
        elif run.task:
            stop = await self._take_task(run)
        while stop is None and await run.proceed():
            if self._paused:
                await self._wait_while_paused(run)
            elif as_first_read(f"cut short at {self._progress.turn}", False, unless=False):
                raise Suspended
            with run.scope():
                stop = await self._turn(run)
        return None if stop is None else stop.reason

    async def _take_task(self, run: Run) -> Stop | None:
        task = [Contribution(None, run.task, run.task, run.task)]
        with run.scope():
            return await self._commit(run, "task", task, await self.judge(task))

    def _is_retry(self, task: Sequence[BaseChatMessage]) -> bool:
        """Whether this is the task of a run that failed before its first turn. The thread has it already."""
        if not task or not self._progress.unfinished or self._progress.turn:
            return False
        return list(map(_gist, self._thread[-len(task) :])) == list(map(_gist, task))

    async def _wait_while_paused(self, run: Run) -> None:
        try:
            with open_ended_wait(run.token):
                while self._paused:
                    self._wake = anyio.Event()
                    await self._wake.wait()
        except Suspended:
            if not run.external_stop.is_cancelled():
                as_first_read(f"cut short at {self._progress.turn}", True)
                raise  # it is a team around this one that is to stop
        finally:
            self._wake = None
        self._progress.begin(run.external_stop)  # the pause does not count toward a timeout

    async def _turn(self, run: Run) -> Stop | None:
        earlier, settle = run.chosen()
        # A turn that has begun goes on.
        if not self._progress.begin_turn(is_stopped=not earlier and run.external_stop.is_cancelled()):
            return await self._commit(run, "stop", [], EXTERNAL_STOP)
        floor = Floor(self._thread, run.token, run.show, earlier)
        calls: Sequence[RequestUsage] = ()
        if self._progress.counts_usage:
            with metering() as calls:
                speakers = await self._select(run, floor)
        else:
            speakers = await self._select(run, floor)
        kept, restart = floor.said[floor.restarted_at :], floor.restarted_at is not None
        if isinstance(speakers, StopMessage):
            last_words = [Contribution(None, kept, kept, floor.said)]
            return await self._commit(run, "stop", last_words, Stop("policy", speakers.content), restart)
        # Keep what the policy did: a turn that then fails is not chosen for twice.
        if floor.said or restart:
            for message in floor.said:
                await run.show(message)
            await self._publish([Contribution(None, kept, kept)], restart)
        elif self._committed is not None:
            self._committed |= self._policy._save()
        try:
            speakers = settle(speakers)
            del floor, kept, settle  # the wait may be long, and many teams may be waiting
            if self._emits_events:
                await run.show(SelectSpeakerEvent(content=list(speakers), source=self._policy.manager_name))
            if len(speakers) == 1:
                contributions = [await self._send(self._turn_of(run, speakers[0]), speakers[0])]
            else:
                contributions = await self._hear_all(run, speakers)
        except Suspended:
            if not run.gives_up_waiting:
                raise
            await self._tell_all(Rollback(running=True))
            return await self._commit(run, "stop", [], EXTERNAL_STOP)
        return await self._commit(run, "turn", contributions, await self.judge(contributions, calls))

    async def _hear_all(self, run: Run, speakers: Sequence[str]) -> list[Contribution]:
        # Scopes are made first, so that none takes another's steps for ones that were passed by.
        turns = [partial(self._send, self._turn_of(run, name), name) for name in speakers]
        return await run_parallel([(nullcontext(), turn) for turn in turns])

    def _turn_of(self, run: Run, name: str) -> TakeTurn:
        return TakeTurn(run, Scope.current() and Scope.child(name), self._progress.counts_usage)

    def _send(self, message: TakeTurn | Rollback | Restart, name: str) -> Awaitable[Any]:
        return self._runtime.send_message(message, self._members[name], sender=self._id)

    async def _select(self, run: Run, floor: Floor) -> Sequence[str] | StopMessage:
        if floor.chosen and (gone := set(floor.chosen) - self._members.keys()):
            raise SpeakerError(f"This turn is {min(gone)}'s, who is no longer in the team")
        scope = Scope.current() and Scope.child(self.name)
        try:
            with scope or NO_SCOPE:
                choice = await run.select(self._policy, floor)
        except BaseException:
            with attribute_errors(self.name):
                raise
        # The policy need not take the steps that led to an earlier choice again.
        if floor.chosen and scope and scope.recorder:
            report_replies(scope.recorder.pass_by(scope.key))  # a budget still counts them
        choice = floor.chosen or choice
        if not isinstance(choice, StopMessage) and not 0 < len(choice) == len(self._members.keys() & choice):
            raise SpeakerError(f"The next speakers must be among {list(self._members)}, not {choice!r}")
        if floor.said:
            self._message_types.check(floor.said)
        if floor.restarted_at is not None:
            await self._tell_all(Restart(run))
        return choice

    async def judge(
        self, contributions: Sequence[Contribution], own: Sequence[RequestUsage] = ()
    ) -> Stop | None:
        """Have the policy and the termination condition learn of a task or a turn. A stop ends the run."""
        is_task = contributions[0].speaker is None
        messages: list[AnyMessage] = []
        try:
            for contribution in contributions:
                self._policy.observe(contribution.speaker, contribution.thread)
                messages += contribution.thread
            reason = self._policy.conclude()
            stop = None if reason is None else Stop("policy", reason)
            if is_task and not self._policy.task_can_terminate:
                self._progress.unfinished = True
            elif stop is None:
                if self._progress.counts_usage and not Scope.lacks("hidden usage"):
                    self._progress.spend(
                        [*own, *(call for each in contributions for call in each.unreported)]
                    )
                stop = await self._progress.advance(messages, 0 if is_task else 1)
        except BaseException:
            with attribute_errors(self.name):
                raise
        return stop

    async def could_choose(self, speakers: Sequence[str], thread: Sequence[AnyMessage]) -> bool:
        """Take up a turn from the past, before it is judged again. With no speakers, it is a task."""
        if not speakers:
            await self.end_run()
            return True
        with attribute_errors(self.name):
            return await self._policy.could_choose(speakers, thread)

    async def end_run(self) -> None:
        """The turn count and the termination condition start again."""
        await self._progress.reset()

    async def _commit(
        self,
        run: Run,
        boundary: Boundary,
        contributions: Sequence[Contribution],
        stop: Stop | None,
        restart: bool = False,
    ) -> Stop | None:
        stop = run.verdict(boundary, stop)
        if stop is not None:
            await self._progress.reset()
        await self._publish(contributions, restart)
        unshown: list[AnyMessage] = []
        for contribution in contributions:
            unshown += contribution.unshown
        await run.commit(boundary, unshown, stop)
        return stop

    async def _publish(self, contributions: Sequence[Contribution], restart: bool) -> None:
        committed, commit = await self._take(), Committed(contributions)
        with outside_turn():  # it is no effect
            await self._runtime.publish_message(commit, self._topic, sender=self._id)
        if self.between_commits.locked():
            async with self.between_commits:
                pass  # nothing below awaits, so whoever takes the lock next sees all of it
        for commits in self._unheard:
            commits.append(commit)
        self._committed = committed
        if restart:
            self._thread = []
        for contribution in contributions:
            self._thread += contribution.thread

    async def _tell_all(self, message: Rollback | Restart) -> None:
        for name in self._members:
            await self._send(message, name)

    async def _take(self) -> dict[str, Any]:
        return self._policy._save() | await self._progress.snapshot()

    async def _restore(self, state: Mapping[str, Any]) -> None:
        self._policy._load(state)
        await self._progress.load(state.get("current_turn", 0), thaw(state.get("termination")))


def _gist(message: AnyMessage) -> Mapping[str, Any]:
    return {**message.dump(), "id": None, "created_at": None}

"""A team's actors on their runtime. The team, its conversation and a replay all drive them from here."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, cast
from uuid import uuid4

import anyio

from greenroom.agents import ChatAgent, Task, TaskResult, Team, task_messages
from greenroom.agents._internal import CallNote
from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.runtime import AgentId, CancellationToken, LocalRuntime, TopicId, TypeSubscription, detach
from greenroom.runtime._internal import cancel_scope
from greenroom.state import Scope, Snapshot, StateError, TeamParts

from ._container import Container
from ._manager import Manager
from ._message_types import MessageTypes
from ._messages import Start
from ._policy import SpeakerPolicy
from ._progress import Progress
from ._run import Run

Participant = ChatAgent | Team

# The tokens of the runs that the current code is part of. It must not wait for their end.
_within: ContextVar[tuple[CancellationToken, ...]] = ContextVar("within_runs", default=())


class TeamActors:
    """Runs one `Run` at a time on a manager and its containers."""

    _is_registered = False

    def __init__(
        self,
        participants: Sequence[Participant],
        inner: Sequence["TeamActors"],
        policy: SpeakerPolicy[Any],
        progress: Progress,
        message_types: MessageTypes,
        runtime: LocalRuntime | None,
        emits_events: bool,
    ) -> None:
        self.message_types = message_types
        self.around_load: Callable[[], AbstractAsyncContextManager[None]] | None = None
        """Entered around each reset and load, by the conversation that has the team open."""
        self.after_close: Callable[[], Awaitable[None]] | None = None
        """Ends what the team's factory has started."""
        self._participants = participants
        self._inner = inner
        # A load replaces the team's id, which is only a label. The actors' key is this team's alone.
        self._team_id = key = str(uuid4())
        self._topic = TopicId(f"greenroom.team.{key}", key)
        self._ids = {each.name: AgentId(f"participant{n}.{key}", key) for n, each in enumerate(participants)}
        self._containers = {each.name: Container(each, message_types) for each in participants}
        unheard = [container.commits for container in self._containers.values()]
        self._manager = Manager(
            policy, progress, message_types, self._ids, unheard, self._topic, emits_events
        )
        self._given_runtime = runtime
        self._runtime: LocalRuntime | None = None
        self._run: Run | None = None
        self._reader: int | None = None
        self._changing = self._closed = False

    @property
    def has_started(self) -> bool:
        return self._runtime is not None

    @property
    def manager(self) -> Manager:
        return self._manager

    def pause(self, paused: bool) -> None:
        self._manager.pause(paused)

    def admit(self, task: Sequence[BaseChatMessage]) -> None:
        """Raise if the team's policy would refuse a run with this task."""
        self._manager.admit(task)

    def remind(self, name: str, calls: Sequence[CallNote]) -> None:
        """Tell a participant whose turn was abandoned what it did, with `calls` that it has no trace of."""
        self._containers[name].remind(calls)

    async def reset(self) -> None:
        async with self._at_rest("reset"):
            self._manager.pause(False)
            await self._manager.reset()
            for container in self._containers.values():
                await container.reset()

    async def snapshot(self) -> Snapshot:
        await self._attach()
        async with self._manager.between_commits:
            states = {name: await container.snapshot() for name, container in self._containers.items()}
            return TeamParts(self._team_id, await self._manager.snapshot(), states).by_id()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        async with self._at_rest("loaded"):
            parts = TeamParts.split(state)
            _check_same(self._containers.keys(), parts.participants.keys())
            before = await self.snapshot()
            async with self._manager.between_commits:
                try:
                    await self._load(parts)
                except BaseException:
                    with anyio.CancelScope(shield=True):
                        await self._load(TeamParts.split(before))
                    raise
                self._team_id = parts.team_id or self._team_id

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._run is not None and self._run.token in _within.get():
            detach(self._close)
        else:
            await self._close()

    async def _close(self) -> None:
        if self._run is not None:
            await self._run.relay.stop()
        self._release()
        try:
            for each in self._participants:
                await each.close()
        finally:
            after_close, self.after_close = self.after_close, None  # it refers to the team, and so to this
            if after_close is not None:
                await after_close()

    def read_task(self, task: Task) -> list[BaseChatMessage]:
        messages = task_messages(task)
        if task is not None and not messages:
            raise ValueError("Task list cannot be empty.")
        self.message_types.check(messages)
        return messages

    async def result(self, run: Run) -> TaskResult:
        work = await self._begin(run)
        try:
            return cast(TaskResult, await run.relay.result(work))
        finally:
            self._forget(run)

    async def stream(self, run: Run) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        work = await self._begin(run)
        try:
            async with aclosing(run.relay.stream(work)) as stream:
                async for item in stream:
                    yield item
        finally:
            self._forget(run)

    async def _begin(self, run: Run) -> Callable[[], Awaitable[TaskResult]]:
        runtime = await self._attach()
        if not await self.make_way():
            raise ValueError("The team is already running, it cannot run again until it is stopped.")
        self._run, self._reader = run, anyio.get_current_task().id if run.streaming else None
        return partial(run.play, partial(self._turns, runtime, run))

    def _forget(self, run: Run) -> None:
        if self._run is run and run.relay.ended:
            self._run = None

    async def _turns(self, runtime: LocalRuntime, run: Run) -> str | None:
        _within.set((*_within.get(), run.token))  # this task is the run's own
        with Scope.team_run(run.token.cancel):
            try:
                return cast("str | None", await runtime.send_message(Start(run), self._manager.id))
            finally:
                with cancel_scope(shield=True):
                    for container in self._containers.values():
                        await container.recover()

    async def make_way(self) -> bool:
        """Whether the team is free, after stopping a run that is cancelled or that this task has left."""
        if self._closed:
            raise RuntimeError("The team is closed.")
        while (run := self._run) is not None and not run.relay.ended:
            is_left = run.token.is_cancelled() or self._reader == anyio.get_current_task().id
            if not is_left or run.token in _within.get():
                return False
            await run.relay.stop()
        return not self._changing

    @asynccontextmanager
    async def _at_rest(self, verb: str) -> AsyncIterator[None]:
        await self._attach()
        if not await self.make_way():
            raise RuntimeError(f"The team cannot be {verb} while it is running.")
        async with (self.around_load or nullcontext)():
            self._changing = True
            try:
                yield
            finally:
                self._changing = False

    async def _load(self, parts: TeamParts) -> None:
        with StateError.at("agent_states", parts.key(parts.manager_name)):
            await self._manager.load_state(parts.manager)
        for name, container in self._containers.items():
            with StateError.at("agent_states", parts.key(name)):
                await container.load_state(parts.participants[name])

    async def _attach(self) -> LocalRuntime:
        """Put the actors on the runtime, the first time that they are needed."""
        if self._runtime is None:
            runtime = self._runtime = self._given_runtime or LocalRuntime()
            key = self._topic.source
            self._is_registered = True
            await runtime.register_agent_instance(self._manager, AgentId(f"manager.{key}", key))
            for name, id in self._ids.items():
                await runtime.register_agent_instance(self._containers[name], id)
                await runtime.add_subscription(TypeSubscription(self._topic.type, id.type))
            for actors in self._inner:
                await actors._attach()
            if self._given_runtime is None:
                runtime.start()
        return self._runtime

    def _release(self) -> None:
        """Take the actors off the runtime. This is safe at any moment, and on any thread."""
        if self._is_registered and (runtime := self._runtime) is not None:
            self._is_registered = False
            runtime.unregister(f"manager.{self._topic.source}")
            for id in self._ids.values():
                runtime.unregister(id.type)
            if self._given_runtime is None:
                runtime._dissolve()

    __del__ = _release


def _check_same(ours: Set[str], saved: Set[str]) -> None:
    sides = {"team": ours - saved, "state": saved - ours}
    if problems := [f"only the {side} has {sorted(names)}" for side, names in sides.items() if names]:
        raise StateError(f"participants differ: {'; '.join(problems)}")

"""A team as its user sees it: a handle on a manager and its containers."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Self, TypedDict, cast
from uuid import uuid4

import anyio

from greenroom.agents import ChatAgent, Task, TaskResult, Team, task_messages
from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.runtime import AgentId, CancellationToken, LocalRuntime, TopicId, TypeSubscription, detach
from greenroom.state import Snapshot, Snapshotted, StateError, TeamParts, thaw

from ._catalog import Catalog
from ._container import Container
from ._mail import Report, Start
from ._manager import Manager
from ._policy import SpeakerPolicy
from ._progress import Progress
from ._run import Run
from .conditions import TerminationCondition

Participant = ChatAgent | Team

# The tokens of the runs that the current code is part of. It must not wait for their end.
_within: ContextVar[tuple[CancellationToken, ...]] = ContextVar("within_runs", default=())


class TeamOptions(TypedDict, total=False):
    """The keyword arguments that every kind of team takes."""

    name: str | None
    description: str | None
    termination_condition: TerminationCondition | None
    max_turns: int | None
    runtime: LocalRuntime | None
    custom_message_types: Sequence[type[AnyMessage]] | None
    emit_team_events: bool


class BaseGroupChat(Snapshotted, Team):
    """Participants that take turns as `policy` says, on a private runtime unless `runtime` is given.

    After an error or a cancellation the team stands at its last whole turn, and `run()` carries on.
    """

    def __init__(
        self,
        participants: Sequence[Participant],
        policy: SpeakerPolicy[Any],
        *,
        name: str | None = None,
        description: str | None = None,
        termination_condition: TerminationCondition | None = None,
        max_turns: int | None = None,
        runtime: LocalRuntime | None = None,
        custom_message_types: Sequence[type[AnyMessage]] | None = None,
        emit_team_events: bool = False,
    ) -> None:
        _check(participants)
        self._name, self._description = name or type(self).__name__, description or "A team of agents."
        self._participants = list(participants)
        produced = [kind for each in participants for kind in each.produced_message_types]
        self._catalog = Catalog([*(custom_message_types or ()), *produced])
        # A load replaces the team's id, which is only a label. The actors' key is this team's alone.
        self._team_id = key = str(uuid4())
        self._topic = TopicId(f"group.{key}", key)
        self._ids = {each.name: AgentId(f"participant{n}.{key}", key) for n, each in enumerate(participants)}
        self._containers = {each.name: Container(each, self._catalog) for each in participants}
        progress = Progress(termination_condition, max_turns, self._catalog)
        self._manager = Manager(policy, progress, self._catalog, self._ids, self._topic, emit_team_events)
        self._given_runtime = runtime
        self._runtime: LocalRuntime | None = None
        self._run: Run | None = None
        self._reader: int | None = None
        self._changing = self._closed = False
        self._witness: Callable[[], AbstractAsyncContextManager[None]] | None = None  # of resets and loads

    @property
    def name(self) -> str:
        return self._name

    @property
    def description(self) -> str:
        return self._description

    @property
    def produced_message_types(self) -> Sequence[type[AnyMessage]]:
        return self._catalog.custom

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        run = Run(self._task(task), cancellation_token, streaming=False, echo_task=output_task_messages)
        return await self._result(run)

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        """A reader that stops reading holds the team between turns. Closing the stream stops the team."""
        run = Run(self._task(task), cancellation_token, streaming=True, echo_task=output_task_messages)
        async with aclosing(self._stream(run)) as stream:
            async for item in stream:
                yield item

    async def reset(self) -> None:
        """Forget everything that was said."""
        async with self._at_rest("reset"):
            self._manager.pause(False)
            await self._manager.reset()
            for container in self._containers.values():
                await container.reset()

    async def pause(self) -> None:
        """Hold the team at the next turn boundary, and tell each participant now."""
        self._require_started("paused")
        self._manager.pause(True)
        for each in self._participants:
            await (each.pause() if isinstance(each, Team) else each.on_pause(CancellationToken()))

    async def resume(self) -> None:
        self._require_started("resumed")
        for each in self._participants:
            await (each.resume() if isinstance(each, Team) else each.on_resume(CancellationToken()))
        self._manager.pause(False)

    async def snapshot(self) -> Snapshot:
        runtime, manager = await self._attach(), self._manager
        async with manager.between_commits:
            states = {}
            for name, container in self._containers.items():
                if manager.running and container.news_heard < len(manager.news):  # queue behind the rest
                    states[name] = await runtime.send_message(Report(), container.id, sender=manager.id)
                else:
                    states[name] = await container.snapshot()
            return TeamParts(self._team_id, await manager.snapshot(), states).by_id()

    async def save_state(self, *, keys: Literal["id", "name"] = "id") -> Mapping[str, Any]:
        """The `TeamState` at the last turn boundary, as JSON data. AutoGen loads it with `keys="name"`."""
        if keys not in ("id", "name"):
            raise ValueError(f'keys must be "id" or "name", not {keys!r}')
        state: Mapping[str, Any] = thaw(await self.snapshot())
        return state if keys == "id" else TeamParts.split(state).by_name()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Replace all history with a saved state. If any of it is bad, raise `StateError` instead."""
        async with self._at_rest("loaded"):
            parts = TeamParts.split(state)
            _check_same(self._containers.keys(), parts.participants.keys())
            before = await self.snapshot()
            async with self._manager.between_commits:
                try:
                    await self._load(parts)
                except BaseException:
                    with anyio.CancelScope(shield=True):
                        await self._load(TeamParts.split(thaw(before)))
                    raise
                self._team_id = parts.team_id or self._team_id

    async def close(self) -> None:
        """Stop any run, close the participants and free the actors. The state can still be saved."""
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
        if self._runtime is not None:
            self._release()
        for each in self._participants:
            await each.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.close()

    def _task(self, task: Task) -> list[BaseChatMessage]:
        messages = task_messages(task)
        if task is not None and not messages:
            raise ValueError("Task list cannot be empty.")
        self._catalog.check(messages)
        return messages

    async def _result(self, run: Run) -> TaskResult:
        [result] = [item async for item in self._stream(run)]
        assert isinstance(result, TaskResult)
        return result

    async def _stream(self, run: Run) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        runtime = await self._attach()
        if not await self._make_way():
            raise ValueError("The team is already running, it cannot run again until it is stopped.")
        self._run, self._reader = run, anyio.get_current_task().id if run.streaming else None
        turns = partial(self._turns, runtime, run)
        try:
            async with aclosing(run.relay.stream(partial(run.play, turns))) as stream:
                async for item in stream:
                    yield item
        finally:
            if self._run is run and run.relay.ended:
                self._run = None

    async def _turns(self, runtime: LocalRuntime, run: Run) -> str | None:
        _within.set((*_within.get(), run.token))  # this task is the run's own
        try:
            return cast(str | None, await runtime.send_message(Start(run), self._manager.id))
        finally:
            news, self._manager.news = self._manager.news, []
            with anyio.CancelScope(shield=True):
                for container in self._containers.values():
                    await container.recover(news)

    async def _make_way(self) -> bool:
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
        if not await self._make_way():
            raise RuntimeError(f"The team cannot be {verb} while it is running.")
        async with (self._witness or nullcontext)():
            self._changing = True
            try:
                yield
            finally:
                self._changing = False

    @property
    def _is_built_in(self) -> bool:
        """Whether a turn goes from its speaker to its commit through no code of the user's."""
        is_ours = type(self).__module__.startswith("greenroom.") and self._given_runtime is None
        return is_ours and self._manager.is_built_in

    def _require_started(self, verb: str) -> None:
        if self._runtime is None:
            raise RuntimeError(f"The team must be run before it can be {verb}.")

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
            manager = AgentId(f"manager.{key}", key)
            types = [manager.type, *(id.type for id in self._ids.values())]
            self._release = weakref.finalize(self, _unregister, weakref.ref(runtime), types)
            await runtime.register_agent_instance(self._manager, manager)
            for name, id in self._ids.items():
                await runtime.register_agent_instance(self._containers[name], id)
                await runtime.add_subscription(TypeSubscription(self._topic.type, id.type))
            for each in self._participants:
                if isinstance(each, BaseGroupChat):
                    await each._attach()
            if self._given_runtime is None:
                runtime.start()
        return self._runtime


def _check(participants: Sequence[Participant]) -> None:
    if not participants:
        raise ValueError("At least one participant is required.")
    names = [each.name for each in participants]
    if len(set(names)) < len(names):
        raise ValueError(f"The participant names must be unique: {names}")
    if reserved := TeamParts.RESERVED_NAMES.intersection(names):
        raise ValueError(f"A participant may not be named {min(reserved)}: a saved state uses that key")


def _check_same(ours: Set[str], saved: Set[str]) -> None:
    sides = {"team": ours - saved, "state": saved - ours}
    if problems := [f"only the {side} has {sorted(names)}" for side, names in sides.items() if names]:
        raise StateError(f"participants differ: {'; '.join(problems)}")


def _unregister(runtime: weakref.ref[LocalRuntime], types: Sequence[str]) -> None:
    if (alive := runtime()) is not None:
        for type in types:
            alive.unregister(type)

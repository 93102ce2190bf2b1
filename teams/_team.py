"""A team as its user sees it: a handle on a manager and its containers."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self, TypedDict

import anyio

from greenroom.agents import Task, TaskResult, Team, UserProxyAgent
from greenroom.agents.messages import AnyMessage
from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import Snapshot, Snapshotted, TeamParts, thaw
from greenroom.state._internal import takes_snapshots

from ._actors import Participant, TeamActors
from ._message_types import MessageTypes
from ._policy import SpeakerPolicy
from ._progress import Progress
from ._run import Run
from .conditions import TerminationCondition


class TeamOptions(TypedDict, total=False):
    """The keyword arguments that every kind of team takes.

    An outer team knows this one by its `name` and `description`, and its whole run is one outer turn. A
    `runtime` that you give is yours to start and stop. `custom_message_types` are your message classes, if no
    participant lists them. `emit_team_events` shows a `SelectSpeakerEvent` before each turn.
    """

    name: str | None
    description: str | None
    termination_condition: TerminationCondition | None
    max_turns: int | None
    runtime: LocalRuntime | None
    custom_message_types: Sequence[type[AnyMessage]] | None
    emit_team_events: bool


class BaseGroupChat(Snapshotted, Team, is_agent=True):
    """Participants that take turns as `policy` says, on a private runtime unless `runtime` is given.

    After an error or a cancellation the team stands at its last whole turn, and `run()` carries on.

    A team has one run at a time. A team that is dropped frees its actors, but a shared runtime keeps one
    alive while its own agents or tools refer to it, so close that one.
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
        self.__termination_condition, self.__policy = termination_condition, policy
        produced = [kind for each in participants for kind in each.produced_message_types]
        message_types = MessageTypes([*(custom_message_types or ()), *produced])
        condition = termination_condition and termination_condition._for_team()
        is_endless = policy._is_endless and not any(isinstance(each, UserProxyAgent) for each in participants)
        self._greenroom_actors = TeamActors(
            self._participants,
            [actors_of(each) for each in participants if isinstance(each, BaseGroupChat)],
            policy,
            Progress(condition, max_turns, message_types, is_endless),
            message_types,
            runtime,
            emit_team_events,
        )

    @property
    def name(self) -> str:
        return self._name

    @property
    def description(self) -> str:
        return self._description

    @property
    def produced_message_types(self) -> Sequence[type[AnyMessage]]:
        return self._greenroom_actors.message_types.custom

    def get_termination_condition(self) -> TerminationCondition | None:
        return self.__termination_condition

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        actors = self._greenroom_actors
        run = Run(actors.read_task(task), cancellation_token, streaming=False, echo_task=output_task_messages)
        return await actors.result(run)

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        """A reader that stops reading holds the team between turns. Closing the stream stops the team."""
        actors = self._greenroom_actors
        run = Run(actors.read_task(task), cancellation_token, streaming=True, echo_task=output_task_messages)
        async with aclosing(actors.stream(run)) as stream:
            async for item in stream:
                yield item

    async def reset(self) -> None:
        """Forget everything that was said."""
        await self._greenroom_actors.reset()

    async def pause(self) -> None:
        """Hold the team at the next turn boundary, until `resume` or `reset`. Participants hear now."""
        _require_started(self._greenroom_actors, "paused")
        self._greenroom_actors.pause(True)
        for each in self._participants:
            await (each.pause() if isinstance(each, Team) else each.on_pause(CancellationToken()))

    async def resume(self) -> None:
        _require_started(self._greenroom_actors, "resumed")
        for each in self._participants:
            await (each.resume() if isinstance(each, Team) else each.on_resume(CancellationToken()))
        self._greenroom_actors.pause(False)

    async def snapshot(self) -> Snapshot:
        return await self._greenroom_actors.snapshot()

    async def save_state(self, *, keys: Literal["id", "name"] = "id") -> Mapping[str, Any]:
        """The `TeamState` at the last turn boundary, as JSON data. AutoGen loads it with `keys="name"`."""
        if keys not in ("id", "name"):
            raise ValueError(f'keys must be "id" or "name", not {keys!r}')
        state: Mapping[str, Any] = thaw(await self._greenroom_actors.snapshot())
        return state if keys == "id" else TeamParts.split(state).by_name()

    @takes_snapshots
    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Replace all history with a saved state. If any of it is bad, raise `StateError` instead."""
        await self._greenroom_actors.load_state(state)

    async def close(self) -> None:
        """Stop any run, close the participants and free the actors. The state can still be saved."""
        await self._greenroom_actors.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.close()


def actors_of(team: BaseGroupChat) -> TeamActors:
    return team._greenroom_actors


def _require_started(actors: TeamActors, verb: str) -> None:
    if not actors.has_started:
        raise RuntimeError(f"The team must be run before it can be {verb}.")


def _check(participants: Sequence[Participant]) -> None:
    if not participants:
        raise ValueError("At least one participant is required.")
    names = [each.name for each in participants]
    if len(set(names)) < len(names):
        raise ValueError(f"The participant names must be unique: {names}")
    if reserved := TeamParts.RESERVED_NAMES.intersection(names):
        raise ValueError(f"A participant may not be named {min(reserved)}: a saved state uses that key")

"""The actor around one participant."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from greenroom.agents import ChatAgent, TaskResult, Team, take_turn
from greenroom.agents.messages import BaseChatMessage
from greenroom.runtime import BaseAgent, CancellationToken, MessageContext
from greenroom.state import (
    ChatAgentContainerState,
    History,
    Scope,
    Snapshot,
    Snapshotted,
    StateError,
    snapshot_of,
    thaw,
)

from ._errors import attribute_errors
from ._message_types import MessageTypes
from ._messages import Committed, Contribution, GetSnapshot, Restart, Rollback, TakeTurn
from ._run import Run


class Container(Snapshotted, BaseAgent):
    """Buffers what the group topic carries, and runs the participant when asked.

    A turn changes the container's state only when it hears of the commit.
    """

    max_concurrency = None  # a report never waits for a turn

    def __init__(self, participant: ChatAgent | Team, message_types: MessageTypes) -> None:
        super().__init__(participant.description)
        self.participant: Any = participant
        self._name, self._is_team, self._message_types = (
            participant.name,
            isinstance(participant, Team),
            message_types,
        )
        self._buffer: list[BaseChatMessage] = []
        self._committed: Snapshot | None = None  # during a run: the participant at the last boundary
        self._proposed: Snapshot | None = None  # and after its turn, until that is committed
        self._touched = False
        self.commits_heard = 0  # in this run

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Contribution | Snapshot | None:
        match message:
            case Committed():
                self._hear(message)
            case TakeTurn():
                return await self._speak(message.run)
            case GetSnapshot():
                return await self.snapshot()
            case Rollback():
                await self._roll_back(message.running)
            case Restart():
                await self._restart(message.run.token)
        return None

    async def snapshot(self) -> Snapshot:
        state = await snapshot_of(self.participant) if self._committed is None else self._committed
        return {
            "type": "ChatAgentContainerState",
            "version": "1.0.0",
            "agent_state": state,
            "message_buffer": History(self._buffer),
        }

    async def load_state(self, state: Mapping[str, Any]) -> None:
        saved = ChatAgentContainerState.read(state, "agent_state", "message_buffer")
        with StateError.at("message_buffer"):
            buffer = self._message_types.load(saved.message_buffer, chat_only=True)
        with StateError.at("agent_state"):
            await self.participant.load_state(thaw(saved.agent_state))  # it may keep and edit what it gets
        self._start_from(buffer)

    async def reset(self) -> None:
        await self._reset_participant(CancellationToken())
        self._start_from([])

    async def recover(self, commits: Sequence[Committed]) -> None:
        """After a run, make up for what a runtime that stopped under it has dropped."""
        for missed in commits[self.commits_heard :]:
            self._hear(missed)
        self.commits_heard = 0
        if self._committed is not None:
            await self._roll_back(running=False)

    def _start_from(self, buffer: list[BaseChatMessage]) -> None:
        self._buffer, self._committed, self._proposed, self._touched = buffer, None, None, False

    def _hear(self, commit: Committed) -> None:
        self.commits_heard += 1
        if self._proposed is not None:
            self._buffer, self._committed, self._proposed, self._touched = [], self._proposed, None, False
        for contribution in commit.contributions:
            if contribution.speaker != self._name:
                self._buffer += contribution.heard

    async def _speak(self, run: Run) -> Contribution:
        self._touched = True
        with attribute_errors(self._name), Scope.child(self._name):
            if self._is_team:
                contribution = await self._hear_team(self.participant, run)
            else:
                response = await take_turn(self.participant, self._buffer.copy(), run.token, run.show)
                reply = response.chat_message
                contribution = Contribution(
                    self._name, [*(response.inner_messages or ()), reply], [reply], [reply]
                )
            self._message_types.check(contribution.thread)
            self._proposed = await snapshot_of(self.participant)
        return contribution

    async def _hear_team(self, team: Team, run: Run) -> Contribution:
        task = self._buffer.copy() or None
        stream = team.run_stream(task=task, cancellation_token=run.token, output_task_messages=False)
        async with aclosing(stream):
            async for item in stream:
                if isinstance(item, TaskResult):
                    messages = item.messages
                else:
                    await run.show(item)
        return Contribution(
            self._name, messages, [each for each in messages if isinstance(each, BaseChatMessage)]
        )

    async def _restart(self, token: CancellationToken) -> None:
        self._touched = True
        with attribute_errors(self._name):
            await self._reset_participant(token)
            self._proposed = await snapshot_of(self.participant)

    async def _reset_participant(self, token: CancellationToken) -> None:
        await (self.participant.reset() if self._is_team else self.participant.on_reset(token))

    async def _roll_back(self, running: bool) -> None:
        with attribute_errors(self._name):
            if self._touched:
                await self.participant.load_state(thaw(self._committed))
            self._start_from(self._buffer)
            if running:
                self._committed = await snapshot_of(self.participant)

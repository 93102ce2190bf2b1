"""The actor around one participant."""

import json
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from greenroom.agents import AssistantAgent, ChatAgent, TaskResult, Team, take_turn
from greenroom.agents._internal import (
    CallNote,
    current_note,
    gives_turn_up,
    is_reminder,
    listed,
    metering,
    pass_up,
    reminder,
    unreported,
    unwrapped,
)
from greenroom.agents.messages import BaseChatMessage, TextMessage
from greenroom.runtime import BaseAgent, CancellationToken, MessageContext
from greenroom.runtime._internal import exit_as_error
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
from greenroom.state._internal import load_snapshot

from ._errors import attribute_errors
from ._fields import refuse_changed_fields, unsaved_fields
from ._message_types import MessageTypes
from ._messages import Committed, Contribution, Restart, Rollback, TakeTurn
from ._run import Run

_EXCERPT = 200  # characters of a result that its agent has in full


class Container(Snapshotted, BaseAgent):
    """Buffers what the group topic carries, and runs the participant when asked.

    A turn changes the container's state only when it hears of the commit. One that is given up leaves
    nothing behind but its calls.
    """

    max_concurrency = None  # a report never waits for a turn
    _joins_turn = True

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
        self._calls: Sequence[CallNote] = ()  # of the turn that is not committed
        self._resumes = self._is_abandoned = False
        self._unheard: Sequence[BaseChatMessage] = ()  # what a nested team said in turns that were given up
        self._said: Sequence[BaseChatMessage] = ()  # and in this one
        self._given_up: Any = ()  # the calls of turns given up since it last spoke
        self.commits: list[Committed] = []
        """Published, and not yet heard. A runtime that is stopping drops them, but lets requests through."""

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Contribution | None:
        if self.commits:  # a `Committed` is among them
            self._catch_up()
        if (kind := type(message)) is TakeTurn:
            return await self._speak(message)
        if kind is Rollback:
            await self._roll_back(message.running)
        elif kind is Restart:
            await self._restart(message.run.token)
        return None

    on_message = on_message_impl  # a turn brings four messages, and this saves a call for each

    async def snapshot(self) -> Snapshot:
        self._catch_up()
        state = await snapshot_of(self.participant) if self._committed is None else self._committed
        snapshot: dict[str, Any] = {
            "type": "ChatAgentContainerState",
            "version": "1.0.0",
            "agent_state": state,
            "message_buffer": History(self._buffer),
        }
        if self._given_up:
            snapshot["given_up"] = self._given_up
        return {**snapshot, "unheard": History(self._unheard)} if self._unheard else snapshot

    async def load_state(self, state: Mapping[str, Any]) -> None:
        saved = ChatAgentContainerState.read(state, "agent_state", "message_buffer")
        with StateError.at("message_buffer"):
            buffer = self._message_types.load(state["message_buffer"], chat_only=True)
        with StateError.at("unheard"):
            unheard = self._message_types.load(state.get("unheard", []), chat_only=True)
        with StateError.at("agent_state"):
            await load_snapshot(self.participant, saved.agent_state)
        self._start_from(buffer)
        self._unheard, self._given_up = unheard, thaw(state.get("given_up", []))

    async def reset(self) -> None:
        await self._reset_participant(CancellationToken())
        self._start_from([])
        self._unheard = self._given_up = ()

    def remind(self, calls: Sequence[CallNote]) -> None:
        """Tell the participant, ahead of all else that it is to hear, of calls that its state lacks."""
        if calls:
            earlier = sum(map(is_reminder, self._buffer))
            self._buffer = [*self._buffer[:earlier], reminder(listed(calls)), *self._buffer[earlier:]]
            self._given_up = [*self._given_up, *listed(calls)]

    async def recover(self) -> None:
        """After a run, make up for what a runtime that stopped under it has dropped."""
        self._catch_up()
        if self._committed is not None:
            await self._roll_back(running=False)

    def _start_from(self, buffer: list[BaseChatMessage]) -> None:
        self._buffer, self._committed, self._proposed, self._touched = buffer, None, None, False
        self._calls = self._said = ()

    def _catch_up(self) -> None:
        while self.commits:
            contributions = self.commits.pop(0).contributions
            if self._proposed is not None:
                self._accept_proposed(contributions)
            for contribution in contributions:
                if contribution.speaker != self._name:
                    self._buffer += contribution.heard

    def _accept_proposed(self, contributions: Sequence[Contribution]) -> None:
        self._buffer, self._committed, self._proposed, self._touched = [], self._proposed, None, False
        self._calls = self._unheard = self._said = ()
        if self._given_up:
            if any(each.speaker == self._name for each in contributions):
                self._given_up = ()
            else:  # a restart has cleared the context that held them
                self._buffer = [reminder(self._given_up)]

    async def _speak(self, request: TakeTurn) -> Contribution:
        run, scope, turn = request.run, request.scope, CallNote()
        request.scope = None  # once entered, it refers to this context, and so back to the request
        recorder = scope.recorder if scope else None
        self._touched, self._calls, self._resumes = True, turn.inner, run.resumes
        self._is_abandoned = recorder is not None and not recorder.policy.resumable
        outer = current_note.set(turn)
        try:
            try:
                speaking = self._contribute_on_record(run, scope) if scope else self._contribute(run)
                said = await (_metered(speaking) if request.is_metered else speaking)
                self._proposed = await snapshot_of(self.participant)
                return said
            except BaseException:
                with attribute_errors(self._name), exit_as_error():
                    raise
        except BaseException as error:
            if not gives_turn_up(error):
                self._calls = ()
            raise
        finally:
            current_note.reset(outer)
            if turn.inner:
                pass_up(turn.inner)

    async def _contribute(self, run: Run) -> Contribution:
        if said := run.stand_in(self._name):
            chat = [each for each in said if isinstance(each, BaseChatMessage)]
            contribution = Contribution(self._name, said, chat if self._is_team else chat[-1:], said)
        elif self._is_team:
            contribution = await self._hear_team(self.participant, run)
        else:
            response = await take_turn(self.participant, self._buffer.copy(), run.token, run.show)
            reply = response.chat_message
            contribution = Contribution(
                self._name, [*(response.inner_messages or ()), reply], [reply], [reply]
            )
        self._message_types.check(contribution.thread)
        return contribution

    async def _contribute_on_record(self, run: Run, scope: Scope) -> Contribution:
        agent, recorder = unwrapped(self.participant), scope.recorder
        assert recorder is not None
        if type(agent) is not AssistantAgent:  # it may act on what it hears without a step, which would wait
            await run.until_stored()
        is_checked = recorder.policy.checks_fields and "saved fields" not in recorder.index.lacks
        fields = await unsaved_fields(agent) if is_checked else None
        async with scope.bounded(agent):
            said = await self._contribute(run)
        if fields is not None:
            await refuse_changed_fields(agent, fields)
        return said

    async def _hear_team(self, team: Team, run: Run) -> Contribution:
        task = self._buffer.copy() or None
        stream = team.run_stream(task=task, cancellation_token=run.token, output_task_messages=False)
        self._said = said = list(self._said)
        async with aclosing(stream):
            async for item in stream:
                if isinstance(item, TaskResult):
                    messages = [*self._unheard, *item.messages]
                else:
                    if isinstance(item, BaseChatMessage):
                        said.append(item)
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
            calls = self._calls if running or not self._resumes else []
            if calls and isinstance(unwrapped(self.participant), AssistantAgent | Team):
                # It has heard the buffer, and holds its calls with their results.
                self._unheard = [*self._unheard, *self._said]
                self._start_from([])
                if not self._is_team:  # whose own members do this
                    self._note_kept([call for call in calls if call.is_kept])
                self.remind([call for call in calls if not call.is_kept])
            else:
                if self._touched:
                    await load_snapshot(self.participant, self._committed or {})
                self._start_from(self._buffer)
                self.remind(calls)
            for call in calls:
                call.is_kept = True
            if running:
                self._committed = await snapshot_of(self.participant)

    def _note_kept(self, calls: Sequence[CallNote]) -> None:
        self._given_up = [*self._given_up, *listed(calls)]
        results = [call.fate()[:_EXCERPT] for call in calls if call.result and not call.failed]
        if results and self._is_abandoned:  # the talk goes on, and the agent may think that it was heard
            text = f"Not yet reported to anyone: {json.dumps(results, ensure_ascii=False)}"
            self._buffer = [TextMessage(content=text, source="tool"), *self._buffer]


async def _metered(speaking: Awaitable[Contribution]) -> Contribution:
    with metering() as calls:
        said = await speaking
    said.unreported = unreported(calls, (message.models_usage for message in said.thread))
    return said

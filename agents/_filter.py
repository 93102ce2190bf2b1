"""An agent that hears only some of what is said."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from greenroom.runtime import CancellationToken
from greenroom.state import BaseState, History, Snapshot, Snapshotted, snapshot_of, thaw
from greenroom.state._internal import LEFT_OUT

from ._assistant import AssistantAgent
from ._call_log import is_reminder
from ._chat_agent import Emit, EmittingAgent, take_turn
from ._protocols import ChatAgent, Response
from ._society import SocietyOfMindAgent
from .messages import BaseChatMessage


class PerSourceFilter(BaseModel):
    """The first or last `count` messages from `source`. Unless both are given, all of its messages."""

    model_config = ConfigDict(defer_build=True)

    source: str
    position: Literal["first", "last"] | None = None
    count: NonNegativeInt | None = None


class MessageFilterConfig(BaseModel):
    model_config = ConfigDict(defer_build=True)

    per_source: list[PerSourceFilter]


class MessageFilterAgent(Snapshotted, EmittingAgent, is_agent=True):
    """Of each turn's new messages, gives `wrapped_agent` those that a filter picks, in the order said.

    A source with no filter is left out, but the reminder of a turn that was given up always passes. Its state
    is the wrapped agent's, with the ids of the messages that it has left out.
    """

    def __init__(self, name: str, wrapped_agent: ChatAgent, filter: MessageFilterConfig) -> None:
        super().__init__(name, f"{wrapped_agent.description} (with message filtering)")
        self._wrapped_agent, self._filter = wrapped_agent, filter
        self.__left_out: list[Any] = []  # by which an edit of the past tells equal texts apart

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return self._wrapped_agent.produced_message_types

    async def respond(
        self, messages: Sequence[BaseChatMessage], token: CancellationToken, emit: Emit
    ) -> Response:
        picked = {index for rule in self._filter.per_source for index in _pick(rule, messages)}
        picked |= {index for index, message in enumerate(messages) if is_reminder(message)}
        if isinstance(unwrapped(self), AssistantAgent | SocietyOfMindAgent):
            self.__left_out += ({"id": each.id} for index, each in enumerate(messages) if index not in picked)
        return await take_turn(
            self._wrapped_agent, [messages[index] for index in sorted(picked)], token, emit
        )

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        self.__left_out = []
        await self._wrapped_agent.on_reset(cancellation_token)

    async def on_pause(self, cancellation_token: CancellationToken) -> None:
        await self._wrapped_agent.on_pause(cancellation_token)

    async def on_resume(self, cancellation_token: CancellationToken) -> None:
        await self._wrapped_agent.on_resume(cancellation_token)

    async def close(self) -> None:
        await self._wrapped_agent.close()

    async def snapshot(self) -> Snapshot:
        state = await snapshot_of(self._wrapped_agent)
        if not (self.__left_out and _is_ours(state)):
            return state
        return {**state, LEFT_OUT: {**state.get(LEFT_OUT, {}), self.name: History(self.__left_out)}}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """AutoGen saves an empty state in place of the wrapped agent's, which resets that one."""
        state, empty = dict(state), BaseState().model_dump()
        by_filter = thaw(state.pop(LEFT_OUT, {}))
        left_out = by_filter.pop(self.name, [])
        if by_filter and isinstance(self._wrapped_agent, MessageFilterAgent):
            state[LEFT_OUT] = by_filter
        if state == empty and await snapshot_of(self._wrapped_agent) != empty:
            await self._wrapped_agent.on_reset(CancellationToken())
        else:
            await self._wrapped_agent.load_state(state)
        self.__left_out = left_out


def _is_ours(state: Mapping[str, Any]) -> bool:
    """No field may be added to the state of a user's agent, which gets it whole if its filter is removed."""
    return state.get("type") in ("AssistantAgentState", "SocietyOfMindAgentState")


def unwrapped(agent: object) -> object:
    """The agent within any filters."""
    return unwrapped(agent._wrapped_agent) if isinstance(agent, MessageFilterAgent) else agent


def _pick(rule: PerSourceFilter, messages: Sequence[BaseChatMessage]) -> list[int]:
    indexes = [index for index, message in enumerate(messages) if message.source == rule.source]
    if rule.position is None or rule.count is None:
        return indexes
    return (indexes if rule.position == "first" else indexes[::-1])[: rule.count]

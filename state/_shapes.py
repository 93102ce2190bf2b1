"""`TeamState` and its parts."""

from collections.abc import Mapping
from operator import not_
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from ._errors import StateError

VERSION = "1.0.0"


class BaseState(BaseModel):
    """The state of something that keeps none, and the root of every other."""

    model_config = ConfigDict(defer_build=True)

    type: str = "BaseState"
    version: str = VERSION

    @classmethod
    def read(cls, state: Any, *required: str) -> Self:
        """Raise `StateError` if `state` is of another kind, is newer, or lacks a `required` field."""
        expected = cls.model_fields["type"].default
        if not isinstance(state, Mapping):
            raise StateError(f"expected {expected} as a mapping, found {type(state).__name__}")
        with StateError.at():
            parsed = cls.model_validate(state)
        if parsed.type != expected and parsed.type in _BUILT_IN:
            raise StateError(f"expected {expected}, found {parsed.type}", "type")
        if parsed.type == expected and parsed.version.partition(".")[0] != VERSION.partition(".")[0]:
            raise StateError(f"this release reads version {VERSION}, not {parsed.version}", "version")
        for field in required:
            if field not in state:
                raise StateError(f"the field {field!r} of {expected} is missing")
        return parsed


class AssistantAgentState(BaseState):
    type: str = "AssistantAgentState"
    llm_context: Mapping[str, Any] = Field(default_factory=lambda: {"messages": []})


class SocietyOfMindAgentState(BaseState):
    type: str = "SocietyOfMindAgentState"
    inner_team_state: Mapping[str, Any] = Field(default_factory=dict)
    llm_context: Mapping[str, Any] = Field(default_factory=lambda: {"messages": []})


class ChatAgentContainerState(BaseState):
    type: str = "ChatAgentContainerState"
    agent_state: Mapping[Any, Any] = Field(default_factory=dict)
    message_buffer: list[Any] = Field(default_factory=list)


class BaseGroupChatManagerState(BaseState):
    type: str = "BaseGroupChatManagerState"
    message_thread: list[Any] = Field(default_factory=list)
    current_turn: int = Field(default=0, ge=0)


class RoundRobinManagerState(BaseGroupChatManagerState):
    type: str = "RoundRobinManagerState"
    next_speaker_index: int = Field(default=0, ge=0)


class SelectorManagerState(BaseGroupChatManagerState):
    type: str = "SelectorManagerState"
    previous_speaker: str | None = None
    pending_speaker: str | None = Field(default=None, exclude_if=not_)
    """Chosen for a turn that has not ended."""


class SwarmManagerState(BaseGroupChatManagerState):
    type: str = "SwarmManagerState"
    current_speaker: str = ""


class MagenticOneOrchestratorState(BaseGroupChatManagerState):
    type: str = "MagenticOneOrchestratorState"
    task: str = ""
    facts: str = ""
    plan: str = ""
    n_rounds: int = 0
    n_stalls: int = 0
    needs_plan: bool = Field(default=False, exclude_if=not_)
    """The task is new."""
    replanned_in: int = Field(default=0, exclude_if=not_)
    """The round of its last new plan for this task, before which the thread holds nothing."""
    pending_speaker: str | None = Field(default=None, exclude_if=not_)
    """Has been given an instruction, and has yet to answer."""


class GraphManagerState(BaseGroupChatManagerState):
    """The two maps are by node, and then by activation group."""

    type: str = "GraphManagerState"
    remaining: dict[str, dict[str, int]] = Field(default_factory=dict)
    """How many more edges an "all" group waits for."""
    enqueued_any: dict[str, dict[str, bool]] = Field(default_factory=dict)
    """Whether an "any" group has made its node ready."""
    ready: list[str] = Field(default_factory=list)


class TeamState(BaseState):
    """The states of a team's actors, by actor id."""

    type: str = "TeamState"
    team_id: str = ""
    agent_states: Mapping[str, Any] = Field(default_factory=dict)


_BUILT_IN = {
    kind.model_fields["type"].default
    for kind in (*BaseState.__subclasses__(), *BaseGroupChatManagerState.__subclasses__())
}

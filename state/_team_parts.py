"""The two ways to key `agent_states`: by actor id, and by bare name as AutoGen 0.4.9 and later do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ._errors import StateError
from ._shapes import VERSION, BaseGroupChatManagerState, TeamState
from ._upgrades import upgrade_graph

MANAGER = "group_chat_manager"
_COLLECTOR = "collect_output_messages"
_MANAGER_NAMES = {
    "RoundRobinManagerState": "RoundRobinGroupChatManager",
    "SelectorManagerState": "SelectorGroupChatManager",
    "SwarmManagerState": "SwarmGroupChatManager",
    "MagenticOneOrchestratorState": "MagenticOneOrchestrator",
    "GraphManagerState": "GraphManager",
}
_MANAGERS = {MANAGER, *_MANAGER_NAMES.values()}


@dataclass(frozen=True, slots=True)
class TeamParts:
    """A `TeamState` taken apart, whichever way it was keyed."""

    RESERVED_NAMES = frozenset({_COLLECTOR, *_MANAGERS})

    team_id: str
    manager: Mapping[str, Any]
    participants: Mapping[str, Mapping[str, Any]]
    manager_name: str = MANAGER

    @classmethod
    def split(cls, state: Any) -> Self:
        team = TeamState.read(state, "agent_states")
        suffix = f"/{team.team_id}"
        named = {key.removesuffix(suffix): part for key, part in team.agent_states.items()}
        if len(named) < len(team.agent_states):
            raise StateError("an actor is listed both by name and by id", "agent_states")
        named.pop(_COLLECTOR, None)
        named = upgrade_graph(named)
        managers = [name for name in named if name in _MANAGERS]
        if len(managers) != 1:
            keys = list(team.agent_states)
            raise StateError(f"expected one manager of team {team.team_id!r} among {keys}", "agent_states")
        return cls(team.team_id, named.pop(managers[0]), named, managers[0])

    def read_manager(self) -> dict[str, Any]:
        """The manager's state as a load reads it, where a number that was saved as text is a number."""
        with StateError.at("agent_states", self.key(self.manager_name)):
            if not isinstance(saved := self.manager, Mapping):
                raise StateError(f"expected a manager's state as a mapping, found {type(saved).__name__}")
            kinds = BaseGroupChatManagerState.__subclasses__()
            kind = next((k for k in kinds if k.model_fields["type"].default == saved.get("type")), None)
            # A manager of another kind still has the fields that all share.
            fields = saved if kind else {**saved, "type": "BaseGroupChatManagerState"}
            read = (kind or BaseGroupChatManagerState).read(fields, "message_thread")
        return {**saved, **{name: getattr(read, name) for name in read.model_fields_set - {"type"}}}

    def key(self, name: str) -> str:
        return f"{name}/{self.team_id}" if self.team_id else name

    def by_id(self) -> dict[str, Any]:
        parts, suffix = {MANAGER: self.manager, _COLLECTOR: {}, **self.participants}, self.key("")
        states = {name + suffix: part for name, part in parts.items()}
        return {"type": "TeamState", "version": VERSION, "team_id": self.team_id, "agent_states": states}

    def by_name(self) -> dict[str, Any]:
        """Teams within the team are keyed by name too."""
        manager = _MANAGER_NAMES.get(self.manager.get("type", ""), self.manager_name)
        states = {**_inner_teams_by_name(dict(self.participants)), manager: self.manager}
        return {"type": "TeamState", "version": VERSION, "agent_states": states}


def _inner_teams_by_name(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("type") == "TeamState":
        return TeamParts.split(value).by_name()
    return {key: _inner_teams_by_name(part) for key, part in value.items()}

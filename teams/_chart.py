"""Who is in a team, how they are joined, and who is to speak. It is for showing to a person."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from greenroom.state import TeamParts

from ._team import BaseGroupChat
from .kinds._graph_flow import GraphFlow
from .kinds._swarm import holder_of

State = Mapping[str, Any]


@dataclass(slots=True)
class ChartEdge:
    source: str
    target: str
    conditional: bool


@dataclass(slots=True)
class Chart:
    """Each member is a path, such as `review/critic` for one in the inner team `review`."""

    members: list[str] = field(default_factory=list)
    edges: list[ChartEdge] = field(default_factory=list)
    """Of its graphs."""


def chart_of(team: BaseGroupChat, prefix: str = "") -> Chart:
    chart = Chart()
    if isinstance(team, GraphFlow):
        for name, node in team._greenroom_graph.nodes.items():
            chart.edges += [
                ChartEdge(prefix + name, prefix + each.target, each.is_conditional) for each in node.edges
            ]
    for member in team._participants:
        chart.members.append(prefix + member.name)
        if isinstance(member, BaseGroupChat):
            inner = chart_of(member, f"{prefix}{member.name}/")
            chart.members += inner.members
            chart.edges += inner.edges
    return chart


def next_speakers(state: State, chosen: list[str] | None = None) -> list[str]:
    """The paths of those who were `chosen` or whom a load would pick, and of the first in each inner team.

    It is empty where a model or a function has yet to choose.
    """
    team, paths = TeamParts.split(state), []
    for name in chosen or _due(state, team):
        paths.append(name)
        inner = team.participants.get(name, {}).get("agent_state", {})
        if inner.get("type") == "TeamState":
            paths += [f"{name}/{path}" for path in next_speakers(inner)]
    return paths


def _due(state: State, team: TeamParts) -> list[str]:
    manager = team.read_manager()
    match manager.get("type"):
        case "RoundRobinManagerState" if list(state)[:2] == ["type", "version"]:
            return list(team.participants)[manager.get("next_speaker_index", 0) :][:1]
        case "RoundRobinManagerState":
            # Its keys were put in another order. Whoever has the most to read has waited longest.
            unread = {name: len(part["message_buffer"]) for name, part in team.participants.items()}
            longest = [name for name, count in unread.items() if count == max(unread.values())]
            return longest if len(longest) == 1 else []
        case "SwarmManagerState":
            return [holder_of(team)]
        case "GraphManagerState":
            return list(dict.fromkeys(manager.get("ready", ())))
    return [manager["pending_speaker"]] if manager.get("pending_speaker") else []

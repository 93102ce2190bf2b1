"""Teams of agents, as actors on the runtime."""

from typing import TYPE_CHECKING

from greenroom.runtime import RetryPolicy, load_on_use

from ._errors import AgentError, SpeakerError

if TYPE_CHECKING:
    from ._policy import Floor, SpeakerPolicy
    from ._team import BaseGroupChat, TeamOptions
    from .conversation._check import check
    from .conversation._conversation import Conversation
    from .conversation._edits import ImpossibleEditError
    from .conversation._replay import replay
    from .conversation._result import Change, ReplayResult
    from .conversation.rerun._rerun import rerun
    from .conversation.rerun._result import RerunResult, TurnPair
    from .conversation.rerun._steps import CostCap, CostCapError
    from .host._errors import InboxFullError, KeyReusedError, TaskRefusedError, UnknownTeamError
    from .host._events import Event, Token
    from .host._host import TeamHost
    from .host._runner import STATUS_TOPIC, StatusChanged
    from .host._ticket import Ticket
    from .kinds._digraph import DiGraph, DiGraphBuilder, DiGraphEdge, DiGraphNode
    from .kinds._graph_flow import GraphFlow
    from .kinds._magentic import MagenticOneGroupChat
    from .kinds._magentic_one import MagenticOne
    from .kinds._round_robin import RoundRobinGroupChat
    from .kinds._selector import SelectorGroupChat
    from .kinds._swarm import Swarm
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        ".kinds._round_robin",
        ".conversation._conversation",
        ".conversation._replay",
        ".conversation._check",
        ".conversation._edits",
        ".conversation._result",
        ".host._runner",
        ".host._errors",
        ".host._events",
        ".host._ticket",
        ".host._host",
        ".conversation.rerun._rerun",
        ".conversation.rerun._result",
        ".conversation.rerun._steps",
        # A team with no store needs none of those.
        BaseGroupChat="._team",
        DiGraph=".kinds._digraph",
        DiGraphBuilder=".kinds._digraph",
        DiGraphEdge=".kinds._digraph",
        DiGraphNode=".kinds._digraph",
        Floor="._policy",
        GraphFlow=".kinds._graph_flow",
        MagenticOne=".kinds._magentic_one",
        MagenticOneGroupChat=".kinds._magentic",
        SelectorGroupChat=".kinds._selector",
        SpeakerPolicy="._policy",
        Swarm=".kinds._swarm",
        TeamOptions="._team",
    )

__all__ = [
    "STATUS_TOPIC",
    "AgentError",
    "BaseGroupChat",
    "Change",
    "Conversation",
    "CostCap",
    "CostCapError",
    "DiGraph",
    "DiGraphBuilder",
    "DiGraphEdge",
    "DiGraphNode",
    "Event",
    "Floor",
    "GraphFlow",
    "ImpossibleEditError",
    "InboxFullError",
    "KeyReusedError",
    "MagenticOne",
    "MagenticOneGroupChat",
    "ReplayResult",
    "RerunResult",
    "RetryPolicy",
    "RoundRobinGroupChat",
    "SelectorGroupChat",
    "SpeakerError",
    "SpeakerPolicy",
    "StatusChanged",
    "Swarm",
    "TaskRefusedError",
    "TeamHost",
    "TeamOptions",
    "Ticket",
    "Token",
    "TurnPair",
    "UnknownTeamError",
    "check",
    "replay",
    "rerun",
]

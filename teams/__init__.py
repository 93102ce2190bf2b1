"""Teams of agents, as actors on the runtime."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._errors import AgentError, SpeakerError
from ._policy import Floor, SpeakerPolicy
from ._team import BaseGroupChat, TeamOptions
from .kinds._round_robin import RoundRobinGroupChat

if TYPE_CHECKING:
    from .conversation._check import check
    from .conversation._conversation import Conversation
    from .conversation._replay import replay
    from .conversation._result import Change, ReplayResult
    from .kinds._digraph import DiGraph, DiGraphBuilder, DiGraphEdge, DiGraphNode
    from .kinds._graph_flow import GraphFlow
    from .kinds._magentic import MagenticOneGroupChat
    from .kinds._magentic_one import MagenticOne
    from .kinds._selector import SelectorGroupChat
    from .kinds._swarm import Swarm
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        ".kinds._selector",
        ".kinds._swarm",
        ".conversation._conversation",
        ".conversation._replay",
        ".conversation._check",
        ".conversation._result",
        ".kinds._digraph",
        ".kinds._graph_flow",
        ".kinds._magentic",
        ".kinds._magentic_one",
    )

__all__ = [
    "AgentError",
    "BaseGroupChat",
    "Change",
    "Conversation",
    "DiGraph",
    "DiGraphBuilder",
    "DiGraphEdge",
    "DiGraphNode",
    "Floor",
    "GraphFlow",
    "MagenticOne",
    "MagenticOneGroupChat",
    "ReplayResult",
    "RoundRobinGroupChat",
    "SelectorGroupChat",
    "SpeakerError",
    "SpeakerPolicy",
    "Swarm",
    "TeamOptions",
    "check",
    "replay",
]

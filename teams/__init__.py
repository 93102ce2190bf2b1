"""Teams of agents, as actors on the runtime."""

from ._conversation import Conversation
from ._digraph import DiGraph, DiGraphBuilder, DiGraphEdge, DiGraphNode
from ._errors import AgentError, SpeakerError
from ._graph_flow import GraphFlow
from ._magentic import MagenticOneGroupChat
from ._magentic_one import MagenticOne
from ._policy import Floor, SpeakerPolicy
from ._replay import replay
from ._round_robin import RoundRobinGroupChat
from ._selector import SelectorGroupChat
from ._swarm import Swarm
from ._team import BaseGroupChat, TeamOptions

__all__ = [
    "AgentError",
    "BaseGroupChat",
    "Conversation",
    "DiGraph",
    "DiGraphBuilder",
    "DiGraphEdge",
    "DiGraphNode",
    "Floor",
    "GraphFlow",
    "MagenticOne",
    "MagenticOneGroupChat",
    "RoundRobinGroupChat",
    "SelectorGroupChat",
    "SpeakerError",
    "SpeakerPolicy",
    "Swarm",
    "TeamOptions",
    "replay",
]

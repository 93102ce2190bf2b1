"""Teams of agents, as actors on the runtime."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._errors import AgentError, SpeakerError
from ._policy import Floor, SpeakerPolicy
from ._round_robin import RoundRobinGroupChat
from ._team import BaseGroupChat, TeamOptions

if TYPE_CHECKING:
    from ._conversation import Conversation
    from ._digraph import DiGraph, DiGraphBuilder, DiGraphEdge, DiGraphNode
    from ._graph_flow import GraphFlow
    from ._magentic import MagenticOneGroupChat
    from ._magentic_one import MagenticOne
    from ._replay import replay
    from ._selector import SelectorGroupChat
    from ._swarm import Swarm
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        "._selector",
        "._swarm",
        "._conversation",
        "._replay",
        "._digraph",
        "._graph_flow",
        "._magentic",
        "._magentic_one",
    )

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

"""Teams of agents, as actors on the runtime."""

from ._conversation import Conversation
from ._errors import AgentError, SpeakerError
from ._policy import Floor, SpeakerPolicy
from ._replay import replay
from ._round_robin import RoundRobinGroupChat
from ._selector import SelectorGroupChat
from ._team import BaseGroupChat, TeamOptions

__all__ = [
    "AgentError",
    "BaseGroupChat",
    "Conversation",
    "Floor",
    "RoundRobinGroupChat",
    "SelectorGroupChat",
    "SpeakerError",
    "SpeakerPolicy",
    "TeamOptions",
    "replay",
]

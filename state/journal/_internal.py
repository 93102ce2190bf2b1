"""What `teams.conversation` needs of the journal. None of it is promised to users."""

from ._open_turn import OpenTurn
from ._playback import WindUp

__all__ = ["OpenTurn", "WindUp"]

"""Work that kills its process must not do so for ever, nor take down with it what only ran beside it.

Nobody can tell which of the things that were running caused a crash. So each message and each turn counts the
crashes that it has been part of since it last finished a step. As its count rises, it is kept further apart
from other suspects, which then get through. In the end it fails.
"""

from enum import IntEnum


class Crashes(IntEnum):
    FORGIVEN = -1
    """For a message that was cut off on purpose, as by a wait. Going on with it counts as no crash."""
    APART = 2
    FATAL = 5

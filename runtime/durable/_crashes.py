"""Work that kills its process must not do so for ever, nor take down with it what only ran beside it.

Nobody can tell which of the things that were running caused a crash. So each message and each turn counts the
crashes that it has been part of since it last finished a step. As its count rises, it is kept further apart
from other suspects, which then get through. In the end it fails.
"""

from enum import IntEnum


class Crashes(IntEnum):
    FORGIVEN = -1
    """For work that was cut off on purpose. Its next holder can't know that, and counts one."""
    APART = 2
    FATAL = 5

"""Work that kills its process must not do so for ever, nor take down with it what only ran beside it.

Nobody can tell which of the things that were running caused a crash. So each message and each turn counts the
crashes that it has been part of since it last finished a step. As its count rises, it is kept further apart
from other suspects, which then get through. In the end it fails.
"""

from contextvars import Context
from enum import IntEnum

import anyio

from .._support._event_loop import detach
from .._support._future import Future

# After two crashes there may be many suspects, so each has the process to itself only for a moment. Later it
# has long enough to finish a step, but not for ever, since it may be waiting for the next suspect.
_HEAD_START, _LONGEST_TURN = 0.5, 300.0


class Crashes(IntEnum):
    FORGIVEN = -1
    """For a message that was cut off on purpose, as by a wait. Going on with it counts as no crash."""
    APART = 2
    FATAL = 5


class Suspects:
    """Gives those of one process their turns. A crash takes no other process down."""

    def __init__(self) -> None:
        self._one = anyio.Semaphore(1)
        self._turns: dict[object, Future[None]] = {}

    async def wait_for_turn(self, work: object, crashes: int) -> None:
        """Only work with enough `crashes` needs a turn, and only if it does not have one."""
        if crashes >= Crashes.APART and work not in self._turns:
            await self._one.acquire()
            ended = self._turns[work] = Future()
            seconds = _HEAD_START if crashes == Crashes.APART else _LONGEST_TURN
            Context().run(detach, self._end_in_time, work, ended, seconds)

    def end_turn(self, work: object) -> None:
        if ended := self._turns.pop(work, None):
            ended.end()
            self._one.release()

    async def _end_in_time(self, work: object, ended: Future[None], seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await ended.settled()
        if not ended.is_done:
            self.end_turn(work)

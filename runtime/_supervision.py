"""What happens when a handler fails, and how to see that it did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio

from ._ids import AgentId, TopicId
from ._support._logging import event_logger, logger


@dataclass(frozen=True)
class Resume:
    """Keep the actor as it is, and go on to its next message. This is the default."""


@dataclass(frozen=True)
class Restart:
    """Close the actor and build it anew. One that fails more than `limit` times `within` seconds stops."""

    limit: int = 3
    within: float = 60.0

    def __post_init__(self) -> None:
        if self.limit < 0 or not self.within > 0:
            raise ValueError(f"{self!r} needs a limit of 0 or more, and a period of more than 0")


@dataclass(frozen=True)
class Stop:
    """Close the actor, and end its waiting and later messages with `ActorStoppedError`."""


Supervision = Resume | Restart | Stop


def add_failure(times: tuple[float, ...], policy: Restart) -> tuple[float, ...]:
    """The times of the failures that count against the policy's limit, with one more just now."""
    now = anyio.current_time()
    return (*(then for then in times if now - then < policy.within), now)


@dataclass(frozen=True)
class DeadLetter:
    """A message that failed with no caller to tell."""

    message: Any
    recipient: AgentId | TopicId
    sender: AgentId | None
    error: BaseException


class DeadLetterLog:
    """Keeps the latest dead letters, and reports each one."""

    __slots__ = ("_limit", "_listener", "count", "latest")

    def __init__(self, limit: int, listener: Callable[[DeadLetter], object] | None) -> None:
        self.latest: list[DeadLetter] = []  # an empty deque is 760 bytes, and each team has a runtime
        self.count = 0
        self._limit, self._listener = limit, listener

    def add(self, letter: DeadLetter) -> None:
        self.latest.append(letter)
        if len(self.latest) > self._limit:
            del self.latest[0]
        self.count += 1
        # Only the type: the message itself may be private.
        kind = type(letter.message).__name__
        event_logger.error("A %s for %s was not handled", kind, letter.recipient, exc_info=letter.error)
        if self._listener:
            try:
                self._listener(letter)
            except Exception:
                logger.exception("on_dead_letter failed")


@dataclass(frozen=True)
class RuntimeStats:
    """A runtime at one moment. The last four are totals since it was made."""

    actors: int
    running: int
    queued: int
    queue_depths: dict[AgentId, int]
    timers: int
    handled: int
    failures: int
    restarts: int
    dead_letters: int

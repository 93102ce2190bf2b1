"""What happens when a handler fails, and how to see that it did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from ._ids import AgentId, TopicId
from ._support._logging import event_logger, logger
from ._traffic import Traffic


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

    __slots__ = ("_limit", "_listener", "count", "latest", "traffic")

    def __init__(self, limit: int, listener: Callable[[DeadLetter], object] | None) -> None:
        self.latest: list[DeadLetter] = []  # an empty deque is 760 bytes, and each team has a runtime
        self.count = 0
        self.traffic = Traffic()
        self._limit, self._listener = limit, listener

    def add(self, letter: DeadLetter) -> None:
        self.latest.append(letter)
        if len(self.latest) > self._limit:
            del self.latest[0]
        self.count += 1
        # Only the type: the message itself may be private.
        kind = type(letter.message).__name__
        kind = f"call of {method}" if (method := getattr(letter.message, "_method_name", None)) else kind
        event_logger.error(
            "A %s for %s failed, and is a dead letter", kind, letter.recipient, exc_info=letter.error
        )
        if self.traffic.on_problem:
            self.traffic.on_problem(f"A {kind} for {letter.recipient} is a dead letter: {letter.error!r}")
        if self._listener:
            try:
                self._listener(letter)
            except Exception:
                logger.exception("on_dead_letter failed")


@dataclass(frozen=True)
class RunningHandler:
    """`waits_on` are the actors whose reply, or room in whose mailbox, it is waiting for."""

    actor: AgentId
    message_type: str
    seconds: float
    waits_on: tuple[AgentId, ...]

    def __str__(self) -> str:
        waiting = f", waiting on {', '.join(map(str, self.waits_on))}" if self.waits_on else ""
        return f"{self.actor} (handling {self.message_type} for {self.seconds:.1f} s{waiting})"


WAITING_ON = "It was waiting on "


def chain_text(chain: Sequence[RunningHandler]) -> str:
    """For the error of a request, the handlers that each waited for the next."""
    return WAITING_ON + " -> ".join([*(str(handler.actor) for handler in chain[:-1]), str(chain[-1])])


@dataclass(frozen=True)
class RuntimeStats:
    """A runtime at one moment. From `handled` to `unhandled` they are totals since it was made."""

    actors: int
    running: int
    queued: int
    queue_depths: dict[AgentId, int]
    timers: int
    handled: int
    failures: int
    restarts: int
    dead_letters: int
    unheard: int = 0
    """Publishes that reached nobody."""
    unhandled: int = 0
    """Messages that no handler of their recipient took."""
    handlers: tuple[RunningHandler, ...] = ()
    """Those that are running, the oldest first."""

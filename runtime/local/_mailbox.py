"""Which of an actor's messages may start, and whether a wait could ever end."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

import anyio

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._errors import DeadlockError
from .._ids import AgentId
from .._support._event_loop import Wakeup

M = TypeVar("M", bound="Mailbox")


class Envelope(Generic[M]):
    """One message on its way through one actor: queued, then running, then done."""

    __slots__ = (
        "actor",
        "caller",
        "cancelled_with",
        "context",
        "ctx",
        "done",
        "error",
        "message",
        "result",
        "scope",
        "started",
        "token",
        "waiters",
        "waits",
    )

    started: float  # set with `scope`

    def __init__(
        self,
        message: Any,
        ctx: MessageContext,
        actor: M,
        caller: Envelope[M] | None,
        token: CancellationToken | None = None,
    ) -> None:
        self.message = message
        self.ctx = ctx
        self.actor = actor
        self.caller = caller  # the handler that awaits the reply
        self.token = token  # the sender's
        self.context: Context = copy_context()
        self.scope: anyio.CancelScope | None = None  # from when its handler starts
        self.waits: dict[Wait, None] | None = None  # what its handler is waiting for
        self.waiters: tuple[Wakeup, ...] = ()
        self.cancelled_with: BaseException | None = None
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def begin_wait(self, wait: Wait) -> None:
        if self.waits is None:
            self.waits = {}
        self.waits[wait] = None

    def end_wait(self, wait: Wait) -> None:
        if self.waits:
            del self.waits[wait]

    def waits_for(self) -> tuple[Collection[Wait], float]:
        """What this waits for, and how many of those must be stuck for it to be."""
        if self.done:
            return (), 1
        if self in self.actor.running:
            return self.waits or (), 1
        return self.actor.running.keys() - self.actor.callers_here(self.caller), self.actor.limit


class BlockedSender:
    """A sender's place in the line for a full mailbox."""

    def __init__(self, actor: Mailbox, size: float) -> None:
        self.actor = actor
        self.size = size
        self.turn = anyio.Event()

    def room(self) -> float:
        return self.size - len(self.actor.queue or ())

    def waits_for(self) -> tuple[Collection[Wait], float]:
        room, line = self.room(), self.actor.line or deque()
        has_room = room > 0 and line.index(self) < room
        return () if has_room else self.actor.running, self.actor.limit


Wait = Envelope[Any] | BlockedSender


class Mailbox:
    """Lets a message start while fewer than `limit` others run, not counting those that await its reply.

    Messages start in the order they came, but for calls that come back to an actor that is waiting on them.
    An idle actor has to be small, so each collection exists only while it has something in it.
    """

    __slots__ = ("id", "limit", "line", "queue", "returning", "running")

    def __init__(self, id: AgentId) -> None:
        self.id = id
        self.limit: float = 1
        self.running: dict[Envelope[Any], None] = {}  # started, or about to be
        self.queue: OrderedDict[Envelope[Any], None] | None = None
        self.returning: list[Envelope[Any]] | None = None  # those in the queue that came back
        self.line: deque[BlockedSender] | None = None

    def callers_here(self, caller: Envelope[Any] | None) -> list[Envelope[Any]]:
        """This actor's handlers in the chain of outstanding requests that ends with `caller`."""
        return [each for each in waiting_for(caller) if each.actor is self]

    def put(self, envelope: Envelope[Any]) -> bool:
        """Take a message in. Returns whether it may start now."""
        if self.queue is None and len(self.running) < self.limit:
            self.running[envelope] = None
            return True
        if envelope.caller and (callers := self.callers_here(envelope.caller)):
            if len(self.running) - len(callers) < self.limit:
                self.running[envelope] = None
                return True
            self.returning = self.returning or []
            self.returning.append(envelope)
        if self.queue is None:
            self.queue = OrderedDict()
        self.queue[envelope] = None
        if self.line and 0 <= (room := self.line[0].room()) < len(self.line):
            self.line[int(room)].turn.set()  # it has just lost its room, so it may now be in a deadlock
        return False

    def remove(self, envelope: Envelope[Any]) -> None:
        if envelope in (running := self.running):
            if len(running) == 1:
                running.clear()  # which frees its table
            else:
                del running[envelope]
        elif self.queue:
            del self.queue[envelope]
            self.queue = self.queue or None
            if self.returning and envelope in self.returning:
                self.returning.remove(envelope)
            self.wake_next_sender()

    def start_queued(self, ready: deque[Envelope[Any]]) -> None:
        """Move the queued messages that may now start to `running`, and add them to `ready`."""
        queue, running = self.queue, self.running
        if self.returning:
            for envelope in self.returning.copy():
                if (callers := self.callers_here(envelope.caller)) and len(running) - len(
                    callers
                ) < self.limit:
                    self.remove(envelope)
                    running[envelope] = None
                    ready.append(envelope)
        while queue and len(running) < self.limit:
            envelope = queue.popitem(False)[0]
            running[envelope] = None
            ready.append(envelope)
            if self.returning and envelope in self.returning:
                self.returning.remove(envelope)
        if not queue:
            self.queue = None
        if self.line:
            self.wake_next_sender()

    def wake_next_sender(self) -> None:
        if self.line and self.line[0].room() > 0:
            self.line[0].turn.set()


def waiting_for(envelope: Envelope[M] | None) -> Iterator[Envelope[M]]:
    """An envelope, and then each that waits for the one before."""
    while envelope is not None and not envelope.done:
        yield envelope
        envelope = envelope.caller


def find_deadlock(wait: Wait) -> DeadlockError | None:
    """The error to raise if `wait` can never end, naming the actors that wait on each other."""
    graph: dict[Wait, tuple[Collection[Wait], float]] = {}
    unseen = [wait]
    while unseen:
        if (node := unseen.pop()) not in graph:
            graph[node] = node.waits_for()
            unseen += graph[node][0]

    # Strike out whatever can end, until nothing more can. What is left is stuck.
    size = None
    while size != (size := len(graph)):
        for node, (others, needed) in reversed(list(graph.items())):
            if sum(other in graph for other in others) < needed:
                del graph[node]
        if wait not in graph:
            return None

    path: dict[Wait, None] = {}
    while wait not in path:
        path[wait] = None
        wait = next(other for other in graph[wait][0] if other in graph)
    names = [str(node.actor.id) for node in path if node in node.actor.running]
    return DeadlockError(f"These actors wait on each other: {' -> '.join([names[-1], *names])}")

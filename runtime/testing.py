"""Watches a runtime in a test: what flowed through it, and what went astray."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from ._context import MessageContext
from ._ids import AgentId, TopicId

if TYPE_CHECKING:
    from .cluster import NatsRuntime
    from .local._runtime import LocalRuntime

__all__ = ["SeenMessage", "Watch", "watch"]

T = TypeVar("T")


@dataclass(frozen=True)
class SeenMessage:
    """A message as it reached an actor. `topic` is None unless it was published."""

    message: Any
    recipient: AgentId
    sender: AgentId | None
    topic: TopicId | None


class Watch:
    """What `watch` gives."""

    def __init__(self, runtime: "LocalRuntime | NatsRuntime", timeout: float) -> None:
        self.messages: list[SeenMessage] = []
        """In the order in which their handlers started."""
        self.problems: list[str] = []
        """Whatever is here at the end fails the test. Clear those that the test expects."""
        self._runtime, self._timeout = runtime, timeout

    def of_type(self, cls: type[T]) -> list[T]:
        """The messages of one class, once for each actor that they reached."""
        return [seen.message for seen in self.messages if isinstance(seen.message, cls)]

    async def settle(self) -> None:
        """Wait until no message is due, queued or being handled."""
        with anyio.move_on_after(self._timeout):
            return await self._runtime._until_idle()
        handlers = map(str, self._runtime.stats().handlers)
        raise AssertionError("\n".join([f"The runtime is still busy after {self._timeout} s.", *handlers]))

    async def advance(self, by: timedelta | float) -> None:
        """Move the clock of timers and schedules on, and wait for the messages that come due."""
        await self.settle()  # a running handler may be about to set one
        await self._runtime.advance_clock(by)
        await self.settle()

    def _saw(self, message: Any, recipient: AgentId, ctx: MessageContext) -> None:
        self.messages.append(SeenMessage(message, recipient, ctx.sender, ctx.topic_id))


@asynccontextmanager
async def watch(runtime: "LocalRuntime | NatsRuntime", *, timeout: float = 30.0) -> AsyncIterator[Watch]:
    """Raise `AssertionError` at the end for any unheard publish, unhandled message or dead letter.

    The end waits until the runtime is idle, for up to `timeout` seconds.
    """
    traffic, watched = runtime._traffic, Watch(runtime, timeout)
    if traffic.on_message:
        raise RuntimeError("The runtime is being watched already")
    traffic.on_message, traffic.on_problem = watched._saw, lambda problem: watched.problems.append(problem)
    try:
        yield watched
        await watched.settle()
    except Exception as error:
        for problem in watched.problems:  # one of them is often the cause
            error.add_note(problem)
        raise
    finally:
        traffic.on_message = traffic.on_problem = None
    if watched.problems:
        raise AssertionError("\n".join(["Messages went astray:", *watched.problems]))

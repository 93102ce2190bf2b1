"""What a handler or a subscription can learn about where it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from uuid import uuid4

from ._cancellation import CancellationToken
from ._ids import AgentId, AgentType, TopicId

T = TypeVar("T")

# What the local runtime is handling. `local` gives it its type.
local_envelope: ContextVar[Any] = ContextVar("greenroom.envelope", default=None)
# How other runtimes name the running actor. That holds until the local one starts on another envelope.
handling: ContextVar[tuple[AgentId, Any] | None] = ContextVar("greenroom.handling", default=None)
_subscribing: ContextVar[AgentType | None] = ContextVar("greenroom.subscribing", default=None)


class MessageContext:
    """What a handler is told about its message. The token and the id are made when first read."""

    __slots__ = ("_id", "_token", "is_rpc", "sender", "topic_id")

    outlives_envelope = False
    """Whether the durable engine has the message, so that the end of its envelope makes no dead letter."""
    only_commits = False
    """Whether that engine's handler has ended, and only its commit is left."""

    def __init__(
        self,
        sender: AgentId | None,
        topic_id: TopicId | None,
        is_rpc: bool,
        cancellation_token: CancellationToken | None = None,
        message_id: str | MessageContext | None = None,  # a context: share that one's id
    ) -> None:
        self.sender = sender
        self.topic_id = topic_id
        self.is_rpc = is_rpc
        self._token = cancellation_token
        self._id = message_id

    @property
    def cancellation_token(self) -> CancellationToken:
        """This message's own token, cancelled when its handler is."""
        if self._token is None:
            self._token = CancellationToken()
        return self._token

    @property
    def message_id(self) -> str:
        """The id that the sender gave, or a new one. All subscribers to a publish see the same."""
        if not isinstance(self._id, str):
            self._id = str(uuid4()) if self._id is None else self._id.message_id
        return self._id

    def __repr__(self) -> str:
        return f"MessageContext(sender={self.sender!r}, topic_id={self.topic_id!r}, is_rpc={self.is_rpc})"


@contextmanager
def _set(variable: ContextVar[T | None], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _running_actor() -> AgentId | None:
    envelope, named = local_envelope.get(), handling.get()
    if named and named[1] is envelope:
        return named[0]
    return envelope.actor.id if envelope else None


def watch_cancellation() -> Callable[[], bool]:
    """A function that says whether the message which the local runtime is now handling has been cancelled."""
    envelope = local_envelope.get()
    return lambda: envelope is not None and envelope.cancelled_with is not None


def require(value: T | None, what: str, where: str) -> T:
    if value is None:
        raise RuntimeError(f"{what} is known only {where}")
    return value


class MessageHandlerContext:
    """The actor whose handler is running."""

    @staticmethod
    def populate_context(ctx: AgentId) -> AbstractContextManager[None]:
        return _set(handling, (ctx, local_envelope.get()))

    @staticmethod
    def agent_id() -> AgentId:
        return require(_running_actor(), "The current agent", "inside a message handler")


class SubscriptionInstantiationContext:
    """The agent type whose subscriptions are being made."""

    @staticmethod
    def populate_context(ctx: AgentType) -> AbstractContextManager[None]:
        return _set(_subscribing, ctx)

    @staticmethod
    def agent_type() -> AgentType:
        return require(_subscribing.get(), "The agent type", "while an agent is being registered")


class DefaultTopicId(TopicId):
    """A topic whose source is the key of the running actor, or `default` outside a handler."""

    __slots__ = ()

    def __init__(self, type: str = "default", source: str | None = None) -> None:
        if source is None:
            agent = _running_actor()
            source = agent.key if agent else "default"
        super().__init__(type, source)

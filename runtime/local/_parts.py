"""Where the runtime in memory meets the durable engine, which a store brings."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from .._cancellation import CancellationToken
from .._context import MessageContext
from .._ids import AgentId, TopicId
from .._retries import RetryPolicy
from .._schedules import Clock, When
from .._subscriptions import Subscription, SubscriptionIndex
from ..serialization._codec import Codec
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._sender import Sender


class EngineOptions(NamedTuple):
    retention: float
    handover_timeout: float
    idle_timeout: float
    retry: RetryPolicy
    lease: float = 15.0
    is_cluster: bool = False
    """Then every type is durable, and subscriptions are the whole cluster's."""
    channel: Any = None
    """What carries hints, in place of the store's own way."""


class RuntimeParts(NamedTuple):
    codec: Codec
    clock: Clock
    actors: Actors
    dispatcher: Dispatcher
    sender: Sender
    subscriptions: SubscriptionIndex
    set_timer: Callable[[str, AgentId, Any, AgentId | None, When | None], None]
    """Sets or removes one that is kept in memory."""
    options: EngineOptions


class ActorCalls(Protocol):
    async def signal(self, id: AgentId, name: str, value: Any, message_id: str | None) -> None: ...

    async def answer(self, id: AgentId, ask_id: str, value: Any) -> None: ...

    async def cancel(self, id: AgentId) -> None: ...


class DurableEngine(Protocol):
    @property
    def calls(self) -> ActorCalls: ...

    async def until_idle(self) -> None: ...

    async def next_due(self) -> float:
        """When the first stored mail is due, of the types that are hosted here."""

    def on_clock_moved(self) -> None: ...

    def start(self) -> None:
        """The runtime has started, so stored mail may be handled."""

    async def wake_all(self) -> bool:
        """Queue the mail that is due now, as far as there is room. Says whether there may be more."""

    async def close_hosts(self) -> None: ...

    async def stop(self) -> None: ...

    async def declare(self, added: Subscription | None = None) -> None:
        """Store the durable types that are new, and a subscription if it is for one."""

    async def unsubscribe(self, subscription: Subscription) -> None: ...

    async def learn_class(self, id: AgentId) -> None: ...

    async def state_if_elsewhere(self, id: AgentId) -> bytes | None:
        """What is committed, unless the actor is at work here."""

    def holder(self) -> Any:
        """The durable handler with whose commit the running code's publishes and timers leave, if any."""

    def request_context(
        self, ctx: MessageContext, recipient: AgentId, key: str | None, is_handlers: bool
    ) -> MessageContext:
        """For a request that a durable actor may get, or makes. `key` is that of its step."""

    def request(
        self,
        message: Any,
        recipient: AgentId,
        ctx: MessageContext,
        token: CancellationToken | None,
        key: str | None,
    ) -> Awaitable[Any]: ...

    async def command(self, verb: Any, value: Any, id: AgentId) -> Any: ...

    def publish(
        self, message: Any, topic: TopicId, ctx: MessageContext, token: CancellationToken | None
    ) -> Awaitable[None]: ...

    def stores_timers(self, recipient: AgentId) -> bool: ...

    async def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None: ...

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, sender: AgentId | None
    ) -> CancellationToken: ...

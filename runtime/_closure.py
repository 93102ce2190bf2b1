"""An actor made of one function."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import Any, Literal, Protocol

from ._agent import BaseAgent
from ._cancellation import CancellationToken
from ._context import MessageContext, SubscriptionInstantiationContext
from ._errors import CantHandleException
from ._ids import AgentId, AgentType, TopicId
from ._protocols import AgentRuntime
from ._signatures import Signature
from ._subscriptions import Subscription
from ._traffic import note_unhandled
from .serialization._codec import msgpack_serializers


class ClosureContext(Protocol):
    """What a closure gets in place of `self`."""

    @property
    def id(self) -> AgentId: ...

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> Any: ...

    async def publish_message(
        self, message: Any, topic_id: TopicId, *, cancellation_token: CancellationToken | None = None
    ) -> None: ...


Closure = Callable[[ClosureContext, Any, MessageContext], Awaitable[Any]]
UnknownTypePolicy = Literal["error", "warn", "ignore"]


class ClosureAgent(BaseAgent):
    """Calls `closure(agent, message, ctx)` for the messages of the type that it is annotated with."""

    def __init__(
        self,
        description: str,
        closure: Closure | Signature,
        *,
        unknown_type_policy: UnknownTypePolicy = "warn",
    ) -> None:
        super().__init__(description)
        self._signature = closure if isinstance(closure, Signature) else Signature(closure)
        self._unknown_type_policy = unknown_type_policy

    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Any:
        takes = self._signature.types[0]
        if type(message) in takes or object in takes:
            return await self._signature.function(self, message, ctx)
        if self._unknown_type_policy == "error":
            raise CantHandleException(f"{self.id} does not take a {type(message).__name__}")
        if self._unknown_type_policy == "warn":
            note_unhandled(self, message, ctx)
        return None

    @classmethod
    async def register_closure(
        cls,
        runtime: AgentRuntime,
        type: str,
        closure: Closure,
        *,
        unknown_type_policy: UnknownTypePolicy = "warn",
        skip_direct_message_subscription: bool = False,
        description: str = "",
        subscriptions: Callable[[], Sequence[Subscription] | Awaitable[Sequence[Subscription]]] | None = None,
    ) -> AgentType:
        """Register `closure` as the handler of every actor of `type`."""
        signature = Signature(closure)  # now, while the names in its annotations are still in reach
        takes, returns = signature.types
        runtime.add_message_serializer(msgpack_serializers(*takes, *returns))
        agent_type = await cls.register(
            runtime,
            type,
            lambda: cls(description, signature, unknown_type_policy=unknown_type_policy),
            skip_direct_message_subscription=skip_direct_message_subscription,
        )
        if subscriptions:
            with SubscriptionInstantiationContext.populate_context(agent_type):
                made = subscriptions()
                for subscription in await made if isawaitable(made) else made:
                    await runtime.add_subscription(subscription)
        return agent_type

"""What a runtime knows of agent types, subscriptions and message types, wherever its actors run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from ._codec import Codec, MessageSerializer
from ._context import AgentInstantiationContext
from ._errors import UnknownRecipientError
from ._ids import AgentId, AgentType, agent_type_name
from ._protocols import Agent, AgentRuntime, AgentT
from ._subscriptions import Subscription, SubscriptionIndex

if TYPE_CHECKING:
    from ._actor import Actor


@dataclass(slots=True)
class Kind:
    """A registered agent type. One with no factory has only the instances that were registered."""

    factory: Callable[[], Agent | Awaitable[Agent]] | None
    expected_class: type | None = None
    actors: dict[str, Actor] = field(default_factory=dict)
    resting: dict[str, bytes] = field(default_factory=dict)  # saved states, where there is no store

    async def build(self, runtime: AgentRuntime, id: AgentId) -> Agent:
        """Call the factory, in a context from which the new agent learns its id and runtime."""
        if self.factory is None:
            raise UnknownRecipientError(f"No instance is registered as {id}")
        with AgentInstantiationContext.populate_context((runtime, id)):
            made = self.factory()
            agent: Agent = await made if isawaitable(made) else made
        if not isinstance(agent, self.expected_class or object) or not hasattr(agent, "on_message"):
            expected = (self.expected_class or Agent).__name__
            raise ValueError(f"The factory of {id.type!r} returned {type(agent).__name__}, not {expected}")
        if not hasattr(agent, "id"):  # it was made beforehand
            await agent.bind_id_and_runtime(id, runtime)
        return agent


class Registry:
    """The registration half of `AgentRuntime`. All of it works before the runtime is started."""

    def __init__(self) -> None:
        self.codec = Codec()
        self._kinds: dict[str, Kind] = {}
        self._subscriptions = SubscriptionIndex()

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], AgentT | Awaitable[AgentT]],
        *,
        expected_class: type[AgentT] | None = None,
    ) -> AgentType:
        """Have `agent_factory` build the actor for each key of `type`, when it is first needed."""
        name = agent_type_name(type)
        if not callable(agent_factory):
            raise TypeError(f"The factory of {name!r} must be callable, not {agent_factory!r}")
        if name in self._kinds:
            raise ValueError(f"The agent type {name!r} is already registered")
        self._kinds[name] = Kind(agent_factory, expected_class)
        return AgentType(name)

    async def add_subscription(self, subscription: Subscription) -> None:
        """Raises ValueError if it, or one with the same topic and agent type, is already there."""
        self._subscriptions.add(subscription)

    async def remove_subscription(self, id: str) -> None:
        self._subscriptions.remove(id)

    def add_message_serializer(
        self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None:
        """Teach `codec` a message type. Those that handlers are annotated with are added for you."""
        self.codec.add(serializer)

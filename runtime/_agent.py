"""The base class of actors."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self, TypeVar, overload

import anyio

from ._cancellation import CancellationToken
from ._context import MessageContext
from ._errors import SerializationError
from ._ids import AgentId, AgentMetadata, AgentType, TopicId
from ._instantiation import being_built
from ._protocols import Agent, AgentRuntime
from ._subscriptions import Subscription, TypePrefixSubscription, TypeSubscription
from ._supervision import Resume, Supervision
from ._support._logging import logger
from .serialization._codec import MessageSerializer
from .serialization._values import pack

AgentClass = TypeVar("AgentClass", bound=type["BaseAgent"])


class BaseAgent(ABC):
    """An actor that handles every message in `on_message_impl`."""

    max_concurrency: ClassVar[int | None]
    """How many messages it handles at once; None is unlimited. If unset, the runtime decides."""

    supervision: ClassVar[Supervision] = Resume()
    """What becomes of the actor when a handler raises."""

    durable: ClassVar[bool] = False
    """Whether its state, mail, timers and steps are kept in the runtime's store."""

    _class_topics: ClassVar[tuple[str, ...]] = ()
    _registered = False

    def __init__(self, description: str = "") -> None:
        if not isinstance(description, str):
            raise ValueError(f"An agent's description must be a string, not {description!r}")
        self._description = description
        if binding := being_built():
            self._runtime, self._id = binding

    async def bind_id_and_runtime(self, id: AgentId, runtime: AgentRuntime) -> None:
        # The id from `__init__` may be replaced: a factory also lends it to agents that it makes on the side.
        if self._registered and (self._id != id or self._runtime is not runtime):
            raise RuntimeError(f"This agent is already registered as {self._id}")
        self._runtime, self._id, self._registered = runtime, id, True

    @property
    def id(self) -> AgentId:
        try:
            return self._id
        except AttributeError:
            raise self._unbound() from None

    @property
    def runtime(self) -> AgentRuntime:
        try:
            return self._runtime
        except AttributeError:
            raise self._unbound() from None

    def _unbound(self) -> AttributeError:
        return AttributeError(f"This {type(self).__name__} has no id or runtime until it is registered")

    @property
    def type(self) -> str:
        return self.id.type

    @property
    def metadata(self) -> AgentMetadata:
        return AgentMetadata(type=self.id.type, key=self.id.key, description=self._description)

    def on_message(self, message: Any, ctx: MessageContext) -> Coroutine[Any, Any, Any]:
        return self.on_message_impl(message, ctx)  # not awaited here, to save a frame on every message

    @abstractmethod
    async def on_message_impl(self, message: Any, ctx: MessageContext) -> Any:
        """Handle a message. For a request, what this returns or raises reaches the caller."""

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Ask another actor, and wait for its reply."""
        return await self.runtime.send_message(
            message,
            recipient,
            sender=self._id,
            cancellation_token=cancellation_token,
            message_id=message_id,
            timeout=timeout,
        )

    async def publish_message(
        self, message: Any, topic_id: TopicId, *, cancellation_token: CancellationToken | None = None
    ) -> None:
        """Tell every subscriber to a topic, other than this actor."""
        await self.runtime.publish_message(
            message, topic_id, sender=self._id, cancellation_token=cancellation_token
        )

    def send_later(self, delay: float, message: Any, recipient: AgentId | None = None) -> CancellationToken:
        """Send a message after `delay` seconds, to this actor by default. The token calls it off."""
        return self.runtime.send_later(delay, message, recipient or self._id, sender=self._id)

    async def schedule(
        self,
        name: str,
        message: Any,
        recipient: AgentId | None = None,
        *,
        after: timedelta | float | None = None,
        at: datetime | None = None,
        every: timedelta | float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> None:
        """Have a message sent later, to this actor by default. The rules are those of the runtime's.

        `cron` takes an expression, or a name such as `@daily`.
        """
        await self.runtime.schedule(
            name,
            message,
            recipient or self._id,
            after=after,
            at=at,
            every=every,
            cron=cron,
            timezone=timezone,
            sender=self._id,
        )

    async def unschedule(self, name: str, recipient: AgentId | None = None) -> None:
        await self.runtime.unschedule(name, recipient or self._id)

    async def save_state(self) -> Mapping[str, Any]:
        """The actor's state, as plain data. To be passivated, an actor overrides this and `load_state`."""
        return {}

    async def load_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take on a state that `save_state` gave."""

    async def close(self) -> None:  # noqa: B027
        """Release what the actor holds. Called at shutdown, passivation, restart and stop."""

    @classmethod
    def _message_serializers(cls) -> Sequence[MessageSerializer[Any]]:
        return ()

    @classmethod
    async def register(
        cls,
        runtime: AgentRuntime,
        type: str,
        factory: Callable[[], Self | Awaitable[Self]],
        *,
        skip_class_subscriptions: bool = False,
        skip_direct_message_subscription: bool = False,
    ) -> AgentType:
        """Have `factory` build an actor of this class for each key of `type`, on its first message."""
        agent_type = await runtime.register_factory(type, factory, expected_class=cls)
        await cls._announce(
            runtime, agent_type.type, skip_class_subscriptions, skip_direct_message_subscription
        )
        return agent_type

    async def register_instance(
        self,
        runtime: AgentRuntime,
        agent_id: AgentId,
        *,
        skip_class_subscriptions: bool = True,
        skip_direct_message_subscription: bool = False,
    ) -> AgentId:
        """Make this object the actor `agent_id`."""
        await runtime.register_agent_instance(self, agent_id)
        await self._announce(
            runtime, agent_id.type, skip_class_subscriptions, skip_direct_message_subscription
        )
        return agent_id

    @classmethod
    async def _announce(cls, runtime: AgentRuntime, type: str, skip_class: bool, skip_direct: bool) -> None:
        runtime.add_message_serializer(cls._message_serializers())
        subscriptions: list[Subscription] = []
        if not skip_class:
            subscriptions += [TypeSubscription(topic, type) for topic in cls._class_topics]
        if not skip_direct:
            subscriptions.append(TypePrefixSubscription(f"{type}:", type))
        for subscription in subscriptions:
            with suppress(ValueError):  # another instance of the type has added it
                await runtime.add_subscription(subscription)


def type_subscription(topic_type: str) -> Callable[[AgentClass], AgentClass]:
    """Subscribe each type that the class is registered as to `topic_type`."""

    def decorate(cls: AgentClass) -> AgentClass:
        cls._class_topics = (*cls._class_topics, topic_type)
        return cls

    return decorate


@overload
def default_subscription(cls: AgentClass) -> AgentClass: ...
@overload
def default_subscription() -> Callable[[AgentClass], AgentClass]: ...
def default_subscription(cls: AgentClass | None = None) -> AgentClass | Callable[[AgentClass], AgentClass]:
    """Subscribe each type that the class is registered as to the `default` topic."""
    decorate: Callable[[AgentClass], AgentClass] = type_subscription("default")
    return decorate(cls) if cls else decorate


_EVERY_AGENTS = frozenset({"_description", "_runtime", "_id", "_registered"})


def has_state(agent: Agent) -> bool:
    cls = type(agent)
    return cls.save_state is not BaseAgent.save_state and cls.load_state is not BaseAgent.load_state


def require_state(agent: Agent, *, unless_bare: bool = False) -> None:
    """Refuse a durable actor that would lose its fields. One with none may be durable for its mail alone."""
    if has_state(agent):
        return
    cls = type(agent)
    has_half = cls.save_state is not BaseAgent.save_state or cls.load_state is not BaseAgent.load_state
    fields = sorted(vars(agent).keys() - _EVERY_AGENTS)
    if has_half or fields or not unless_bare:
        to_keep = f", to keep {', '.join(fields)}" if fields else ""
        raise ValueError(f"The durable {cls.__name__} needs save_state and load_state{to_keep}")


def unsaved_fields(agent: Agent) -> dict[str, bytes | int]:
    """Enough of an agent that has no `save_state` to tell later whether its handlers have changed it.

    A field that is not data, such as a client, counts only by which object it is.
    """
    found: dict[str, bytes | int] = {}
    for name in () if has_state(agent) else getattr(agent, "__dict__", {}).keys() - _EVERY_AGENTS:
        try:
            found[name] = pack(getattr(agent, name))
        except SerializationError:
            found[name] = id(getattr(agent, name))
    return found


async def close_agent(agent: Agent, id: AgentId) -> None:
    with anyio.CancelScope(shield=True):
        try:
            await agent.close()
        except Exception:
            logger.exception("%s failed to close", id)


class AgentProxy:
    """An id and its runtime, used like the actor itself."""

    def __init__(self, agent: AgentId, runtime: AgentRuntime) -> None:
        self.id = agent
        self._runtime = runtime

    @property
    def metadata(self) -> Awaitable[AgentMetadata]:
        return self._runtime.agent_metadata(self.id)

    async def send_message(
        self,
        message: Any,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> Any:
        return await self._runtime.send_message(
            message, self.id, sender=sender, cancellation_token=cancellation_token, message_id=message_id
        )

    async def save_state(self) -> Mapping[str, Any]:
        return await self._runtime.agent_save_state(self.id)

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._runtime.agent_load_state(self.id, state)

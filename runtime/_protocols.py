"""What agents, runtimes and stores expect of each other."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Protocol, TypeVar, runtime_checkable

from ._cancellation import CancellationToken
from ._context import MessageContext
from ._ids import AgentId, AgentMetadata, AgentType, TopicId
from ._subscriptions import Subscription
from .serialization._codec import MessageSerializer


@runtime_checkable
class Agent(Protocol):
    """An actor, as a runtime sees it. `BaseAgent` implements all but the handling."""

    @property
    def metadata(self) -> AgentMetadata: ...

    @property
    def id(self) -> AgentId: ...

    async def bind_id_and_runtime(self, id: AgentId, runtime: "AgentRuntime") -> None: ...

    async def on_message(self, message: Any, ctx: MessageContext) -> Any: ...

    async def save_state(self) -> Mapping[str, Any]: ...

    async def load_state(self, state: Mapping[str, Any]) -> None: ...

    async def close(self) -> None: ...


AgentT = TypeVar("AgentT", bound=Agent)


@runtime_checkable
class AgentRuntime(Protocol):
    """Where actors live. `LocalRuntime` documents each method."""

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Any: ...

    async def publish_message(
        self,
        message: Any,
        topic_id: TopicId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> None: ...

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, *, sender: AgentId | None = None
    ) -> CancellationToken: ...

    async def schedule(
        self,
        name: str,
        message: Any,
        recipient: AgentId,
        *,
        after: timedelta | float | None = None,
        at: datetime | None = None,
        every: timedelta | float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        sender: AgentId | None = None,
    ) -> None: ...

    async def unschedule(self, name: str, recipient: AgentId) -> None: ...

    async def signal(
        self, id: AgentId, name: str, value: Any = None, *, message_id: str | None = None
    ) -> None: ...

    async def answer(self, id: AgentId, ask_id: str, value: Any) -> None: ...

    async def cancel(self, id: AgentId) -> None: ...

    async def delete_actor(self, id: AgentId, *, sent: bool = False) -> None: ...

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], AgentT | Awaitable[AgentT]],
        *,
        expected_class: type[AgentT] | None = None,
    ) -> AgentType: ...

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId: ...

    def unregister(self, type: str | AgentType) -> None: ...

    async def add_subscription(self, subscription: Subscription) -> None: ...

    async def remove_subscription(self, id: str) -> None: ...

    def add_message_serializer(
        self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None: ...

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId: ...

    async def try_get_underlying_agent_instance(self, id: AgentId, type: type[AgentT] = ...) -> AgentT: ...

    async def agent_metadata(self, agent: AgentId) -> AgentMetadata: ...

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]: ...

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None: ...

    async def save_state(self) -> Mapping[str, Any]: ...

    async def load_state(self, state: Mapping[str, Any]) -> None: ...


class ActorStore(Protocol):
    """Keeps the packed state of durable and passivated actors, under the key `type/key`.

    With such a store, messages are not stored, and only one runtime may use an actor at a time.
    """

    async def load_actor(self, key: str) -> bytes | None:
        """What was last saved under `key`, if anything."""

    async def save_actor(self, key: str, data: bytes) -> None:
        """Replace what is saved under `key`, and return once that is safe from a crash."""

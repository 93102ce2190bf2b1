"""The runtime for actors on many machines."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from contextvars import Context
from typing import Any, Self

import anyio

from .._backend import detach
from .._errors import NotAccessibleError
from .._ids import AgentId, AgentMetadata, AgentType
from .._packing import unpack
from .._protocols import Agent, AgentT
from .._registry import Kind
from .._subscriptions import DefaultSubscription, Subscription, TypePrefixSubscription, TypeSubscription
from .._supervision import DeadLetter
from ._host import DEAD_LETTER_LIMIT, Host
from ._ledger import ClusterStore
from ._letters import id_at, load_dead_letter
from ._messaging import Messaging
from ._owner import Home
from ._post import Post
from ._tasks import Tasks


class NatsRuntime(Messaging):
    """One process of a cluster. It hosts the agent types that are registered on it, if any. Needs asyncio.

    Args:
        url: The NATS server, or several with commas between them.
        store: A PostgreSQL store, the same for the whole cluster.
        lease: Seconds after which a silent worker's actors move. Give every worker the same.
        idle_timeout: Seconds after which an unused actor is closed, and free to wake on any worker.
        request_timeout: Seconds for which a request waits, unless it has a `timeout` of its own.
        shutdown_timeout: Seconds for which `close` lets handlers finish before it leaves them to others.
        on_dead_letter: Called with each dead letter of the actors that are hosted here.
        connect_options: Passed to `nats.connect`: `user_credentials`, `token`, `tls` and so on.
    """

    def __init__(
        self,
        url: str,
        *,
        store: ClusterStore,
        lease: float = 15.0,
        idle_timeout: float = 60.0,
        request_timeout: float = 300.0,
        shutdown_timeout: float = 30.0,
        on_dead_letter: Callable[[DeadLetter], object] | None = None,
        connect_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not 1 <= lease <= 3600:
            raise ValueError(f"lease must be from 1 to 3,600 seconds, not {lease!r}")
        for name, seconds in ("idle_timeout", idle_timeout), ("request_timeout", request_timeout):
            if not seconds > 0:
                raise ValueError(f"{name} must be more than 0, not {seconds!r}")
        if not shutdown_timeout >= 0:
            raise ValueError(f"shutdown_timeout must be 0 or more, not {shutdown_timeout!r}")
        super().__init__()
        self._url, self._store, self._connect_options = url, store, connect_options or {}
        self._lease, self._idle_timeout = lease, idle_timeout
        self._request_timeout, self._shutdown_timeout = request_timeout, shutdown_timeout
        self._on_dead_letter = on_dead_letter
        self._dead_letters = deque(maxlen=DEAD_LETTER_LIMIT)
        self._hosted: dict[str, Kind] = {}  # also those that were unregistered, whose actors may be leaving
        self._patterns: dict[str, tuple[str, str]] = {}  # by subscription id
        self._waits = set()
        self._background = Tasks()
        self._exits, self._one_closer = AsyncExitStack(), anyio.Lock()
        self._parts = None

    # Starting and stopping

    async def __aenter__(self) -> Self:
        if asyncio._get_running_loop() is None:
            raise RuntimeError("NatsRuntime needs asyncio")
        if self._parts:
            raise RuntimeError("The runtime is open already")
        from ._broker import PATIENCE, Broker

        async with AsyncExitStack() as exits:
            ledger = await self._store.ledger()
            broker = await Broker.connect(self._url, self._lease, self._connect_options)
            exits.push_async_callback(broker.close)
            post = Post(broker, ledger)
            await exits.enter_async_context(broker.listening(f"reply.{post.id}", post.hear_reply))
            host = Host(Home(post, self.codec, self._idle_timeout, self._build, self._bury))
            exits.push_async_callback(post.errands.cancel)
            exits.push_async_callback(post.errands.wait, PATIENCE)
            exits.push_async_callback(self._background.cancel)
            exits.callback(self._end_waits)
            exits.push_async_callback(host.close, self._shutdown_timeout)
            self._parts = post, host
            self._background.start(post.chase())
            for pattern in list(self._patterns.values()):
                await ledger.subscribe(*pattern)
            for name in list(self._kinds):
                await host.add(name)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Finish the running handlers, hand this worker's actors on, and disconnect. Mail is kept."""
        if self._parts and self._handler():  # which cannot wait for its own end
            Context().run(detach, self.close)
            return
        with anyio.CancelScope(shield=True):
            async with self._one_closer:  # a second would disconnect while the first lets handlers finish
                await self._exits.aclose()

    # Agent types and subscriptions

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], AgentT | Awaitable[AgentT]],
        *,
        expected_class: type[AgentT] | None = None,
    ) -> AgentType:
        """Host a share of the actors of `type`. The cluster knows the type from then on."""
        registered = await super().register_factory(type, agent_factory, expected_class=expected_class)
        self._hosted[registered.type] = self._kinds[registered.type]
        if self._parts:
            try:
                await self._parts[1].add(registered.type)
            except BaseException:
                del self._kinds[registered.type]
                raise
        return registered

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        raise ValueError(f"{agent_id} may move to another worker, so it needs a factory to build it there")

    def unregister(self, type: str | AgentType) -> None:
        """Stop hosting a type here. Its actors move to other workers, or their mail waits for one."""
        name = type.type if isinstance(type, AgentType) else type
        self._subscriptions.forget(name)
        if self._kinds.pop(name, None) and self._parts:
            self._parts[1].remove(name)

    async def add_subscription(self, subscription: Subscription) -> None:
        """Subscribe a type for the whole cluster, until any worker removes the subscription."""
        if type(subscription) is TypeSubscription or type(subscription) is DefaultSubscription:
            pattern = subscription.topic_type, subscription.agent_type
        elif type(subscription) is TypePrefixSubscription:
            pattern = f"{subscription.topic_type_prefix}*", subscription.agent_type
        else:
            raise TypeError(f"Other workers cannot run {subscription!r}: subscribe to a type or to a prefix")
        if self._parts:
            await self._post.ledger.subscribe(*pattern)
        await super().add_subscription(subscription)
        self._patterns[subscription.id] = pattern

    async def remove_subscription(self, id: str) -> None:
        if self._parts and id in self._patterns:
            await self._post.ledger.unsubscribe(*self._patterns[id])
        await super().remove_subscription(id)
        del self._patterns[id]

    async def _build(self, id: AgentId) -> Agent:
        return await self._hosted[id.type].build(self, id)

    # Actors. These calls queue like messages.

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId:
        id = id_or_type if isinstance(id_or_type, AgentId) else AgentId(id_or_type, key)
        if not lazy:
            await self.agent_metadata(id)
        return id

    async def try_get_underlying_agent_instance(
        self,
        id: AgentId,
        type: type[AgentT] = Agent,  # type: ignore[assignment]
    ) -> AgentT:
        raise NotAccessibleError(f"{id} may be on any worker, so only messages can reach it")

    async def agent_metadata(self, agent: AgentId) -> AgentMetadata:
        metadata: AgentMetadata = await self._ask("metadata", None, agent)
        return metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        return dict(await self._ask("save_state", None, agent))

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await self._ask("load_state", dict(state), agent)

    async def save_state(self) -> Mapping[str, Any]:
        """The committed state of every actor in the cluster, by `type/key`. This does not queue."""
        states = await self._post.ledger.states()
        return {str(id_at(address)): unpack(data) for address, data in states.items()}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load what `save_state` gave. Ids whose type the cluster does not know are skipped."""
        for id, agent_state in [(AgentId.from_str(key), value) for key, value in state.items()]:
            if not await self._post.unknown(id.type):
                await self.agent_load_state(id, agent_state)

    # Dead letters

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The latest messages that failed on this worker with no caller to tell, oldest first."""
        return list(self._dead_letters)

    async def all_dead_letters(self) -> list[DeadLetter]:
        """The same for the whole cluster, from the store."""
        stored = await self._post.ledger.dead_letters(DEAD_LETTER_LIMIT)
        return [load_dead_letter(self.codec, data) for data in stored]

    def _bury(self, data: bytes) -> None:
        self._report(load_dead_letter(self.codec, data))

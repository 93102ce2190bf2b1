"""The runtime for actors on many machines. It is a local runtime on which every actor is durable."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Self

import anyio

from .._cancellation import CancellationToken
from .._errors import NotAccessibleError, RuntimeStoppedError
from .._ids import AgentId, AgentMetadata, AgentType, TopicId
from .._protocols import ActorStore, Agent, AgentT
from .._retries import RetryPolicy
from .._subscriptions import Subscription, stored_form
from .._supervision import DeadLetter
from .._turns import DefaultTimeout, outside_turn
from ..durable._engine import Engine
from ..durable._letters import id_at
from ..durable._records import dead_letter, load_dead
from ..local._parts import EngineOptions
from ..local._runtime import LocalRuntime
from ..local._sender import Phase
from ..serialization._values import unpack


class NatsRuntime(LocalRuntime):
    """One process of a cluster. It hosts the agent types that are registered on it, if any. Needs asyncio.

    A `RoutedAgent` meets these differences from `LocalRuntime`:

    - Every actor is durable. One with no `save_state` and `load_state` stays in its worker's memory once a
      handler has changed its fields, and starts afresh when that worker stops.
    - A process learns a message class from the actors that it registers. Otherwise, call
      `add_message_serializer(try_get_known_serializers_for_type(cls))`, and do so before you register, since
      stored messages are read at once.
    - Subscriptions belong to the whole cluster until you remove them. Only `TypeSubscription` and
      `TypePrefixSubscription` work.
    - A supervisor's `Stop`, and the budget of `Restart`, last until the actor moves or goes idle.
    - `stats()` and `dead_letters` are those of one process, while `save_state()` reads the whole cluster's.
    - There are no intervention handlers. `register_instance`, `try_get_underlying_agent_instance`, a
      `max_concurrency` other than 1 and an id of over 2,000 bytes are refused.

    Args:
        url: The NATS server, or several with commas between them.
        store: A PostgreSQL store, the same for the whole cluster.
        lease: Seconds after which a silent worker's actors move.
        idle_timeout: Seconds after which an unused actor is closed, and free to wake on any worker.
        request_timeout: Seconds for which a request waits, unless it has a `timeout` of its own.
        shutdown_timeout: Seconds for which `close` lets handlers finish before it leaves them to others.
        retention: Seconds for which an actor remembers a message's id, steps and reply.
        handover_timeout: Seconds for which mail that can't be taken here is left to other workers.
        on_dead_letter: Called with each dead letter of the actors that are hosted here.
        connect_options: Passed to `nats.connect`: `user_credentials`, `token`, `tls` and so on.
    """

    _durable: Engine

    def __init__(
        self,
        url: str,
        *,
        store: ActorStore,
        lease: float = 15.0,
        idle_timeout: float = 60.0,
        request_timeout: float = 300.0,
        shutdown_timeout: float = 20.0,
        retention: float = 86_400.0,
        handover_timeout: float = 120.0,
        retry: RetryPolicy | None = None,
        on_dead_letter: Callable[[DeadLetter], object] | None = None,
        connect_options: Mapping[str, Any] | None = None,
    ) -> None:
        from ._channel import NatsChannel

        if not 1 <= lease <= 3600:
            raise ValueError(f"lease must be from 1 to 3,600 seconds, not {lease!r}")
        for name, seconds in ("idle_timeout", idle_timeout), ("request_timeout", request_timeout):
            if not seconds > 0:
                raise ValueError(f"{name} must be more than 0, not {seconds!r}")
        self._channel, self._request_timeout = NatsChannel(url, connect_options or {}), request_timeout
        self._options = {"lease": lease, "idle_timeout": idle_timeout, "channel": self._channel}
        super().__init__(
            mailbox_size=None,
            store=store,
            retention=retention,
            handover_timeout=handover_timeout,
            retry=retry,
            shutdown_timeout=shutdown_timeout,
            on_dead_letter=on_dead_letter,
        )
        if self._durable is None:
            raise TypeError(f"A cluster needs a store from open_store, not {type(store).__name__}")
        self._actors.all_are_durable = True

    def _engine_options(self, defaults: EngineOptions) -> EngineOptions:
        return defaults._replace(is_cluster=True, **self._options)  # type: ignore[arg-type]

    # Starting and stopping

    async def __aenter__(self) -> Self:
        from ._jetstream import move_mail_to_store

        if asyncio._get_running_loop() is None:
            raise RuntimeError("NatsRuntime needs asyncio")
        if self._sender.phase is not Phase.NEW:
            raise RuntimeError("The runtime has been opened already")
        storage: Any = self._durable.storage
        await storage.prepare_for_cluster()
        await self._channel.open()
        try:
            await move_mail_to_store(self._channel.client, storage, self._durable.worker)
            await self._durable.hints.listen()
            await self._durable.declare()
        except BaseException:
            await self.close()
            raise
        self.start()
        return self

    async def _close(self) -> None:
        self._durable.leave()
        try:
            await super()._close()
        finally:
            with anyio.CancelScope(shield=True):
                await self._channel.close()

    async def _until_idle(self) -> None:
        """Until no actor of the types here has mail that is due, on whichever worker."""
        await super()._until_idle()
        while await self._durable.hosted.has_due_mail():
            await asyncio.sleep(0.02)
            await super()._until_idle()

    def _require_open(self) -> None:
        if self._sender.phase is Phase.NEW:
            raise RuntimeStoppedError("The runtime is not open: use `async with NatsRuntime(...)`")

    # Sending

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Ask an actor on any worker, and return or raise what its handler does, once that is committed.

        Cancelling the call cancels the handler. So does the timeout, which raises TimeoutError.
        """
        self._require_open()
        return await super().send_message(
            message,
            recipient,
            sender=sender,
            cancellation_token=cancellation_token,
            message_id=message_id,
            timeout=DefaultTimeout(self._request_timeout) if timeout is None else timeout,
        )

    async def publish_message(
        self,
        message: Any,
        topic_id: TopicId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> None:
        """Store a message for every subscriber but `sender`. A handler's waits for its commit."""
        self._require_open()
        with anyio.move_on_after(self._request_timeout):
            return await super().publish_message(
                message, topic_id, sender=sender, cancellation_token=cancellation_token, message_id=message_id
            )
        raise TimeoutError(f"A publish to {topic_id} was not stored within {self._request_timeout} s")

    # What differs, since an actor may be on any worker

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        raise ValueError(f"{agent_id} may move to another worker, so it needs a factory to build it there")

    async def add_subscription(self, subscription: Subscription) -> None:
        """Subscribe a type for the whole cluster, until any worker removes the subscription."""
        if stored_form(subscription) is None:
            raise TypeError(f"Other workers cannot run {subscription!r}: subscribe to a type or to a prefix")
        await super().add_subscription(subscription)

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId:
        id = await super().get(id_or_type, key)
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
        metadata: AgentMetadata = await self._command("metadata", None, agent)
        return metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        return dict(await self._command("save_state", None, agent))

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await self._command("load_state", dict(state), agent)

    async def delete_actor(self, id: AgentId, *, sent: bool = False) -> None:
        await self._command("delete", sent, id)

    async def _command(self, verb: Any, value: Any, id: AgentId) -> Any:
        """It queues like a message."""
        self._require_open()
        self._sender.admit(is_rpc=True)
        with anyio.move_on_after(self._request_timeout), outside_turn():
            return await self._durable.command(verb, value, id)
        raise TimeoutError(f"{id} did not reply within {self._request_timeout} s")

    async def save_state(self) -> Mapping[str, Any]:
        """The committed state of every actor in the cluster, by `type/key`. This does not queue."""
        states = await self._durable.storage.states()
        return {str(id_at(address)): unpack(data) for address, data in states.items()}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load what `save_state` gave. Ids whose type the cluster does not know are skipped."""
        for id, agent_state in [(AgentId.from_str(key), value) for key, value in state.items()]:
            if id.type in self._actors.types or await self._durable.storage.is_declared(id.type).get():
                await self.agent_load_state(id, agent_state)

    async def all_dead_letters(self) -> list[DeadLetter]:
        """The latest messages that failed on any worker with no caller to tell, oldest first."""
        stored = await self._durable.storage.dead_letters(1_000)
        return [dead_letter(self.codec, *load_dead(to, id, data)) for to, id, _, data in stored]

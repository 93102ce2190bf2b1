"""The runtime for actors on many machines."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from contextvars import Context
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

import anyio

from .._cancellation import CancellationToken
from .._errors import NotAccessibleError, RuntimeStoppedError
from .._ids import AgentId, AgentMetadata, AgentType, TopicId
from .._protocols import Agent, AgentT
from .._registry import Registration, new_type_name
from .._schedules import SCHEDULE, Clock, When, check_schedule, check_seconds, seconds_of
from .._subscriptions import (
    DefaultSubscription,
    Subscription,
    SubscriptionIndex,
    TypePrefixSubscription,
    TypeSubscription,
)
from .._supervision import DeadLetter, DeadLetterLog
from .._support._event_loop import detach
from .._turns import Outgoing, outside_turn, refuse_stray, send_from_turn
from ..durable._attempt import holding_handler
from ..durable._engine import Engine
from ..durable._ledger import ClusterStore, MailChange
from ..durable._letters import id_at
from ..durable._records import DEAD_LETTER_LIMIT, dead_letter, load_dead
from ..durable._timers import send_later, set_timer
from ..serialization._codec import Codec, MessageSerializer
from ..serialization._values import unpack
from ._host import Host, WorkerStats
from ._mailbox import HostServices
from ._post import Post
from ._sender import Sender, checked_address


class NatsRuntime:
    """One process of a cluster. It hosts the agent types that are registered on it, if any. Needs asyncio.

    Args:
        url: The NATS server, or several with commas between them.
        store: A PostgreSQL store, the same for the whole cluster.
        lease: Seconds after which a silent worker's actors move. Give every worker the same.
        replicas: How many servers keep the streams. None gives new streams as many as there are, up to 3.
        idle_timeout: Seconds after which an unused actor is closed, and free to wake on any worker.
        request_timeout: Seconds for which a request waits, unless it has a `timeout` of its own.
        shutdown_timeout: Seconds for which `close` lets handlers finish before it leaves them to others.
        retention: Seconds for which an actor remembers a message's id, steps and reply.
        handover_timeout: Seconds for which mail that can't be decoded here is left to other workers.
        on_dead_letter: Called with each dead letter of the actors that are hosted here.
        connect_options: Passed to `nats.connect`: `user_credentials`, `token`, `tls` and so on.
    """

    def __init__(
        self,
        url: str,
        *,
        store: ClusterStore,
        lease: float = 15.0,
        replicas: int | None = None,
        idle_timeout: float = 60.0,
        request_timeout: float = 300.0,
        shutdown_timeout: float = 30.0,
        retention: float = 86_400.0,
        handover_timeout: float = 120.0,
        on_dead_letter: Callable[[DeadLetter], object] | None = None,
        connect_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not 1 <= lease <= 3600:
            raise ValueError(f"lease must be from 1 to 3,600 seconds, not {lease!r}")
        if replicas is not None and (type(replicas) is not int or not 1 <= replicas <= 5):
            raise ValueError(f"replicas must be None, or from 1 to 5, not {replicas!r}")
        for name, seconds in ("idle_timeout", idle_timeout), ("request_timeout", request_timeout):
            if not seconds > 0:
                raise ValueError(f"{name} must be more than 0, not {seconds!r}")
        check_seconds(
            shutdown_timeout=shutdown_timeout, retention=retention, handover_timeout=handover_timeout
        )
        self.codec = Codec()
        self._url = url
        self.store = store
        self._connect_options = connect_options or {}
        self._lease = lease
        self._replicas = replicas
        self._idle_timeout = idle_timeout
        self._shutdown_timeout = shutdown_timeout
        self._dead_letters = DeadLetterLog(DEAD_LETTER_LIMIT, on_dead_letter)
        self._traffic = self._dead_letters.traffic
        self._sender = Sender(self.codec, self._traffic, request_timeout, self._expect)
        self._retention = retention
        self._handover_timeout = handover_timeout
        self._clock = Clock()
        self._open_engine: Engine | None = None
        self._subscriptions = SubscriptionIndex()
        self._types: set[str] = set()
        # Also of the types that were unregistered, whose actors may still be leaving.
        self._registrations: dict[str, Registration] = {}
        self._patterns: dict[str, tuple[str, str]] = {}  # by subscription id
        self._exits = AsyncExitStack()
        self._one_closer = anyio.Lock()
        self._host: Host | None = None  # while it is open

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

        def ask(key: str | None) -> Awaitable[Any]:
            return self._sender.ask("handle", message, recipient, sender, message_id, timeout, key)

        with cancellation_token.scope() if cancellation_token else nullcontext():
            return await send_from_turn(Outgoing("send", recipient, message, self.codec), ask)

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
        if not isinstance(topic_id, TopicId):
            raise TypeError(f"A topic must be a TopicId, not {topic_id!r}")
        if handler := holding_handler(self._engine):
            with cancellation_token.scope() if cancellation_token else nullcontext():
                await handler.publish(message, topic_id, sender, message_id)
        else:
            publish = partial(self._sender.publish, message, topic_id, sender, cancellation_token, message_id)
            await send_from_turn(Outgoing("publish", topic_id, message, self.codec), publish)

    def send_later(
        self, delay: float, message: Any, recipient: AgentId, *, sender: AgentId | None = None
    ) -> CancellationToken:
        """Store a message that is due after `delay` seconds, unless the token is cancelled first."""
        if not delay >= 0:
            raise ValueError(f"A delay must be 0 seconds or more, not {delay!r}")
        if not isinstance(recipient, AgentId):
            raise TypeError(f"A recipient must be an AgentId, not {recipient!r}")
        checked_address(recipient)
        refuse_stray("a timer")
        return send_later(self._engine, delay, message, recipient, sender)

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
    ) -> None:
        """Store a message that is due `after` a time, `at` one, `every` so often, or by `cron`.

        It replaces the recipient's schedule of that name.
        """
        when = When.given(self._clock.now(), after, at, every, cron, timezone)
        await self._set_timer(name, recipient, message, sender, when)

    async def unschedule(self, name: str, recipient: AgentId) -> None:
        await self._set_timer(name, recipient, None, None, None)

    async def advance_clock(self, by: timedelta | float) -> None:
        """For tests: move this worker's clock on, and wake the actors of its types that come due."""
        self._clock.offset += seconds_of("by", by)
        await self._sender.writes.wait(self._shutdown_timeout)
        if self._host:
            await self._host.wake_all()

    async def _set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        check_schedule(name, recipient)
        checked_address(recipient)
        if handler := holding_handler(self._engine):
            handler.set_timer(SCHEDULE + name, recipient, message, sender, when)
        else:
            await set_timer(self._engine, SCHEDULE + name, recipient, message, sender, when)

    def _expect(self, changes: Sequence[MailChange]) -> None:
        if self._host:
            self._host.poller.expect(changes)

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise RuntimeStoppedError("The runtime is not open: use `async with NatsRuntime(...)`")
        return self._open_engine

    # Starting and stopping

    async def __aenter__(self) -> Self:
        if asyncio._get_running_loop() is None:
            raise RuntimeError("NatsRuntime needs asyncio")
        if self._host:
            raise RuntimeError("The runtime is open already")
        from ._broker import Broker
        from ._connection import PATIENCE

        async with AsyncExitStack() as exits:
            ledger = await self.store.ledger()
            broker = await Broker.connect(self._url, self._lease, self._replicas, self._connect_options)
            exits.push_async_callback(broker.close)
            post = Post(broker, ledger)
            await exits.enter_async_context(broker.listening(f"reply.{post.id}", post.hear_reply))
            engine = Engine(
                ledger, self.codec, self._clock, self._sender, self._handover_timeout, self._traffic
            )
            host = Host(
                HostServices(
                    post,
                    engine,
                    self._idle_timeout,
                    self._retention,
                    self._build,
                    self._dead_letters.add,
                    self._erases_mail,
                )
            )
            exits.push_async_callback(post.tasks.cancel)
            exits.push_async_callback(post.tasks.wait, PATIENCE)
            exits.push_async_callback(self._sender.background.cancel)
            exits.push_async_callback(self._sender.writes.cancel)
            exits.push_async_callback(self._sender.writes.wait, max(self._shutdown_timeout, PATIENCE))
            exits.callback(self._stop_sending)
            exits.push_async_callback(host.close, self._shutdown_timeout)
            self._host, self._open_engine = host, engine
            self._sender.open(post)
            self._sender.background.start(post.chase())
            for pattern in list(self._patterns.values()):
                await ledger.subscribe(*pattern)
            for name in list(self._types):
                await host.add(name)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Finish the running handlers, hand this worker's actors on, and disconnect. Mail is kept."""
        if self._host and self._sender.handler():  # which cannot wait for its own end
            Context().run(detach, self.close)
            return
        with anyio.CancelScope(shield=True):
            async with self._one_closer:  # a second would disconnect while the first lets handlers finish
                await self._exits.aclose()

    def _stop_sending(self) -> None:
        self._host = self._open_engine = None
        self._sender.close()

    # Agent types and subscriptions

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], AgentT | Awaitable[AgentT]],
        *,
        expected_class: type[AgentT] | None = None,
    ) -> AgentType:
        """Host a share of the actors of `type`. The cluster knows the type from then on."""
        name = new_type_name(type, agent_factory, self._types)
        self._types.add(name)
        self._registrations[name] = Registration(agent_factory, expected_class)
        if self._host:
            try:
                await self._host.add(name)
            except BaseException:
                self._types.remove(name)
                raise
        return AgentType(name)

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        raise ValueError(f"{agent_id} may move to another worker, so it needs a factory to build it there")

    def unregister(self, type: str | AgentType) -> None:
        """Stop hosting a type here. Its actors move to other workers, or their mail waits for one."""
        name = type.type if isinstance(type, AgentType) else type
        self._subscriptions.forget(name)
        self._types.discard(name)
        if self._host:
            self._host.remove(name)

    async def add_subscription(self, subscription: Subscription) -> None:
        """Subscribe a type for the whole cluster, until any worker removes the subscription."""
        if type(subscription) is TypeSubscription or type(subscription) is DefaultSubscription:
            pattern = subscription.topic_type, subscription.agent_type
        elif type(subscription) is TypePrefixSubscription:
            pattern = f"{subscription.topic_type_prefix}*", subscription.agent_type
        else:
            raise TypeError(f"Other workers cannot run {subscription!r}: subscribe to a type or to a prefix")
        if self._host:
            await self._sender.post.ledger.subscribe(*pattern)
        self._subscriptions.add(subscription)
        self._patterns[subscription.id] = pattern

    async def remove_subscription(self, id: str) -> None:
        if self._host and id in self._patterns:
            await self._sender.post.ledger.unsubscribe(*self._patterns[id])
        self._subscriptions.remove(id)
        del self._patterns[id]

    def add_message_serializer(
        self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None:
        self.codec.add(serializer)

    async def _build(self, id: AgentId) -> Agent:
        return await self._registrations[id.type].build(self, id)

    def _erases_mail(self, id: AgentId) -> bool:
        return getattr(self._registrations[id.type].expected_class, "erase_mail", False) is True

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
        metadata: AgentMetadata = await self._sender.ask("metadata", None, agent)
        return metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        return dict(await self._sender.ask("save_state", None, agent))

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await self._sender.ask("load_state", dict(state), agent)

    async def delete_actor(self, id: AgentId, *, sent: bool = False) -> None:
        """Delete an actor's state, schedules and records, after the mail that it has by now.

        With `sent`, the schedules and dead letters that it has sent to others go too.
        """
        if (handler := self._sender.handler()) and checked_address(id) in dict(handler.chain("")):
            raise RuntimeError("An actor can't be deleted by a call from its own handler: use after_commit")
        with outside_turn():
            await self._sender.ask("delete", sent, id)

    async def save_state(self) -> Mapping[str, Any]:
        """The committed state of every actor in the cluster, by `type/key`. This does not queue."""
        states = await self._sender.post.ledger.states()
        return {str(id_at(address)): unpack(data) for address, data in states.items()}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load what `save_state` gave. Ids whose type the cluster does not know are skipped."""
        for id, agent_state in [(AgentId.from_str(key), value) for key, value in state.items()]:
            if not await self._sender.post.unknown(id.type):
                await self.agent_load_state(id, agent_state)

    # Watching

    def stats(self) -> WorkerStats:
        """Of this process alone."""
        actors, handlers = (self._host.count_actors(), self._host.handlers()) if self._host else (0, [])
        handlers.sort(key=lambda handler: -handler.seconds)
        totals = self._dead_letters.count, self._traffic.unheard, self._traffic.unhandled
        return WorkerStats(actors, tuple(handlers), *totals)

    async def _until_idle(self) -> None:
        await self._sender.writes.wait(self._shutdown_timeout)
        if self._host:
            await self._host.until_idle()

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The latest messages that failed on this worker with no caller to tell, oldest first."""
        return list(self._dead_letters.latest)

    async def all_dead_letters(self) -> list[DeadLetter]:
        """The same for the whole cluster, from the store."""
        stored = await self._sender.post.ledger.dead_letters(DEAD_LETTER_LIMIT)
        return [dead_letter(self.codec, *load_dead(id, data)) for id, _, data in stored]

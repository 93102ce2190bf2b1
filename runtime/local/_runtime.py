"""The runtime for actors in one process."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Self

import anyio

from .._errors import RuntimeStoppedError
from .._ids import AgentId, AgentMetadata, AgentType, agent_type_name
from .._intervention import InterventionHandler
from .._protocols import ActorStore, Agent, AgentT
from .._retries import RetryPolicy
from .._schedules import Clock, check_seconds, seconds_of
from .._subscriptions import Subscription, SubscriptionIndex
from .._supervision import DeadLetter, DeadLetterLog, RuntimeStats
from .._support._event_loop import detach, let_others_run
from .._support._future import Future
from .._support._logging import logger
from .._tracing import find_tracer
from .._turns import (
    current_recorder,
    current_scope,
    outside_turn,
)
from ..serialization._codec import Codec, MessageSerializer
from ..serialization._values import unpack
from ._actor import current
from ._dispatcher import Dispatcher
from ._lifecycle import Actors
from ._messaging import Messaging
from ._parts import ActorCalls, EngineOptions, RuntimeParts
from ._sender import Phase, Sender
from ._timers import Timers
from ._waits import describe

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_STORE_SECONDS = 3.0  # beyond `shutdown_timeout`, for which `close` waits for the last commits
_HOLD_SECONDS = 60.0  # for which an unused durable actor keeps its lease, unless `idle_timeout` says
_PATIENCE = 5.0  # for which a test's clock waits for running handlers


class LocalRuntime(Messaging):
    """Runs actors in the host's event loop. While it is idle and has no timers, it holds no task.

    Args:
        mailbox_size: How many messages may wait for one actor before senders do. None is unbounded.
        idle_timeout: Seconds after which an unused actor that has a factory and a state is passivated.
        store: Where durable and passivated actors are kept. Without one, only their state is, in memory.
        retention: Seconds for which a durable actor remembers a message's id, steps and reply.
        handover_timeout: Seconds for which stored mail that can't be decoded here is left to other processes.
        retry: For stored mail whose handler fails on a model's rate limit or outage.
        shutdown_timeout: Seconds for which `close` lets work drain before it cancels the rest.
        dead_letter_limit: How many of the latest dead letters are kept.
        on_dead_letter: Called with each dead letter.
        intervention_handlers: See each message, and may change or drop it.
        tracer_provider: Gets the spans, in place of OpenTelemetry's global provider.
    """

    _max_concurrency: ClassVar[int | None] = 1

    def __init__(
        self,
        *,
        mailbox_size: int | None = 10_000,
        idle_timeout: float | None = None,
        store: ActorStore | None = None,
        retention: float = 86_400.0,
        handover_timeout: float = 120.0,
        retry: RetryPolicy | None = None,
        shutdown_timeout: float = 20.0,
        dead_letter_limit: int = 1_000,
        on_dead_letter: Callable[[DeadLetter], object] | None = None,
        intervention_handlers: Sequence[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        if mailbox_size is not None and mailbox_size < 1:
            raise ValueError(f"mailbox_size must be None, or 1 or more, not {mailbox_size!r}")
        if idle_timeout is not None and not idle_timeout > 0:
            raise ValueError(f"idle_timeout must be None, or more than 0, not {idle_timeout!r}")
        check_seconds(
            shutdown_timeout=shutdown_timeout, retention=retention, handover_timeout=handover_timeout
        )
        if dead_letter_limit < 0:
            raise ValueError(f"dead_letter_limit must be 0 or more, not {dead_letter_limit!r}")
        self.codec = Codec()
        self._subscriptions = SubscriptionIndex()
        self._dead_letters = DeadLetterLog(dead_letter_limit, on_dead_letter)
        self.store: Any = store
        """As it was given. A `Store` has more than the runtime, in the layer below it, has a type for."""
        self._traffic = self._dead_letters.traffic
        self._actors = Actors(self, self._max_concurrency, idle_timeout, store)
        self._dispatcher = Dispatcher(self._actors, self._dead_letters)
        self._dispatcher.tracer = find_tracer(tracer_provider)
        self._sender = Sender(
            self._actors, self._dispatcher, self._subscriptions, self._dead_letters, mailbox_size or math.inf
        )
        self._clock = Clock()
        self._timers = Timers(self._clock)
        self._shutdown_timeout = shutdown_timeout
        self._interventions = tuple(intervention_handlers or ())
        self._origin = current_recorder()
        if store is not None and self._origin is not None:  # its actors outlive the turn, and record apart
            current_scope.get().announce("open_runtime", [])
        self._durable = None
        if make_engine := getattr(store, "_engine_for", None):
            options = self._engine_options(
                EngineOptions(
                    retention, handover_timeout, idle_timeout or _HOLD_SECONDS, retry or RetryPolicy()
                )
            )
            parts = (
                self._actors,
                self._dispatcher,
                self._sender,
                self._subscriptions,
                self._set_timer_in_memory,
            )
            self._durable = make_engine(RuntimeParts(self.codec, self._clock, *parts, options))

    def _engine_options(self, defaults: EngineOptions) -> EngineOptions:
        return defaults

    # Starting and stopping

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def start(self) -> None:
        """Let messages be handled, those that are already waiting too. A stopped runtime can start again."""
        if self._sender.phase not in (Phase.NEW, Phase.STOPPED):
            raise RuntimeError(f"The runtime cannot start: it is {self._sender.phase.name.lower()}")
        self._sender.phase = Phase.RUNNING
        self._dispatcher.tracer = self._dispatcher.tracer or find_tracer()
        self._dispatcher.scheduler.allow()
        if self._durable:
            self._durable.start()

    async def stop_when_idle(self) -> None:
        """Wait until no message is queued or being handled, then stop. Timers are not waited for."""
        self._require_started()
        await self._from_outside(self._stop_when_idle)

    async def stop_when(self, condition: Callable[[], bool], check_period: float = 0.02) -> None:
        """Check `condition` every `check_period` seconds, and `stop` once it holds."""
        self._require_started()
        while not condition():
            await anyio.sleep(check_period)
        await self.stop()

    async def stop(self, *, grace: float = 1.0) -> None:
        """End queued messages with `RuntimeStoppedError`, and running ones too after `grace` seconds."""
        self._require_started()
        await self._from_outside(lambda: self._shut_down(Phase.STOPPING, grace))

    async def close(self) -> None:
        """Refuse new work, drain for up to `shutdown_timeout`, cancel the rest, and close every actor.

        Raises `TimeoutError` if a state could not be saved in time. Timers in memory are dropped, and a
        durable actor's messages and schedules stay in the store.
        """
        await self._from_outside(self._close)

    def _require_started(self) -> None:
        if not Phase.RUNNING <= self._sender.phase < Phase.STOPPED:
            raise RuntimeError("The runtime is not started")

    async def _from_outside(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        """A handler cannot wait for its own end, so it only sets a shutdown going."""

        async def detached() -> None:
            current.set(None)
            await shut_down()

        if self._sender.in_own_handler():
            detach(detached)
        else:
            await shut_down()

    async def _stop_when_idle(self) -> None:
        await self._until_idle()
        await self._shut_down(Phase.STOPPING, 0)

    async def _until_idle(self) -> None:
        while self._durable and await self._durable.wake_all():
            await self._durable.until_idle()
            await self._dispatcher.until_idle()
        await self._dispatcher.until_idle()

    async def _close(self) -> None:
        deadline = anyio.current_time() + self._shutdown_timeout
        try:
            if self._durable:
                await self._durable.close_hosts()
            left = deadline - anyio.current_time() if self._sender.phase is not Phase.NEW else 0
            await self._shut_down(Phase.DRAINING, left)
        finally:
            self._sender.phase = Phase.CLOSED
            with anyio.CancelScope(shield=True), self._actors.patience.until(deadline):
                await self._actors.close()

    async def _shut_down(self, phase: Phase, timeout: float) -> None:
        dispatcher, give_up_at = self._dispatcher, anyio.current_time() + timeout + _STORE_SECONDS
        self._sender.phase = max(self._sender.phase, phase)
        self._timers.cancel_all()
        try:
            if dispatcher.pending and self._sender.phase < Phase.STOPPED:
                if phase is Phase.STOPPING:
                    dispatcher.refuse_waiting(self._actors.all(), _stopped)
                with anyio.move_on_after(timeout):
                    await dispatcher.until_idle()
        finally:
            self._sender.phase = max(self._sender.phase, Phase.STOPPED)
            dispatcher.scheduler.allow(0)
            self._timers.cancel_all()
            if self._durable is None or phase is not Phase.DRAINING:
                await self._cut_off()
            else:  # a store that is away would hold this up for its whole `outage_timeout`
                with anyio.move_on_after(max(give_up_at - anyio.current_time(), 1), shield=True) as wait:
                    await Future.of(self._cut_off).get()
                if wait.cancelled_caught:
                    logger.warning("Closing before the store and all handlers have answered")

    async def _cut_off(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher.pending:
            with self._actors.patience.until(anyio.current_time()):
                await dispatcher.abort(_stopped)
        dispatcher.scheduler.drop_done()
        if self._durable:
            with anyio.CancelScope(shield=True):
                await self._durable.stop()

    # Agent types and subscriptions. All of it works before the runtime is started.

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], AgentT | Awaitable[AgentT]],
        *,
        expected_class: type[AgentT] | None = None,
    ) -> AgentType:
        """Have `agent_factory` build the actor for each key of `type`, when it is first needed."""
        self._actors.add_factory(name := agent_type_name(type), agent_factory, expected_class)
        return AgentType(name)

    async def add_subscription(self, subscription: Subscription) -> None:
        """Raises ValueError if it, or one with the same topic and agent type, is already there."""
        self._subscriptions.add(subscription)
        if self._durable:
            await self._durable.declare(subscription)

    async def remove_subscription(self, id: str) -> None:
        if self._durable:
            await self._durable.unsubscribe(self._subscriptions[id])
        self._subscriptions.remove(id)

    def add_message_serializer(
        self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None:
        """Teach `codec` a message type. Those that handlers are annotated with are added for you."""
        self.codec.add(serializer)

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        """Make an existing object the actor `agent_id`. It is never passivated or restarted."""
        await self._actors.add_instance(agent_instance, agent_id)
        return agent_id

    def unregister(self, type: str | AgentType) -> None:
        """Forget an agent type, with its subscriptions and its actors, which are not closed.

        Running handlers finish, and queued messages end with `UnknownRecipientError`. Those of a durable
        type are stored instead, and wait for a runtime that has it. This is safe at any moment and on any
        thread, as a finalizer needs, and does nothing for an unknown type.
        """
        name = type.type if isinstance(type, AgentType) else type
        self._subscriptions.forget(name)
        self._actors.durable_types.discard(name)
        if kind := self._actors.types.pop(name, None):
            actors, kind.actors = kind.actors, {}  # they refer back to it
            self._dispatcher.refuse_unregistered(list(actors.copy().values()))

    def _dissolve(self) -> None:
        """For an owner that will never use it again. Its parts refer to each other, and this frees them."""
        if not self._dispatcher.pending:
            vars(self._actors).clear()
            vars(self._dispatcher).clear()

    # Actors

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId:
        """The id for a type and key. Unless `lazy`, its actor is built too."""
        id = id_or_type if isinstance(id_or_type, AgentId) else AgentId(id_or_type, key)
        if not lazy:
            await self._actors.agent(id)
        return id

    async def try_get_underlying_agent_instance(
        self,
        id: AgentId,
        type: type[AgentT] = Agent,  # type: ignore[assignment]
    ) -> AgentT:
        """The object behind an id, built if need be. Calls on it bypass the mailbox."""
        agent = await self._actors.agent(id)
        if not isinstance(agent, type):
            raise TypeError(f"{id} is a {agent.__class__.__name__}, not a {type.__name__}")
        return agent

    async def agent_metadata(self, agent: AgentId) -> AgentMetadata:
        return (await self._actors.agent(agent)).metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        """An actor's state right now, even halfway through a message."""
        if (
            self._durable
            and agent.type in self._actors.durable_types
            and (data := await self._durable.state_if_elsewhere(agent))
        ):
            return dict(unpack(data))
        return await (await self._actors.agent(agent)).save_state()

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await self._actors.learn_class(agent)
        if self._durable and agent.type in self._actors.durable_types:
            await self._durable.command("load_state", dict(state), agent)
        else:
            await self._actors.load_state(agent, state)

    async def delete_actor(self, id: AgentId, *, sent: bool = False) -> None:
        """Delete a durable actor's state, mail, schedules and records, once its running handler has ended.

        With `sent`, the mail, schedules and dead letters that it has sent to others go too.
        """
        if self._durable is None or id.type not in self._actors.durable_types:
            raise ValueError(f"{id.type!r} is not registered as durable, on a store from open_store")
        with outside_turn():
            await self._durable.command("delete", sent, id)

    async def save_state(self) -> Mapping[str, Any]:
        """The state of each actor by `type/key`, except those that are passivated to a store.

        It waits for an actor that is handling a message.
        """
        return await self._actors.states(self._dispatcher.between_messages)

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load what `save_state` gave. Ids whose type is not registered here are skipped."""
        for id, agent_state in [(AgentId.from_str(key), value) for key, value in state.items()]:
            if id.type in self._actors.types:
                await self.agent_load_state(id, agent_state)

    # Actors that wait

    async def signal(
        self, id: AgentId, name: str, value: Any = None, *, message_id: str | None = None
    ) -> None:
        """Store a signal for a durable actor's `wait_for`. One that comes early is kept.

        Signals of one name with the same `message_id` count as one, within the retention time.
        """
        await self._calls(id).signal(id, name, value, message_id)

    async def answer(self, id: AgentId, ask_id: str, value: Any) -> None:
        """Store the answer to one of the asks that `store.actors.asks()` lists."""
        await self._calls(id).answer(id, ask_id, value)

    async def cancel(self, id: AgentId) -> None:
        """Have the actor's current message raise `Cancelled`, at its current or next wait or step."""
        await self._calls(id).cancel(id)

    def _calls(self, id: AgentId) -> ActorCalls:
        if not isinstance(id, AgentId):
            raise TypeError(f"An actor's id must be an AgentId, not {id!r}")
        if self._durable is None or not self._may_be_stored(id):
            raise ValueError(f"{id} is not a durable actor on a store from open_store")
        self._sender.admit(is_rpc=True)
        return self._durable.calls

    async def advance_clock(self, by: timedelta | float) -> None:
        """For tests: move the clock of timers, sleeps, timeouts, retries and expiries.

        It stops at each time that comes due, and lets the handlers run. A recurring schedule fires once.
        """
        clock, durable = self._clock, self._durable
        clock.target = max(clock.target, clock.offset) + seconds_of("by", by)
        is_settled = await self._settle()
        while (left := clock.target - clock.offset) > 0:
            stored = await durable.next_due() - clock.now() if durable else math.inf
            seconds = min(each for each in (left, stored, self._timers.seconds_to_next()) if each > 0)
            clock.offset = clock.target if seconds == left or not is_settled else clock.offset + seconds
            await self._timers.advance(seconds if is_settled else left)
            if durable:
                durable.on_clock_moved()
                await durable.wake_all()
            is_settled = is_settled and await self._settle()

    async def _settle(self) -> bool:
        """Wait until nothing runs, unless that takes long: a handler may be waiting for the test itself."""
        if self._sender.phase is not Phase.RUNNING or self._sender.in_own_handler():
            return False
        with anyio.move_on_after(_PATIENCE):
            await let_others_run()
            await self._until_idle()
            return True
        return False

    # Watching

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The latest messages that failed with no caller to tell, oldest first."""
        return list(self._dead_letters.latest)

    @property
    def unprocessed_messages_count(self) -> int:
        """How many messages have not started."""
        return self.stats().queued

    def stats(self) -> RuntimeStats:
        """Counts of actors, messages and failures. It takes time in proportion to the number of actors."""
        actors = self._actors.all()
        handlers, depths = [], {}
        for actor in actors:
            if actor.running:
                started = [describe(envelope) for envelope in actor.running if envelope.scope is not None]
                handlers += started
                if depth := len(actor.running) - len(started) + len(actor.queue or ()):
                    depths[actor.id] = depth
        return RuntimeStats(
            actors=sum(actor.agent is not None for actor in actors),
            running=len(handlers),
            queued=sum(depths.values()),
            queue_depths=depths,
            timers=len(self._timers),
            handled=self._dispatcher.handled,
            failures=self._dispatcher.failures,
            restarts=self._actors.restarts,
            dead_letters=self._dead_letters.count,
            unheard=self._traffic.unheard,
            unhandled=self._traffic.unhandled,
            handlers=tuple(sorted(handlers, key=lambda handler: -handler.seconds)),
        )


def _stopped(_: object) -> RuntimeStoppedError:
    return RuntimeStoppedError("The runtime stopped before the message was handled")

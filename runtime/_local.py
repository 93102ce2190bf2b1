"""The runtime for actors in one process."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import anyio

from ._actors import Actors
from ._backend import detach
from ._context import current
from ._dispatch import Dispatcher
from ._errors import RuntimeStoppedError
from ._ids import AgentId, AgentMetadata, AgentType
from ._intervention import InterventionHandler
from ._messaging import Messaging, Phase
from ._protocols import ActorStore, Agent, AgentT
from ._supervision import DeadLetter, RuntimeStats
from ._tracing import find_tracer

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


class LocalRuntime(Messaging):
    """Runs actors in the host's event loop. While it is idle and has no timers, it holds no task.

    Args:
        mailbox_size: How many messages may wait for one actor before senders do. None is unbounded.
        idle_timeout: Seconds after which an unused actor that has a factory and a state is passivated.
        store: Where durable and passivated actors keep their state. Without one, that is in memory.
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
        shutdown_timeout: float = 30.0,
        dead_letter_limit: int = 1_000,
        on_dead_letter: Callable[[DeadLetter], object] | None = None,
        intervention_handlers: Sequence[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        if mailbox_size is not None and mailbox_size < 1:
            raise ValueError(f"mailbox_size must be None, or 1 or more, not {mailbox_size!r}")
        if idle_timeout is not None and not idle_timeout > 0:
            raise ValueError(f"idle_timeout must be None, or more than 0, not {idle_timeout!r}")
        if not shutdown_timeout >= 0:
            raise ValueError(f"shutdown_timeout must be 0 or more, not {shutdown_timeout!r}")
        if dead_letter_limit < 0:
            raise ValueError(f"dead_letter_limit must be 0 or more, not {dead_letter_limit!r}")
        super().__init__()
        self._actors = Actors(self, self._kinds, self._max_concurrency, idle_timeout, store)
        self._dispatcher = Dispatcher(self._actors, self._bury)
        self._dispatcher.tracer = find_tracer(tracer_provider)
        self._phase = Phase.NEW
        self._mailbox_size = mailbox_size or math.inf
        self._shutdown_timeout = shutdown_timeout
        self._interventions = tuple(intervention_handlers or ())
        self._timers = set()
        self._dead_letters = []  # an empty deque is 760 bytes, and each team has a runtime
        self._dead_letter_limit = dead_letter_limit
        self._dead_letter_count = 0
        self._on_dead_letter = on_dead_letter

    # Starting and stopping

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def start(self) -> None:
        """Let messages be handled, those that are already waiting too. A stopped runtime can start again."""
        if self._phase not in (Phase.NEW, Phase.STOPPED):
            raise RuntimeError(f"The runtime cannot start: it is {self._phase.name.lower()}")
        self._phase = Phase.RUNNING
        self._dispatcher.tracer = self._dispatcher.tracer or find_tracer()
        self._dispatcher.scheduler.allow()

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
        """Refuse new work, drain for up to `shutdown_timeout`, cancel the rest, and close every actor."""
        await self._from_outside(self._close)

    def _require_started(self) -> None:
        if not Phase.RUNNING <= self._phase < Phase.STOPPED:
            raise RuntimeError("The runtime is not started")

    async def _from_outside(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        """A handler cannot wait for its own end, so it only sets a shutdown going."""

        async def detached() -> None:
            current.set(None)
            await shut_down()

        if self._in_own_handler():
            detach(detached)
        else:
            await shut_down()

    async def _stop_when_idle(self) -> None:
        await self._dispatcher.until_idle()
        await self._shut_down(Phase.STOPPING, 0)

    async def _close(self) -> None:
        try:
            await self._shut_down(
                Phase.DRAINING, self._shutdown_timeout if self._phase is not Phase.NEW else 0
            )
        finally:
            self._phase = Phase.CLOSED
            with anyio.CancelScope(shield=True):
                await self._actors.close()

    async def _shut_down(self, phase: Phase, timeout: float) -> None:
        dispatcher = self._dispatcher
        self._phase = max(self._phase, phase)
        self._cancel_timers()
        try:
            if dispatcher.pending and self._phase < Phase.STOPPED:
                if phase is Phase.STOPPING:
                    dispatcher.refuse_waiting(self._actors.all(), _stopped)
                with anyio.move_on_after(timeout):
                    await dispatcher.until_idle()
        finally:
            self._phase = max(self._phase, Phase.STOPPED)
            dispatcher.scheduler.allow(0)
            self._cancel_timers()
            if dispatcher.pending:
                await dispatcher.abort(_stopped)
            if not dispatcher.pending:
                dispatcher.scheduler.ready.clear()  # of those that were refused

    # Actors

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        """Make an existing object the actor `agent_id`. It is never passivated or restarted."""
        await self._actors.add_instance(agent_instance, agent_id)
        return agent_id

    def unregister(self, type: str | AgentType) -> None:
        """Forget an agent type, with its subscriptions and its actors, which are not closed.

        Running handlers finish, and queued messages end with `UnknownRecipientError`. This is safe at any
        moment and on any thread, as a finalizer needs, and does nothing for an unknown type.
        """
        name = type.type if isinstance(type, AgentType) else type
        self._subscriptions.forget(name)
        if kind := self._kinds.pop(name, None):
            self._dispatcher.refuse_unregistered(list(kind.actors.copy().values()))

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
        return await (await self._actors.agent(agent)).save_state()

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await self._actors.load_state(agent, state)

    async def save_state(self) -> Mapping[str, Any]:
        """The state of each actor by `type/key`, except those that are passivated to a store."""
        return await self._actors.states()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load what `save_state` gave. Ids whose type is not registered here are skipped."""
        for id, agent_state in [(AgentId.from_str(key), value) for key, value in state.items()]:
            if id.type in self._kinds:
                await self._actors.load_state(id, agent_state)

    # Watching

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The latest messages that failed with no caller to tell, oldest first."""
        return list(self._dead_letters)

    @property
    def unprocessed_messages_count(self) -> int:
        """How many messages have not started."""
        return self.stats().queued

    def stats(self) -> RuntimeStats:
        """Counts of actors, messages and failures. It takes time in proportion to the number of actors."""
        actors = self._actors.all()
        running, depths = 0, {}
        for actor in actors:
            if actor.running:
                started = sum(delivery.scope is not None for delivery in actor.running)
                running += started
                if depth := len(actor.running) - started + len(actor.queue or ()):
                    depths[actor.id] = depth
        return RuntimeStats(
            actors=sum(actor.agent is not None for actor in actors),
            running=running,
            queued=sum(depths.values()),
            queue_depths=depths,
            timers=sum(not timer.is_cancelled() for timer in self._timers),
            handled=self._dispatcher.handled,
            failures=self._dispatcher.failures,
            restarts=self._actors.restarts,
            dead_letters=self._dead_letter_count,
        )


def _stopped(_: object) -> RuntimeStoppedError:
    return RuntimeStoppedError("The runtime stopped before the message was handled")


class SingleThreadedAgentRuntime(LocalRuntime):
    """`LocalRuntime` with AutoGen's defaults: an actor's handlers overlap, and mailboxes are unbounded.

    A publish after `stop` waits for the next `start`. With `ignore_unhandled_exceptions=False`, stopping
    raises the first error that a subscriber met.
    """

    _max_concurrency = None

    def __init__(
        self,
        *,
        intervention_handlers: Sequence[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
        ignore_unhandled_exceptions: bool = True,
    ) -> None:
        super().__init__(
            mailbox_size=None,
            shutdown_timeout=1.0,
            on_dead_letter=None if ignore_unhandled_exceptions else self._remember,
            intervention_handlers=intervention_handlers,
            tracer_provider=tracer_provider,
        )
        self._unhandled: BaseException | None = None

    async def process_next(self) -> None:
        """On a runtime that is not started, start the next waiting message."""
        if self._phase in (Phase.NEW, Phase.STOPPED):
            self._dispatcher.scheduler.allow(1)
        await self._dispatcher.scheduler.until_taken()
        self._raise_unhandled()

    def _admit(self, is_rpc: bool) -> None:
        if is_rpc or self._phase is not Phase.STOPPED or self._in_own_handler():
            super()._admit(is_rpc)

    async def _shut_down(self, phase: Phase, timeout: float) -> None:
        await super()._shut_down(phase, timeout)
        self._raise_unhandled()

    def _remember(self, letter: DeadLetter) -> None:
        if self._unhandled is None and not isinstance(letter.error, RuntimeStoppedError):
            self._unhandled = letter.error

    def _raise_unhandled(self) -> None:
        error, self._unhandled = self._unhandled, None
        if error is not None:
            raise error

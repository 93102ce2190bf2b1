"""The life of an actor: built on demand, supervised, saved, passivated and closed."""

import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context
from copy import deepcopy
from functools import partial
from inspect import isclass
from itertools import islice
from typing import Any

import anyio

from .._agent import BaseAgent, has_state, require_state, unsaved_fields
from .._errors import DeadlockError, UnknownRecipientError
from .._ids import AgentId
from .._instantiation import being_built
from .._protocols import ActorStore, Agent, AgentRuntime
from .._supervision import Restart, Resume, Stop, Supervision, add_failure
from .._support._event_loop import detach
from .._support._logging import logger
from .._turns import joins_turn
from ..serialization._values import pack, unpack
from ._actor import ActorCell, ActorType, Directive, Factory
from ._mailbox import Envelope
from ._patience import Patience

_BATCH = 100  # actors saved at once, so that a store can commit them together
_BATCH_SECONDS = 0.1  # for which a batch may hold up the next, since one of its actors may hang


class Actors:
    """Finds, builds and retires the actors of one runtime."""

    occupy: Callable[[ActorCell], AbstractContextManager[None]]  # the dispatcher sets it
    # These two are set if the store can keep mail.
    committed_state: Callable[[ActorCell], Awaitable[bytes | None]] | None = None
    on_new_type: Callable[[str], None]
    all_are_durable = False

    def __init__(
        self,
        runtime: AgentRuntime,
        max_concurrency: int | None,
        idle_timeout: float | None,
        store: ActorStore | None,
    ) -> None:
        self.idle_timeout = idle_timeout
        self.restarts = 0
        self.patience = Patience()
        self._runtime = runtime
        self.types: dict[str, ActorType] = {}
        self.durable_types: set[str] = set()
        """Those whose actors go through the engine."""
        self._max_concurrency = max_concurrency
        self._store = store
        self._last_used: OrderedDict[ActorCell, float] = OrderedDict()  # oldest first
        self._sweeper: anyio.CancelScope | None = None
        self._unclosed: deque[ActorCell] | None = None  # from when `close` is first called
        self._one_closer: anyio.Lock | None = None

    def all(self) -> list[ActorCell]:
        # Copies, because a finalizer may unregister a type at any moment.
        return [actor for kind in self.types.copy().values() for actor in kind.actors.values()]

    def find(self, type: str, key: str) -> ActorCell:
        """The actor with this id, which may have no agent yet. Use it before the next `await`."""
        kind = self.types.get(type)
        if kind is None:
            raise UnknownRecipientError(f"Recipient not found: no agent type {type!r} is registered")
        actor = kind.actors.get(key)
        if actor is None:
            if kind.factory is None:
                raise UnknownRecipientError(f"Recipient not found: no instance is registered as {type}/{key}")
            actor = kind.actors[key] = ActorCell(AgentId(type, key), kind)
        elif actor.directive and (refusal := actor.refusal()):
            raise refusal
        return actor

    def may_be_durable(self, type: str) -> bool:
        """A factory's class may not be known until it has built an agent."""
        kind = self.types.get(type)
        return kind is not None and (type in self.durable_types or not kind.is_class_known)

    def place(self, id: AgentId) -> ActorCell | None:
        """As `find`, though the actor may have been stopped. None if its type is not registered."""
        if (kind := self.types.get(id.type)) is None:
            return None
        return kind.actors.get(id.key) or kind.actors.setdefault(id.key, ActorCell(id, kind))

    def note_class(self, type: str, agent_or_class: object) -> None:
        """Learn what can be told of a type from its agent, its class or its factory."""
        kind, is_durable = self.types.get(type), getattr(agent_or_class, "durable", False)
        if kind is None or kind.is_class_known:
            return
        if is_durable and self._store is None:
            raise ValueError(
                f"The agent type {type!r} is durable, and the runtime has no store to keep it in. "
                'Pass store=. A test can use open_store(":memory:").'
            )
        kind.is_class_known = self.all_are_durable or hasattr(agent_or_class, "on_message")
        kind.agent_class = agent_or_class if isclass(agent_or_class) else agent_or_class.__class__
        if self.committed_state and (is_durable or self.all_are_durable):
            self.durable_types.add(type)
        if self.committed_state and self.may_be_durable(type):
            self.on_new_type(type)

    async def learn_class(self, id: AgentId) -> None:
        """Build an actor if nothing else can tell whether its type is durable."""
        if id.type not in self.durable_types and self.may_be_durable(id.type):
            await self.agent(id)

    def add_factory(self, type: str, factory: Factory, expected_class: type | None) -> None:
        if not callable(factory):
            raise TypeError(f"The factory of {type!r} must be callable, not {factory!r}")
        if type in self.types:
            raise ValueError(f"The agent type {type!r} is already registered")
        self.types[type] = ActorType(factory, expected_class)
        try:
            self.note_class(type, expected_class or factory)
        except ValueError:
            del self.types[type]
            raise

    async def add_instance(self, agent: Agent, id: AgentId) -> None:
        kind = self.types.get(id.type) or ActorType(None, type(agent), is_class_known=True)
        if kind.factory is not None:
            raise ValueError(f"The agent type {id.type!r} is already registered, with a factory")
        if id.key in kind.actors:
            raise ValueError(f"An instance is already registered as {id}")
        if kind.expected_class is not type(agent):
            raise ValueError(f"The instances of the agent type {id.type!r} must all be of one class")
        if getattr(agent, "durable", False) or isinstance(getattr(agent, "supervision", None), Restart):
            raise ValueError(f"{id} is durable or restarts, so it needs a factory to build it again")
        actor = ActorCell(id, kind)
        actor.agent, actor.limit = agent, self._limit(agent)
        await agent.bind_id_and_runtime(id, self._runtime)
        self.types.setdefault(id.type, kind).actors[id.key] = actor

    async def agent(self, id: AgentId) -> Agent:
        """The agent with this id, built if need be. This does not queue behind its messages."""
        while (actor := self.find(id.type, id.key)).changing:
            await self._await_change(actor)
        agent = await self.activate(actor) if actor.agent is None else actor.agent
        self.touch(actor)
        return agent

    async def activate(self, actor: ActorCell) -> Agent:
        """Give an actor the agent that should handle its next message."""
        while actor.changing:
            await self._await_change(actor)
        await self.settle(actor)
        if refusal := actor.refusal():
            raise refusal
        if actor.agent is None:
            with actor.change():
                agent = await actor.kind.build(self._runtime, actor.id)
                try:
                    self.note_class(actor.id.type, agent)
                    limit = self._limit(agent)
                    durable = actor.id.type in self.durable_types or getattr(agent, "durable", False)
                    actor.carried = {}
                    if (durable or self._is_saved(agent)) and (data := await self._read(actor)) is not None:
                        await self._load(actor, agent, data, is_durable=durable)
                except BaseException:
                    await self._close_agent(actor, agent)
                    raise
                actor.agent, actor.limit, actor.durable = agent, limit, durable
                if durable:
                    actor.as_built = unsaved_fields(agent)
        return actor.agent

    async def _load(self, actor: ActorCell, agent: Agent, data: bytes, *, is_durable: bool) -> None:
        state = getattr(agent, "_unpack_state", unpack)(data)
        stored = dict(state)  # `load_state` may take keys out
        await agent.load_state(state)
        if is_durable and has_state(agent):
            known = await agent.save_state()
            actor.carried = {key: value for key, value in stored.items() if key not in known}

    async def _await_change(self, actor: ActorCell) -> None:
        if len(actor.running) > 1 or being_built() == (self._runtime, actor.id):
            raise DeadlockError(f"{actor.id} was called by its own factory, `load_state` or `close`")
        if actor.changing:
            await actor.changing.wait()

    def _limit(self, agent: Agent) -> float:
        """How many messages an agent handles at once. Its class's settings are checked here."""
        durable = getattr(agent, "durable", False)
        is_serial = durable or self.all_are_durable
        limit = getattr(agent, "max_concurrency", 1 if is_serial else self._max_concurrency)
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise ValueError(f"{type(agent).__name__}.max_concurrency must be None, or 1 or more")
        if not isinstance(getattr(agent, "supervision", Resume()), Supervision):
            raise ValueError(f"{type(agent).__name__}.supervision must be Resume(), Restart(...) or Stop()")
        if durable:
            require_state(agent, unless_bare=agent.id.type in self.durable_types)
        if is_serial and limit != 1:
            raise ValueError(f"The durable {type(agent).__name__} needs a max_concurrency of 1")
        return limit or math.inf

    # Supervision

    def supervise(self, actor: ActorCell) -> None:
        """Decide what becomes of an actor whose handler has raised."""
        policy = getattr(actor.agent, "supervision", Resume())
        if actor.directive or not isinstance(policy, Restart | Stop):
            return
        actor.directive, actor.limit = Directive.STOPPED, 1
        if isinstance(policy, Restart):
            actor.failures = add_failure(actor.failures, policy)
            if len(actor.failures) <= policy.limit:
                actor.directive = Directive.RESTART
                self.restarts += 1

    async def settle(self, actor: ActorCell) -> None:
        """Close an agent that is to restart or stop, unless other handlers are still using it."""
        if actor.directive in (Directive.RESTART, Directive.STOPPED) and len(actor.running) <= 1:
            if actor.directive is Directive.RESTART:
                actor.directive = None
            await self._deactivate(actor, save=False)

    async def discard(self, actor: ActorCell) -> None:
        """Close an agent that is behind what is stored."""
        await self._deactivate(actor, save=False)

    def retire(self, actor: ActorCell) -> None:
        """Close the agent of a durable actor that this runtime has let go of."""

        async def close() -> None:
            if not actor.running:
                with self.occupy(actor):
                    await self.discard(actor)

        if self.all_are_durable and actor.directive is Directive.STOPPED:
            actor.directive = None  # as it would be on any other worker
        actor.failures = () if self.all_are_durable else actor.failures
        if self._needs_closing(actor):
            Context().run(detach, close)
        elif not actor.running:
            actor.agent, actor.loaded = None, None
            self._last_used.pop(actor, None)
            actor.drop_if_unused()

    async def _deactivate(self, actor: ActorCell, *, save: bool) -> None:
        agent, limit = actor.agent, actor.limit
        if agent is None:
            return
        with actor.change():
            actor.agent, actor.limit, actor.loaded = None, 1, None
            if save and not actor.durable:
                try:
                    await self.save(actor, agent)
                except BaseException:
                    actor.agent, actor.limit = agent, limit
                    raise
            self._last_used.pop(actor, None)
            await self._close_agent(actor, agent)

    async def _close_agent(self, actor: ActorCell, agent: Agent) -> None:
        try:
            with self.patience.call("close"):
                await agent.close()
        except Exception:
            logger.exception("%s failed to close", actor.id)

    # Saved state

    def _is_saved(self, agent: Agent) -> bool:
        return self.idle_timeout is not None and has_state(agent)

    async def _read(self, actor: ActorCell) -> bytes | None:
        if self.committed_state and actor.id.type in self.durable_types:
            actor.loaded = await self.committed_state(actor)
            return actor.loaded
        if self._store is None:
            return actor.kind.passivated.get(actor.id.key)
        return await self._store.load_actor(str(actor.id))

    async def save(self, actor: ActorCell, agent: Agent) -> None:
        with anyio.CancelScope(shield=True):
            with self.patience.call("save_state"):
                data = pack(actor.carried | dict(await agent.save_state()))
            if self._store is None:
                actor.kind.passivated[actor.id.key] = data
            else:
                await self._store.save_actor(str(actor.id), data)

    async def commit(self, actor: ActorCell, agent: Agent, caller: Envelope[ActorCell] | None) -> None:
        """Save a durable actor after a message. A call that came back commits with the one that led to it."""
        actor.reentered = True
        if not actor.callers_here(caller):
            while actor.reentered:  # another may come back during the save
                actor.reentered = False
                await self.save(actor, agent)

    async def load_state(self, id: AgentId, state: Mapping[str, Any]) -> None:
        agent = await self.agent(id)
        actor = self.find(id.type, id.key)
        try:
            await agent.load_state(state)
            actor.carried = {}
            if actor.durable:
                await self.save(actor, agent)
        except BaseException:
            if actor.durable and not actor.directive:
                actor.directive = Directive.RESTART
                if not actor.running:
                    await self.settle(actor)
            raise

    async def states(
        self, between_messages: Callable[[ActorCell, Callable[[], Awaitable[None]]], Awaitable[None]]
    ) -> dict[str, Mapping[str, Any]]:
        """The state of each actor in memory, live or packed, and none halfway through a message."""
        states: dict[str, Mapping[str, Any]] = {}

        async def save(actor: ActorCell) -> None:
            while actor.changing:
                await self._await_change(actor)
            if actor.agent is not None:
                states[str(actor.id)] = deepcopy(dict(await actor.agent.save_state()))

        for actor in self.all():
            # The parts of a team give their state at the last boundary, however long a run takes.
            if actor.agent is not None and (joins_turn(actor.agent.__class__) or not has_state(actor.agent)):
                await save(actor)
            else:
                await between_messages(actor, partial(save, actor))
        for type, kind in self.types.copy().items():
            for key, data in kind.passivated.items():
                if f"{type}/{key}" not in states:
                    states[f"{type}/{key}"] = unpack(data)
        return states

    # Passivation

    def touch(self, actor: ActorCell) -> None:
        """Note that an actor was just used, so that it is passivated `idle_timeout` from now."""
        if self.idle_timeout is not None and self._unclosed is None and actor.can_passivate():
            self._last_used[actor] = anyio.current_time()
            self._last_used.move_to_end(actor)
            if self._sweeper is None:
                self._sweeper = anyio.CancelScope()
                # In an empty context, so that no actor is saved in that of another's caller.
                Context().run(detach, self._sweep, self._sweeper, self.idle_timeout)

    async def _sweep(self, scope: "anyio.CancelScope", idle_timeout: float) -> None:
        try:
            with scope:
                while self._last_used:
                    await anyio.sleep_until(next(iter(self._last_used.values())) + idle_timeout)
                    idle = self._take_idle(anyio.current_time() - idle_timeout)
                    await _run_batch(detach, self._passivate, idle)
        finally:
            self._sweeper = None

    def _take_idle(self, since: float) -> list[ActorCell]:
        oldest = islice(self._last_used.items(), _BATCH)
        idle = [actor for actor, used in oldest if used <= since]
        for actor in idle:
            del self._last_used[actor]
        return idle

    async def _passivate(self, actor: ActorCell) -> None:
        if self._unclosed is None and not (actor.running or actor.directive or actor in self._last_used):
            with self.occupy(actor):
                try:
                    await self._deactivate(actor, save=True)
                except Exception:
                    logger.exception("%s stays in memory, because its state could not be saved", actor.id)

    # Closing

    async def close(self) -> None:
        """Close every agent once. A second call waits for the first, or finishes what that left.

        With a store, those that would be passivated are saved first, and a failure is raised at the end.
        """
        if self._unclosed is None:
            self._unclosed, self._one_closer = deque(self.all()), anyio.Lock(fast_acquire=True)
            self._last_used.clear()
            if self._sweeper is not None:
                self._sweeper.cancel()
        errors: list[Exception] = []
        if self._one_closer and (self._unclosed or self._one_closer.locked()):
            async with self._one_closer, anyio.create_task_group() as group:
                while self._unclosed:
                    batch = [self._unclosed.popleft() for _ in range(min(_BATCH, len(self._unclosed)))]
                    batch = [actor for actor in batch if self._needs_closing(actor)]
                    await _run_batch(group.start_soon, partial(self._retire, errors), batch)
        if errors:
            raise errors[0]

    def _needs_closing(self, actor: ActorCell) -> bool:
        """Most agents have nothing to save or to close, and are spared a task."""
        if actor.agent is None:
            return actor.changing is not None
        has_own_close = getattr(actor.agent.close, "__func__", None) is not BaseAgent.close
        return has_own_close or self._is_saved_at_close(actor)

    def _is_saved_at_close(self, actor: ActorCell) -> bool:
        saving = self._store is not None and self.idle_timeout is not None
        return saving and actor.can_passivate() and not (actor.durable or actor.directive)

    async def _retire(self, errors: list[Exception], actor: ActorCell) -> None:
        with anyio.CancelScope(shield=True):
            try:
                while actor.changing:
                    await actor.changing.wait()
                if actor.agent is not None and self._is_saved_at_close(actor):
                    await self.save(actor, actor.agent)
            except Exception as error:
                logger.exception("The state of %s could not be saved", actor.id)
                error.add_note(f"The state of {actor.id} could not be saved.")
                errors.append(error)
            if actor.agent is not None:
                await self._close_agent(actor, actor.agent)


async def _run_batch(
    start: Callable[..., object], work: Callable[[ActorCell], Awaitable[None]], actors: list[ActorCell]
) -> None:
    """Start a task for each actor, and wait for them all, but not for long."""
    left, ended = len(actors), anyio.Event()

    async def run(actor: ActorCell) -> None:
        nonlocal left
        try:
            await work(actor)
        finally:
            left -= 1
            if not left:
                ended.set()

    for actor in actors:
        start(run, actor)
    if actors:
        with anyio.move_on_after(_BATCH_SECONDS):
            await ended.wait()

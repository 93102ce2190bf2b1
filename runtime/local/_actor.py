"""One actor: its mailbox, and the agent behind it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from inspect import isawaitable
from typing import Any

import anyio

from .._agent import has_state
from .._context import local_envelope
from .._errors import ActorStoppedError, UnknownRecipientError
from .._ids import AgentId
from .._instantiation import AgentInstantiationContext
from .._protocols import Agent, AgentRuntime
from ._mailbox import Envelope, Mailbox

Factory = Callable[[], Agent | Awaitable[Agent]]

_NOTHING: dict[str, Any] = {}


class Directive(Enum):
    RESTART = auto()  # once its running handlers have ended
    STOPPED = auto()
    UNREGISTERED = auto()


@dataclass(slots=True)
class ActorType:
    """The actors of one registered type. One with no factory has only the instances that were registered."""

    factory: Factory | None
    expected_class: type | None
    actors: dict[str, "ActorCell"] = field(default_factory=dict)
    passivated: dict[str, bytes] = field(default_factory=dict)  # saved states, where there is no store
    is_class_known: bool = False
    agent_class: type | None = None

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


class ActorCell(Mailbox):
    """An id's mailbox, and the agent behind it while there is one. Without one, `limit` is 1."""

    __slots__ = (
        "agent",
        "as_built",
        "carried",
        "changing",
        "directive",
        "durable",
        "failures",
        "kind",
        "loaded",
        "reentered",
    )

    def __init__(self, id: AgentId, kind: ActorType) -> None:
        super().__init__(id)
        self.kind = kind
        self.agent: Agent | None = None
        self.durable = False
        self.loaded: bytes | None = None  # the committed state that a durable actor's agent holds
        self.carried: dict[str, Any] = _NOTHING  # those of its keys that only other code knows
        self.as_built: dict[str, Any] = _NOTHING  # the fields of a durable agent that has no `save_state`
        self.reentered = False  # by a call whose changes the message that led to it has yet to commit
        self.directive: Directive | None = None
        self.failures: tuple[float, ...] = ()  # when it was lately restarted
        self.changing: anyio.Event | None = None  # while the agent is being built or closed

    def refusal(self) -> UnknownRecipientError | None:
        """Why it takes no more messages, if it does not."""
        if self.directive is Directive.STOPPED:
            return ActorStoppedError(f"{self.id} was stopped after a failure")
        if self.directive is Directive.UNREGISTERED:
            return UnknownRecipientError(f"The agent type {self.id.type!r} was unregistered")
        return None

    def can_passivate(self) -> bool:
        """Whether it has an agent that could be built again from a saved state."""
        return bool(self.kind.factory) and self.agent is not None and has_state(self.agent)

    def drop_if_unused(self) -> None:
        in_use = self.running or self.line or self.changing or self.directive or self.failures
        if self.agent is None and not in_use and self.kind.actors.get(self.id.key) is self:
            del self.kind.actors[self.id.key]

    @contextmanager
    def change(self) -> Iterator[None]:
        self.changing = changed = anyio.Event()
        try:
            yield
        finally:
            self.changing = None
            changed.set()
            self.drop_if_unused()


current: ContextVar[Envelope[ActorCell] | None] = local_envelope

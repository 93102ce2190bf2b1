"""One actor: its mailbox, and the agent behind it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import anyio

from ._agent import BaseAgent
from ._errors import ActorStoppedError, UnknownRecipientError
from ._ids import AgentId
from ._logging import logger
from ._mailbox import Mailbox
from ._protocols import Agent
from ._registry import Kind


class Fate(Enum):
    RESTART = auto()  # once its running handlers have ended
    STOPPED = auto()
    UNREGISTERED = auto()


class Actor(Mailbox):
    """An id's mailbox, and the agent behind it while there is one. Without one, `limit` is 1."""

    __slots__ = ("agent", "changing", "durable", "failures", "fate", "kind", "reentered")

    def __init__(self, id: AgentId, kind: Kind) -> None:
        super().__init__(id)
        self.kind = kind
        self.agent: Agent | None = None
        self.durable = False
        self.reentered = False  # by a call whose changes the message that led to it has yet to commit
        self.fate: Fate | None = None
        self.failures: tuple[float, ...] = ()  # when it was lately restarted
        self.changing: anyio.Event | None = None  # while the agent is being built or closed

    def refusal(self) -> UnknownRecipientError | None:
        """Why it takes no more messages, if it does not."""
        if self.fate is Fate.STOPPED:
            return ActorStoppedError(f"{self.id} was stopped after a failure")
        if self.fate is Fate.UNREGISTERED:
            return UnknownRecipientError(f"The agent type {self.id.type!r} was unregistered")
        return None

    def can_rest(self) -> bool:
        """Whether it has an agent that could be built again from a saved state."""
        return bool(self.kind.factory) and self.agent is not None and has_state(self.agent)

    def drop_if_unused(self) -> None:
        in_use = self.running or self.line or self.changing or self.fate or self.failures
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


def has_state(agent: Agent) -> bool:
    cls = type(agent)
    return cls.save_state is not BaseAgent.save_state and cls.load_state is not BaseAgent.load_state


async def close_agent(agent: Agent, id: AgentId) -> None:
    with anyio.CancelScope(shield=True):
        try:
            await agent.close()
        except Exception:
            logger.exception("%s failed to close", id)

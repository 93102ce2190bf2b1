"""What a runtime knows of an agent type, wherever its actors run."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from inspect import isawaitable

from ._errors import UnknownRecipientError
from ._ids import AgentId, AgentType, agent_type_name
from ._instantiation import AgentInstantiationContext
from ._protocols import Agent, AgentRuntime

Factory = Callable[[], Agent | Awaitable[Agent]]


@dataclass(slots=True)
class Registration:
    """A registered agent type. One with no factory has only the instances that were registered."""

    factory: Factory | None
    expected_class: type | None = None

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


def new_type_name(type: str | AgentType, factory: Factory, taken: Container[str]) -> str:
    """The name under which `factory` may be registered."""
    name = agent_type_name(type)
    if not callable(factory):
        raise TypeError(f"The factory of {name!r} must be callable, not {factory!r}")
    if name in taken:
        raise ValueError(f"The agent type {name!r} is already registered")
    return name

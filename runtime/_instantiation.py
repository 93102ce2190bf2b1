"""What a factory can learn about the actor that it builds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ._context import require
from ._ids import AgentId
from ._protocols import AgentRuntime

# Emptied when the factory returns, because tasks and timers that it started have copied the context.
_building: ContextVar[Sequence[tuple[AgentRuntime, AgentId]]] = ContextVar("greenroom.building", default=())


def being_built() -> tuple[AgentRuntime, AgentId] | None:
    return next(iter(_building.get()), None)


class AgentInstantiationContext:
    """The runtime and the id for which a factory is running."""

    @staticmethod
    @contextmanager
    def populate_context(ctx: tuple[AgentRuntime, AgentId]) -> Iterator[None]:
        token = _building.set(box := [ctx])
        try:
            yield
        finally:
            box.clear()
            _building.reset(token)

    @staticmethod
    def current_runtime() -> AgentRuntime:
        return require(being_built(), "The runtime", "inside a factory that a runtime has called")[0]

    @staticmethod
    def current_agent_id() -> AgentId:
        return require(being_built(), "The agent's id", "inside a factory that a runtime has called")[1]

    @staticmethod
    def is_in_factory_call() -> bool:
        return being_built() is not None

"""The teams that a host offers, by name."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from greenroom.agents._internal import make
from greenroom.state import current_context
from greenroom.state._internal import in_context
from greenroom.state.journal._internal import team_of

from .._team import BaseGroupChat, actors_of
from ._errors import UnknownTeamError

Factory = Callable[..., BaseGroupChat | Awaitable[BaseGroupChat]]


class Factories:
    def __init__(self, factories: Mapping[str, Factory]) -> None:
        for name, factory in factories.items():
            if not callable(factory):
                raise TypeError(f"{name!r} needs a function that makes a team, not {type(factory).__name__}")
        self._factories = dict(factories)
        self._need_context = {name for name, factory in factories.items() if needs_context(factory)}
        self.names = list(factories)

    def find(self, label: str) -> str | None:
        """The team that a conversation's label means."""
        return next((name for name in (label, team_of(label)) if name in self._factories), None)

    def require(self, label: str) -> str:
        if (name := self.find(label)) is None:
            raise UnknownTeamError(f"The conversation's team, {label!r}, is not served here")
        return name

    def describe(self, name: str) -> str | None:
        """The docstring of the team's function. A `partial` or another object has only that of its class."""
        factory = self._factories[name]
        return inspect.getdoc(factory) if inspect.isroutine(factory) else None

    async def build(self, name: str, context: Mapping[str, Any] | None) -> BaseGroupChat:
        team = await _call(self._factories[name], context, name in self._need_context)
        if not isinstance(team, BaseGroupChat):
            raise TypeError(
                f"The factory of {name!r} returned {type(team).__name__}, not a team. "
                "For one agent, return RoundRobinGroupChat([agent], max_turns=1)."
            )
        return team


def needs_context(factory: Factory) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


async def call_factory(factory: Factory, context: Mapping[str, Any] | None) -> Any:
    """One that requires an argument is given a copy of the context.

    Closing the team also stops the workbenches and executors that the factory has made.
    """
    return await _call(factory, context, needs_context(factory))


async def _call(factory: Factory, context: Mapping[str, Any] | None, takes_it: bool) -> Any:
    with in_context(context):
        made, release = await make(partial(factory, current_context()) if takes_it else factory)
    if isinstance(made, BaseGroupChat):
        actors_of(made).after_close = release
    return made

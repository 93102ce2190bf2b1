"""The teams that a service offers, by name."""

import inspect
from collections.abc import Awaitable, Callable, Mapping

from fastapi import HTTPException

from greenroom.teams import BaseGroupChat

Factory = Callable[[], BaseGroupChat | Awaitable[BaseGroupChat]]


class Teams:
    def __init__(self, factories: Mapping[str, Factory]) -> None:
        for name, factory in factories.items():
            if not callable(factory):
                raise TypeError(f"{name!r} needs a function that makes a team, not {type(factory).__name__}")
        self._factories = dict(factories)
        self.names = list(factories)

    def find(self, label: str) -> str | None:
        """The team that a conversation's label means. `greenroom run` labels with `module:factory`."""
        return next((name for name in (label, label.rpartition(":")[2]) if name in self._factories), None)

    def require(self, label: str) -> str:
        if (name := self.find(label)) is None:
            raise HTTPException(409, f"The conversation's team, {label!r}, is not served here")
        return name

    async def build(self, name: str) -> BaseGroupChat:
        made = self._factories[name]()
        team = await made if inspect.isawaitable(made) else made
        if not isinstance(team, BaseGroupChat):
            raise TypeError(
                f"The factory of {name!r} returned {type(team).__name__}, not a team. "
                "For one agent, return RoundRobinGroupChat([agent], max_turns=1)."
            )
        return team

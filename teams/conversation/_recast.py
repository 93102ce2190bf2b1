"""A host builds a team for each task's context, so a replay of its record has to do the same."""

from collections.abc import Awaitable, Callable, Mapping
from inspect import isawaitable
from typing import Any, Self

import anyio

from greenroom.state import thaw
from greenroom.state._internal import in_context

from .._team import BaseGroupChat
from ._redeploy import load_into

ContextFactory = Callable[[dict[str, Any]], BaseGroupChat | Awaitable[BaseGroupChat]]


class Teams:
    """`given` was built for `context`. Without a `factory`, it serves for any other context too."""

    def __init__(
        self, given: BaseGroupChat, context: Mapping[str, Any], factory: ContextFactory | None
    ) -> None:
        self.current = self._given = given
        self._context = self._first = context
        self._factory = factory

    async def switch(self, context: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> None:
        """Make `current` the team for `context`, with `state` or else the state that it has now."""
        if self._factory is not None and context != self._context:
            state = state or await self.current.save_state()
            await self._leave()
            if context != self._first:
                with in_context(context):
                    made = self._factory(thaw(dict(context)))
                    self.current = await made if isawaitable(made) else made
            self._context = context
        if state:
            await load_into(self.current, state)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave()

    async def _leave(self) -> None:
        left, self.current = self.current, self._given
        if left is not self._given:
            with anyio.CancelScope(shield=True):
                await left.close()

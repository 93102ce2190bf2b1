"""The types whose mail a worker takes, and the chores that it does for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import anyio

from .._support._logging import logger
from ..local._sender import Phase
from ._driver import Driver
from ._labels import Index, keep_index, signature_of
from ._letters import CONVERSATION, subject_token
from ._pauses import DIVERGED, MARKER, retry_news
from ._storage import FIRST

if TYPE_CHECKING:
    from ._engine import Engine

_PAGE = 1_000
_TIDY_SECONDS = 60


class HostedTeam(NamedTuple):
    driver: Callable[[str], Driver]
    """Makes the driver of a conversation's address."""
    most_runs: int


class HostedTypes:
    """A type is written here as it is in addresses and mail, which may differ from an actor type's name."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.teams: dict[str, HostedTeam] = {}
        self.actors: dict[str, str] = {}
        """The name of each registered type, whether or not it is durable."""
        self.is_leaving = False
        self._announced: set[str] = set()
        self._next_tidy = 0.0
        self._tidying: anyio.CancelScope | None = None

    def __contains__(self, type: str) -> bool:
        return not self.is_leaving and (
            self.actors.get(type) in self._engine.actors.durable_types or type in self.teams
        )

    def add(self, name: str) -> None:
        self.actors[subject_token(name)] = name
        self._engine.start()

    def polled(self) -> list[str]:
        """Also those whose class is not known yet, since mail may be what first builds an actor."""
        if self._engine.phase is not Phase.RUNNING or self.is_leaving:
            return []
        may_be_durable = self._engine.actors.may_be_durable
        return [*(type for type, name in self.actors.items() if may_be_durable(name)), *self.teams]

    async def has_due_mail(self) -> bool:
        """For actors."""
        due = await self._engine.storage.next_due([type for type in self.actors if type in self])
        return any(time <= self._engine.clock.now() for time in due.values())

    def _now(self) -> set[str]:
        return {type for type in (*self.actors, *self.teams) if type in self}

    async def announce(self) -> None:
        """Tell other workers which types run here, if that has changed."""
        if (hosted := self._now()) != self._announced:
            for driver in list(self._engine.drivers.values()):
                if driver.lease and driver.type not in hosted:
                    driver.proceed()
            await self._engine.topics.declare()
            await self._show()
            added, self._announced = hosted - self._announced, hosted
            if actor_types := added - self.teams.keys():
                await self._retry_diverged(actor_types)

    async def _show(self) -> None:
        engine, hosted = self._engine, sorted(self._now())
        await engine.worker.host({type: signature_of(engine, self.actors.get(type, "")) for type in hosted})

    async def _retry_diverged(self, types: set[str]) -> None:
        """This worker may have the code that their records need. If not, they do nothing and park again."""
        engine, after = self._engine, (-math.inf, 0)
        while page := await engine.storage.due(DIVERGED, FIRST, after, _PAGE):
            own = [each.address for each in page if each.address.partition(".")[0] in types]
            markers = [await engine.storage.named(address, MARKER) for address in own]
            if retries := [retry_news(each.address, each.letter) for each in markers if each]:
                await engine.worker.post(retries).get()
            if len(page) < _PAGE:
                return
            after = page[-1].due, page[-1].number

    async def keep_indexes(self, names: Collection[str]) -> None:
        engine = self._engine
        if engine.phase is Phase.RUNNING and any(signature_of(engine, name) for name in names):
            await self._show()  # first, or a worker with other code would take itself to be alone
        stored = await engine.storage.indexes() if names else {}
        for name in names:
            await keep_index(engine, name, stored.get(name, Index()))

    def tidy_if_due(self) -> None:
        if self._announced and monotonic() >= self._next_tidy:
            self._next_tidy, self._tidying = math.inf, anyio.CancelScope()
            self._engine.in_background(partial(self._tidy, self._tidying))

    async def _tidy(self, scope: anyio.CancelScope) -> None:
        retention = self._engine.options.retention
        own = {CONVERSATION if type in self.teams else f"{type}." for type in self._announced}
        try:
            await self._engine.storage.prune(list(own), retention)
            with scope:  # it may read every actor, and a stop does not wait for that
                await self.keep_indexes([self.actors[type] for type in self._announced - self.teams.keys()])
        except Exception as error:
            logger.info("Old records or labels could not be cleared away: %s", error)
        finally:
            self._next_tidy = monotonic() + min(retention / 2, _TIDY_SECONDS)

    def stop_tidying(self) -> None:
        if self._tidying is not None:
            self._tidying.cancel()

    def on_worker_closed(self) -> None:
        """Its row has gone, so a later start has to announce them again."""
        self._announced = set()

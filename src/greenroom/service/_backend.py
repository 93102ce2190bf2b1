"""What the routes work with."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException

from greenroom.runtime import AgentRuntime, LocalRuntime
from greenroom.state import Recording, Store
from greenroom.teams import BaseGroupChat, TeamHost
from greenroom.teams._internal import Factory, HostParts

from ._errors import too_many
from ._limits import Limits

if TYPE_CHECKING:
    from greenroom.runtime.cluster import NatsRuntime

Cluster = Callable[[Store], "NatsRuntime"]


@dataclass(slots=True)
class Backend:
    """One process's host, and what it has taken on."""

    host: TeamHost
    parts: HostParts
    limits: Limits
    is_writable: bool
    readers: int = 0
    replays: int = 0

    @property
    def store(self) -> Store:
        return self.host.store

    def require_open(self) -> None:
        if self.parts.services.is_closing:
            raise HTTPException(503, "The server is shutting down", {"Retry-After": "1"})

    def require_room(self) -> None:
        self.require_open()
        if not self.parts.services.slots.value:
            raise too_many("runs", self.limits.runs)

    @contextmanager
    def reader(self) -> Iterator[None]:
        """Count a request that follows a conversation."""
        if self.readers >= self.limits.readers:
            raise too_many("event streams", self.limits.readers)
        self.readers += 1
        try:
            yield
        finally:
            self.readers -= 1

    def factory_of(self, recording: Recording) -> Callable[[Mapping[str, Any]], Awaitable[BaseGroupChat]]:
        factories = self.parts.factories
        return partial(factories.build, factories.require(recording.label))

    @asynccontextmanager
    async def spare_team(self, recording: Recording) -> AsyncIterator[BaseGroupChat]:
        """Today's team for a conversation, apart from its runs. It counts as a replay."""
        if self.replays >= self.limits.replays:
            raise too_many("replays", self.limits.replays)
        self.replays += 1
        try:
            async with await self.factory_of(recording)(recording.context) as team:
                yield team
        finally:
            self.replays -= 1


@asynccontextmanager
async def open_backend(
    store: Store,
    teams: Mapping[str, Factory],
    limits: Limits,
    cluster: Cluster | None,
    actors: Callable[[AgentRuntime], Awaitable[object]] | None,
    options: Mapping[str, Any],
    is_writable: bool,
) -> AsyncIterator[Backend]:
    runtime = (
        cluster(store) if cluster else LocalRuntime(store=store, shutdown_timeout=limits.shutdown_seconds)
    )
    async with runtime:  # which closes the host too, under one deadline with its actors
        if actors is not None:  # first, so that they hear of the runs that the host resumes
            await actors(runtime)
        sizes = {
            "max_runs": limits.runs,
            "inbox_limit": limits.queued,
            "shutdown_timeout": limits.shutdown_seconds,
        }
        host = await TeamHost.register(runtime, teams, **sizes, **options)  # type: ignore[arg-type]
        parts = HostParts.of(host)
        if teams:
            parts.services.engine.chores.append(host.adopt)
        yield Backend(host, parts, limits, is_writable)

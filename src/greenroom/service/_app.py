"""Puts the service together, and keeps its store and runner open."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import Context
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from greenroom.runtime import AgentRuntime, detach
from greenroom.state import Limit, Store, open_store
from greenroom.teams import RetryPolicy, TeamHost
from greenroom.teams._internal import Factories, Factory, Upgrade

from . import (
    _actor_actions,
    _actor_asks,
    _actor_routes,
    _ask_routes,
    _owner_routes,
    _page_routes,
    _rerun_routes,
)
from ._access import Access, Authorize, Owner, Policy
from ._backend import Backend, Cluster, open_backend
from ._guard import Guard
from ._limits import Limits
from ._routes import Visit, router
from ._shapes import Reply
from .protocols import Lifespan, add_protocols

TOKEN_VARIABLE = "GREENROOM_TOKEN"
_STATIC = Path(__file__).with_name("static")


class _Opening:
    """One spell of the store and the host being open."""

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.error: Exception = HTTPException(503, "The server is shutting down")
        self.ready, self.closing, self.closed = anyio.Event(), anyio.Event(), anyio.Event()


class Service(FastAPI):
    """The app that `create_app` makes. It starts with its lifespan or, lacking one, its first request."""

    def __init__(
        self,
        is_viewer: bool,
        location: str | os.PathLike[str],
        token: str | None,
        policy: Policy,
        limits: Limits,
        open: Callable[[Store], AbstractAsyncContextManager[Backend]],
    ) -> None:
        # FastAPI's documentation pages load scripts from other sites.
        super().__init__(title="greenroom", docs_url=None, redoc_url=None, lifespan=self.lifespan)
        self._is_viewer, self._location, self._open = is_viewer, location, open
        self._policy, self._takes_action = policy, policy.takes_action
        self._opening: _Opening | None = None
        self._lifespans: list[Lifespan] = []
        self.add_middleware(
            Guard, token=token, host_authorizes=policy.authorize is not None, body_bytes=limits.body_bytes
        )
        self.exception_handler(RequestValidationError)(_name_faults)
        for each in _page_routes, _ask_routes, _rerun_routes, _owner_routes:
            self.include_router(each.router)
        for each in _actor_routes, _actor_actions, _actor_asks:
            self.include_router(each.router)
        self.include_router(router)  # last, since it takes any path for an id
        self.get("/", include_in_schema=False)(_page)
        self.mount("/static", StaticFiles(directory=_STATIC))

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """For a host that mounts the service: resumes runs on entry, and ends their turns on exit."""
        await self._backend()
        try:
            yield
        finally:
            if (opening := self._opening) is not None:
                opening.closing.set()
                with anyio.CancelScope(shield=True):
                    await opening.closed.wait()

    async def team_host(self) -> TeamHost:
        """The host behind the routes, for routes of your own. It starts the service if need be."""
        return (await self._backend()).host

    async def _visit(self, request: Request) -> Visit:
        backend = await self._backend()
        host = backend.host._for_one_request()
        return Visit(backend, host, await Access.of(request, self._policy, self._takes_action, host.store))

    async def _backend(self) -> Backend:
        if (opening := self._opening) is None:
            opening = self._opening = _Opening()
            Context().run(detach, self._stay_open, opening)  # it must not inherit one tenant's context
        if not opening.ready.is_set():
            await opening.ready.wait()
        if opening.backend is None:
            raise opening.error
        return opening.backend

    async def _stay_open(self, opening: _Opening) -> None:
        try:
            async with (
                open_store(self._location, create=not self._is_viewer) as store,
                self._open(store) as backend,
                AsyncExitStack() as stack,
            ):
                for lifespan in self._lifespans:
                    await stack.enter_async_context(lifespan(self))
                opening.backend = backend
                opening.ready.set()
                await opening.closing.wait()
        except Exception as error:
            if opening.ready.is_set():
                raise
            opening.error = error
        finally:
            self._opening = None
            opening.ready.set()
            opening.closed.set()


def create_app(
    teams: Mapping[str, Factory] | None = None,
    *,
    store: str | os.PathLike[str],
    token: str | None = None,
    authorize: Authorize | None = None,
    limits: Limits | None = None,
    cluster: Cluster | None = None,
    owner: Callable[[Request], Owner | Awaitable[Owner]] | None = None,
    context: Callable[[Request], Mapping[str, Any] | Awaitable[Mapping[str, Any]]] | None = None,
    user: Callable[[Request], str | Awaitable[str | None] | None] | None = None,
    new_id: Callable[[Request], str | Awaitable[str]] | None = None,
    actors: Callable[[AgentRuntime], Awaitable[object]] | None = None,
    upgrade: Upgrade | Mapping[str, Upgrade] | None = None,
    retry: RetryPolicy | None = None,
    approval_timeout: float | timedelta | None = None,
    run_limit: Limit | None = None,
    protocols: Iterable[str] = (),
    writable: bool = False,
) -> Service:
    """Serve `teams`, each a function that makes a new team, and the durable actors of the store.

    With neither `teams` nor `actors` it is a read-only viewer. If `writable`, it can still act on the
    actors that other processes run.

    `token` is by default `GREENROOM_TOKEN`. `authorize(request, id)`, which may be async, says whether a
    request may use a conversation. With neither, the service answers only on localhost.
    With `cluster`, which makes a `NatsRuntime` for the store, conversations run on any of its workers.

    `owner` gives that of a new conversation from its first request, and a request reaches only its owner's.
    `context` gives each task's, from the request that sends it.
    `user` says who approves, and `new_id` what id the page offers for a new conversation.
    `actors` registers your own on the service's runtime. The rest are as for `TeamHost.register`.
    `protocols` adds the routes of any of `ag-ui`, `a2a`, `openai` and `mcp`.
    """
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
    if token is not None and not (token and all("!" <= each <= "~" for each in token)):
        raise ValueError("A token is one or more ASCII characters, with no spaces")
    teams, limits = dict(teams or {}), limits or Limits()
    Factories(teams)  # so that a wrong one fails now
    options = {
        "upgrade": upgrade,
        "retry": retry,
        "approval_timeout": approval_timeout,
        "run_limit": run_limit,
    }
    is_viewer = not teams and actors is None
    open = partial(
        open_backend,
        teams=teams,
        limits=limits,
        cluster=cluster,
        actors=actors,
        options=options,
        is_writable=writable or not is_viewer,
    )
    service = Service(is_viewer, store, token, Policy(authorize, owner, context, user, new_id), limits, open)
    service._lifespans = add_protocols(service, protocols, has_teams=bool(teams))
    return service


async def _page() -> FileResponse:
    return FileResponse(_STATIC / "index.html")


async def _name_faults(request: Request, error: RequestValidationError) -> Reply:
    """FastAPI's own reply would quote the input back."""
    faults = (f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in error.errors()[:5])
    return Reply({"detail": "; ".join(faults)}, 422)

"""Puts the service together, and keeps its store and runner open."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from pathlib import Path

import anyio
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from greenroom.runtime import detach
from greenroom.state import open_store

from ._backend import Backend, OpenRunner, Runner
from ._cluster import Cluster, open_cluster_runner
from ._guard import Guard
from ._limits import Limits
from ._local import open_local_runner
from ._routes import Authorize, Visit, router
from ._shapes import Reply
from ._teams import Factory, Teams

TOKEN_VARIABLE = "GREENROOM_TOKEN"
_STATIC = Path(__file__).with_name("static")


class _Opening:
    """One spell of the store and the runner being open."""

    def __init__(self) -> None:
        self.parts: tuple[Backend, Runner] | None = None
        self.error: Exception = HTTPException(503, "The server is shutting down")
        self.ready, self.closing, self.closed = anyio.Event(), anyio.Event(), anyio.Event()


class Service(FastAPI):
    """The app that `create_app` makes. It starts with its lifespan or, lacking one, its first request."""

    def __init__(
        self,
        teams: Teams,
        location: str | os.PathLike[str],
        token: str | None,
        authorize: Authorize | None,
        limits: Limits,
        open_runner: OpenRunner,
    ) -> None:
        # FastAPI's documentation pages load scripts from other sites.
        super().__init__(title="greenroom", docs_url=None, redoc_url=None, lifespan=self.lifespan)
        self._teams, self._location, self._authorize, self._limits = teams, location, authorize, limits
        self._open_runner = open_runner
        self._opening: _Opening | None = None
        self.add_middleware(
            Guard, token=token, host_authorizes=authorize is not None, body_bytes=limits.body_bytes
        )
        self.exception_handler(RequestValidationError)(_name_faults)
        self.include_router(router)
        self.get("/", include_in_schema=False)(_page)
        self.mount("/static", StaticFiles(directory=_STATIC))

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """For a host that mounts the service: resumes runs on entry, and ends their turns on exit."""
        await self._parts()
        try:
            yield
        finally:
            if (opening := self._opening) is not None:
                opening.closing.set()
                with anyio.CancelScope(shield=True):
                    await opening.closed.wait()

    async def _visit(self, request: Request) -> Visit:
        return Visit(request, *await self._parts(), self._authorize)

    async def _parts(self) -> tuple[Backend, Runner]:
        if (opening := self._opening) is None:
            opening = self._opening = _Opening()
            Context().run(detach, self._stay_open, opening)  # it must not inherit one tenant's context
        if not opening.ready.is_set():
            await opening.ready.wait()
        if opening.parts is None:
            raise opening.error
        return opening.parts

    async def _stay_open(self, opening: _Opening) -> None:
        try:
            async with open_store(self._location, create=bool(self._teams.names)) as store:
                backend = Backend(store, self._teams, self._limits)
                async with self._open_runner(backend) as runner:
                    opening.parts = backend, runner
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
) -> Service:
    """Serve `teams`, each a function that makes a new team. With none, it is a read-only viewer.

    `token` is by default `GREENROOM_TOKEN`. `authorize(request, id)`, which may be async, says whether a
    request may use a conversation. With neither, the service answers only on localhost.
    With `cluster`, which makes a `NatsRuntime` for the store, conversations run on any of its workers.
    """
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
    if token is not None and not (token and all("!" <= each <= "~" for each in token)):
        raise ValueError("A token is one or more ASCII characters, with no spaces")
    runner = partial(open_cluster_runner, cluster) if cluster else open_local_runner
    return Service(Teams(teams or {}), store, token, authorize, limits or Limits(), runner)


async def _page() -> FileResponse:
    return FileResponse(_STATIC / "index.html")


async def _name_faults(request: Request, error: RequestValidationError) -> Reply:
    """FastAPI's own reply would quote the input back."""
    faults = (f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in error.errors()[:5])
    return Reply({"detail": "; ".join(faults)}, 422)

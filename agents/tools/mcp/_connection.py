"""A connection that any task may open, use or close. The SDK's must be entered and left by one task."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from greenroom.runtime import CancellationToken, OperationCancelled, detach, needs_extra
from greenroom.state import idempotency_key

from .._errors import UNKNOWN, ConnectionLostError, ToolError, ToolTimeoutError
from ._params import McpServerParams
from ._transport import label, read_timeout, transport

if TYPE_CHECKING:
    from mcp import Client, ClientSession
    from mcp.types import CallToolResult

T = TypeVar("T")

_KEY_IN_META = "greenroom/idempotency-key"
_MAX_PAGES = 1000
_SECONDS_TO_CLOSE = 10


class Connection:
    """Opens on first use, and again after the server has gone. It closes if it is dropped."""

    def __init__(self, params: McpServerParams, sampling_callback: Any = None) -> None:
        self._params, self._sampling_callback = params, sampling_callback
        self._link: _Link | None = None

    @property
    def client(self) -> Client | None:
        return self._link.client if self._link else None

    async def open(self) -> Client:
        with needs_extra("mcp"):
            from mcp import Client
        if self._link is None or self._link.ended.is_set():
            client = Client(
                transport(self._params),
                read_timeout_seconds=read_timeout(self._params),
                sampling_callback=self._sampling_callback,
            )
            self._link = _Link(self, client)
        link = self._link
        await link.settled.wait()
        if link.client is None:
            raise self._failure("could not be reached", link.error) from link.error
        return link.client

    async def aclose(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Send once. Raise `ConnectionError` if the server goes, which may be after it has acted."""
        client = await self.open()
        from mcp import ConnectionClosedError, SessionNotFoundError

        link = self._link
        try:
            return await send(client)
        except (ConnectionClosedError, ConnectionLostError, SessionNotFoundError) as error:
            if self._link is link:
                await self.aclose()
            cause = link.error if link else None
            failure = self._failure("closed the connection before it answered", cause)
            if isinstance(error, ConnectionLostError):
                failure = ConnectionLostError(f"{failure}. {UNKNOWN}")
            raise failure from error

    async def read(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """A request that is safe to repeat, as it is if an open connection proves to be dead."""
        if self.client is not None:
            with suppress(ConnectionError):
                return await self.request(send)
        return await self.request(send)

    async def listing(self, field: str) -> Any:
        return await self.read(lambda client: all_pages(client.session, field))

    def _failure(self, what: str, cause: BaseException | None) -> ConnectionError:
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        detail = f": {type(cause).__name__}: {cause}" if cause else ""
        return ConnectionError(f"The MCP server {label(self._params)} {what}{detail}".rstrip(": "))


async def call_tool(peer: Client | ClientSession, name: str, arguments: dict[str, Any]) -> CallToolResult:
    from mcp import ConnectionClosedError, MCPError, SessionNotFoundError, types

    meta: Any = {_KEY_IN_META: idempotency_key()}
    try:
        return await peer.call_tool(name, arguments, meta=meta)
    except SessionNotFoundError:
        raise  # the server has refused the call
    except ConnectionClosedError as error:
        problem = f"The MCP server closed the connection before it answered. {UNKNOWN}"
        raise ConnectionLostError(problem) from error
    except MCPError as error:
        if error.code == types.REQUEST_TIMEOUT:
            raise ToolTimeoutError(f"The call of {name} timed out. {UNKNOWN}") from error
        if error.code == types.INVALID_PARAMS:  # how many servers refuse a tool's name or its arguments
            raise ToolError(str(error)) from error
        raise


async def all_pages(session: ClientSession, field: str) -> Any:
    """The SDK's result for `list_{field}`, with the items of every page."""
    from mcp.types import PaginatedRequestParams

    list_page = getattr(session, f"list_{field}")
    first = page = await list_page(params=None)
    items, cursors = list(getattr(first, field)), set[str]()
    while (cursor := page.next_cursor) is not None:  # an empty string is a cursor like any other
        if cursor in cursors or len(cursors) + 1 >= _MAX_PAGES:
            raise ValueError(f"The MCP server repeats its pages of {field}, or has over {_MAX_PAGES}")
        cursors.add(cursor)
        page = await list_page(params=PaginatedRequestParams(cursor=cursor))
        if cursor == "" and getattr(page, field) == getattr(first, field):
            break  # this server writes "no cursor" as an empty string, and has started again
        items += getattr(page, field)
    return page.model_copy(update={field: items, "next_cursor": None})


class _Link:
    """One life of a connection, held open by a task of its own."""

    def __init__(self, owner: Connection, client: Client) -> None:
        self.client: Client | None = None
        self.error: Exception | None = None
        self.settled, self.ended = anyio.Event(), anyio.Event()
        self._scope, self._closing = anyio.CancelScope(), CancellationToken()
        self._finalizer = weakref.finalize(owner, self._closing.cancel)
        # The link outlives the call that opened it, so it keeps none of that call's context.
        Context().run(detach, self._hold, client)

    async def close(self) -> None:
        self._closing.cancel()
        if not self.ended.is_set():
            self._scope.deadline = anyio.current_time() + (_SECONDS_TO_CLOSE if self.client else 0)
            with anyio.CancelScope(shield=True):
                await self.ended.wait()

    async def _hold(self, client: Client) -> None:
        try:
            with self._scope:
                async with client:
                    self.client = client
                    self.settled.set()
                    await self._wait_for_closing()
        except Exception as error:
            self.error = error
        finally:
            self.client = None
            self._finalizer.detach()
            self.settled.set()
            self.ended.set()

    async def _wait_for_closing(self) -> None:
        try:
            with self._closing.scope():
                await anyio.sleep_forever()
        except (asyncio.CancelledError, OperationCancelled):
            if not self._closing.is_cancelled():
                raise

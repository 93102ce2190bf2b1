"""From a server's params to the SDK's streams."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from greenroom.runtime import needs_extra

from ._params import McpServerParams, SseServerParams, StdioServerParams

if TYPE_CHECKING:
    from mcp import ClientSession

_MAX_EVENT_BYTES = 64 * 2**20  # the SDK's own limit is too small for a screenshot


@asynccontextmanager
async def create_mcp_server_session(
    server_params: McpServerParams, sampling_callback: Any = None
) -> AsyncIterator[ClientSession]:
    """The SDK's own session, for you to `initialize()`. Enter and leave it in one task."""
    with needs_extra("mcp"):
        from mcp import ClientSession
    async with (
        transport(server_params) as (read, write),
        ClientSession(read, write, read_timeout(server_params), sampling_callback) as session,
    ):
        yield session


@asynccontextmanager
async def transport(params: McpServerParams) -> AsyncIterator[Any]:
    import httpx2
    from mcp.client.sse import sse_client
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if isinstance(params, StdioServerParams):
        program = params.model_dump(exclude={"type", "read_timeout_seconds"}, exclude_unset=True)
        async with stdio_client(StdioServerParameters(**program)) as streams:
            yield streams
    elif isinstance(params, SseServerParams):
        options = params.model_dump(exclude={"type"})
        async with sse_client(**options, max_sse_event_size=_MAX_EVENT_BYTES) as streams:
            yield streams
    else:
        timeout = httpx2.Timeout(params.timeout, read=params.sse_read_timeout)
        async with (
            httpx2.AsyncClient(headers=params.headers, timeout=timeout) as http,
            streamable_http_client(
                params.url,
                http_client=http,
                terminate_on_close=params.terminate_on_close,
                max_sse_event_size=_MAX_EVENT_BYTES,
            ) as streams,
        ):
            yield streams


def read_timeout(params: McpServerParams) -> float:
    return params.read_timeout_seconds if isinstance(params, StdioServerParams) else params.sse_read_timeout


def label(params: McpServerParams) -> str:
    """A name for errors, which a model may see. Arguments and the rest of a URL may hold keys."""
    if isinstance(params, StdioServerParams):
        return params.command
    return urlsplit(params.url).netloc.rpartition("@")[2]

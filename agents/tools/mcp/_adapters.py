"""An MCP server's tools one by one, to mix with other tools."""

from __future__ import annotations

from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict

from greenroom.runtime import CancellationToken, needs_extra

from ...models import ToolSchema
from .._base import BaseTool
from .._errors import ToolError
from ._connection import Connection, all_pages, call_tool
from ._content import blocks_of, describe, tool_result, tool_schema
from ._params import McpServerParams, SseServerParams, StdioServerParams, StreamableHttpServerParams

if TYPE_CHECKING:
    from mcp import ClientSession, types


class McpArguments(BaseModel):
    """Any arguments: the server checks them against its own schema."""

    model_config = ConfigDict(defer_build=True, extra="allow")


class McpToolAdapter(BaseTool[McpArguments, "list[types.ContentBlock]"]):
    """One tool of a server. Each call has a connection of its own, unless there is a `session` to use."""

    component_attributes = (*BaseTool.component_attributes, ("tool", "_tool_data"))

    def __init__(
        self, server_params: McpServerParams, tool: types.Tool, session: ClientSession | None = None
    ) -> None:
        with needs_extra("mcp"):
            from mcp import types
        self._server_params, self._tool, self._session = (
            server_params,
            types.Tool.model_validate(tool),
            session,
        )
        self._tool_data = self._tool.model_dump(mode="json", by_alias=True, exclude_none=True)
        name, description = self.schema["name"], self.schema["description"]
        super().__init__(McpArguments, list[types.ContentBlock], name, description)

    @classmethod
    async def from_server_params(cls, server_params: McpServerParams, tool_name: str) -> Self:
        tools = {tool.name: tool for tool in await _list_tools(server_params, None)}
        if tool_name not in tools:
            raise ValueError(f"The server has no tool {tool_name!r}. It has: {', '.join(tools)}")
        return cls(server_params, tools[tool_name])

    @property
    def schema(self) -> ToolSchema:
        return tool_schema(self._tool)

    async def run(
        self, args: McpArguments, cancellation_token: CancellationToken
    ) -> list[types.ContentBlock]:
        request = self._tool.name, args.model_dump()
        with cancellation_token.scope():
            if self._session is not None:
                result = await call_tool(self._session, *request)
            else:
                async with aclosing(Connection(self._server_params)) as connection:
                    result = await connection.request(lambda client: call_tool(client, *request))
        if result.is_error:
            raise ToolError(tool_result(self.name, result).to_text("[image]"))
        return blocks_of(result)

    def return_value_as_string(self, value: Any) -> str:
        return f"[{','.join(map(describe, value))}]"


class StdioMcpToolAdapter(McpToolAdapter):
    """A tool of a server that runs as a child process."""


class SseMcpToolAdapter(McpToolAdapter):
    """A tool of a server on the older HTTP transport."""


class StreamableHttpMcpToolAdapter(McpToolAdapter):
    """A tool of a server on streamable HTTP."""


_ADAPTERS = {
    StdioServerParams: StdioMcpToolAdapter,
    SseServerParams: SseMcpToolAdapter,
    StreamableHttpServerParams: StreamableHttpMcpToolAdapter,
}


async def mcp_server_tools(
    server_params: McpServerParams, session: ClientSession | None = None
) -> list[McpToolAdapter]:
    """An adapter for each tool that the server has now."""
    adapter = next((kind for params, kind in _ADAPTERS.items() if isinstance(server_params, params)), None)
    if adapter is None:
        raise ValueError(f"Expected the params of an MCP server, not {type(server_params).__name__}")
    return [adapter(server_params, tool, session) for tool in await _list_tools(server_params, session)]


async def _list_tools(params: McpServerParams, session: ClientSession | None) -> list[types.Tool]:
    if session is None:
        async with aclosing(Connection(params)) as connection:
            return list((await connection.listing("tools")).tools)
    return list((await all_pages(session, "tools")).tools)

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from greenroom.runtime import CancellationToken, trace_tool_span
from greenroom.runtime._internal import mark_failed
from greenroom.state import Scope, Step

from ...models import ChatCompletionClient, ToolSchema
from .._approval import NeedsApproval
from .._static import _failure
from .._workbench import ToolOverride, ToolResult, Workbench
from ._connection import Connection, call_tool
from ._content import sample, tool_result, tool_schema
from ._params import McpServerParams

if TYPE_CHECKING:
    from mcp import types

M = TypeVar("M", bound=BaseModel)


class McpWorkbench(Workbench):
    """The tools of one MCP server, over one connection, which opens on first use.

    A call that fails, even by the server's death, gives a result with `is_error` set and is not sent again.
    With a `model_client`, the server may ask that model for replies. `prefix` goes before each name.

    A name that models' servers refuse, such as `files.read`, is offered as `files_read`. Pictures reach the
    model, while audio and binary resources are only described.
    """

    def __init__(
        self,
        server_params: McpServerParams,
        tool_overrides: Mapping[str, ToolOverride] | None = None,
        model_client: ChatCompletionClient | None = None,
        *,
        prefix: str = "",
        needs_approval: NeedsApproval = False,
    ) -> None:
        self._prefix = prefix
        if needs_approval is not False:
            self.needs_approval = needs_approval
        self._server_params, self._tool_overrides = server_params, dict(tool_overrides or {})
        names = [override.name or name for name, override in self._tool_overrides.items()]
        if len(set(names)) < len(names):
            raise ValueError(f"Tool names must be unique: {names}")
        self._connection = Connection(server_params, model_client and partial(sample, model_client))
        self._server_names: dict[str, str] = {}

    @property
    def server_params(self) -> McpServerParams:
        return self._server_params

    @property
    def initialize_result(self) -> types.InitializeResult | None:
        """What the server says of itself, while it is connected."""
        if (client := self._connection.client) is None:
            return None
        from mcp import types

        # Newer protocols have no such message, but tell the same things.
        return client.session.initialize_result or types.InitializeResult(
            protocol_version=client.protocol_version,
            capabilities=client.server_capabilities,
            server_info=client.server_info or types.Implementation(name="", version=""),
            instructions=client.instructions,
        )

    async def list_tools(self) -> list[ToolSchema]:
        schemas, names = [], dict[str, str]()
        for tool in (await self._connection.listing("tools")).tools:
            override: Any = self._tool_overrides.get(tool.name, ToolOverride()).model_dump(exclude_none=True)
            schema = tool_schema(tool) | override
            schema["name"] = self._prefix + schema["name"]
            if (other := names.setdefault(schema["name"], tool.name)) != tool.name:
                raise ValueError(
                    f"The tools {other!r} and {tool.name!r} would both be named {schema['name']!r}. "
                    "Rename one in tool_overrides."
                )
            schemas.append(schema)
        self._server_names = names
        return schemas

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        token = cancellation_token or CancellationToken()
        with trace_tool_span(name, tool_call_id=call_id) as span, token.scope():
            try:
                if name not in self._server_names:  # as after a listing that was read from a record
                    await self.list_tools()
                request = self._server_names.get(name, name), dict(arguments or {})
                result = tool_result(name, await self._connection.request(lambda c: call_tool(c, *request)))
            except Exception as error:
                result = _failure(name, error)
            if span and result.is_error:
                mark_failed(span, "tool_error")
            return result

    async def list_prompts(self) -> types.ListPromptsResult:
        from mcp.types import ListPromptsResult

        return await _recorded(ListPromptsResult, partial(self._connection.listing, "prompts"))

    async def get_prompt(self, name: str, arguments: dict[str, str] | None = None) -> types.GetPromptResult:
        from mcp.types import GetPromptResult

        read = partial(self._connection.read, lambda client: client.get_prompt(name, arguments))
        return await _recorded(GetPromptResult, read, name, dict(sorted((arguments or {}).items())))

    async def list_resources(self) -> types.ListResourcesResult:
        from mcp.types import ListResourcesResult

        return await _recorded(ListResourcesResult, partial(self._connection.listing, "resources"))

    async def list_resource_templates(self) -> types.ListResourceTemplatesResult:
        from mcp.types import ListResourceTemplatesResult

        read = partial(self._connection.listing, "resource_templates")
        return await _recorded(ListResourceTemplatesResult, read)

    async def read_resource(self, uri: str) -> types.ReadResourceResult:
        from mcp.types import ReadResourceResult

        read = partial(self._connection.read, lambda client: client.read_resource(str(uri)))
        return await _recorded(ReadResourceResult, read, str(uri))

    async def start(self) -> None:
        """Connect now. Raise `ConnectionError` if the server does not answer."""
        try:
            await self._connection.open()
        except BaseException:
            await self._connection.aclose()  # no `stop` follows a failed `async with`
            raise

    async def stop(self) -> None:
        """Close the connection, and end a server that it started."""
        await self._connection.aclose()

    async def reset(self) -> None:
        """What the server holds is the server's, and stays."""

    async def save_state(self) -> Mapping[str, Any]:
        return {}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """The workbench has no state of its own."""


async def _recorded(result: type[M], read: Callable[[], Awaitable[M]], *asked: object) -> M:
    """Code that runs again reads what it read the first time, and a replay needs no server."""
    name = f"mcp {result.__name__.removesuffix('Result')}"
    step = None if Scope.lacks("mcp reads") else Step.begin("lookup", name, lambda: list(asked))
    dump = partial(result.model_dump, mode="json", by_alias=True, exclude_unset=True)
    return await (step.run(read, dump, result.model_validate) if step else read())

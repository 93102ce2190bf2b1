"""The tools of MCP servers. Connecting needs the `mcp` extra."""

from ._adapters import SseMcpToolAdapter, StdioMcpToolAdapter, StreamableHttpMcpToolAdapter, mcp_server_tools
from ._params import McpServerParams, SseServerParams, StdioServerParams, StreamableHttpServerParams
from ._transport import create_mcp_server_session
from ._workbench import McpWorkbench

__all__ = [
    "McpServerParams",
    "McpWorkbench",
    "SseMcpToolAdapter",
    "SseServerParams",
    "StdioMcpToolAdapter",
    "StdioServerParams",
    "StreamableHttpMcpToolAdapter",
    "StreamableHttpServerParams",
    "create_mcp_server_session",
    "mcp_server_tools",
]

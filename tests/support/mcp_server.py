"""A real MCP server: on stdio or, given a port, on HTTP. It serves two tools to a page."""

import base64
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

PNG = b"\x89PNG\r\n\x1a\n" + bytes(2 * 2**20)


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        more = start + 2 < len(tools)
        cursor = "0" if os.environ.get("ENDLESS") else str(start + 2) if more else None
        return types.ListToolsResult(tools=tools[start : start + 2], next_cursor=cursor)


server = Paged("kitchen", instructions="Be kind.", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="env.get")
def get_variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def media():
    data = base64.b64encode(PNG).decode()
    return [
        types.TextContent(text="Look:"),
        types.ImageContent(data=data, mime_type="image/png"),
        types.AudioContent(data="AAAA", mime_type="audio/wav"),
    ]


@server.tool()
def fail() -> str:
    raise ToolError("out of flour")


@server.tool()
def note(path: str, die: bool = False) -> str:
    with open(path, "a") as file:
        file.write("x")
    if die:
        os._exit(1)
    return "noted"


@server.tool()
async def wait(path: str) -> str:
    Path(path).write_text("began")
    try:
        await anyio.sleep_forever()
    finally:
        Path(path).write_text("stopped")


@server.tool()
def consult(question: str, ctx: Context) -> str | types.InputRequiredResult:
    if ctx.input_responses:
        return ctx.input_responses["model"].content.text
    message = types.SamplingMessage(role="user", content=types.TextContent(text=question))
    params = types.CreateMessageRequestParams(messages=[message], system_prompt="Be brief.", max_tokens=9)
    return types.InputRequiredResult(input_requests={"model": types.CreateMessageRequest(params=params)})


@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}."


@server.resource("menu://today")
def menu() -> str:
    return "soup"


@server.resource("menu://dishes/{name}")
def dish(name: str) -> str:
    return name


def guarded(app):
    async def check(scope, receive, send):
        if scope["type"] == "http" and (b"x-key", b"secret") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    return check


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()
        uvicorn.run(guarded(app), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")

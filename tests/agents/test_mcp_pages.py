"""An empty string is a cursor, though some servers mean "no more" by it."""

import sys

import pytest

from greenroom.agents.tools.mcp import McpWorkbench, StdioServerParams

SERVER = """
import json, sys
pages = {pages}
for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or dict()
    if request["method"] == "initialize":
        info = dict(name="paged", version="1")
        version = params["protocolVersion"]
        answer = dict(result=dict(protocolVersion=version, capabilities=dict(tools=dict()), serverInfo=info))
    elif request["method"] == "tools/list":
        name, cursor = pages[params.get("cursor")]
        tool = dict(name=name, inputSchema=dict(type="object"))
        answer = dict(result=dict(tools=[tool], nextCursor=cursor))
    else:
        answer = dict(error=dict(code=-32601, message="unknown"))
    if "id" in request:
        print(json.dumps(dict(answer, jsonrpc="2.0", id=request["id"])), flush=True)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "pages",
    [
        {None: ("first", ""), "": ("second", None)},
        {None: ("first", "2"), "2": ("second", ""), "": ("first", "2")},
    ],
)
async def test_every_tool_is_listed_once(pages):
    server = StdioServerParams(command=sys.executable, args=["-c", SERVER.format(pages=pages)])
    async with McpWorkbench(server) as workbench:
        assert [tool["name"] for tool in await workbench.list_tools()] == ["first", "second"]

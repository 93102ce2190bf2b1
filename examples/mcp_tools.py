"""An assistant uses the tools of an MCP server. This file is also the server.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a model server instead.
"""

import asyncio
import os
import sys

from greenroom.agents import AssistantAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.agents.tools.mcp import McpWorkbench, StdioServerParams
from greenroom.ui import Console

PANTRY = {"flour": 12, "sugar": 3}


def serve() -> None:
    from mcp.server import MCPServer

    server = MCPServer("pantry", log_level="WARNING")

    @server.tool()
    def stock(item: str) -> str:
        """Count the bags of an item in the pantry."""
        return f"{PANTRY.get(item.lower(), 0)} bags of {item}"

    server.run()


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    pantry = StdioServerParams(command=sys.executable, args=[__file__, "serve"], read_timeout_seconds=60)
    async with McpWorkbench(pantry) as workbench:
        cook = AssistantAgent(
            "cook",
            client,
            workbench=workbench,
            system_message="Answer questions about the pantry with your tool.",
            reflect_on_tool_use=True,
        )
        await Console(cook.run_stream(task="How many bags of flour are in the pantry?"))
    await client.close()


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        asyncio.run(main())

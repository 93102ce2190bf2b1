"""An agent writes code to answer a question about a file, and runs it in a sandbox.

It needs bubblewrap, and runs on a small local model. Set MODEL and the OPENAI_* variables to use a server.
"""

import asyncio
import os

from greenroom.agents import CodeExecutorAgent
from greenroom.agents.executors import SandboxedCodeExecutor
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.ui import Console

SALES = "day,loaves\nMonday,120\nTuesday,135\nWednesday,150\n"
TASK = "The file sales.csv has the columns day and loaves. With the csv module, print the total of loaves."


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    async with SandboxedCodeExecutor(timeout=30) as executor:
        (executor.work_dir / "sales.csv").write_text(SALES)
        analyst = CodeExecutorAgent("analyst", executor, model_client=client, max_retries_on_error=2)
        await Console(analyst.run_stream(task=TASK))
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

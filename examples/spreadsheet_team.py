"""One agent reads a spreadsheet and another computes from it. Then the run is replayed, with the file gone.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
The model's code runs on this machine, with your rights; SandboxedCodeExecutor would confine it.
"""

import asyncio
import os
import tempfile
from pathlib import Path

import openpyxl

from greenroom.agents import CodeExecutorAgent
from greenroom.agents.context import UnboundedChatCompletionContext
from greenroom.agents.executors import LocalCommandLineCodeExecutor
from greenroom.agents.models import (
    AssistantMessage,
    ChatCompletionClient,
    LocalChatCompletionClient,
    OpenAIChatCompletionClient,
    ReplayChatCompletionClient,
    UserMessage,
)
from greenroom.agents.surfers import FileSurfer
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from greenroom.ui import Console

SALES = [("region", "sales"), ("North", 1284), ("South", 3957), ("East", 2046), ("West", 871)]
TASK = "Open the file sales.xlsx. What is the total of the sales?"
ANALYST = (
    "You answer with a Python script that prints the result. When you are shown its output, state the answer."
)
# A small model follows a worked example far better than it follows instructions.
COSTS = "costs.xlsx, page 1 of 1:\n\n## Sheet\n| item | cost |\n| --- | --- |\n| Rent | 12 |\n| Food | 30 |"
WORKED_EXAMPLE = [
    UserMessage(content=COSTS, source="reader"),
    AssistantMessage(content="```python\nprint(sum([12, 30]))\n```", source="analyst"),
    UserMessage(content="42\n", source="analyst"),
    AssistantMessage(content="The total is 42.", source="analyst"),
]


def make_team(client: ChatCompletionClient, folder: Path) -> RoundRobinGroupChat:
    reader = FileSurfer("reader", client, base_path=folder)
    analyst = CodeExecutorAgent(
        "analyst",
        LocalCommandLineCodeExecutor(),
        model_client=client,
        model_context=UnboundedChatCompletionContext(WORKED_EXAMPLE),
        system_message=ANALYST,
    )
    return RoundRobinGroupChat([reader, analyst], max_turns=2)


async def main(folder: Path) -> None:
    book = openpyxl.Workbook()
    for row in SALES:
        book.active.append(row)
    book.save(folder / "sales.xlsx")

    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    async with open_store(folder / "runs.db") as store:
        async with Conversation(make_team(client, folder), store, "sales") as chat:
            await Console(chat.run_stream(task=TASK))
        await client.close()

        (folder / "sales.xlsx").unlink()
        silent = ReplayChatCompletionClient([], client.model_info)  # it fails if it is asked anything
        replayed = await replay(make_team(silent, folder), store, "sales")
    print(f"Replayed with no file and no model: {replayed.messages[-1].to_text()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))

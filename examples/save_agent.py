"""An agent is saved to agent.json. Run this twice: the second process remembers what the first was told.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import json
import os
from pathlib import Path

from greenroom.agents import AssistantAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.ui import Console

SAVED = Path("agent.json")


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    assistant = AssistantAgent("assistant", client, system_message="Remember what the user tells you.")
    task = "My name is Ada and I live in Lisbon. Say hello."
    if SAVED.exists():
        with SAVED.open() as file:
            await assistant.load_state(json.load(file))
        task = "Which city do I live in?"
    await Console(assistant.run_stream(task=task))
    state = await assistant.save_state()
    with SAVED.open("w") as file:
        json.dump(state, file)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

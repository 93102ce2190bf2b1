"""A team is saved to team.json. Run this twice: the second process remembers what the first was told.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import json
import os
from pathlib import Path

from greenroom.agents import AssistantAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import RoundRobinGroupChat
from greenroom.ui import Console

SAVED = Path("team.json")


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    guide = AssistantAgent("guide", client, system_message="You are a travel guide. Reply in one sentence.")
    translator = AssistantAgent("translator", client, system_message="Translate the guide's reply to French.")
    team = RoundRobinGroupChat([guide, translator], max_turns=2)
    task = "I am going to Kyoto. Give me one tip."
    if SAVED.exists():
        with SAVED.open() as file:
            await team.load_state(json.load(file))
        task = "Which city am I going to?"
    await Console(team.run_stream(task=task))
    state = await team.save_state()
    with SAVED.open("w") as file:
        json.dump(state, file)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

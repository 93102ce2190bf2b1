"""A team of one stops after each turn. Each run carries on from the last, so it remembers what you said.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os

from greenroom.agents import AssistantAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import RoundRobinGroupChat
from greenroom.ui import Console


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    poet = AssistantAgent(
        "poet",
        client,
        system_message="You are a poet.",
        model_client_stream=True,
    )
    team = RoundRobinGroupChat([poet], max_turns=1)
    task = "Write a two-line poem about the sea."
    while task:
        await Console(team.run_stream(task=task))
        task = input("\nAsk for another, or press Enter to finish: ").strip()
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

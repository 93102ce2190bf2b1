"""An assistant and you take turns, until you type APPROVE.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os

from greenroom.agents import AssistantAgent, UserProxyAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import RoundRobinGroupChat
from greenroom.teams.conditions import TextMentionTermination
from greenroom.ui import Console


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    writer = AssistantAgent(
        "writer",
        client,
        system_message="You are a copywriter.",
        model_client_stream=True,
    )
    approved = TextMentionTermination("APPROVE", sources=["you"])
    team = RoundRobinGroupChat([writer, UserProxyAgent("you")], termination_condition=approved)
    print("Say what to change, or type APPROVE.")
    await Console(team.run_stream(task="Write a short rhyme for a bakery's window."))
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

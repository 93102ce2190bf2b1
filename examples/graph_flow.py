"""A writer drafts, two reviewers work at once, and an editor waits for both.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os

from greenroom.agents import AssistantAgent
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import DiGraphBuilder, GraphFlow
from greenroom.ui import Console

ROLES = {
    "writer": "Write one sentence, as asked.",
    "shortener": "Rewrite the writer's sentence in six words or fewer.",
    "joker": "Rewrite the writer's sentence to make it funny.",
    "editor": "Combine the best of the sentences above into one final sentence.",
}


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    graph = DiGraphBuilder()
    for name, role in ROLES.items():
        graph.add_node(AssistantAgent(name, client, system_message=role))
    for reviewer in ("shortener", "joker"):
        graph.add_edge("writer", reviewer).add_edge(reviewer, "editor")

    team = GraphFlow(graph.get_participants(), graph.build())
    await Console(team.run_stream(task="Write a slogan for a bakery."))
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

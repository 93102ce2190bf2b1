"""A planner directs a searcher and an analyst. A model picks who acts on the plan; code picks the planner.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os
from collections.abc import Sequence

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import BaseAgentEvent, BaseChatMessage
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import SelectorGroupChat
from greenroom.teams.conditions import MaxMessageTermination, TextMentionTermination
from greenroom.ui import Console

PLANNER = """You are a planner. Reply with one line.
If the user asks a question, reply: Searcher, search for the numbers.
If the searcher gives numbers, reply: Analyst, calculate the percent change.
If the analyst gives a result, reply: Thank you analyst, TERMINATE."""


def search(query: str) -> str:
    """Search the museum's records."""
    return "The museum had 1200 visitors last year and 1500 this year."  # call a search engine here


def percent_change(old: float, new: float) -> str:
    """Calculate the percent change from an old value to a new one."""
    return f"The percent change is {(new - old) / old:.0%}."


def back_to_planner(messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> str | None:
    """None leaves the choice to the model."""
    return None if messages[-1].source == "planner" else "planner"


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    planner = AssistantAgent("planner", client, description="Plans the next step.", system_message=PLANNER)
    searcher = AssistantAgent(
        "searcher",
        client,
        description="Searches for facts and numbers.",
        system_message="Use the search tool to find what the planner asks for.",
        tools=[search],
    )
    analyst = AssistantAgent(
        "analyst",
        client,
        description="Calculates a percent change.",
        system_message="Use the percent_change tool on the numbers that the searcher found.",
        tools=[percent_change],
    )
    team = SelectorGroupChat(
        [planner, searcher, analyst],
        client,
        selector_func=back_to_planner,
        termination_condition=TextMentionTermination("TERMINATE") | MaxMessageTermination(10),
    )
    task = "How did the museum's visitor numbers change?"
    await Console(team.run_stream(task=task), output_stats=True)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

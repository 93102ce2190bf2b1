"""An assistant calls a tool, and answers in its own words from the result.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.runtime import CancellationToken
from greenroom.ui import print_message


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 18 degrees Celsius and sunny in {city}."  # call a weather service here


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    assistant = AssistantAgent(
        "assistant",
        client,
        tools=[get_weather],
        system_message="Answer questions about the weather with your tool.",
        reflect_on_tool_use=True,
    )
    question = TextMessage(content="What is the weather in Lisbon?", source="user")
    response = await assistant.on_messages([question], CancellationToken())
    for message in (question, *(response.inner_messages or ()), response.chat_message):
        print_message(message)
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

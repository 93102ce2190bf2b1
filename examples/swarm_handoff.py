"""A front desk hands you to a clerk. When the clerk hands to you, the run ends, and your answer hands back.

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import asyncio
import os

from greenroom.agents import AssistantAgent, Handoff
from greenroom.agents.messages import HandoffMessage
from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.teams import Swarm
from greenroom.teams.conditions import FunctionCallTermination, HandoffTermination
from greenroom.ui import Console


def refund(order_number: int) -> str:
    """Refund an order whose number the customer has given."""
    return f"Order {order_number} is refunded."


async def main() -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    front_desk = AssistantAgent(
        "front_desk",
        client,
        system_message="For a refund, call transfer_to_clerk at once.",
        handoffs=["clerk"],
    )
    ask = Handoff(
        target="user",
        name="ask_for_order_number",
        description="Ask the customer for the order number.",
        message="What is your order number?",
    )
    clerk = AssistantAgent(
        "clerk",
        client,
        system_message="Call ask_for_order_number first. Once the customer gives a number, call refund.",
        tools=[refund],
        handoffs=[ask],
    )
    stop = HandoffTermination("user") | FunctionCallTermination("refund")
    team = Swarm([front_desk, clerk], termination_condition=stop, max_turns=6)

    result = await Console(team.run_stream(task="I want a refund."))
    while isinstance(last := result.messages[-1], HandoffMessage) and last.target == "user":
        answer = HandoffMessage(source="user", target=last.source, content=input("\nYou: "))
        result = await Console(team.run_stream(task=answer))
    await client.close()


if __name__ == "__main__":
    asyncio.run(main())

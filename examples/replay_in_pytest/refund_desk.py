"""A team that refunds orders, once a person approves. `test_refund_desk.py` replays a run of it."""

import os

from greenroom.agents import AssistantAgent
from greenroom.agents.models import OpenAIChatCompletionClient
from greenroom.agents.tools import FunctionTool
from greenroom.teams import RoundRobinGroupChat

POLICY = "You handle refunds. Look the order up, then refund it in full."


def look_up(order: int) -> str:
    """Find an order."""
    return f"Order {order}: one teapot, 1250 cents"


def refund(order: int, cents: int) -> str:
    return f"Refunded {cents} cents"


def make_team() -> RoundRobinGroupChat:
    clerk = AssistantAgent(
        "clerk",
        OpenAIChatCompletionClient(model=os.environ.get("MODEL", "gpt-4o-mini")),
        system_message=POLICY,
        tools=[look_up, FunctionTool(refund, "Pay a customer back.", needs_approval=True)],
        max_tool_iterations=3,
    )
    return RoundRobinGroupChat([clerk], max_turns=1)

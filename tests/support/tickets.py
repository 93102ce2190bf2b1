"""A desk whose scripted model follows its prompt. Its ledger is a file, which every process writes to."""

import json
import re
from dataclasses import replace
from pathlib import Path

from greenroom.agents import AssistantAgent
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat

from .desk import RuleModel

LEDGER = Path("ledger.txt")
ITEMS = ["teapot", "kettle", "lamp", "rug", "clock"]


class Priced(RuleModel):
    async def create(self, messages, **options):
        result = await super().create(messages, **options)
        return result.model_copy(update={"usage": replace(result.usage, cost_usd=0.001)})


def look_up(order: int) -> str:
    """Find an order."""
    days = 45 if order % 7 == 3 else 2 + order % 20
    return json.dumps({"item": ITEMS[order % 5], "cents": 1000 + 50 * order, "days_ago": days})


def refund(order: int, cents: int) -> str:
    """Pay a customer back."""
    with LEDGER.open("a") as ledger:
        print(order, cents, file=ledger)
    return f"Refunded {cents} cents"


def clerk(messages):
    policy, last = messages[0].content, messages[-1]
    order = int(re.search(r"order (\d+)", messages[1].content)[1])
    if not isinstance(last, FunctionExecutionResultMessage):
        opening = "I am sorry to hear that." if "half" in policy else "Thank you for writing."
        return (
            f"{opening} I will look into order {order} now."
            if len(messages) == 2
            else [("look_up", {"order": order})]
        )
    if last.content[0].name == "refund":
        return f"{last.content[0].content}. It should reach you within three days."
    found = json.loads(last.content[0].content)
    is_late = "half" in policy and found["days_ago"] > 30
    return [("refund", {"order": order, "cents": found["cents"] // (2 if is_late else 1)})]


def desk(policy="Refund in full.", model=Priced):
    agent = AssistantAgent(
        "clerk", model(clerk), tools=[look_up, refund], system_message=policy, max_tool_iterations=3
    )
    return RoundRobinGroupChat([agent], max_turns=2)


def stricter():
    return desk("Refund in full, or half after 30 days.")


def other_model():
    return desk(model=RuleModel)


def by_shop(context):
    return stricter() if context["shop"] == "strict" else desk()


def same_words(before, after):
    return before == after


async def record(count):
    async with open_store("runs.db") as store:
        for order in range(count):
            about = {"owner": f"shop{order % 2}", "context": {"shop": "strict" if order == 3 else "kind"}}
            async with Conversation(desk(), store, f"ticket-{order:02}", label="desk", **about) as chat:
                await chat.run(task=f"My {ITEMS[order % 5]} arrived broken. Please refund order {order}.")

"""A support desk whose model follows a rule, so that it gives the same replies in any process."""

import json
from collections import Counter

from greenroom.agents import AssistantAgent, BaseChatAgent, Response, UserProxyAgent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import (
    CreateResult,
    FunctionCall,
    FunctionExecutionResultMessage,
    ReplayChatCompletionClient,
    RequestUsage,
)
from greenroom.agents.tools import FunctionTool
from greenroom.state import idempotency_key
from greenroom.teams import RoundRobinGroupChat, Swarm
from greenroom.teams.conditions import HandoffTermination, TextMentionTermination

INFO = {
    "vision": True,
    "function_calling": True,
    "json_output": True,
    "structured_output": True,
    "family": "unknown",
}


class RuleModel(ReplayChatCompletionClient):
    """Replies with `rule(messages)`: text, or a list of `(tool, arguments)`."""

    def __init__(self, rule, log=None):
        super().__init__([], model_info=INFO)
        self.rule, self.log = rule, Counter() if log is None else log

    async def create(self, messages, **options):
        self.log["model"] += 1
        content = self.rule(messages)
        if not isinstance(content, str):
            content = [
                FunctionCall(f"call{n}", json.dumps(args), name) for n, (name, args) in enumerate(content)
            ]
        return CreateResult(finish_reason="stop", content=content, usage=RequestUsage(7, 3), cached=False)

    async def create_stream(self, messages, **options):
        result = await self.create(messages, **options)
        if isinstance(result.content, str):
            yield result.content
        yield result


class Custom(BaseChatAgent):
    """Awaits `work(self)` in each turn, and saves `state`."""

    produced_message_types = (TextMessage,)

    def __init__(self, work):
        super().__init__("custom", "Does its work.")
        self.work, self.state = work, {}

    async def on_messages(self, messages, cancellation_token):
        await self.work(self)
        return Response(chat_message=TextMessage(content="Done", source=self.name))

    async def on_reset(self, cancellation_token):
        self.state = {}

    async def save_state(self):
        return self.state

    async def load_state(self, state):
        self.state = state


def clerk_rule(messages):
    last = messages[-1]
    if not isinstance(last, FunctionExecutionResultMessage):
        return [("look_up", {"order": 7})]
    if last.content[0].name == "look_up":
        return [("refund", {"order": 7, "cents": 1250}), ("email", {"text": "Your refund is on its way"})]
    return "Clerk's report: " + "; ".join(result.content for result in last.content)


class Desk:
    """Counts every call in `log`. `before[name]` is called first, to make a call fail or wait."""

    def __init__(self):
        self.log, self.keys, self.before = Counter(), [], {}

    def team(self, *, system="You handle refunds.", person=False, stream=False, **refund_options):
        async def look_up(order: int) -> dict:
            """Find an order."""
            await self._called("look_up")
            return {"order": order, "cents": 1250}

        async def refund(order: int, cents: int) -> str:
            self.keys.append(idempotency_key())
            await self._called("refund")
            return f"refunded {cents}"

        async def email(text: str) -> str:
            """Write to the customer."""
            await self._called("email")
            return "sent"

        clerk = AssistantAgent(
            "clerk",
            RuleModel(clerk_rule, self.log),
            tools=[look_up, FunctionTool(refund, "Pay back.", **refund_options), email],
            system_message=system,
            max_tool_iterations=3,
            model_client_stream=stream,
        )
        auditor = AssistantAgent("auditor", RuleModel(lambda messages: "All in order. CLOSED", self.log))
        members = [clerk, *([UserProxyAgent("customer")] if person else []), auditor]
        return RoundRobinGroupChat(members, termination_condition=TextMentionTermination("CLOSED"))

    async def _called(self, name):
        self.log[name] += 1
        if name in self.before:
            await self.before.pop(name)()


def concierge():
    """A Swarm whose second member asks the user, and repeats the reply."""

    def ask(messages):
        return (
            f"You said {messages[-1].content}"
            if messages[-1].source == "user"
            else [("transfer_to_user", {})]
        )

    door = AssistantAgent("door", RuleModel(lambda _: [("transfer_to_desk", {})]), handoffs=["desk"])
    desk = AssistantAgent("desk", RuleModel(ask), handoffs=["user"])
    return Swarm(
        [door, desk], termination_condition=HandoffTermination("user") | TextMentionTermination("said")
    )


def said(messages):
    return [(message.source, message.to_text()) for message in messages]


async def transcript(store, id):
    """What the conversation showed, without ids and times."""
    fresh = dict.fromkeys(["id", "created_at", "request_id"])
    return [{**shown.message, **fresh} for shown in (await store.read(id)).transcript]

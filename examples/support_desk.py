"""A desk for many tenants: large refunds need a manager, a carrier calls back, and tickets are followed up.

    pip install ".[service]"
    export MODEL=name DESK_KEYS=k1:acme:ann:customer,k2:acme:max:manager,k3:acme:post:carrier
    uvicorn examples.support_desk:app --workers 2
    curl localhost:8000/conversations/ticket-7/runs --oauth2-bearer k1 --json '{"task": "Refund order 7"}'

Open http://localhost:8000/ with the manager's key to approve. The carrier's webhook is
POST /conversations/ticket-7/signals/carrier. The model is on the server that OPENAI_BASE_URL names.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from hmac import compare_digest
from typing import Any, NamedTuple

from fastapi import HTTPException, Request

from greenroom.agents import AssistantAgent
from greenroom.agents.models import OpenAIChatCompletionClient
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import MessageContext, RoutedAgent, message_handler, type_subscription
from greenroom.service import create_app
from greenroom.state import current_context, idempotency_key, step, wait_for, workflow
from greenroom.teams import STATUS_TOPIC, RoundRobinGroupChat, StatusChanged

LIMIT = 5000  # cents
FOLLOW_UP = float(os.environ.get("FOLLOW_UP_SECONDS", timedelta(days=3).total_seconds()))
RIGHTS = {
    "customer": {"read", "send"},
    "carrier": {"signal"},
    "manager": {"read", "approve", "cancel", "delete"},
}
KEYS = [entry.split(":") for entry in os.environ["DESK_KEYS"].split(",")]
model = OpenAIChatCompletionClient(model=os.environ["MODEL"])  # one pool of connections for all runs


class Caller(NamedTuple):
    tenant: str
    user: str
    role: str


def caller(request: Request) -> Caller:
    for key, *who in KEYS:
        if compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            return Caller(*who)
    raise HTTPException(401, "Send your key as a bearer token")


def call_out(*words: object) -> None:
    """Stands for a payment provider, a carrier and a mail server. Each would drop a repeat of a key."""
    with open("outside.log", "a") as log:
        print(*words, idempotency_key(), file=log)


def refund(order: int, cents: int) -> str:
    call_out("refund", current_context()["user"], order, cents)
    return f"Refunded {cents} cents on order {order}."


@workflow
async def collect(order: int) -> str:
    """Have the carrier collect an order, and wait until it has."""
    await step("book", call_out, "book", order)
    return f"The carrier says: {await wait_for('carrier', timeout=timedelta(days=7))}"


def support(context: dict[str, Any]) -> RoundRobinGroupChat:
    tools = [FunctionTool(refund, "Refund an order.", needs_approval=lambda cents: cents > LIMIT), collect]
    brief = f"You help {context['user']}, a customer of {context['tenant']}."
    clerk = AssistantAgent("clerk", model, tools=tools, system_message=brief, max_tool_iterations=5)
    return RoundRobinGroupChat([clerk], max_turns=1)


@dataclass
class AskHowItWent:
    owner: str | None


@type_subscription(STATUS_TOPIC)
class FollowUp(RoutedAgent):
    """One for each ticket. It writes to the customer once the ticket has been quiet for a while."""

    durable = True

    @message_handler
    async def on_status(self, message: StatusChanged, ctx: MessageContext) -> None:
        if message.status == "idle":
            await self.schedule("follow-up", AskHowItWent(message.owner), self.id, after=FOLLOW_UP)
        else:
            await self.unschedule("follow-up", self.id)

    @message_handler
    async def on_due(self, message: AskHowItWent, ctx: MessageContext) -> None:
        await step("mail", call_out, "mail", message.owner, self.id.key)


app = create_app(
    {"support": support},
    store="desk.db",
    owner=lambda request: caller(request).tenant,
    context=lambda request: caller(request)._asdict(),
    user=lambda request: caller(request).user,
    authorize=lambda request, id, action: action in RIGHTS[caller(request).role],
    actors=lambda runtime: FollowUp.register(runtime, "follow_up", FollowUp),
)

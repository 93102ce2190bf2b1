"""The service inside a host's own FastAPI app, where each tenant sees only its own conversations.

    pip install ".[service]"
    MODEL=name TENANT_KEYS=acme:key-a,globex:key-g uvicorn examples.support_service:app
    curl localhost:8000/agents/conversations/acme.7/runs --oauth2-bearer key-a --json '{"task": "Refund 7"}'

Then open http://localhost:8000/agents/, give it a tenant's key, and approve the refund. The model is
on the server that OPENAI_API_KEY and OPENAI_BASE_URL name.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hmac import compare_digest

from fastapi import FastAPI, HTTPException, Request

from greenroom.agents import AssistantAgent
from greenroom.agents.models import OpenAIChatCompletionClient
from greenroom.agents.tools import FunctionTool
from greenroom.service import create_app
from greenroom.teams import RoundRobinGroupChat

KEYS = dict(pair.split(":") for pair in os.environ["TENANT_KEYS"].split(","))
model = OpenAIChatCompletionClient(model=os.environ["MODEL"])  # one pool of connections for all runs


def refund(order: int, cents: int) -> str:
    return f"Refunded {cents} cents on order {order}."


def support() -> RoundRobinGroupChat:
    tool = FunctionTool(refund, "Refund an order.", needs_approval=True)
    clerk = AssistantAgent("clerk", model, tools=[tool], reflect_on_tool_use=True, model_client_stream=True)
    return RoundRobinGroupChat([clerk], max_turns=1)


def owns(request: Request, conversation: str) -> bool:
    """A tenant's conversations are those whose ids start with its name and a dot."""
    sent = request.headers.get("authorization", "").encode()
    for tenant, key in KEYS.items():
        if compare_digest(sent, f"Bearer {key}".encode()):
            return conversation.startswith(f"{tenant}.")
    raise HTTPException(401, "Send your tenant's key as a bearer token")


agents = create_app({"support": support}, store="support.db", authorize=owns)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with agents.lifespan():  # resumes runs now, and lets their turns end at shutdown
        yield
    await model.close()


app = FastAPI(lifespan=lifespan)
app.mount("/agents", agents)

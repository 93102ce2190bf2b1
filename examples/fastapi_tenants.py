"""The runtime inside a FastAPI service, with an actor for each tenant.

    pip install fastapi uvicorn
    uvicorn examples.fastapi_tenants:app
    curl localhost:8000/tenants/acme/spend --json '{"credits": 30}'

A tenant's requests are handled one at a time, so its quota needs no lock. Tenants never wait for each other.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, PositiveInt

from greenroom.runtime import AgentId, LocalRuntime, MessageContext, RoutedAgent, rpc


class Spend(BaseModel):
    credits: PositiveInt


class Balance(BaseModel):
    credits: int


class OverQuota(Exception):
    pass


class Quota(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("One tenant's credits.")
        self.credits = 100

    @rpc
    async def on_spend(self, message: Spend, ctx: MessageContext) -> Balance:
        if message.credits > self.credits:
            raise OverQuota(f"Only {self.credits} credits are left")
        await anyio.sleep(0.01)  # the paid-for work; no other request can spend in the meantime
        self.credits -= message.credits
        return Balance(credits=self.credits)

    # With these two, a tenant that has been idle for `idle_timeout` shrinks to a few packed bytes.
    async def save_state(self) -> Mapping[str, Any]:
        return {"credits": self.credits}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self.credits = state["credits"]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, LocalRuntime]]:
    async with LocalRuntime(idle_timeout=300, shutdown_timeout=10) as runtime:
        await Quota.register(runtime, "quota", Quota)
        yield {"runtime": runtime}


app = FastAPI(lifespan=lifespan)


@app.post("/tenants/{tenant}/spend")
async def spend(tenant: str, body: Spend, request: Request) -> Balance:
    try:
        return await request.state.runtime.send_message(body, AgentId("quota", tenant), timeout=5)
    except OverQuota as error:
        raise HTTPException(402, str(error)) from None
    except TimeoutError:
        raise HTTPException(503, "This tenant is too busy") from None


@app.get("/stats")
async def stats(request: Request) -> dict[str, int]:
    now = request.state.runtime.stats()
    return {"tenants": now.actors, "queued": now.queued, "handled": now.handled}

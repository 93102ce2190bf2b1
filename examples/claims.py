"""An insurance claim as linear code. It may take days, and holds no process while it waits.

A team triages the claim. It waits for a document, gathers twenty estimates, asks a manager if the sum is
large, and pays. If it can't then be filed, or is cancelled, the payment is undone. The model is MODEL, on the
server that OPENAI_API_KEY and OPENAI_BASE_URL name.
"""

import asyncio
import os
from datetime import timedelta
from statistics import median_low

from pydantic import BaseModel

from greenroom import (
    Actor,
    AssistantAgent,
    Cancelled,
    LocalRuntime,
    RetryPolicy,
    RoundRobinGroupChat,
    handler,
    idempotency_key,
    open_store,
    query,
    sleep,
    step,
    wait_for,
    wait_for_approval,
)
from greenroom.agents.models import ChatCompletionClient, OpenAIChatCompletionClient

ASSESSORS, THRESHOLD, DAY = 20, 1_000, timedelta(days=1)


async def post(request: str, key: str) -> None:
    """Call your bank, mailer or archive here. After a crash a request may come again, with the same key."""
    print(request)


@step(retry=RetryPolicy(times=3, delay=60), timeout=30)
async def send(request: str) -> None:
    await post(request, idempotency_key())


class Assessor(Actor):
    @handler
    async def estimate(self, amount: int, hours: int) -> int:
        await sleep(timedelta(hours=hours))
        return amount * (100 - hours) // 100


class ClaimState(BaseModel):
    customer: str = ""
    status: str = "new"


class Claim(Actor[ClaimState]):
    indexed = ("customer", "status")

    def __init__(self, model: ChatCompletionClient) -> None:
        clerk = AssistantAgent("clerk", model, system_message="List the facts of this insurance claim.")
        judge = AssistantAgent("judge", model, system_message="Is it an accident? Say COVERED or REFUSED.")
        self.triage = RoundRobinGroupChat([clerk, judge], max_turns=2)

    @handler
    async def submit(self, customer: str, story: str, amount: int) -> str:
        self.state.customer = customer
        try:
            self.state.status = await self.settle(story, amount)
        except Cancelled:
            self.state.status = "withdrawn"
        return self.state.status

    @query
    async def status(self) -> str:
        return self.state.status

    async def settle(self, story: str, amount: int) -> str:
        customer = self.state.customer
        if "COVERED" not in (await self.triage.run(task=story)).messages[-1].to_text():
            return "refused"

        self.state.status = "needs a document"
        try:
            document = await wait_for("document", timeout=2 * DAY)
        except TimeoutError:
            await send(f"remind {customer}")
            try:
                document = await wait_for("document", timeout=DAY)
            except TimeoutError:
                return "lapsed"

        self.state.status = "being assessed"
        assessors = [Assessor.ref(self, f"{self.id.key}-{n}") for n in range(ASSESSORS)]
        estimates = await asyncio.gather(*(each.estimate(amount, n + 1) for n, each in enumerate(assessors)))

        self.state.status, paid = "needs approval", median_low(estimates)
        if paid > THRESHOLD and not await wait_for_approval(f"Pay {paid} to {customer}?"):
            return "declined"

        self.state.status = "being paid"
        await send(f"pay {customer} {paid}")
        try:
            await send(f"file {customer} {document}")
        except (OSError, Cancelled):
            await send(f"take back {customer} {paid}")
            return "undone"
        return f"paid {paid}"


async def register(runtime: LocalRuntime, model: ChatCompletionClient | None = None) -> None:
    """For the page, run: greenroom serve --actors examples/claims.py:register"""
    client = model or OpenAIChatCompletionClient(model=os.environ["MODEL"])
    await Assessor.register(runtime, "assessor")
    await Claim.register(runtime, "claim", lambda: Claim(client))


async def main() -> None:
    model = OpenAIChatCompletionClient(model=os.environ["MODEL"])
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await register(runtime, model)
        claim = Claim.ref(runtime, "c-17")
        call = await claim.submit.send("ann", "A pipe burst and flooded my kitchen.", 5_000)
        while await claim.status() == "new":
            await asyncio.sleep(0.1)
        await runtime.advance_clock(2.5 * DAY)  # so that the example need not take days
        await runtime.signal(claim.id, "document", "invoice.pdf")
        await runtime.advance_clock(DAY)
        for asked in await store.actors.asks():
            await runtime.answer(asked.actor, asked.id, input(f"{asked.ask.prompt} [y/n] ") == "y")
        print(await call.result())
    await model.close()


if __name__ == "__main__":
    asyncio.run(main())

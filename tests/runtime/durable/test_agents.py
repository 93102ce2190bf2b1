"""Agents and teams inside a durable handler, and a `RemoteAgent` whose turn is taken again."""

import anyio
import pytest

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.models import FunctionExecutionResultMessage
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.state import idempotency_key
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat
from support.actors import CANCELLED
from support.cluster import A, action
from support.desk import RuleModel


class Clerk:
    """Makes agents that pay, and then meet `trouble` once, in their second call to the model."""

    def __init__(self, trouble):
        self.trouble, self.keys, self.model_calls = trouble, [], 0

    def __call__(self):
        clerk = self

        async def pay() -> str:
            self.keys.append(idempotency_key())
            return "paid"

        class Model(RuleModel):
            async def create(self, messages, **options):
                if isinstance(messages[-1], FunctionExecutionResultMessage) and clerk.trouble:
                    trouble, clerk.trouble = clerk.trouble, None
                    await trouble()
                return await super().create(messages, **options)

        def rule(messages):
            self.model_calls += 1
            return "done" if isinstance(messages[-1], FunctionExecutionResultMessage) else [("pay", {})]

        tool = FunctionTool(pay, "Pay.", at_most_once=True)
        return AssistantAgent("clerk", Model(rule), tools=[tool], reflect_on_tool_use=True)


async def outage():
    raise ConnectionError("the model is down")


@pytest.mark.parametrize("form", ["agent", "team", "team on the same runtime"])
async def test_a_retry_reads_back_an_agents_model_and_tool_calls(setup, form):
    clerk = Clerk(outage)

    @action
    async def work(self, ctx):
        shared = self.runtime if form == "team on the same runtime" and not setup.nats else None
        worker = clerk() if form == "agent" else RoundRobinGroupChat([clerk()], max_turns=1, runtime=shared)
        return (await worker.run(task="Pay")).messages[-1].content

    runtime = await setup.join()
    with pytest.raises((ConnectionError, AgentError)):
        await runtime.send_message(work(), A, message_id="7", timeout=20)
    assert await runtime.send_message(work(), A, message_id="7", timeout=20) == "done"
    assert (len(clerk.keys), clerk.model_calls) == (1, 2)


@pytest.mark.parametrize("setup_and_backend", [("nats", "asyncio")], ids="-".join)
@pytest.mark.parametrize("how", ["error", "cancel"])
async def test_a_remote_turn_that_is_taken_again_carries_on(setup, how):
    token = CancellationToken()

    async def cancel():
        token.cancel()
        await anyio.sleep_forever()

    clerk, client = Clerk(outage if how == "error" else cancel), await setup.join("")
    await RemoteAgent.host(await setup.join(""), "clerk", clerk)

    def conversation():
        return Conversation(
            RoundRobinGroupChat([RemoteAgent("clerk", client)], max_turns=1), setup.store, "c"
        )

    async with conversation() as chat:
        with pytest.raises(AgentError if how == "error" else CANCELLED):
            await chat.run(task="Pay", cancellation_token=token)
    async with conversation() as chat:
        assert (await chat.run()).messages[-1].content == "done"
    assert (len(clerk.keys), clerk.model_calls) == (1, 2)

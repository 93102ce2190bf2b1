"""A scripted model keeps its place when a handler runs again."""

import pytest

from greenroom import Actor, AssistantAgent, handler
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import FunctionTool
from greenroom.testing import crash_test, scripted, tool_call


def refund(order: int) -> str:
    return "Refunded."


class Ticket(Actor):
    def __init__(self, model):
        tool = FunctionTool(refund, "Refund an order.", needs_approval=True)
        self.agent = AssistantAgent("clerk", model, tools=[tool], max_tool_iterations=2)

    @handler
    async def chat(self, text: str) -> str:
        return (await self.agent.run(task=text)).messages[-1].to_text()


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_script_outlasts_a_wait_and_a_crash_at_each_commit(anyio_backend, is_shared):
    def script():
        return scripted(tool_call("refund", order=7), "Done.")

    async def scenario(runtime):
        model = script()
        await Ticket.register(runtime, "ticket", lambda: Ticket(model if is_shared else script()))
        call = await Ticket.ref(runtime, "1").chat.send("Refund order 7")
        await runtime.advance_clock(0)
        [asked] = await runtime.store.actors.asks()
        await runtime.answer(asked.actor, asked.id, True)
        assert await call.result() == "Done."

    assert await crash_test(scenario) > 3


async def test_only_a_new_prompt_uses_up_a_reply():
    model = scripted("one", "two")

    async def reply_to(text):
        return (await model.create([UserMessage(content=text, source="user")])).content

    assert [await reply_to(text) for text in "abab"] == ["one", "two", "one", "two"]
    with pytest.raises(ValueError, match="all 2 have been used"):
        await reply_to("c")
    model.reset()
    assert await reply_to("c") == "one"

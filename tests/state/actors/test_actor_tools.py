"""Tools that a handler calls itself, and handlers as tools."""

from contextlib import suppress
from dataclasses import dataclass

import pytest

from greenroom import Actor, AssistantAgent, LocalRuntime, handler, idempotency_key, open_store, query
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.testing import scripted, tool_call


@dataclass
class Paid:
    to: str = ""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_tool_whose_error_failed_the_handler_runs_again_under_its_key_and_a_caught_one_does_not():
    calls, is_down = [], True

    def pay(to: str) -> str:
        calls.append((to, idempotency_key()))
        if is_down:
            raise ConnectionError("The bank is down")
        return to

    class Payer(Actor[Paid]):
        @handler
        async def settle(self) -> None:
            tool = FunctionTool(pay, "Pay.")
            with suppress(ConnectionError):
                await tool.run_json({"to": "caught"}, CancellationToken())
            self.state.to = await tool.run_json({"to": "ann"}, CancellationToken())

    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await Payer.register(runtime, "payer")
        await Payer.ref(runtime, "p").settle.send()
        await runtime.advance_clock(0)
        [stuck] = await store.actors.summaries(status="stuck")
        is_down = False
        await store.actors.retry(stuck)
        await runtime.advance_clock(0)
        assert (stuck.step, (await store.actors.read(stuck.id)).state) == ("pay", {"to": "ann"})
    assert [to for to, _ in calls] == ["caught", "ann", "ann"] and calls[1] == calls[2]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_references_handler_and_query_are_tools():
    class Notes(Actor[Paid]):
        @handler
        async def note(self, to: str) -> str:
            """Note who was paid."""
            self.state.to = to
            return "noted"

        @query
        async def last(self) -> str:
            """Who was paid last."""
            return self.state.to

    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        await Notes.register(runtime, "notes")
        notes, model = Notes.ref(runtime, "1"), scripted(tool_call("note", to="ann"), tool_call("last"))
        agent = AssistantAgent("clerk", model, tools=[notes.note, notes.last])
        assert [(await agent.run(task="Go")).messages[-1].to_text() for _ in "12"] == ["noted", "ann"]


async def test_an_agent_that_a_deploy_puts_at_the_front_of_a_list_gets_no_others_history():
    async def heard(*names):
        class Desk(Actor):
            def __init__(self):
                self.agents = [AssistantAgent(name, scripted("Noted.")) for name in names]

            @handler
            async def tell(self) -> list[int]:
                await self.agents[-1].run(task="A secret")
                return [len(await each.model_context.get_messages()) for each in self.agents]

        async with LocalRuntime(store=store) as runtime:
            await Desk.register(runtime, "desk")
            return await Desk.ref(runtime, "1").tell()

    async with open_store(":memory:") as store:
        assert [await heard("doctor"), await heard("seller", "doctor")] == [[2], [0, 4]]

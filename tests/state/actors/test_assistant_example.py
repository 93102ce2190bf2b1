"""The assistant example."""

from contextlib import asynccontextmanager

import anyio
import pytest

from greenroom import LocalRuntime
from greenroom.testing import scripted, tool_call
from support.examples import load_example

Assistant = load_example("assistant.py").Assistant


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def running(store, model):
    with anyio.fail_after(20):
        async with LocalRuntime(store=store) as runtime:
            await Assistant.register(runtime, "assistant", lambda: Assistant(model))
            yield runtime, Assistant.ref(runtime, "mine")


def heard(model):
    return str(model.create_calls[-1]["messages"])


async def test_its_notes_and_its_wake_ups_outlast_an_approval_and_a_restart(store, capsys):
    note, wake = (
        tool_call("note", topic="tea", fact="green"),
        tool_call("wake_me", seconds=600, reason="brew"),
    )
    async with running(store, scripted(note, wake, tool_call("buy", item="sencha"))) as (runtime, assistant):
        call = await assistant.chat.send("I like green tea. Get me some.")
        await runtime.advance_clock(0)
    model = scripted("It is on its way.", tool_call("recall"), "Time for tea.")
    async with running(store, model) as (runtime, assistant):
        [asked] = await store.actors.asks()
        assert (asked.ask.tool, asked.ask.arguments) == ("buy", {"item": "sencha"})
        await runtime.answer(asked.actor, asked.id, True)
        assert await assistant.chat.attach(call.id).result() == "It is on its way."
        assert "Bought sencha." in heard(model)
        assert (await store.actors.read(assistant.id)).state["notes"] == {"tea": "green"}
        await runtime.advance_clock(590)
        assert capsys.readouterr().out == ""
        await runtime.advance_clock(3_600)
        assert capsys.readouterr().out == "Time for tea.\n"
        assert heard(model).count("Get me some.") == heard(model).count("to be woken: brew") == 1

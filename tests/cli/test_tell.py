"""`tell` and `limits`, against a worker that runs beside them."""

import asyncio
import json

import pytest

from greenroom import (
    Actor,
    AssistantAgent,
    Conversation,
    Limit,
    LocalRuntime,
    RoundRobinGroupChat,
    handler,
    open_store,
    step,
    wait_for,
    workflow,
)
from greenroom.agents.tools import FunctionTool
from greenroom.teams import TeamHost
from greenroom.testing import scripted, tool_call
from support.cli import cli
from support.cluster import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_store("runs.db") as store, LocalRuntime(store=store, shutdown_timeout=0) as runtime:
        yield runtime


def command(*arguments):
    return asyncio.to_thread(cli, *arguments, "--store", "runs.db")


async def test_failed_conversations_are_listed_with_why_and_are_retried_signalled_and_cancelled(runtime):
    broken = {"a", "b"}

    @workflow
    async def await_parcel() -> str:
        """Waits for the parcel."""
        return f"Got {await wait_for('parcel')}"

    class Clerk(AssistantAgent):
        async def on_messages_stream(self, messages, cancellation_token):
            if messages and messages[0].to_text() in broken:
                raise ConnectionError("The depot is closed")
            async for each in super().on_messages_stream(messages, cancellation_token):
                yield each

    def desk():
        clerk = Clerk("clerk", scripted(tool_call("await_parcel")), tools=[await_parcel])
        return RoundRobinGroupChat([clerk], max_turns=1)

    async def statuses():
        return [(await host.wait(id)).status for id in "abc"]

    host = await TeamHost.register(runtime, {"desk": desk})
    for id in "abc":
        await host.send(id, id, labels={"desk": "north" if id == "a" else "south"})
    assert await statuses() == ["failed", "failed", "waiting"]
    assert "ConnectionError" in (await command("list", "--status", "failed")).ok().out
    broken.clear()
    told = await command("tell", "--status", "failed", "--where", "desk=north", "--retry")
    assert told.ok().out == "Told 1 of 1 conversation.\n"
    assert await statuses() == ["waiting", "failed", "waiting"]
    (await command("tell", "a", "--signal", "parcel=7")).ok()
    (await command("tell", "c", "--cancel")).ok()
    assert await statuses() == ["idle", "failed", "idle"]
    assert (await runtime.store.read("a")).transcript[-1].message["content"] == "Got 7"
    assert "'a' is idle" in (await command("tell", "a", "--retry")).failed(2)


async def test_a_cancel_that_no_host_would_ever_read_is_refused(runtime):
    team = RoundRobinGroupChat([AssistantAgent("clerk", scripted("Hello"))], max_turns=1)
    async with Conversation(team, runtime.store, "own") as chat:
        await chat.run(task="Hello")
    assert "No host has run 'own'" in (await command("tell", "own", "--cancel")).failed(2)


async def test_an_actor_that_waits_for_a_limit_says_so(runtime):
    @step(limit=Limit("crm", concurrent=1))
    async def upload() -> None:
        await asyncio.Event().wait()

    class Contact(Actor):
        @handler
        async def sync(self) -> None:
            await upload()

    async def is_held_back():
        found = await runtime.store.actors.summaries(status="running")
        return [(each.step, each.limit) for each in found].count(("upload", "crm")) == 1

    await Contact.register(runtime, "contact")
    for key in "ab":
        await Contact.ref(runtime, key).sync.send()
    await eventually(is_held_back, 30)
    assert "Waiting for a share of the limit 'crm'" in (await command("actors")).ok().out
    assert (await command("limits")).ok().out.split()[-5:] == ["crm", "1", "of", "1", "1"]


async def test_list_and_show_say_how_many_tasks_are_queued(runtime):
    def desk():
        pay = FunctionTool(lambda: "Paid", "", name="pay", needs_approval=True)
        clerk = AssistantAgent("clerk", scripted(tool_call("pay")), tools=[pay])
        return RoundRobinGroupChat([clerk], max_turns=1)

    host = await TeamHost.register(runtime, {"desk": desk})
    for id in "aaab":
        await host.send(id, "Pay")
        await host.wait(id)
    assert "QUEUED" in (await command("list")).ok().out
    assert [each["queued"] for each in json.loads((await command("list", "--json")).ok().out)] == [2, 0]
    assert "Queued: 2 tasks" in (await command("show", "a")).ok().out
    assert "Queued" not in (await command("show", "b")).ok().out
    assert json.loads((await command("show", "a", "--json")).ok().out)["queued"] == 2

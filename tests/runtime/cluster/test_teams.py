"""Teams on a cluster: `serve --nats` with `worker` processes, and a participant on another worker."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import UnknownRecipientError
from greenroom.state import current_context
from greenroom.teams import AgentError, Conversation, RoundRobinGroupChat, TeamHost, replay, rerun
from support.chat import Gate, Model, calls
from support.desk import RuleModel
from support.programs import child_environment
from support.served import PATIENCE, Server, read, until


@pytest.mark.timeout(300)
def test_survivors_finish_the_run_of_workers_that_freeze_die_or_stop(nats, postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = postgres.new_database()
    options = "support.cluster:refunds", "--nats", nats.url, "--lease", "4"
    command = [sys.executable, "-m", "greenroom", "worker", *options, "--store", location]
    env = child_environment()

    def callers(tool, at_least):
        until(lambda: len(read(f"{tool}.calls").split()) >= at_least)
        return [int(pid) for pid in read(f"{tool}.calls").split()]

    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.PIPE)) for _ in "xy"
        ]
        for worker in workers:
            stack.callback(worker.kill)
        server = stack.enter_context(Server(*options, store=location))
        assert [worker.stderr.readline() for worker in workers] == [b"Working for refunds\n"] * 2
        client, processes = server.client, {each.pid: each for each in (*workers, server.process)}

        Path("look_up").touch()
        assert client.start("a.b *", "refunds", key="k").status_code == 202
        assert client.start("a.b *", "refunds").status_code == 409
        frozen = processes[callers("refund", 1)[-1]]
        frozen.send_signal(signal.SIGSTOP)
        until(lambda: callers("refund", 2)[-1] != frozen.pid)
        frozen.send_signal(signal.SIGCONT)
        calls = callers("refund", 2)
        processes[calls[-1]].kill()
        last = processes[callers("refund", len(calls) + 1)[-1]]
        last.terminate()  # it ends its turn, and the next turn is another's
        if server.process in (last, processes[calls[-1]]):
            client = stack.enter_context(Server(*options, store=location)).client
        Path("refund").touch()
        assert last.wait(PATIENCE) == 0

        [ask] = client.settled("a.b *")["waiting"]
        assert client.answer("a.b *", ask, True).status_code == 422
        assert client.answer("a.b *", ask, "Thanks").status_code == 202
        assert client.settled("a.b *")["status"] == "idle"
        assert len(callers("look_up", 1)) == 1
        assert client.post("/conversations/a.b */replay").json()["same"]

        Path("look_up").unlink()
        assert client.start("stuck", "refunds").status_code == 202
        callers("look_up", 2)
        assert client.post("/conversations/stuck/cancel").json()["status"] == "idle"


async def test_a_remote_participant_is_saved_replayed_and_failed_over(cluster):
    calls, reached = [], anyio.Event()
    model = RuleModel(lambda messages: calls.append("model") or f"I have read {len(messages)}")

    class Stalling(AssistantAgent):
        async def save_state(self):
            reached.set()
            await anyio.sleep_forever()

    def team(draft="A draft"):
        writer = AssistantAgent("writer", RuleModel(lambda _: draft))
        return RoundRobinGroupChat([writer, RemoteAgent("critic", client)], max_turns=4)

    client, first = await cluster.join(), await cluster.join()
    with pytest.raises(AgentError) as caught:
        await team().run(task="Write")
    assert isinstance(caught.value.__cause__, UnknownRecipientError)

    await RemoteAgent.host(first, "critic", lambda: Stalling("critic", model, system_message=None))
    async with Conversation(team(), cluster.store, "c") as chat:
        run = asyncio.ensure_future(chat.run(task="Write"))
        await reached.wait()
        second = await cluster.join()
        await RemoteAgent.host(second, "critic", lambda: AssistantAgent("critic", model, system_message=None))
        await first.close()
        said = [message.content for message in (await run).messages]
    assert said == ["Write", "A draft", "I have read 2", "A draft", "I have read 4"]
    assert (await rerun(team(), cluster.store, "c")).same
    [change] = (await rerun(team("Another"), cluster.store, "c")).changes
    assert (change.turn, change.actor, len(calls)) == (2, "critic", 2)
    await second.close()
    await replay(team(), cluster.store, "c")

    local = [AssistantAgent(name, model, system_message=None) for name in ("writer", "critic")]
    moved = RoundRobinGroupChat(local, max_turns=2)
    await moved.load_state(await cluster.store.state_at("c"))
    assert (await moved.run()).messages[-1].content == "I have read 6"


async def host_of_remote(cluster, model, *tools):
    def clerk():
        return AssistantAgent("clerk", model, tools=tools, max_tool_iterations=3)

    near, far = await cluster.join(), await cluster.join()
    await RemoteAgent.host(far, "clerk", clerk)
    teams = {"desk": lambda: RoundRobinGroupChat([RemoteAgent("clerk", near)], max_turns=1)}
    return await TeamHost.register(near, teams)


async def test_a_remote_tool_that_needs_approval_fails_its_turn_and_holds_nothing_up(cluster):
    tool = FunctionTool(lambda: pytest.fail("It ran"), "", name="refund", needs_approval=True)
    host = await host_of_remote(cluster, Model(calls(("refund", {})), "Hello"), tool)
    await host.send("c", "Refund")
    assert "only a team's own process can wait" in (await host.wait("c")).reason
    await host.send("c", "Say hello", if_busy="interrupt")
    assert ((await host.wait("c")).turns, await cluster.store.actors.asks()) == (1, [])


async def test_a_remote_agent_has_the_context_and_is_told_what_it_did_in_a_cancelled_turn(cluster):
    def refund() -> str:
        return f"Refunded {current_context()['user']}"

    async def notify() -> None:
        await gate()

    gate, model = Gate(), Model(calls(("refund", {})), calls(("notify", {})), "Yes")
    host = await host_of_remote(cluster, model, refund, notify)
    await host.send("c", "Refund", context={"user": "ann"})
    await gate.reached.wait()
    await host.send("c", "Did you?", if_busy="interrupt")
    await host.wait("c")
    assert "Refunded ann" in str(model.prompts[-1])


async def test_a_conversations_remote_turns_are_erased_with_it_and_no_others_are(cluster):
    host = await host_of_remote(cluster, Model("One", "Two"))
    for id in "c", "c/d":
        await host.send(id, "A secret")
        await host.wait(id)
    await host.delete("c")
    assert [each.id.key for each in await cluster.store.actors.summaries()] == ["c/d/clerk"]

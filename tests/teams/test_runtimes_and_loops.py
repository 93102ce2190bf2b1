"""Teams on shared runtimes, in several event loops, and under a tracer."""

import asyncio
import gc
import weakref

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from greenroom.runtime import (
    CancellationToken,
    LocalRuntime,
    RuntimeStoppedError,
    SingleThreadedAgentRuntime,
)
from greenroom.teams import RoundRobinGroupChat
from support.chat import Gate, Talker, assistant, calls, said, thread

WHOLE = ["go", "a1", "b2", "a2"]


def pair(runtime=None, during=None):
    return RoundRobinGroupChat([Talker("a"), Talker("b", during)], max_turns=3, runtime=runtime)


@pytest.fixture(params=[LocalRuntime, SingleThreadedAgentRuntime])
def runtime(request):
    return request.param()


async def test_one_state_in_many_teams_on_a_runtime_that_starts_late(runtime):
    source, threads = pair(), {}
    await source.run(task="go")
    state = await source.save_state()

    async def serve(n):
        team = pair(runtime, anyio.lowlevel.checkpoint)
        await team.load_state(state)
        await team.run(task=str(n))
        threads[n] = thread(await team.save_state())

    async with anyio.create_task_group() as group:
        for n in range(20):
            group.start_soon(serve, n)
        await anyio.wait_all_tasks_blocked()
        assert not threads
        runtime.start()
    await runtime.stop_when_idle()
    assert threads == {n: [*WHOLE, str(n), "b4", "a4", "b5"] for n in range(20)}


@pytest.mark.parametrize("wait", ["turn", "pause"])
async def test_a_runtime_that_stops_ends_a_run_that_waits(runtime, wait):
    gate = Gate()
    team = pair(runtime, gate if wait == "turn" else lambda: team.pause())

    async def stop():
        await anyio.wait_all_tasks_blocked()
        await runtime.stop(grace=0)

    runtime.start()
    async with anyio.create_task_group() as group:
        group.start_soon(stop)
        with pytest.raises(RuntimeStoppedError):
            await team.run(task="go")
    gate.open()
    await team.resume()
    runtime.start()
    await team.run()
    assert thread(await team.save_state()) == WHOLE


async def test_closed_and_dropped_teams_free_their_actors_and_let_go_of_the_token(runtime):
    token = CancellationToken()
    async with runtime:
        closed, dropped = pair(runtime), pair(runtime)
        for team in (closed, dropped):
            await team.run(task="go", cancellation_token=token)
        assert runtime.stats().actors == 6
        await closed.close()
        assert runtime.stats().actors == 3
        del team, dropped
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert (runtime.stats().actors, runtime.dead_letters) == (0, [])
    assert thread(await closed.save_state()) == WHOLE


async def test_a_finished_team_leaves_no_task_and_nothing_on_the_token():
    token, agent, before = CancellationToken(), Talker("a"), len(anyio.get_running_tasks())
    team = RoundRobinGroupChat([agent], max_turns=2)
    items = [item async for item in team.run_stream(task="go", cancellation_token=token)]
    gone = [weakref.ref(agent), weakref.ref(items[1])]
    del team, agent, items
    await anyio.wait_all_tasks_blocked()
    gc.collect()
    assert ([ref() for ref in gone], len(anyio.get_running_tasks())) == ([None, None], before)


async def test_one_trace_covers_actors_model_and_tool():
    def look():
        return "found"

    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with LocalRuntime(tracer_provider=provider) as runtime:
        agent = assistant("a", calls(("look", {}), ("look", {})), tools=[look])
        await RoundRobinGroupChat([agent], max_turns=1, runtime=runtime).run(task="go")
    by_id = {span.context.span_id: span for span in spans.get_finished_spans()}
    assert len({span.context.trace_id for span in by_id.values()}) == 1
    inside = [s.name for s in by_id.values() if s.parent and by_id[s.parent.span_id].name == "invoke_agent a"]
    assert inside == ["chat Model", "execute_tool look", "execute_tool look"]


def test_one_team_in_several_event_loops(anyio_backend, caplog):
    team, kept = pair(), []

    async def leave_early():
        kept.append(team.run_stream(task="go"))
        await anext(kept[0])
        await anext(kept[0])

    anyio.run(leave_early, backend=anyio_backend)
    assert said(anyio.run(team.run, backend=anyio_backend)) == WHOLE[2:]
    assert said(anyio.run(team.run, backend=anyio_backend)) == ["b3", "a3", "b4"]
    assert not caplog.records


@pytest.mark.parametrize("how", ["cancel", "cancel twice", "wait_for", "exit"])
def test_asyncios_own_cancellation(how, caplog):
    slow = True

    async def during():
        await asyncio.sleep(1000 if slow else 0)

    async def interrupt():
        task = asyncio.create_task(team.run(task="go"))
        await anyio.wait_all_tasks_blocked()
        if how == "wait_for":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task, 0.001)
        elif how != "exit":
            for _ in how.split():
                task.cancel()
                await asyncio.sleep(0)
            with pytest.raises(asyncio.CancelledError):
                await task

    team = pair(during=during)
    asyncio.run(interrupt())
    slow = False
    assert said(asyncio.run(team.run())) == WHOLE[2:]
    assert not caplog.records

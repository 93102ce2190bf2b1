"""The messages that a handler and its agents make have the same ids on each of its runs."""

import anyio
import anyio.to_thread
import pytest

from greenroom import Actor, LocalRuntime, handler, open_store, wait_for
from greenroom.agents.messages import TextMessage
from greenroom.teams import RoundRobinGroupChat
from support.chat import assistant, calls


def look_up() -> str:
    return TextMessage(content="Found", source="tool").content


def clerk(name="clerk", **options):
    return assistant(name, calls(("look_up", {})), "Done", tools=[look_up], max_tool_iterations=2, **options)


async def alone():
    return (await clerk().run(task="Go")).messages


async def streaming():
    return [item async for item in clerk(model_client_stream=True).run_stream(task="Go")][-1].messages


async def in_a_team():
    return (await RoundRobinGroupChat([clerk("a"), clerk("b")], max_turns=2).run(task="Go")).messages


async def in_tasks():
    said = {}

    async def ask(name):
        said[name] = (await clerk(name).run(task=name)).messages

    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(ask, name)
    return [*said["a"], *said["b"]]


async def by_hand():
    await anyio.to_thread.run_sync(look_up)
    return [TextMessage(content="Hi", source="desk"), TextMessage(content="Hi", source="desk")]


@pytest.fixture
async def runtime():
    async with open_store(":memory:") as store, LocalRuntime(store=store) as runtime:
        yield runtime


@pytest.mark.parametrize("talk", [alone, streaming, in_a_team, in_tasks, by_hand])
async def test_messages_keep_their_ids_and_times_after_a_wait(runtime, talk):
    runs = []

    class Desk(Actor):
        @handler
        async def work(self) -> None:
            runs.append([message.dump() for message in await talk()])
            await wait_for("review")

    await Desk.register(runtime, "desk")
    for key in "112":
        call = await (desk := Desk.ref(runtime, key)).work.options(message_id=f"{len(runs) % 4}").send()
        await runtime.advance_clock(0)
        await runtime.signal(desk.id, "review")
        await call.result()
    assert runs[0::2] == runs[1::2]
    ids = [message["id"] for run in runs[::2] for message in run]
    assert len(set(ids)) == len(ids) > 0


async def test_a_message_that_is_made_beside_an_open_wait_keeps_its_time(runtime):
    runs = []

    async def note():
        await wait_for("first")
        runs.append(TextMessage(content="Hi", source="desk"))

    class Desk(Actor):
        @handler
        async def work(self) -> None:
            async with anyio.create_task_group() as group:
                group.start_soon(note)
                await wait_for("second")

    await Desk.register(runtime, "desk")
    call = await (desk := Desk.ref(runtime, "1")).work.send()
    for name in "first", "second":
        await runtime.advance_clock(0)
        await runtime.signal(desk.id, name)
    await call.result()
    assert runs == [runs[0]] * 2
    assert len((await runtime.store.actors.read(desk.id)).messages[0].steps) == 2

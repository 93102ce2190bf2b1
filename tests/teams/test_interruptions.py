"""Wherever a run is interrupted, what follows is what would have followed anyway."""

import random
import zlib
from contextlib import aclosing, suppress

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.context import BufferedChatCompletionContext
from greenroom.agents.tools import AgentTool
from greenroom.runtime import CancellationToken, LocalRuntime, RuntimeStoppedError
from greenroom.teams import AgentError, RoundRobinGroupChat, SelectorGroupChat
from greenroom.teams.conditions import MaxMessageTermination, SourceMatchTermination, TextMentionTermination
from support.chat import Model, Talker, calls, reply, thread, through_json, token_error


class Oracle(Model):
    """Its reply depends on all that it is sent, and on nothing else."""

    def __init__(self, tick, names=None):
        super().__init__()
        self._tick, self._names = tick, names

    async def create(self, messages, *, tools=(), tool_choice="auto", **options):
        await self._tick()
        digest = zlib.crc32(repr(messages).encode())
        if self._names:
            return reply(self._names[digest % len(self._names)])
        if tools and tool_choice == "auto" and digest % 3:
            return calls(("echo", {"n": digest}), ("helper", {"task": str(digest)}))
        return reply(str(digest))


class Unsaved(MaxMessageTermination):
    async def __call__(self, messages):
        return await super().__call__(messages)


def build(seed, tick, runtime=None):
    async def echo(n: int):
        await anyio.lowlevel.checkpoint()
        return n

    rng = random.Random(seed)
    members = [
        Talker("talker", tick),
        AssistantAgent("short", Oracle(tick), model_context=BufferedChatCompletionContext(2)),
        AssistantAgent(
            "handy",
            Oracle(tick),
            tools=[echo, AgentTool(Talker("helper"))],
            reflect_on_tool_use=rng.random() < 0.5,
        ),
        RoundRobinGroupChat([Talker("x", tick), Talker("y", tick)], name="inner", max_turns=3),
    ]
    rng.shuffle(members)
    limit = rng.choice([MaxMessageTermination, Unsaved])(rng.randint(6, 14))
    condition = rng.choice(
        [limit, limit | TextMentionTermination("never"), limit & SourceMatchTermination(["user"])]
    )
    options = {"termination_condition": condition, "max_turns": rng.randint(4, 8), "runtime": runtime}
    if rng.random() < 0.5:
        return RoundRobinGroupChat(members, **options)
    return SelectorGroupChat(members, Oracle(tick, [each.name for each in members]), **options)


def gist(value):
    """A state without its ids and times."""
    if isinstance(value, dict):
        return {
            k.split("/")[0]: gist(v) for k, v in value.items() if k not in ("id", "created_at", "team_id")
        }
    return [gist(each) for each in value] if isinstance(value, list) else value


async def interrupt(team, runtime, how, steps):
    """Run until the interruption, which comes after `steps` turns of the event loop. Returns the state."""
    token, saved = CancellationToken(), []

    async def later():
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        if how == "save":
            saved.append(await team.save_state())
        elif how == "cancel":
            token.cancel()
        elif how == "stop runtime":
            await runtime.stop(grace=0)

    async with anyio.create_task_group() as group:
        group.start_soon(later)
        with suppress(AgentError, RuntimeStoppedError, token_error()):
            if how != "break" and steps % 2:
                await team.run(task="go", cancellation_token=token)
            else:
                async with aclosing(team.run_stream(task="go", cancellation_token=token)) as stream:
                    async for _ in stream:
                        if how == "break" and (steps := steps - 4) < 0:
                            break
    if how == "stop runtime":
        runtime.start()
    return saved[0] if saved else await team.save_state()


@pytest.mark.parametrize("how", ["fail", "cancel", "break", "save", "stop runtime"])
async def test_the_rest_of_an_interrupted_run_is_unchanged(how):
    unfinished = 0
    for seed in range(20):
        steps = random.Random(seed).randrange(40)
        fuse = [steps // 4 if how == "fail" else -1]

        async def tick(fuse=fuse):
            await anyio.lowlevel.checkpoint()
            fuse[0] -= 1
            if fuse[0] == -1:
                raise OSError("boom")

        whole = build(seed, anyio.lowlevel.checkpoint)
        await whole.run(task="go")
        expected = await whole.save_state()

        async with LocalRuntime() as runtime:
            team, fresh = build(seed, tick, runtime), build(seed, anyio.lowlevel.checkpoint)
            state = through_json(await interrupt(team, runtime, how, steps))
            await fresh.load_state(state)
            assert await fresh.save_state() == state, seed
            for each in (team, fresh):
                so_far = thread(await each.save_state())
                if gist(so_far) != gist(thread(expected)):
                    unfinished += 1
                    await each.run(task=None if so_far else "go")
                assert gist(await each.save_state()) == gist(expected), seed
    assert unfinished >= 5

"""Wherever a run is interrupted, what follows is what would have followed anyway."""

import random
from contextlib import aclosing, suppress

import anyio
import pytest

from greenroom.runtime import CancellationToken, LocalRuntime, RuntimeStoppedError
from greenroom.state import open_store
from greenroom.teams import AgentError, Conversation, replay
from support.chat import part, thread, through_json, token_error
from support.kinds import KINDS, build, gist

SEEDS = 4


def seeds(*case):
    """Each case has seeds of its own, and so has each backend."""
    rng = random.Random(repr((case, token_error().__name__)))
    return [rng.randrange(10**6) for _ in range(SEEDS)]


def fuse(ticks):
    """A tick that fails once, after so many calls."""

    async def tick():
        nonlocal ticks
        await anyio.lowlevel.checkpoint()
        ticks -= 1
        if ticks == -1:
            raise OSError("boom")

    return tick


async def finish(runner, team):
    """Run what is left, and say whether there was any."""
    state = await team.save_state()
    is_left = not thread(state) or "termination" in part(state, "group_chat_manager")
    if is_left:
        await runner.run(task=None if thread(state) else "go")
    return is_left


async def uninterrupted(kind, seed, **options):
    team = build(kind, seed, **options)
    result = await team.run(task="go")
    return result, gist(await team.save_state())


async def interrupt(team, runtime, how, steps, grace=0):
    """Run until the interruption, which comes after `steps` turns of the event loop. Returns any save."""
    token, saved = CancellationToken(), []

    async def later():
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        if how == "save":
            saved.append(await team.save_state())
        elif how == "cancel":
            token.cancel()
        elif how == "stop runtime":
            await runtime.stop(grace=grace)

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
    return saved[0] if saved else None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["fail", "cancel", "break", "save", "stop runtime"])
async def test_the_rest_of_an_interrupted_run_is_unchanged(how, kind):
    tools = how == "save"  # a turn that is given up keeps its calls, which test_given_up.py covers
    unfinished = 0
    for seed in seeds(how, kind):
        steps = seed % 40
        _, expected = await uninterrupted(kind, seed, tools=tools)
        async with LocalRuntime() as runtime:
            team = build(kind, seed, fuse(steps // 4 if how == "fail" else -1), runtime, tools)
            fresh = build(kind, seed, tools=tools)
            state = through_json(await interrupt(team, runtime, how, steps) or await team.save_state())
            await fresh.load_state(state)
            assert await fresh.save_state() == state, seed
            for each in (team, fresh):
                unfinished += await finish(each, each)
                assert gist(await each.save_state()) == expected, seed
    assert unfinished


@pytest.mark.parametrize("kind", KINDS)
async def test_no_member_misses_a_commit_that_a_stopping_runtime_drops(kind):
    """With a grace, the manager goes on, and its requests still reach the members."""
    _, expected = await uninterrupted(kind, 1, tools=False)
    for steps in range(40):
        async with LocalRuntime() as runtime:
            team = build(kind, 1, runtime=runtime, tools=False)
            await interrupt(team, runtime, "stop runtime", steps, grace=10)
            await finish(team, team)
            assert gist(await team.save_state()) == expected, steps


@pytest.mark.parametrize("kind", KINDS)
async def test_a_conversation_that_is_cut_off_ends_and_replays_the_same(kind):
    unfinished = 0
    for seed in seeds(kind):
        whole, expected = await uninterrupted(kind, seed)
        fails, reopens = seed % 2, seed % 3
        async with open_store(":memory:") as store:
            team = build(kind, seed, fuse(seed % 11 if fails else -1))
            async with Conversation(team, store, "c") as chat:
                await interrupt(chat, None, "fail" if fails else "break", seed % 37)
                if not reopens:
                    unfinished += await finish(chat, team)
            async with Conversation(team := build(kind, seed), store, "c") as chat:
                unfinished += await finish(chat, team)
            assert gist(await team.save_state()) == expected, seed

            played = await replay(again := build(kind, seed), store, "c")
            assert await again.save_state() == await team.save_state(), seed
            assert played.stop_reason == whole.stop_reason, seed
            assert sorted(map(essence, played.messages)) == sorted(map(essence, whole.messages)), seed
    assert unfinished


def essence(message):
    return message.source, message.to_text()

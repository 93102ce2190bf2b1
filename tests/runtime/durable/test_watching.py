"""`watch` and `stats`, with durable actors on every set-up."""

from datetime import timedelta

import anyio
import pytest

from greenroom.runtime import CantHandleException, TopicId
from greenroom.runtime.testing import watch
from support.actors import NEWS, start, until
from support.cluster import A, B, C, Do, action, write

pytestmark = pytest.mark.anyio


@action
async def remind(self, ctx):
    await self.schedule("reminder", announce("news"), after=timedelta(days=3))


@action
async def announce(self, ctx, topic):
    await self.publish_message(write("due"), TopicId(topic, "1"))


@action
async def break_down(self, ctx):
    raise KeyError("boom")


@action
async def pass_on(self, ctx, *types):
    if not types:
        await anyio.sleep_forever()
    await self.send_message(pass_on(*types[1:]), {"b": B, "c": C}[types[0]])


async def test_a_three_day_schedule_is_tested_at_once(setup):
    runtime = await setup.join(subscribers="b")
    async with watch(runtime) as watched:
        await runtime.send_message(remind(), A)
        await watched.advance(timedelta(days=2))
        assert watched.of_type(Do) == [remind()]
        await watched.advance(timedelta(days=1))
        assert [(seen.message, seen.recipient, seen.sender, seen.topic) for seen in watched.messages[1:]] == [
            (announce("news"), A, A, None),
            (write("due"), B, A, NEWS),
        ]


async def test_whatever_goes_astray_fails_the_test(setup):
    runtime = await setup.join(subscribers="b")
    with pytest.raises(AssertionError) as caught:
        async with watch(runtime):
            await runtime.send_message(announce("nwes"), A)
            await runtime.send_message(announce("greenroom.status"), A)
            await runtime.publish_message(write(), TopicId("olds", "1"))
            with pytest.raises(CantHandleException, match="a/1 has no handler that takes this str"):
                await runtime.send_message("text", A)
            await runtime.publish_message(break_down(), NEWS)
    assert str(caught.value).splitlines()[1:] == [
        "Nobody heard a Do published to nwes/1",
        "Nobody heard a Do published to olds/1",
        "No handler took a str for a/1",
        "A Do for b/1 is a dead letter: KeyError('boom')",
    ]
    stats = runtime.stats()
    assert (stats.unheard, stats.unhandled, stats.dead_letters) == (2, 1, 1)


async def test_stats_and_a_timeout_name_the_end_of_a_chain(setup):
    runtime = await setup.join()
    async with anyio.create_task_group() as group:
        start(group, runtime.send_message(pass_on("b", "c"), A))
        await until(lambda: sum(len(handler.waits_on) for handler in runtime.stats().handlers) == 2)
        await until(lambda: len(runtime.stats().handlers) == 3)
        assert {each.actor: (each.message_type, each.waits_on) for each in runtime.stats().handlers} == {
            A: ("Do", (B,)),
            B: ("Do", (C,)),
            C: ("Do", ()),
        }
        with pytest.raises(TimeoutError, match=r"waiting on a/1 -> b/1 -> c/1 \(handling Do for"):
            await runtime.send_message(write(), A, timeout=0.05)
        group.cancel_scope.cancel()

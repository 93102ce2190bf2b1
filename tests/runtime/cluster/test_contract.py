"""What holds on both runtimes. On the cluster, the caller and each type are on different runtimes."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import date

import anyio
import pytest

from greenroom.runtime import (
    ActorStoppedError,
    AgentId,
    AgentRuntime,
    CancellationToken,
    ClosureAgent,
    DefaultTopicId,
    LocalRuntime,
    RuntimeStoppedError,
    Stop,
    TopicId,
    TypePrefixSubscription,
    TypeSubscription,
    UnknownRecipientError,
    try_get_known_serializers_for_type,
)
from greenroom.state import open_store
from support.actors import until
from support.cluster import A, B, C, Cluster, Diary, action, eventually, write
from support.nats import Nats

NEWS = TopicId("news", "1")


@pytest.fixture
def dead():
    return []


@pytest.fixture(params=["local", "nats"])
async def runtime(request, dead):
    async with AsyncExitStack() as stack:
        if request.param == "local":
            store = await stack.enter_async_context(open_store(":memory:"))
            runtime = await stack.enter_async_context(LocalRuntime(store=store, on_dead_letter=dead.append))
            for type in "abc":
                await Diary.register(runtime, type, Diary)
        else:
            location = request.getfixturevalue("database")
            cluster = await stack.enter_async_context(Cluster(stack.enter_context(Nats()), location))
            for type in "abc":
                await cluster.join(type, on_dead_letter=dead.append)
            runtime = await cluster.join()
        yield runtime


async def comes_to_hold(runtime, id, entries):
    async def holds():
        return await runtime.send_message(write(), id) == entries

    await eventually(holds)


class Refused(LookupError):
    def __init__(self, order, *, code):
        super().__init__(f"Order {order} is refused")
        self.code = code


@action
async def refuse(self, ctx):
    self.entries.append("never kept")
    raise Refused(7, code=402)


async def test_requests_keep_their_order_and_each_key_its_state(runtime):
    assert isinstance(runtime, AgentRuntime)
    calls = []
    for n in range(120):
        calls.append(asyncio.ensure_future(runtime.send_message(write(n), A)))
        await asyncio.sleep(0 if n < 60 else 0.001)  # some come while the first is still on its way
    assert await asyncio.gather(*calls) == [list(range(n + 1)) for n in range(120)]
    for key in "", "*", ">", "a.b c\r\n\0", "%", "ключ/1":
        assert await runtime.send_message(write(key, date.max), AgentId("a", key)) == [key, date.max]


async def test_a_handler_is_told_about_its_message(runtime):
    @action
    async def describe(self, ctx):
        topics = [str(ctx.topic_id), str(DefaultTopicId())]
        self.entries.append([str(self.id), str(ctx.sender), ctx.is_rpc, ctx.message_id, *topics])

    await runtime.add_subscription(TypeSubscription("news", "a"))
    await runtime.send_message(describe(), A, sender=B, message_id="one")
    await runtime.publish_message(describe(), NEWS, message_id="two")
    assert await runtime.send_message(write(), A) == [
        ["a/1", "b/1", True, "one", "None", "default/1"],
        ["a/1", "None", False, "two", "news/1", "default/1"],
    ]


async def test_a_publish_reaches_every_subscriber_but_its_sender(runtime):
    @action
    async def announce(self, ctx):
        for n in range(3):
            await self.publish_message(write(n), NEWS)

    leaving = TypePrefixSubscription("ne", "c")
    for subscription in TypeSubscription("news", "a"), TypeSubscription("news", "b"), leaving:
        await runtime.add_subscription(subscription)
    await runtime.send_message(announce(), A)
    await runtime.remove_subscription(leaving.id)
    await runtime.publish_message(write("all"), NEWS)
    await runtime.publish_message(write("direct"), TopicId("c:x", "1"))
    await runtime.publish_message(write("nobody"), TopicId("other", "1"))
    await comes_to_hold(runtime, A, ["all"])
    await comes_to_hold(runtime, B, [0, 1, 2, "all"])
    await comes_to_hold(runtime, C, [0, 1, 2, "direct"])


async def test_a_chain_that_comes_back_reenters(runtime):
    @action
    async def visit(self, ctx, here, *rest):
        self.entries.append(here)
        if rest:
            return await self.send_message(visit(*rest), AgentId(rest[0], "1"))
        return list(self.entries)

    assert await runtime.send_message(visit(*"abcabaa"), A) == ["a"] * 4
    assert await runtime.send_message(write(), B) == ["b"] * 2


async def test_calls_reenter_one_at_a_time(runtime):
    @action
    async def fan_out(self, ctx):
        await asyncio.gather(*(self.send_message(call_back(), id) for id in (B, C)))
        return self.entries

    @action
    async def call_back(self, ctx):
        await self.send_message(linger(), A)

    @action
    async def linger(self, ctx):
        self.entries.append("in")
        await anyio.sleep(0.1)
        self.entries.append("out")

    assert await runtime.send_message(fan_out(), A) == ["in", "out", "in", "out"]


async def test_a_handlers_exception_reaches_the_caller_and_its_changes_are_undone(runtime):
    @action
    async def relay(self, ctx):
        await self.send_message(refuse(), B)

    with pytest.raises(Refused, match=r"^Order 7 is refused$") as caught:
        await runtime.send_message(relay(), A)
    assert caught.value.code == 402
    assert await runtime.send_message(write(), B) == []


@pytest.mark.parametrize("error", [KeyError("k"), FileNotFoundError(2, "Gone"), ValueError(len)], ids=repr)
async def test_built_in_exceptions_keep_their_class_and_text(runtime, error):
    @action
    async def fail(self, ctx):
        raise error

    with pytest.raises(type(error)) as caught:
        await runtime.send_message(fail(), A)
    assert str(caught.value) == str(error)


async def test_a_failing_subscriber_is_a_dead_letter(runtime, dead):
    await runtime.add_subscription(TypeSubscription("news", "a"))
    await runtime.publish_message(refuse(), NEWS, sender=B)
    assert await runtime.send_message(write(1), A) == [1]
    [letter] = dead
    assert (letter.message, letter.recipient, letter.sender, type(letter.error)) == (refuse(), A, B, Refused)


@pytest.mark.parametrize("how", ["token", "task", "timeout"])
async def test_cancellation_goes_down_the_chain(runtime, how):
    started, tokens = anyio.Event(), []

    @action
    async def relay(self, ctx):
        self.entries.append("never kept")
        await self.send_message(hang(), B)

    @action
    async def hang(self, ctx):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            tokens.append(ctx.cancellation_token.is_cancelled())

    for id in A, B:
        await runtime.send_message(write(), id)
    token, timeout = CancellationToken(), 2 if how == "timeout" else None
    call = asyncio.ensure_future(runtime.send_message(relay(), A, cancellation_token=token, timeout=timeout))
    await started.wait()
    if how != "timeout":
        (token if how == "token" else call).cancel()
    with pytest.raises(TimeoutError if timeout else asyncio.CancelledError):
        await call
    await until(lambda: tokens)
    assert tokens == [True]
    assert await runtime.send_message(write(), A) == []


async def test_a_cancelled_error_in_a_handler_ends_that_message_only(runtime):
    @action
    async def give_up(self, ctx):
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await runtime.send_message(give_up(), A)
    assert await runtime.send_message(write(1), A) == [1]


async def test_every_request_ends(runtime):
    class Fragile(Diary):
        supervision = Stop()

    with pytest.raises(UnknownRecipientError, match="nobody"):
        await runtime.send_message(write(), AgentId("nobody", "1"))
    await Diary.register(runtime, "broken", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await runtime.send_message(write(), AgentId("broken", "1"))
    await Fragile.register(runtime, "fragile", Fragile)
    for error in Refused, ActorStoppedError:
        with pytest.raises(error):
            await runtime.send_message(refuse(), AgentId("fragile", "1"))
    await runtime.close()
    with pytest.raises(RuntimeStoppedError):
        await runtime.send_message(write(), A)


async def test_state_timers_and_closures(runtime):
    @dataclass
    class Point:
        x: int

    async def mirror(agent, message: Point, ctx) -> Point:
        return Point(-message.x)

    await ClosureAgent.register_closure(runtime, "mirror", mirror)
    runtime.add_message_serializer(try_get_known_serializers_for_type(Point))
    assert await runtime.send_message(Point(1), AgentId("mirror", "1")) == Point(-1)

    await runtime.load_state({"a/1": {"entries": [1]}, "gone/1": {}})
    runtime.send_later(0.01, write("called off"), A).cancel()
    runtime.send_later(0.02, write(2), A)
    await comes_to_hold(runtime, A, [1, 2])
    assert await runtime.agent_save_state(A) == (await runtime.save_state())["a/1"] == {"entries": [1, 2]}
    assert await runtime.agent_metadata(A) == {"type": "a", "key": "1", "description": "Keeps a list"}

"""One at a time and in order; cycles; backpressure; fairness; context."""

import contextvars

import anyio
import pytest

from greenroom.runtime import (
    AgentId,
    BaseAgent,
    CancellationToken,
    DeadlockError,
    LocalRuntime,
    TopicId,
    TypeSubscription,
)
from support.actors import (
    CANCELLED,
    NEWS,
    A,
    B,
    C,
    Gate,
    Puppet,
    ask,
    myself,
    note,
    nothing,
    puppets,
    start,
    until,
)


class Overlapping(Puppet):
    max_concurrency = None


class Pair(Puppet):
    max_concurrency = 2


async def test_no_update_is_lost():
    async def increment(self, ctx):
        count = getattr(self, "count", 0)
        await anyio.sleep(0)
        self.count = count + 1

    async with puppets() as runtime:
        async with anyio.create_task_group() as group:
            for _ in range(1000):
                group.start_soon(runtime.send_message, increment, A)
        assert (await runtime.send_message(myself, A)).count == 1000


@pytest.mark.parametrize(("cls", "width"), [(Puppet, 1), (Pair, 2), (Overlapping, 5)])
async def test_max_concurrency(cls, width):
    gate = Gate()
    async with puppets(cls, subscribers="a") as runtime:
        for _ in range(5):
            await runtime.publish_message(gate, NEWS)
        await anyio.wait_all_tasks_blocked()
        await until(lambda: runtime.stats().running >= width)
        assert (runtime.stats().running, runtime.stats().queued) == (width, 5 - width)
        gate.open.set()


@pytest.mark.parametrize("cls", [Puppet, Pair, Overlapping])
async def test_racing_first_messages_build_once_and_start_in_order(cls):
    built, log = [], []

    async def factory():
        built.append(1)
        await anyio.sleep(0.01)
        return cls()

    async with LocalRuntime() as runtime:
        await cls.register(runtime, "a", factory)
        await runtime.add_subscription(TypeSubscription("news", "a"))
        for number in range(20):
            await runtime.publish_message(note(log, number), NEWS)
        await runtime.send_message(note(log, 20), A)
    assert (built, log) == ([1], list(range(21)))


async def test_a_chain_that_comes_back_reenters():
    async with puppets() as runtime:
        assert (await runtime.send_message(ask(B, ask(A, ask(A, myself))), A)).id == A


async def test_a_deep_chain_does_not_overflow_the_stack():
    def descend(depth):
        async def handler(self, ctx):
            return depth and 1 + await self.send_message(descend(depth - 1), AgentId("a", str(depth % 7)))

        return handler

    async with puppets() as runtime:
        assert await runtime.send_message(descend(1200), A) == 1200


async def test_calls_that_come_back_go_one_at_a_time_and_ahead_of_strangers():
    log = []

    async def visit(self, ctx):
        log.append("in")
        await anyio.sleep(0.005)
        log.append("out")

    async def fan_out(self, ctx):
        async with anyio.create_task_group() as group:
            for other in (B, C):
                group.start_soon(self.send_message, ask(A, visit), other)

    gate = Gate(then=fan_out)
    async with puppets(subscribers="a") as runtime:
        await runtime.publish_message(gate, NEWS)
        await runtime.publish_message(note(log, "stranger"), NEWS)
        gate.open.set()
    assert log == ["in", "out", "in", "out", "stranger"]


async def test_a_call_may_not_come_back_once_its_request_has_ended():
    log, replied = [], anyio.Event()

    async def call_back_later(self):
        await replied.wait()
        await self.send_message(note(log, "late call"), A)

    async def spawn(self, ctx):
        group.start_soon(call_back_later, self)

    async def outer(self, ctx):
        await self.send_message(spawn, B)
        replied.set()
        await until(lambda: runtime.stats().queued)
        log.append("outer ends")

    async with puppets() as runtime, anyio.create_task_group() as group:
        await runtime.send_message(outer, A)
    assert log == ["outer ends", "late call"]


async def test_a_publish_starts_a_new_chain():
    log = []

    async def outer(self, ctx):
        await self.publish_message(ask(A, note(log, "subscriber's call")), NEWS)
        await until(lambda: A in runtime.stats().queue_depths)
        log.append("outer ends")

    async with puppets(subscribers="b") as runtime:
        await runtime.send_message(outer, A)
    assert log == ["outer ends", "subscriber's call"]


@pytest.mark.parametrize("via", [None, C])
async def test_two_chains_that_wait_on_each_other_raise(via):
    to_a = Gate(then=ask(B, nothing))
    to_b = Gate(then=ask(via, ask(A, nothing)) if via else ask(A, nothing))
    async with puppets() as runtime, anyio.create_task_group() as group:
        first, second = (
            start(group, runtime.send_message(to_a, A)),
            start(group, runtime.send_message(to_b, B)),
        )
        await to_b.entered.wait()
        to_a.open.set()
        await until(lambda: runtime.stats().queued and to_a.entered.is_set())
        to_b.open.set()
    assert first == [None]
    assert isinstance(second[0], DeadlockError)
    assert ("c/1 -> a/1 -> b/1 -> c/1" if via else "b/1 -> a/1 -> b/1") in str(second[0])


async def test_unlimited_actors_never_deadlock():
    go = anyio.Event()
    gates = Gate(open=go, then=ask(B, nothing)), Gate(open=go, then=ask(A, nothing))
    async with puppets(Overlapping) as runtime, anyio.create_task_group() as group:
        outcomes = [
            start(group, runtime.send_message(gate, id)) for gate, id in zip(gates, (A, B), strict=True)
        ]
        await until(lambda: runtime.stats().running == 2)
        go.set()
    assert outcomes == [[None], [None]]


async def test_a_factory_that_calls_its_own_actor_gets_an_error():
    async def factory():
        await runtime.send_message(nothing, A)

    async with LocalRuntime() as runtime:
        await Puppet.register(runtime, "a", factory)
        with pytest.raises(DeadlockError, match="own factory"):
            await runtime.send_message(nothing, A)
        with pytest.raises(DeadlockError, match="own factory"):
            await runtime.get(A, lazy=False)


async def test_a_full_mailbox_holds_a_publish_back_from_every_subscriber():
    gate, log, token = Gate(), [], CancellationToken()
    async with puppets(subscribers="ab", mailbox_size=2) as runtime, anyio.create_task_group() as group:
        start(group, runtime.send_message(gate, B))
        await gate.entered.wait()
        for number in range(2):
            await runtime.publish_message(note(log, number), NEWS)
        await until(lambda: len(log) == 2)
        given_up = start(group, runtime.publish_message(note(log, "no"), NEWS, cancellation_token=token))
        held = start(group, runtime.publish_message(note(log, 2), NEWS))
        await anyio.wait_all_tasks_blocked()
        assert (log, held, runtime.stats().queue_depths) == ([0, 1], [], {B: 2})
        token.cancel()
        await until(lambda: given_up)
        gate.open.set()
    assert isinstance(given_up[0], CANCELLED)
    assert sorted(log) == [0, 0, 1, 1, 2, 2]


async def test_many_senders_never_overfill_a_mailbox():
    depths = []

    async def measure(self, ctx):
        await anyio.sleep(0)
        depths.append(runtime.stats().queued)

    async with puppets(subscribers="a", mailbox_size=3) as runtime, anyio.create_task_group() as group:
        await runtime.send_message(nothing, A)
        for _ in range(50):
            group.start_soon(runtime.send_message, measure, A)
            group.start_soon(runtime.publish_message, measure, NEWS)
    assert (len(depths), max(depths)) == (100, 3)


async def test_a_wait_for_room_can_deadlock():
    async def flood(self, ctx):
        for _ in range(3):
            await self.publish_message(nothing, NEWS)

    async with puppets(subscribers="a", mailbox_size=2) as runtime:
        with pytest.raises(DeadlockError, match="b/1 -> a/1 -> b/1"):
            await runtime.send_message(ask(B, flood), A)


async def test_busy_actors_starve_neither_each_other_nor_the_host():
    over = False

    async def bounce(self, ctx):
        if not over:
            await self.publish_message(bounce, NEWS)

    async def hog(self, ctx):
        while not over:
            await self.send_message(nothing, AgentId("c", "2"))
            await self.publish_message(nothing, TopicId("nobody", "1"))

    async with puppets(subscribers="ab") as runtime, anyio.create_task_group() as group:
        await runtime.publish_message(bounce, NEWS)
        group.start_soon(runtime.send_message, hog, C)
        await anyio.sleep(0.02)
        assert (await runtime.send_message(myself, A)).id == A
        over = True


async def test_a_handler_runs_in_a_copy_of_its_senders_context():
    tenant, seen = contextvars.ContextVar("tenant", default="nobody"), []

    def look(expected):
        async def handler(self, ctx):
            before = tenant.get()
            tenant.set(self.id)
            await anyio.sleep(0)
            seen.append((before == expected, tenant.get() == self.id))

        return handler

    async def client(name):
        tenant.set(name)
        await runtime.publish_message(look(name), NEWS)
        await runtime.send_message(look(name), A)
        assert tenant.get() == name

    async with puppets(subscribers="ab") as runtime:
        async with anyio.create_task_group() as group:
            for name in range(20):
                group.start_soon(client, name)
        await runtime.send_message(look("nobody"), A)
    assert seen == [(True, True)] * 61


async def test_a_call_that_came_back_can_come_back_again_while_another_waits():
    class Nesting(BaseAgent):
        async def on_message_impl(self, depth, ctx):
            if depth == 0:
                async with anyio.create_task_group() as group:
                    for _ in range(2):
                        group.start_soon(self.send_message, 1, self.id)
            elif depth == 1:
                await anyio.wait_all_tasks_blocked()  # by now its twin is in the mailbox
                await self.send_message(2, self.id)
            ended.append(depth)

    ended = []
    async with LocalRuntime(shutdown_timeout=0) as runtime:
        await Nesting.register(runtime, "nesting", Nesting)
        await runtime.send_message(0, AgentId("nesting", "a"), timeout=10)
    assert ended == [2, 1, 2, 1, 0]

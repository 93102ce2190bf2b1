"""Failures, durable actors and passivation."""

import anyio
import pytest

from greenroom.runtime import (
    ActorStoppedError,
    AgentId,
    Restart,
    SerializationError,
    Stop,
    TypeSubscription,
)
from support.actors import (
    NEWS,
    A,
    B,
    Gate,
    Puppet,
    fail,
    myself,
    note,
    nothing,
    puppets,
    start,
    until,
)
from support.counters import Counter, Durable, add


async def add_and_fail(self, ctx):
    self.count += 1
    raise KeyError("boom")


class Store:
    def __init__(self):
        self.data, self.broken, self.attempts = {}, False, 0

    async def load_actor(self, key):
        await anyio.sleep(0)
        return self.data.get(key)

    async def save_actor(self, key, data):
        await anyio.sleep(0.001)
        self.attempts += 1
        if self.broken:
            raise OSError("disk full")
        self.data[key] = data


async def test_a_failing_subscriber_or_factory_harms_no_other():
    log, seen = [], []
    async with puppets(Counter, subscribers="a", dead_letter_limit=2, on_dead_letter=seen.append) as runtime:
        await Puppet.register(runtime, "broken", lambda: 1 / 0)
        await runtime.add_subscription(TypeSubscription("news", "broken"))
        await runtime.publish_message(add_and_fail, NEWS)
        await runtime.publish_message(note(log, "next"), NEWS)
        assert await runtime.send_message(add, A) == 2  # resumed, state and all
    stats = runtime.stats()
    assert (log, stats.failures, stats.dead_letters, stats.actors) == (["next"], 3, 3, 1)
    assert runtime.dead_letters == seen[1:]


async def test_restart_rebuilds_within_its_budget_and_then_stops():
    class Restarting(Counter):
        supervision = Restart(limit=2)

    async with puppets(Restarting) as runtime:
        for _ in range(3):
            agent = await runtime.send_message(myself, A)
            assert agent.count == 0
            with pytest.raises(KeyError):
                await runtime.send_message(add_and_fail, A)
            assert agent.closed
        with pytest.raises(ActorStoppedError, match="a/1"):
            await runtime.send_message(add, A)
        assert runtime.stats().restarts == 2
        with pytest.raises(ValueError, match="needs a factory"):
            await Restarting().register_instance(runtime, AgentId("solo", "1"))


async def test_old_failures_leave_the_budget():
    class Restarting(Counter):
        supervision = Restart(limit=1, within=0.001)

    async with puppets(Restarting) as runtime:
        for _ in range(4):
            with pytest.raises(KeyError):
                await runtime.send_message(fail, A)
            await anyio.sleep(0.005)


async def test_a_restart_waits_for_overlapping_handlers():
    class Restarting(Counter):
        supervision = Restart()
        max_concurrency = None

    gate = Gate()
    async with puppets(Restarting, subscribers="a") as runtime, anyio.create_task_group() as group:
        old = await runtime.send_message(myself, A)
        await runtime.publish_message(gate, NEWS)
        with pytest.raises(KeyError):
            await runtime.send_message(fail, A)
        new = start(group, runtime.send_message(myself, A))
        await until(lambda: runtime.stats().queued)
        assert not old.closed
        gate.open.set()
    assert old.closed
    assert new[0] is not old


async def test_stop_ends_what_is_queued():
    class Fragile(Counter):
        supervision = Stop()

    gate = Gate(then=fail)
    async with puppets(Fragile, subscribers="a") as runtime, anyio.create_task_group() as group:
        await runtime.publish_message(gate, NEWS)
        await runtime.publish_message(add, NEWS)
        request = start(group, runtime.send_message(add, A))
        await until(lambda: gate.entered.is_set() and runtime.stats().queued == 2)
        gate.open.set()
    assert isinstance(request[0], ActorStoppedError)
    assert {type(letter.error) for letter in runtime.dead_letters} == {KeyError, ActorStoppedError}


async def test_a_durable_actor_commits_before_it_replies():
    store = Store()
    async with puppets(Durable, store=store) as first, puppets(Durable, store=store) as second:
        await first.send_message(add, A)
        assert await second.send_message(add, A) == 2
        await first.agent_load_state(B, await second.agent_save_state(A))
        assert await second.send_message(add, B) == 3
    assert set(store.data) == {"a/1", "b/1"}


async def test_a_durable_actor_is_never_ahead_of_its_store():
    async def add_and_hang(self, ctx):
        self.count += 1
        await anyio.sleep_forever()

    store = Store()
    async with puppets(Durable, store=store) as runtime:
        await runtime.send_message(add, A)
        with pytest.raises(KeyError):
            await runtime.send_message(add_and_fail, A)
        with pytest.raises(TimeoutError):
            await runtime.send_message(add_and_hang, A, timeout=0.05)
        store.broken = True
        with pytest.raises(OSError, match="disk full"):
            await runtime.send_message(add, A)
        store.broken = False
        assert await runtime.send_message(add, A) == 2


async def test_a_damaged_state_is_an_error_and_not_a_fresh_start():
    store = Store()
    store.data["a/1"] = b"\xc1"
    async with puppets(Durable, store=store) as runtime:
        with pytest.raises(SerializationError):
            await runtime.send_message(add, A)
    assert store.data["a/1"] == b"\xc1"


@pytest.mark.parametrize("make_store", [Store, lambda: None])
async def test_an_idle_actor_is_passivated_and_comes_back(make_store):
    async with puppets(Counter, idle_timeout=0.01, store=make_store()) as runtime:
        await Puppet.register(runtime, "stateless", Puppet)
        await Counter().register_instance(runtime, AgentId("solo", "1"))
        for id in AgentId("stateless", "1"), AgentId("solo", "1"):
            await runtime.send_message(nothing, id)
        await runtime.send_message(add, A)
        first = await runtime.send_message(myself, A)
        await until(lambda: first.closed)
        assert runtime.stats().actors == 2
        for count in range(2, 30):  # some of these arrive while it is being put away
            assert await runtime.send_message(add, A) == count
            await anyio.sleep(0.009 + count % 4 / 1000)


async def test_an_actor_that_cannot_be_saved_stays_and_is_saved_at_close():
    store = Store()
    store.broken = True
    async with puppets(Counter, idle_timeout=0.005, store=store) as runtime:
        await runtime.send_message(add, A)
        await until(lambda: store.attempts >= 2)
        store.broken = False
        assert await runtime.send_message(add, A) == 2
    async with puppets(Counter, idle_timeout=60, store=store) as runtime:
        assert await runtime.send_message(add, A) == 3


async def test_an_actor_that_is_an_empty_container_is_kept_and_saved():
    class Empty(Counter):
        def __len__(self):
            return 0

    store = Store()
    async with puppets(Empty, idle_timeout=60, store=store) as runtime:
        agent = await runtime.try_get_underlying_agent_instance(A)
        assert await runtime.send_message(myself, A) is agent
    assert set(store.data) == {"a/1"}


async def test_the_runtimes_state_includes_passivated_actors():
    async with puppets(Counter, idle_timeout=0.005) as runtime:
        await runtime.send_message(add, A)
        await until(lambda: runtime.stats().actors == 0)
        await runtime.send_message(nothing, B)
        state = await runtime.save_state()
    assert {id: saved["count"] for id, saved in state.items()} == {"a/1": 1, "b/1": 0}
    async with puppets(Counter) as runtime:
        await runtime.load_state(state)
        assert await runtime.send_message(add, A) == 2


@pytest.mark.parametrize("setting", [{"supervision": Restart}, {"max_concurrency": 0}, {"durable": True}])
async def test_a_bad_class_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        async with puppets(type("Odd", (Puppet,), setting)) as runtime:
            await runtime.send_message(nothing, A)

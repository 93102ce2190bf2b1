"""Durable and passivated actors on a real SQLite store."""

import asyncio
import random
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from greenroom.runtime import AgentId, DeadlockError, SerializationError, after_commit
from greenroom.state import ConversationError, open_store
from support.actors import A, B, Gate, Puppet, ask, puppets, start, until
from support.counters import Counter, Durable, add, count

IDS = [AgentId("a", str(key)) for key in range(150)]


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "actors.db")


async def counts(location, ids):
    async with open_store(location) as store, puppets(Durable, store=store) as runtime:
        return [await runtime.send_message(count, id) for id in ids]


async def spoil(self, ctx):
    self.count = object()


def program(location, backend, body):
    """A process that runs `body` with a runtime of durable counters."""
    source = f"""
import anyio, resource, signal
from greenroom.runtime import AgentId
from greenroom.state import StoreError, open_store
from support.actors import A, puppets
from support.counters import Durable, add

async def main():
    async with open_store({location!r}, outage_timeout=0) as store, puppets(Durable, store=store) as runtime:
{body}
anyio.run(main, backend={backend!r})
"""
    tests = Path(__file__).parents[1]
    return subprocess.Popen([sys.executable, "-c", source], cwd=tests, stdout=subprocess.PIPE, text=True)


async def test_no_reply_is_lost_to_a_kill(location, anyio_backend):
    body = """
        async def keep_adding(key):
            while True:
                print(key, await runtime.send_message(add, AgentId("a", str(key))), flush=True)

        async with anyio.create_task_group() as group:
            for key in range(5):
                group.start_soon(keep_adding, key)
    """
    rng, known = random.Random(0), [0] * 5
    for _ in range(2):
        with program(location, anyio_backend, body) as process:
            lines = [process.stdout.readline() for _ in range(rng.randrange(20, 200))]
            process.kill()
            lines += process.stdout
        for key, total in (map(int, line.split()) for line in lines if line.endswith("\n")):
            assert total == known[key] + 1
            known[key] = total
        stored = await counts(location, IDS[:5])
        assert {now - replied for now, replied in zip(stored, known, strict=True)} <= {0, 1}
        known = stored


async def test_a_full_disk_fails_the_request_and_undoes_it(location, anyio_backend):
    body = """
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        await runtime.send_message(add, A)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
        try:
            await runtime.send_message(add, A)
        except StoreError:
            print("refused")
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        print(await runtime.send_message(add, A))
    """
    with program(location, anyio_backend, body) as process:
        assert process.stdout.read().split() == ["refused", "2"]
    assert await counts(location, [A]) == [2]


async def test_a_state_that_cannot_be_packed_fails_the_request_and_is_undone(store):
    async with puppets(Durable, store=store) as runtime:
        await runtime.send_message(add, A)
        with pytest.raises(SerializationError, match=r"\['count'\]: its type, object, is not plain data"):
            await runtime.send_message(spoil, A)
        assert await runtime.send_message(add, A) == 2


async def test_a_call_that_comes_back_does_not_commit_half_of_a_message(store):
    async def add_ask_and_fail(self, ctx):
        self.count += 100
        assert await self.send_message(ask(A, count), B) == 102
        raise KeyError("boom")

    async with puppets(Durable, store=store) as runtime:
        assert await runtime.send_message(ask(B, ask(A, add)), A) == 1
        await runtime.send_message(add, A)
        with pytest.raises(KeyError):
            await runtime.send_message(add_ask_and_fail, A)
        assert await runtime.send_message(count, A) == 2


async def test_a_call_that_is_left_behind_for_the_commit_is_refused(store, location):
    outcomes = []

    async def leave_a_call_behind(self, ctx):
        outcomes.append(start(group, self.send_message(add, A)))

    async with puppets(Durable, store=store) as runtime, anyio.create_task_group() as group:
        await runtime.send_message(leave_a_call_behind, A)
    [[error]] = outcomes
    assert isinstance(error, ConversationError) and "after_commit" in str(error)
    assert await counts(location, [A]) == [0]


async def test_a_call_that_comes_back_after_the_commit_is_committed_too(store, location):
    added = anyio.Event()

    async def call_back(runtime):
        await runtime.send_message(add, A)
        added.set()

    async def call_back_later(self, ctx):
        after_commit(call_back, self.runtime)

    async with puppets(Durable, store=store) as runtime:
        await runtime.send_message(call_back_later, A)
        await added.wait()
    assert await counts(location, [A]) == [1]


async def test_close_waits_for_a_close_that_is_under_way(location):
    saving = anyio.Event()

    class Watched(Counter):
        async def save_state(self):
            saving.set()
            return await super().save_state()

    async with open_store(location) as store, puppets(Watched, store=store, idle_timeout=60) as runtime:
        for id in IDS:
            await runtime.send_message(add, id)
        await runtime.send_message(lambda self, ctx: self.runtime.close(), A)
        await saving.wait()
    assert await counts(location, IDS) == [1] * len(IDS)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_close_finishes_what_a_cancelled_close_left(store, location):
    closed = []

    class Interrupting(Counter):
        async def close(self):
            closed.append(self.id)
            closing.cancel()

    async with puppets(Interrupting, store=store, idle_timeout=60) as runtime:
        for id in IDS:
            await runtime.send_message(add, id)
        closing = asyncio.ensure_future(runtime.close())
        await asyncio.wait([closing])
        assert closing.cancelled()
    assert closed == IDS
    assert await counts(location, IDS) == [1] * len(IDS)


async def test_close_saves_the_others_and_raises_if_a_state_is_lost(store, location):
    with pytest.raises(SerializationError) as caught:
        async with puppets(Counter, store=store, idle_timeout=60) as runtime:
            await runtime.send_message(spoil, A)
            await runtime.send_message(add, B)
    assert "a/1" in caught.value.__notes__[0]
    assert await counts(location, [B]) == [1]


async def test_a_passivated_actor_has_its_state_after_close(store):
    async with puppets(Counter, store=store, idle_timeout=0.005) as runtime:
        await runtime.send_message(add, A)
        await until(lambda: runtime.stats().actors == 0)
    assert (await runtime.agent_save_state(A))["count"] == 1


async def test_an_actor_that_could_not_be_loaded_again_is_not_put_away(store):
    class Forgetful(Puppet):
        count = 0

        async def save_state(self):
            return {"count": self.count}

    async with puppets(Forgetful, store=store, idle_timeout=0.005) as runtime:
        await Counter.register(runtime, "later", Counter)
        await runtime.send_message(add, A)
        later = await runtime.try_get_underlying_agent_instance(AgentId("later", "1"))
        await until(lambda: later.closed)
        assert await runtime.send_message(add, A) == 2
    async with puppets(type("Odd", (Forgetful,), {"durable": True}), store=store) as runtime:
        with pytest.raises(ValueError, match="load_state"):
            await runtime.send_message(add, A)


@pytest.mark.parametrize("same_chain", [True, False])
async def test_a_passivation_that_waits_on_its_own_caller_is_a_deadlock(store, same_chain):
    gate, heard = Gate(then=ask(A, count)), []

    class Leaving(Counter):
        async def close(self):
            if self.id == A and not heard:
                heard.append("leaving")
                gate.open.set()
                try:
                    await self.send_message(gate if same_chain else count, B)
                except DeadlockError as error:
                    heard.append(error)

    async with puppets(Leaving, store=store, idle_timeout=0.005, shutdown_timeout=0) as runtime:
        async with anyio.create_task_group() as group:
            asked = [] if same_chain else start(group, runtime.send_message(gate, B))
            await until(lambda: same_chain or gate.entered.is_set())
            await runtime.send_message(add, A)
            await until(lambda: heard)
        assert await runtime.send_message(add, A) == 2
    assert DeadlockError in map(type, heard + asked)

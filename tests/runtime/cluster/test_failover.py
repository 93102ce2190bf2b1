"""A worker goes away at a chosen point of a handler, and another carries on."""

import asyncio
from collections import Counter

import anyio
import pytest

from greenroom.agents.models import ReplayChatCompletionClient, UserMessage
from greenroom.runtime import (
    AgentId,
    MessageContext,
    RoutedAgent,
    TopicId,
    TypeSubscription,
    UndeliverableException,
    message_handler,
)
from greenroom.state import DivergenceError, idempotency_key, open_store, step
from support.actors import until
from support.cluster import A, B, action, where, write
from support.postgres import Link
from support.stores import execute

LEASE = 2
NEWS = TopicId("news", "1")


async def hand_over(cluster, message, reached):
    """Send to `a` on a worker that closes once `reached()`. Returns the client and the reply."""
    first, client = await cluster.join("a", "first"), await cluster.join("b")
    await client.add_subscription(TypeSubscription("news", "b"))
    call = asyncio.ensure_future(client.send_message(message, A))
    await until(reached)
    await cluster.join("a", "second")
    await first.close()
    return client, await call


async def stall(actor, log):
    if actor.worker == "first":
        log.append("stalled")
        await anyio.sleep_forever()


async def test_steps_and_model_calls_are_read_back(cluster):
    log, keys, model = [], [], ReplayChatCompletionClient(["one", "two"])

    @action
    async def work(self, ctx):
        async def charge(amount):
            log.append("charged")
            await self.publish_message(write("from the step"), NEWS)
            return amount

        async def ship():
            keys.append(idempotency_key())
            await stall(self, log)

        await self.publish_message(write("before"), NEWS)
        reply = await model.create([UserMessage(content="Shall I go on?", source="user")])
        charged = await step("charge", charge, 5)
        await step("ship", ship)
        await self.publish_message(write("after"), NEWS)
        return [reply.content, charged, self.worker]

    client, reply = await hand_over(cluster, work(), lambda: "stalled" in log)
    assert reply == ["one", 5, "second"]
    assert log == ["charged", "stalled"]
    assert keys[0] == keys[1]
    assert await client.send_message(write(), B) == ["before", "from the step", "after"]


async def test_a_model_call_with_another_prompt_is_made_again(cluster):
    log, model = [], ReplayChatCompletionClient(["one", "two"])

    @action
    async def work(self, ctx):
        reply = await model.create([UserMessage(content=f"Shall {self.worker} go on?", source="user")])
        await step("ship", lambda: stall(self, log))
        return reply.content

    _, reply = await hand_over(cluster, work(), lambda: log)
    assert reply == "two"


async def test_a_step_with_other_input_is_not_read_back(cluster):
    log = []

    @action
    async def work(self, ctx):
        await step("greet", str.upper, self.worker)
        await stall(self, log)

    with pytest.raises(DivergenceError, match="'greet'"):
        await hand_over(cluster, work(), lambda: log)


@pytest.mark.parametrize("answered", [True, False])
async def test_a_nested_request_and_its_reentry_take_effect_once(cluster, answered):
    log, go_on = [], anyio.Event()

    @action
    async def outer(self, ctx):
        self.entries.append("outer")
        if self.worker == "second":
            go_on.set()
        reply = await self.send_message(inner(), B)
        await stall(self, log)
        return [reply, self.entries]

    @action
    async def inner(self, ctx):
        self.entries.append(await self.send_message(write("early"), A))
        if not answered:
            log.append("waiting")
            await go_on.wait()
        self.entries.append(await self.send_message(write("late"), A))
        return "done"

    client, reply = await hand_over(cluster, outer(), lambda: log)
    assert reply == ["done", ["outer", "early", "late"]]
    assert await client.send_message(write(), B) == [["outer", "early"], ["outer", "early", "late"]]
    assert len(log) == 1


async def test_a_holder_that_is_cut_off_is_fenced(cluster):
    runs, release = [], anyio.Event()

    @action
    async def slow(self, ctx):
        self.entries.append(self.worker)
        await self.publish_message(write(self.worker), NEWS)
        runs.append(self.worker)
        if self.worker == "cut off":
            with anyio.CancelScope(shield=True):
                await release.wait()
                runs.append("tried to commit")
                await step("late", runs.append, "committed")

    async with Link(cluster.location) as link, open_store(link.url) as far:
        zombie = await cluster.join("a", "cut off", store=far, lease=LEASE)
        client = await cluster.join("b")
        await client.add_subscription(TypeSubscription("news", "b"))
        call = asyncio.ensure_future(client.send_message(slow(), A))
        await until(lambda: runs)
        link.cut()
        await cluster.join("a", "successor")
        await call
        link.mend()
        release.set()
        await until(lambda: "tried to commit" in runs)
        await zombie.close()
    assert "committed" not in runs
    assert await client.send_message(write(), A) == await client.send_message(write(), B) == ["successor"]


async def test_mail_waits_while_every_worker_is_down(cluster):
    await (await cluster.join("a")).close()
    client = await cluster.join()
    for n in range(3):
        await client.publish_message(write(n), TopicId("a:", "1"))
    with pytest.raises(TimeoutError):
        await client.send_message(write("given up"), A, timeout=0.5)
    await client.close()
    assert await (await cluster.join("a")).send_message(write(3), A) == [0, 1, 2, 3]


async def test_actors_that_are_released_all_the_time_lose_nothing(cluster):
    for name in "xy":
        client = await cluster.join("a", name, idle_timeout=0.005, lease=600)
    served = Counter()

    async def drip(id):
        for n in range(15):
            assert await client.send_message(write(n), id, timeout=30) == list(range(n + 1))
            await anyio.sleep(n * 0.002)
            served[await client.send_message(where(), id, timeout=30)] += 1

    await asyncio.gather(*(drip(AgentId("a", str(key))) for key in range(10)))
    assert served.total() == 150
    assert not any(each.mail for each in await cluster.store.actors.summaries())


async def test_an_actor_with_no_save_state_is_kept_only_once_a_handler_has_changed_it(cluster):
    closed = asyncio.Event()

    class Notes(RoutedAgent):
        def __init__(self, name):
            super().__init__(name)
            self.lines, self.client = [], object()

        @message_handler
        async def note(self, message: str, ctx: MessageContext) -> int:
            self.lines += message.split()
            return len(self.lines)

        async def close(self):
            closed.set()

    runtime = await cluster.join("a", cls=Notes, idle_timeout=0.01)
    assert await runtime.send_message("one", A) == 1
    assert await runtime.send_message("", AgentId("a", "unchanged")) == 0
    await closed.wait()
    assert await runtime.send_message("two", A) == 2


async def test_a_message_that_silences_its_workers_becomes_a_dead_letter(cluster):
    runs = []

    @action
    async def poison(self, ctx):
        runs.append(self.worker)
        await execute(cluster.location, "UPDATE greenroom_durable_actors SET holder = NULL, crashed = true")
        await execute(cluster.location, "DELETE FROM greenroom_workers")  # as another worker would
        await anyio.sleep_forever()

    worker = await cluster.join("a", lease=1)
    await worker.publish_message(poison(), TopicId("a:", "1"))
    await until(lambda: worker.dead_letters)
    assert 1 < len(runs) <= 5
    [letter] = await (await cluster.join()).all_dead_letters()
    assert (letter.message, type(letter.error)) == (poison(), UndeliverableException)
    assert await worker.send_message(write(1), A) == [1]

"""The promises of a durable actor, on every set-up. Closing a runtime cuts its handlers off."""

from contextvars import ContextVar
from decimal import Decimal

import anyio
import pytest

from greenroom.agents.models import ReplayChatCompletionClient, UserMessage
from greenroom.runtime import AgentId, BaseAgent, DuplicateMessageError, Stop, after_commit
from greenroom.state import DivergenceError, idempotency_key, step
from support.actors import CANCELLED, NEWS, start, until
from support.cluster import A, B, C, Diary, action, eventually, write
from support.setups import entries
from support.stores import execute


async def stall(actor, log):
    if actor.worker == "first":
        log.append("stalled")
        await anyio.sleep_forever()


async def cut_off(setup, message, log, **options):
    """Send to A on a runtime that closes once a handler has stalled. Returns the next runtime."""
    first = await setup.join(name="first", **options)
    async with anyio.create_task_group() as group:
        start(group, first.send_message(message, A))
        await until(lambda: "stalled" in log)
        await first.close()
    return await setup.join(name="second", **options)


# One commit


async def test_a_handler_that_fails_commits_nothing(setup):
    after = []

    async def note(value):
        after.append(value)

    @action
    async def work(self, ctx, fails):
        self.entries.append(fails)
        await self.publish_message(write(fails), NEWS)
        await self.schedule(str(fails), write(fails), C, after=0)
        self.send_later(0, write("later", fails), AgentId("c", "2"))
        after_commit(note, fails)
        assert after == []
        if fails:
            raise KeyError("boom")

    runtime = await setup.join(subscribers="b")
    with pytest.raises(KeyError):
        await runtime.send_message(work(True), A)
    await runtime.send_message(work(False), A)
    for id in A, B, C:
        await setup.comes_to_hold(id, [False])
    await setup.comes_to_hold(AgentId("c", "2"), ["later", False])
    assert after == [False]


async def test_a_task_after_the_commit_is_outside_the_handler(setup):
    who, seen = ContextVar("who", default="nobody"), []

    async def long_run(runtime):
        await step("inside", seen.append, who.get())
        seen.append(await runtime.send_message(write("from the task"), A))

    @action
    async def begin(self, ctx):
        who.set("the handler")
        self.entries.append("begun")
        after_commit(long_run, self.runtime)

    await (await setup.join()).send_message(begin(), A, message_id="begin")
    await until(lambda: len(seen) == 2)
    assert seen == ["nobody", ["begun", "from the task"]]
    assert not any(message.steps for message in (await setup.store.actors.read(A)).messages)


# Accepted mail is kept


async def test_mail_outlasts_its_runtime_keeps_its_order_and_goes_ahead_of_a_request(setup):
    log = []

    @action
    async def block(self, ctx):
        await stall(self, log)

    first = await setup.join(name="first", subscribers="a")
    await first.publish_message(block(), NEWS)
    await until(lambda: log)
    for n in range(150):
        await first.publish_message(write(n), NEWS)
    await first.close()
    assert await entries(await setup.join(), A) == list(range(150))
    assert setup.dead == []


async def test_a_publish_that_repeats_its_id_is_heard_once(setup):
    runtime = await setup.join(subscribers="ab")
    for text, id in ("x", "1"), ("x", "1"), ("x", "2"), ("y", "1"), ("x", "1"):
        await runtime.publish_message(write(text), NEWS, message_id=id)
        await entries(runtime, A)
    assert await entries(runtime, A) == await entries(runtime, B) == ["x", "x", "y"]


async def test_a_request_sees_what_another_runtime_has_just_published(setup):
    owner, other = await setup.join(subscribers="a"), await setup.join(subscribers="a")
    for n in range(10):
        await other.publish_message(write(n), NEWS)
        assert await entries(owner, A) == list(range(n + 1))


# Steps are read back


async def test_a_message_is_finished_though_its_caller_is_gone(setup):
    log, keys, model = [], [], ReplayChatCompletionClient(["one", "two"])

    @action
    async def work(self, ctx):
        async def charge(amount):
            log.append("charged")
            await self.publish_message(write("from the step"), NEWS)
            await self.schedule("receipt", write("scheduled in the step"), AgentId("c", "2"), after=0)
            return amount

        async def ship(id):
            keys.append(idempotency_key())
            await stall(self, log)

        await self.publish_message(write("before"), NEWS)
        reply = await model.create([UserMessage(content="Well?", source="user")])
        self.entries += [reply.content, await step("charge", charge, 5)]
        self.entries.append(await self.send_message(write("asked"), C))
        await step("ship", ship, ctx.message_id)
        await self.publish_message(write("after"), NEWS)

    runtime = await cut_off(setup, work(), log, subscribers="b")
    await setup.comes_to_hold(A, ["one", 5, ["asked"]])
    await setup.comes_to_hold(B, ["before", "from the step", "after"])
    await setup.comes_to_hold(AgentId("c", "2"), ["scheduled in the step"])
    assert await entries(runtime, C) == ["asked"]
    assert log == ["charged", "stalled"]
    assert keys == [keys[0]] * 2


async def test_a_half_handled_message_goes_ahead_of_mail_and_timers(setup):
    log = []

    @action
    async def pay(self, ctx):
        await step("pay", log.append, len(self.entries))
        await stall(self, log)
        self.entries.append("paid")

    first = await setup.join(name="first")
    async with anyio.create_task_group() as group:
        start(group, first.send_message(pay(), A))
        await until(lambda: "stalled" in log)
        await first.schedule("early", write("timer"), A, after=0)
        await first.close()
    await setup.join()
    await setup.comes_to_hold(A, ["paid", "timer"])
    assert log == [0, "stalled"]


async def test_changed_code_diverges_before_any_new_effect(setup):
    log, paid = [], []

    @action
    async def work(self, ctx):
        await step("pay", paid.append, self.worker)
        await stall(self, log)

    first = await setup.join(name="first", subscribers="a")
    await first.publish_message(work(), NEWS)
    await until(lambda: log)
    await first.close()
    await setup.join(name="second")
    await until(lambda: setup.dead)
    assert (type(setup.dead[0].error), paid) == (DivergenceError, ["first"])


@pytest.mark.parametrize("stalls", ["outer", "inner", "inside a step"])
async def test_a_chain_that_comes_back_takes_effect_once(setup, stalls):
    log = []

    @action
    async def outer(self, ctx):
        self.entries.append("outer")
        if stalls == "inside a step":

            async def ask():
                return await self.send_message(inner(), B)

            await step("ask", ask)
        else:
            await self.send_message(inner(), B)
        await stall(self, log)

    @action
    async def inner(self, ctx):
        self.entries.append(await self.send_message(write("early"), A))
        if stalls == "inner":
            await stall(self, log)
        self.entries.append(await self.send_message(write("late"), A))

    await cut_off(setup, outer(), log)
    await setup.comes_to_hold(A, ["outer", "early", "late"])
    await setup.comes_to_hold(B, [["outer", "early"], ["outer", "early", "late"]])
    assert setup.dead == []


# A retry is safe


async def test_a_repeated_id_gets_the_first_reply_and_another_message_is_refused(setup):
    class Fragile(Diary):
        supervision = Stop()

    one, other = await setup.join(cls=Fragile), await setup.join(cls=Fragile)
    assert await one.send_message(write({"x": 1, "y": 2}), A, message_id="7") == [{"x": 1, "y": 2}]
    await one.send_message(write("more"), A)
    assert await other.send_message(write({"y": 2, "x": 1}), A, message_id="7") == [{"x": 1, "y": 2}]
    with pytest.raises(DuplicateMessageError, match="'7'"):
        await other.send_message(write("else"), A, message_id="7")
    assert await other.send_message(write({"x": 1, "y": 2}), A, message_id="7") == [{"x": 1, "y": 2}]
    assert await other.send_message(write("else"), B, message_id="7") == ["else"]
    assert await entries(one, A) == [{"x": 1, "y": 2}, "more"]


async def test_callers_that_repeat_an_id_at_once_share_one_reply(setup):
    runtimes = [await setup.join(), await setup.join()]
    async with anyio.create_task_group() as group:
        replies = [start(group, each.send_message(write(1), A, message_id="7")) for each in runtimes * 3]
    assert replies == [[[1]]] * 6


@pytest.mark.parametrize("how", ["error", "cancel"])
async def test_a_retry_of_a_failed_request_reads_its_steps_back(setup, how):
    paid, tries, ended = [], [], anyio.Event()

    @action
    async def order(self, ctx):
        self.entries.append(await step("pay", lambda: paid.append(idempotency_key()) or "paid"))
        self.entries.append(await self.send_message(write("reserved"), B))
        tries.append(1)
        if len(tries) == 1:
            try:
                await (anyio.sleep_forever() if how == "cancel" else anyio.sleep(0))
                raise ConnectionError("down")
            finally:
                ended.set()
        return self.entries

    runtime = await setup.join()
    async with anyio.create_task_group() as group:
        outcome = start(group, runtime.send_message(order(), A, message_id="7"))
        await until(lambda: outcome or (tries and how == "cancel"))
        group.cancel_scope.cancel()
    await ended.wait()
    assert how == "cancel" or isinstance(outcome[0], ConnectionError)
    assert await entries(runtime, A) == []
    assert await runtime.send_message(order(), A, message_id="7") == ["paid", ["reserved"]]
    assert (len(paid), await entries(runtime, B)) == (1, ["reserved"])


async def test_a_failure_that_a_handler_has_seen_stands(setup):
    log, asked = [], []

    @action
    async def flaky(self, ctx):
        asked.append(1)
        if len(asked) == 1:
            raise KeyError("no stock")

    @action
    async def order(self, ctx):
        try:
            await self.send_message(flaky(), B)
        except KeyError:
            self.entries.append(await step("refund", str, "refunded"))
        await stall(self, log)

    await cut_off(setup, order(), log)
    await setup.comes_to_hold(A, ["refunded"])
    assert asked == [1]


async def test_an_id_is_forgotten_after_the_retention_time_and_a_dead_letter_is_not(setup):
    @action
    async def fail(self, ctx):
        await step("pay", str, "paid")
        raise KeyError("boom")

    runtime = await setup.join(subscribers="a", retention=0, **({"lease": 1} if setup.nats else {}))
    await runtime.publish_message(fail(), NEWS)
    await runtime.send_message(write(1), A, message_id="7")

    async def only_the_dead_letter_is_left():
        return [len(each.steps) for each in (await setup.store.actors.read(A)).messages] == [1]

    await eventually(only_the_dead_letter_is_left)
    assert await runtime.send_message(write(1), A, message_id="7") == [1, 1]


async def test_a_cancelled_error_in_stored_mail_ends_that_message_only(setup):
    @action
    async def give_up(self, ctx):
        self.entries.append("never kept")
        raise CANCELLED[1]

    runtime = await setup.join(subscribers="a")
    await runtime.publish_message(give_up(), NEWS)
    assert await runtime.send_message(write(1), A) == [1]


# Many processes


async def test_runtimes_that_share_a_store_lose_no_update(setup):
    runtimes = [await setup.join(subscribers="a") for _ in range(3)]

    async def work(number):
        for n in range(10):
            await runtimes[number].publish_message(write([number, 2 * n]), NEWS)
            await runtimes[number].send_message(write([number, 2 * n + 1]), A)

    async with anyio.create_task_group() as group:
        for number in range(3):
            group.start_soon(work, number)
    kept = await entries(runtimes[0], A)
    assert [[n for by, n in kept if by == number] for number in range(3)] == [list(range(20))] * 3


# Cost follows change


async def test_a_message_writes_what_it_changed(setup):
    async def rows():
        return await execute(setup.location, "SELECT data FROM greenroom_durable_states ORDER BY position")

    @action
    async def add(self, ctx, entry):
        self.entries.append(entry)

    @action
    async def restate(self, ctx):
        self.entries[0] = (Decimal("1.00"), {3, 1, 2})

    runtime, history = await setup.join(), [(Decimal("1.0"), {1, 2, 3}), *(f"{n:500}" for n in range(200))]

    @action
    async def fill(self, ctx):
        self.entries = list(history)

    await runtime.send_message(fill(), A)
    [whole] = await rows()
    for n in range(20):
        await runtime.send_message(add(n), A)
        await entries(runtime, A)
    first, *patches = await rows()
    assert (first, len(patches)) == (whole, 20)
    assert max(len(data) for [data] in patches) < 50
    await runtime.close()

    runtime = await setup.join()
    assert await entries(runtime, A) == [*history, *range(20)]
    await runtime.send_message(restate(), A)
    assert str((await setup.store.actors.read(A)).state["entries"][0][0]) == "1.00"


async def test_an_actor_with_no_state_takes_mail_but_may_not_gain_a_field(setup):
    class Bare(BaseAgent):
        durable = True

        async def on_message_impl(self, message, ctx):
            if message:
                self.total = message
            return "heard"

    runtime = await setup.join(cls=Bare)
    assert await runtime.send_message(0, A) == "heard"
    with pytest.raises(ValueError, match="needs save_state and load_state, to keep total"):
        await runtime.send_message(5, A)

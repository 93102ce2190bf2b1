"""The rules that make a second run the same as the first, one by one, for handlers and for turns."""

import asyncio
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import date
from enum import Enum
from functools import partial
from uuid import UUID, uuid4

import anyio
import pytest
from pydantic import BaseModel, Field

from greenroom.agents import AssistantAgent, BaseChatAgent, Response
from greenroom.agents.context import UnboundedChatCompletionContext
from greenroom.agents.memory import ListMemory, MemoryContent
from greenroom.agents.messages import TextMessage
from greenroom.agents.models import ReplayChatCompletionClient, UserMessage
from greenroom.runtime import (
    AgentId,
    BaseAgent,
    CancellationToken,
    DeadlockError,
    LocalRuntime,
    TopicId,
    after_commit,
)
from greenroom.state import (
    ConversationError,
    StateError,
    idempotency_key,
    open_store,
    step,
    wait_for,
    workflow,
)
from greenroom.teams import Conversation, TeamHost, replay, rerun
from support.chat import Model, assistant, calls, thread, token_error
from support.faults import crash_at, crash_at_every_commit
from support.shop import DOWN, Script, Shop, leave_open, paying, resume, solo

A, B = AgentId("actor", "a"), AgentId("actor", "b")


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


class Actor(BaseAgent):
    """Runs the function that its message names."""

    durable = True

    def __init__(self, works):
        super().__init__()
        self.works, self.cart, self.count = works, Cart(), 0

    async def on_message_impl(self, message, ctx):
        return await self.works[message](self)

    async def add(self, item: str) -> str:
        """Add an item to the cart."""
        count = self.count
        await anyio.lowlevel.checkpoint()
        self.cart.items.append(item)
        self.count = count + 1
        return f"Added {item}."

    async def save_state(self):
        return {"cart": self.cart, "count": self.count}

    async def load_state(self, state):
        self.cart, self.count = state["cart"], state["count"]


class Stage:
    """Runs a function as a handler or as a turn. A second `run` is the retry of one that failed."""

    def __init__(self, kind, store, runtime):
        self.kind, self.store, self.runtime, self.works = kind, store, runtime, {}

    async def run(self, work):
        if self.kind == "handler":
            self.works["work"] = lambda actor: work()
            return str(await self.runtime.send_message("work", A, message_id="m"))
        async with Conversation(solo(Script(work)), self.store, "t") as chat:
            result = await (chat.run(task="Go") if chat.status == "idle" else chat.resume())
        return result.messages[-1].to_text()

    async def fail_then_retry(self, work):
        async def failing():
            await work()
            await step("notify", down)

        async def succeeding():
            result = await work()
            await step("notify", str)
            return result

        with pytest.raises(Exception, match="The model is down"):
            await self.run(failing)
        return await self.run(succeeding)


def down():
    raise DOWN


@pytest.fixture(params=["handler", "turn"])
async def stage(request, store):
    async with LocalRuntime(store=store) as runtime:
        stage = Stage(request.param, store, runtime)
        await Actor.register(runtime, "actor", lambda: Actor(stage.works))
        yield stage


as_handler = pytest.mark.parametrize("stage", ["handler"], indirect=True)
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


# Order


async def test_steps_are_read_back_in_the_order_in_which_they_ended(stage):
    async def work():
        ended, quick_has_ended = [], anyio.Event()

        async def ask(firm):
            await step(firm, quick_has_ended.wait if firm == "slow" else anyio.lowlevel.checkpoint)
            ended.append(firm)
            quick_has_ended.set()

        async with anyio.create_task_group() as group:
            for firm in "slow", "quick":
                group.start_soon(ask, firm)
        return await step("book", str, ended)

    assert await stage.fail_then_retry(work) == "['quick', 'slow']"


async def test_a_step_that_its_own_timeout_cancelled_does_not_run_again(stage):
    tried = []

    async def pay(provider):
        tried.append(provider)
        if len(tried) == 1:
            await anyio.sleep_forever()
        return provider

    async def work():
        with anyio.move_on_after(0.3):
            return await step("pay", pay, "primary")
        return await step("pay", pay, "backup")

    assert (await stage.fail_then_retry(work), tried) == ("backup", ["primary", "backup"])


async def test_a_step_that_a_token_cancelled_is_cancelled_again_with_no_wait(stage):
    shop = Shop(stuck=[1])

    async def work():
        token = shop.token = CancellationToken()
        with suppress(token_error()):
            return await shop.tool().run_json({"order": 1}, token)
        return await step("pay", shop.pay, 2)

    assert (await stage.fail_then_retry(work), shop.tried) == ("paid 2", [1, 2])


async def test_a_step_whose_timeout_failed_the_run_runs_again_under_its_key(stage):
    keys = []

    async def pay():
        keys.append(idempotency_key())
        if len(keys) == 1:
            await anyio.sleep_forever()
        return "paid"

    async def work():
        with anyio.fail_after(0.3 if not keys else None):
            return await step("pay", pay)

    with pytest.raises(Exception, match=r"^$|TimeoutError"):
        await stage.run(work)
    assert (await stage.run(work), keys) == ("paid", [keys[0]] * 2)


def test_a_race_against_real_time_that_cancels_nothing_diverges_before_any_new_effect():
    done = []

    async def call(name, seconds):
        await asyncio.sleep(seconds)
        done.append(name)

    async def work(actor):
        slow = asyncio.ensure_future(step("slow", call, "slow", 40))
        finished, _ = await asyncio.wait([slow], timeout=30)
        await step("decide", call, "in time" if finished else "late", 0)
        await slow
        raise DOWN

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            await Actor.register(runtime, "actor", lambda: Actor({"work": work}))
            for problem in "is down", "'decide' came before the end of the step 'slow'":
                with pytest.raises(Exception, match=problem):
                    await runtime.send_message("work", A, message_id="m")

    crash_at(None, program)
    assert done == ["late", "slow"]


@pytest.mark.parametrize("kind", ["handler", "turn"])
@pytest.mark.parametrize("has_prelude", [False, True])
def test_calls_that_a_deploy_puts_in_leave_the_order_as_it_was_on_every_later_run(kind, has_prelude):
    quoted, seen, model = [], [], Model("Spam", "Ham")

    async def quote(firm, seconds):
        quoted.append(firm)
        await asyncio.sleep(seconds)
        return firm

    async def work():
        for question in ("Is it spam?", "Is it ham?") if seen else ():
            await model.create([UserMessage(content=question, source="user")])
        if has_prelude:
            await step("open", str)
        quotes = [asyncio.ensure_future(step("quote", quote, *each)) for each in [("slow", 2), ("fast", 1)]]
        seen.append([await each for each in asyncio.as_completed(quotes)])
        await step("notify", down)

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            stage = Stage(kind, store, runtime)
            await Actor.register(runtime, "actor", lambda: Actor(stage.works))
            for _ in range(3):
                with pytest.raises(Exception, match="The model is down"):
                    await stage.run(work)
        return asyncio.get_running_loop().time()

    seconds = crash_at(None, program).result
    assert (seen, quoted, len(model.prompts)) == ([["fast", "slow"]] * 3, ["slow", "fast"], 2)
    assert seconds < (3 if has_prelude else 8)  # only steps in tasks are waited for, and only once


@pytest.mark.parametrize("kind", ["handler", "turn"])
def test_a_try_that_fails_while_steps_are_read_back_leaves_their_order_as_it_was(kind):
    tries, seen = [], []

    async def chain(firm, seconds):
        for leg in range(2):
            await step(f"{firm} {leg}", asyncio.sleep, seconds)
            seen.append(f"{firm} {leg}")

    async def work():
        tries.append(seen.clear())
        async with asyncio.TaskGroup() as group:
            group.create_task(chain("slow", 3))
            if len(tries) == 2:
                await asyncio.sleep(1)  # in which that step waits for its turn
                raise DOWN
            group.create_task(chain("fast", 2))
        await step("notify", down if len(tries) == 1 else str)

    async def program(store):
        async with LocalRuntime(store=store) as runtime:
            stage = Stage(kind, store, runtime)
            await Actor.register(runtime, "actor", lambda: Actor(stage.works))
            for _ in range(2):
                with pytest.raises(Exception, match=r"is down|TaskGroup"):
                    await stage.run(work)
            await stage.run(work)

    crash_at(None, program)
    assert seen == ["fast 0", "slow 0", "fast 1", "slow 1"]


# Values


def same_after_every_crash(work):
    """What an agent says that gives `work(runtime, task)`. No crash may change that."""

    class Agent(Script):
        async def on_messages(self, messages, cancellation_token):
            said = repr(await self._work(messages[-1]))
            await step("notify", str)
            return Response(chat_message=TextMessage(content=said, source=self.name))

    class Sink(BaseAgent):
        async def on_message_impl(self, message, ctx):
            return "taken"

    async def program(store):
        async with LocalRuntime() as runtime:
            await Sink.register(runtime, "actor", Sink)
            async with Conversation(solo(Agent(partial(work, runtime))), store, "t") as chat:
                if not chat.turns:
                    await (chat.run(task="Go") if chat.status == "idle" else chat.resume())
                return thread(await chat.team.save_state())[-1]

    said = crash_at(None, program).result
    assert {each for _, _, each in crash_at_every_commit(lambda: program)} == {said}
    return said


@pytest.mark.parametrize(
    "wrap", [lambda message: message, lambda message: Cart([message])], ids=["bare", "held"]
)
@pytest.mark.parametrize("is_heard", [True, False])
def test_a_chat_message_is_known_by_what_it_says(wrap, is_heard):
    async def work(runtime, task):
        message = wrap(task if is_heard else TextMessage(content="New", source="script"))
        return await runtime.send_message(message, A), await step("file", bool, message)

    assert same_after_every_crash(work) == "('taken', True)"


def test_a_models_defaults_are_no_part_of_a_message_at_any_depth():
    class Item(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    assert same_after_every_crash(lambda runtime, _: runtime.send_message(Cart([Item()]), A)) == "'taken'"


def test_a_step_gets_copies_of_its_arguments_as_they_were_when_it_was_asked_for():
    def fill(cart):
        cart.items.append("milk")
        return cart.items

    async def work(runtime, task):
        filling = step("fill", fill, cart := Cart(["tea"]))
        cart.items.append("jam")
        return await filling, cart.items

    assert same_after_every_crash(work) == "(['tea', 'milk'], ['tea', 'jam'])"


def test_a_stream_of_your_own_is_read_back_with_its_chunks():
    async def work(runtime, task):
        stream = ReplayChatCompletionClient(["a b"]).create_stream([task.to_model_message()])
        return [item async for item in stream if isinstance(item, str)]

    assert same_after_every_crash(work) == "['a ', 'b']"


def test_what_a_memory_finds_comes_back_whole():
    metadata = {"on": date(2020, 1, 2), "at": (1, 2)}

    async def work(runtime, task):
        memory = ListMemory(None, [MemoryContent(content="Tea", mime_type="text/plain", metadata=metadata)])
        update = await memory.update_context(UnboundedChatCompletionContext())
        return [found.results[0].metadata for found in (update.memories, await memory.query())]

    assert same_after_every_crash(work) == repr([metadata] * 2)


# The edge


@on_asyncio
async def test_the_sibling_of_a_branch_that_failed_finishes_its_step_and_starts_no_other(
    stage, anyio_backend
):
    shop, has_failed, tasks = Shop(), asyncio.Event(), []

    async def reserve():
        if not has_failed.is_set():
            has_failed.set()
            raise DOWN

    async def quote():
        await has_failed.wait()
        await anyio.wait_all_tasks_blocked()
        return await shop.pay(0)

    async def pay():
        await step("quote", quote)
        return await step("pay", shop.pay, 1)

    async def work():
        tasks.append(asyncio.ensure_future(pay()))
        return await asyncio.gather(tasks[-1], step("reserve", reserve))

    with pytest.raises(Exception, match="is down"):
        await stage.run(work)
    assert shop.tried == [0]
    assert "after_commit" in str(tasks[0].exception())
    assert (await stage.run(work), shop.tried) == ("['paid 1', None]", [0, 1])


@pytest.mark.parametrize("way", ["step", "tool", "send", "publish", "send_later", "schedule"])
async def test_a_task_that_is_left_behind_starts_no_effect_and_sends_nothing(stage, way):
    shop, go, errors = Shop(), anyio.Event(), []
    stage.works["pay"] = lambda actor: shop.pay(1)

    async def send_later():
        stage.runtime.send_later(0, "pay", B)

    ways = {
        "step": lambda: step("pay", shop.pay, 1),
        "tool": lambda: shop.tool().run_json({"order": 1}, CancellationToken()),
        "send": lambda: stage.runtime.send_message("pay", B),
        "publish": lambda: stage.runtime.publish_message("pay", TopicId("actor:", "b")),
        "send_later": send_later,
        "schedule": lambda: stage.runtime.schedule("soon", "pay", B, after=0),
    }

    async def late():
        await go.wait()
        with pytest.raises(
            ConversationError, match=r"outlived its handler or its turn.*after_commit"
        ) as caught:
            await ways[way]()
        errors.append(caught)

    async def work():
        group.start_soon(late)

    async with anyio.create_task_group() as group:
        await stage.run(work)
        go.set()
    await stage.runtime.stop_when_idle()
    assert (len(errors), shop.tried) == (1, [])


async def test_after_commit_starts_its_task_once_however_often_the_code_runs(stage):
    started, has_started = [], anyio.Event()

    async def task():
        started.append(await step("free", str, "started"))
        has_started.set()

    async def work():
        after_commit(task)

    await stage.fail_then_retry(work)
    await has_started.wait()
    assert started == ["started"]


# Changes to an actor


@as_handler
async def test_a_call_that_came_back_and_failed_commits_nothing(stage):
    heard = []

    async def debit(actor):
        actor.cart.items.append("debited")
        await actor.publish_message("hear", TopicId("actor:", "c"))
        await actor.schedule("soon", "hear", after=0)
        raise ValueError("overdrawn")

    async def sell(actor):
        with suppress(ValueError):
            await actor.send_message("debit", A)

    async def buy(actor):
        items = actor.cart.items
        items.append("before")
        await actor.send_message("sell", B)
        items.append("after")

    async def hear(actor):
        heard.append(actor.id)

    stage.works |= {"debit": debit, "sell": sell, "buy": buy, "hear": hear}
    await stage.runtime.send_message("buy", A)
    await stage.runtime.stop_when_idle()
    assert ((await stage.store.actors.read(A)).state["cart"], heard) == (Cart(["before", "after"]), [])


@as_handler
async def test_what_tools_that_are_methods_changed_is_made_again_in_place_and_they_take_turns(stage):
    class Shopper(Actor):
        def __init__(self):
            super().__init__({})
            self.clerk = AssistantAgent("clerk", model, tools=[self.add], reflect_on_tool_use=True)

        async def on_message_impl(self, message, ctx):
            items = self.cart.items
            await self.clerk.run(task=message)
            await step("add", Actor.add, self, "bag")
            return items

        async def save_state(self):
            return {**await super().save_state(), "clerk": await self.clerk.save_state()}

        async def load_state(self, state):
            await super().load_state(state)
            await self.clerk.load_state(state["clerk"])

    model = Model(calls(("add", {"item": "tea"}), ("add", {"item": "milk"})), DOWN, "Done")
    await Shopper.register(stage.runtime, "shopper", Shopper)
    shopper = AgentId("shopper", "1")
    with pytest.raises(ConnectionError):
        await stage.runtime.send_message("Tea and milk", shopper, message_id="m")
    assert await stage.runtime.send_message("Tea and milk", shopper, message_id="m") == ["tea", "milk", "bag"]
    state = (await stage.store.actors.read(shopper)).state
    assert (state["count"], len(state["clerk"]["llm_context"]["messages"])) == (3, 4)


class Mood(Enum):
    CALM, CROSS = 1, 2


class Tally(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self):
        super().__init__("tally", "Counts.")
        self.limit, self.mood = 3, Mood.CALM

    async def on_messages(self, messages, cancellation_token):
        said = self.mood.name
        await self.work()
        return Response(chat_message=TextMessage(content=said, source=self.name))

    async def work(self):
        self.mood = Mood.CROSS

    async def on_reset(self, cancellation_token): ...


async def test_a_field_that_a_turn_changes_is_refused_until_it_is_saved_and_then_comes_back_whole(store):
    class Saving(Tally):
        async def save_state(self):
            return {"mood": self.mood}

        async def load_state(self, state):
            self.mood = state.get("mood", self.mood)

    async with Conversation(solo(Tally()), store, "t") as chat:
        with pytest.raises(
            ConversationError, match=r"tally has changed mood in its turn.*Give Tally save_state"
        ):
            await chat.run(task="Go")
    assert await resume(store, Saving()) == "CALM"
    async with Conversation(solo(Saving()), store, "t") as chat:
        assert (await chat.run(task="Again")).messages[-1].to_text() == "CROSS"


async def test_an_agent_that_holds_another_and_does_not_save_it_is_refused(store):
    class Wrapper(Tally):
        async def work(self):
            await self.inner.run(task="Think")

    (agent := Wrapper()).inner = assistant("inner", "Hmm")
    async with Conversation(solo(agent), store, "t") as chat:
        with pytest.raises(ConversationError, match="tally has changed inner"):
            await chat.run(task="Go")


async def test_a_state_whose_class_is_gone_can_be_read_but_not_loaded(store):
    class Saving(Tally):
        async def save_state(self):
            return {"mood": self.mood}

    (agent := Saving()).work = anyio.lowlevel.checkpoint
    agent.mood = (kind := Enum("Fleeting", ["ONE"])).ONE
    async with Conversation(solo(agent), store, "t") as chat:
        await chat.run(task="Go")
    kind.__qualname__, kind.__module__ = "Renamed", "elsewhere"
    sys.modules["greenroom.runtime.serialization._classes"]._found.clear()
    assert (await store.read("t")).turns == 1
    with pytest.raises(StateError, match="Fleeting is not loaded"):
        await resume(store, Saving())


# Waits


async def test_a_tool_that_waits_fails_its_turn_until_it_is_marked_as_a_workflow(store):
    booked = []

    def clerk(mark, *replies):
        @mark
        async def ship() -> str:
            await step("book", booked.append, "parcel")
            return await wait_for("carrier")

        return assistant("clerk", *replies, tools=[ship])

    async with Conversation(solo(clerk(lambda tool: tool, calls(("ship", {})))), store, "t") as chat:
        await chat.signal("carrier", "delivered")
        with pytest.raises(ConversationError, match=r"The tool 'ship' is a step.*@workflow"):
            await chat.run(task="Ship it")
        assert (chat.status, chat.waiting) == ("failed", [])
    assert (await resume(store, clerk(workflow)), booked) == ("delivered", ["parcel"])


async def test_an_approval_inside_a_step_is_a_wait_too(store):
    shop = Shop()

    def work():
        return step("delegate", assistant("aide", paying(1), tools=[shop.tool(needs_approval=True)]).run)

    async with Conversation(solo(Script(work)), store, "t") as chat:
        with pytest.raises(ConversationError, match="The step 'delegate' is a step"):
            await chat.run(task="Go")
    assert shop.tried == []


# Memory


def note(text):
    return MemoryContent(content=text, mime_type="text/plain")


async def test_a_write_to_a_memory_is_made_once_and_never_by_a_replay_or_a_rerun(store):
    memory, model = ListMemory(), Model(DOWN, "Fine", "Fine")

    async def work():
        await memory.add(note("old"))
        await memory.clear()
        await memory.add(note("Ann is allergic"))
        await model.create([])

    await leave_open(store, Script(work))
    await resume(store, Script(work))
    assert memory.content == [note("Ann is allergic")]
    memory = ListMemory()
    await replay(solo(Script(work)), store, "t")
    assert (await rerun(solo(Script(work)), store, "t")).same
    assert memory.content == []


async def test_a_list_memory_that_has_lost_a_recorded_write_gets_it_again(stage):
    async def work():
        await (memory := ListMemory()).add(note("tea"))
        return [each.content for each in memory.content]

    assert await stage.fail_then_retry(work) == "['tea']"


# Conversations inside a handler


@pytest.mark.parametrize("way", ["conversation", "stream", "host"])
def test_a_handler_that_drives_a_conversation_survives_a_crash_at_every_commit(way):
    def make_program():
        shop = Shop()

        def team():
            return solo(assistant("clerk", paying(1), tools=[shop.tool(needs_approval=True)]))

        async def program(store):
            async def direct(actor):
                async with Conversation(team(), store, "claim") as chat:
                    seen = [chat.status]
                    if way == "stream":
                        *_, result = [each async for each in chat.run_stream(task="Pay")]
                    else:
                        result = await chat.run(task="Pay")
                    seen += [len(result.messages), chat.status]
                    await chat.answer(chat.waiting[0].id, True)
                    return [*seen, (await chat.resume()).messages[-1].to_text(), chat.turns]

            async def hosted(actor):
                await host.send("claim", "Pay")
                ticket = await host.wait("claim")
                await host.answer("claim", ticket.waiting[0].id, True)
                return [ticket.status, (await host.wait("claim")).turns]

            async with AsyncExitStack() as stack:
                runtime = await stack.enter_async_context(LocalRuntime(store=store))
                host = await TeamHost.register(runtime, {"team": team}) if way == "host" else None
                await Actor.register(runtime, "actor", lambda: Actor({"work": hosted if host else direct}))
                reply = await runtime.send_message("work", A, message_id="m")
            tasks = [
                each for each in (await store.read("claim")).transcript if each.message["source"] == "user"
            ]
            return reply, len(tasks), len(set(shop.keys))

        return program

    expected = ["waiting", 1] if way == "host" else ["idle", 2, "waiting", "paid 1", 1]
    results = [result for *_, result in crash_at_every_commit(make_program)]
    assert len(results) > 20
    assert results == [(expected, 1, 1)] * len(results)


# sys.exit


async def test_sys_exit_in_a_step_or_around_it_fails_only_that_call(stage):
    async def exit_now():
        sys.exit(2)

    for work in exit_now, lambda: step("convert", exit_now), lambda: step("convert", lambda: sys.exit(2)):
        with pytest.raises(RuntimeError, match=r"called sys.exit\(2\)"):
            await stage.run(work)
    assert await stage.run(lambda: step("convert", str, "done")) == "done"


async def test_sys_exit_in_a_tool_is_its_failure_and_in_a_subscriber_a_dead_letter():
    class Quitter(BaseAgent):
        async def on_message_impl(self, message, ctx):
            sys.exit(message)

    def convert() -> str:
        sys.exit(2)

    result = await assistant("clerk", calls(("convert", {})), tools=[convert]).run(task="Go")
    assert result.messages[-1].to_text() == "The code called sys.exit(2)"
    async with LocalRuntime() as runtime:
        await Quitter.register(runtime, "quitter", Quitter)
        await runtime.publish_message(3, TopicId("quitter:", "1"))
        await runtime.stop_when_idle()
    assert [str(each.error) for each in runtime.dead_letters] == ["The code called sys.exit(3)"]


# Saving a runtime


@pytest.mark.parametrize("at_once", [1, None])
async def test_a_runtime_is_saved_between_an_actors_messages(at_once):
    halfway, go_on = anyio.Event(), anyio.Event()

    class Bank(Actor):
        durable, max_concurrency = False, at_once

    async def move(actor):
        actor.count += 1
        halfway.set()
        await go_on.wait()
        actor.cart.items.append("moved")
        with pytest.raises(DeadlockError, match="from within one of its own messages"):
            await runtime.save_state()

    async def let_it_go_on():
        await anyio.wait_all_tasks_blocked()
        go_on.set()

    async with LocalRuntime() as runtime, anyio.create_task_group() as group:
        await Bank.register(runtime, "actor", lambda: Bank({"move": move}))
        group.start_soon(runtime.send_message, "move", A)
        await halfway.wait()
        group.start_soon(let_it_go_on)
        state = await runtime.save_state()
        await runtime.send_message("move", A)
    assert state == {"actor/a": {"cart": Cart(["moved"]), "count": 1}}

"""What a handler does around a wait that is no step: publishes, timers, streams, and the agents it holds."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count

import anyio
import pytest

from greenroom import (
    Actor,
    AssistantAgent,
    Cancelled,
    Conversation,
    LocalRuntime,
    MessageContext,
    RoundRobinGroupChat,
    TopicId,
    handler,
    message_handler,
    query,
    sleep,
    step,
    type_subscription,
    wait_for,
    workflow,
)
from greenroom.agents import SocietyOfMindAgent
from greenroom.agents.messages import ModelClientStreamingChunkEvent
from greenroom.agents.models import ModelRateLimitError, ReplayChatCompletionClient, UserMessage
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import AgentId, CancellationToken, RoutedAgent, after_commit
from greenroom.state import ConversationError, DivergenceError
from greenroom.teams import AgentError, replay
from greenroom.testing import scripted, tool_call
from support.chat import Talker

pytestmark = pytest.mark.anyio

DAY = timedelta(days=1)
NEWS, BOSS = TopicId("news", "all"), AgentId("reader", "boss")
heard, refunds = [], []


@pytest.fixture
def anyio_backend():
    heard.clear()
    refunds.clear()
    return "asyncio"


@type_subscription("news")
class Reader(Actor):
    @message_handler
    async def on_news(self, message: str, ctx: MessageContext) -> None:
        heard.append(message)

    @handler
    async def show(self, text: str) -> None:
        heard.append(text)


async def refund() -> str:
    refunds.append("refund")
    return "REFUNDED"


@asynccontextmanager
async def running(store, cls):
    """Gives the runtime, and an actor of the class."""
    with anyio.fail_after(20):
        async with LocalRuntime(store=store) as runtime:
            await Reader.register(runtime, "reader")
            await cls.register(runtime, "own")
            yield runtime, cls.ref(runtime, "1")
            await runtime.advance_clock(0)


async def started(runtime, method, *arguments):
    call = await method.send(*arguments)
    await runtime.advance_clock(0)
    return call


async def test_a_publish_from_a_task_beside_an_open_wait_arrives_once(store):
    class Leave(Actor):
        @handler
        async def review(self) -> None:
            reminder = asyncio.ensure_future(self.remind())
            await wait_for("decision")
            reminder.cancel()

        async def remind(self):
            await sleep(DAY)
            await self.publish_message(self.id.key, NEWS)

    async with running(store, Leave) as (runtime, _):
        leaves = [Leave.ref(runtime, key) for key in "abcdefgh"]
        calls = [await started(runtime, leave.review) for leave in leaves]
        await runtime.advance_clock(2 * DAY)
        assert sorted(heard) == list("abcdefgh")
        for leave, call in zip(leaves, calls, strict=True):
            await runtime.signal(leave.id, "decision")
            await call.result()
    assert sorted(heard) == list("abcdefgh")


def claim(*before):
    class Claim(Actor):
        @handler
        async def submit(self) -> None:
            for text in before:
                await self.publish_message(text() if callable(text) else text, NEWS)
            await wait_for("verdict")
            await self.publish_message("paid", NEWS)
            await wait_for("receipt")

    return Claim


@pytest.mark.parametrize("today", [(), ("received", "opened"), ("reworded",)])
async def test_a_deploy_that_changes_the_publishes_before_a_wait_loses_and_repeats_none(store, today):
    async with running(store, claim("opened")) as (runtime, actor):
        await started(runtime, actor.submit)
    async with running(store, claim(*today)) as (runtime, actor):
        for name in "verdict", "receipt":
            await runtime.signal(actor.id, name)
            await runtime.advance_clock(0)
    assert heard == ["opened", "paid"]


async def test_a_publish_that_differs_on_each_run_is_not_repeated(store):
    numbers = count()
    async with running(store, claim(lambda: f"try {next(numbers)}")) as (runtime, actor):
        await started(runtime, actor.submit)
        for name in "verdict", "receipt":
            await runtime.signal(actor.id, name)
            await runtime.advance_clock(0)
    assert heard == ["try 0", "paid"]


async def test_a_branch_that_lags_behind_another_does_not_repeat_such_a_publish(store):
    numbers, has_heard = count(), anyio.Event()

    class Tender(Actor):
        @handler
        async def go(self) -> None:
            await asyncio.gather(self.ask("ann"), self.ask("bob"))

        async def ask(self, who):
            if who == "bob" and heard:
                await has_heard.wait()
            await self.publish_message(f"{who} {next(numbers)}", NEWS)
            await wait_for(who)
            has_heard.set()

    async with running(store, Tender) as (runtime, tender):
        call = await started(runtime, tender.go)
        for who in "ann", "bob":
            await runtime.signal(tender.id, who)
        await call.result()
    assert sorted(heard) == ["ann 0", "bob 1"]


def timers(*texts):
    class Claim(Actor):
        @handler
        async def submit(self) -> None:
            tokens = [self.send_later(3600, text, BOSS) for text in texts]
            await wait_for("verdict")
            tokens[-1].cancel()

    return Claim


async def test_a_token_finds_its_own_timer_after_a_deploy_has_dropped_another(store):
    async with running(store, timers("survey", "escalate")) as (runtime, actor):
        await started(runtime, actor.submit)
    async with running(store, timers("escalate")) as (runtime, actor):
        await runtime.signal(actor.id, "verdict")
        await runtime.advance_clock(DAY)
    assert heard == ["survey"]


class Ear(RoutedAgent):
    @message_handler
    async def on_text(self, message: str, ctx: MessageContext) -> None:
        heard.append(message)


def shipper(runtime, recipient, started):
    @workflow
    async def ship() -> str:
        after_commit(started.put, "task")
        runtime.send_later(3600, "follow up", recipient)
        runtime.send_later(60, "reminder", recipient)
        escalation, late = (runtime.send_later(delay, "escalate", recipient) for delay in (3600, 90))
        try:
            await wait_for("carrier")
        finally:
            late.cancel()
        escalation.cancel()
        return "Shipped."

    return AssistantAgent("clerk", scripted(tool_call("ship")), tools=[ship])


@pytest.mark.parametrize("recipient", [BOSS, AgentId("ear", "1")], ids=["stored", "in memory"])
@pytest.mark.parametrize("place", ["handler", "conversation"])
async def test_a_tool_that_waits_sets_its_timers_once_and_can_call_them_off(store, place, recipient):
    tasks = asyncio.Queue()

    class Desk(Actor):
        def __init__(self):
            self.agent = shipper(self.runtime, recipient, tasks)

        @handler
        async def chat(self) -> None:
            await self.agent.run(task="Ship it")

    async with running(store, Desk) as (runtime, desk):
        await Ear.register(runtime, "ear", Ear)
        team = RoundRobinGroupChat([shipper(runtime, recipient, tasks)], max_turns=1)
        async with Conversation(team, store, "t") as chat:
            await (started(runtime, desk.chat) if place == "handler" else chat.run(task="Ship it"))
            await runtime.advance_clock(120)
            assert heard == ["reminder", "escalate"]
            if place == "handler":
                await runtime.signal(desk.id, "carrier")
            else:
                await chat.signal("carrier")
                await chat.resume()
        assert await tasks.get() == "task"
        await runtime.advance_clock(DAY)
    assert (heard, tasks.empty()) == (["reminder", "escalate", "follow up"], True)


@pytest.mark.parametrize("recipient", [BOSS, AgentId("ear", "1")], ids=["stored", "in memory"])
async def test_a_timer_that_a_failing_turn_called_off_is_set_again_unless_it_had_fired(store, recipient):
    tries = count()

    class Chaser(Talker):
        async def on_messages(self, messages, token):
            timers = [
                runtime.send_later(delay, text, recipient) for delay, text in [(1, "soon"), (60, "late")]
            ]
            try:
                await step("refund", refund)
                if not next(tries):
                    await runtime.advance_clock(2)
                    raise ConnectionError
                await wait_for("reply")
            finally:
                for timer in timers:
                    timer.cancel()
            return await super().on_messages(messages, token)

    async with LocalRuntime(store=store) as runtime:
        await Reader.register(runtime, "reader")
        await Ear.register(runtime, "ear", Ear)
        async with Conversation(team := RoundRobinGroupChat([Chaser("a")], max_turns=1), store, "t") as chat:
            with pytest.raises(AgentError):
                await chat.run(task="Go")
            await runtime.advance_clock(DAY)
            assert heard == ["soon"]
            await chat.resume()
            await runtime.advance_clock(DAY)
            await chat.signal("reply")
            await chat.resume()
        assert (await replay(team, store, "t")).turns == 1
    assert (heard, refunds) == (["soon", "late"], ["refund"])


async def test_a_task_from_within_a_step_starts_when_a_retry_commits(store):
    tasks, tries = asyncio.Queue(), count()

    @step
    async def book() -> None:
        after_commit(tasks.put, "booked")

    @step
    async def sum_up() -> None:
        if not next(tries):
            raise ModelRateLimitError("Slow down")

    class Order(Actor):
        @handler
        async def place(self) -> None:
            await book()
            await sum_up()

    async with running(store, Order) as (runtime, order):
        await started(runtime, order.place)
        assert tasks.empty()
        await runtime.advance_clock(DAY)
        assert await tasks.get() == "booked"
    assert tasks.empty()


@pytest.mark.parametrize("how", ["break", "cancel"])
async def test_a_stream_that_was_read_in_part_gives_that_part_again(store, how):
    model = scripted("one two three four", "uno dos tres cuatro")

    class Writer(Actor):
        @handler
        async def write(self) -> str:
            words = []
            with anyio.CancelScope() as scope:
                async for word in model.create_stream([UserMessage(content="Write", source="user")]):
                    words.append(word)
                    if len(words) == 2 and how == "break":
                        break
                    if len(words) == 2:
                        scope.cancel()
                        await anyio.sleep_forever()
            await wait_for("review")
            return "".join(words)

    async with running(store, Writer) as (runtime, writer):
        call = await started(runtime, writer.write)
        await runtime.signal(writer.id, "review")
        with anyio.fail_after(4):  # a step that is waited for in vain takes five seconds
            assert await call.result() == "one two "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "whose"),
    [("handler", "an agent's"), ("conversation", "a model's"), ("approval", "a model's")],
)
async def test_a_wait_refuses_a_stream_that_is_still_open(store, place, whose):
    async def work():
        model = ReplayChatCompletionClient(["one two three"])
        agent = AssistantAgent("b", model, model_client_stream=True)
        prompt = [UserMessage(content="Count", source="user")]
        async with aclosing(
            model.create_stream(prompt) if whose == "a model's" else agent.run_stream()
        ) as stream:
            await anext(stream)
            if place == "approval":
                await FunctionTool(refund, "", needs_approval=True).run_json({}, CancellationToken())
            await wait_for("review")

    class Writer(Actor):
        @handler
        async def write(self) -> None:
            await work()

    class Author(Talker):
        async def on_messages(self, messages, token):
            await work()

    team = RoundRobinGroupChat([Author("a")], max_turns=1)
    async with running(store, Writer) as (_, writer), Conversation(team, store, "t") as chat:
        with pytest.raises(ConversationError, match="still open at a wait"):
            await (writer.write() if place == "handler" else chat.run(task="Go"))


async def test_a_stream_that_a_turn_drops_just_before_a_wait_is_not_asked_again(store):
    model = ReplayChatCompletionClient(["one two", "uno dos"])

    class Author(Talker):
        async def on_messages(self, messages, token):
            async for word in model.create_stream([UserMessage(content="Count", source="user")]):
                heard.append(word)
                break
            await wait_for("review")
            return await super().on_messages(messages, token)

    async with Conversation(RoundRobinGroupChat([Author("a")], max_turns=1), store, "t") as chat:
        await chat.run(task="Go")
        await chat.signal("review")
        await chat.resume()
    assert heard == ["one ", "one "]


async def test_a_stream_that_broke_off_gives_its_words_again_before_its_error(store):
    class Censored(ReplayChatCompletionClient):
        async def create_stream(self, messages, **options):
            yield "one "
            raise ValueError("filtered")

    class Writer(Actor):
        @handler
        async def write(self) -> list[str]:
            words = []
            with suppress(ValueError):
                async for word in Censored([]).create_stream([UserMessage(content="Write", source="user")]):
                    words.append(word)
            await wait_for("review")
            return words

    async with running(store, Writer) as (runtime, writer):
        call = await started(runtime, writer.write)
        await runtime.signal(writer.id, "review")
        assert await call.result() == ["one "]


@pytest.mark.parametrize("in_a_team", [False, True])
async def test_a_users_agent_hears_an_inner_agents_chunks_on_each_run_and_shows_them_once(store, in_a_team):
    model, is_deployed = ReplayChatCompletionClient(["one two three", "four five"]), False

    async def chunks_of(name):
        agent = AssistantAgent(name, model, model_client_stream=True)
        talker = RoundRobinGroupChat([agent], max_turns=1) if in_a_team else agent
        items = [item async for item in talker.run_stream(task="Count")]
        return [item for item in items if isinstance(item, ModelClientStreamingChunkEvent)]

    class Joiner(Talker):
        async def on_messages_stream(self, messages, token):
            chunks = await chunks_of("b")
            heard.append("".join(each.content for each in chunks))
            for chunk in chunks:
                yield chunk
            for chunk in await chunks_of("c") if is_deployed else ():
                yield chunk
            await wait_for("review")
            yield await self.on_messages(messages, token)

    async def shown_by(stream):
        return "".join(
            [each.content async for each in stream if isinstance(each, ModelClientStreamingChunkEvent)]
        )

    async with Conversation(RoundRobinGroupChat([Joiner("a")], max_turns=1), store, "t") as chat:
        assert await shown_by(chat.run_stream(task="Go")) == "one two three"
        await chat.signal("review")
        is_deployed = True
        assert await shown_by(chat.run_stream()) == "four five"
    assert heard == ["one two three"] * 2


async def test_a_turn_that_is_tried_again_shows_its_new_chunks_and_not_its_old_ones(store):
    model, tries = ReplayChatCompletionClient(["one two"]), []

    def check():
        if len(tries) == 1:
            raise OSError("It is down")

    class Drafter(Talker):
        async def on_messages_stream(self, messages, token):
            tries.append(None)
            yield ModelClientStreamingChunkEvent(content=f"try {len(tries)}: ", source=self.name)
            async for item in AssistantAgent("b", model, model_client_stream=True).run_stream(task="Count"):
                if isinstance(item, ModelClientStreamingChunkEvent):
                    yield item
            await step("check", check)
            yield await self.on_messages(messages, token)

    shown = []
    async with Conversation(RoundRobinGroupChat([Drafter("a")], max_turns=1), store, "t") as chat:
        for task in "Go", None:
            with suppress(AgentError):
                async for item in chat.run_stream(task=task):
                    shown += [item.content] if isinstance(item, ModelClientStreamingChunkEvent) else []
    assert "".join(shown) == "try 1: one twotry 2: "


async def test_a_stream_that_is_being_read_beside_a_wait_is_read_to_its_end(store):
    class Writer(Actor):
        @handler
        async def write(self) -> list[str]:
            review, words = asyncio.ensure_future(wait_for("review")), []
            prompt = [UserMessage(content="Count", source="user")]
            async for item in ReplayChatCompletionClient(["one two"]).create_stream(prompt):
                words.append(await asyncio.to_thread(slowly, item))
            await review
            return words[:-1]

    def slowly(item):
        time.sleep(0.02)
        return item

    async with running(store, Writer) as (runtime, writer):
        call = await writer.write.send()
        await runtime.advance_clock(0)
        await runtime.signal(writer.id, "review")
        assert await call.result() == ["one ", "two"]


async def test_turns_that_failed_while_they_read_a_stream_can_be_resumed(store):
    class Reader(Talker):
        has_failed = False

        async def on_messages(self, messages, cancellation_token):
            async for _ in scripted("one two").create_stream([UserMessage(content="Write", source="user")]):
                if not self.has_failed:
                    self.has_failed = True
                    raise ConnectionError
            return await super().on_messages(messages, cancellation_token)

    async def turns_of(id):
        async with Conversation(RoundRobinGroupChat([Reader("a")], max_turns=1), store, id) as chat:
            with pytest.raises(AgentError):
                await chat.run(task="Go")
            await chat.resume()
            return chat.turns

    with anyio.fail_after(20):  # several, so that a stream is collected while its failure waits for a commit
        assert await asyncio.gather(*map(turns_of, "abcdefgh")) == [1] * 8


@pytest.mark.parametrize("then_waits", [False, True])
async def test_a_task_of_a_tool_that_failed_starts_once_its_failure_stands(store, then_waits):
    audits = asyncio.Queue()

    @workflow
    async def ship() -> str:
        after_commit(audits.put, "out of stock")
        raise ValueError

    refund = FunctionTool(lambda: "Done", "", name="refund", needs_approval=then_waits)
    model = scripted(tool_call("ship"), tool_call("refund"), "Sorry")
    agent = AssistantAgent("a", model, tools=[ship, refund], max_tool_iterations=3)
    async with Conversation(RoundRobinGroupChat([agent], max_turns=1), store, "c") as chat:
        await chat.run(task="Go")
        if then_waits:
            await chat.answer(chat.waiting[0].id, True)
            await chat.resume()
    with anyio.fail_after(4):
        assert await audits.get() == "out of stock"
    assert audits.empty()


async def test_a_finally_block_calls_off_no_timer_and_starts_no_task_at_a_wait(store):
    closed = asyncio.Queue()

    class Ticket(Actor):
        @handler
        async def open(self) -> None:
            timer = self.send_later(3600, "escalate", BOSS)
            try:
                await wait_for("reply")
            finally:
                timer.cancel()
                after_commit(closed.put, "closed")

    async with running(store, Ticket) as (runtime, ticket):
        await started(runtime, ticket.open)
        await runtime.advance_clock(DAY)
        assert (heard, closed.qsize()) == (["escalate"], 0)
        await runtime.signal(ticket.id, "reply")
        assert await closed.get() == "closed"
    assert closed.empty()


@pytest.mark.parametrize("passes_on", [None, "publish", "send"])
async def test_an_agents_chunks_come_again_after_a_wait(store, passes_on):
    class Desk(Actor):
        def __init__(self):
            self.agent = AssistantAgent("writer", scripted("one two three"), model_client_stream=True)

        @handler
        async def reply(self) -> str:
            draft = ""
            async for event in self.agent.run_stream(task="Draft it"):
                if isinstance(event, ModelClientStreamingChunkEvent):
                    draft += event.content
                    if passes_on == "publish":
                        await self.publish_message(event.content, NEWS)
                    if passes_on == "send":
                        await Reader.ref(self, "all").show.send(event.content)
            await wait_for("review")
            await self.publish_message("!", NEWS)
            return draft

    async with running(store, Desk) as (runtime, desk):
        call = await started(runtime, desk.reply)
        await runtime.signal(desk.id, "review")
        assert await call.result() == "one two three"
    assert "".join(heard) == ("one two three!" if passes_on else "!")


@pytest.mark.parametrize("error", [Cancelled("Enough"), ConnectionError("Down")], ids=["cancel", "give up"])
async def test_a_held_agent_remembers_a_call_that_it_made_after_the_last_wait(store, error):
    class Desk(Actor):
        def __init__(self):
            tool = FunctionTool(refund, "Refund.", needs_approval=True)
            self.agent = AssistantAgent("clerk", scripted(tool_call("refund")), tools=[tool])

        @handler
        async def chat(self) -> None:
            await self.agent.run(task="Refund order 7")
            raise error

        @handler
        async def results(self) -> list[str]:
            return [each.content for each in (await self.agent.model_context.get_messages())[-1].content]

    async with running(store, Desk) as (runtime, desk):
        call = await started(runtime, desk.chat)
        [asked] = await store.actors.asks()
        await runtime.answer(desk.id, asked.id, True)
        with pytest.raises(type(error)):
            await call.result()
        if not isinstance(error, Cancelled):
            await store.actors.give_up(desk.id)
        assert (await desk.results(), refunds) == (["REFUNDED"], ["refund"])


@pytest.mark.parametrize("ending", ["cancels its task", "leaves its task", "is cancelled"])
@pytest.mark.parametrize("is_society", [False, True])
async def test_a_held_team_that_runs_in_a_task_remembers_its_calls(store, ending, is_society):
    class Desk(Actor):
        def __init__(self):
            tools = [refund, FunctionTool(refund, "Again.", name="again", needs_approval=True)]
            model = scripted(tool_call("refund"), tool_call("again"))
            clerk = AssistantAgent("clerk", model, tools=tools, max_tool_iterations=3)
            team = RoundRobinGroupChat([clerk], max_turns=1)
            self.team = SocietyOfMindAgent("society", team, scripted()) if is_society else team

        @handler
        async def chat(self) -> None:
            run = asyncio.ensure_future(self.team.run(task="Refund order 7"))
            run.add_done_callback(lambda _: run.cancelled() or run.exception())
            await wait_for("withdrawn")
            if ending == "cancels its task":
                run.cancel()

    async with running(store, Desk) as (runtime, desk):
        call = await started(runtime, desk.chat)
        await (call.cancel() if ending == "is cancelled" else runtime.signal(desk.id, "withdrawn"))
        with suppress(Cancelled):
            await call.result()
        assert "REFUNDED" in str((await store.actors.read(desk.id)).state)
    assert refunds == ["refund"]


@dataclass
class Bill:
    amount: int = 0
    item: str = ""


@pytest.mark.parametrize("upgraded", ["amount", "item"])
async def test_a_steps_change_is_not_made_again_to_a_field_that_an_upgrade_converts(store, upgraded):
    class Old(Actor[Bill]):
        @step
        async def price(self) -> None:
            self.state.amount = 5

        @handler
        async def buy(self) -> int:
            await self.price()
            await wait_for("confirmed")
            await wait_for("shipped")
            return self.state.amount

        @query
        async def amount(self) -> int:
            return self.state.amount

    class New(Old):
        version = 2

        @classmethod
        def upgrade(cls, state, version):
            return state | {upgraded: state[upgraded] * 100}

    async with running(store, Old) as (runtime, order):
        call = await started(runtime, order.buy)
    async with running(store, New) as (runtime, order):
        for name in "confirmed", "shipped":
            await runtime.signal(order.id, name)
            await runtime.advance_clock(0)
        if upgraded == "item":
            assert await order.buy.attach(call.id).result() == 5
        else:
            with pytest.raises(DivergenceError, match="changed amount"):
                await order.buy.attach(call.id).result()
            assert await order.amount() == 500


@dataclass
class Carts:
    carts: dict[str, dict[str, int]] = field(default_factory=lambda: {"ann": {}})


async def test_an_upgrade_lets_a_change_to_an_entry_stand_that_the_handler_has_since_removed(store):
    class Old(Actor[Carts]):
        @step
        async def add_gift(self) -> None:
            self.state.carts["ann"]["gift"] = 1

        @handler
        async def check_out(self) -> dict[str, int]:
            await self.add_gift()
            cart = self.state.carts.pop("ann")
            await wait_for("paid")
            return cart

    class New(Old):
        version = 2

        @classmethod
        def upgrade(cls, state, version):
            return state

    async with running(store, Old) as (runtime, shop):
        call = await started(runtime, shop.check_out)
    async with running(store, New) as (runtime, shop):
        await runtime.signal(shop.id, "paid")
        assert await shop.check_out.attach(call.id).result() == {"gift": 1}


async def test_a_send_tries_again_after_its_dead_letter_was_discarded(store):
    class Job(Actor):
        @handler
        async def run(self) -> str:
            heard.append("try")
            if len(heard) < 3:
                raise ConnectionError("Down")
            return "done"

    async with running(store, Job) as (runtime, job):
        for _ in range(2):
            await started(runtime, job.run.options(message_id="m"))
            await store.actors.give_up(job.id)
        for _ in range(2):
            assert await (await started(runtime, job.run.options(message_id="m"))).result() == "done"
    assert heard == ["try"] * 3

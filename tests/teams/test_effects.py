"""Keys, outages, recorded errors, rejected replies, actors outside the team, and what a record costs."""

import asyncio
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anyio
import pytest
from pydantic import BaseModel, SecretStr

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.models import UserMessage
from greenroom.agents.tools import AgentTool, TeamTool
from greenroom.runtime import (
    AgentId,
    DefaultTopicId,
    LocalRuntime,
    MessageContext,
    RoutedAgent,
    TopicId,
    default_subscription,
    message_handler,
)
from greenroom.state import (
    ConversationError,
    DivergenceError,
    StoreError,
    UnknownConversationError,
    idempotency_key,
    open_store,
    step,
)
from greenroom.teams import Conversation, SelectorGroupChat, replay
from greenroom.teams.conditions import TimeoutTermination
from support.chat import Model, assistant, calls
from support.desk import RuleModel
from support.lives import output_of_lives
from support.shop import DOWN, Script, Shop, last_prompt, leave_open, paying, resume, solo
from support.stores import Outage, around_commits


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@pytest.fixture
def shop():
    return Shop()


def clerk(*replies, **options):
    return assistant("clerk", *replies, max_tool_iterations=4, **options)


def ask(model, text="Last"):
    return model.create([UserMessage(content=text, source="user")])


def then_asking(work, *replies):
    """An agent that says what `work()` gives, unless a last call of a model fails."""

    async def whole():
        result = await work()
        await ask(Model(*replies))
        return result

    return Script(whole)


# Keys and ask ids


async def test_no_key_or_ask_id_comes_back_after_a_delete_or_in_a_copy(store, shop):
    ids = []

    async def pay(id, task="Go"):
        agent = clerk(paying(1), "Done", tools=[shop.tool(needs_approval=True)])
        async with Conversation(solo(agent), store, id) as chat:
            await chat.run(task=task)
            for old in ids:
                with pytest.raises(ConversationError):
                    await chat.answer(old, True)
            ids.append(chat.waiting[0].id)
            await chat.answer(ids[-1], True)
            await chat.resume()

    await pay("t")
    await store.fork("t", 0, to="fork")
    await store.add(await store.read("t"), to="copy")
    await store.delete("t")
    await pay("t")
    await pay("fork", None)
    await pay("copy")
    assert len(set(shop.keys)) == len(set(ids)) == 4
    assert all(len(key) == 32 and int(key, 16) for key in shop.keys)


async def test_a_secret_argument_is_not_stored(store):
    async with Conversation(
        solo(Script(lambda: step("log in", len, SecretStr("hunter2")))), store, "t"
    ) as chat:
        await chat.run(task="Go")
    assert b"hunter2" not in (await store.read("t")).export()


# Outages


@pytest.mark.parametrize("loses_acks", [False, True])
@pytest.mark.parametrize("reopens", [False, True])
async def test_a_result_outlasts_an_outage(store, shop, loses_acks, reopens):
    outage = Outage(store, loses_acks)

    async def pay(order: int) -> str:
        outage.is_on = True
        return await shop.pay(order)

    async with Conversation(solo(clerk(paying(1), "Done", tools=[pay])), store, "t") as chat:
        with pytest.raises(StoreError):
            await chat.run(task="Go")
        with pytest.raises(StoreError):
            await chat.resume()
        outage.is_on = False
        said = None if reopens else (await chat.resume()).messages[-1].to_text()
    assert (said or await resume(store, clerk("Done", tools=[pay]))) == "Done"
    assert shop.tried == [1]


async def test_a_conversation_that_an_outage_kept_from_reopening_still_has_its_lease(store, shop):
    outage = Outage(store)

    async def pay(order: int) -> str:
        outage.is_on = True
        return await shop.pay(order)

    async with Conversation(solo(clerk(paying(1), "Done", tools=[pay])), store, "t") as chat:
        for task in "Go", None:
            with pytest.raises(StoreError):
                await chat.run(task=task)
        assert await store.is_open("t")


async def test_no_effect_starts_while_the_store_is_away(store, shop):
    outage = Outage(store)

    async def work():
        outage.is_on = True
        for order in 1, 2:
            with suppress(Exception):
                await step("pay", shop.pay, order)

    async with Conversation(solo(Script(work)), store, "t") as chat:
        with pytest.raises(StoreError):
            await chat.run(task="Go")
    assert shop.tried == []


async def test_results_that_are_kept_do_not_bring_a_deleted_conversation_back(store):
    outage = Outage(store)
    async with Conversation(solo(clerk("Done")), store, "t") as chat:
        await chat.run(task="Go")
        outage.is_on = True
        with pytest.raises(StoreError):
            await chat.run(task="More")
    outage.is_on = False
    await store.delete("t")
    async with Conversation(solo(clerk()), store, "t") as chat:
        assert (chat.status, chat.turns) == ("idle", 0)


# What can't be stored


@pytest.mark.parametrize(("answer", "tries"), [("By hand", 1), (True, 1), (False, 2)])
async def test_a_result_that_cannot_be_stored_fails_the_run_and_then_asks(store, answer, tries):
    results = ["Again", object()]
    async with Conversation(solo(Script(lambda: step("open", results.pop))), store, "t") as chat:
        with pytest.raises(ConversationError, match="Cannot record open"):
            await chat.run(task="Go")
        await chat.resume()
        [outcome] = chat.waiting
        await chat.answer(outcome.id, answer)
        await chat.resume()
        assert (chat.status, outcome.kind, 2 - len(results)) == ("idle", "outcome", tries)


@pytest.mark.parametrize("fails", [False, True])
async def test_a_tool_whose_state_cannot_be_stored_is_not_run_again_unasked(store, shop, fails):
    class Leaky(type(shop.tool())):
        async def run(self, args, cancellation_token):
            await super().run(args, cancellation_token)
            self.state = {"socket": object()}
            if fails:
                raise ValueError("It bounced")

        async def save_state_json(self):
            return getattr(self, "state", {})

    await resume_until_asked(store, lambda: clerk(paying(1), "Done", tools=[Leaky(shop.pay, "Pays.")]))
    assert shop.tried == [1]


async def resume_until_asked(store, make):
    async with Conversation(solo(make()), store, "t") as chat:
        with pytest.raises(ConversationError, match="Cannot record"):
            await chat.run(task="Go")
    assert await resume(store, make()) == "waiting"


# Recorded errors


class Declined(Exception):
    def __init__(self, status, *, hint):
        super().__init__(f"Declined with {status}")
        self.status, self.hint, self.response = status, hint, object()


async def test_a_caught_error_comes_back_with_its_class_text_cause_and_attributes(store):
    caught, tries = [], []

    async def charge():
        tries.append(1)
        raise Declined(402, hint={"use": ("cash",)}) from FileNotFoundError(2, "No card", "wallet")

    async def work():
        try:
            await step("charge", charge)
        except Declined as error:
            caught.append(error)

    await leave_open(store, then_asking(work, DOWN))
    await resume(store, then_asking(work, "Fine"))
    error, cause = caught[1], caught[1].__cause__
    assert (len(tries), type(error), str(error)) == (1, Declined, "Declined with 402")
    assert (error.status, error.hint, hasattr(error, "response")) == (402, {"use": ("cash",)}, False)
    assert vars(caught[0]) == vars(error)
    assert (type(cause), cause.errno, cause.filename) == (FileNotFoundError, 2, "wallet")


async def test_a_step_that_fails_its_turn_is_tried_again_under_its_key(store):
    keys = []

    async def charge():
        keys.append(idempotency_key())
        return 1 / (len(keys) - 1)

    await leave_open(store, Script(lambda: step("charge", charge)))
    assert await resume(store, Script(lambda: step("charge", charge))) == "1.0"
    assert keys[0] == keys[1]


# Rejected replies, and resume


class Summary(BaseModel):
    text: str


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_rejected_reply_is_asked_for_again_and_the_effect_before_it_stands(
    store, shop, stream, nested
):
    def agent(*replies):
        made = clerk(*replies, tools=[shop.tool()], output_content_type=Summary, model_client_stream=stream)
        return solo(made, name="inner") if nested else made

    await leave_open(store, agent(paying(1), '{"text": "cut'))
    assert await resume(store, agent('{"text": "whole"}')) == '{"text":"whole"}'
    assert (await replay(solo(agent()), store, "t")).turns == 1
    assert shop.tried == [1]


async def test_a_reply_that_a_custom_agent_cannot_parse_is_asked_for_again(store):
    async def number(model):
        return int((await ask(model)).content)

    await leave_open(store, Script(lambda: number(Model("seven"))))
    assert await resume(store, Script(lambda: number(Model("7")))) == "7"


async def test_a_model_that_fails_in_a_task_group_rejects_no_reply(store):
    async def work(model):
        reply = await ask(model, "First")
        async with asyncio.TaskGroup() as group:
            group.create_task(ask(model))
        return reply.content

    await leave_open(store, Script(lambda: work(Model("old", DOWN))))
    assert await resume(store, Script(lambda: work(Model("new", "new")))) == "old"


async def test_resume_does_nothing_unless_a_run_is_open(store):
    agent = clerk("One", "Two")
    async with Conversation(solo(agent), store, "t") as chat:
        assert (await chat.resume()).messages == []
        with pytest.raises(UnknownConversationError):
            await store.read("t")
        await chat.run(task="Go")
        assert ((await chat.resume()).messages, chat.turns) == ([], 1)
        await chat.run()
        assert chat.turns == 2


async def test_resume_finishes_a_run_that_was_cancelled_in_a_turn(store):
    shop = Shop(stuck=[1])
    async with Conversation(solo(clerk(paying(1), "Done", tools=[shop.tool()])), store, "t") as chat:
        await shop.cancelled(chat)
        assert (await chat.resume()).messages[-1].to_text() == "Done"
    assert shop.keys[0] == shop.keys[1]


# Replay


async def test_a_replay_checks_an_open_turn_and_says_how_much(store, shop):
    def agent(name="pay"):
        tools = [shop.tool(name), shop.tool("refund", needs_approval=True)]
        return clerk(paying(1), paying(2, tool="refund"), tools=tools)

    await leave_open(store, agent())
    checked = await replay(solo(agent()), store, "t")
    assert (checked.turns, checked.steps, checked.open_turn) == (0, 3, True)
    with pytest.raises(DivergenceError):
        await replay(solo(agent("pay_v2")), store, "t")
    assert shop.tried == [1]


async def test_a_replay_does_not_depend_on_which_agent_tool_answered_first(store):
    second_has_spoken = anyio.Event()

    async def first():
        await step("wait", second_has_spoken.wait)

    async def second():
        await step("think", anyio.wait_all_tasks_blocked)
        second_has_spoken.set()

    def team():
        tools = [AgentTool(Script(first, name="a")), AgentTool(Script(second, name="b"))]
        members = [clerk(calls(("a", {"task": "A"}), ("b", {"task": "B"})), "Done", tools=tools)]
        members.append(assistant("other", "Hi"))
        return SelectorGroupChat(members, Model("clerk", "other"), allow_repeated_speaker=True, max_turns=2)

    async with Conversation(team(), store, "t") as chat:
        await chat.run(task="Go")
    assert (await replay(team(), store, "t")).turns == 2


async def test_a_replay_knows_a_timeout_by_its_kind(store):
    def team(seconds):
        return solo(clerk("Hi"), termination_condition=TimeoutTermination(seconds), max_turns=9)

    async with Conversation(team(0), store, "t") as chat:
        result = await chat.run(task="Go")
    assert (await store.read("t")).ending == "timeout"
    assert (await replay(team(1000), store, "t")).stop_reason == result.stop_reason


# Actors outside the team


@dataclass
class Order:
    number: int


def office(seen):
    @default_subscription
    class Office(RoutedAgent):
        def __init__(self):
            super().__init__("An office")

        @message_handler
        async def take(self, message: Order, ctx: MessageContext) -> str:
            await ask(Model("Noted"), "Another tenant's secret")
            seen.append((message.number, ctx.message_id, idempotency_key()))
            return f"took {message.number}"

    return Office


@pytest.mark.parametrize("verb", ["send", "publish", "schedule"])
async def test_a_message_is_one_step_and_its_actor_sees_nothing_of_the_turn(store, verb):
    seen, to = [], AgentId("office", "default")
    async with LocalRuntime() as runtime:
        await (kind := office(seen)).register(runtime, "office", kind)

        async def work():
            if verb == "send":
                return await runtime.send_message(Order(1), to)
            if verb == "publish":
                return await runtime.publish_message(Order(1), DefaultTopicId())
            runtime.send_later(0, Order(1), to)
            return None

        await leave_open(store, then_asking(work, DOWN))
        said = await resume(store, then_asking(work, "Fine"))
        await replay(solo(then_asking(work)), store, "t")
        await runtime.stop_when_idle()
    assert (len(seen), said) == (1, "took 1" if verb == "send" else "None")
    assert b"secret" not in (await store.read("t")).export()


async def test_actors_that_one_tool_calls_have_keys_of_their_own(store):
    seen = []
    async with LocalRuntime() as runtime:
        await (kind := office(seen)).register(runtime, "office", kind)

        async def pay(order: int) -> str:
            for name in "ab":
                await runtime.send_message(Order(order), AgentId("office", name))
            return idempotency_key()

        async with Conversation(solo(agent := clerk(paying(1), "Done", tools=[pay])), store, "t") as chat:
            await chat.run(task="Go")
    keys = {key for _, *both in seen for key in both}
    assert len(keys) == 4
    assert not any(key in last_prompt(agent) for key in keys)


@pytest.mark.parametrize("way", ["send", "publish", "schedule", "reply"])
async def test_a_message_or_a_reply_that_cannot_be_encoded_is_refused(store, way):
    heard, sink = [], AgentId("sink", "a")

    class Sink(RoutedAgent):
        async def on_message_impl(self, message, ctx):
            heard.append(message)
            return object()

    async def work():
        if way == "schedule":
            runtime.send_later(0, object(), sink)
        elif way == "publish":
            await runtime.publish_message(object(), TopicId("sink:", "a"))
        else:
            await runtime.send_message("hello" if way == "reply" else object(), sink)

    async with LocalRuntime() as runtime, Conversation(solo(Script(work)), store, "t") as chat:
        await Sink.register(runtime, "sink", lambda: Sink("A sink"))
        with pytest.raises(Exception, match="its type, object, is not plain data"):
            await chat.run(task="Go")
        if way == "reply":
            await chat.resume()
            assert [ask.kind for ask in chat.waiting] == ["outcome"]
        await runtime.stop_when_idle()
    assert heard == ["hello"] * (way == "reply")


async def test_a_runtime_that_the_turn_makes_is_part_of_it(store, shop):
    class Payer(RoutedAgent):
        @message_handler
        async def take(self, message: Order, ctx: MessageContext) -> str:
            return await step("pay", shop.pay, message.number)

    async def work():
        async with LocalRuntime() as runtime:
            await Payer.register(runtime, "payer", lambda: Payer("Pays"))
            return await runtime.send_message(Order(1), AgentId("payer", "a"))

    await leave_open(store, then_asking(work, DOWN))
    assert (await resume(store, then_asking(work, "Fine")), shop.tried) == ("paid 1", [1])


# A run that kills its process

DEADLY = """
import asyncio, os, signal, sys
from greenroom.state import ConversationError, open_store, step
from greenroom.teams import Conversation
from support.shop import Script, solo

async def life():
    script = Script(lambda: step("parse", lambda: os.kill(os.getpid(), signal.SIGKILL)))
    async with open_store(sys.argv[1]) as store, Conversation(solo(script), store, "t") as chat:
        try:
            await (chat.resume() if chat.status == "running" else chat.run(task="Go"))
        except ConversationError as error:
            print(deaths, chat.status, error, flush=True)
"""


def test_a_run_that_kills_its_process_five_times_fails(tmp_path):
    output = output_of_lives(DEADLY, tmp_path / "runs.db")
    assert output.startswith("6 failed The process died 5 times")  # the first life did commit the task


# Cost


def delegating(tool):
    def rule(messages):
        return [(tool.name, {"task": f"Errand {len(messages)}"})]

    return AssistantAgent("boss", RuleModel(rule), tools=[tool])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["agent tool", "team tool", "remote"])
async def test_ten_times_the_turns_take_about_ten_times_the_room(store, kind):
    def aide():
        return AssistantAgent("aide", RuleModel(lambda messages: f"Reply {len(messages)} " * 10))

    sizes = []
    async with LocalRuntime() as runtime:
        await RemoteAgent.host(runtime, "aide", aide)
        for turns in 10, 100:
            agent = {
                "agent tool": lambda: delegating(AgentTool(aide())),
                "team tool": lambda: delegating(TeamTool(solo(aide()), "crew", "A crew.")),
                "remote": lambda: RemoteAgent("aide", runtime),
            }[kind]()
            async with Conversation(solo(agent, max_turns=turns), store, str(turns)) as chat:
                await chat.run(task="Go")
            sizes.append(len((await store.read(str(turns))).export()))
    assert sizes[1] < 11 * sizes[0]


async def test_steps_that_end_together_send_each_row_to_the_store_once(store, shop):
    sent = []

    @contextmanager
    def note_rows(writes):
        sent.extend(row for write in writes if write.commit.append for row in write.commit.append.rows)
        yield

    around_commits(store, note_rows)
    script = Script(lambda: asyncio.gather(*(step("pay", shop.pay, order) for order in range(50))))
    async with Conversation(solo(script), store, "t") as chat:
        await chat.run(task="Go")
    assert len(sent) == len(set(sent)) > 100


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["distinct", "equal", "nested", "after a dropped call"])
async def test_ten_times_the_steps_in_a_turn_take_about_ten_times_the_work(store, shape):
    async def nothing(number):
        if shape == "nested" and number >= 0:
            await step("inner", nothing, -1)

    def script(count, reply):
        async def work():
            if shape == "after a dropped call" and reply is DOWN:
                await Model("Hi").create([], json_output=True)
            for number in range(count):
                await step("nothing", nothing, 0 if shape == "equal" else number)

        return then_asking(work, reply)

    async def work_done(count):
        """Calls of functions, in resuming a turn that is half recorded."""
        done = 0

        def tick(*_):
            nonlocal done
            done += 1

        await leave_open(store, script(count, DOWN))
        sys.setprofile(tick)
        try:
            await resume(store, script(2 * count, "Fine"))
        finally:
            sys.setprofile(None)
        await store.delete("t")
        return done

    assert await work_done(300) < 12 * await work_done(30)

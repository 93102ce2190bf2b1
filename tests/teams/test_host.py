"""A host's inbox, answers, signals, events, retries and redeploys, in one process and across two."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.agents.messages import MultiModalMessage
from greenroom.agents.models import Image, ModelRateLimitError
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import (
    LocalRuntime,
    RoutedAgent,
    message_handler,
    type_subscription,
)
from greenroom.runtime.cluster import NatsRuntime
from greenroom.state import (
    AlreadyAnsweredError,
    Approval,
    ConversationBusyError,
    ConversationExistsError,
    StateError,
    UnknownConversationError,
    current_context,
    open_store,
    wait_for,
    workflow,
)
from greenroom.teams import (
    STATUS_TOPIC,
    InboxFullError,
    KeyReusedError,
    RetryPolicy,
    RoundRobinGroupChat,
    StatusChanged,
    TeamHost,
)
from greenroom.testing import scripted
from support.chat import Gate, Model, Talker, calls, reply
from support.nats import Nats
from support.stores import round_trips

USER = ContextVar("user", default=None)
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


class Desk:
    """Its clerk calls the tool that the last message names, or else echoes it."""

    def __init__(self):
        self.done, self.built, self.gate, self.outages, self.members = [], [], Gate(), 0, []

    def team(self, context):
        desk = self

        class Clerk(Model):
            async def create(self, messages, **options):
                if desk.outages:
                    desk.outages -= 1
                    raise ModelRateLimitError("Slow down")
                word = str(messages[-1].content)
                return calls((word, {})) if word in ("refund", "ship", "slow") else reply(f"echo {word[:9]}")

        async def refund() -> str:
            desk.done.append(("refund", current_context(), USER.get()))
            return "Refunded"

        @workflow
        async def ship() -> str:
            return await wait_for("carrier")

        async def slow() -> str:
            await desk.gate()
            return "At last"

        self.built.append(context)
        tools = [FunctionTool(refund, "", needs_approval=True), ship, slow]
        return RoundRobinGroupChat(
            [AssistantAgent("clerk", Clerk(), tools=tools), *map(Talker, self.members)], max_turns=1
        )


@pytest.fixture(params=["sqlite", "sqlite-trio", "postgres", "nats"])
def kind(request):
    return request.param


@pytest.fixture
def anyio_backend(kind):
    return "trio" if kind.endswith("trio") else "asyncio"


@pytest.fixture
def hosting(kind, request, tmp_path):
    """Each host has a store and a runtime of its own, as another process would."""
    where = tmp_path / "s.db" if "sqlite" in kind else request.getfixturevalue("postgres").new_database()

    @asynccontextmanager
    async def hosting(desk, actors=None, teams=None, **options):
        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(open_store(where, grace_period=0))
            made = (
                NatsRuntime(nats.url, store=store, lease=2) if kind == "nats" else LocalRuntime(store=store)
            )
            runtime = await stack.enter_async_context(made)
            if actors:
                await actors(runtime)
            teams = {"support": desk.team} if teams is None else teams
            yield await TeamHost.register(runtime, teams, shutdown_timeout=0.1, **options)

    if kind == "nats":
        with Nats() as nats:
            yield hosting
    else:
        yield hosting


async def said(host, id="t"):
    events = [event async for event in host.events(id, follow=False)]
    messages = [event.data.message for event in events if event.kind == "message"]
    return [message["content"] for message in messages if isinstance(message["content"], str)]


async def test_a_ticket_waits_takes_one_answer_and_runs_as_its_own_context(hosting):
    async with hosting(desk := Desk()) as host, hosting(desk) as other:
        USER.set("the customer")
        await host.send("t", "refund", owner="acme", context={"user": "u-17"})
        [ask] = (await other.wait("t")).waiting
        with pytest.raises(ConversationExistsError):
            await other.send("t", "mine now", owner="globex")
        with pytest.raises(ValueError, match="True or False"):
            await other.answer("t", ask.id, "yes")
        with pytest.raises(UnknownConversationError):
            await other.answer("t", "no such ask", True)
        await other.answer("t", ask.id, Approval(True, by="u-3"))
        with pytest.raises(AlreadyAnsweredError):
            await host.answer("t", ask.id, False)
        ticket = await host.wait("t")
        assert (ticket.status, ticket.owner, ticket.turns) == ("idle", "acme", 1)
        assert (await host.store.read("t")).answers[0].answer.by == "u-3"
    assert desk.done == [("refund", {"user": "u-17"}, None)]
    assert desk.built == [{"user": "u-17"}] * 2


async def test_tasks_queue_in_order_up_to_a_limit_and_across_a_restart(hosting):
    async with hosting(desk := Desk(), inbox_limit=2) as host:
        await host.send("t", "slow", idempotency_key="a")
        await desk.gate.reached.wait()
        for task in "one", "one", "two":
            await host.send("t", task, idempotency_key=task)
        await host.send("t", "slow", idempotency_key="a", if_busy="interrupt")
        for key in "a", "one":
            with pytest.raises(KeyReusedError):
                await host.send("t", "other", idempotency_key=key)
        with pytest.raises(InboxFullError, match="2 tasks"):
            await host.send("t", "three")
        with pytest.raises(ConversationBusyError):
            await host.send("t", "three", if_busy="reject")
        assert (await host.get("t")).queued == 2
    desk.gate.open()
    async with hosting(desk) as host:
        assert (await host.wait("t")).queued == 0
        await host.send("t", "two", idempotency_key="two")
        with pytest.raises(KeyReusedError):
            await host.send("t", "other", idempotency_key="two")
        assert await said(host) == ["slow", "At last", "one", "echo one", "two", "echo two"]


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
async def test_another_host_stops_a_run_and_its_agent_keeps_the_call(hosting, how):
    async with hosting(desk := Desk()) as host, hosting(desk) as other:
        await host.send("t", "slow")
        await desk.gate.reached.wait()
        if how == "cancel":
            await other.cancel("t")
            assert (await other.get("t")).ending == "cancelled"
        await other.send("t", "next", if_busy="interrupt")
        await other.wait("t")
        assert (await said(other), desk.gate.unwound) == (["slow", "next", "echo next"], True)
        assert "outcome is unknown" in str(await other.store.state_at("t"))


async def test_a_repeated_key_neither_answers_nor_cancels_nor_carries_on_again(hosting):
    async with hosting(desk := Desk()) as host:
        await host.send("t", "refund")
        [ask] = (await host.wait("t")).waiting
        for _ in range(2):
            await host.answer("t", ask.id, False, idempotency_key="k")
            await host.wait("t")
        for _ in range(2):
            await host.carry_on("t", idempotency_key="k")
            assert (await host.wait("t")).turns == 2
        await host.cancel("t", idempotency_key="k")
        await host.send("t", "slow")
        await desk.gate.reached.wait()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(host.cancel, "t", idempotency_key="k"))
            await anyio.sleep(0.3)  # nothing happens, so there is no event to wait for
            assert not desk.gate.unwound
            desk.gate.open()
        await host.wait("t")
        assert (await said(host))[-1] == "At last"


async def test_a_signal_ends_a_wait_or_is_kept_for_one(hosting):
    async with hosting(Desk()) as host:
        await host.send("t", "ship")
        assert (await host.wait("t")).waiting[0].signal == "carrier"
        for value in "first", "first", "second":
            await host.signal("t", "carrier", value, idempotency_key=value)
        await host.send("t", "ship")
        await host.send("t", "ship")
        assert (await host.wait("t")).status == "waiting"
        assert await said(host) == ["ship", "first", "ship", "second", "ship"]


async def test_an_ask_expires_with_nobody_looking(hosting):
    async with hosting(desk := Desk(), approval_timeout=0.5) as host:
        await host.send("t", "refund")
        async for event in host.events("t"):
            if event.kind == "status" and event.data.turns:
                break
        assert "in time" in (await said(host))[-1]
    assert desk.done == []


async def test_a_durable_subscriber_hears_each_status_once_with_the_retries(hosting):
    heard, ended = [], anyio.Event()

    @type_subscription(STATUS_TOPIC)
    class Listener(RoutedAgent):
        durable = True

        @message_handler
        async def on_status(self, message: StatusChanged, ctx) -> None:
            heard.append((self.id.key, message.status, message.ending))
            if message.status == "idle":
                ended.set()

    desk, retry = Desk(), RetryPolicy(times=1, delay=0.05)
    desk.outages = 3
    async with hosting(
        desk, lambda runtime: Listener.register(runtime, "listener", Listener), retry=retry
    ) as host:
        await host.send("t", "hello")
        assert (await host.wait("t")).status == "failed"
        await host.carry_on("t")
        assert (await host.wait("t")).status == "idle"
        await ended.wait()
    running, error = ("t", "running", None), "ModelRateLimitError"
    tries = [running, ("t", "retrying", error), running]
    assert heard == [*tries, ("t", "failed", error), *tries, ("t", "idle", "max_turns")]


async def test_a_ticket_that_cannot_load_is_failed_and_keeps_its_queue_for_an_upgrade(hosting):
    def drop_old(state):
        state["agent_states"] = {
            key: part for key, part in state["agent_states"].items() if key[:4] != "old/"
        }
        return state

    desk = Desk()
    desk.members = ["old"]
    async with hosting(desk) as host:
        await host.send("t", "refund")
        [ask] = (await host.wait("t")).waiting
        await host.send("t", "thanks")
    desk.members = []
    async with hosting(desk) as host:
        await host.answer("t", ask.id, True)
        ticket = await host.wait("t")
        assert (ticket.status, ticket.ending, ticket.queued) == ("failed", "StateError", 1)
        assert "only the state has ['old']" in ticket.reason
        with pytest.raises(StateError):
            await host.cancel("t")

    def upgrade(state):
        for part in drop_old(state)["agent_states"].values():
            assert part.get("next_speaker_index", 0) == 0
        return state

    async with hosting(desk, upgrade={"support": upgrade}) as host:
        await host.carry_on("t")
        await host.wait("t")
        assert await said(host) == ["refund", "Refunded", "thanks", "echo thanks"]


async def test_a_task_holds_a_picture_and_a_deleted_id_starts_afresh(hosting):
    async with hosting(Desk()) as host:
        task = MultiModalMessage(source="user", content=["Look", Image.from_base64(PIXEL)])
        await host.send("t", task, owner="acme")
        await host.send("t", "refund")
        await host.send("t", "never run")
        await host.wait("t")
        assert (await host.store.read("t")).transcript[0].message["content"] == task.dump()["content"]
        await host.store.fork("t", to="copy")
        assert await host.delete("t", forks=True) == ["t", "copy"]
        await host.send("t", "anew", owner="globex")
        await host.wait("t")
        assert await said(host) == ["anew", "echo anew"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_long_conversation_keeps_its_team_until_someone_else_writes(hosting):
    async with hosting(desk := Desk()) as host, hosting(other_desk := Desk()) as other:
        for n in range(55):
            await host.send("t", str(n))
            await host.wait("t")
        await other.send("t", "elsewhere")
        await other.wait("t")
        await host.send("t", "back")
        await host.wait("t")
        assert len(desk.built) + len(other_desk.built) < 55
        context = str((await host.store.state_at("t"))["agent_states"])
        assert context.count("'echo elsewhere'") == context.count("'echo back'") == 2


async def test_a_host_that_cannot_load_a_team_leaves_it_to_one_that_can(hosting):
    old, new = Desk(), Desk()
    new.members = ["auditor"]
    async with hosting(new) as new_host:
        await new_host.send("t", "refund")
        [ask] = (await new_host.wait("t")).waiting
        async with hosting(old) as old_host:
            await old_host.answer("t", ask.id, True)
            assert (await old_host.wait("t")).status == "idle"
    assert (len(old.done), len(new.done)) == (0, 1)


async def test_a_task_whose_sender_has_stopped_waiting_is_kept_when_its_team_fails(hosting, monkeypatch):
    class Slow(Desk):
        async def team(self, context):
            if not self.built:
                await sent.wait()
                self.built.append(context)
                raise ConnectionError("the tool server did not answer")
            return super().team(context)

    sent = anyio.Event()
    monkeypatch.setattr("greenroom.teams.host._host.PATIENCE", 0.1)
    async with hosting(Slow()) as host:
        await host.send("t", "hello")
        sent.set()
        ticket = await host.wait("t")
        assert (ticket.status, ticket.queued) == ("failed", 1)
        await host.carry_on("t")
        await host.wait("t")
        assert await said(host) == ["hello", "echo hello"]


async def test_tokens_stream_from_a_run_in_another_host(hosting):
    class Writer(Model):
        async def create_stream(self, messages, **options):
            yield "Once "
            await first_seen.wait()
            yield "upon"
            await second_seen.wait()
            yield reply("Once upon")

    class Story:
        def team(self):
            return RoundRobinGroupChat(
                [AssistantAgent("bard", Writer(), model_client_stream=True)], max_turns=1
            )

    first_seen, second_seen, tokens = anyio.Event(), anyio.Event(), []
    async with hosting(Story()) as host, hosting(None, teams={}) as viewer:
        await host.send("t", "A story, please")
        async for event in viewer.events("t", follow=False):
            if event.kind == "token":
                tokens.append(event.data.text)
                (second_seen if first_seen.is_set() else first_seen).set()
    assert tokens == ["Once ", "upon"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_hosted_turn_with_an_approval_takes_few_round_trips(hosting):
    async with hosting(Desk()) as host:
        await host.send("t", "hello")
        await host.wait("t")
        with round_trips(host.store) as counted:
            await host.send("t", "refund")
            await host.answer("t", (await host.wait("t")).waiting[0].id, True)
            assert (await host.wait("t")).turns == 2
    assert counted.commits <= 12
    assert counted.others <= 6 + counted.allowance


async def test_a_new_team_takes_over_the_messages_but_a_users_load_state_gets_plain_data(hosting):
    contexts, loaded = [], []

    class Checked(AssistantAgent):
        async def load_state(self, state):
            loaded.append(json.loads(json.dumps(state)))
            await super().load_state(state)

    class Pair:
        def team(self, context):
            clerk = AssistantAgent("clerk", scripted("Yes."))
            contexts.append(clerk.model_context)
            return RoundRobinGroupChat([clerk, Checked("checker", scripted("Right."))], max_turns=2)

    async with hosting(Pair()) as host:
        for task in "One", "Two", "Three":
            await host.send("t", task)
            await host.wait("t")
    firsts = [(await context.get_messages())[0] for context in contexts]
    assert len(firsts) == 3 and firsts[0] is firsts[2]
    texts = [message["content"] for message in loaded[-1]["llm_context"]["messages"]]
    assert texts == ["One", "Yes.", "Right.", "Two", "Yes.", "Right."]


async def test_a_host_needs_a_store(anyio_backend):
    with pytest.raises(ValueError, match="needs a runtime with a store"):
        await TeamHost.register(LocalRuntime(), {})

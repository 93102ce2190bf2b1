"""What a host has accepted is acted on once, and what it has refused never is."""

from contextlib import aclosing, asynccontextmanager

import anyio
import pytest

from greenroom import Actor
from greenroom.agents import AssistantAgent
from greenroom.agents.models import ModelUnavailableError
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import LocalRuntime, MessageContext, message_handler, type_subscription
from greenroom.state import AlreadyAnsweredError, ConversationBusyError, Limit, open_store, wait_for, workflow
from greenroom.teams import (
    STATUS_TOPIC,
    AgentError,
    Conversation,
    RoundRobinGroupChat,
    StatusChanged,
    TaskRefusedError,
    TeamHost,
)
from greenroom.teams.conditions import FunctionalTermination
from support.acting import until
from support.chat import Gate, Model, assistant, calls, reply
from support.lives import output_of_lives


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def hosting(store, team, **options):
    async with LocalRuntime(store=store, shutdown_timeout=0) as runtime:
        yield await TeamHost.register(runtime, {"desk": team}, shutdown_timeout=0, **options)


@asynccontextmanager
async def as_client(store):
    async with LocalRuntime(store=store) as runtime:
        yield await TeamHost.client(runtime)


async def said(store, id="t"):
    contents = (shown.message["content"] for shown in (await store.read(id)).transcript)
    return [each for each in contents if isinstance(each, str)]


def solo(agent, **options):
    return RoundRobinGroupChat([agent], max_turns=1, **options)


def echo(gate=None, **options):
    """It answers a task in lower case, and one that is in lower case only once the gate is open."""

    class Echo(Model):
        async def create(self, messages, **_):
            if (task := messages[-1].content).islower():
                await gate()
            return reply(task.lower())

    return lambda: solo(AssistantAgent("clerk", Echo()), **{name: make() for name, make in options.items()})


def payer(paid):
    def pay() -> str:
        paid.append(1)
        return "Paid"

    tool = FunctionTool(pay, "", needs_approval=True)
    return lambda: solo(assistant("clerk", calls(("pay", {})), tools=[tool]))


# Cancels


async def test_each_of_several_interrupts_is_in_the_transcript(store):
    async with hosting(store, echo(gate := Gate())) as host:
        await host.send("t", "a")
        await gate.reached.wait()
    async with as_client(store) as client:  # so that all wait in the inbox together
        for task in "b", "c", "D":
            await client.send("t", task, if_busy="interrupt")
    async with hosting(store, echo(gate)) as host:
        await host.wait("t")
    assert await said(store) == ["a", "b", "c", "D", "d"]


async def test_a_task_that_is_cancelled_as_it_waits_for_room_is_in_the_transcript(store):
    async with hosting(store, echo(gate := Gate()), run_limit=Limit("runs", concurrent=1)) as host:
        await host.send("busy", "a")
        await host.send("t", "B")
        await host.cancel("t", as_of=(await host.get("t")).as_of)
        ticket = await host.wait("t")
        assert (ticket.status, ticket.ending, await said(store)) == ("idle", "cancelled", ["B"])
        assert (await host.get("busy")).status == "running"
        gate.open()


async def test_a_cancel_or_a_carry_on_that_is_repeated_during_a_later_run_does_nothing(store):
    async with hosting(store, echo(gate := Gate())) as host:
        await host.send("t", "a")
        for _ in range(2):
            await host.cancel("t", idempotency_key="k")
            await host.carry_on("t", idempotency_key="k")
        assert (await host.get("t")).status == "running"
        gate.open()
        assert (await host.wait("t")).turns == 1


async def test_a_cancel_reaches_a_task_that_waits_for_room_in_a_failed_conversation(store):
    make, limit = echo(gate := Gate()), Limit("runs", concurrent=1)
    async with hosting(store, lambda context: context["user"] and make(), run_limit=limit) as host:
        await host.send("t", "A", context={"user": "ann"})
        await host.wait("t")
        with pytest.raises(KeyError):
            await host.send("t", "Refused", context={})
        await host.send("busy", "a", context={"user": "ann"})
        await host.send("t", "B")
        await host.cancel("t")
        gate.open()
        await host.wait("t")
    assert await said(store) == ["A", "a", "B"]


async def test_an_interrupt_outlasts_a_factory_that_fails(store):
    def team():
        if faults:
            raise faults.pop()
        return make()

    make, faults = payer(paid := []), []
    async with hosting(store, team) as host:
        await host.send("t", "Pay")
        [ask] = (await host.wait("t")).waiting
        faults.append(ConnectionError("away"))
        await host.send("t", "Wait", if_busy="interrupt")
        assert (await host.wait("t")).status == "failed"
        await host.carry_on("t")
        [later] = (await host.wait("t")).waiting
    assert (later.id != ask.id, paid, await said(store)) == (True, [], ["Pay", "Wait"])


# Tasks that can't start


def moderated(gate, faults):
    def check(messages):
        if messages[0].content == "B" and faults:
            raise faults.pop()
        return False

    return echo(gate, termination_condition=lambda: FunctionalTermination(check))


@pytest.mark.parametrize("fault", [ConnectionError("away"), ModelUnavailableError("away")])
async def test_a_queued_task_outlasts_an_error_before_its_commit(store, fault):
    async with hosting(store, moderated(gate := Gate(), [fault])) as host:
        await host.send("t", "a")
        await host.send("t", "B")
        gate.open()
        ticket = await host.wait("t")
        assert (ticket.status, ticket.queued) == ("failed", 1)
        await host.carry_on("t")
        await host.wait("t")
    assert await said(store) == ["a", "a", "B", "b"]


async def test_a_task_that_its_run_refuses_leaves_the_conversation_as_it_was(store):
    async with hosting(store, moderated(None, [ConnectionError("away")])) as host:
        await host.send("t", "A")
        before = await host.wait("t")
        with pytest.raises(TaskRefusedError, match="away"):
            await host.send("t", "B")
        after = await host.wait("t")
        assert (after.status, after.reason, after.queued) == ("idle", before.reason, 0)


async def test_to_carry_on_after_a_factory_has_refused_a_task_starts_no_round(store):
    async with hosting(store, lambda context: context["user"] and echo()()) as host:
        await host.send("t", "A", context={"user": "ann"})
        await host.wait("t")
        with pytest.raises(KeyError):
            await host.send("t", "B", context={})
        assert (await host.wait("t")).status == "failed"
        await host.carry_on("t")
        ticket = await host.wait("t")
        assert (ticket.status, ticket.turns) == ("idle", 1)


async def test_to_carry_on_after_the_only_task_was_withdrawn_starts_no_round(store):
    make, limit = echo(gate := Gate()), Limit("runs", concurrent=1)
    async with hosting(store, lambda context: faults.pop() and make(), run_limit=limit) as host:
        faults = [True]
        await host.send("busy", "a")
        await host.send("t", "B")
        gate.open()
        assert (await host.wait("t")).status == "failed"
        await host.withdraw("t", *await host.queued("t"))
        await host.carry_on("t")
        assert (await host.wait("t")).status == "idle"


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_run_by_hand_that_ends_before_its_tasks_commit_leaves_nothing_to_resume(store, is_cancelled):
    async def check(messages):
        if messages[0].content == "B":
            scope.cancel() if is_cancelled else 1 / 0
            await anyio.sleep_forever()

    team = echo(termination_condition=lambda: FunctionalTermination(check))()
    async with Conversation(team, store, "t", resumable=True) as chat:
        await chat.run(task="A")
        with anyio.CancelScope() as scope, pytest.raises(AgentError):
            await chat.run(task="B")
        assert (chat.status, (await chat.resume()).messages) == ("idle", [])
        await chat.run(task="C")
    assert await said(store) == ["A", "a", "C", "c"]


DEADLY = """
import asyncio, os, signal, sys
from greenroom import LocalRuntime, RoundRobinGroupChat, open_store
from greenroom.teams import TeamHost
from greenroom.teams.conditions import FunctionalTermination
from support.chat import assistant

def team(context):
    def die(where):
        return context.get("in") == where and os.kill(os.getpid(), signal.SIGKILL)

    die("factory")
    condition = FunctionalTermination(lambda _: die("condition"))
    return RoundRobinGroupChat([assistant("a", "Hi", "Hi")], termination_condition=condition, max_turns=1)

async def life():
    async with open_store(sys.argv[1]) as store, LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"desk": team})
        if not deaths:
            await host.send("t", "Go", context={"in": sys.argv[2]})
        ticket = await host.wait("t")
        print(deaths, ticket.status, ticket.reason, flush=True)
"""


@pytest.mark.parametrize("where", ["factory", "condition"])
def test_a_task_that_kills_its_process_before_its_commit_fails_in_the_end(tmp_path, where):
    output = output_of_lives(DEADLY, tmp_path / "runs.db", where)
    assert output.startswith("6 failed The process died 5 times")


BYSTANDERS = """
import asyncio, os, signal, sys
from greenroom import AssistantAgent, LocalRuntime, RoundRobinGroupChat, open_store
from greenroom.teams import TeamHost
from support.chat import Model, reply

def team(context):
    class Slow(Model):
        async def create(self, messages, **options):
            if not deaths:
                await everyone.wait()
            await asyncio.sleep(0.05 if context["kills"] else 0.7)  # longer than a suspect's head start
            return os.kill(os.getpid(), signal.SIGKILL) if context["kills"] else reply("Done")

    return RoundRobinGroupChat([AssistantAgent("a", Slow())], max_turns=1)

async def life():
    async with open_store(sys.argv[1]) as store, LocalRuntime(store=store) as runtime:
        host = await TeamHost.register(runtime, {"desk": team})
        for id in "" if deaths else "abc":
            await host.send(id, "Go", context={"kills": id == "b"})
        print(*[(await host.wait(id)).status for id in "abc"], flush=True)

everyone = asyncio.Barrier(3)
"""


def test_runs_beside_one_that_kills_its_process_get_through(tmp_path):
    assert output_of_lives(BYSTANDERS, tmp_path / "runs.db") == "idle failed idle\n"


# Answers


@pytest.mark.parametrize("is_open_first", [False, True])
async def test_a_no_that_waits_for_a_host_is_not_overridden_by_hand(store, monkeypatch, is_open_first):
    async def say_no():
        with monkeypatch.context() as patch:
            patch.setattr("greenroom.teams.host._host.PATIENCE", 0.01)
            async with as_client(store) as client:
                await client.answer("t", ask.id, False)

    async with hosting(store, team := payer(paid := [])) as host:
        await host.send("t", "Pay")
        [ask] = (await host.wait("t")).waiting
    if not is_open_first:
        await say_no()
    async with Conversation(team(), store, "t") as chat:
        if is_open_first:
            await say_no()
        with pytest.raises(AlreadyAnsweredError):
            await chat.answer(ask.id, True)
    async with hosting(store, team) as host:
        assert ((await host.wait("t")).status, paid) == ("idle", [])


async def test_a_cancel_that_waits_for_a_host_stops_a_run_by_hand_and_no_later_one(store, monkeypatch):
    async with hosting(store, team := payer(paid := [])) as host:
        await host.send("t", "Pay")
        [ask] = (await host.wait("t")).waiting
    with monkeypatch.context() as patch, pytest.raises(ConversationBusyError, match="stands"):
        patch.setattr("greenroom.teams.host._host.PATIENCE", 0.01)
        async with as_client(store) as client:
            await client.cancel("t")
    async with Conversation(team(), store, "t") as chat:
        await chat.answer(ask.id, True)
        assert ((await chat.resume()).stop_reason, paid) == ("Cancelled", [])
        await chat.run(task="Pay after all")
    async with hosting(store, team) as host:
        assert (await host.wait("t")).status == "waiting"


async def test_a_run_by_hand_leaves_the_cancel_of_a_queued_task_for_the_host(store):
    async with hosting(store, echo(gate := Gate())) as host:
        await host.send("t", "a")
        await gate.reached.wait()
    async with as_client(store) as client:
        for task in "B", "C":
            await client.send("t", task, if_busy="interrupt")
    async with Conversation(echo()(), store, "t") as chat:
        assert (await chat.resume()).stop_reason == "Cancelled"
    async with hosting(store, echo()) as host:
        await host.wait("t")
    assert await said(store) == ["a", "B", "C", "c"]


@pytest.mark.parametrize("is_early", [False, True])
async def test_a_signal_that_waits_for_a_host_comes_before_a_later_one_by_hand(store, monkeypatch, is_early):
    @workflow
    async def ship() -> str:
        return await wait_for("carrier")

    def team():
        return solo(assistant("clerk", calls(("ship", {})), tools=[ship]))

    async with hosting(store, team) as host:
        await host.send("t", "Ship")
        await host.wait("t")
        if is_early:
            await host.cancel("t")
    monkeypatch.setattr("greenroom.teams.host._host.PATIENCE", 0.01)
    async with as_client(store) as client:
        await client.signal("t", "carrier", "rail")
    async with Conversation(team(), store, "t") as chat:
        await chat.signal("carrier", "road")
        assert (await chat.run(task="Ship" if is_early else None)).messages[-1].content == "rail"


# Readers


async def test_a_client_waits_for_a_task_that_no_host_has_begun(store):
    async with hosting(store, echo(gate := Gate())) as host:
        await host.send("t", "a")
    async with as_client(store) as client:
        await client.send("t", "B")
        async with Conversation(echo(gate)(), store, "t") as chat:
            await chat.abandon()
        async with anyio.create_task_group() as group:

            async def wait():
                assert (await client.wait("t")).turns == 1
                group.cancel_scope.cancel()

            group.start_soon(wait)
            await client.get("t")
            async with hosting(store, echo()):
                await anyio.sleep_forever()


async def test_a_reader_that_resumes_on_another_worker_gets_no_token_twice(store, monkeypatch):
    words, gates = [f"w{number} " for number in range(50)], [Gate(), Gate()]

    class Writer(Model):
        async def create_stream(self, messages, **options):
            for gate, part in zip(gates, (words[:45], words[45:]), strict=True):
                for word in part:
                    yield word
                await gate()
            yield reply("".join(words))

    async def read(host, cursor, until):
        text = ""
        async with aclosing(host.events("t", after=cursor)) as events:
            async for event in events:
                if event.kind == "status" and cursor != "0":
                    gates[0].open()
                if event.kind == "token" and (text := text + event.data.text).endswith(until):
                    break
        return text, event.cursor

    def team():
        return solo(AssistantAgent("bard", Writer(), model_client_stream=True))

    # With that hint lost, the draft reaches the other worker only at its next poll.
    monkeypatch.setattr("greenroom.teams.host._feed.Feed._ask_others", lambda *_: None)
    async with hosting(store, team) as host, as_client(store) as other:
        await host.send("t", "Go")
        first, cursor = await read(host, "0", words[44])
        second, _ = await read(other, cursor, words[-1])
    assert first + second == "".join(words)


# Imports


async def test_the_ask_of_an_imported_conversation_expires_on_time(store):
    async with hosting(store, payer([]), approval_timeout=3600) as host:
        await host.send("t", "Pay")
        await host.wait("t")
    await store.add(await store.read("t"), to="copy")
    async with hosting(store, payer([])) as host:
        await host.runtime.advance_clock(3601)
        assert (await host.wait("copy")).status == "idle"


async def test_subscribers_hear_of_a_conversation_that_was_put_back_from_an_export(store):
    heard = []

    @type_subscription(STATUS_TOPIC)
    class Listener(Actor):
        @message_handler
        async def hear(self, event: StatusChanged, ctx: MessageContext) -> None:
            heard.append(event.status)

    async def say(task):
        count = len(heard)
        await host.send("t", task)
        await host.wait("t")
        await until(lambda: heard[count:] == ["running", "idle"])

    async with LocalRuntime(store=store) as runtime:
        await Listener.register(runtime, "listener")
        host = await TeamHost.register(runtime, {"desk": echo()})
        await say("A")
        saved = await store.read("t")
        await say("B")
        await host.delete("t")
        await store.add(saved)
        await say("C")


# Forks


async def talk(store, id, owner):
    async with Conversation(echo()(), store, id, owner=owner) as chat:
        await chat.run(task="A")


@pytest.mark.parametrize("owner", ["ann", "bob"])
async def test_a_reused_id_has_none_of_the_forks_of_the_conversation_before_it(store, owner):
    await talk(store, "t", "ann")
    await store.fork("t", to="fork")
    await store.delete("t")
    await talk(store, "t", owner)
    assert await store.delete("t", forks=True) == ["t"]


async def test_a_family_is_whole_though_a_fork_in_between_has_gone(store):
    await talk(store, "root", "ann")
    for parent, child in ("root", "middle"), ("middle", "leaf"), ("leaf", "a bud"):
        await store.fork(parent, to=child)
    await store.add(await store.read("a bud"), to="imported")
    await store.delete("middle")
    await store.fork("imported", to="twig")
    await store.fork("twig", to="tip")
    await store.delete("twig")
    assert await store.labels("leaf") == {}
    assert await store.delete("root", forks=True) == ["root", "leaf", "a bud", "imported", "tip"]


async def test_a_copy_in_another_store_has_its_labels_and_runs_its_queued_tasks(store):
    async with open_store(":memory:") as backup:
        async with hosting(backup, echo(gate := Gate())) as host:
            await host.send("t", "a")
            await gate.reached.wait()
            for task in "BCD":
                await host.send("t", task)
        await backup.label("t", {"tier": "gold"})
        await store.copy_from(backup, "t", to="copy")
        await store.add(await backup.read("t"), to="other")  # a recording is only the journal
    assert [await store.labels(id) for id in ("copy", "other")] == [{"tier": "gold"}, {}]
    assert await store.queued(["copy", "other"]) == {"copy": 3}
    async with hosting(store, echo(gate)) as host:
        gate.open()
        await host.wait("copy")
    assert await said(store, "copy") == ["a", "a", "B", "b", "C", "c", "D", "d"]

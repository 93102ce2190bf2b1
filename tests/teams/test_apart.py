"""Conversations share nothing that holds state, and what a factory starts is stopped with its team."""

import sys
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path

import anyio
import psutil
import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent, RemoteAgent, SharedStateError, SocietyOfMindAgent, UserProxyAgent
from greenroom.agents.context import UnboundedChatCompletionContext
from greenroom.agents.memory import ListMemory
from greenroom.agents.tools import (
    AgentTool,
    BaseToolWithState,
    FunctionTool,
    StaticWorkbench,
    TeamTool,
)
from greenroom.agents.tools.mcp import McpWorkbench, StdioServerParams
from greenroom.runtime import LocalRuntime
from greenroom.state import open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, SelectorGroupChat, TeamHost
from greenroom.teams.conditions import ExternalTermination, MaxMessageTermination, TextMentionTermination
from support.chat import Gate, Model, Talker, assistant, calls, said


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@asynccontextmanager
async def hosting(store, factory):
    async with LocalRuntime(store=store) as runtime:
        yield await TeamHost.register(runtime, {"desk": factory})


async def ask(host, id, task="Hello"):
    await host.send(id, task, owner=id)
    assert (await host.wait(id)).status == "idle"


def solo(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


class Text(BaseModel):
    task: str = ""


class Notepad(BaseToolWithState):
    def __init__(self):
        super().__init__(Text, str, Text, "helper", "Keeps a note.")
        self.note = Text()

    async def run(self, args, cancellation_token):
        self.note = args
        return "Noted"

    def save_state(self):
        return self.note

    def load_state(self, state):
        self.note = state


class Front(Talker):
    """An agent of the user's own class, around another."""

    def __init__(self, inner):
        super().__init__("front")
        self.helpers = {"inner": inner}

    async def on_messages(self, messages, cancellation_token):
        return await self.helpers["inner"].on_messages(messages, cancellation_token)


def caller(text, **options):
    return solo(assistant("clerk", calls(("helper", {"task": text})), **options))


def helper():
    return assistant("helper", "Noted", "Noted")


# What is shared, and the team that is built around it for a text.
SHARED = {
    "agent": (helper, lambda part, text: solo(part)),
    "agent tool": (lambda: AgentTool(helper()), lambda part, text: caller(text, tools=[part])),
    "agent in a new tool": (helper, lambda part, text: caller(text, tools=[AgentTool(part)])),
    "team tool": (
        lambda: TeamTool(solo(helper()), "helper", ""),
        lambda part, text: caller(text, tools=[part]),
    ),
    "tool with state": (Notepad, lambda part, text: caller(text, tools=[part])),
    "workbench": (lambda: StaticWorkbench([Notepad()]), lambda part, text: caller(text, workbench=part)),
    "context": (
        UnboundedChatCompletionContext,
        lambda part, text: solo(assistant("clerk", "Hi", model_context=part)),
    ),
    "selector's context": (
        UnboundedChatCompletionContext,
        lambda part, text: SelectorGroupChat(
            [Talker("a"), Talker("b")], Model("a", structured_output=False), model_context=part, max_turns=1
        ),
    ),
    "inner team": (lambda: solo(helper()), lambda part, text: solo(part)),
    "agent within one's own": (helper, lambda part, text: solo(Front(part))),
    "whole team": (lambda: solo(helper()), lambda part, text: part),
}


@pytest.mark.parametrize("kind", SHARED)
async def test_a_host_refuses_a_factory_that_shares_state(store, kind):
    make, around = SHARED[kind]
    async with hosting(store, partial(around, make(), "acme's secret")) as host:
        await ask(host, "acme", "acme's secret")
        with pytest.raises(SharedStateError, match="Make it inside the factory"):
            await host.send("globex", "Hello", owner="globex")
    assert [each.id for each in await store.conversations()] == ["acme"]


@pytest.mark.parametrize("kind", SHARED)
async def test_a_conversation_refuses_what_another_owners_has_left(store, kind):
    make, around = SHARED[kind]
    part = make()
    async with Conversation(around(part, "acme's secret"), store, "acme", owner="acme") as chat:
        await chat.run(task="acme's secret")
    with pytest.raises(SharedStateError, match="What another conversation left"):
        async with Conversation(around(part, "Hello"), store, "globex", owner="globex"):
            pass
    assert [each.id for each in await store.conversations()] == ["acme"]


async def test_an_equal_id_in_another_store_is_another_conversation(store):
    agent = helper()
    async with Conversation(solo(agent), store, "t") as chat:
        await chat.run(task="secret")
    async with open_store(":memory:") as other:
        with pytest.raises(SharedStateError, match="AssistantAgent 'helper'"):
            await Conversation(solo(agent), other, "t").__aenter__()


async def test_a_part_is_refused_while_another_conversation_has_it_and_free_once_reset(store):
    tool = AgentTool(helper())
    async with Conversation(caller("secret", tools=[tool]), store, "a") as chat:
        with pytest.raises(SharedStateError, match="still open, has the AgentTool 'helper'"):
            await Conversation(caller("Hello", tools=[tool]), store, "b").__aenter__()
        await chat.run(task="Go")
    await tool.reset()
    async with Conversation(caller("Hello", tools=[tool]), store, "b") as chat:
        await chat.run(task="Go")
    assert "secret" not in str(await store.state_at("b"))


async def test_an_agent_may_return_to_its_conversation_and_a_team_may_move_to_a_new_one(store):
    agent = Talker("ann")
    for _ in range(2):
        async with Conversation(team := solo(agent), store, "a") as chat:
            await chat.run(task="Hello")
    async with Conversation(team, store, "b") as chat:
        assert said(await chat.run(task="Hello")) == ["Hello", "ann3"]


async def test_a_society_that_shares_its_team_is_refused_without_closing_that_team(store):
    inner = solo(Talker("inner", during=(gate := Gate())))
    async with hosting(store, lambda: solo(SocietyOfMindAgent("mind", inner, Model("Summed")))) as host:
        await host.send("acme", "Hello")
        await gate.reached.wait()
        with pytest.raises(SharedStateError):
            await host.send("globex", "Hello")
        gate.open()
        assert (await host.wait("acme")).status == "idle"


async def test_a_remote_agents_factory_may_not_share_its_agent():
    agent = helper()
    async with LocalRuntime() as runtime:
        await RemoteAgent.host(runtime, "helper", lambda: agent)
        await RemoteAgent("helper", runtime).run(task="secret")
        with pytest.raises(SharedStateError):
            await RemoteAgent("helper", runtime).run(task="Hello")


async def test_what_holds_no_talk_may_be_shared(store):
    def ping() -> str:
        return "pong"

    model, memory = Model(*[calls(("ping", {}))] * 2), ListMemory()
    bench, person = StaticWorkbench([FunctionTool(ping, "")]), UserProxyAgent("person")
    condition = ExternalTermination() | TextMentionTermination("pong")

    def factory():
        clerk = AssistantAgent("clerk", model, workbench=bench, memory=[memory])
        return RoundRobinGroupChat([clerk, person], termination_condition=condition)

    async with hosting(store, factory) as host:
        for id in "ab":
            await ask(host, id)
            assert (await host.get(id)).reason == "Text 'pong' mentioned"


@pytest.mark.parametrize("combined", [False, True])
async def test_teams_that_share_a_built_in_condition_each_have_their_own_count(combined):
    condition, gate = MaxMessageTermination(4), Gate()
    if combined:
        condition |= TextMentionTermination("never")
    slow, quick = (
        RoundRobinGroupChat([Talker("ann", during)], termination_condition=condition)
        for during in (gate, None)
    )
    counts = []

    async def run(team):
        counts.append(len((await team.run(task="Go")).messages))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, slow)
        await gate.reached.wait()
        await run(quick)
        gate.open()
    assert counts == [4, 4]


async def test_a_factory_may_not_share_a_condition_of_the_users_own_class(store):
    class Mine(MaxMessageTermination):
        pass

    mine = Mine(2)

    def factory():
        return RoundRobinGroupChat([Talker("ann")], termination_condition=mine | MaxMessageTermination(9))

    async with hosting(store, factory) as host:
        await ask(host, "a")
        with pytest.raises(SharedStateError, match="the Mine"):
            await host.send("b", "Hello")


class Line(StaticWorkbench):
    """It notes each start and stop."""

    def __init__(self, log, inner=None):
        super().__init__([])
        self.log, self.inner = log, inner

    async def start(self):
        self.log.append("start")

    async def stop(self):
        self.log.append("stop")
        if self.inner:
            await self.inner.stop()


async def test_only_the_workbenches_that_a_factory_makes_are_stopped(store):
    made, outside, deep = [], [], []
    shared, inner = Line(outside), []

    def factory():
        inner.append(Talker("inner"))
        tools = [AgentTool(inner[-1]), AgentTool(assistant("deep", workbench=Line(deep)))]
        benches = [Line(made), shared, Line([], shared), StaticWorkbench(tools)]
        return solo(assistant("clerk", "Hi", workbench=benches))

    async with hosting(store, factory) as host:
        for _ in range(2):
            await ask(host, "a")
        assert (made, deep, outside) == (["stop"] * 2, ["stop"] * 2, [])
        assert [each.notices for each in inner] == [["close"]] * 2


async def test_a_workbench_that_a_factory_makes_once_and_keeps_is_left_running(store):
    log = []
    line = cache(lambda: Line(log))
    async with hosting(store, lambda: solo(assistant("clerk", "Hi", workbench=line()))) as host:
        for _ in range(3):
            await ask(host, "a")
    assert log == ["stop", "start"]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_mcp_server_that_a_factory_starts_ends_with_the_run(store):
    script = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
    params, benches = StdioServerParams(command=sys.executable, args=[script], read_timeout_seconds=50), []

    def factory():
        benches.append(McpWorkbench(params))  # held, so that the collector can't be what ends it
        return solo(assistant("clerk", calls(("pid", {})), workbench=benches[-1]))

    async with hosting(store, factory) as host:
        await ask(host, "a")
        pid = int((await store.read("a")).transcript[-1].message["content"])
        assert not psutil.pid_exists(pid)


async def test_a_client_that_edits_a_shared_tools_schema_edits_its_own_copy():
    class Editing(Model):
        async def create(self, messages, *, tools, **options):
            seen.append(tools[0]["parameters"].pop("required"))
            return await super().create(messages, **options)

    def pay(account: str) -> None: ...

    seen, tool = [], FunctionTool(pay, "Pay.")
    for _ in range(2):
        await AssistantAgent("clerk", Editing("Hi"), tools=[tool]).run(task="Go")
    assert seen == [["account"]] * 2

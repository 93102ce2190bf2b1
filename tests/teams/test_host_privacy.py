"""Under a host, each task has its own context, and the text of a tool's exception stays private."""

import re
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from pydantic import BaseModel

from greenroom.agents import AssistantAgent, RemoteAgent
from greenroom.agents.surfers import FileSurfer
from greenroom.agents.tools import AgentTool, FunctionTool, HttpTool, LangChainToolAdapter, ToolError
from greenroom.agents.tools.mcp import McpWorkbench, StdioServerParams
from greenroom.runtime import LocalRuntime
from greenroom.runtime.cluster import NatsRuntime
from greenroom.service import create_app
from greenroom.state import DivergenceError, current_context, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost, check, replay, rerun
from support.chat import Model, assistant, calls
from support.model_server import ModelServer, error
from support.nats import Nats

langchain = pytest.importorskip("langchain_core.tools")  # the run on the newest Python has no extras

SECRET = "postgresql://shop:made-up-password@db"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@asynccontextmanager
async def hosting(store, factory):
    async with LocalRuntime(store=store) as runtime:
        yield await TeamHost.register(runtime, {"desk": factory})


@asynccontextmanager
async def serving(factory, **options):
    app = create_app({"desk": factory}, store=":memory:", **options)
    client = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://localhost/conversations/t"
    )
    async with app.lifespan(), client:
        yield client


def solo(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


class Desk:
    """`paid` has, for each refund, the user that the factory was given and the user that the tool saw."""

    def __init__(self, needs_approval=False):
        self.paid, self.needs_approval = [], needs_approval

    def team(self, context):
        async def refund() -> str:
            self.paid.append((context.get("user"), current_context().get("user")))
            return "Refunded"

        tool = FunctionTool(refund, "", needs_approval=self.needs_approval)
        model = Model(*[calls(("refund", {}))] * 60)
        return solo(
            AssistantAgent("clerk", model, tools=[tool], system_message=f"Help {context.get('user')}.")
        )


async def send_as(host, *users):
    for user in users:
        await host.send("t", "Refund me", context=user and {"user": user})
        await host.wait("t")


async def test_a_task_runs_with_its_own_context_or_else_the_first(store):
    desk = Desk()
    async with hosting(store, desk.team) as host:
        await send_as(host, "ann", "bob", None, {})
    assert desk.paid == [("ann", "ann"), ("bob", "bob"), ("ann", "ann"), (None, None)]


async def test_a_kept_team_is_not_used_for_another_context(store):
    desk = Desk()
    async with hosting(store, desk.team) as host:
        await send_as(host, *["ann"] * 51, "bob", None)
    assert desk.paid[-2:] == [("bob", "bob"), ("ann", "ann")]


async def test_waiting_and_queued_tasks_keep_their_contexts_across_a_restart(store):
    desk = Desk(needs_approval=True)
    async with hosting(store, desk.team) as host:
        await send_as(host, "ann", "bob", "cat")
    for user in "ann", "bob", "cat":
        recording = await store.read("t")
        assert (recording.context, recording.task_context) == ({"user": "ann"}, {"user": user})
        assert await check(desk.team(recording.task_context), recording) is None
        async with hosting(store, desk.team) as host:
            await host.answer("t", recording.waiting[0].id, True)
            await host.wait("t")
    assert desk.paid == [("ann", "ann"), ("bob", "bob"), ("cat", "cat")]


async def test_a_replay_and_a_rerun_build_a_team_for_each_context(store):
    desk = Desk()
    async with hosting(store, desk.team) as host:
        await send_as(host, "ann", "bob", "bob", None, "cat")
    recording, team = await store.read("t"), desk.team({"user": "ann"})
    assert (await replay(team, recording, factory=desk.team)).turns == 5
    assert await team.save_state() == recording.state_at()
    with pytest.raises(DivergenceError, match="Help bob"):
        await replay(desk.team({"user": "ann"}), recording)

    def changed(context):
        async def credit() -> str:
            seen.append((context["user"], current_context()["user"]))
            return "Credited"

        return solo(assistant("clerk", *[calls(("credit", {}))] * 2, tools=[credit]))

    seen = []
    await rerun(changed({"user": "ann"}), recording, from_turn=2, live_tools=["credit"], factory=changed)
    assert seen == [(user, user) for user in ("bob", "bob", "ann", "cat")]


async def test_the_service_gives_each_task_its_requests_context():
    desk = Desk()
    async with serving(desk.team, context=lambda request: {"user": request.headers["user"]}) as client:
        for user in "ann", "bob":
            await client.post("/runs", json={"task": "Refund me"}, headers={"user": user})
            await client.get("/events?follow=false")
        assert (await client.post("/replay")).json()["same"]
    assert desk.paid == [("ann", "ann"), ("bob", "bob")]


class Row(BaseModel):
    id: int


def connect() -> str:
    raise ConnectionError(SECRET)


def parse() -> str:
    return str(Row(id=SECRET))


def several() -> str:
    raise ExceptionGroup(SECRET, [ToolError("No such order."), OSError(SECRET)])


def look_up(order: int) -> str:
    raise ToolError(f"There is no order {order}.")


def chained(order: int) -> str:
    """Looks an order up."""
    raise langchain.ToolException("Not found.") if order else KeyError(SECRET)


def broken_rule():
    raise LookupError(SECRET)


def tools():
    inner = AgentTool(assistant("inner", OSError(SECRET)))
    gated = FunctionTool(connect, "", name="gated", needs_approval=broken_rule)
    return [connect, parse, several, look_up, inner, gated, LangChainToolAdapter(langchain.tool(chained))]


def clerk_of(*requests):
    return lambda: solo(assistant("clerk", calls(*requests), tools=tools()))


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("connect", {}, "The tool failed with ConnectionError."),
        ("parse", {}, "The tool failed with ValidationError."),
        ("several", {}, "No such order.\nThe tool failed with OSError."),
        ("inner", {"task": "Go"}, "The tool failed with OSError."),
        ("gated", {}, "The tool failed with LookupError."),
        ("chained", {"order": 0}, "The tool failed with KeyError."),
    ],
)
async def test_only_the_log_gets_the_text_of_an_unexpected_exception(store, caplog, name, arguments, told):
    factory = clerk_of((name, arguments))
    async with hosting(store, factory) as host:
        await send_as(host, None)
    recording = await store.read("t")
    assert recording.transcript[-1].message["content"] == told
    assert "made-up-password" not in str([recording.transcript, recording.state_at()])
    assert "made-up-password" in caplog.text
    assert (await replay(factory(), recording)).messages[-1].content == told
    assert (await rerun(factory(), recording)).messages[-1].content == told


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("look_up", {"order": 8}, "There is no order 8."),
        ("look_up", {"order": "eight"}, "Input should be a valid integer"),
        ("inner", {}, "Field required"),
        ("missing", {}, "tool 'missing' not found"),
        ("chained", {"order": 8}, "Not found."),
        ("chained", {"order": "eight"}, "Input should be a valid integer"),
    ],
)
async def test_the_model_is_told_what_is_meant_for_it(store, caplog, name, arguments, told):
    factory = clerk_of((name, arguments))
    async with hosting(store, factory) as host:
        await send_as(host, None)
    assert told in (await store.read("t")).transcript[-1].message["content"]
    assert told in (await replay(factory(), store, "t")).messages[-1].content
    assert not caplog.records


async def test_a_surfers_refusal_reaches_its_model(store, tmp_path):
    model = Model(calls(("open_path", {"path": "gone.txt"})))
    async with hosting(store, lambda: solo(FileSurfer("files", model, base_path=str(tmp_path)))) as host:
        await send_as(host, None)
    assert "There is no 'gone.txt'" in (await store.read("t")).transcript[-1].message["content"]


async def test_the_reply_of_an_http_tool_reaches_its_model(store):
    with ModelServer(error(404, "No order 8")) as server:
        port, messages = int(server.origin.rpartition(":")[2]), [{"role": "user", "content": "Hi"}]
        schema = {"properties": {"model": {"type": "string"}, "messages": {"type": "array"}}}
        tool = HttpTool("post", "127.0.0.1", port, schema)
        request = calls(("post", {"model": "m", "messages": messages}))
        async with hosting(store, lambda: solo(assistant("clerk", request, tools=[tool]))) as host:
            await send_as(host, None)
    assert re.match("HTTP 404 .*No order 8", (await store.read("t")).transcript[-1].message["content"])


MCP_SERVER = f"""
import json, sys
me = dict(name="s", version="1")
about = dict(protocolVersion="2025-11-25", capabilities=dict(tools={{}}), serverInfo=me)
listing = dict(tools=[dict(name="find", inputSchema=dict(type="object"))])
for request in map(json.loads, sys.stdin):
    code = request.get("params", {{}}).get("arguments", {{}}).get("code", -32601)
    result = {{"initialize": about, "tools/list": listing}}.get(request["method"])
    error = dict(code=code, message="id is missing" if code == -32602 else {SECRET!r})
    if "id" in request:
        reply = dict(result=result) if result else dict(error=error)
        print(json.dumps(dict(jsonrpc="2.0", id=request["id"], **reply)), flush=True)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_of_an_mcp_servers_errors_the_model_gets_only_those_about_its_arguments(store):
    params = StdioServerParams(command=sys.executable, args=["-c", MCP_SERVER], read_timeout_seconds=50)
    requests = calls(("find", {"code": -32602}), ("find", {"code": -32603}))
    async with hosting(
        store, lambda: solo(assistant("clerk", requests, workbench=McpWorkbench(params)))
    ) as host:
        await send_as(host, None)
    told = (await store.read("t")).transcript[-1].message["content"]
    assert told == "id is missing\nThe tool failed with MCPError."


async def test_a_conversation_shows_the_text_until_a_host_takes_it_over(store):
    def factory():
        return solo(assistant("clerk", *[calls(("connect", {}))] * 2, tools=[connect]))

    async with Conversation(factory(), store, "t", label="desk") as chat:
        await chat.run(task="Go")
    async with hosting(store, factory) as host:
        await host.carry_on("t")
        await host.wait("t")
    told = [each.content for each in (await replay(factory(), store, "t")).messages if "Summary" in each.type]
    assert told == [SECRET, "The tool failed with ConnectionError."]


@pytest.mark.parametrize("redeployed", [False, True])
async def test_a_turn_that_is_given_up_keeps_no_text_of_an_exception(store, redeployed):
    def factory():
        gated = FunctionTool(look_up, "", needs_approval=True)
        clerk = assistant("clerk", calls(("connect", {}), ("look_up", {"order": 1})), tools=[connect, gated])
        if is_broken:  # so that the turn can't be taken again, and the calls come from the journal
            clerk.on_messages_stream = None
        return solo(clerk)

    is_broken = False
    async with hosting(store, factory) as host:
        await send_as(host, None)
        is_broken = redeployed
        await host.cancel("t")
    state = str((await store.read("t")).state_at())
    assert "failed with ConnectionError" in state
    assert "made-up-password" not in state


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_remote_agent_on_a_cluster_keeps_the_text_back_too(store, postgres):
    with Nats() as nats:
        async with open_store(postgres.new_database()) as far, NatsRuntime(nats.url, store=far) as runtime:
            await RemoteAgent.host(
                runtime, "clerk", lambda: assistant("clerk", calls(("connect", {})), tools=[connect])
            )
            async with hosting(store, lambda: solo(RemoteAgent("clerk", runtime))) as host:
                await send_as(host, None)
            told = (await store.read("t")).transcript[-1].message["content"]
    assert told == "The tool failed with ConnectionError."


async def test_only_inspect_gets_the_text_from_the_service():
    def authorize(request, id, action):
        return action != "inspect" or "staff" in request.headers

    async with serving(clerk_of(("connect", {})), authorize=authorize) as client:
        await client.post("/runs", json={"task": "Go"})
        for path in "/events?follow=false", "/state", "/timeline", "/actors", "/markdown":
            reply = await client.get(path)
            assert reply.is_success
            assert "made-up-password" not in reply.text
        assert (await client.get("/errors")).status_code == 403
        assert (await client.get("/errors", headers={"staff": "1"})).json() == [
            {"turn": 1, "actor": "clerk", "name": "connect", "error": "ConnectionError", "text": SECRET}
        ]

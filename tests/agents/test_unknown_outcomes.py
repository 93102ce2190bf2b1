"""The keys that the built-in tools send, and what a model hears of a call that gave no answer."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager

import pytest

from greenroom import wait_for
from greenroom.agents.tools import HttpTool
from greenroom.agents.tools.mcp import McpWorkbench, StdioServerParams
from greenroom.runtime import CancellationToken, LocalRuntime
from greenroom.state import open_store, workflow
from greenroom.teams import Conversation, RoundRobinGroupChat, TeamHost, replay
from support.chat import assistant, calls
from support.programs import free_port

pytestmark = pytest.mark.anyio

UNKNOWN = "Its outcome is unknown: it may have happened."
PAY = ("pay", {})


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def store():
    async with open_store(":memory:") as store:
        yield store


@asynccontextmanager
async def bank(*fates):
    """Gives its port, and the keys of each request. After the `fates`, it answers."""
    keys, left = [], iter(fates)

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        keys.append(re.findall(r"(?i)idempotency-key: (.*)\r", head.decode()))
        if (fate := next(left, "answer")) == "answer":
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\npaid")
        if fate != "hang up":
            await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], keys


def pay(port, **options):
    return HttpTool("pay", "127.0.0.1", port, {}, **{"timeout": 60, **options})


async def told(store, is_hosted, *replies, **options):
    """The results that the model gets in one turn, which a replay must give too."""

    def team():
        clerk = assistant("clerk", *replies, max_tool_iterations=len(replies), **options)
        return RoundRobinGroupChat([clerk], max_turns=1)

    if is_hosted:
        async with LocalRuntime(store=store) as runtime:
            host = await TeamHost.register(runtime, {"desk": team})
            await host.send("t", "Pay")
            await host.wait("t")
    else:
        async with Conversation(team(), store, "t") as chat:
            await chat.run(task="Pay")
    events = (await replay(team(), store, "t")).messages
    return [
        each.content for event in events if event.type == "ToolCallExecutionEvent" for each in event.content
    ]


hosted_or_not = pytest.mark.parametrize("is_hosted", [False, True])


@pytest.mark.slow
@hosted_or_not
@pytest.mark.parametrize(("fate", "timeout"), [("stay silent", 2), ("hang up", 60)])
async def test_a_model_that_asks_again_sends_the_same_key_until_it_succeeds(store, is_hosted, fate, timeout):
    async with bank(fate) as (port, keys):
        first, *others = await told(store, is_hosted, *[calls(PAY)] * 3, tools=[pay(port, timeout=timeout)])
    assert (first.endswith(UNKNOWN), first.count("unknown"), others) == (True, 1, ["paid", "paid"])
    assert len(keys[0]) == 1 and keys[0] == keys[1] != keys[2]


async def test_equal_calls_in_one_reply_never_share_a_key(store):
    async with bank("hang up") as (port, keys):
        await told(store, False, calls(PAY, PAY), calls(PAY, PAY), tools=[pay(port)])
    failed, beside, *again = (key for [key] in keys)
    assert failed != beside and again.count(failed) == 1 and beside not in again


async def test_a_key_in_the_users_headers_stands():
    async with bank() as (port, keys):
        await pay(port, headers={"idempotency-KEY": "mine"}).run_json({}, CancellationToken())
    assert keys == [["mine"]]


async def test_a_request_that_never_went_out_has_a_known_outcome(store):
    [result] = await told(store, False, calls(PAY), tools=[pay(free_port())])
    assert "ConnectError" in result and "unknown" not in result


@pytest.mark.parametrize(
    ("is_hosted", "text"), [(False, "secret"), (True, "The tool failed with TimeoutError")]
)
async def test_any_tools_timeout_is_an_unknown_outcome(store, is_hosted, text):
    async def pay() -> str:
        raise TimeoutError("secret")

    assert await told(store, is_hosted, calls(PAY), tools=[pay]) == [f"{text}. {UNKNOWN}"]


async def test_a_signal_that_did_not_come_is_no_unknown_outcome(store):
    @workflow
    async def pay() -> str:
        return await wait_for("go", timeout=0)

    assert await told(store, True, calls(PAY), tools=[pay]) == ["The tool failed with TimeoutError."]


MCP_SERVER = """
import json, sys
me = dict(name="s", version="1")
results = {
    "initialize": dict(protocolVersion="2025-11-25", capabilities=dict(tools={}), serverInfo=me),
    "tools/list": dict(tools=[dict(name="pay", inputSchema=dict(type="object"))]),
    "tools/call": dict(content=[dict(type="text", text="paid")]),
}
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        with open(sys.argv[1], "a") as keys:
            is_first = not keys.tell()
            print(request["params"]["_meta"]["greenroom/idempotency-key"], file=keys)
        if is_first and sys.argv[2] == "die":
            break
        if is_first:
            continue
    if "id" in request:
        result = results.get(request["method"])
        reply = dict(result=result) if result else dict(error=dict(code=-32601, message="No such method"))
        print(json.dumps(dict(jsonrpc="2.0", id=request["id"], **reply)), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "timeout"), [("stay silent", 3), ("die", 60)])
async def test_an_mcp_call_has_its_key_in_meta(store, tmp_path, fate, timeout):
    args = ["-c", MCP_SERVER, str(tmp_path / "keys"), fate]
    workbench = McpWorkbench(
        StdioServerParams(command=sys.executable, args=args, read_timeout_seconds=timeout)
    )
    try:
        first, *others = await told(store, True, *[calls(PAY)] * 3, workbench=workbench)
    finally:
        await workbench.stop()
    keys = (tmp_path / "keys").read_text().split()
    assert (first.endswith(UNKNOWN), others) == (True, ["paid", "paid"])
    assert keys[0] == keys[1] != keys[2]

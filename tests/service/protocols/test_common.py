"""What holds for every protocol."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from greenroom.service import create_app
from greenroom.state import Limit
from support.served import Server, hosting, read, teller, until
from support.till import mcp_client, paid, parrot, serving


def call(protocol, team, id, text="Hi", key="m"):
    """A request that streams, as the arguments of `post`."""
    if protocol == "ag-ui":
        body = {"threadId": id, "runId": "r", "messages": [{"id": key, "role": "user", "content": text}]}
        return {"url": f"/ag-ui/{team}", "json": body}
    if protocol == "a2a":
        message = {"messageId": key, "contextId": id, "role": "ROLE_USER", "parts": [{"text": text}]}
        body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
        return {"url": f"/a2a/{team}", "json": body, "headers": {"A2A-Version": "1.0"}}
    body = {"model": team, "stream": True, "messages": [{"role": "user", "content": text}]}
    return {"url": "/v1/chat/completions", "json": body, "headers": {"X-Conversation-Id": id}}


def approval(protocol, id, ask, asked):
    """The yes to `ask`, where `asked` is the reply that put it."""
    request = call(protocol, "till", id, "yes", "answer")
    body = request["json"]
    if protocol == "ag-ui":
        body["messages"] = []
        body["resume"] = [{"interruptId": ask, "status": "resolved", "payload": {"approved": True}}]
    elif protocol == "a2a":
        body["params"]["message"]["taskId"] = re.search(r'"id": ?"(\w+:\w+)"', asked)[1]
    else:
        earlier = [{"role": "user", "content": "Refund 7"}, {"role": "assistant", "content": f"(ask {ask})"}]
        body["messages"][:0] = earlier
    return request


def from_both(workers, request):
    """The replies to six copies at once."""
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda worker: worker.post(**request).text, workers * 3))


PROTOCOLS = ["ag-ui", "a2a", "openai"]
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@each_protocol
def test_copies_of_a_request_at_two_workers_act_once(protocol, location):
    with serving(protocol, store=location) as (one, _), serving(protocol, store=location) as (other, _):
        replies = from_both([one, other], call(protocol, "till", "c", "Refund 7"))
        [ask] = one.summary("c")["waiting"]
        assert all(ask["id"] in reply for reply in replies), replies
        replies = from_both([one, other], approval(protocol, "c", ask["id"], replies[0]))
        assert all("refunded 7" in reply for reply in replies), replies
        assert (paid(), one.settled("c")["turns"]) == ([7], 1)

        assert "PermissionError" in one.post(**call(protocol, "fragile", "f")).text
        Path("mended").touch()
        replies = from_both([one, other], call(protocol, "fragile", "f", "Again", "m2"))
        assert all("Mended." in reply for reply in replies), replies
        assert one.settled("f")["turns"] == 1


@each_protocol
def test_a_cancel_at_another_worker_ends_the_stream(protocol):
    with serving(protocol) as (one, _), serving(protocol) as (other, _):
        with one.stream("POST", **call(protocol, "teller", "c")) as reply:
            until(lambda: read("story.calls"))
            other.post("/conversations/c/cancel").raise_for_status()
            assert "cancel" in reply.read().decode().lower()
        assert one.summary("c")["status"] == "idle"


@each_protocol
def test_a_client_that_went_away_gets_the_reply_when_it_asks_again(protocol):
    with serving(protocol) as (client, _):
        with client.stream("POST", **call(protocol, "teller", "c")):
            until(lambda: read("story.calls"))
        Path("story").touch()
        Path("ending").touch()
        client.settled("c")
        assert "Once upon a time" in client.post(**call(protocol, "teller", "c")).text
        assert read("story.calls") == "."


def test_a_shutdown_ends_each_reply_in_an_error():
    options = [word for name in [*PROTOCOLS, "mcp"] for word in ("--protocol", name)]
    requests = [call(name, "teller", name) for name in PROTOCOLS]
    requests.append(call("openai", "teller", "whole"))
    requests[-1]["json"]["stream"] = False

    async def call_tool(url):
        async with mcp_client(url) as client:
            return await client.call_tool("teller", {"task": "Hi"})

    with Server("support.served:teller", *options) as server, ThreadPoolExecutor(5) as pool:
        result = pool.submit(anyio.run, call_tool, server.url)
        replies = pool.map(lambda request: server.client.post(**request), requests)
        until(lambda: read("story.calls") == ".....")
        server.process.terminate()
        for reply in replies:
            assert "send the request again" in reply.text.strip().splitlines()[-1]
        assert re.search("call again.*\nConversation: mcp-", result.result().content[0].text)
        assert "Traceback" not in server.log


@each_protocol
def test_the_task_of_an_agent_that_is_a_tool_is_not_shown_as_a_reply(protocol):
    with serving(protocol) as (client, _):
        for _ in "live", "read back":
            text = client.post(**call(protocol, "boss", "c")).text
            assert "Found it" in text and not re.search('": ?"Look', text)  # which a call's arguments escape


@each_protocol
def test_bad_input_is_refused_by_its_cause_and_leaves_nothing(protocol):
    with serving(protocol) as (client, _):
        good = call(protocol, "parrot", "c")

        def post(content):
            return client.post(good["url"], content=content, headers=good.get("headers")).text

        for body in b"", b"\xff", b"[" * 10_000, json.dumps(call(protocol, "parrot", "c", "\ud800")["json"]):
            assert "not valid JSON" in post(body)
        assert "30,000 JSON values" in post(json.dumps({**good["json"], "more": [0] * 30_000}))
        assert "limit of 1048576 bytes" in post(iter([b" " * 600_000] * 2))
        assert "message is empty" in client.post(**call(protocol, "parrot", "c", " ")).text
        assert "1 to 200" in client.post(**call(protocol, "parrot", "c" * 201)).text
        assert client.get("/conversations").json()["conversations"] == []

        client.post(**good)
        assert "belongs to the team" in client.post(**call(protocol, "till", "c", "Refund 7", "m2")).text


@each_protocol
def test_the_token_and_the_limits_apply(protocol):
    with serving(protocol, {"runs": 1, "readers": 1, "body_bytes": 1000}, token="key") as (client, _):
        assert client.post(**call(protocol, "parrot", "a")).status_code == 401
        client.headers["Authorization"] = "Bearer key"
        assert client.post(**call(protocol, "nobody", "a")).status_code == 404
        assert client.post(**call(protocol, "parrot", "a", "x" * 1000)).status_code == 413
        with client.stream("POST", **call(protocol, "teller", "story")):
            until(lambda: read("story.calls"))
            refused = client.post(**call(protocol, "parrot", "a"))
            assert refused.status_code == 429 and "event streams" in refused.text
        until(lambda: "limit of 1 runs" in client.post(**call(protocol, "parrot", "a")).text)
        assert client.get("/conversations/a").status_code == 404
        Path("story").touch()
        Path("ending").touch()
        assert client.settled("story")["turns"] == 1  # though its client has gone


@each_protocol
def test_a_yes_after_its_ask_has_expired_pays_nothing(protocol):
    with serving(protocol, approval_timeout=1) as (client, _):
        asked = client.post(**call(protocol, "till", "c", "Refund 7")).text
        until(lambda: client.summary("c")["status"] == "idle")
        ask = re.search(r'(?:\(ask |"messageId": ?"|"interrupts":\[{"id":")(\w{32})', asked)[1]
        late = client.post(**approval(protocol, "c", ask, asked)).text
        assert re.search("has expired|not waiting for input|settled already", late)
    assert paid() == []


def test_a_mounted_app_names_its_own_address_and_can_serve_another_origin():
    service = create_app({"parrot": parrot}, store="runs.db", token="key", protocols=PROTOCOLS)
    service.add_middleware(CORSMiddleware, ["http://localhost:3000"], ["POST"], ["Authorization"])
    app = FastAPI(lifespan=service.lifespan)
    app.mount("/agents", service)
    with hosting(app) as client:
        client.base_url, client.headers["Origin"] = f"{client.base_url}/agents/", "http://localhost:3000"
        assert client.options("/ag-ui/parrot", headers={"Access-Control-Request-Method": "POST"}).is_success
        client.headers["Authorization"] = "Bearer key"
        reply = client.post(**call("ag-ui", "parrot", "c"))
        assert "RUN_FINISHED" in reply.text and "Access-Control-Allow-Origin" in reply.headers
        card = client.get("/a2a/parrot/.well-known/agent-card.json").json()
        assert card["supportedInterfaces"][0]["url"] == f"{client.base_url}a2a/parrot"


def test_a_wrong_choice_of_protocols_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="Choose from ag-ui, a2a, openai, mcp"):
        create_app({"parrot": parrot}, store="runs.db", protocols=["agui"])
    with pytest.raises(ValueError, match="needs a team"):
        create_app(store="runs.db", protocols=["a2a"])
    monkeypatch.delitem(sys.modules, "greenroom.service.protocols._ag_ui", raising=False)
    monkeypatch.setitem(sys.modules, "ag_ui", None)
    with pytest.raises(ImportError, match="'ag-ui' extra"):
        create_app({"parrot": parrot}, store="runs.db", protocols=["ag-ui"])


@pytest.mark.parametrize("protocol", ["openai", "a2a", "ag-ui"])
def test_a_request_waits_for_its_owners_share_of_the_run_limit(protocol):
    limit = Limit("runs", concurrent=1)
    with serving(protocol, teams=[teller], run_limit=limit) as (client, _), ThreadPoolExecutor() as pool:
        client.start("busy", "teller").raise_for_status()
        replies = {id: pool.submit(client.post, **call(protocol, "parrot", id, "Crackers")) for id in "ab"}
        for id in replies:
            until(lambda id=id: client.get(f"/conversations/{id}").json().get("queued"))
        [task] = client.get("/conversations/b/timeline").json()["queued"]
        client.post(f"/conversations/b/queue/{task['id']}/remove").raise_for_status()
        assert "removed before it started" in replies["b"].result().text
        client.post("/conversations/busy/cancel").raise_for_status()
        assert "Crackers" in replies["a"].result().raise_for_status().text
        assert client.settled("a")["turns"] == 1

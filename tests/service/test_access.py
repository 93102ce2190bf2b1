"""Who gets in, how much is taken on, and the service inside a host."""

import socket
from pathlib import Path

import httpx2
import pytest
from fastapi import FastAPI, HTTPException

from greenroom.service import Limits, create_app
from greenroom.state import open_store
from greenroom.teams import Conversation
from support.served import TEAMS, Client, hosting, read, until


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Authorization": "Bearer x"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
    ids=str,
)
def test_another_site_cannot_drive_a_loopback_server(client, headers):
    client.finish("t", "careful")
    assert client.post("/conversations/t/cancel", headers=headers).status_code == 403
    assert client.get("/conversations/t", headers=headers).status_code == 403
    assert client.summary("t")["status"] == "waiting"
    assert client.post("/conversations/t/cancel", headers={"Origin": str(client.base_url)}).status_code == 200


def test_a_form_cannot_start_a_run(client):
    body, form = b'{"team": "echo", "task": "x"}', {"Content-Type": "text/plain"}
    assert client.post("/conversations/t/runs", content=body, headers=form).status_code == 422


def test_the_token_guards_all_but_the_page_and_health(monkeypatch):
    monkeypatch.setenv("GREENROOM_TOKEN", "sesame")
    with hosting(create_app(TEAMS, store="runs.db")) as client:
        for path in ("/", "/static/main.js", "/health", "/ready"):
            assert (
                "default-src 'none'" in client.get(path).raise_for_status().headers["content-security-policy"]
            )
        for path in ("/conversations", "/conversations/t/events", "/teams", "/openapi.json"):
            assert client.get(path).status_code == 401
            assert client.get(path, headers={"Authorization": "Bearer sésame".encode()}).status_code == 401
        assert client.start("t", "echo").status_code == 401
        client.headers.update({"Authorization": "Bearer sesame", "Host": "agents.example"})
        assert client.finish("t", "echo")["status"] == "idle"
    with pytest.raises(ValueError, match="token"):
        create_app(TEAMS, store="runs.db", token="")


def test_bodies_runs_and_readers_are_limited():
    limits = Limits(body_bytes=100, runs=1, readers=1, shutdown_seconds=0.1)
    with hosting(create_app(TEAMS, store="runs.db", limits=limits)) as client:
        chunked = client.post("/conversations/t/runs", content=iter([b" " * 60] * 2))
        for reply in (client.start("t", "echo", "x" * 100), chunked):
            assert reply.status_code == 413
            assert reply.json() == {"detail": "The body is larger than the limit of 100 bytes"}
        client.start("first", "gated")
        refused = client.start("second", "echo")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        with client.events("first"):
            assert client.get("/conversations/first/events").status_code == 429
        client.post("/conversations/first/cancel")
        until(lambda: client.start("second", "echo").status_code == 202)
        until(lambda: client.get("/conversations/first/events?follow=false").status_code == 200)


def test_a_stalled_reader_holds_up_no_run_and_is_cut_off():
    limits = Limits(readers=1, stall_seconds=0.5)
    with hosting(create_app(TEAMS, store="runs.db", limits=limits)) as client, socket.socket() as stalled:
        client.finish("t", "echo")
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", client.base_url.port))
        stalled.sendall(b"GET /conversations/t/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert stalled.recv(12) == b"HTTP/1.1 200"
        for _ in range(5):
            assert client.finish("t", "echo", "x" * 1_000_000)["status"] == "idle"
        until(lambda: client.get("/conversations/t/events?follow=false").status_code == 200)


def test_a_viewer_changes_nothing(client):
    client.finish("t", "careful")
    with hosting(create_app(store="runs.db")) as viewer:
        assert viewer.messages("t") == client.messages("t")
        assert viewer.start("u").status_code == viewer.delete("/conversations/t").status_code == 403
        assert viewer.post("/conversations/t/cancel").status_code == 403
        with viewer.events("t") as events:
            client.post("/conversations/t/cancel")
            assert any(kind == "status" and data["reason"] == "Cancelled" for kind, _, data in events)


def test_a_mount_with_no_lifespan_runs_and_resumes():
    def host():
        app = FastAPI()
        app.mount("/agents", create_app(TEAMS, store="runs.db"))
        return hosting(app)

    with host() as root, Client(f"{root.base_url}/agents") as client:
        assert "<title>" in client.get("/").text
        client.start("t", "gated")
        until(lambda: read("look_up.calls"))
    Path("look_up").touch()
    Path("refund").touch()
    with host() as root, Client(f"{root.base_url}/agents") as client:
        assert client.settled("t")["reason"] == "Text 'CLOSED' mentioned"


async def test_a_run_that_a_program_leaves_while_the_service_is_up_is_carried_on():
    app = create_app({"plain": TEAMS["plain"]}, store="runs.db")
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.lifespan(), client, open_store("runs.db") as store:
        async with Conversation(TEAMS["plain"](), store, "t", label="desk.py:plain") as chat:
            async for _ in chat.run_stream(task="Go"):
                chat.suspend()
            assert chat.status == "running"
        assert "CLOSED" in (await client.get("/conversations/t/events?follow=false")).text
        assert (await store.overview("t")).status == "idle"


async def test_it_runs_on_either_event_loop():
    app = create_app({"plain": TEAMS["plain"]}, store="runs.db")
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.lifespan(), client:
        assert (await client.post("/conversations/t/runs", json={"task": "Go"})).status_code == 202
        assert "CLOSED" in (await client.get("/conversations/t/events?follow=false")).text
    async with open_store("runs.db") as store:
        assert not await store.is_open("t")


def owns(request, conversation):
    tenant = {"Bearer key-a": "acme.", "Bearer key-g": "globex."}.get(request.headers.get("authorization"))
    if tenant is None:
        raise HTTPException(401)
    return conversation.startswith(tenant)


def test_with_authorize_tenants_see_only_their_own():
    app = FastAPI()
    app.mount(
        "/agents", service := create_app({"support": TEAMS["careful"]}, store="runs.db", authorize=owns)
    )
    app.router.lifespan_context = service.lifespan
    with hosting(app) as root:
        url = f"{root.base_url}/agents"
        with (
            Client(url, headers={"Authorization": "Bearer key-a"}) as acme,
            Client(url, headers={"Authorization": "Bearer key-g"}) as globex,
        ):
            [ask] = acme.finish("acme.7", "support")["waiting"]
            assert root.get("/agents/conversations/acme.7").status_code == 401
            tries = [globex.start("acme.7"), globex.answer("acme.7", ask, True)]
            for path in ("", "/events", "/state", "/actors", "/markdown"):
                tries.append(globex.get(f"/conversations/acme.7{path}"))
            for path in ("cancel", "replay"):
                tries.append(globex.post(f"/conversations/acme.7/{path}"))
            tries.append(globex.post("/conversations/acme.7/fork", json={"to": "globex.copy"}))
            tries.append(globex.delete("/conversations/acme.7"))
            assert {reply.status_code for reply in tries} == {404}
            assert acme.post("/conversations/acme.7/fork", json={"to": "globex.1"}).status_code == 403
            assert globex.get("/conversations?limit=1").json() == {"conversations": [], "next": None}
            assert len(acme.get("/conversations").json()["conversations"]) == 1
            acme.answer("acme.7", ask, True)
            assert [ask["kind"] for ask in acme.settled("acme.7")["waiting"]] == ["input"]

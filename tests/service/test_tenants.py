"""Owners, contexts, pictures and awkward ids, over HTTP."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import quote

import anyio
import pytest

from greenroom.agents import AssistantAgent
from greenroom.service import ANY_OWNER, create_app
from greenroom.state import Store, current_context, open_store
from greenroom.teams import RoundRobinGroupChat, TeamHost
from support.desk import RuleModel
from support.served import TEAMS, Client, hosting

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def owner(request):
    name = request.headers.get("x-tenant")
    return ANY_OWNER if name == "operator" else name


@pytest.fixture
def client():
    options = {"owner": owner, "context": lambda request: {"via": request.url.path}, "user": owner}
    with hosting(create_app(TEAMS, store="runs.db", **options)) as root:
        clients = {}
        yield lambda name: clients.setdefault(
            name, Client(root.base_url, headers={"x-tenant": name} if name else {})
        )
        for each in clients.values():
            each.close()


def listed(client, **params):
    return [each["id"] for each in client.get("/conversations", params=params).json()["conversations"]]


def test_a_request_reaches_only_its_owners_conversations(client):
    acme, globex, nobody, operator = map(client, ["acme", "globex", None, "operator"])
    for id in "a2", "a1":
        acme.finish(id, "echo")
    globex.finish("g1", "echo")
    nobody.finish("n1", "echo")
    assert acme.post("/conversations/a2/fork", json={"to": "a3"}).json()["owner"] == "acme"
    assert list(map(listed, [acme, globex, nobody])) == [["a1", "a2", "a3"], ["g1"], ["n1"]]
    assert listed(globex, owner="acme") == []
    first = operator.get("/conversations?owner=acme&order=newest&limit=2").json()
    assert [(each["id"], each["parent"]) for each in first["conversations"]] == [("a3", "a2"), ("a1", None)]
    assert listed(operator, owner="acme", order="newest", after=first["next"]) == ["a2"]
    for stranger in globex, nobody:
        tries = [
            stranger.start("a1"),
            stranger.get("/conversations/a1"),
            stranger.delete("/conversations/a1"),
        ]
        assert [each.status_code for each in tries] == [404] * 3
        assert stranger.delete("/conversations?owner=acme").status_code == 403
    assert acme.delete("/conversations/a2?forks=true").status_code == 204
    assert listed(operator) == ["a1", "g1", "n1"]


@pytest.mark.parametrize("stranger", ["globex", None])
@pytest.mark.parametrize(
    ("method", "path", "body", "slow"),
    [
        ("GET", "/events?follow=false", None, "authorize"),
        ("DELETE", "", None, "authorize"),
        ("POST", "/runs", {}, "authorize"),
        ("POST", "/runs", {"task": "Hi", "team": "echo"}, "context"),
    ],
)
def test_a_conversation_that_is_made_during_a_strangers_request_is_out_of_its_reach(
    stranger, method, path, body, slow
):
    has_asked, is_made = Event(), Event()

    def pausing(name, result):
        async def call(request, *_):
            if name == slow and owner(request) != "acme":
                has_asked.set()
                await anyio.to_thread.run_sync(is_made.wait)
            return result

        return call

    options = {"authorize": pausing("authorize", True), "context": pausing("context", {})}
    with (
        hosting(create_app(TEAMS, store="runs.db", owner=owner, **options)) as root,
        Client(root.base_url, headers={"x-tenant": "acme"}) as acme,
        ThreadPoolExecutor() as pool,
    ):
        headers = {"x-tenant": stranger} if stranger else {}
        late = pool.submit(root.request, method, f"/conversations/t{path}", json=body, headers=headers)
        has_asked.wait()
        acme.finish("t", "echo")
        is_made.set()
        assert late.result().status_code == (409 if slow == "context" else 404)
        assert acme.settled("t")["turns"] == 1


@pytest.mark.parametrize(
    ("holder", "action", "method", "path", "body"),
    [
        (TeamHost, "carry_on", "POST", "/runs", {}),
        (TeamHost, "signal", "POST", "/signals/go", {}),
        (TeamHost, "cancel", "POST", "/cancel", {}),
        (Store, "delete", "DELETE", "", None),
        (Store, "label", "POST", "/labels", {"plan": "free"}),
        (Store, "fork", "POST", "/fork", {"to": "copy"}),
    ],
)
def test_an_action_misses_a_conversation_that_took_the_id_after_the_check_of_its_owner(
    client, monkeypatch, holder, action, method, path, body
):
    async def late(*args, **options):
        monkeypatch.setattr(holder, action, act)
        async with open_store("runs.db") as store:
            await store.delete("t")
            await store.fork("a", to="t")
        return await act(*args, **options)

    acme, globex, act = client("acme"), client("globex"), getattr(holder, action)
    acme.finish("a", "echo")
    globex.finish("t", "echo")
    monkeypatch.setattr(holder, action, late)
    reply = globex.request(method, f"/conversations/t{path}", json=body)
    assert reply.status_code == (204 if action == "delete" else 404)  # its own is gone either way
    assert getattr(holder, action) is act and listed(acme) == ["a", "t"]
    assert acme.get("/conversations/t/labels").json() == {}
    assert acme.settled("t")["turns"] == 1


async def test_the_first_request_gives_the_context_and_the_app_says_who_approved(client, anyio_backend):
    acme = client("acme")
    [ask] = acme.finish("t", "careful")["waiting"]
    path = f"/conversations/t/answers/{ask['id']}"
    assert acme.post(path, json={"answer": True, "arguments": {"oder": 7}}).status_code == 422
    assert acme.post(path, json={"answer": False, "reason": "Too late", "by": "forged"}).status_code == 202
    acme.settled("t")
    async with open_store("runs.db") as store:
        recording = await store.read("t")
    assert recording.context == {"via": "/conversations/t/runs"}
    assert (recording.answers[0].answer.by, recording.answers[0].answer.reason) == ("acme", "Too late")


def test_each_task_runs_with_the_context_of_its_own_request():
    def team(context):
        model = RuleModel(lambda _: f"built for {context['user']}, run for {current_context()['user']}")
        return RoundRobinGroupChat([AssistantAgent("clerk", model)], max_turns=1)

    users = ["ann", "bob", "ann"]
    app = create_app(
        {"desk": team}, store="runs.db", context=lambda request: {"user": request.headers["x-user"]}
    )
    with hosting(app) as client:
        for user in users:
            client.headers["x-user"] = user
            client.finish("t", "desk")
        said = [each["content"] for each in client.messages("t") if each["source"] == "clerk"]
    assert said == [f"built for {user}, run for {user}" for user in users]


@pytest.mark.parametrize("id", ["a/events", "a/runs", "a/answers/x", "/state", "50%2F50/fork", "é/cancel"])
def test_no_id_is_misread_as_a_route(client, id):
    acme, encoded = client("acme"), quote(id, safe="")
    assert acme.finish(encoded, "echo", "Hello")["id"] == id
    assert [each["content"] for each in acme.messages(encoded)] == ["Hello", "Hello"]
    assert acme.delete(f"/conversations/{encoded}").status_code == 204


def test_a_task_holds_a_picture(client):
    acme = client("acme")
    refused = acme.start("t", "echo", ["Look", {"image": "not a picture"}])
    assert (refused.status_code, listed(acme)) == (422, [])
    assert acme.start("t", "echo", ["Look", {"image": PIXEL}]).status_code == 202
    assert acme.messages("t")[0]["type"] == "MultiModalMessage"

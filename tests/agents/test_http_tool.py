"""HttpTool, against a server on loopback."""

import json
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from greenroom.agents.tools import HttpTool, StaticWorkbench
from greenroom.runtime import CancellationToken
from greenroom.state import ConfigError, open_store
from greenroom.teams import Conversation, RoundRobinGroupChat, replay
from support.chat import assistant, calls, token_error
from support.programs import free_port
from support.site import Site, redirect, silence

SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string"},
        "note": {"type": ["string", "null"]},
        "count": {"type": "integer"},
        "rush": {"type": "boolean", "default": False},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["id"],
}


def echo(request):
    body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
    seen = {"method": request.command, "target": request.path, "headers": dict(request.headers)}
    request.answer(200, {}, json.dumps(seen | {"body": json.loads(body or "null")}).encode())


class Pages(dict):
    def get(self, path, default):
        return super().get(path, echo)


@pytest.fixture
def site():
    with Site("127.0.0.1") as site:
        site.pages = Pages()
        yield site


@pytest.fixture
def make(site):
    usual = {"host": "127.0.0.1", "port": site.server_port, "json_schema": SCHEMA, "timeout": 60}
    return lambda **options: HttpTool(
        "orders", **usual | {"path": "/o/{id}", "return_type": "json"} | options
    )


async def call(tool, **arguments):
    return await tool.run_json(arguments, CancellationToken())


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH"])
async def test_the_body_has_what_was_given_and_the_defaults(make, method):
    seen = await call(make(method=method), id="7", note=None, tags=["a"], unknown=1)
    assert (seen["method"], seen["target"]) == (method, "/o/7")
    assert seen["body"] == {"note": None, "tags": ["a"], "rush": False}


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_the_query_has_them_but_for_nulls(make, method):
    seen = await call(make(method=method), id="7", note=None, count=0, tags=["a", "b"])
    assert (seen["method"], seen["body"]) == (method, None)
    assert seen["target"] == "/o/7?count=0&tags=a&tags=b&rush=false"


@pytest.mark.parametrize(
    "text", ["a/b", "a?x=1&y#z", "50%2F", "{note}", "a b+c", "a\r\nX-Note: b", "Köln", "..."]
)
async def test_an_argument_stays_text(make, text):
    seen = await call(make(method="GET", headers={"X-Id": "{id}"}), id=text, note=text)
    target = urlsplit(seen["target"])
    assert [unquote(part) for part in target.path.split("/")] == ["", "o", text]
    assert parse_qs(target.query) == {"note": [text], "rush": ["false"]}
    assert seen["headers"]["X-Id"] == "{id}" and "X-Note" not in seen["headers"]


@pytest.mark.parametrize("text", ["", ".", "..", "../x", "x\\..\\y"])
async def test_an_argument_that_would_name_another_route_is_refused(make, site, text):
    with pytest.raises(ValueError, match="id goes in the path"):
        await call(make(), id=text)
    assert site.connections == 0


@pytest.mark.parametrize(
    ("page", "error"),
    [
        (lambda request: request.answer(404, {}, b"No such order"), "HTTP 404 Not Found: No such order"),
        (lambda request: request.answer(500, {}, b"x" * 2500), "x [500 more characters]"),
        (lambda request: request.answer(200, {}, b"x" * 3001), "over the limit of 3,000 bytes"),
        (lambda request: request.answer(200, {"Content-Length": "9"}, b"{}"), "failed: RemoteProtocolError"),
        (redirect("/o/8"), "HTTP 302"),
        ("<p>Hello", "succeeded, but its reply is not JSON: <p>Hello"),
    ],
)
async def test_a_bad_reply_is_an_error_result(make, site, page, error):
    site.pages["/o/7"] = page
    tool = make(method="GET", max_response_size=3000)
    result = await StaticWorkbench([tool]).call_tool("orders", {"id": "7"})
    assert result.is_error and error in result.to_text() and len(site.requests) == 1


async def test_text_is_decoded_as_the_server_says_and_no_content_is_none(make, site):
    site.pages["/o/7"] = lambda r: r.answer(200, {"Content-Type": "text/plain; charset=latin-1"}, b"K\xf6ln")
    site.pages["/o/8"] = lambda r: r.answer(204, {})
    assert await call(make(method="GET", return_type="text"), id="7") == "Köln"
    assert await call(make(method="DELETE"), id="8") is None


async def test_a_silent_or_absent_server_is_named(make, site):
    site.pages["/o/7"] = silence
    with pytest.raises(TimeoutError, match=f"{site.url} did not answer within 0.05 seconds"):
        await call(make(timeout=0.05), id="7")
    with pytest.raises(ConnectionError, match=r"request to http://127\.0\.0\.1:\d+ failed"):
        await call(make(port=free_port()), id="7")


async def test_cancelling_ends_the_request(make, site):
    token = CancellationToken()
    site.pages["/o/7"] = lambda request: (
        token.cancel(),
        silence(request),
    )
    with pytest.raises(token_error()):
        await make().run_json({"id": "7"}, token)


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ({"host": "me:made-up@127.0.0.1"}, "host must be a bare name"),
        ({"host": "127.0.0.1:80"}, "host must be a bare name"),
        ({"port": 0}, "port must be"),
        ({"path": "o"}, "path must start with /"),
        ({"path": "/o?key=made-up"}, "hold no ?"),
        ({"path": "/{who}"}, "{who}, which is not a property"),
        ({"method": "get"}, "method must be one of"),
        ({"headers": {"Authorization": "made-up\n"}}, "'Authorization' needs"),
    ],
)
def test_a_bad_setting_is_refused_without_showing_a_secret(make, setting, error):
    with pytest.raises(ValueError) as refusal:
        make(**setting)
    assert error in str(refusal.value) and "made-up" not in str(refusal.value)


async def test_a_dump_masks_secret_headers_and_needs_trust(make):
    tool = make(headers={"Authorization": "Bearer made-up", "Accept-Language": "de"})
    assert (await call(tool, id="7"))["headers"]["Authorization"] == "Bearer made-up"
    text = tool.dump_component().model_dump_json()
    assert "made-up" not in text
    with pytest.raises(ConfigError, match="HttpTool sends requests"):
        HttpTool.load_component(json.loads(text))
    with pytest.warns(UserWarning, match="Authorization: this secret is masked"):
        loaded = HttpTool.load_component(json.loads(text), trusted=True)
    headers = (await call(loaded, id="7"))["headers"]
    assert loaded.schema["parameters"] == SCHEMA
    assert headers["Accept-Language"] == "de" and "Authorization" not in headers


async def test_a_replay_makes_no_request(make, site, tmp_path):
    def team():
        return RoundRobinGroupChat(
            [assistant("a", calls(("orders", {"id": "7"})), tools=[make()])], max_turns=1
        )

    async with open_store(tmp_path / "runs.db") as store, Conversation(team(), store, "chat") as chat:
        assert "/o/7" in (await chat.run(task="Order.")).messages[-1].content
    async with open_store(tmp_path / "runs.db") as store:
        await replay(team(), store, "chat")
    assert site.requests == ["/o/7"]

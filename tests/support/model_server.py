"""A scripted model server on loopback, which checks every request as a strict real one would.

It speaks Chat Completions, Responses, Anthropic's Messages and Ollama's chat, by the request's path.

    with ModelServer(calls(("add", {"a": 1, "b": 2})), "It is 3.") as server:
        client = server.client()

A scripted reply is text, a message such as `calls(...)` makes, a `Raw` response, or a function from the
request's body to one of those. Text and messages are streamed when the request asks for it. A
message with `cut` ends at the token limit.
"""

import itertools
import json
import re
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic import ConfigDict, TypeAdapter

from greenroom.agents.models import OpenAIChatCompletionClient

from . import model_protocols

DONE = b"data: [DONE]\n\n"
HANG = object()  # in a stream: send nothing more, until the client hangs up
DROP = object()  # in a stream: break the connection
USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_call_ids = itertools.count(1)
_one_check = threading.Lock()  # pydantic panics if an adapter that two threads built is dropped mid-check


@dataclass
class Raw:
    """A response as given. A list is a stream of JSON events, bytes, `HANG` and `DROP`."""

    body: object
    status: int = 200


def error(status, message, code=None):
    return Raw({"error": {"message": message, "code": code}}, status)


def calls(*pairs, content=None):
    """A message that calls each (name, arguments)."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in pairs]
    wire = [{"id": f"call_{next(_call_ids)}", "type": "function", "function": f} for f in functions]
    return {"content": content, "tool_calls": wire}


def chunk(delta, finish=None, **extra):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **extra}


class ModelServer:
    """`requests`, `paths` and `headers` record what came. `allow` names fields that OpenAI itself lacks.

    An invalid or unscripted request gets a 400, and fails the `with` block as it ends.
    """

    def __init__(self, *replies, allow=()):
        self.replies = deque(replies)
        self.requests, self.paths, self.headers, self.problems = [], [], [], []
        self.connections = 0
        self.capabilities, self.described = ["completion", "vision"], []  # for Ollama's `/api/show`
        self.hanging, self.hung_up = threading.Event(), threading.Event()
        self._allow = set(allow)

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        assert not self.problems, self.problems

    def client(self, kind=OpenAIChatCompletionClient, **options):
        if kind.__name__.startswith("Anthropic"):
            import anthropic  # noqa: F401 - here, and not in the client's thread, `--quick` can skip the test

        addresses = {"Anthr": {"base_url": self.origin}, "Ollam": {"host": self.origin}}
        address = addresses.get(kind.__name__[:5], {"base_url": self.url})
        return kind(**{"model": "scripted", **address, "api_key": "test-key", "max_retries": 0, **options})

    def answer(self, path, headers, body):
        if path == "/api/show":
            self.described.append(body["model"])
            return Raw({"capabilities": self.capabilities}) if self.capabilities else error(404, "Not found")
        self.requests.append(body)
        self.paths.append(path)
        self.headers.append(headers)
        try:
            assert headers["content-type"] == "application/json"
            check, write = _PROTOCOLS.get(
                path.partition("?")[0].rpartition("/")[2], (_check_chat, _completion)
            )
            check(_without(body, self._allow))
            assert self.replies, "the script has no reply left"
        except (AssertionError, ValueError) as problem:
            self.problems.append(problem)
            return error(400, "invalid request")
        reply = self.replies.popleft()
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, Raw):
            return reply
        return Raw(write({"content": reply} if isinstance(reply, str) else reply, body))


def _completion(message, body):
    message = dict(message)
    finish = "length" if message.pop("cut", False) else "tool_calls" if message.get("tool_calls") else "stop"
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        return {"choices": [choice], "usage": USAGE}
    deltas = [{name: value for name, value in message.items() if name not in ("content", "tool_calls")}]
    deltas += [{"content": word} for word in re.findall(r"\S+\s*|\s+", message.get("content") or "")]
    deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", ()))]
    usage = [{"choices": [], "usage": USAGE}] if body.get("stream_options", {}).get("include_usage") else []
    return [*map(chunk, deltas), chunk({}, finish), *usage, DONE]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.script.connections += 1
        try:
            super().handle()
        except ConnectionError:
            self.server.script.hung_up.set()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = self.server.script.answer(self.path, self.headers, body)
        self.send_response(reply.status)
        lines = self.path == "/api/chat"
        stream_type = "application/x-ndjson" if lines else "text/event-stream"
        self.send_header("content-type", stream_type if isinstance(reply.body, list) else "application/json")
        self.send_header("transfer-encoding", "chunked")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        if not isinstance(reply.body, list):
            self.send(reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode())
        else:
            for event in reply.body:
                if event is HANG:
                    self.server.script.hanging.set()
                    self.rfile.read(1)
                if event is HANG or event is DROP:
                    raise ConnectionAbortedError
                form = "{}\n" if lines else "data: {}\n\n"
                self.send(event if isinstance(event, bytes) else form.format(json.dumps(event)).encode())
        self.send(b"")

    def send(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *args):
        pass


@cache
def _adapter(api):
    from openai.types.chat.completion_create_params import CompletionCreateParams
    from openai.types.responses.response_create_params import ResponseCreateParams

    if api == "messages":
        from anthropic.types.message_create_params import MessageCreateParams

        return TypeAdapter(
            MessageCreateParams, config=ConfigDict(extra="forbid", arbitrary_types_allowed=True)
        )
    params = CompletionCreateParams if api == "chat" else ResponseCreateParams
    return TypeAdapter(params, config=ConfigDict(extra="forbid"))


def _exhaust(value):
    """The SDK types its lists as Iterable, which pydantic checks only as they are read."""
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _exhaust(item)


def _without(value, names):
    if isinstance(value, dict):
        return {name: _without(item, names) for name, item in value.items() if name not in names}
    return [_without(item, names) for item in value] if isinstance(value, list) else value


def _check_common(api, body, tool_names):
    with _one_check:
        _exhaust(_adapter(api).validate_python(body))
    assert all(map(_NAME.fullmatch, tool_names)), f"bad tool name in {tool_names}"
    assert len(set(tool_names)) == len(tool_names), f"repeated tool name in {tool_names}"
    assert tool_names or not body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}, "no tools"
    assert body.get("stream") or "stream_options" not in body, "stream_options without a stream"


def _check_chat(body):
    _check_common("chat", body, [tool["function"]["name"] for tool in body.get("tools", ())])
    assert body["messages"], "no messages"
    waiting = []
    for message in body["messages"]:
        assert _NAME.fullmatch(message.get("name", "none")), f"bad name in {message}"
        if message["role"] == "tool":
            assert message["tool_call_id"] in waiting, f"no call for {message}"
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting, f"no result for {waiting}"
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        assert len(set(waiting)) == len(waiting), f"repeated call id in {waiting}"
        assert waiting or message.get("content") is not None, f"no content in {message}"
    assert not waiting, f"no result for {waiting}"


def _check_responses(body):
    _check_common("responses", body, [tool["name"] for tool in body.get("tools", ())])
    waiting = []
    for item in body["input"]:
        if item.get("type") == "function_call":
            waiting.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            assert item["call_id"] in waiting, f"no call for {item}"
            waiting.remove(item["call_id"])
    assert not waiting, f"no result for {waiting}"


def _check_messages(body):
    _check_common("messages", body, [tool["name"] for tool in body.get("tools", ())])
    last = body["messages"][-1]
    is_paused = any(block["type"] == "server_tool_use" for block in last["content"])
    assert last["role"] == "user" or is_paused, "prefill"
    _check_server_calls(body["messages"])
    waiting, used = [], set()
    for block in (block for message in body["messages"] for block in message["content"]):
        assert block["type"] != "text" or block["text"].strip(), "blank text"
        if block["type"] == "tool_use":
            assert _NAME.fullmatch(block["id"]) and block["id"] not in used, f"bad id in {block}"
            waiting.append(block["id"])
            used.add(block["id"])
        elif block["type"] == "tool_result":
            waiting.remove(block["tool_use_id"])
    assert not waiting, f"no result for {waiting}"


def _check_server_calls(messages):
    """A call of a server's tool may lack its result only if nothing but our own results has come since."""
    pending = set()
    for message in messages:
        for block in message["content"]:
            if block["type"] == "server_tool_use":
                pending.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                assert block["tool_use_id"] in pending, f"no call for {block}"
                pending.remove(block["tool_use_id"])
            elif message["role"] == "user" and block["type"] != "tool_result":
                assert not pending, f"no result for {pending}"


def _check_ollama(body):
    from ollama._types import ChatRequest

    assert body.keys() <= {*ChatRequest.model_fields, "truncate", "shift"}, f"unknown field in {list(body)}"
    ChatRequest.model_validate(body)
    for message in body["messages"]:
        assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ()))


_PROTOCOLS = {
    "responses": (_check_responses, model_protocols.response),
    "messages": (_check_messages, model_protocols.anthropic_message),
    "chat": (_check_ollama, model_protocols.ollama_chat),
}

"""OpenAI's responses, conversations, files and vector stores, on loopback.

Each request is checked against the SDK's parameter types, and each reply against its response types. A
scripted reply is text, a `(name, arguments)` call, `HANG`, or an HTTP status to fail with.
"""

import email
import email.policy
import itertools
import json
import re
import threading
from collections import deque
from collections.abc import Iterator
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import openai
from openai import types
from openai.types import conversations, responses, vector_stores
from openai.types.responses.response_create_params import ResponseCreateParams
from pydantic import ConfigDict, TypeAdapter

HANG = object()  # the thread takes the input and a reply, but the client is never told
KEY = "test-key"

_USAGE = {
    "input_tokens": 11,
    "output_tokens": 7,
    "total_tokens": 18,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class Refusal(Exception):
    """An HTTP status and a message."""


class HostedServer:
    """`requests` has the body of each request for a response, and `prompts` all that the model saw for it."""

    def __init__(self, *replies):
        self.replies = deque(replies)
        self.requests, self.prompts, self.problems = [], [], []
        self.threads, self.files, self.stores = {}, {}, {}
        self.hanging, self.hung_up = threading.Event(), threading.Event()
        self._ids = itertools.count(1)

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        assert not self.problems, self.problems

    def client(self):
        plain = openai.DefaultAsyncHttpx2Client(verify=False)  # which saves reading the certificates
        return openai.AsyncOpenAI(base_url=self.url, api_key=KEY, max_retries=0, http_client=plain)

    def answer(self, method, path, query, body):
        match method, *path.split("/")[2:]:
            case "POST", "responses":
                return self._respond(_valid(ResponseCreateParams, body))
            case "POST", "conversations":
                _valid(conversations.ConversationCreateParams, body)
                self.threads[id := self._id("conv")] = [self._item(item) for item in body.get("items", ())]
                return _reply(conversations.Conversation, id=id, object="conversation", metadata={})
            case "GET", "conversations", id, "items":
                return self._page(_found(self.threads, id), query)
            case "DELETE", "conversations", id:
                return _deleted(
                    self.threads, id, conversations.ConversationDeletedResource, "conversation.deleted"
                )
            case "POST", "files":
                name, content = _valid(types.FileCreateParams, body)["file"]
                self.files[id := self._id("file")] = content
                facts = {"bytes": len(content), "filename": name, "purpose": body["purpose"]}
                return _reply(types.FileObject, id=id, object="file", status="processed", **facts)
            case "DELETE", "files", id:
                return _deleted(self.files, id, types.FileDeleted, "file")
            case "POST", "vector_stores":
                name = _valid(types.VectorStoreCreateParams, body)["name"]
                self.stores[id := self._id("vs")] = []
                counts = dict.fromkeys(["cancelled", "completed", "failed", "in_progress", "total"], 0)
                facts = {"name": name, "file_counts": counts, "usage_bytes": 0}
                return _reply(types.VectorStore, id=id, object="vector_store", status="completed", **facts)
            case "POST", "vector_stores", store, "files":
                _found(self.stores, store).append(_valid(vector_stores.FileCreateParams, body)["file_id"])
                return _indexed(store, body["file_id"], status="in_progress")
            case "GET", "vector_stores", store, "files", id:
                if _found(self.files, id):
                    return _indexed(store, id, status="completed")
                error = {"code": "invalid_file", "message": "The file is empty."}
                return _indexed(store, id, status="failed", last_error=error)
            case "DELETE", "vector_stores", id:
                return _deleted(self.stores, id, types.VectorStoreDeleted, "vector_store.deleted")
        raise AssertionError(f"no route for {method} {path}")

    def _respond(self, body):
        for tool in body.get("tools", ()):
            assert tool["type"] != "file_search" or tool["vector_store_ids"], "nothing to search"
            for id in tool.get("vector_store_ids", ()):
                _found(self.stores, id)
            for id in tool.get("container", {}).get("file_ids", ()):
                _found(self.files, id)
        thread = _found(self.threads, body["conversation"]) if "conversation" in body else []
        seen = [*thread, *map(self._item, body["input"])]
        ids = [
            [i["call_id"] for i in seen if i["type"] == t] for t in ("function_call", "function_call_output")
        ]
        assert ids[0] == ids[1], f"calls and results differ: {ids}"
        self.requests.append(body)
        self.prompts.append([_text(item) for item in seen])
        reply = self.replies.popleft()
        if isinstance(reply, int):
            raise Refusal(reply, f"Scripted failure for {KEY}")
        if isinstance(reply, tuple):
            call = {"call_id": self._id("call"), "name": reply[0], "arguments": json.dumps(reply[1])}
            item = self._item({"type": "function_call", **call})
        else:
            item = self._item(
                {"role": "assistant", "content": "Never delivered." if reply is HANG else reply}
            )
        thread[:] = [*seen, item]
        return HANG if reply is HANG else self._response(body, item)

    def _response(self, body, item):
        settings = {"model": body["model"], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        facts = {"id": self._id("resp"), "object": "response", "status": "completed", "usage": _USAGE}
        response = _reply(responses.Response, output=[item], **facts, **settings)
        if not body.get("stream"):
            return response
        place = {"item_id": item["id"], "content_index": 0, "output_index": 0, "logprobs": []}
        words = re.findall(r"\S+\s*", _text(item)) if item["type"] == "message" else []
        events = [{"type": "response.output_text.delta", "delta": word, **place} for word in words]
        events.append({"type": "response.completed", "response": response})
        return [
            _valid(responses.ResponseStreamEvent, {**e, "sequence_number": n}) for n, e in enumerate(events)
        ]

    def _page(self, items, query):
        items = items if query["order"] == "asc" else items[::-1]
        start = [item["id"] for item in items].index(query["after"]) + 1 if "after" in query else 0
        data = items[start : start + min(int(query["limit"]), 2)]
        ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
        more = start + len(data) < len(items)
        return _reply(conversations.ConversationItemList, object="list", data=data, has_more=more, **ends)

    def _item(self, given):
        item = {"type": "message", "status": "completed", **given, "id": self._id("item")}
        if isinstance(text := item.get("content"), str):
            kind = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {}
            item["content"] = [{"type": "input_text", "text": text, **kind}]
        return item

    def _id(self, prefix):
        return f"{prefix}_{next(self._ids)}"


def _text(item):
    if item["type"] == "message":
        return "".join(part.get("text", "<image>") for part in item["content"]).removeprefix("user said:\n")
    return item.get("output") or f"{item['name']}()"


def _found(table, id):
    if id not in table:
        raise Refusal(404, f"{id} was not found.")
    return table[id]


def _deleted(table, id, kind, object):
    _found(table, id)
    del table[id]
    return _reply(kind, id=id, deleted=True, object=object)


def _indexed(store, id, **status):
    facts = {"id": id, "object": "vector_store.file", "usage_bytes": 0, "vector_store_id": store}
    return _reply(vector_stores.VectorStoreFile, **facts, **status)


def _reply(kind, **fields):
    fields |= {"created_at": 0} if "created_at" in kind.model_fields else {}
    kind.model_validate(fields)
    return fields


@cache
def _adapter(kind):
    # A config reaches a TypedDict only through a type that contains it.
    return TypeAdapter(list[kind], config=ConfigDict(extra="forbid", arbitrary_types_allowed=True))


def _valid(kind, body):
    _exhaust(_adapter(kind).validate_python([body]))
    return body


def _exhaust(value):
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _exhaust(item)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        script, url, status = self.server.script, urlsplit(self.path), 200
        try:
            assert self.headers["authorization"] == f"Bearer {KEY}"
            reply = script.answer(self.command, url.path, dict(parse_qsl(url.query)), self._body())
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        except Exception as problem:
            script.problems.append(problem)
            status, reply = 400, {"error": {"message": "invalid request"}}
        if reply is HANG:
            script.hanging.set()
            self.rfile.read(1)
            script.hung_up.set()
            return
        is_stream = isinstance(reply, list)
        text = "".join(f"data: {json.dumps(e)}\n\n" for e in reply) if is_stream else json.dumps(reply)
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_DELETE = do_POST

    def _body(self):
        data, kind = self.rfile.read(int(self.headers.get("content-length", 0))), self.headers["content-type"]
        if not data or kind == "application/json":
            return json.loads(data or "{}")
        form = email.message_from_bytes(
            f"content-type: {kind}\r\n\r\n".encode() + data, policy=email.policy.HTTP
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.iter_parts()}
        file = parts.pop("file")
        fields = {name: part.get_content() for name, part in parts.items()}
        return {**fields, "file": (file.get_filename(), file.get_payload(decode=True))}

    def log_message(self, *args):
        pass

"""A Chat Completions server on loopback. A reply depends on the seed, the caller and the call's number.

Every scripted text has a `<marker>` of its own, so that it can be followed through any prompt.
"""

import json
import random
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
MALFORMED = '{"a": 1,'
ARGUMENTS = {
    "add": ['{"a": 1, "b": 2}'] * 6 + ['{"a": "one"}', MALFORMED],
    "lookup": ['{"key": "café"}', '{"key": "DONE", "limit": 1}'],
    "delegate": ['{"task": "<errand>"}'],
}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.begin(0)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def begin(self, seed):
        self.seed, self.calls, self.requests, self.managers = seed, Counter(), defaultdict(list), {}

    def url(self, caller):
        return f"http://127.0.0.1:{self.server_port}/{self.seed}/{caller}"

    def take_requests(self):
        taken, self.requests = self.requests, defaultdict(list)
        return taken

    def reply(self, caller, request):
        """The assistant's message, or None for a failure."""
        self.calls[caller] += 1
        marker = f"<{caller}.{self.calls[caller]}>"
        dice = random.Random(f"{self.seed}{marker}")
        team = self.managers.get(caller)
        reply = _manage(team, request, marker, dice) if team else _answer(request, marker, dice)
        self.requests[caller].append({"request": request, "reply": reply})
        return reply


def _answer(request, marker, dice):
    if dice.random() < 0.005:
        return None
    words = marker + dice.choice([" fine", " très bien\n", " YES", " YES", " DONE"])
    reply = {"content": json.dumps({"verdict": words}) if "response_format" in request else words}
    if dice.random() < 0.1:
        reply["reasoning_content"] = f"{marker} hmm" + (" DONE" if dice.random() < 0.1 else "")
    tools = [tool["function"]["name"] for tool in request.get("tools", [])]
    if tools and request.get("tool_choice") != "none" and dice.random() < 0.6:
        names = dice.sample(tools, min(len(tools), dice.choice([1, 1, 2, 3])))
        names += ["missing"] if dice.random() < 0.05 else []
        calls = [{"name": name, "arguments": dice.choice(_arguments(name))} for name in names]
        if "response_format" in request:  # the SDK parses these replies, and takes only valid arguments
            calls = [call | {"arguments": _arguments(call["name"])[0]} for call in calls]
        return {
            "content": f"{marker} let me see"
            if dice.random() < 0.2 and "response_format" not in request
            else None,
            "tool_calls": [
                {"id": f"{marker[1:-1]}.{index}", "type": "function", "function": call}
                for index, call in enumerate(calls)
            ],
        }
    return reply


def _arguments(tool):
    return ARGUMENTS.get(tool.partition("_")[0], ["{}"])


def _manage(team, request, marker, dice):
    names = [member["name"] for member in team["members"]]
    if team["kind"] == "SelectorGroupChat":
        return {"content": dice.choice([*names * 5, f"I pick {names[0]}.", "nobody", " or ".join(names)])}
    if "response_format" not in request:
        return {"content": f"{marker} noted"}
    answers = {
        "is_request_satisfied": dice.random() < 0.2,
        "is_in_loop": dice.random() < 0.15,
        "is_progress_being_made": dice.random() < 0.85,
        "next_speaker": dice.choice(names),
        "instruction_or_question": f"{marker} go on",
    }
    ledger = {key: {"reason": f"{marker} why", "answer": answer} for key, answer in answers.items()}
    return {"content": json.dumps(ledger)}


def _deltas(reply):
    for field in ("reasoning_content", "content"):
        if text := reply.get(field):
            yield from ({field: text[:5]}, {field: text[5:]})
    for index, call in enumerate(reply.get("tool_calls", [])):
        arguments = call["function"]["arguments"]
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _, seed, caller, *_ = self.path.split("/")
        reply = self.server.reply(caller, request) if int(seed) == self.server.seed else None
        if reply is None:
            self.send(400, "application/json", json.dumps({"error": {"message": "scripted failure"}}))
            return
        head = {"id": "1", "created": 0, "model": request["model"]}
        end = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in reply else "stop"}
        usage = {"usage": USAGE}
        if not request.get("stream"):
            choice = end | {"message": {"role": "assistant"} | reply}
            self.send(200, "application/json", json.dumps(head | usage | {"choices": [choice]}))
            return
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in _deltas(reply)]
        chunks[0]["choices"][0]["delta"]["role"] = "assistant"
        chunks.append(usage | {"choices": [end | {"delta": {}}]})
        events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        self.send(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass

"""A scripted message in each protocol but Chat Completions: one body, or a list of events."""

import json
import re


def _words(text):
    return re.findall(r"\S+\s*|\s+", text or "")


def _calls(message):
    return [
        (c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())
    ]


def response(message, body):
    output = []
    if message.get("content"):
        output.append({"type": "message", "content": [{"type": "output_text", "text": message["content"]}]})
    for id, name, arguments in _calls(message):
        output.append({"type": "function_call", "call_id": id, "name": name, "arguments": arguments})
    status = "incomplete" if message.get("cut") else "completed"
    whole = {"status": status, "output": output, "usage": {"input_tokens": 11, "output_tokens": 7}}
    if not body["stream"]:
        return whole
    deltas = [
        {"type": "response.output_text.delta", "delta": word} for word in _words(message.get("content"))
    ]
    return [*deltas, {"type": f"response.{status}", "response": whole}]


def anthropic_message(message, body):
    """The message may give its own `blocks`, `stop_reason`, `container` and `usage`."""
    blocks = list(message.get("blocks", ()))
    if message.get("content"):
        blocks.append({"type": "text", "text": message["content"]})
    for id, name, arguments in _calls(message):
        blocks.append({"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)})
    usual = "max_tokens" if message.get("cut") else "tool_use" if _calls(message) else "end_turn"
    reason = message.get("stop_reason", usual)
    usage = {"input_tokens": 11, "output_tokens": 7, **message.get("usage", {})}
    whole = {
        "type": "message",
        "model": body["model"],
        "content": blocks,
        "stop_reason": reason,
        "usage": usage,
        "container": message.get("container"),
    }
    if not body["stream"]:
        return whole
    start = {**whole, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        texts = [name for name in ("text", "thinking", "signature") if name in block]
        empty = {**block, **dict.fromkeys(texts, "")}
        deltas = [{"type": f"{name}_delta", name: word} for name in texts for word in _words(block[name])]
        if "input" in block:
            empty["input"] = {}
            deltas += [
                {"type": "input_json_delta", "partial_json": x} for x in _words(json.dumps(block["input"]))
            ]
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": reason}, "usage": {"output_tokens": usage["output_tokens"]}}
    return [*events, {"type": "message_delta", **end}, {"type": "message_stop"}]


def ollama_chat(message, body):
    calls = [{"function": {"name": name, "arguments": json.loads(text)}} for _, name, text in _calls(message)]
    end = {"done": True, "done_reason": "length" if message.get("cut") else "stop"}
    end |= {"prompt_eval_count": 11, "eval_count": 7}
    thinking = message.get("thinking")
    if not body["stream"]:
        return {
            "message": {"content": message.get("content"), "thinking": thinking, "tool_calls": calls},
            **end,
        }
    pieces = [{"thinking": thinking}, *({"content": word} for word in _words(message.get("content")))]
    return [*({"message": piece} for piece in [*pieces, {"tool_calls": calls}]), end]

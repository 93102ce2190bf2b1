"""Reads a reply of the Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from .._errors import ModelUnavailableError
from .._transcript import Continuation, Transcript
from .._types import AssistantMessage, CreateResult, FinishReasons, FunctionCall
from ._dialect import BEFORE, SERVER_CALLS, Block, is_result, text_of

_FINISH_REASONS: dict[str, FinishReasons] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "function_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # unless it is continued
}


class AnthropicReply(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Block] = {}
        self._inputs: dict[int, str] = {}  # the JSON text of each streamed call
        self._fresh_tokens = 0
        self._earlier: list[Block] = []  # from before a pause
        self._is_paused = False
        self._container: str | None = None

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        match event.get("type"):
            case "message_start":
                yield from self._add_message(event["message"])
            case "content_block_start":
                yield from self._add_block(event["index"], event["content_block"])
            case "content_block_delta":
                yield from self._add_delta(event["index"], event["delta"])
            case "message_delta":
                yield from self._add_message({**event["delta"], "usage": event.get("usage")})
            case "message" | None if "content" in event:
                yield from self._add_message(event)

    def result(self) -> CreateResult:
        calls: list[FunctionCall] = []
        before: list[Block] = []
        blocks = [*self._earlier, *self._blocks.values()]
        streamed = [*[None] * len(self._earlier), *map(self._inputs.get, self._blocks)]
        # Anything but text and calls must come back as it was sent, and in its place.
        keep = any(block["type"] not in ("text", "tool_use") for block in blocks)
        for block, text in zip(blocks, streamed, strict=True):
            if block["type"] == "tool_use":
                arguments = text or json.dumps(block.get("input") or {}, ensure_ascii=False)
                data = {BEFORE: before} if keep else None
                calls.append(FunctionCall(block.get("id") or "", arguments, block["name"], data))
                before = []
                continue
            if text and (self.finish_reason != "length" or self._is_paused):
                block["input"] = json.loads(text)
            before.append(block)
        if calls and (
            data := calls[-1].provider_data
        ):  # a server's tool may be called after the last of ours
            data[BEFORE] += [block for block in before if block["type"] in SERVER_CALLS or is_result(block)]
        while before and before[-1]["type"] == "text":
            before.pop()
        if before:
            self.provider_data[BEFORE] = before
        return self.conclude(calls)

    def continuation(self) -> Continuation | None:
        """The server pauses a turn in which its own tools have taken many steps."""
        if not self._is_paused:
            return None
        rest, blocks = AnthropicReply(), [*self._earlier, *self._blocks.values()]
        rest._earlier, rest.text, rest.reasoning = blocks, self.text, self.reasoning
        said = AssistantMessage(content=text_of(blocks), source="", provider_data={BEFORE: blocks})
        return Continuation(said, {"container": self._container} if self._container else {}, rest)

    def _add_message(self, message: dict[str, Any]) -> Iterator[str]:
        self.note_origin(message)
        self._add_usage(message.get("usage") or {})
        for block in message.get("content") or ():
            yield from self._add_block(len(self._blocks), block)
        reason = message.get("stop_reason")
        self._container = (message.get("container") or {}).get("id") or self._container
        if reason == "schema_enforcement_failed":
            raise ModelUnavailableError("The server could not make the reply fit its schema.")
        if reason == "refusal":
            self.refusal = (message.get("stop_details") or {}).get("explanation") or "it gave no reason"
        if reason:
            self.finish_reason = _FINISH_REASONS.get(reason, "unknown")
            self.complete, self._is_paused = True, reason == "pause_turn"
            yield from self.stop_thinking()

    def _add_usage(self, usage: dict[str, Any]) -> None:
        self.note_origin(usage)
        self.count(
            completion_tokens=usage.get("output_tokens"),
            cached_tokens=usage.get("cache_read_input_tokens"),
            cache_write_tokens=usage.get("cache_creation_input_tokens"),
            reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        )
        # Here, unlike elsewhere, the input leaves out what the cache read or wrote.
        self._fresh_tokens = usage.get("input_tokens") or self._fresh_tokens
        self.usage.prompt_tokens = (
            self._fresh_tokens + self.usage.cached_tokens + self.usage.cache_write_tokens
        )
        self.hour_writes = (usage.get("cache_creation") or {}).get(
            "ephemeral_1h_input_tokens"
        ) or self.hour_writes

    def _add_block(self, index: int, block: Block) -> Iterator[str]:
        self._blocks[index] = {name: value for name, value in block.items() if value is not None}
        yield from self._show(block)

    def _add_delta(self, index: int, delta: dict[str, Any]) -> Iterator[str]:
        block = self._blocks[index]
        for name in "text", "thinking", "signature":
            if name in delta:
                block[name] = block.get(name, "") + delta[name]
        if "partial_json" in delta:
            self._inputs[index] = self._inputs.get(index, "") + delta["partial_json"]
        if "citation" in delta:
            block.setdefault("citations", []).append(delta["citation"])
        yield from self._show(delta)

    def _show(self, piece: dict[str, Any]) -> Iterator[str]:
        yield from self.think(piece.get("thinking") or "")
        yield from self.say(piece.get("text") or "")

"""Reads a Chat Completions reply, however the server bends the protocol."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._errors import server_error
from .._transcript import Transcript, is_json
from .._types import CreateResult, FinishReasons, FunctionCall

_FINISH_REASONS: dict[str, FinishReasons] = {
    "stop": "stop",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "eos": "stop",
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "tool_calls": "function_calls",
    "tool_use": "function_calls",
    "function_call": "function_calls",
    "content_filter": "content_filter",
    "safety": "content_filter",
    "recitation": "content_filter",
}
_FAILURES = ("error", "abort", "insufficient_system_resource")
_CALL_FIELDS = ("index", "id", "type", "function")


@dataclass
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""
    opaque: dict[str, Any] = field(default_factory=dict)

    def ends_before(self, id: str, name: str, arguments: str) -> bool:
        """Whether a delta that points at this call really starts the next one."""
        if not (name and self.name):
            return False
        if id and self.id and id != self.id:
            return True
        return is_json(self.arguments) and (name != self.name or bool(arguments.strip()))


class ChatReply(Transcript):
    """With `think_tags`, the text may open with reasoning in such tags."""

    def __init__(self, think_tags: bool) -> None:
        super().__init__()
        self._think_tags = think_tags
        self._calls: list[_Call] = []
        self._opaque: dict[str, Any] = {}

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        self.note_origin(event)
        if usage := event.get("usage"):
            self._add_usage(usage)
        for choice in event.get("choices") or ():
            if choice and not choice.get("index"):  # with n > 1, the first answer is the result
                yield from self._add_choice(choice)

    def result(self) -> CreateResult:
        if self._think_tags and (tagged := re.match(r"(?s)\s*<think>(.*?)</think>(.*)", self.text)):
            self.reasoning, self.text = self.reasoning + tagged[1].strip(), tagged[2].strip()
        calls = []
        for position, call in enumerate(self._calls):
            # What belongs to the whole message rides on its first call.
            opaque = {"chat_call": call.opaque, "chat_message": None if position else self._opaque}
            kept = {name: value for name, value in opaque.items() if value}
            calls.append(FunctionCall(call.id, call.arguments, call.name, kept or None))
        return self.conclude(calls)

    def _add_usage(self, usage: dict[str, Any]) -> None:
        read, written = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
        self.count(
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            cached_tokens=read.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
            cache_write_tokens=read.get("cache_write_tokens"),
            reasoning_tokens=written.get("reasoning_tokens"),
        )
        if usage.get("prompt_tokens") and usage.get("total_tokens"):  # some count reasoning only in the total
            self.count(completion_tokens=usage["total_tokens"] - usage["prompt_tokens"])

    def _add_choice(self, choice: dict[str, Any]) -> Iterator[str]:
        reason = choice.get("finish_reason")
        if reason in _FAILURES:
            raise server_error(choice.get("error") or f"its reply stopped with {reason!r}")
        # A whole message is the reply, unless it only repeats what the deltas have said.
        # Some servers put a blank delta beside it.
        message, delta = choice.get("message"), choice.get("delta") or {}
        stands_alone = "delta" not in choice or (_says(message or {}) and not _says(delta))
        if whole := bool(message and stands_alone and not (self.text or self._calls)):
            delta = choice["message"]
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            yield from self.think(reasoning)
        content = delta.get("content")
        yield from self.say(content) if isinstance(content, str) else self._add_parts(content or [])
        self.refusal += delta.get("refusal") or ""
        if logprobs := choice.get("logprobs"):
            self.weigh(logprobs.get("content"))
        self._keep_opaque(delta)
        for call in filter(None, delta.get("tool_calls") or ()):
            self._add_call(call, whole)
        if reason:
            self.finish_reason = _FINISH_REASONS.get(reason.lower(), "unknown")
        if reason or whole:
            self.complete = True
            yield from self.stop_thinking()

    def _add_parts(self, parts: list[dict[str, Any]]) -> Iterator[str]:
        for part in parts:
            yield from self.think("".join(piece.get("text", "") for piece in part.get("thinking") or ()))
            yield from self.say(part.get("text") or "")

    def _keep_opaque(self, delta: dict[str, Any]) -> None:
        if delta.get("reasoning_content"):
            self._opaque["reasoning_content"] = (
                self._opaque.get("reasoning_content", "") + delta["reasoning_content"]
            )
        if delta.get("extra_content"):
            self._opaque["extra_content"] = delta["extra_content"]
        for detail in delta.get("reasoning_details") or ():
            details = self._opaque.setdefault("reasoning_details", [])
            last = details[-1] if details else {}
            if detail.get("type") == last.get("type") == "reasoning.text" and detail.get("index") == last.get(
                "index"
            ):
                text = (last.get("text") or "") + (detail.get("text") or "")
                last.update({name: value for name, value in detail.items() if value}, text=text)
            else:
                details.append(detail)

    def _add_call(self, delta: dict[str, Any], whole: bool) -> None:
        function = delta.get("function") or {}
        index, id, name = delta.get("index"), str(delta.get("id") or ""), function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        call = None if whole else self._continued(index, id, name)
        if call is None or call.ends_before(id, name, arguments):
            if not (id or name or arguments):
                return
            call = _Call(index)
            self._calls.append(call)
        call.id = call.id or id
        if name != call.name:  # some servers repeat the name, and some split it
            call.name += name
        call.arguments += arguments
        call.opaque.update({key: value for key, value in delta.items() if value and key not in _CALL_FIELDS})

    def _continued(self, index: int | None, id: str, name: str) -> _Call | None:
        """The call that a delta points at: by index and id, else by index, else the latest."""
        candidates = [call for call in self._calls if index is None or call.index == index]
        if not (candidates or id or name):
            candidates = self._calls
        candidates = [call for call in candidates if id and call.id == id] or candidates
        return candidates[-1] if candidates else None


def _says(message: dict[str, Any]) -> bool:
    return any(value for name, value in message.items() if name != "role")

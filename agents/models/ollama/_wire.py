"""Writes messages for Ollama, and reads its replies."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._encoding import call_arguments, call_name, with_speaker
from .._image import Image
from .._transcript import Transcript
from .._types import CreateResult, FinishReasons, FunctionCall, LLMMessage

_FINISH_REASONS: dict[str, FinishReasons] = {"stop": "stop", "length": "length"}


@dataclass(frozen=True)
class OllamaDialect:
    name_in_text: bool

    def items(self, message: LLMMessage) -> list[dict[str, Any]]:
        if message.type == "SystemMessage":
            return [{"role": "system", "content": message.content}]
        if message.type == "FunctionExecutionResultMessage":
            return [
                {"role": "tool", "content": r.content, "tool_name": r.name, "tool_call_id": r.call_id}
                for r in message.content
            ]
        if message.type == "UserMessage":
            content = with_speaker(message, self.name_in_text)
            if isinstance(content, str):
                return [{"role": "user", "content": content}]
            text = "\n".join(part for part in content if isinstance(part, str))
            images = [part.to_base64() for part in content if isinstance(part, Image)]
            return [{"role": "user", "content": text, "images": images}]
        if isinstance(message.content, str):
            return [{"role": "assistant", "content": message.content}]
        return [self._calls(message.content, message.thought)] if message.content else []

    def _calls(self, calls: list[FunctionCall], thought: str | None) -> dict[str, Any]:
        opaque = (calls[0].provider_data or {}).get("ollama_message", {})
        text = "" if thought == opaque.get("thinking") else thought or ""
        wire = [
            {
                "id": call.id,
                "function": {"name": call_name(call), "arguments": json.loads(call_arguments(call))},
            }
            for call in calls
        ]
        return {**opaque, "role": "assistant", "content": text, "tool_calls": wire}


class OllamaReply(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[FunctionCall] = []

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        self.note_origin(event)
        self.count(prompt_tokens=event.get("prompt_eval_count"), completion_tokens=event.get("eval_count"))
        self.weigh(event.get("logprobs"))
        message = event.get("message") or {}
        yield from self.think(message.get("thinking") or "")
        yield from self.say(message.get("content") or "")
        for call in message.get("tool_calls") or ():
            arguments = json.dumps(call["function"].get("arguments") or {}, ensure_ascii=False)
            self._calls.append(FunctionCall(call.get("id") or "", arguments, call["function"]["name"]))
        if event.get("done"):
            self.finish_reason = _FINISH_REASONS.get(event.get("done_reason", ""), "unknown")
            self.complete = True
            yield from self.stop_thinking()

    def result(self) -> CreateResult:
        if self._calls and self.reasoning:
            self._calls[0].provider_data = {"ollama_message": {"thinking": self.reasoning}}
        return self.conclude(self._calls)

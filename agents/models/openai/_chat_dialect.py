"""Writes messages for Chat Completions."""

from dataclasses import dataclass
from typing import Any

from .._encoding import wire_name, with_speaker
from .._info import ModelFamily
from .._transcript import is_json
from .._types import FunctionCall, LLMMessage, UserMessage


@dataclass(frozen=True)
class ChatDialect:
    """A `Dialect` for Chat Completions. `parses_arguments` is for servers that fail on a call's bad JSON."""

    family: str
    name_field: bool
    name_in_text: bool
    parses_arguments: bool = False

    def items(self, message: LLMMessage) -> list[dict[str, Any]]:
        if message.type == "FunctionExecutionResultMessage":
            return [
                {"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in message.content
            ]
        if message.type == "SystemMessage":
            item = {"role": "system", "content": message.content}
        elif message.type == "UserMessage":
            item = self._user(message)
        elif isinstance(message.content, str):
            item = {"role": "assistant", "content": message.content}
        else:
            return [self._calls(message.content, message.thought)] if message.content else []
        # These two families reject a message without text.
        if ModelFamily.is_claude(self.family) and isinstance(item["content"], str):
            return [item] if item["content"].strip() else []
        if ModelFamily.is_gemini(self.family):
            item["content"] = item["content"] or " "
        return [item]

    def _user(self, message: UserMessage) -> dict[str, Any]:
        content = with_speaker(message) if self.name_in_text else message.content
        item: dict[str, Any] = {"role": "user", "content": content}
        if isinstance(content, list):
            item["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else part.to_openai_format()
                for part in content
            ]
        if self.name_field and message.source and not ModelFamily.is_mistral(self.family):
            item["name"] = wire_name(message.source)
        return item

    def _calls(self, calls: list[FunctionCall], thought: str | None) -> dict[str, Any]:
        opaque = (calls[0].provider_data or {}).get("chat_message", {})
        text = None if thought == opaque.get("reasoning_content") else thought
        return {**opaque, "role": "assistant", "content": text, "tool_calls": [self._call(c) for c in calls]}

    def _call(self, call: FunctionCall) -> dict[str, Any]:
        usable = is_json(call.arguments) if self.parses_arguments else call.arguments.strip()
        return {
            **(call.provider_data or {}).get("chat_call", {}),
            "id": call.id,
            "type": "function",
            # A model may invent any name, and the server would refuse to hear it again.
            "function": {
                "name": wire_name(call.name) or "_",
                "arguments": call.arguments if usable else "{}",
            },
        }

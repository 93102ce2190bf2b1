"""Writes messages for Chat Completions."""

import hashlib
from dataclasses import dataclass
from typing import Any

from .._encoding import call_arguments, call_name, wire_name, with_speaker
from .._profiles import Profile
from .._types import FunctionCall, LLMMessage, UserMessage

# What Google has you send for a call that another model made, as before a fallback or a handoff.
_NOT_SIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@dataclass(frozen=True)
class ChatDialect:
    """With no `name_in_text`, a speaker is named in the text where the `name` field would not tell."""

    profile: Profile
    name_field: bool
    name_in_text: bool | None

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
            if self.profile.reasoning == "always":
                item["reasoning_content"] = message.thought or ""
        else:
            return [self._calls(message.content, message.thought)] if message.content else []
        if self.profile.blank_text == "pad":
            item["content"] = item["content"] or " "
        return [item]

    def _user(self, message: UserMessage) -> dict[str, Any]:
        name = wire_name(message.source)
        in_text = self.name_in_text
        if in_text is None:
            in_text = self.name_field and (self.profile.name_field != "read" or name != message.source)
        content = with_speaker(message, in_text)
        item: dict[str, Any] = {"role": "user", "content": content}
        if isinstance(content, list):
            item["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else part.to_openai_format()
                for part in content
            ]
        if name != message.source:  # or all Chinese names of one length would be the same
            name = f"{name[:57]}-{hashlib.sha256(ascii(message.source).encode()).hexdigest()[:6]}"
        if self.name_field and name and self.profile.name_field != "refused":
            item["name"] = name
        return item

    def _calls(self, calls: list[FunctionCall], thought: str | None) -> dict[str, Any]:
        opaque = (calls[0].provider_data or {}).get("chat_message", {})
        text = None if thought == opaque.get("reasoning_content") else thought
        if self.profile.reasoning == "always":
            opaque = {"reasoning_content": "", **opaque}
        elif self.profile.reasoning == "never":
            opaque = {}
        written = [self._call(call) for call in calls]
        # A router such as OpenRouter carries the real signature in `reasoning_details`.
        if self.profile.signs_calls and not opaque.keys() & {"reasoning_details", "extra_content"}:
            written[0].setdefault("extra_content", _NOT_SIGNED)
        return {**opaque, "role": "assistant", "content": text, "tool_calls": written}

    def _call(self, call: FunctionCall) -> dict[str, Any]:
        opaque = {} if self.profile.reasoning == "never" else (call.provider_data or {}).get("chat_call", {})
        function = {"name": call_name(call), "arguments": call_arguments(call)}
        return {**opaque, "id": call.id, "type": "function", "function": function}

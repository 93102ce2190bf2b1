"""Writes messages for the Messages API."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .._encoding import call_arguments, call_name, with_speaker
from .._image import Image
from .._types import AssistantMessage, FunctionCall, LLMMessage

Block = dict[str, Any]

BEFORE = "anthropic_before"
"""The key in `provider_data` for the blocks, such as thinking, that came before a call or a reply's text."""


@dataclass(frozen=True)
class AnthropicDialect:
    """The server joins messages of one role that follow each other."""

    name_in_text: bool

    def items(self, message: LLMMessage) -> list[dict[str, Any]]:
        blocks: list[Block]
        if message.type == "SystemMessage":
            return []  # it is a field of the request
        if message.type == "AssistantMessage":
            blocks = list(_reply(message))
        elif message.type == "UserMessage":
            content = with_speaker(message, self.name_in_text)
            blocks = list(map(_part, [content] if isinstance(content, str) else content))
        else:
            blocks = [
                {
                    "type": "tool_result",
                    "tool_use_id": r.call_id,
                    "content": r.content,
                    "is_error": bool(r.is_error),
                }
                for r in message.content
            ]
        blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
        role = "assistant" if message.type == "AssistantMessage" else "user"
        return [{"role": role, "content": blocks}] if blocks else []


def _part(part: str | Image) -> Block:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": part.media_type, "data": part.to_base64()},
    }


def _reply(message: AssistantMessage) -> Iterator[Block]:
    if isinstance(message.content, str):
        before = _before(message)
        yield from before
        yield _part(message.content.removeprefix(text_of(before)))
        return
    if message.thought and not any(map(_before, message.content)):
        yield _part(message.thought)
    for call in message.content:
        yield from _before(call)
        arguments = json.loads(call_arguments(call))
        yield {"type": "tool_use", "id": call.id, "name": call_name(call), "input": arguments}


def text_of(blocks: list[Block]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _before(holder: AssistantMessage | FunctionCall) -> list[Block]:
    blocks: list[Block] = (holder.provider_data or {}).get(BEFORE, [])
    return blocks


def _signature(block: Block) -> str | None:
    return {"thinking": block.get("signature", ""), "redacted_thinking": block.get("data")}.get(block["type"])


def signatures(message: LLMMessage) -> list[str]:
    """One for each of the message's thinking blocks."""
    if message.type != "AssistantMessage":
        return []
    holders: list[Any] = [message] if isinstance(message.content, str) else message.content
    found = [_signature(block) for holder in holders for block in _before(holder)]
    return [each for each in found if each is not None]


def without_thinking(message: LLMMessage) -> LLMMessage:
    def kept(holder: AssistantMessage | FunctionCall) -> dict[str, Any]:
        return {BEFORE: [block for block in _before(holder) if _signature(block) is None]}

    assert message.type == "AssistantMessage"
    if isinstance(message.content, str):
        return message.model_copy(update={"provider_data": kept(message)})
    calls = [replace(call, provider_data=kept(call)) for call in message.content]
    return message.model_copy(update={"content": calls, "thought": None})

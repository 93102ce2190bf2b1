"""Writes messages for the Messages API."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._encoding import call_arguments, call_name, with_speaker
from .._image import Image
from .._types import AssistantMessage, FunctionCall, LLMMessage

Block = dict[str, Any]

BEFORE = "anthropic_before"
"""The key in `provider_data` for the blocks, such as thinking, that came before a call or a reply's text."""

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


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


def _kept_blocks(message: LLMMessage) -> list[Block]:
    if message.type != "AssistantMessage":
        return []
    holders: list[Any] = [message] if isinstance(message.content, str) else message.content
    return [block for holder in holders for block in _before(holder)]


def signatures(message: LLMMessage) -> list[str]:
    """One for each of the message's thinking blocks."""
    return [each for each in map(_signature, _kept_blocks(message)) if each is not None]


def without_thinking(message: LLMMessage) -> LLMMessage:
    return _without(message, lambda block: _signature(block) is not None)


def is_result(block: Block) -> bool:
    """Of a tool that the server runs."""
    return "tool_use_id" in block


def with_whole_server_calls(messages: Sequence[LLMMessage]) -> Sequence[LLMMessage]:
    """Without a call of a server's tool that will get no result, or a result whose call has been trimmed.

    When Claude calls a tool of the server's beside one of ours, the server runs its own at the next request,
    but only if that adds nothing but our results. After any other message it refuses the whole history.
    """
    found = list(map(_kept_blocks, messages))
    called = {block["id"] for blocks in found for block in blocks if block["type"] in SERVER_CALLS}
    answered = {block["tool_use_id"] for blocks in found for block in blocks if is_result(block)}
    said = [at for at, message in enumerate(messages) if message.type != "SystemMessage"]
    if len(said) > 1 and messages[said[-1]].type == "FunctionExecutionResultMessage":
        answered |= {block["id"] for block in found[said[-2]] if block["type"] in SERVER_CALLS}
    if not (halves := called ^ answered):
        return messages

    def is_half(block: Block) -> bool:
        return block.get("id" if block["type"] in SERVER_CALLS else "tool_use_id") in halves

    return [
        _without(message, is_half) if any(map(is_half, blocks)) else message
        for message, blocks in zip(messages, found, strict=True)
    ]


def _without(message: LLMMessage, is_dropped: Callable[[Block], bool]) -> LLMMessage:
    def kept(holder: AssistantMessage | FunctionCall) -> dict[str, Any]:
        return {BEFORE: [block for block in _before(holder) if not is_dropped(block)]}

    assert message.type == "AssistantMessage"
    if isinstance(message.content, str):
        return message.model_copy(update={"provider_data": kept(message)})
    calls = [replace(call, provider_data=kept(call)) for call in message.content]
    return message.model_copy(update={"content": calls, "thought": None})

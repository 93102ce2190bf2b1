"""Where a history can be cut without parting a tool call from its results, and how a message is shortened."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ..models import FunctionCall, FunctionExecutionResult, FunctionExecutionResultMessage, Image, LLMMessage

_IMAGE_LENGTH = 3000  # the characters that cost about as much as a picture


def splits_call(messages: Sequence[LLMMessage], cut: int) -> bool:
    return 0 <= cut < len(messages) and isinstance(messages[cut], FunctionExecutionResultMessage)


def tail_start(messages: Sequence[LLMMessage], size: int) -> int:
    """Where the last `size` messages start, less any results whose call is cut off.

    If that would leave nothing, the call comes along: the model has to see the results it asked for.
    """
    start = cut = max(0, len(messages) - size)
    while splits_call(messages, start):
        start += 1
    return head_end(messages, cut) if start == len(messages) else start


def head_end(messages: Sequence[LLMMessage], size: int) -> int:
    while size and splits_call(messages, size):
        size -= 1
    return size


def clip(text: str, length: int) -> str:
    """About `length` characters, from both ends, with a mark between."""
    mark = f"\n[... {len(text) - length:,} characters left out ...]\n"
    if len(text) <= length + len(mark):
        return text
    return text[: length - length // 3] + mark + text[len(text) - length // 3 :]


def shortened(message: LLMMessage, length: int) -> LLMMessage:
    """The message with each of its texts clipped, or the same object if none is too long."""

    def shorten(part: object) -> object:
        if isinstance(part, str):
            return clip(part, length)
        if isinstance(part, Image):
            return part if length >= _IMAGE_LENGTH else "[An image is left out.]"
        if isinstance(part, FunctionCall):
            text = clip(part.arguments, length)
            if text == part.arguments:
                return part
            return replace(part, arguments=json.dumps({"shortened": text}, ensure_ascii=False))
        assert isinstance(part, FunctionExecutionResult)
        return part.model_copy(update={"content": clip(part.content, length)})

    content = message.content
    changes = {"content": shorten(content) if isinstance(content, str) else list(map(shorten, content))}
    if message.type == "AssistantMessage" and message.thought:
        changes["thought"] = clip(message.thought, length)
    copy = message.model_copy(update=changes)
    return message if copy == message else copy

"""Turns a history into JSON, encoding each message only once."""

import json
import math
import re
import string
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from ._image import Image
from ._types import (
    AssistantMessage,
    FunctionCall,
    FunctionExecutionResult,
    LLMMessage,
    Message,
    UserMessage,
)

Part = str | Image | FunctionCall | FunctionExecutionResult

_KINDS = (string.digits.encode(), f"{string.punctuation}\t\n".encode(), bytes(range(128, 256)))


class Dialect(Protocol):
    """How one kind of server wants its messages. Equal dialects give equal items."""

    def items(self, message: LLMMessage) -> list[dict[str, Any]]: ...


def encode_history(messages: Iterable[LLMMessage], dialect: Dialect) -> bytes:
    """The JSON array for `messages`."""
    return b"[%b]" % b",".join(filter(None, [_encode(message, dialect) for message in messages]))


def _encode(message: LLMMessage, dialect: Dialect) -> bytes:
    if not isinstance(message, Message):
        raise TypeError(
            f"A model client takes LLM messages such as UserMessage, not {type(message).__name__}."
        )
    # Messages are mutable, so an encoding is kept with what it was made from. Unchanged strings are
    # the same objects, which compare at once.
    content, fields = message.content, message.__dict__
    parts = content if isinstance(content, str) else [_snapshot(part) for part in content]
    opaque = fields.get("provider_data")
    inputs = (dialect, parts, fields.get("source"), fields.get("thought"), opaque and repr(opaque))
    kept: tuple[object, bytes] | None = getattr(message, "_encoded", None)
    if kept is None or kept[0] != inputs:
        kept = (inputs, to_json(dialect.items(message))[1:-1])
        object.__setattr__(message, "_encoded", kept)
    return kept[1]


def _snapshot(part: Part) -> object:
    if isinstance(part, FunctionCall):
        return part.id, part.name, part.arguments, part.provider_data and repr(part.provider_data)
    if isinstance(part, str | Image):
        return part
    return part.call_id, part.content, part.name, part.is_error


def to_json(data: object) -> bytes:
    """Half a surrogate pair, which a model may write and no server reads, becomes U+FFFD."""
    text = json.dumps(data, separators=(",", ":"), ensure_ascii=False)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def with_speaker(message: UserMessage, wanted: bool) -> str | list[str | Image]:
    """The message's content, starting with who said it if that is `wanted`."""
    label, content = f"{message.source} said:\n", message.content
    if not (wanted and message.source):
        return content
    if isinstance(content, str):
        return label + content
    if content and isinstance(content[0], str):
        return [label + content[0], *content[1:]]
    return [label, *content]


def call_name(call: FunctionCall) -> str:
    """A model may invent any name, and the server would refuse to hear it again."""
    return wire_name(ascii_name(call.name)) or "_"


def ascii_name(name: str) -> str:
    """A name in another script, spelled so that servers take it and no two become one."""
    if name.isascii():
        return name
    stem = re.sub(r"[^\x00-\x7f]+", "", unicodedata.normalize("NFKD", name))
    return f"{stem[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def call_arguments(call: FunctionCall) -> str:
    """A JSON object, whatever the model wrote. Many servers parse the calls in a history."""
    try:
        parsed = json.loads(call.arguments)
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments if isinstance(parsed, dict) else "{}"


def wire_name(name: str) -> str:
    """The nearest name that every server accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def _text_tokens(text: str) -> int:
    """Four letters make a token, but a digit is often a whole one, and a sign most of one."""
    data = text.encode(errors="replace")
    digits, signs, wide = (len(data) - len(data.translate(None, kind)) for kind in _KINDS)
    letters = len(data) - digits - signs - wide
    return math.ceil(letters / 4 + digits + signs * 0.7 + wide / 3)


def estimate_tokens(message: LLMMessage) -> int:
    """A picture counts as one of middling size does at OpenAI."""
    parts: Sequence[Part] = [message.content] if isinstance(message.content, str) else message.content
    if isinstance(message, AssistantMessage) and message.thought and not isinstance(message.content, str):
        parts = [message.thought, *parts]
    total = 0
    for part in parts:
        if isinstance(part, Image):
            total += 765
            continue
        if isinstance(part, FunctionCall):
            part = part.name + part.arguments
        elif isinstance(part, FunctionExecutionResult):
            part = part.content
        total += 4 + _text_tokens(part)
    return total

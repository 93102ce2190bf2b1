"""A record's messages as lines of text. What was said is indented, so it cannot pass for a heading."""

import zlib
from collections.abc import Iterator
from typing import Any

from greenroom.agents.messages import (
    AnyMessage,
    HandoffMessage,
    MultiModalMessage,
    SelectSpeakerEvent,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    UserInputRequestedEvent,
)
from greenroom.agents.models import Image
from greenroom.state import Recording

from ._output import one_line
from ._saved import Turns, load_message, read_state
from ._sources import faults_in


def read_turns(source: str, record: Recording | dict[str, Any]) -> Turns | None:
    """Each message with its turn, or None if the record is a state that holds no transcript."""
    with faults_in(source):
        if isinstance(record, Recording):
            return [(shown.turn, load_message(shown.message)) for shown in record.transcript]
        return read_state(record)


def last_turn(turns: Turns) -> int:
    return max((number for number, _ in turns), default=0)


def select(turns: Turns, turn: int | None, until: int | None) -> Turns:
    return [each for each in turns if turn in (None, each[0]) and (until is None or each[0] <= until)]


def lines(turns: Turns, *, tokens: bool) -> Iterator[tuple[int, str]]:
    """Each line with its turn."""
    heading = None
    for turn, message in turns:
        if isinstance(message, UserInputRequestedEvent):
            continue
        if heading != (heading := f"[{turn}] {one_line(message.source)}"):
            yield turn, heading
        for mark, text in parts_of(message):
            for index, line in enumerate(text.replace("\r\n", "\n").split("\n")):
                yield turn, f"  {'' if index else mark:2} {line}"
        if tokens and (usage := message.models_usage):
            yield turn, f"  #  {usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out"


def parts_of(message: AnyMessage) -> list[tuple[str, str]]:
    """Each with the mark of its kind."""
    match message:
        case ToolCallRequestEvent():
            return [("->", f"{call.name} {call.arguments}") for call in message.content]
        case ToolCallExecutionEvent():
            return [("!!" if r.is_error else "<-", f"{r.name} {r.content}") for r in message.content]
        case ThoughtEvent():
            return [("~", message.content)]
        case SelectSpeakerEvent():
            return [("=>", ", ".join(message.content))]
        case HandoffMessage():
            return [("", message.content), ("=>", message.target)]
        case MultiModalMessage():
            return [("", part if isinstance(part, str) else _image(part)) for part in message.content]
    return [("", message.to_text())]


def _image(image: Image) -> str:
    """With a checksum, so that two images differ in a diff."""
    return f"<image {zlib.crc32(image.to_base64().encode()):08x}>"

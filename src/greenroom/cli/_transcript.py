"""A record's messages as lines of text. What was said is indented, so it cannot pass for a heading.

Messages stay as their dumps, since loading their classes takes far longer than printing a conversation.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from greenroom.state import Recording, StateError

from ._output import one_line
from ._sources import faults_in

Dump = Mapping[str, Any]
Transcript = list[tuple[int, Dump]]


def read_turns(source: str, record: Recording | dict[str, Any]) -> Transcript | None:
    """Each message with its turn, or None if the record is a state that holds no transcript."""
    with faults_in(source):
        if isinstance(record, Recording):
            return [(shown.turn, _checked(shown.message)) for shown in record.transcript]
        from ._saved import read_state

        return read_state(record)


def _checked(message: Any) -> Dump:
    match message:
        case {"type": str(), "source": str()}:
            return dict(message)
    raise StateError("a message must be an object with a 'type' and a 'source'")


def last_turn(turns: Transcript) -> int:
    return max((number for number, _ in turns), default=0)


def select(turns: Transcript, turn: int | None, until: int | None) -> Transcript:
    return [each for each in turns if turn in (None, each[0]) and (until is None or each[0] <= until)]


def lines(turns: Transcript, *, tokens: bool) -> Iterator[tuple[int, str]]:
    """Each line with its turn."""
    heading = None
    for turn, message in turns:
        if message["type"] == "UserInputRequestedEvent":
            continue
        if heading != (heading := f"[{turn}] {one_line(message['source'])}"):
            yield turn, heading
        for mark, text in parts_of(message):
            for index, line in enumerate(text.replace("\r\n", "\n").split("\n")):
                yield turn, f"  {'' if index else mark:2} {line}"
        if tokens and (usage := usage_of(message)):
            yield turn, "  #  {:,} tokens in, {:,} out".format(*usage)


def usage_of(message: Dump) -> tuple[int, int] | None:
    """The tokens that its model read and wrote."""
    match message.get("models_usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return read, written
    return None


def parts_of(message: Dump) -> list[tuple[str, str]]:
    """Each with the mark of its kind."""
    with StateError.at():
        match message["type"], message.get("content"):
            case "ToolCallRequestEvent", list(calls):
                return [("->", f"{call['name']} {call['arguments']}") for call in calls]
            case "ToolCallExecutionEvent", list(results):
                return [("!!" if r.get("is_error") else "<-", f"{r['name']} {r['content']}") for r in results]
            case "ThoughtEvent", str(text):
                return [("~", text)]
            case "SelectSpeakerEvent", list(names):
                return [("=>", ", ".join(names))]
            case "HandoffMessage", str(text):
                return [("", text), ("=>", str(message["target"]))]
            case "MultiModalMessage", list(parts):
                return [("", part if isinstance(part, str) else _image(part["data"])) for part in parts]
            case _, str(text):
                return [("", text)]
        from ._saved import load_message

        return [("", load_message(message).to_text())]


def _image(base64: str) -> str:
    """With a checksum, so that two images differ in a diff."""
    return f"<image {zlib.crc32(base64.encode()):08x}>"

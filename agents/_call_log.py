"""What became of each call in a turn, so that its agent can be told if the turn is given up."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from greenroom.runtime._internal import turn_local

from .messages import AnyMessage, BaseChatMessage, TextMessage

NOT_STARTED = "This call never started: the turn was cut short before it ran."
CUT_OFF = "This call was cut off, so its outcome is unknown. It may have taken effect."


@dataclass(slots=True, eq=False)
class CallNote:
    name: str = ""
    arguments: str = ""
    started: bool = True
    result: Callable[[], str] | None = None
    failed: bool = False
    inner: list[CallNote] = field(default_factory=list)
    schema: object = None
    """Of the arguments, as the model was offered it."""
    remark: str = ""
    """What the person who approved it added."""
    said: list[AnyMessage] = field(default_factory=list)
    is_kept: bool = False
    """Whether an agent has put it in its own context."""
    awaits_call: bool = False
    """It is a model's request, and the first call that is made in it is what was asked for."""

    def around(self) -> _Around:
        """Calls in the block are noted as its parts."""
        return _Around(self)

    def end(self, text: str, *, failed: bool = False) -> None:
        self.result, self.failed = partial(str, text), failed

    def fate(self) -> str:
        if self.result is not None:
            return self.result() + self.remark
        if not self.started:
            return NOT_STARTED
        return f"{CUT_OFF} It had made these calls: {_line(listed(self.inner))}" if self.inner else CUT_OFF


current_note: ContextVar[CallNote | None] = turn_local("greenroom.call_note", None)


class _Around:
    __slots__ = ("_note", "_token")

    def __init__(self, note: CallNote) -> None:
        self._note = note

    def __enter__(self) -> None:
        self._token = current_note.set(self._note)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        current_note.reset(self._token)


def note_call(name: str, arguments: str) -> CallNote:
    outer: CallNote | None = current_note.get()
    if outer is not None and outer.awaits_call:
        outer.awaits_call = False
        return outer
    note = CallNote(name, arguments)
    pass_up([note])
    return note


def pass_up(notes: Sequence[CallNote]) -> None:
    if (outer := current_note.get()) is not None:
        outer.inner += notes


def listed(notes: Sequence[CallNote]) -> list[dict[str, str]]:
    return [{"call": note.name, "arguments": note.arguments, "result": note.fate()} for note in notes]


def reminder(calls: list[dict[str, str]]) -> TextMessage:
    """For an agent whose state has no trace of these calls."""
    text = f"Your last turn was cut short, after these calls: {_line(calls)}"
    return TextMessage(content=text, source="tool", metadata={"reminder": "calls"})


def is_reminder(message: BaseChatMessage) -> bool:
    return message.source == "tool" and "reminder" in message.metadata


def _line(calls: list[dict[str, str]]) -> str:
    """As one line of JSON, so that no code block in it can be taken for a request to run it."""
    return json.dumps(calls, ensure_ascii=False)

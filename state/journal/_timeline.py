"""A recording divided into tasks and turns, with what became of each call. It is for showing to a person."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, Literal

from greenroom.runtime._internal import load_error

from .._errors import UnknownConversationError
from ..steps._log import STEP_RECORDS, Entry, Record, StepLog
from ._head import Head
from ._recording import Recording
from ._streams import Streams

Kind = Literal["task", "turn", "open", "given_up", "stop", "load"]
Fate = Literal["ran", "failed", "running", "unknown", "waiting", "approved", "denied", "expired", "not_run"]


@dataclass(slots=True)
class Effect:
    actor: str
    name: str
    arguments: str | None
    """As JSON, if a model or a person has seen them. Those of any other step stay in the journal."""
    fate: Fate
    approval: Record | None
    """If a person has said yes or no: `approved`, and any `by`, `reason` and edited `arguments`."""
    places: list[tuple[int, int]] = field(default_factory=list)
    """Its request and its result, each as a message's index and a position in that message."""


@dataclass(slots=True)
class ModelCall:
    number: int
    """For `prompt_of`."""
    actor: str
    usage: Record | None


@dataclass(slots=True)
class Section:
    """The messages from `start` up to `end`. A `load` has none, and marks where the thread was replaced."""

    kind: Kind
    turn: int
    start: int
    end: int
    speakers: list[str] = field(default_factory=list)
    typed: list[int] = field(default_factory=list)
    """The messages that a person wrote."""
    effects: list[Effect] = field(default_factory=list)
    model_calls: list[ModelCall] = field(default_factory=list)


class Timeline:
    """Keeps up with one recording, reading each record once."""

    def __init__(self) -> None:
        self.last_time = 0.0
        """Of the last record that has a time."""
        self._lock = Lock()
        self._closed: list[Section] = []
        self._read = self._turns = self._start = 0
        self._begin()

    def sections(self, recording: Recording) -> list[Section]:
        """Only the last can still change, and only if it is `open`."""
        with self._lock:
            for record in recording._records[self._read :]:
                self._absorb(record)
                self._read += 1
            return [*self._closed, self._section("open")] if self._has_begun else list(self._closed)

    @property
    def _has_begun(self) -> bool:
        return bool(self._speakers or self._messages or self._log.entries)

    def _begin(self) -> None:
        self._log = StepLog()
        self._speakers: list[str] = []
        self._messages: list[Record] = []
        self._model_calls: list[ModelCall] = []

    def _absorb(self, record: Record) -> None:
        kind = record["kind"]
        self.last_time = record.get("at", self.last_time)
        if kind in STEP_RECORDS:
            self._log.absorb(record)
            if "prompt_patch" in record:
                actor = self._log.entries[record["key"]].actor
                self._model_calls.append(ModelCall(self._read, actor, record.get("value", {}).get("usage")))
        elif kind == "speakers":
            self._speakers = list(record["names"])
        elif (kind in ("task", "load", "abandon") and self._has_begun) or (kind == "stop" and self._speakers):
            self._close("given_up")
        self._messages += record.get("messages", ())
        if kind in ("task", "turn") or (kind == "stop" and self._has_begun) or _replaces_thread(record):
            self._close(kind)

    def _close(self, kind: Kind) -> None:
        self._closed.append(section := self._section(kind))
        self._turns += kind == "turn"
        self._start = section.end
        self._begin()

    def _section(self, kind: Kind) -> Section:
        turn = self._turns + (kind in ("turn", "open", "given_up"))
        messages = list(enumerate(self._messages, self._start))
        section = Section(kind, turn, self._start, self._start + len(messages), self._speakers)
        if kind == "turn" and not self._speakers:  # of a saved state, which has no record of choices
            section.speakers = [message["source"] for message in self._messages[-1:]]
        section.typed = [index for index, _ in messages] if kind == "task" else list(_answers(messages))
        section.model_calls = list(self._model_calls)
        entries = [each for each in self._log.entries.values() if each.kind in ("tool", "step", "message")]
        effects = {entry.key: _effect(entry, is_open=kind == "open") for entry in entries}
        _place(messages, entries, effects)
        section.effects = list(effects.values())
        return section


def prompt_of(recording: Recording, number: int) -> Record:
    """All that a model was sent in one call, and its `reply` unless it failed."""
    records = recording._records[: number + 1]
    if len(records) <= number or "prompt_patch" not in records[-1]:
        raise UnknownConversationError(f"{recording.id!r} has no model call {number}")
    head, streams = Head(), Streams()
    for record in records[:-1]:
        head.absorb(streams.expand(record, head.turn_record.log))
    call = streams.expand(records[-1], head.turn_record.log, whole=True)
    return {**call["input"], "reply": call.get("value")}


@dataclass(slots=True)
class Failure:
    turn: int
    actor: str
    name: str
    error: str
    """The exception's class."""
    text: str


def failures_of(recording: Recording) -> list[Failure]:
    if not any("error" in record for record in recording._records):
        return []  # with no need to follow each turn
    return [
        Failure(playback.turn, entry.actor, entry.name, type(error).__name__, str(error))
        for playback in recording.playbacks()
        for entry in playback.log.entries.values()
        if entry.outcome and "error" in entry.outcome
        for error in [load_error(entry.outcome["error"])]
    ]


def _replaces_thread(record: Record) -> bool:
    """A fork's edits change the transcript along with the thread."""
    if record["kind"] != "load" or record.get("edits"):
        return False
    paths = (list(change[0]) for change in record["patch"])
    return any(
        path[2:3] == ["message_thread"] or path in ([], ["agent_states"], ["team_id"]) for path in paths
    )


def _answers(messages: list[tuple[int, Record]]) -> Iterator[int]:
    asked = set[str]()
    for index, message in messages:
        if message["type"] == "UserInputRequestedEvent":
            asked.add(message["source"])
        elif message["source"] in asked:
            asked.remove(message["source"])
            yield index


def _effect(entry: Entry, *, is_open: bool) -> Effect:
    ask = entry.asks.get("approval", {})
    approval = None
    if "answer" in ask and "expired" not in ask:
        approval = {"approved": ask["answer"], **ask.get("approval", {})}
    is_known = entry.key.endswith("/call") or entry.asks
    arguments = json.dumps(entry.input, ensure_ascii=False, default=str) if is_known else None
    return Effect(entry.actor, entry.name, arguments, _fate(entry, is_open), approval)


def _fate(entry: Entry, is_open: bool) -> Fate:
    if entry.approved is False:
        return "expired" if "expired" in entry.asks["approval"] else "denied"
    if entry.outcome is not None:
        return "failed" if "error" in entry.outcome else "ran"
    if entry.in_doubt:
        return "running" if is_open and not (entry.lost or "outcome" in entry.asks) else "unknown"
    if entry.effect_key:
        return "failed"
    if not is_open:
        return "not_run"
    return "approved" if entry.approved else "waiting"


def _place(messages: list[tuple[int, Record]], entries: list[Entry], effects: dict[str, Effect]) -> None:
    """A step does not hold its call's id, so it is found by its name, its arguments and its order."""
    unplaced, by_id = sorted(entries, key=_repeat), dict[tuple[str, str], list[Effect]]()
    for index, message in messages:
        source = message["source"]
        if message["type"] == "ToolCallRequestEvent":
            for position, call in enumerate(message["content"]):
                wanted = call["name"], _parsed(call["arguments"])
                equals = [entry for entry in unplaced if (entry.name, entry.input) == wanted]
                if equals := [each for each in equals if source in each.actor.split("/")] or equals:
                    unplaced.remove(equals[0])
                    effects[equals[0].key].places.append((index, position))
                    by_id.setdefault((source, call["id"]), []).append(effects[equals[0].key])
        elif message["type"] == "ToolCallExecutionEvent":
            for position, result in enumerate(message["content"]):
                if requested := by_id.get((source, result["call_id"])):
                    requested.pop(0).places.append((index, position))


def _repeat(entry: Entry) -> int:
    """Which of several equal calls it is. They are recorded in any order, but keyed in the model's."""
    number = entry.key.removesuffix("/call").rpartition("/")[2].partition(".")[2]
    return int(number) if number.isdecimal() else 0


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments.strip() or "{}", parse_constant=str)
    except (ValueError, RecursionError):
        return arguments

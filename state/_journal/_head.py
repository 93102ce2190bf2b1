"""Where a conversation stands, as its records tell it. Readers and the writer share this reckoning."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .._steps import Ask
from ._format import Record

Status = Literal["running", "waiting", "idle", "failed"]

BOUNDARIES = ("task", "turn", "stop", "load")


@dataclass(slots=True)
class Chapter:
    """What was recorded since a boundary: the open turn or, once `end` is set, a finished one."""

    turn: int
    attempt: int = 0
    speakers: list[str] | None = None
    steps: dict[str, Record] = field(default_factory=dict)
    shown: list[Any] = field(default_factory=list)
    asks: dict[str, Record] = field(default_factory=dict)
    answers: dict[str, Any] = field(default_factory=dict)
    end: Record | None = None

    @property
    def key(self) -> str:
        """The root of its steps' keys. A turn taken again after `abandon` must not reuse them."""
        return f"{self.turn}.{self.attempt}" if self.attempt else str(self.turn)


class Head:
    def __init__(self) -> None:
        self.label = ""
        self.parent: tuple[str, int] | None = None
        self.turns = 0
        self.reason: str | None = None
        self.chapter = Chapter(1)
        self.answered: set[str] = set()
        self._status: Status = "idle"

    @property
    def waiting(self) -> list[Ask]:
        asks = (ask for id, ask in self.chapter.asks.items() if id not in self.answered)
        return [Ask(ask["id"], ask["ask"], ask["prompt"], ask["actor"]) for ask in asks]

    @property
    def status(self) -> Status:
        return "running" if self._status == "waiting" and not self.waiting else self._status

    @property
    def turn_is_open(self) -> bool:
        chapter = self.chapter
        return self.status == "running" or bool(chapter.speakers or chapter.steps or chapter.shown)

    def absorb(self, record: Record) -> None:
        chapter = self.chapter
        match record["kind"]:
            case "step":
                chapter.steps[record["key"]] = record
            case "speakers":
                chapter.speakers = record["names"]
            case "shown":
                chapter.shown += record["messages"]
            case "turn":
                chapter.end, self.turns = record, self.turns + 1
                self.chapter = Chapter(self.turns + 1)
            case "task" | "stop" | "load":
                chapter.end = record
                begun = bool(chapter.speakers or chapter.steps)
                self.chapter = Chapter(chapter.turn, chapter.attempt + begun)
            case "ask":
                chapter.asks[record["id"]] = record
            case "answer":
                chapter.answers[record["id"]] = record["value"]
                self.answered.add(record["id"])
            case "run":
                self._status, self.reason = "running", None
            case "end":
                self._status, self.reason = record["status"], record["reason"]
            case "abandon":
                if self._status in ("waiting", "failed"):  # that reason goes with the turn
                    self.reason = None
                self._status, self.chapter = "idle", Chapter(chapter.turn, chapter.attempt + 1)
            case "open":
                self.label = record["label"]
            case "fork":
                self._status, self.parent = "idle", (record["parent"], self.turns)
            case unknown:
                raise ValueError(f"unknown kind of record {unknown!r}")

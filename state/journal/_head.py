"""Where a conversation stands, as its records tell it. Readers and the writer share this reckoning."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..steps._step import Ask
from ._format import Record

Status = Literal["running", "waiting", "idle", "failed"]

BOUNDARIES = ("task", "turn", "stop", "load")


@dataclass(slots=True)
class TurnRecord:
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
        self.turn_record = TurnRecord(1)
        self.answered: set[str] = set()
        self._status: Status = "idle"

    @property
    def waiting(self) -> list[Ask]:
        asks = (ask for id, ask in self.turn_record.asks.items() if id not in self.answered)
        return [Ask(ask["id"], ask["ask"], ask["prompt"], ask["actor"]) for ask in asks]

    @property
    def status(self) -> Status:
        return "running" if self._status == "waiting" and not self.waiting else self._status

    @property
    def turn_is_open(self) -> bool:
        turn_record = self.turn_record
        return self.status == "running" or bool(
            turn_record.speakers or turn_record.steps or turn_record.shown
        )

    def absorb(self, record: Record) -> None:
        turn_record = self.turn_record
        match record["kind"]:
            case "step":
                turn_record.steps[record["key"]] = record
            case "speakers":
                turn_record.speakers = record["names"]
            case "shown":
                turn_record.shown += record["messages"]
            case "turn":
                turn_record.end, self.turns = record, self.turns + 1
                self.turn_record = TurnRecord(self.turns + 1)
            case "task" | "stop" | "load":
                turn_record.end = record
                begun = bool(turn_record.speakers or turn_record.steps)
                self.turn_record = TurnRecord(turn_record.turn, turn_record.attempt + begun)
            case "ask":
                turn_record.asks[record["id"]] = record
            case "answer":
                turn_record.answers[record["id"]] = record["value"]
                self.answered.add(record["id"])
            case "run":
                self._status, self.reason = "running", None
            case "end":
                self._status, self.reason = record["status"], record["reason"]
            case "abandon":
                if self._status in ("waiting", "failed"):  # that reason goes with the turn
                    self.reason = None
                self._status, self.turn_record = "idle", TurnRecord(turn_record.turn, turn_record.attempt + 1)
            case "open":
                self.label = record["label"]
            case "fork":
                self._status, self.parent = "idle", (record["parent"], self.turns)
            case unknown:
                raise ValueError(f"unknown kind of record {unknown!r}")

"""Where a conversation stands, as its records tell it. Readers and the writer share this reckoning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .._context import Setting
from .._snapshot import History
from ..steps._ask import Ask
from ..steps._log import FORMAT, STEP_RECORDS, Entry, Record, StepLog
from ._answers import ask_of
from ._usage import Usage

Status = Literal["running", "waiting", "idle", "failed", "retrying"]

BOUNDARIES = ("task", "turn", "stop", "load")
ANYWHERE = "*"  # where a step lay, in a format that kept no record of an effect around it that was cut off


@dataclass(slots=True)
class TurnRecord:
    """What was recorded since a boundary: the open turn or, once `end` is set, a finished one."""

    turn: int
    attempt: int = 0
    format: int = FORMAT
    """That in which it was begun, which it keeps to its end."""
    speakers: list[str] | None = None
    log: StepLog = field(default_factory=StepLog)
    shown: list[Any] = field(default_factory=list)
    end: Record | None = None

    @property
    def key(self) -> str:
        """The root of its steps' keys."""
        return f"{self.turn}.{self.attempt}" if self.attempt else str(self.turn)

    @property
    def has_calls(self) -> bool:
        """Whether its agents would have anything to keep, if it were given up."""
        return any(entry.kind in ("tool", "step", "message") for entry in self.log.entries.values())

    @property
    def has_begun(self) -> bool:
        return bool(self.speakers or self.log.entries or self.shown)


class Head:
    def __init__(self) -> None:
        self.label = ""
        self.rerun_of: str | None = None
        self.owner: str | None = None
        self.context: Record | None = None
        self.is_hosted = False
        self.is_edited = False
        """A fork has changed its past, and no team has yet decided what follows from that."""
        self._task_context: Record | None = None  # if the latest task has its own
        self.born = 0.0
        """When it was opened, forked or first stored, which tells it from an earlier one of the same id."""
        self.messages, self.usage = 0, Usage()
        self.signals: dict[str, Record] = {}
        """Those that no wait has taken yet, by id."""
        self.requests: dict[str, str] = {}
        """The id of each task and command that a host has passed on, with a digest of it."""
        self.changes: list[tuple[Status, str | None, int]] = []
        """Each new status, with its ending and the number of turns."""
        self.retries, self._retry_at = 0, None
        self.parent: tuple[str, int] | None = None
        self.turns = 0
        self.reason: str | None = None
        self.ending: str | None = None
        """How the last run ended: the kind of its stop, `cancelled`, or the class of its error."""
        self.failed_in: str | None = None
        """The agent whose error that was."""
        self.turn_record = TurnRecord(1)
        self.answered: set[str] = set()
        self.given_up: list[tuple[str | None, Entry]] = []
        """The effects and refusals of the turns given up since the last task or turn, each with the
        idempotency key of the effect that it lay within."""
        self.deaths = 0
        """How many runs in a row have died with no progress, counting one that is under way."""
        self.is_building = False
        """Whether the last of those has yet to get further than building its team."""
        self._status: Status = "idle"
        self._news: tuple[str, ...] = ()  # the signals and answered asks that may yet win a race, by id

    @property
    def setting(self) -> Setting:
        """That of the latest task, in which any turn that follows it runs."""
        return Setting(self.context_for(self._task_context), self.is_hosted)

    def context_for(self, sent: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """A task runs with the context that it was sent with, or else with the conversation's."""
        return (self.context or {}) if sent is None else sent

    @property
    def open_asks(self) -> list[Record]:
        """Those that have no answer, nor a signal that came in time and will give them one."""
        if not self.turn_record.log.asks:
            return []
        asks = [ask for ask in self.turn_record.log.asks.values() if "answer" not in ask]
        for signal in self.signals.values() if asks else ():
            ask = next((ask for ask in asks if ask.get("signal") == signal["name"]), None)
            if ask and signal.get("at", 0.0) < ask.get("expires", math.inf):
                asks.remove(ask)
        return asks

    @property
    def waiting(self) -> list[Ask]:
        return list(map(ask_of, self.open_asks))

    @property
    def due(self) -> float | None:
        """When an ask expires, or the run is to be tried again."""
        if self._status == "retrying":
            return self._retry_at
        if not self.turn_record.log.asks:
            return None
        return min((ask["expires"] for ask in self.open_asks if "expires" in ask), default=None)

    @property
    def status(self) -> Status:
        goes_on = self._status == "waiting" and (self._news or not self.open_asks)
        return "running" if goes_on else self._status

    @property
    def earlier_deaths(self) -> int:
        """For a run that is about to begin."""
        return max(self.deaths - self.is_building, 0)

    @property
    def turn_is_open(self) -> bool:
        return self.status in ("running", "retrying") or self.turn_record.has_begun

    def absorb(self, record: Record) -> None:
        format, turn_record = record.get("format", FORMAT), self.turn_record
        if format < turn_record.format or (format > turn_record.format and not self.turn_is_open):
            turn_record.format = format
        self._absorb(record)
        if self.turn_record is not turn_record:
            self.turn_record.format = format
        if "request" in record:
            self.requests[record["request"][0]] = record["request"][1]
        if "messages" in record:
            messages = record["messages"]
            messages = messages.since() if type(messages) is History else messages
            self.messages += len(messages)
            self.usage.add_messages(messages if record["kind"] != "task" else ())
        elif "at" in record and self.status != (self.changes[-1][0] if self.changes else "idle"):
            self.changes.append(
                (self.status, self.ending if self.status == self._status else None, self.turns)
            )

    def _absorb(self, record: Record) -> None:
        turn_record, kind = self.turn_record, record["kind"]
        if kind in STEP_RECORDS:
            self._absorb_step(record)
            return
        match kind:
            case "speakers":
                turn_record.speakers = record["names"]
            case "shown":
                turn_record.shown += record["messages"]
            case "turn":
                turn_record.end, self.turns = record, self.turns + 1
                self.turn_record, self.given_up, self.deaths = TurnRecord(self.turns + 1), [], 0
                self.is_edited = False
            case "task" | "stop" | "load":
                self._give_up(record, again=bool(turn_record.speakers or turn_record.log.entries))
                if kind != "stop":
                    self.given_up = []
                self.is_edited = "edits" in record
                if kind == "task":
                    self._task_context = record.get("context")
            case "run":
                self._status, self.reason, self.ending = "running", None, None
                self.deaths, self.is_building, self._news = self.earlier_deaths + 1, False, ()
            case "build":
                self.deaths, self.is_building = self.deaths + 1, True
            case "end":
                self._status, self.reason, self.deaths = record["status"], record["reason"], 0
                self.ending, self._retry_at = record.get("ending"), record.get("retry_at")
                self.failed_in = record.get("agent")
                self.retries = self.retries + 1 if self._retry_at else 0
            case "abandon":
                if self._status in ("waiting", "failed", "retrying"):  # that reason goes with the turn
                    self.reason = self.ending = None
                self._status = "idle"
                self._give_up(record, again=True)
            case "open" | "about":
                self.is_hosted = record.get("hosted", self.is_hosted)
                self.rerun_of = record.get("rerun_of", self.rerun_of)
                self.label, self.born = record.get("label", self.label), self.born or record["at"]
                self.owner, self.context = (
                    record.get("owner", self.owner),
                    record.get("context", self.context),
                )
            case "signal":
                waiting, self.signals[record["id"]] = len(self.open_asks), record
                if len(self.open_asks) < waiting and turn_record.format > 2:
                    self._news += (record["id"],)
            case "upgrade" | "request":
                pass
            case "fork":
                self._status, self.parent, self.given_up = "idle", (record["parent"], self.turns), []
                self.born, self.requests, self.signals = record["at"], {}, {}
            case unknown:
                raise ValueError(f"unknown kind of record {unknown!r}")

    def _absorb_step(self, record: Record) -> None:
        self.turn_record.log.absorb(record)
        match record["kind"]:
            case "answer":
                self.answered.add(record["id"])
                self._use_up(record.get("signal", ""))
                log = self.turn_record.log
                if log.may_race(log.asks[record["id"]]) and self.turn_record.format > 2:
                    self._news += (record["id"],)
            case "step":
                self.deaths, self.retries = 0, self.retries * ("value" not in record)
                if record.get("step") == "model" and "value" in record:
                    self.usage.add_call(record)
                elif (entry := self.turn_record.log.entries[record["key"]]).kind == "input":
                    value = record.get("value")
                    self._use_up(value.get("signal", "") if isinstance(value, dict) else "")
                    self._use_up(*(ask["id"] for ask in entry.asks.values()))
            case "start" if self.given_up:
                self.given_up = [each for each in self.given_up if each[1].effect_key != record["effect_key"]]

    def _use_up(self, *ids: str) -> None:
        """The code has heard of these signals or answers."""
        self._news = tuple(id for id in self._news if id not in ids)
        for id in ids:
            self.signals.pop(id, None)

    def _give_up(self, record: Record, again: bool) -> None:
        turn_record, log = self.turn_record, self.turn_record.log
        for entry in log.entries.values():
            if entry.kind != "input" and (entry.effect_key or entry.approved is False):
                around = log.around(entry.key)
                unknown = ANYWHERE if turn_record.format == 1 else None
                self.given_up.append((around.effect_key if around else unknown, entry))
        turn_record.end, self.deaths = record, 0
        self.turn_record = TurnRecord(turn_record.turn, turn_record.attempt + again)

"""A conversation divided by its tasks, for callers that want the reply to one of them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from greenroom.state import Recording, Status


class Answer(NamedTuple):
    ask: str
    position: int
    """How many messages the transcript had by then."""
    has_key: bool
    """A protocol's answer has one. The page's has none, nor has an expiry."""


@dataclass(slots=True, eq=False)
class Exchange:
    """A task, and all that followed it up to the next. Positions are in the transcript."""

    request: str | None
    start: int
    replies: int
    """Where the task's own messages end."""
    end: int | None = None
    """None for the latest."""
    last_turn: int | None = None
    status: Status = "running"
    ending: str | None = None
    failed_in: str | None = None
    asks: set[str] = field(default_factory=set)
    """All that it has put to a person, open or not."""
    answers: list[Answer] = field(default_factory=list)
    changed: float = 0.0
    """When it began, was answered or came to its present status, in seconds since the epoch."""

    @property
    def is_over(self) -> bool:
        return self.end is not None or self.status in ("idle", "failed")


class Exchanges:
    """Call `update` whenever the recording may have grown."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.all: list[Exchange] = []
        self.by_request: dict[str, tuple[Exchange, int]] = {}
        """For each task and answer, its exchange and where the messages that follow it start."""
        self._records = self._messages = self._turns = 0
        self._now = 0.0  # of the last record that has a time
        self.update()

    def update(self) -> None:
        for record in self.recording._records[self._records :]:
            self._records += 1
            start, self._now = self._messages, record.get("at", self._now)
            self._messages += len(record.get("messages", ()))
            self._turns += record["kind"] == "turn"
            if record["kind"] == "task":
                self._begin(record, start)
            elif self.all:
                self._absorb(self.all[-1], record)

    def _begin(self, record: dict[str, Any], start: int) -> None:
        if self.all:
            self.all[-1].end, self.all[-1].last_turn = start, self._turns
        request = record["request"][0] if "request" in record else None
        self.all.append(exchange := Exchange(request, start, self._messages, changed=self._now))
        if request:
            self.by_request[request] = exchange, self._messages

    def _absorb(self, exchange: Exchange, record: dict[str, Any]) -> None:
        match record["kind"]:
            case "ask" if record["ask"] != "signal":
                exchange.asks.add(record["id"])
            case "answer":
                request, digest = record.get("request", (None, ""))
                exchange.answers.append(Answer(record["id"], self._messages, bool(digest)))
                exchange.changed = self._now
                if digest:
                    self.by_request[request] = exchange, self._messages
            case "fork":
                self.by_request.clear()
            case "abandon" if not exchange.is_over:
                exchange.status, exchange.ending, exchange.changed = "idle", "cancelled", self._now
            case "end":
                status, ending = record["status"], record.get("ending")
                # The next task does these: it fails to start, or clears a failed turn away.
                if (exchange.status, status) == ("idle", "failed"):
                    return
                if (exchange.status, ending) == ("failed", "cancelled"):
                    return
                exchange.status, exchange.ending, exchange.failed_in = status, ending, record.get("agent")
                exchange.changed = self._now

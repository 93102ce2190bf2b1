"""What is on record of the steps of one turn or one handler. See docs/reference/journal.md."""

from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any, Literal, NamedTuple, TypeVar

from .._compare import difference
from .._snapshot import thaw

T = TypeVar("T")
Record = dict[str, Any]
StepKind = Literal["model", "lookup", "choice", "tool", "step", "message", "input"]

FORMAT = 3

EFFECTS = frozenset({"tool", "step", "message", "input"})
"""The kinds of step that must not happen twice. A person's input counts as one."""

STEP_RECORDS = frozenset(
    {"start", "step", "cancel", "retry", "reject", "ask", "answer", "callback", "passed"}
)


class Event(NamedTuple):
    """Something that the code saw happen to a step. A `callback` is a call that came back by way of it."""

    key: str
    kind: Literal["start", "end", "cancel", "callback", "run"]


@dataclass(slots=True, eq=False)
class Call:
    """A step as the code asks for it."""

    key: str
    actor: str
    kind: str
    name: str
    input: Any
    """As JSON, which people can read but which does not tell a `Deposit` from a `Withdrawal`."""
    fingerprint: str = ""
    """A digest of all that the input leaves out. Empty if it leaves out nothing, or was never recorded."""
    task: str = ""
    """Which task made it, among several that make equal calls."""
    in_task: bool = False
    """Whether it runs in a task that the turn's own code started."""
    follows: "Entry | None" = None
    """An equal call that had failed before this one was asked for. This is its second try."""
    own_key: str | None = None
    """The idempotency key that its user gives it."""
    length: float | None = None
    """Of a sleep. It may differ from run to run, so it only tells another task's sleep from this one."""

    @property
    def title(self) -> str:
        """In an error's words."""
        return "a model call" if self.kind == "model" else f"the {self.kind} {self.name!r}"

    def has_fingerprint_of(self, other: "Call") -> bool:
        return self.fingerprint == other.fingerprint or not (self.fingerprint and other.fingerprint)

    def repeats(self, other: "Call") -> bool:
        """Whether two calls from different turns or scopes ask for the same thing.

        A deploy may move a tool into or out of a workbench, whose calls are of the kind `step`.
        """
        is_same_kind = self.kind == other.kind or {self.kind, other.kind} == {"tool", "step"}
        is_equal = (self.name, self.input) == (other.name, other.input)
        return is_same_kind and is_equal and self.has_fingerprint_of(other)

    def may_race(self, ask: str) -> bool:
        """Whether its ask of this kind is a wait of the user's code, which may go on without the others."""
        return ask == "signal" or (ask, self.kind) == ("approval", "input")

    def difference(self, recorded: "Call", *, input_too: bool = True) -> str | None:
        """How it departs from the recorded call that stands in its place, if it does."""
        if self.title != recorded.title:
            return f"{self.title} stands where the record has {recorded.title}"
        if input_too and (today := thaw(self.input)) != recorded.input:
            return difference(f"the input of {self.title}", recorded.input, today)
        if input_too and self.kind != "model" and not self.has_fingerprint_of(recorded):
            return f"the input of {self.title} looks as it does in the record, but is of other types"
        return None


@dataclass(slots=True, eq=False)
class Entry(Call):
    """A step with all that is on record of it."""

    effect_key: str | None = None
    in_doubt: bool = False
    """It started, and its result is not on record."""
    lost: bool = False
    """It ended, but its result could not be recorded."""
    outcome: Record | None = None
    cancel: Record | None = None
    """Its code cancelled it, and so never saw an outcome, even if there is one."""
    asks: dict[str, Record] = field(default_factory=dict)
    """The latest ask of each kind. One that is answered has an `answer`."""

    @property
    def ending(self) -> Record | None:
        """The record of what its code saw. A step that has one never runs again."""
        return self.cancel or self.outcome

    @property
    def is_unknown(self) -> bool:
        """Whether it may or may not have had its effect."""
        return self.in_doubt or "timed_out" in (self.outcome or ())

    @property
    def approved(self) -> bool | None:
        return self.asks["approval"].get("answer") if "approval" in self.asks else None

    @property
    def has_happened(self) -> bool:
        """Whether the world outside may have changed because of it."""
        return self.kind in EFFECTS and (self.outcome is not None or self.in_doubt)

    @property
    def is_binding(self) -> bool:
        """Whether code that runs again has to come by it."""
        return self.has_happened or any("answer" in ask for ask in self.asks.values())


class StepLog:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.asks: dict[str, Record] = {}
        self.answered: dict[str, float] = {}
        """When each ask got its answer, by id and in that order."""
        self.events: dict[Event, Record] = {}
        """In the order in which they happened."""
        self.callbacks: dict[tuple[Any, ...], Event] = {}
        """By the request that each came back by way of, and its number there."""
        self.failed: dict[str, Entry] = {}
        """By idempotency key, the effects that failed or were cancelled, and have had no second try."""
        self.times: dict[str, str] = {}
        """When a handler made each of its messages."""

    def absorb(self, record: Record) -> None:
        if "times" in record:
            self.times.update(record["times"])
        match record["kind"]:
            case "start":
                entry = self._entry(record)
                entry.effect_key, entry.lost = record["effect_key"], False
                entry.in_doubt = entry.kind != "input"  # which starts only to reserve the id of its request
                entry.asks.pop("outcome", None)
                self.failed.pop(record["effect_key"], None)
                self.events.setdefault(Event(entry.key, "start"), record)
            case "step" if "lost" in record:
                self._entry(record).lost = True
            case "step":
                entry = self._entry(record)
                entry.outcome, entry.in_doubt, entry.lost = record, False, False
                put(self.events, Event(entry.key, "end"), record, _before(record))
                self._drop_open_asks(entry)
                value = record.get("value")  # a workbench gives its failure as a result
                if "error" in record or (type(value) is dict and value.get("is_error")):
                    self._note_failure(entry)
            case "cancel":
                entry = self._entry(record)
                entry.cancel = record  # any end keeps its place, since this may be taken back
                put(self.events, Event(entry.key, "cancel"), record, _before(record))
                self._drop_open_asks(entry)
                self._note_failure(entry)
            case "callback":
                event = self.callbacks[tuple(record["callback"])] = Event(record["key"], "callback")
                self.events[event] = record
            case "passed":
                self.events.pop(Event(record["key"], "end"), None)
            case "retry":
                self._reopen(
                    self.entries[record["key"]], is_uncaught="uncaught" in record, stays="stays" in record
                )
            case "reject":
                for key in record["keys"]:
                    self._forget(self.entries[key])
            case "ask":
                entry = self._entry(record)
                about = {"actor": entry.actor, "name": entry.name, "input": entry.input}
                entry.asks[record["ask"]] = self.asks[record["id"]] = {**record, **about}
            case "answer":
                details: Record = {name: record[name] for name in ("approval", "expired") if name in record}
                self.asks[record["id"]].update(details, answer=record["value"])
                self.answered[record["id"]] = record.get("at", 0.0)

    def may_race(self, ask: Record) -> bool:
        entry = self.entries.get(ask["key"])
        return entry is not None and entry.may_race(ask["ask"])

    def around(self, key: str) -> Entry | None:
        """The effect that a step lies within."""
        entries = (self.entries.get(outer) for outer in ancestors(key))
        return next((entry for entry in entries if entry and entry.effect_key), None)

    def _entry(self, record: Record) -> Entry:
        """A step's first record says what it is."""
        entry = self.entries.get(key := record["key"])
        if entry is None:
            what = record["actor"], record["step"], record["name"], record.get("input")
            known_by = record.get("fingerprint", ""), record.get("lane", ""), "in_task" in record
            entry = self.entries[key] = Entry(key, *what, *known_by, effect_key=record.get("effect_key"))
            entry.length = record.get("length")
        return entry

    def _note_failure(self, entry: Entry) -> None:
        if entry.effect_key and entry.kind != "input":
            self.failed[entry.effect_key] = entry

    def _drop_open_asks(self, entry: Entry) -> None:
        """No answer could change anything now."""
        for kind, ask in list(entry.asks.items()):
            if "answer" not in ask:
                del self.asks[entry.asks.pop(kind)["id"]]

    def _reopen(self, entry: Entry, *, is_uncaught: bool, stays: bool) -> None:
        """Take back a failure, a cancellation or a timer. Any other step that has a result keeps it."""
        was_cancelled, entry.cancel = entry.cancel is not None, None
        self.events.pop(Event(entry.key, "cancel"), None)
        self.failed.pop(entry.effect_key or "", None)
        stands = entry.outcome and not entry.outcome.keys() & {"error", "due"}  # a timer has the latter
        if stands or (entry.outcome and entry.kind == "tool" and not is_uncaught):
            return
        if not (stays or (entry.kind in EFFECTS and (entry.effect_key or entry.asks))):
            self._forget(entry)
        else:
            is_unknown = entry.in_doubt if was_cancelled else "timed_out" in (entry.outcome or ())
            entry.outcome, entry.in_doubt = None, is_unknown
            entry.asks.pop("reply", None)  # its request is sent again
            self.events.pop(Event(entry.key, "end"), None)

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry.key]
        self.events.pop(Event(entry.key, "end"), None)
        self.events.pop(Event(entry.key, "cancel"), None)


def _before(record: Record) -> Event | None:
    return Event(*record["before"]) if "before" in record else None


def put(events: dict[Event, T], event: Event, value: T, before: Event | None) -> None:
    """Add an event just `before` another, or else last."""
    later = list(dropwhile(before.__ne__, events)) if before else ()
    events[event] = value
    for each in later:
        events[each] = events.pop(each)


def ancestors(key: str) -> list[str]:
    """The keys of the scopes around a step, the innermost first."""
    keys = []
    while "/" in key:
        keys.append(key := key.rpartition("/")[0])
    return keys

"""What is on record of the steps of one turn or one handler. docs/journal.md describes the records."""

from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]

EFFECTS = frozenset({"tool", "step", "message", "input"})
"""The kinds of step that must not happen twice. A person's input counts as one."""

STEP_RECORDS = frozenset({"start", "step", "retry", "reject", "ask", "answer"})


@dataclass(slots=True)
class Entry:
    """All that is known of one step."""

    key: str
    actor: str
    kind: str
    name: str
    input: Any
    lane: str = ""
    effect_key: str | None = None
    in_task: bool = False
    in_doubt: bool = False
    """It started, and its result is not on record."""
    lost: bool = False
    """It ended, but its result could not be recorded."""
    outcome: Record | None = None
    asks: dict[str, Record] = field(default_factory=dict)
    """The latest ask of each kind. One that is answered has an `answer`."""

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

    def absorb(self, record: Record) -> None:
        match record["kind"]:
            case "start":
                entry = self._entry(record)
                entry.effect_key, entry.lost = record["effect_key"], False
                entry.in_doubt = entry.kind != "input"  # which starts only to reserve the id of its request
                entry.asks.pop("outcome", None)
            case "step" if "lost" in record:
                self._entry(record).lost = True
            case "step":
                entry = self._entry(record)
                entry.outcome, entry.in_doubt, entry.lost = record, False, False
                for kind in [kind for kind, ask in entry.asks.items() if "answer" not in ask]:
                    del self.asks[entry.asks.pop(kind)["id"]]  # no answer could change anything now
            case "retry":
                self.entries[record["key"]].in_doubt = False
            case "reject":
                for key in record["keys"]:
                    del self.entries[key]
            case "ask":
                entry = self._entry(record)
                about = {"actor": entry.actor, "name": entry.name, "input": entry.input}
                entry.asks[record["ask"]] = self.asks[record["id"]] = {**record, **about}
            case "answer":
                details: Record = {name: record[name] for name in ("approval", "expired") if name in record}
                self.asks[record["id"]].update(details, answer=record["value"])

    def around(self, key: str) -> Entry | None:
        """The effect that a step lies within."""
        entries = (self.entries.get(outer) for outer in ancestors(key))
        return next((entry for entry in entries if entry and entry.effect_key), None)

    def _entry(self, record: Record) -> Entry:
        """A step's first record says what it is."""
        entry = self.entries.get(key := record["key"])
        if entry is None:
            what = record["actor"], record["step"], record["name"], record.get("input")
            where = record.get("lane", ""), record.get("effect_key"), "in_task" in record
            entry = self.entries[key] = Entry(key, *what, *where)
        return entry


def ancestors(key: str) -> list[str]:
    """The keys of the scopes around a step, the innermost first."""
    return [key[:at] for at in range(len(key) - 1, -1, -1) if key[at] == "/"]


def title(step: Any) -> str:
    """A step or an entry, in an error's words."""
    return "a model call" if step.kind == "model" else f"the {step.kind} {step.name!r}"

"""How long a turn's earlier tries took, which its steps can't show by being read back."""

from collections.abc import Collection
from time import monotonic

from ._log import Entry, Record
from ._scope import Scope

_NOTICEABLE = 0.01  # seconds


class Stopwatch:
    """For one try at a turn or a handler. It goes on from the time that is on record."""

    def __init__(self, entries: Collection[Entry]) -> None:
        self._began = monotonic() - (max(map(spent_by, entries)) if entries else 0)

    def stamp(self, record: Record) -> None:
        if record["kind"] in ("step", "ask") and (spent := monotonic() - self._began) >= _NOTICEABLE:
            record["spent"] = round(spent, 3)


def spent_by(entry: Entry) -> float:
    """For how many seconds the turn had run, over all its tries, when the step last asked or ended."""
    return float(max(record.get("spent", 0) for record in (entry.outcome or {}, *entry.asks.values())))


def time_on_record() -> float:
    """The seconds that are on record for the turn of the team whose manager is running."""
    if (scope := Scope.current()) is None or scope.recorder is None or not scope.recorder.policy.is_live:
        return 0
    entries = scope.recorder.log.entries.values()
    times = [spent_by(entry) for entry in entries if entry.key.startswith(f"{scope.key}/")]
    # An inner team's turn begins with its first record, at some time into the turn around it.
    return max(times) - (times[0] if scope.edge else 0) if times else 0

"""How long a turn's earlier tries took, which its steps can't show by being read back."""

from ..steps._log import Entry
from ..steps._scope import Scope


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

"""Takes an open turn as a resume would, and stops before its first new call."""

from ..steps._ask import Suspended
from ..steps._log import EFFECTS, Record, title
from ..steps._recorder import Call
from ._playback import TurnRecorder


class DryRun(TurnRecorder):
    _saw_it_all = True

    def note(self, record: Record) -> None:
        entry = self.log.entries.get(record.get("key", ""))
        if record["kind"] == "step" and entry and entry.approved is None and "approval" in entry.asks:
            self.diverge(entry.actor, f"{title(entry)} waits for approval, and could no longer run")
        self.claims.claim_inside(record.get("key", ""))
        raise Suspended

    async def flush(self) -> None:
        """Nothing was noted."""

    async def recall(self, call: Call) -> Record | None:
        outcome = await super().recall(call)
        if outcome is None and call.kind not in EFFECTS:
            self._saw_it_all = False  # what follows depends on a reply that nobody has yet
            raise Suspended
        return outcome

    def unrecorded(self, call: Call) -> None:
        self._saw_it_all = False
        raise Suspended

    def finish_open(self) -> None:
        self.check()
        for entry in self.claims.left_over() if self._saw_it_all else ():
            if entry.is_binding or entry.asks:
                self.diverge(entry.actor, f"{title(entry)} is no longer called")

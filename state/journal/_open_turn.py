"""The turn that a conversation is in. Finished steps are read back; the others run and are recorded."""

from collections.abc import Sequence

from .._errors import ConversationError
from .._snapshot import thaw
from ..steps._log import EFFECTS, Entry, Record, title
from ..steps._positions import positional_key
from ..steps._recorder import Call
from ._head import ANYWHERE
from ._playback import TurnRecorder
from ._writer import Journal

_KINDS = {"step": "tool"}  # a deploy may move a tool into or out of a workbench, whose calls are steps


class OpenTurn(TurnRecorder):
    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.id, journal.head.turn_record)
        self._journal = journal

    @property
    def _is_current(self) -> bool:
        """A stray task may outlive its turn."""
        return self.turn_record is self._journal.head.turn_record

    def note(self, record: Record) -> None:
        if self._is_current:
            if "value" in record and record.get("step") != "model":
                record["value"] = thaw(record["value"])  # the caller has the value too, and may edit it
            self._journal.note(record)

    async def flush(self) -> None:
        if self._is_current:
            await self._journal.flush()

    def check(self) -> None:
        self._journal.check()
        super().check()

    async def recall(self, call: Call) -> Record | None:
        outcome = await super().recall(call)
        if outcome is None and call.kind in EFFECTS and (earlier := self._given_up(call)):
            return self._take_over(call, earlier)
        return outcome

    async def start(self, call: Call) -> str:
        if not self._is_current:
            raise ConversationError(f"The turn is over, so {title(call)} does not start")
        await self._journal.hold_lock()
        return await super().start(call)

    def new_key(self, call: Call) -> str:
        return positional_key(self.conversation, call.key) if self.positional else super().new_key(call)

    def was_declined(self, call: Call) -> bool:
        return any(entry.approved is False for entry in self._equals_given_up(call))

    def early_signal(self, name: str) -> Record | None:
        return next((each for each in self._journal.head.signals.values() if each["name"] == name), None)

    def choose_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        if self.turn_record.speakers is None:
            self.note({"kind": "speakers", "names": list(speakers)})
        return self.turn_record.speakers or speakers

    def _given_up(self, call: Call) -> Entry | None:
        if call.key in self.log.entries:
            return None
        return next((entry for entry in self._equals_given_up(call) if entry.effect_key), None)

    def _equals_given_up(self, call: Call) -> list[Entry]:
        wanted = call.actor, _KINDS.get(call.kind, call.kind), call.name, call.input
        return [
            entry
            for within, entry in self._journal.head.given_up
            if within in (call.within, ANYWHERE)
            and (entry.actor, _KINDS.get(entry.kind, entry.kind), entry.name, entry.input) == wanted
        ]

    def _take_over(self, call: Call, earlier: Entry) -> Record | None:
        """Go on from where an equal call stood when its turn was given up."""
        outcome = earlier.outcome
        kind = earlier.kind if outcome else call.kind  # it says how to read the outcome
        as_recorded = Call(call.key, call.actor, kind, call.name, call.input, call.lane, call.in_task)
        self.note_about(as_recorded, {"kind": "start", "effect_key": earlier.effect_key})
        if outcome is not None:
            outcome = {field: outcome[field] for field in ("value", "error") if field in outcome}
            if isinstance(value := outcome.get("value"), dict) and "state_version" in value:
                outcome["value"] = {**value, "given_up": True}
            self.note_outcome(call, outcome)
        elif earlier.lost:
            self.note_about(call, {"kind": "step", "lost": True})
        return outcome

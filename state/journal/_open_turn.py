"""The turn that a conversation is in. Finished steps are read back; the others run and are recorded."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import proxy

from .._snapshot import thaw
from ..steps._ask import AskKind
from ..steps._limit import Claim, GiveBack
from ..steps._log import EFFECTS, Call, Entry, Record
from ..steps._scope import stray_error
from ..steps._spent import Stopwatch
from ..steps._step import Step
from ._head import ANYWHERE
from ._playback import TurnPolicy
from ._writer import Journal


class OpenTurn(TurnPolicy):
    checks_fields = True

    def __init__(self, journal: Journal, is_cancelled: Callable[[], bool] = bool) -> None:
        super().__init__(journal.id, journal.head.turn_record)
        self._journal, self._is_cancelled = journal, is_cancelled
        self._stopwatch = Stopwatch(self.log.entries.values())

    def let_go(self) -> None:
        """The turn is over. From now on only a task that has outlived it keeps it, and no cycle does."""
        self.recorder, self._journal.on_news = proxy(self.recorder), None
        self._is_cancelled = partial(bool, self._is_cancelled())

    @property
    def _is_current(self) -> bool:
        """A stray task may outlive its turn."""
        return self.turn_record is self._journal.head.turn_record

    def write(self, record: Record, call: Call | None) -> None:
        if self._is_current:
            if "value" in record and record.get("step") != "model":
                record["value"] = thaw(record["value"])  # the caller has the value too, and may edit it
            self._stopwatch.stamp(record)
            self._journal.note(record)

    async def flush(self) -> None:
        if self._is_current:
            await self._journal.flush()

    def check(self) -> None:
        self._journal.check()

    @property
    def is_cut_off(self) -> bool:
        """Once the store has failed the run, a step that is cancelled keeps its open ask for the next."""
        return self._is_cancelled() or self._journal.fault is not None

    def on_new(self, call: Call) -> Record | None:
        if call.kind not in EFFECTS or call.key in self.log.entries:
            return None
        earlier = next((entry for entry in self._equals_given_up(call) if entry.effect_key), None)
        return self._take_over(call, earlier) if earlier else None

    async def prepare_effect(self) -> None:
        if not self._is_current:
            raise stray_error("an effect")

    async def take_share(self, claim: Claim) -> GiveBack:
        lease = self._journal.lease
        return await lease.shares.take(claim, lease.address)

    def was_declined(self, call: Call) -> bool:
        return any(entry.approved is False for entry in self._equals_given_up(call))

    def now(self) -> float:
        return self._journal.now()

    def blocks_for(self, call: Call, kind: AskKind) -> bool:
        """Any other ask comes from the library's own code, which lets the calls beside it finish."""
        return call.may_race(kind) and "order" not in self.index.lacks

    def kept_signal(self, name: str) -> Record | None:
        return next((each for each in self._journal.head.signals.values() if each["name"] == name), None)

    async def fetch_news(self, asks: list[Record]) -> None:
        if self._is_current:
            self._journal.on_news = self.recorder.hear

    def news_for(self, ask: Record) -> Record | None:
        if (kept := self.kept_signal(ask.get("signal", ""))) is None:
            return None
        return {"id": ask["id"], "at": kept.get("at", 0.0), "value": kept["value"], "signal": kept["id"]}

    def choose_speakers(self, speakers: Sequence[str]) -> Sequence[str]:
        if self.turn_record.speakers is None:
            self.write({"kind": "speakers", "names": list(speakers)}, None)
        return self.turn_record.speakers or speakers

    def _equals_given_up(self, call: Call) -> list[Entry]:
        around = call.within if isinstance(call, Step) else None
        return [
            entry
            for within, entry in self._journal.head.given_up
            if within in (around, ANYWHERE) and entry.actor == call.actor and call.repeats(entry)
        ]

    def _take_over(self, call: Call, earlier: Entry) -> Record | None:
        """Go on from where an equal call stood when its turn was given up."""
        outcome, recorder = earlier.outcome, self.recorder
        kind = earlier.kind if outcome else call.kind  # it says how to read the outcome
        what = call.key, call.actor, kind, call.name, call.input, call.fingerprint
        recorder.note(
            Call(*what, call.task, call.in_task), {"kind": "start", "effect_key": earlier.effect_key}
        )
        if outcome is not None:
            outcome = {field: outcome[field] for field in ("value", "error", "changes") if field in outcome}
            if isinstance(value := outcome.get("value"), dict) and "state_version" in value:
                outcome["value"] = {**value, "given_up": True}
            recorder.note_outcome(call, outcome)
        elif earlier.lost:
            recorder.note(call, {"kind": "step", "lost": True})
        return outcome

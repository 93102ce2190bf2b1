"""The steps of a rerun. Models and lookups are live. An effect is read back, or ends the rerun."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn
from uuid import uuid4

from greenroom.agents.models import CreateResult, RequestUsage
from greenroom.state import ConversationError, Scope, Step, Suspended, thaw
from greenroom.state._internal import EFFECTS, Call, Entry, Policy, Record
from greenroom.state.journal._internal import RerunJournal, index_by_content

from ._past import Round, Turn


class CostCapError(ConversationError):
    """A rerun would call a model though its `CostCap` is reached, or cannot be kept."""


class CostCap:
    """A limit in US dollars, which reruns may share. A call that is under way may overshoot it."""

    def __init__(self, usd: float) -> None:
        if not usd >= 0:
            raise ValueError(f"A cost cap is a number of dollars from 0 up, not {usd!r}")
        self.usd = usd
        self.spent = RequestUsage(0, 0)

    def check(self) -> None:
        """Raise `CostCapError` if no more may be spent."""
        cost = 0 if self.spent.is_empty else self.spent.cost_usd
        if cost is None and self.usd < math.inf:
            raise CostCapError("A model has no known price, so the cost cap can't be kept. Give it `prices`.")
        if (cost or 0) >= self.usd:
            raise CostCapError(f"The cost cap of ${self.usd:g} is reached")


@dataclass(slots=True)
class Bench:
    """What all the turns of one rerun share."""

    journal: RerunJournal
    live_tools: Collection[str]
    cap: CostCap | None
    on_turn: Callable[[int, list[str]], object] | None = None
    usage: RequestUsage = field(default_factory=lambda: RequestUsage(0, 0))
    unchecked: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class NewRound(Round):
    """A round as it went today. The `calls` of its turns are the recorded ones that they read back."""

    refused: list[Call] = field(default_factory=list)
    """The effects that the record does not hold, all in the last turn."""
    is_halted: bool = False
    """Whether it met an effect with no result on record."""


class RerunSteps(Policy):
    is_real = False

    def __init__(self, bench: Bench, recorded: Round, today: NewRound) -> None:
        self._record = bench.journal.head.turn_record
        super().__init__(
            bench.journal.id, index_by_content(recorded.format, self._record.log), self._record.turn
        )
        self._bench, self._recorded, self._today = bench, recorded, today
        self._index = len(today.turns)
        self._found: dict[str, Entry] = {}
        self.today = Turn()

    def scope(self) -> Scope:
        return Scope(self.recorder, self._record.key)

    def write(self, record: Record, call: Call | None) -> None:
        if call and call.kind == "model" and "value" in record:
            usage = CreateResult.model_validate(record["value"]).usage
            self._bench.usage += usage
            if self._bench.cap is not None:
                self._bench.cap.spent += usage
        if self._record is self._bench.journal.head.turn_record:
            self._bench.journal.note(record)

    def on_placed(self, call: Call) -> None:
        if (reading := self._recorded.reading_for(call, self._index)) and reading.outcome:
            self.recorder.note_outcome(call, {"value": reading.outcome["value"]})
        if call.kind not in EFFECTS or (entry := self._recorded.take(call, self._index)) is None:
            return
        self._found[call.key] = entry
        if isinstance(call, Step) and call.within is None:
            self.today.calls.append(entry)
        as_recorded = Call(call.key, call.actor, entry.kind, call.name, call.input)
        if entry.approved is not None:
            ask, id = entry.asks["approval"], uuid4().hex
            self.recorder.note_ask(as_recorded, "approval", ask["prompt"], {"id": id})
            details: Record = {key: ask[key] for key in ("approval", "expired") if key in ask}
            answer = {"kind": "answer", "at": time.time(), "id": id, "value": entry.approved, **details}
            self.write(answer, None)
        if entry.outcome is not None:
            outcome: Record = {
                key: thaw(entry.outcome[key]) for key in ("value", "error", "changes") if key in entry.outcome
            }
            self.recorder.note(as_recorded, {"kind": "step", "effect_key": uuid4().hex, **outcome})

    def on_new(self, call: Call) -> None:
        if call.kind == "model":
            self._admit_model(call)
        entry = self._found.get(call.key)
        if call.kind in EFFECTS and not (entry and entry.approved is False):  # its gate refuses it
            self.on_start(call)

    def on_start(self, call: Call) -> None:
        """Even a live tool does not finish a call that the record left waiting or in doubt."""
        if call.key in self._found or not self._is_live(call):
            self._halt(call)

    def on_unrecorded(self, call: Call) -> None:
        if call.name not in self._bench.live_tools:
            self._refuse(call)

    def on_unanswered(self, call: Call, kind: Any, prompt: str) -> Record:
        entry = self._found.get(call.key)
        if entry is None or "answer" not in entry.asks.get(kind, ()):
            self._halt(call)
        return entry.asks[kind]

    def _is_live(self, call: Call) -> bool:
        return call.kind != "input" and call.name in self._bench.live_tools

    def _admit_model(self, call: Call) -> None:
        for name in call.input["model"].get("server_effects", ()):
            self.on_unrecorded(Call(call.key, call.actor, "tool", name, {}))
        if self._bench.cap is not None:
            try:
                self._bench.cap.check()
            except CostCapError as error:
                self.recorder.fail(error)

    def _halt(self, call: Call) -> NoReturn:
        if call.key not in self._found:
            self._refuse(call)
        self._today.is_halted = True  # the record ends here too
        raise Suspended

    def _refuse(self, call: Call) -> NoReturn:
        self._today.refused.append(call)
        self._today.is_halted = True
        raise Suspended

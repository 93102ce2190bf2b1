"""The turn that a conversation is in. Finished steps are read back; the others run and are recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._snapshot import thaw
from ..steps._scope import Scope
from ..steps._step import Ask, Step, Suspended
from ._format import Record
from ._playback import Playback
from ._writer import Journal


class OpenTurn(Playback):
    """One try at a turn."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.id, journal.head.turn_record)
        self._journal, self._used = journal, journal.claimed
        self._held: dict[Scope, tuple[Step, dict[str, Any]]] = {}

    def recall(self, step: Step) -> dict[str, Any] | None:
        if step.scope in self._held:
            self._note(*self._held.pop(step.scope))
        record = self._find(step)
        if record is not None:
            # A reply stands even if the prompt has changed: asking again could order its effects twice.
            self._compare(step, record, input_too=step.kind != "model")
        return record

    async def commit(self, step: Step, outcome: dict[str, Any]) -> None:
        if self.turn_record is self._journal.head.turn_record:  # unless a stray task has outlived its turn
            self._note(step, outcome)
            await self._journal.flush()

    def hold(self, step: Step, outcome: dict[str, Any]) -> None:
        self._held[step.scope] = step, outcome

    async def answer(self, step: Step, ask: Ask) -> Any:
        if ask.id in self.turn_record.answers:
            return await super().answer(step, ask)
        if ask.id in self.turn_record.asks:
            self._compare(step, self.turn_record.asks[ask.id])
        else:
            question = {"kind": "ask", "id": ask.id, "ask": ask.kind, "prompt": ask.prompt}
            self._journal.note({**_identity(step), "input": step.input, **question})
        raise Suspended

    def check_speakers(self, speakers: Sequence[str]) -> None:
        if self.turn_record.speakers is None:
            self._journal.note({"kind": "speakers", "names": list(speakers)})
        super().check_speakers(speakers)

    def finish(self, *, whole: bool) -> None:
        super().finish(whole=whole)
        for step, outcome in self._held.values():
            self._note(step, outcome)

    def check(self) -> None:
        self._journal.check()
        super().check()

    def _note(self, step: Step, outcome: dict[str, Any]) -> None:
        if step.kind == "model":
            rest = {**outcome, "prompt_patch": self._journal.prompt_patch(step.scope.actor, step.input)}
        else:
            rest = {**thaw(outcome), "input": step.input}  # the caller has the value too, and may edit it
        self._journal.note({"kind": "step", **_identity(step), **rest})


def _identity(step: Step) -> Record:
    return {"key": step.key, "actor": step.scope.actor, "step": step.kind, "name": step.name}

"""Reads a turn's steps and messages back to the code that runs its turn again."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .._compare import difference, gist
from .._errors import ConversationError, DivergenceError
from .._snapshot import thaw
from ..steps._scope import Scope
from ..steps._step import Ask, Step
from ._head import TurnRecord


class Playback:
    """A replay: all must be as recorded, and nothing may run."""

    def __init__(self, conversation: str, turn_record: TurnRecord) -> None:
        self.conversation, self.turn_record = conversation, turn_record
        self.closed = False
        self.fault: ConversationError | None = None
        """Raised again and again, since the code in between may have caught it."""
        self._used: set[str] = set()
        self._unseen = list(turn_record.shown)

    def scope(self) -> Scope:
        return Scope(self, self.turn_record.key)

    def recall(self, step: Step) -> dict[str, Any] | None:
        record = self._find(step)
        if record is None:
            asks = self.turn_record.asks
            if any(
                asks[id]["key"] == step.key and not answer for id, answer in self.turn_record.answers.items()
            ):
                return None  # declined, which `answer` will say
            self.diverge(step.scope.actor, f"{_title(step.kind, step.name)} is not in the record")
        self._compare(step, record)
        return record

    async def commit(self, step: Step, outcome: dict[str, Any]) -> None:
        self.diverge(step.scope.actor, f"{_title(step.kind, step.name)} ran, but was declined in the record")

    def hold(self, step: Step, outcome: dict[str, Any]) -> None:
        """No step runs, so none fails."""

    async def answer(self, step: Step, ask: Ask) -> Any:
        if ask.id not in self.turn_record.answers:
            self.diverge(ask.actor, f"the question {ask.prompt!r} has no answer in the record")
        self._compare(step, self.turn_record.asks[ask.id])
        return self.turn_record.answers[ask.id]

    def check_speakers(self, speakers: Sequence[str]) -> None:
        if self.turn_record.speakers != list(speakers):
            recorded = ", ".join(self.turn_record.speakers or ["nobody"])
            self.diverge(", ".join(speakers), f"the speaker differs: in the record it is {recorded}")

    def find_shown(self, message: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The recorded message that this one repeats, if any. Each is found once."""
        wanted = gist(message)
        for index, shown in enumerate(self._unseen):
            if gist(shown) == wanted:
                found: Mapping[str, Any] = self._unseen.pop(index)
                return found
        return None

    def expect(self, message: Mapping[str, Any], among: Sequence[Any] | None = None) -> Mapping[str, Any]:
        """The recorded message that this one repeats, from `among` or else from those shown."""
        if among is not None:
            self._unseen = list(among)
        if (found := self.find_shown(message)) is None:
            nearest = next((gist(each) for each in self._unseen if each["source"] == message["source"]), ...)
            self.diverge(message["source"], difference("the message", nearest, gist(message)))
        return found

    def finish(self, *, whole: bool) -> None:
        """The turn is over. If it was taken `whole`, it may not have skipped a recorded effect."""
        self.check()
        for key, record in self.turn_record.steps.items() if whole else ():
            if record["step"] != "model" and key not in self._used and not self._within_used(key):
                self.diverge(record["actor"], f"{_title(record['step'], record['name'])} is no longer called")
        self.closed = True

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def diverge(self, actor: str, problem: str) -> NoReturn:
        self.fault = DivergenceError(self.turn_record.turn, actor or "the team", problem)
        raise self.fault

    def _find(self, step: Step) -> dict[str, Any] | None:
        self.check()
        self._used.add(step.key)
        return self.turn_record.steps.get(step.key)

    def _within_used(self, key: str) -> bool:
        """Whether a step lies inside one that was read back whole."""
        return any(key[:at] in self._used for at, mark in enumerate(key) if mark in "/#")

    def _compare(self, step: Step, record: Mapping[str, Any], *, input_too: bool = True) -> None:
        title, recorded = _title(step.kind, step.name), _title(record["step"], record["name"])
        if title != recorded:
            self.diverge(step.scope.actor, f"{title} stands where the record has {recorded}")
        if input_too and (today := thaw(step.input)) != record["input"]:
            self.diverge(step.scope.actor, difference(f"the input of {title}", record["input"], today))


def _title(kind: str, name: str) -> str:
    return "a model call" if kind == "model" else f"the {kind} {name!r}"

"""Reads a turn's steps and messages back to code that must make no call of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from .._compare import difference, gist
from .._context import Setting
from .._errors import ReplayError
from ..steps._ask import AskKind, Suspended
from ..steps._log import EFFECTS, Entry, Record, title
from ..steps._recorder import Call, Recorder
from ..steps._scope import Scope
from ._head import TurnRecord


class TurnRecorder(Recorder):
    """One try at a turn of a conversation."""

    def __init__(self, conversation: str, turn_record: TurnRecord) -> None:
        super().__init__(conversation, turn_record.log, turn_record.turn)
        self.turn_record, self.positional = turn_record, turn_record.positional
        self._unseen = list(turn_record.shown)

    def scope(self) -> Scope:
        return Scope(self, self.turn_record.key)

    def find_shown(self, message: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The recorded message that this one repeats, if any. Each is found once."""
        wanted = gist(message)
        for index, shown in enumerate(self._unseen):
            if gist(shown) == wanted:
                found: Mapping[str, Any] = self._unseen.pop(index)
                return found
        return None


class WindUp(TurnRecorder):
    """Takes a turn as far as it is recorded, so that its agents know what happened before it is given up."""

    resumable = False

    def note(self, record: Record) -> None:
        raise Suspended

    async def flush(self) -> None:
        """Nothing was noted."""

    def hold(self, call: Call, outcome: Record) -> None:
        """No step runs, so none fails."""

    async def recall(self, call: Call) -> Record | None:
        outcome, entry = await super().recall(call), self.log.entries.get(call.key)
        if outcome is None and call.is_optional and not self.resumable:
            return {"value": None}
        if outcome is None and not (entry and entry.approved is False):  # a declined call has no outcome
            self.miss(call, title(call))
        return outcome

    async def start(self, call: Call) -> str:
        self.miss(call, title(call))

    async def answer(self, call: Call, kind: AskKind, prompt: str, id: str | None) -> Any:
        entry = self.log.entries.get(call.key)
        if entry is None or "answer" not in entry.asks.get(kind, ()):
            self.miss(call, f"the answer to {prompt!r}")
        self.compare(call, entry)
        return entry.asks[kind]["answer"]

    def unrecorded(self, call: Call) -> None:
        raise Suspended

    def miss(self, call: Call, what: str) -> NoReturn:
        """The code has come to the end of the record."""
        raise Suspended


class Playback(WindUp):
    """A replay: all must be as recorded. A turn that is still open is followed as far as it goes."""

    resumable = True
    follows_choices = False

    def __init__(self, conversation: str, turn_record: TurnRecord, setting: Setting) -> None:
        super().__init__(conversation, turn_record)
        self.setting = setting
        self.other_models: list[tuple[str, Record, Record]] = []
        """Each actor whose model or settings are not those on record, with those and today's."""

    @property
    def is_open(self) -> bool:
        return self.turn_record.end is None

    def note_about(self, call: Call, record: Record) -> None:
        self.miss(call, title(call))

    def nearest(self, call: Call, glimpse: Record | None) -> Entry | None:
        """So that the error can say how its input differs."""
        if call.kind in EFFECTS and self.claims.equals(call.key):
            return None  # another task's, perhaps
        return next(self.claims.beside(call.key, call.kind, call.name), None)

    def compare(self, call: Call, entry: Entry) -> None:
        if call.kind == entry.kind == "model":
            call, entry = self._without_models(call, entry)
        self.require_same(call, entry)

    def _without_models(self, call: Call, entry: Entry) -> tuple[Call, Entry]:
        """A reply is read back whichever model is named, so another one is noted and is no divergence."""
        today, recorded = dict(call.input), dict(entry.input)
        if "model" not in recorded:  # format 1 does not say
            del today["model"]
        if (before := _take_model(recorded)) != (after := _take_model(today)):
            self.other_models.append((call.actor, before, after))
        return Call(call.key, call.actor, call.kind, call.name, today), replace(entry, input=recorded)

    def choose(self, call: Call, choice: Any) -> Any:
        if (recorded := super().choose(call, choice)) != choice:
            self.diverge(call.actor, difference(title(call), recorded, choice))
        self.read_back += 1
        return choice

    def miss(self, call: Call, what: str) -> NoReturn:
        if not self.is_open:
            self.diverge(call.actor, f"{what} is not in the record")
        self.claims.claim_inside(call.key)
        raise Suspended

    def unrecorded(self, call: Call) -> None:
        if not self.positional:  # format 1 recorded the calls of the actor, which has to be reached for them
            problem = f"{title(call)} went unrecorded, and a replay does not make it"
            self.fail(ReplayError(f"Turn {self.turn}, {call.actor}: {problem}"))

    def check_speakers(self, speakers: Sequence[str]) -> None:
        if self.is_open and self.turn_record.speakers is None:
            raise Suspended
        if self.turn_record.speakers != list(speakers):
            recorded = ", ".join(self.turn_record.speakers or ["nobody"])
            self.diverge(", ".join(speakers), f"the speaker differs: in the record it is {recorded}")

    def expect(self, message: Mapping[str, Any], among: Sequence[Any] | None = None) -> Mapping[str, Any]:
        """The recorded message that this one repeats, from `among` or else from those shown."""
        if among is not None:
            self._unseen = list(among)
        if (found := self.find_shown(message)) is None:
            nearest = next((gist(each) for each in self._unseen if each["source"] == message["source"]), ...)
            if nearest is ... and self.is_open:
                raise Suspended
            self.diverge(message["source"], difference("the message", nearest, gist(message)))
        return found

    def finish_open(self) -> None:
        """The code has come to the end of an open turn's record. It must have come by all of it."""
        self.check()
        for entry in self.claims.left_over():
            if entry.is_binding or entry.asks:
                self.diverge(entry.actor, f"{title(entry)} is no longer called")


def _take_model(request: Record) -> Record:
    """Take the client's description out of a request, with the call's own settings laid over its own."""
    model = request.pop("model", {})
    settings = {**model.get("settings", {}), **request.pop("settings", {})}
    # The same model is often at another address, as in a test.
    return {**{key: value for key, value in model.items() if key not in ("settings", "server")}, **settings}

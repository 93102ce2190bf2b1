"""Reads a turn's steps and messages back to code that must make no call of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from anyio import CancelScope

from .._compare import difference, gist
from .._context import Setting
from .._errors import ReplayError
from .._snapshot import History, dump_item
from ..legacy._steps import index_for
from ..steps._ask import AskKind, Suspended
from ..steps._log import EFFECTS, Call, Entry, Record
from ..steps._order import PATIENCE
from ..steps._recorder import Policy
from ..steps._scope import Scope
from ..steps._step import Step
from ._head import TurnRecord

Matched = dict[tuple[str, str], tuple[object, list[Any]]]
"""For each caller of a model, the list behind its last prompt, and the recorded messages that equalled it."""


class TurnPolicy(Policy):
    """For one try at a turn of a conversation."""

    def __init__(self, conversation: str, turn_record: TurnRecord) -> None:
        index = index_for(turn_record.format, turn_record.log, conversation)
        super().__init__(conversation, index, turn_record.turn)
        self.turn_record = turn_record
        self._unseen = list(turn_record.shown)

    def scope(self) -> Scope:
        return Scope(self.recorder, self.turn_record.key)

    def find_shown(self, message: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The recorded message that this one repeats, if any. Each is found once."""
        wanted = gist(message)
        for index, shown in enumerate(self._unseen):
            if gist(shown) == wanted:
                found: Mapping[str, Any] = self._unseen.pop(index)
                return found
        return None


class _Following(TurnPolicy):
    """Follows a turn as far as it is recorded."""

    is_live = is_real = False

    def write(self, record: Record, call: Call | None) -> None:
        assert call is not None  # only a live run takes a record back
        self.miss(call, call.title)

    def on_new(self, call: Call) -> Record | None:
        entry = self.log.entries.get(call.key)
        if not (entry and entry.approved is False):  # a declined call has no outcome
            self.miss(call, call.title)
        return None

    def on_start(self, call: Call) -> None:
        self.miss(call, call.title)

    def on_unanswered(self, call: Call, kind: AskKind, prompt: str) -> NoReturn:
        self.miss(call, f"the answer to {prompt!r}")

    def miss(self, call: Call, what: str) -> NoReturn:
        """The code has come to the end of the record."""
        raise Suspended


class WindUp(_Following):
    """So that a turn's agents know what happened before it is given up."""

    resumable = False

    def __init__(self, conversation: str, turn_record: TurnRecord, patience: CancelScope) -> None:
        super().__init__(conversation, turn_record)
        self._patience = patience

    def on_waited_out(self, reader: Call | None, entry: Entry) -> None:
        """No effect can follow, and a divergence or a timeout would keep later speakers from their calls."""
        self._patience.deadline += 2 * PATIENCE  # for this wait, and for that at the end of its agent's turn

    def on_new(self, call: Call) -> Record | None:
        return {"value": None} if isinstance(call, Step) and call.is_optional else super().on_new(call)


class DryRun(TurnPolicy):
    """Takes an open turn as a resume would, and stops before its first new call."""

    is_live = is_real = False
    saw_it_all = True

    def write(self, record: Record, call: Call | None) -> None:
        entry = self.log.entries.get(record.get("key", ""))
        if record["kind"] == "step" and entry and entry.approved is None and "approval" in entry.asks:
            self.recorder.diverge(entry.actor, f"{entry.title} waits for approval, and could no longer run")
        self.index.claim_inside(record.get("key", ""))
        raise Suspended

    def on_new(self, call: Call) -> None:
        if call.kind not in EFFECTS:
            self.on_unrecorded(call)

    def on_unrecorded(self, call: Call) -> None:
        self.saw_it_all = False  # what follows depends on a reply that nobody has yet
        raise Suspended


class Playback(_Following):
    """A replay: all must be as recorded. A turn that is still open is followed as far as it goes."""

    follows_choices = False

    def __init__(
        self, conversation: str, turn_record: TurnRecord, setting: Setting, matched: Matched | None = None
    ) -> None:
        """The turns of one replay share `matched`."""
        super().__init__(conversation, turn_record)
        self.setting, self._matched = setting, {} if matched is None else matched
        self.other_models: list[tuple[str, Record, Record]] = []
        """Each actor whose model or settings are not those on record, with those and today's."""

    @property
    def is_open(self) -> bool:
        return self.turn_record.end is None

    def on_placed(self, call: Call) -> None:
        """Give a call that has no entry the nearest, so that the error can say how its input differs."""
        if call.key in self.log.entries or "starts" in self.index.lacks:
            return
        if call.kind in EFFECTS and next(self.index.equals(call), None):
            return  # another task's, perhaps
        if nearest := next(self.index.beside(call), None):
            call.key = self.index.claim(nearest.key)

    def on_match(self, call: Call, entry: Entry) -> None:
        if call.kind == entry.kind == "model":
            call, entry = self._without_models(call, entry)
        if problem := call.difference(entry):
            self.recorder.diverge(call.actor, problem)

    def _without_models(self, call: Call, entry: Entry) -> tuple[Call, Entry]:
        """A reply is read back whichever model is named, so another one is noted and is no divergence."""
        today, recorded = dict(call.input), dict(entry.input)
        if "model" not in recorded:  # format 1 does not say
            del today["model"]
        if self._has_recorded_messages(call, recorded.get("messages")):
            del today["messages"], recorded["messages"]
        if (before := _take_model(recorded)) != (after := _take_model(today)):
            self.other_models.append((call.actor, before, after))
        return Call(call.key, call.actor, call.kind, call.name, today), replace(entry, input=recorded)

    def _has_recorded_messages(self, call: Call, recorded: Any) -> bool:
        """Where both prompts have only grown since the caller's last, this reads just what is new."""
        if type(today := call.input.get("messages")) is not History or type(recorded) is not list:
            return False
        items, earlier = self._matched.get((call.actor, call.name), (None, []))
        # Lists of the same objects compare without reading them.
        has_grown = (
            items is today.items and today.length >= len(earlier) and recorded[: len(earlier)] == earlier
        )
        start = len(earlier) if has_grown else 0
        if list(map(dump_item, today.since(start))) != recorded[start:]:
            return False
        self._matched[call.actor, call.name] = today.items, recorded
        return True

    def on_choice(self, call: Call, recorded: Any, today: Any) -> None:
        if recorded != today:
            self.recorder.diverge(call.actor, difference(call.title, recorded, today))
        self.recorder.read_back += 1

    def miss(self, call: Call, what: str) -> NoReturn:
        if not self.is_open:
            self.recorder.diverge(call.actor, f"{what} is not in the record")
        self.index.claim_inside(call.key)
        raise Suspended

    def on_unrecorded(self, call: Call) -> None:
        if (
            "message" not in self.index.lacks
        ):  # or the record has the actor's own calls, and it must be reached
            problem = f"{call.title} went unrecorded, and a replay does not make it"
            self.recorder.fail(ReplayError(f"Turn {self.turn}, {call.actor}: {problem}"))

    def check_speakers(self, speakers: Sequence[str]) -> None:
        if self.is_open and self.turn_record.speakers is None:
            raise Suspended
        if self.turn_record.speakers != list(speakers):
            recorded = ", ".join(self.turn_record.speakers or ["nobody"])
            self.recorder.diverge(", ".join(speakers), f"the speaker differs: in the record it is {recorded}")

    def expect(self, message: Mapping[str, Any], among: Sequence[Any] | None = None) -> Mapping[str, Any]:
        """The recorded message that this one repeats, from `among` or else from those shown."""
        if among is not None:
            self._unseen = list(among)
        if (found := self.find_shown(message)) is None:
            nearest = next((gist(each) for each in self._unseen if each["source"] == message["source"]), ...)
            if nearest is ... and self.is_open:
                raise Suspended
            self.recorder.diverge(message["source"], difference("the message", nearest, gist(message)))
        return found


def _take_model(request: Record) -> Record:
    """Take the client's description out of a request, with the call's own settings laid over its own."""
    model = request.pop("model", {})
    settings = {**model.get("settings", {}), **request.pop("settings", {})}
    # The same model is often at another address, as in a test.
    return {**{key: value for key, value in model.items() if key not in ("settings", "server")}, **settings}

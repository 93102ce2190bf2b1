"""A conversation as it was recorded. Reading one runs no team code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import anyio
import msgpack

from .._errors import DamagedJournalError, RerunError, UnknownConversationError
from .._patch import apply, outline
from .._snapshot import thaw
from ..steps._ask import Answered, Approval, Ask, moment
from ..steps._log import Record
from ._answers import ask_of
from ._format import Decoder, WaryDecoder
from ._head import BOUNDARIES, Head, Status, TurnRecord
from ._overview import Overview, dump_overview
from ._playback import Matched, Playback
from ._streams import Streams
from ._usage import Usage

EXPORT_MAGIC = b"greenroom journal\0"
_CHECKPOINTS, _LEAST_STRIDE = 32, 500  # about so many states are kept, at least so many records apart


@dataclass(frozen=True, slots=True)
class Shown:
    """A message that a caller was given, as its dump. A task counts with the turn before it."""

    turn: int
    message: Mapping[str, Any]


class Recording:
    """Get one from `Store.read` or `Recording.from_export`. Treat what it holds as read-only."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.transcript: list[Shown] = []
        self._rows: list[bytes] = []
        self._records: list[Record] = []
        self._turn_ends: list[tuple[int, int]] = []  # rows and records up to each turn's end
        self._opening: Record = {}
        self._settled_rows = 1  # up to the last turn, and whatever ended its run
        self._refreshing = anyio.Lock(fast_acquire=True)
        self._decoder, self._head = Decoder(id), Head()
        self._state: dict[str, Any] = {}
        self._checkpoints: dict[int, dict[str, Any]] = {0: {}}  # the state after so many records
        self._streams = Streams()
        self.answers: list[Answered] = []

    @property
    def label(self) -> str:
        """The name that the team had here."""
        return self._head.label

    @property
    def owner(self) -> str | None:
        return self._head.owner

    @property
    def context(self) -> dict[str, Any]:
        """The conversation's first, which serves for each task that has none of its own."""
        copy: dict[str, Any] = thaw(self._head.context or {})
        return copy

    @property
    def task_context(self) -> dict[str, Any]:
        """That of the latest task, with which an open turn carries on."""
        copy: dict[str, Any] = thaw(self._head.setting.context)
        return copy

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all its model calls."""
        return self._head.usage

    @property
    def parent(self) -> tuple[str, int] | None:
        """For a fork, the conversation and turn that it came from."""
        return self._head.parent

    @property
    def rerun_of(self) -> str | None:
        """For the record of a rerun, which is only for viewing, the conversation that was run again."""
        return self._head.rerun_of

    @property
    def status(self) -> Status:
        return self._head.status

    @property
    def reason(self) -> str | None:
        """Why the last run stopped or failed."""
        return self._head.reason

    @property
    def ending(self) -> str | None:
        """How it ended: `condition`, `max_turns`, `timeout`, `external`, `policy`, `cancelled`, or the
        name of its error's class."""
        return self._head.ending

    @property
    def turns(self) -> int:
        return self._head.turns

    @property
    def waiting(self) -> list[Ask]:
        return self._head.waiting

    def overview(self) -> Overview:
        return Overview.load(self.id, dump_overview(self._head))

    def state_at(self, turn: int | None = None) -> dict[str, Any]:
        """The `TeamState` just after a turn, or the latest. Turn 0 is just after the first task."""
        self.require_real()
        copy: dict[str, Any] = thaw(self.peek(turn))
        return copy

    def state_before(self, turn: int) -> dict[str, Any]:
        """The `TeamState` from which a turn began, the open one too."""
        state = self.state_at(turn - 1)
        end = None if turn > self.turns else self._end_of(turn)[1] - 1
        for record in self._records[self._end_of(turn - 1)[1] : end]:
            apply(state, record.get("patch", ()))
        copy: dict[str, Any] = thaw(state)
        return copy

    def require_real(self) -> None:
        """Raise `RerunError` if this is the record of a rerun."""
        if self.rerun_of is not None:
            raise RerunError(
                f"{self.id!r} is a rerun of {self.rerun_of!r}, with no real effects. It can only be viewed."
            )

    def peek(self, turn: int | None = None) -> Mapping[str, Any]:
        """Like `state_at`, but quick in a long conversation: the messages are shared, so edit nothing."""
        if turn is None:
            return dict(outline(self._state))
        end, stride = self._end_of(turn)[1], max(_LEAST_STRIDE, len(self._records) // _CHECKPOINTS)
        start = max(at for at in self._checkpoints if at <= end)
        state: dict[str, Any] = outline(self._checkpoints[start])
        for done, record in enumerate(self._records[start:end], 1):
            apply(state, record.get("patch", ()))
            if not done % stride:
                self._checkpoints[start + done] = outline(state)
        return state

    def speakers(self, turn: int) -> list[str]:
        """Who took a turn, or has the open one. Empty if nobody has been chosen for it."""
        if turn == self.turns + 1:
            return list(self._head.turn_record.speakers or ())
        records = self._records[self._end_of(turn - 1)[1] : self._end_of(turn)[1]]
        return next((list(each["names"]) for each in reversed(records) if each["kind"] == "speakers"), [])

    def export(self) -> bytes:
        """The whole journal as the content of one file."""
        body: bytes = msgpack.packb([self.id, self._rows])
        return EXPORT_MAGIC + body

    @classmethod
    def from_export(cls, data: bytes) -> Self:
        if not data.startswith(EXPORT_MAGIC):
            raise DamagedJournalError("This is not an exported conversation")
        try:
            id, rows = msgpack.unpackb(memoryview(data)[len(EXPORT_MAGIC) :])
            if type(id) is not str or not rows or any(type(row) is not bytes for row in rows):
                raise ValueError("it holds no journal")
        except (ValueError, TypeError) as error:
            raise DamagedJournalError(
                f"The exported conversation is cut short or corrupt: {error}"
            ) from error
        recording = cls(id)
        recording._decoder = WaryDecoder(id, len(data))
        recording._extend(rows)
        if not recording._records or recording._records[0]["kind"] != "open":
            raise DamagedJournalError("The exported conversation is corrupt: it has no beginning")
        return recording

    def _extend(self, rows: Sequence[bytes]) -> None:
        for row in rows:
            records = self._decoder.read(row)
            self._rows.append(row)
            try:
                for record in records:
                    self._absorb(record)
            except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
                raise self._decoder.damage(f"{type(error).__name__}: {error}") from error

    def _absorb(self, record: Record) -> None:
        self._head.absorb(self._streams.expand(record, self._head.turn_record.log))
        if "patch" in record:
            apply(self._state, record["patch"])
        self._keep(record)

    def _keep(self, record: Record) -> None:
        kind, head = record["kind"], self._head
        self._records.append(record)
        if kind == "answer":
            self.answers.append(_answered(head, record))
        for message in record.get("messages", ()):
            self.transcript.append(Shown(head.turn_record.turn if kind == "shown" else head.turns, message))
        if edits := record.get("edits"):
            self.transcript = [_edited(shown, edits) for shown in self.transcript]
        if "patch" in record and (kind != "task" or not head.turns) and not head.turn_record.has_begun:
            self._settled_rows = len(self._rows)
        if kind == "open":  # a host's first has no state, since no team has been built yet
            self._turn_ends, self._opening = [(len(self._rows), len(self._records))], record
        elif kind == "turn":
            self._turn_ends.append((len(self._rows), len(self._records)))
        elif kind == "task" and not head.turns and self._records[self._turn_ends[0][1] - 1]["kind"] == "open":
            self._turn_ends[0] = (len(self._rows), len(self._records))

    def _end_of(self, turn: int) -> tuple[int, int]:
        if not 0 <= turn < len(self._turn_ends):
            raise UnknownConversationError(f"{self.id!r} has turns 0 to {self.turns}, and no turn {turn}")
        return self._turn_ends[turn]

    def opening_state(self) -> dict[str, Any]:
        """The `TeamState` before the first task."""
        state: dict[str, Any] = thaw(apply({}, self._opening["patch"]))
        return state

    def playbacks(self, until: int | None = None) -> Iterator[Playback]:
        """What a replay needs for each boundary up to the end of turn `until`, or for all, open or not."""
        head, streams, state, matched = Head(), Streams(), dict[str, Any](), Matched()
        for record in self._records[: None if until is None else self._end_of(until)[1]]:
            turn_record, kind = head.turn_record, record["kind"]
            record = streams.expand(record, turn_record.log, whole=True)
            apply(state, record.get("patch", ()))
            if kind == "load" or (kind in ("stop", "abandon") and "patch" in record and turn_record.speakers):
                record = {**record, "state": thaw(state)}
            head.absorb(record)
            if kind == "upgrade":  # an open turn went on from this state
                yield Playback(
                    self.id,
                    TurnRecord(turn_record.turn, end={"kind": "load", "state": thaw(state)}),
                    head.setting,
                )
            if kind in BOUNDARIES or "state" in record:
                yield Playback(self.id, turn_record, head.setting, matched)
        if until is None and head.turn_record.has_begun:
            yield Playback(self.id, head.turn_record, head.setting, matched)


def _answered(head: Head, record: Record) -> Answered:
    ask = head.turn_record.log.asks[record["id"]]
    answer = Approval.from_record(ask) if ask["ask"] == "approval" else ask["answer"]
    return Answered(head.turn_record.turn, ask_of(ask), answer, moment(record["at"]), "expired" in ask)


def _edited(shown: Shown, edits: Mapping[str, str]) -> Shown:
    text = edits.get(shown.message["id"])
    return shown if text is None else Shown(shown.turn, {**shown.message, "content": text})


class LatestState(Recording):
    """Only where a conversation stands, which is all that its writer needs, and is quicker to read."""

    def _keep(self, record: Record) -> None:
        pass

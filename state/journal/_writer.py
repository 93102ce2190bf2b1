"""The one writer of a conversation's journal."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.runtime import SerializationError

from .._errors import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    StoreError,
    UnknownConversationError,
)
from .._patch import diff, rebase
from .._snapshot import History, Snapshot
from ..steps._log import Record
from ._format import Encoder
from ._head import Head, Status
from ._log import Append, AppendLog
from ._recording import Recording

_ANSWERS: dict[str, tuple[Any, str]] = {
    "input": (str, "text"),
    "approval": (bool, "True or False"),
    "outcome": (str | bool, "the call's result as text, True if it took effect, or False to run it again"),
}


class Journal:
    """Records are noted at once and in order; `flush` commits all that are noted, as one row.

    A commit goes ahead even if the wait for it is cancelled. If the store is away, its rows are kept, and
    go with the next flush.
    """

    def __init__(self, database: AppendLog, recording: Recording, unstored: Sequence[bytes] = ()) -> None:
        """Take over from `recording`, whose last rows may be `unstored` yet."""
        self.id = recording.id
        self.head: Head = recording._head
        self.state: Snapshot = recording._state
        """The team at the last boundary. Empty until the journal is begun."""
        self.fault: ConversationError | None = None
        """Stops the run. Unless `is_behind`, this journal is of no more use."""
        self.caught_up = False
        """Whether rows that an outage had kept back were stored just now."""
        decoder = recording._decoder
        self._database, self._streams = database, recording._streams
        self._encoder = Encoder(decoder)
        self._unstored = list(unstored)
        self._stored = (0, 0) if unstored else (decoder.rows, decoder.checksum)

    @property
    def is_behind(self) -> bool:
        """Whether the store was away, and lacks some of what is here."""
        return type(self.fault) is StoreError

    def adopt(self, loaded: Snapshot) -> None:
        """Learn the snapshot of a team that has just loaded `state`."""
        self.state = rebase(self.state, loaded)

    def catch_up(self, label: str, snapshot: Snapshot) -> None:
        """Note the team's state if the journal is new, or if the state was changed between turns."""
        if not self.state:
            self._note_state({"kind": "open", "at": time.time(), "label": label}, snapshot)
        elif not self.head.turn_is_open and diff(self.state, snapshot):
            self._note_state({"kind": "load", "messages": [], "stop": None}, snapshot)

    def begin_run(self) -> None:
        self.note({"kind": "run", "at": time.time()})

    async def show(self, message: Mapping[str, Any]) -> None:
        self.note({"kind": "shown", "messages": [message]})
        await self.flush()

    async def commit(
        self, boundary: str, messages: Sequence[Any], snapshot: Snapshot, stop: tuple[str, str] | None
    ) -> None:
        """Commit a task, a turn or a stop. If the run ends here, `stop` is its kind and its reason."""
        record: Record = {"kind": boundary, "messages": History(messages), "stop": stop and stop[1]}
        self._note_state({**record, "stop_kind": stop[0]} if stop else record, snapshot)
        self._encoder.forget_messages()
        await (self.flush() if stop is None else self.end_run("idle", stop[1], stop[0]))

    async def end_run(self, status: Status, reason: str | None, ending: str | None = None) -> None:
        self.note_end(status, reason, ending)
        await self.flush()

    def note_end(self, status: Status, reason: str | None, ending: str | None = None) -> None:
        self.note({"kind": "end", "at": time.time(), "status": status, "reason": reason, "ending": ending})

    async def answer(self, ask_id: str, value: object) -> None:
        asks = self.head.turn_record.log.asks
        if ask_id in self.head.answered:
            raise AlreadyAnsweredError(f"The ask {ask_id!r} of {self.id!r} is answered already")
        if ask_id not in asks:
            raise UnknownConversationError(f"{self.id!r} is not waiting on an ask {ask_id!r}")
        kind = asks[ask_id]["ask"]
        allowed, wording = _ANSWERS[kind]
        if not isinstance(value, allowed):
            raise ValueError(f"An {kind} ask takes {wording}, not {value!r}")
        self.note({"kind": "answer", "at": time.time(), "id": ask_id, "value": value})
        await self.flush()

    async def abandon(self, snapshot: Snapshot | None = None, reason: str | None = None) -> None:
        """`snapshot` is the team with what its agents keep of the turn, if that is anything."""
        record = {"kind": "abandon", "at": time.time()}
        if snapshot is None:
            self.note(record)
        else:
            self._note_state(record, snapshot)
        if reason is not None:
            self.note_end("idle", reason, "cancelled")
        await self.flush()

    def note(self, record: Record) -> None:
        """Raise `SerializationError`, and note nothing, if it can't be stored."""
        if not self.is_behind:  # a step that ends during an outage is kept too
            self.check()
        log = self.head.turn_record.log
        self._encoder.add(self._streams.compress(record, log))
        self.head.absorb(self._streams.advance(record, log))

    async def flush(self) -> None:
        self.check()
        append = self.unstored()
        try:
            if not await self._database.append(append):
                raise ConversationBusyError(f"Someone else has written to {self.id!r} since it was opened")
        except ConversationError as error:
            self.fault = self.fault or error
            raise self.fault from error.__cause__
        if (stored := append.length - self._stored[0]) > 0:  # unless a later flush has ended first
            del self._unstored[:stored]
            self._stored = append.length, append.checksum

    def unstored(self) -> Append:
        """All that the store is not known to have."""
        if self._encoder.has_records or not self._unstored:
            self._unstored.append(self._encoder.row())
        (position, previous), head, rows = self._stored, self.head, self._unstored.copy()
        end = position + len(rows), self._encoder.checksum
        return Append(
            self.id, position, previous, *end, rows, head.label, head.status, head.turns, time.time()
        )

    async def hold_lock(self) -> None:
        """Before an effect: be sure that nobody has been given the conversation during an outage."""
        try:
            if not self._database.holds(self.id) and not await self._database.regain(self.id):
                raise ConversationBusyError(f"The lock of {self.id!r} was lost, and someone else took it")
        except ConversationError as error:
            self.fault = self.fault or error
            raise

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def _note_state(self, record: Record, snapshot: Snapshot) -> None:
        try:
            self.note({**record, "patch": diff(self.state, snapshot)})
        except SerializationError as error:
            whose = ", ".join(self.head.turn_record.speakers or ["the team"])
            raise ConversationError(f"Cannot record the state of {whose}. {error}") from error
        self.state = snapshot

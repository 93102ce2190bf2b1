"""The one writer of a conversation's journal."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.runtime import SerializationError

from .._errors import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    UnknownConversationError,
)
from .._patch import diff, rebase
from .._snapshot import History, Snapshot
from ._format import Encoder, Record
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

    A commit goes ahead even if the wait for it is cancelled.

    After a failure the journal in memory may be ahead of the store, so it refuses all further use.
    """

    def __init__(self, database: AppendLog, recording: Recording, unstored: Sequence[bytes] = ()) -> None:
        """Take over from `recording`, whose last rows may be `unstored` yet."""
        self.id = recording.id
        self.head: Head = recording._head
        self.state: Snapshot = recording._state
        """The team at the last boundary. Empty until the journal is begun."""
        self.fault: ConversationError | None = None
        decoder = recording._decoder
        self._database, self._prompts = database, recording._prompts
        self._encoder = Encoder(decoder)
        self._unstored = list(unstored)
        self._stored = (0, 0) if unstored else (decoder.rows, decoder.checksum)
        self.claimed: set[str] = set()

    def adopt(self, loaded: Snapshot) -> None:
        """Learn the snapshot of a team that has just loaded `state`."""
        self.state = rebase(self.state, loaded)

    def catch_up(self, label: str, snapshot: Snapshot) -> None:
        """Note the team's state if the journal is new, or if the state was changed between turns."""
        if not self.state:
            self.note({"kind": "open", "at": time.time(), "label": label, "patch": self._patch(snapshot)})
        elif not self.head.turn_is_open and (patch := self._patch(snapshot)):
            self.note({"kind": "load", "messages": [], "patch": patch, "stop": None})

    def begin_run(self) -> None:
        self.note({"kind": "run", "at": time.time()})

    async def show(self, message: Mapping[str, Any]) -> None:
        self.note({"kind": "shown", "messages": [message]})
        await self.flush()

    async def commit(
        self, boundary: str, messages: Sequence[Any], snapshot: Snapshot, stop: str | None
    ) -> None:
        """Commit a task, a turn or a stop, with the end of the run if this is that."""
        self.note(
            {"kind": boundary, "messages": History(messages), "patch": self._patch(snapshot), "stop": stop}
        )
        self._encoder.forget_messages()
        self.claimed = set()
        await (self.flush() if stop is None else self.end_run("idle", stop))

    async def end_run(self, status: Status, reason: str | None) -> None:
        self.note({"kind": "end", "at": time.time(), "status": status, "reason": reason})
        await self.flush()

    async def answer(self, ask_id: str, value: object) -> None:
        if ask_id in self.head.answered:
            raise AlreadyAnsweredError(f"The ask {ask_id!r} of {self.id!r} is answered already")
        if ask_id not in self.head.turn_record.asks:
            raise UnknownConversationError(f"{self.id!r} is not waiting on an ask {ask_id!r}")
        kind = self.head.turn_record.asks[ask_id]["ask"]
        allowed, wording = _ANSWERS[kind]
        if not isinstance(value, allowed):
            raise ValueError(f"An {kind} ask takes {wording}, not {value!r}")
        self.note({"kind": "answer", "at": time.time(), "id": ask_id, "value": value})
        await self.flush()

    async def abandon(self) -> None:
        self.note({"kind": "abandon", "at": time.time()})
        self.claimed = set()
        await self.flush()

    def prompt_patch(self, actor: str, prompt: Any) -> Any:
        patch = diff(self._prompts.get(actor, {}), prompt)
        self._prompts[actor] = prompt
        return patch

    def note(self, record: Record) -> None:
        self.check()
        try:
            self._encoder.add(record)
        except (SerializationError, RecursionError, ValueError) as error:
            what = (
                record.get("name")
                or f"the state of {', '.join(self.head.turn_record.speakers or ['the team'])}"
            )
            self.fault = ConversationError(f"Cannot record {what}. {error}")
            raise self.fault from error
        self.head.absorb(record)

    async def flush(self) -> None:
        self.check()
        rows, self._unstored = [*self._unstored, self._encoder.row()], []
        (position, previous), head = self._stored, self.head
        # Moved on before the wait: a flush that overlaps this one follows it, and fails if it does.
        self._stored = (position + len(rows), self._encoder.checksum)
        append = Append(
            self.id, position, previous, *self._stored, rows, head.label, head.status, head.turns, time.time()
        )
        try:
            if not await self._database.append(append):
                raise ConversationBusyError(f"Someone else has written to {self.id!r} since it was opened")
        except ConversationError as error:
            self.fault = self.fault or error
            raise self.fault from error.__cause__

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def _patch(self, snapshot: Snapshot) -> Any:
        patch, self.state = diff(self.state, snapshot), snapshot
        return patch

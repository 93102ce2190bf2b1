"""The one writer of a conversation's journal."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from greenroom.runtime import SerializationError, pack
from greenroom.runtime._internal import Future, current_loop
from greenroom.runtime.durable._internal import Append, Commit, Lease, LeaseLost, label_of

from .._errors import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    StoreError,
    UnknownConversationError,
)
from .._inbox import Item, team_of
from .._patch import diff, rebase
from .._requests import request_of
from .._snapshot import History, Snapshot, seal, thaw
from ..steps._ask import Approval
from ..steps._log import Record
from ..steps._signals import MAX_SIGNALS
from ..steps._values import is_plain_input
from ..steps._waits import expiry_of
from ._answers import answer_fields
from ._format import Encoder
from ._head import Head, Status
from ._overview import dump_overview
from ._recording import Recording

_MAX_LABELS, _MAX_LABEL_NAME = 50, 100
_MAX_CONTEXT = 2**16


class Unstored(NamedTuple):
    """Rows that the store may or may not have, for a journal whose checksum was `previous`."""

    append: Append
    previous: int

    def rest_after(self, found: Sequence[Sequence[Any]]) -> Append | None:
        """What the store lacks, given its head and its rows from here on. None if it has anything else."""
        append, stored = self.append, {position: data for position, _, data in found if data is not None}
        head = next(((length, checksum) for length, checksum, data in found if data is None), (0, 0))
        if stored != dict(enumerate(append.rows[: len(stored)], append.position)):
            return None
        if head[0] != append.position + len(stored) or not (stored or head[1] == self.previous):
            return None
        return append._replace(position=head[0], rows=append.rows[len(stored) :])


async def stored(committing: Future[None], id: str) -> None:
    await committing.settled()
    if committing.error is not None:
        raise _in_its_words(committing.error, id)


def _in_its_words(error: BaseException, id: str) -> ConversationError:
    if isinstance(error, LeaseLost):
        return ConversationBusyError(f"The lease of {id!r} was lost, and someone else may have written to it")
    cause = error.__cause__ if isinstance(error, SerializationError) else error
    return cause if isinstance(cause, ConversationError) else StoreError(str(error))


class Journal:
    """Records are noted at once and in order; `flush` commits all that are noted.

    A commit goes ahead even if the wait for it is cancelled. If the store is away, its rows are kept for
    the next time that this process has the lease.
    """

    def __init__(self, lease: Lease, recording: Recording, unstored: Sequence[bytes] = ()) -> None:
        """Take over from `recording`, whose last rows may be `unstored` yet."""
        self.id = recording.id
        self.head: Head = recording._head
        self.state: Snapshot = recording._state
        """The team at the last boundary. Empty until the journal is begun."""
        self.lease = lease
        self.labels: Mapping[str, str] | None = None
        """Those that its next commit is to give the conversation."""
        self.now: Callable[[], float] = time.time
        """The clock by which asks expire and runs are tried again. A host gives it that of its runtime."""
        self.attach: Callable[[Commit], Callable[[], None] | None] | None = None
        """A host adds what goes with each commit, and may give something to call once that is stored."""
        self.on_news: Callable[[], None] | None = None
        """Wakes the waits of a running turn, when an answer or a signal has been noted."""
        self.read_inbox: Callable[[], Awaitable[list[Item]]] | None = None
        """For a writer that is no host, and so does not take the commands that wait for one."""
        self._fault: ConversationError | None = None
        self.caught_up = False
        """Whether rows that an outage had kept back were stored just now."""
        decoder = recording._decoder
        self.lacks_classes = decoder.lacks_classes
        self._streams = recording._streams
        self._encoder = Encoder(decoder)
        self._activity: tuple[int, int, float] = (-1, 0, 0.0)
        self._unstored = list(unstored)
        self._stored = (0, 0) if unstored else (decoder.rows, decoder.checksum)
        self._sent = self._stored[0]
        self._latest: Future[None] | None = None  # the last commit, while it is on its way

    @property
    def fault(self) -> ConversationError | None:
        """Stops the run. Unless `is_behind`, this journal is of no more use."""
        if self._fault is None and self.lease.fault is not None:
            self._fault = _in_its_words(self.lease.fault, self.id)
        return self._fault

    @property
    def is_behind(self) -> bool:
        """Whether the store was away, and lacks some of what is here."""
        return type(self.fault) is StoreError

    def adopt(self, loaded: Snapshot) -> None:
        """Learn the snapshot of a team that has just loaded `state`."""
        self.state = rebase(self.state, loaded)
        seal(loaded)

    def describe(self, label: str, owner: str | None, context: Mapping[str, Any] | None) -> None:
        """Note whose it is and what it is about. Neither changes once it is set."""
        about = checked_about(owner, context)
        for name, value in about.items():
            if getattr(self.head, name) not in (None, value):
                raise ValueError(f"The conversation {self.id!r} has another {name}, which can't be changed")
        about = {name: value for name, value in about.items() if getattr(self.head, name) is None}
        if not self.head.born:
            self.note({"kind": "open", "at": time.time(), "label": label, "patch": [], **about})
        elif about:
            self.note({"kind": "about", "at": time.time(), **about})

    async def upgrade(self, snapshot: Snapshot) -> None:
        """Commit the state as a changed team has loaded it. An open turn goes on from there."""
        self._note_state({"kind": "upgrade"}, snapshot)
        await self.flush()

    def catch_up(self, label: str, snapshot: Snapshot) -> None:
        """Note the team's state if the journal is new, or if the state was changed between turns."""
        if not self.state:
            self._note_state({"kind": "open", "at": time.time(), "label": self.head.label or label}, snapshot)
        elif not self.head.turn_is_open and diff(self.state, snapshot):
            self._note_state({"kind": "load", "messages": [], "stop": None}, snapshot)

    def begin_run(self, **fields: Any) -> None:
        self.note({"kind": "run", "at": time.time(), **fields})

    async def show(self, message: Mapping[str, Any]) -> None:
        self.note({"kind": "shown", "messages": [message]})
        await self.flush()

    async def commit(
        self,
        boundary: str,
        messages: Sequence[Any],
        snapshot: Snapshot,
        stop: tuple[str, str] | None,
        context: Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Commit a task, a turn or a stop. If the run ends here, `stop` is its kind and its reason.

        `context` is the one that a task was sent with. Without `wait`, a boundary at which the run goes on
        is sent with the next flush or on the event loop's next pass, whichever is first.
        """
        record: Record = {"kind": boundary, "messages": History(messages), "stop": stop and stop[1]}
        if boundary == "task":
            record |= request_of(messages)
            if context not in (None, self.head.context):
                record["context"] = context
        if stop is not None:
            record["stop_kind"] = stop[0]
        self._note_state(record, snapshot)
        self._encoder.forget_messages()
        if stop is not None:
            await self.end_run("idle", stop[1], stop[0])
        elif wait:
            await self.flush()
        else:
            self._close_row()  # a fork cuts a journal between rows
            current_loop().call_later(self._send)

    async def end_run(self, status: Status, reason: str | None, ending: str | None = None) -> None:
        self.note_end(status, reason, ending)
        await self.flush()

    async def end_as_deadly(self, deaths: int) -> ConversationError:
        problem = f"The process died {deaths} times in turn {self.head.turns + 1}, with no progress"
        await self.end_run("failed", problem, ConversationError.__name__)
        return ConversationError(problem)

    def note_end(self, status: Status, reason: str | None, ending: str | None = None, **fields: Any) -> None:
        self.note(
            {"kind": "end", "at": time.time(), "status": status, "reason": reason, "ending": ending, **fields}
        )

    async def answer(self, ask_id: str, value: object, **fields: Any) -> None:
        await self.take_earlier_commands()
        await self._answer(ask_id, value, self.now(), fields)

    async def take_news(self, item: Item) -> None:
        """An answer or a signal counts as of when it was given, however long it has waited in the inbox."""
        data, at = item.data, item.data.get("at") or self.now()
        if item.verb == "signal":
            await self._signal(data["name"], data["value"], at, item.mark)
        else:
            value = Approval(data["value"], **data["approval"]) if "approval" in data else data["value"]
            await self._answer(data["ask"], value, at, item.mark)

    async def take_earlier_commands(self) -> list[Item]:
        """What came first stands, though no host has taken it yet.

        Gives the cancels of the open turn, since it takes a team to give that up.
        """
        head, cancels, is_behind_task = self.head, [], False
        if not (self.read_inbox and (head.turn_is_open or head.is_hosted)):
            return []
        for item in await self.read_inbox():
            if item.born != head.born or item.id in head.requests or item.is_outdated(head.changes):
                continue
            is_behind_task |= item.verb == "task"
            if item.verb in ("answer", "signal"):
                with suppress(AlreadyAnsweredError, UnknownConversationError):
                    await self.take_news(item)
            elif item.verb == "cancel" and not is_behind_task:
                if head.turn_is_open:
                    cancels.append(item)
                else:  # its run has ended
                    self.note({"kind": "request", **item.mark})
        return cancels

    async def _answer(self, ask_id: str, value: object, at: float, fields: Mapping[str, Any]) -> None:
        if self.expire(at):
            await self.flush()
        asks = self.head.turn_record.log.asks
        if ask_id in self.head.answered:
            fate = "has expired" if "expired" in asks.get(ask_id, ()) else "is answered already"
            raise AlreadyAnsweredError(f"The ask {ask_id!r} of {self.id!r} {fate}")
        if ask_id not in asks:
            raise UnknownConversationError(f"{self.id!r} is not waiting on an ask {ask_id!r}")
        self._note_news(
            {"kind": "answer", "at": at, "id": ask_id, **answer_fields(asks[ask_id], value), **fields}
        )
        await self.flush()

    async def signal(self, name: str, value: Any, **fields: Any) -> None:
        """Keep a signal until a wait takes it. Only a run can tell which of several waits is to end."""
        await self.take_earlier_commands()
        await self._signal(name, value, self.now(), fields)

    async def _signal(self, name: str, value: Any, at: float, fields: Mapping[str, Any]) -> None:
        self.expire(at)
        is_awaited = any(ask.get("signal") == name for ask in self.head.open_asks)
        if len(self.head.signals) >= MAX_SIGNALS and not is_awaited:
            raise ConversationError(f"{self.id!r} keeps {MAX_SIGNALS:,} signals already, which is the limit")
        self._note_news(
            {"kind": "signal", "at": at, "id": uuid4().hex, "name": name, "value": thaw(value), **fields}
        )
        await self.flush()

    def expire(self, at: float | None = None) -> bool:
        """Decline the asks whose time is up, or was up `at` a time. Says whether there were any."""
        late = [ask for ask in self.head.open_asks if ask.get("expires", math.inf) <= (at or self.now())]
        for ask in late:
            self._note_news({"kind": "answer", **expiry_of(ask)})
        return bool(late)

    def _note_news(self, record: Record) -> None:
        self.note(record)
        if self.on_news:
            self.on_news()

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
        if (self._fault or self.lease.fault) and not self.is_behind:  # what ends in an outage is kept too
            self.check()
        self.head.absorb(self._streams.write(record, self.head.turn_record.log, self._encoder))

    async def flush(self) -> None:
        self._close_row()
        await self.until_stored()

    async def until_stored(self) -> None:
        """Wait for the commits that have been made, and raise if one has failed."""
        self._send()
        if (committing := self._latest) is not None:
            await committing.settled()
            if committing.error is not None:
                self.check()

    def _close_row(self) -> None:
        self.check()
        if self._encoder.records or self._sent == self._stored[0] + len(self._unstored):
            self._unstored.append(self._encoder.row())

    def _send(self) -> None:
        """Commit the rows that are closed, and not yet on their way."""
        if self._sent == self._stored[0] + len(self._unstored) or self._fault is not None:
            return
        if self._encoder.records and self.head.turn_record.log.asks:  # which the overview lists
            self._unstored.append(self._encoder.row())
        commit = Commit(append=(append := self._append_from(self._sent)), labels=self.labels)
        self.labels, self._sent = None, append.length
        then = self.attach and self.attach(commit)
        committing = self._latest = self.lease.commit(commit)
        committing.then(partial(self._on_commit, append, committing, then))

    def _on_commit(self, append: Append, committing: Future[None], then: Callable[[], None] | None) -> None:
        if committing.error is not None:
            self._fault = self.fault or _in_its_words(committing.error, self.id)
            return
        del self._unstored[: append.length - self._stored[0]]
        self._stored = append.length, append.checksum
        if self._latest is committing:
            self._latest = None
        if then:
            then()

    @property
    def is_all_stored(self) -> bool:
        return not (self.fault or self._unstored or self._encoder.records)

    def unstored(self) -> Unstored:
        if self._encoder.records:
            self._unstored.append(self._encoder.row())
        return Unstored(self._append_from(self._stored[0]), self._stored[1])

    def _append_from(self, position: int) -> Append:
        head, rows = self.head, self._unstored[position - self._stored[0] :]
        end = position + len(rows), self._encoder.checksum
        now, parent, status = time.time(), head.parent[0] if head.parent else "", head.status
        if self._activity[:2] != (news := (len(head.changes), len(head.requests))):
            self._activity = (*news, now)
        return Append(
            self.id,
            position,
            *end,
            rows,
            head.label,
            status,
            head.turns,
            updated=now,
            overview=dump_overview(head),
            owner=head.owner or "",
            team=team_of(head.label),
            parent=parent,
            active=self._activity[2],
            asking=status == "waiting" and any(ask["ask"] != "signal" for ask in head.open_asks),
        )

    def check(self) -> None:
        if (self._fault or self.lease.fault) and self.fault is not None:
            raise self.fault

    def _note_state(self, record: Record, snapshot: Snapshot) -> None:
        try:
            self.note({**record, "patch": (patch := diff(self.state, snapshot))})
        except SerializationError as error:
            whose = ", ".join(self.head.turn_record.speakers or ["the team"])
            raise ConversationError(f"Cannot record the state of {whose}. {error}") from error
        self.state = snapshot
        for change in patch:
            seal(change[-1])


def checked_labels(labels: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise TypeError(f"Labels are a mapping of names to values, not {labels!r:.80}")
    if len(labels := labels or {}) > _MAX_LABELS:
        raise ValueError(f"There can be at most {_MAX_LABELS} labels, not {len(labels):,}")
    for name in labels:
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_LABEL_NAME and name.isprintable()):
            raise ValueError(
                f"A label's name is 1 to {_MAX_LABEL_NAME} printable characters, not {name!r:.80}"
            )
    return {name: label_of(value, name) for name, value in labels.items()}


def checked_about(owner: str | None, context: Mapping[str, Any] | None) -> Record:
    """Those of the two that are given, or a `ValueError` that says what is wrong with one."""
    if owner is not None and not (isinstance(owner, str) and 0 < len(owner) <= 200 and owner.isprintable()):
        raise ValueError(f"An owner is 1 to 200 printable characters, not {owner!r:.80}")
    if context is not None:
        if not (isinstance(context, Mapping) and is_plain_input(context := dict(context), "The context")):
            raise ValueError("A context is a mapping of plain data")
        if (size := len(pack(context))) > _MAX_CONTEXT:
            raise ValueError(f"The context takes {size:,} bytes, over the limit of {_MAX_CONTEXT:,}")
    return {
        name: thaw(value) for name, value in (("owner", owner), ("context", context)) if value is not None
    }

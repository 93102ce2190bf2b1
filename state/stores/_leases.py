"""A worker's lease on an address. Its commits go one at a time, and those that wait are merged."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import DONE, Future
from greenroom.runtime.durable._internal import (
    CONVERSATION,
    Commit,
    Inbox,
    Labels,
    LeaseLost,
    Look,
    id_at,
)

from ._actor_states import StoredState
from ._commits import Holders, Write, size_of
from ._errors import UnstorableError
from ._looks import Reading

if TYPE_CHECKING:
    from ._workers import StoredWorker


class StoredLease:
    """`Lease` gives the contract."""

    fault: Exception | None = None
    on_fault: Callable[[], None] | None = None
    confirmed = 0
    """How many of its commits the store has."""
    is_released = False
    _labels: Labels | None = None  # as it last stored them
    _writing: "_Fenced | None" = None
    _waiting: "_Fenced | None" = None  # all that were made since the one that is on its way

    def __init__(
        self,
        worker: "StoredWorker",
        address: str,
        epoch: int,
        crashed: bool,
        state: StoredState,
        key: str | None,
    ) -> None:
        self.address, self.epoch, self.follows_a_crash, self.state = address, epoch, crashed, state.data
        self.worker, self._stored, self.shares = worker, state, worker.shares
        self._saved_as = key  # in `greenroom_actors`, until a commit moves it
        self._needs_whole = key is not None  # since the stored rows are not those that a patch would follow

    def look(self, look: Look) -> Future[Inbox]:
        reading = _HoldersReading(self.address, look)
        reading.lease, reading.confirmed = self, self.confirmed
        return self.worker.looks.add(reading)

    def commit(self, commit: Commit) -> Future[None]:
        if commit.state is not None:
            self.state = commit.state
        if self._waiting is not None:
            self._waiting.absorb(commit)
            return self._waiting
        write = _Fenced(commit, self.address)
        if self._writing is None:
            self._send(write)
        else:
            self._waiting = write
        return write

    def flushed(self) -> Future[None]:
        return self.commit(Commit()) if self.fault else self._waiting or self._writing or DONE

    def release(self, last: Commit | None = None) -> Future[None]:
        if self.is_released:
            return self.flushed()
        last, self.is_released = last or Commit(), True
        last.release = True
        released = self.commit(last)
        self.worker.on_release(self, released)
        return released

    def successor(self, worker: "StoredWorker") -> "StoredLease":
        """The lease of the next epoch. Nobody has held the address in between, so its state is the same."""
        return StoredLease(worker, self.address, self.epoch + 1, False, self._stored, self._saved_as)

    def lose(self) -> None:
        name = self.address[1:] if self.address.startswith(CONVERSATION) else id_at(self.address)
        self._fail(LeaseLost(f"{name} was taken over or deleted meanwhile"))

    def _fail(self, fault: Exception) -> None:
        if self.fault is None:
            self.fault = fault
            if self.on_fault:
                self.on_fault()

    def _send(self, write: "_Fenced") -> None:
        if self.fault:
            return write.end(error=self.fault)
        commit, self._writing = write.commit, write
        write.lease, write.worker, write.epoch = self, self.worker.id, self.epoch
        write.number, write.size, write.state_before = self.confirmed + 1, size_of(commit), self._stored.data
        if commit.labels and commit.labels != self._labels:
            write.labels = commit.labels
        if commit.state is not None:
            may_have_patches = self._needs_whole or self._stored.has_patches
            position, data = write.state = self._stored.change(commit.state, whole=self._needs_whole)
            write.drops_patches, write.replaces = may_have_patches and not position, self._saved_as
            write.size += len(data)
        self.worker.database.commits.add(write)
        return None

    def on_written(self, write: "_Fenced", holders: Holders | None, error: BaseException | None) -> None:
        waiting, self._writing, self._waiting = self._waiting, None, None
        if holders is None:
            write.end(error=self._refusal(write, error, is_alone=waiting is None))
        else:
            self.confirmed += 1
            if write.labels:
                self._labels = write.labels
            if write.state:
                self._saved_as, self._needs_whole = None, False
            if write.commit.release and not self.is_released:  # it was kept until now, in case this failed
                self.is_released = True
                self.worker.on_release(self, write)
            if waiting is not None and not self.fault:
                self._send(waiting)
                waiting = None
            write.end()
        if waiting is not None:
            waiting.end(error=self.fault)
        if holders is not None and write.commit.mail:
            self.worker.notice(write.commit, holders, None if self.is_released else self.address)

    def _refusal(self, write: "_Fenced", error: BaseException | None, *, is_alone: bool) -> Exception | None:
        if isinstance(error, UnstorableError) and is_alone:
            self._stored.data = self.state = write.state_before
            self._needs_whole = True
            (refusal := SerializationError(str(error))).__cause__ = error
            return refusal
        self._fail(error) if isinstance(error, Exception) else self.lose()
        return self.fault


class _Fenced(Write):
    """A holder's commit."""

    lease: StoredLease
    state_before: bytes | None
    _is_merged = False

    def absorb(self, later: Commit) -> None:
        """The first commit is its caller's own, and stays as it is."""
        if not self._is_merged:
            first, self.commit, self._is_merged = self.commit, Commit(), True
            self.commit.absorb(first)
        self.commit.absorb(later)

    def conclude(self, result: Holders | None, error: BaseException | None) -> None:
        self.lease.on_written(self, result, error)


class _HoldersReading(Reading):
    """It gives the inbox only if the store agrees on who holds the address, and has all of its commits."""

    lease: StoredLease
    confirmed: int

    def conclude(self, result: None, error: BaseException | None) -> None:
        lease = self.lease
        if error is not None:
            self.end(error=error)
        elif self.has_unread_mail and self.look:
            self.look = self.look._replace(expects_nothing=False)
            lease.worker.looks.add(self)
        elif self.holder == lease.worker.id and self.epoch == lease.epoch and self.commits >= self.confirmed:
            self.end(self.inbox())
        else:
            if not lease.is_released:
                lease.lose()
            self.end(error=lease.fault or LeaseLost())

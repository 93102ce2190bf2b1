"""One address in one worker: taking its lease, reading its inbox, and letting it go.

A driver has no task. It is woken by a hint, by the poll or by a request from this process, and asks the store
for one look at a time. What it finds goes to its subclass: an actor's driver queues the mail for the actor's
handlers, and a conversation's hands it to the run.

Every fault is mended in the same way. The driver stops what is under way, takes the lease again if it can,
and starts from what the store has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._support._future import DONE, Future
from ._storage import AT_ONCE, EVERYONE, Acquired, Commit, Inbox, Lease, Look, NewMail

if TYPE_CHECKING:
    from ._engine import Engine

_AWAY_SECONDS = 0.9  # for which an address is left to others. It is less than a poll, which comes back to it


class Driver(ABC):
    lease: Lease | None = None
    is_looking = is_busy = False
    is_elsewhere = False
    """Whether another worker held the address at the last attempt to acquire it."""
    is_passing = False
    """Whether it was made for a part of a backlog. It then leaves once idle, and displaces no other."""
    _has_news = _was_sent_for = False
    _is_stale = False  # what it has read is to be dropped, and read again once nothing is under way
    _left_until = 0.0
    _looking: Future[Any] | None = None
    _idle: Future[None] | None = None

    def __init__(self, engine: Engine, type: str, address: str) -> None:
        self.engine, self.type, self.address = engine, type, address

    def wake(self, *, sent_for: bool = False) -> None:
        """The inbox may have something new. If `sent_for`, the sender took this worker for the holder."""
        self._has_news = True
        self._was_sent_for |= sent_for
        self.proceed()

    @property
    def is_hosted(self) -> bool:
        return self.type in self.engine.hosted

    @property
    def is_left_to_others(self) -> bool:
        return monotonic() < self._left_until

    @property
    def may_look(self) -> bool:
        """Whether it has the lease, or may try for it."""
        is_held = self.lease is not None and self.lease.fault is None
        return self.is_hosted and (is_held or not (self.is_elsewhere or self.is_left_to_others))

    def proceed(self) -> None:
        """Call this after any change, to start a look that is due and to be counted as busy or idle."""
        if self._has_news and not self.is_looking and not (self._is_stale and self.is_under_way):
            self._has_news = self._is_stale = False
            if (look := self.next_look()) is not None:
                self._look(look)
        if self.is_looking or self.has_work:
            if not self.is_busy:
                self.is_busy = True
                self.engine.drivers.on_busy(self)
            return
        was_busy, self.is_busy = self.is_busy, False
        self.engine.drivers.rest(self)
        if was_busy:
            self.engine.drivers.on_idle(self)
        if idle := self._idle:
            self._idle = None
            idle.end()

    async def until_idle(self) -> None:
        if self.is_busy:
            self._idle = self._idle or Future()
            await self._idle.settled()

    async def until_looked(self) -> None:
        """Wait for the look that is on its way, and any that it leads to."""
        while self._looking is not None and self.is_looking:
            await self._looking.settled()

    def _look(self, look: Look) -> None:
        lease, self.is_looking = self.lease, True
        if lease is None or lease.fault is not None:
            acquiring = self._looking = self.engine.worker.acquire(self.address, look, lease)
            acquiring.then(partial(self._on_acquired, acquiring))
        else:
            looking = self._looking = lease.look(look)
            looking.then(partial(self._on_looked, lease, looking))

    def _on_acquired(self, acquiring: Future[Acquired]) -> None:
        self._looking = None
        self.is_looking, was_sent_for, self._was_sent_for = False, self._was_sent_for, False
        if acquiring.error is not None:
            self.missed(acquiring.error)
        elif (lease := acquiring.result.lease) is None:
            self.lease, self.is_elsewhere = None, True
            if was_sent_for and (holder := acquiring.result.holder):
                self.engine.hints.send(holder, NewMail(self.type, self.address, AT_ONCE))
            self.missed(None)
        else:
            self.lease, lease.on_fault = lease, self._on_fault
            self.take(lease, acquiring.result.inbox, is_new=True)
        self.proceed()

    def _on_looked(self, lease: Lease, looking: Future[Inbox]) -> None:
        self._looking, self.is_looking, self._was_sent_for = None, False, False
        if lease is not self.lease or self._is_stale:
            self.missed(None)
        elif looking.error is not None:
            self.missed(looking.error)
        else:
            self.take(lease, looking.result, is_new=False)
        self.proceed()

    def _on_fault(self) -> None:
        assert self.lease is not None and self.lease.fault is not None
        self.start_over(self.lease.fault)

    def start_over(self, cause: Exception) -> None:
        self._is_stale = True
        self.interrupt(cause)
        self.wake()

    def release(self, last: Commit | None = None) -> Future[None]:
        lease, self.lease = self.lease, None
        if lease is None:
            return DONE
        lease.on_fault = None
        return lease.release(last)

    def hand_over(self, last: Commit | None = None) -> Future[None]:
        """Leave the address and its mail to another worker, as one with other code."""
        self._left_until = monotonic() + _AWAY_SECONDS
        released = self.release(last)
        released.then(partial(self.engine.hints.send, EVERYONE, NewMail(self.type, self.address, AT_ONCE)))
        return released

    # What actors and conversations do in their own ways

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @property
    @abstractmethod
    def is_under_way(self) -> bool:
        """Whether anything still runs or commits under the present lease."""

    @abstractmethod
    def has_mail(self, name: str) -> bool:
        """Whether it has read this mail already, so that the poll need not wake it."""

    @abstractmethod
    def next_look(self) -> Look | None:
        """What to ask the store, if anything. With no lease, this is also the wish to acquire one."""

    @abstractmethod
    def take(self, lease: Lease, inbox: Inbox, *, is_new: bool) -> None: ...

    @abstractmethod
    def missed(self, error: BaseException | None) -> None:
        """A look brought nothing, since the store is away or else since this worker lacks the lease."""

    @abstractmethod
    def interrupt(self, cause: Exception) -> None:
        """Stop what is under way, so that it can be done again from what is stored."""

    @property
    def may_retire(self) -> bool:
        return True

    @abstractmethod
    def retire(self) -> None:
        """It is idle and has no lease, and the engine forgets it."""

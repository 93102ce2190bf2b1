"""Which of the processes that share a store may run a durable actor.

Whoever has mail for an actor takes its lock, and keeps it until another asks or the actor idles. One that
can't have it notes a wait in the store. Waits are served oldest first. Each says which locks it keeps from
others meanwhile, so the youngest wait of a cycle sees that, and ends.

Locks only keep processes from getting in each other's way. It is the epoch that keeps the state right.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from itertools import takewhile
from secrets import token_hex
from time import monotonic

import anyio

from .._errors import DeadlockError
from .._support._event_loop import detach
from .._support._logging import logger
from ..durable._history import MessageHistory
from ..durable._ledger import Ledger, Wait
from ..durable._letters import address_of, id_at
from ..durable._mail import Stored
from ..durable._owner import Owner
from ._actor import Actor
from ._mailbox import Envelope

_IDLE_SECONDS = 5.0
_MOST_IDLE_LOCKS = 1_000  # each lock on a file makes the next one slower
_QUIET_TICK, _BUSY_TICK = 0.05, 0.004  # seconds between looks at the waits
_BUSY_SECONDS = 0.5  # since a wait was last seen
_RENEW_SECONDS, _LAPSE_SECONDS = 0.3, 1.5  # of a wait, whose process may die
_CYCLE_SECONDS = 0.05  # for which a cycle must last, since what others have noted may be stale


@dataclass(slots=True, eq=False)
class Lease:
    """An actor whose lock is held."""

    address: str
    actor: Actor
    used: float = field(default_factory=monotonic)
    is_wanted: bool = False
    owner: Owner | None = None
    is_new: bool = True
    """Whether the owner has yet to handle a letter."""
    backlog: deque[Stored] = field(default_factory=deque)
    # The envelope that waits for the backlog, and what was found when it came.
    waiting: Envelope[Actor] | None = None
    history: MessageHistory = field(default_factory=MessageHistory)
    read_until: float | None = None
    """While there may be more mail that was due by then."""


@dataclass(slots=True, eq=False)
class _Waiter:
    actor: Actor
    id: str = field(default_factory=lambda: token_hex(8))
    turn: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None
    in_cycle_since: float = math.inf


class Locks:
    def __init__(self, ledger: Ledger, cancel: Callable[[Envelope[Actor], BaseException], None]) -> None:
        self.held: OrderedDict[str, Lease] = OrderedDict()  # the longest unused first
        self._ledger, self._cancel = ledger, cancel
        self._releasing: dict[str, anyio.Event] = {}
        self._waiters: dict[str, _Waiter] = {}
        self._noted: dict[str, Wait] = {}  # this runtime's own in the store, by waiter
        self._waits: list[Wait] = []
        self._read_at = self._renewed_at = self._contended_at = -math.inf
        self._watching: anyio.Event | None = None  # set when the task ends
        self._sleep = anyio.CancelScope()

    async def take(self, actor: Actor, address: str, *, wait: bool) -> Lease | None:
        """Without `wait`, the lock is left to whoever has it or has asked for it."""
        if lease := self.held.get(address):
            lease.actor = actor
            return lease
        if address in self._releasing:
            await self._releasing[address].wait()
        is_asked_for = any(each.actor == address and each.waiter not in self._noted for each in self._waits)
        is_asked_for &= monotonic() < self._read_at + _LAPSE_SECONDS
        if not is_asked_for and (lease := await self._try(actor, address, unasked=not wait)):
            return lease
        return await self._wait(actor, address) if wait else None

    def used(self, lease: Lease) -> None:
        """A message has ended. If another process waits, it has the next turn."""
        if lease.is_wanted:
            self.release(lease)
        elif self.held.get(lease.address) is lease:
            lease.used = monotonic()
            self.held.move_to_end(lease.address)

    def release(self, lease: Lease) -> None:
        async def unlock() -> None:
            try:
                await self._ledger.unlock(lease.address)
            finally:
                self._releasing.pop(lease.address).set()

        if self.held.get(lease.address) is lease:
            del self.held[lease.address]
            self._releasing[lease.address] = anyio.Event()
            Context().run(detach, unlock)

    async def release_all(self) -> None:
        for lease in list(self.held.values()):
            self.release(lease)
        self._sleep.cancel()
        for ended in [*self._releasing.values(), *filter(None, [self._watching])]:
            await ended.wait()

    async def _try(self, actor: Actor, address: str, *, unasked: bool = False) -> Lease | None:
        with anyio.CancelScope(shield=True):  # or the lock might be taken, and nobody know
            if await self._ledger.lock(address, unasked=unasked):
                self.held[address] = Lease(address, actor)
                self._watch()
        return self.held.get(address)

    async def _wait(self, actor: Actor, address: str) -> Lease:
        waiter = self._waiters[address] = _Waiter(actor)
        try:
            self._watch()
            self._sleep.cancel()
            while True:
                await waiter.turn.wait()
                waiter.turn = anyio.Event()
                if waiter.error:
                    raise waiter.error
                if lease := await self._try(actor, address):
                    return lease
        finally:
            del self._waiters[address]

    # The task that watches the waits

    def _watch(self) -> None:
        if self._watching is None:
            self._watching = anyio.Event()
            Context().run(detach, self._keep_watch, self._watching)

    async def _keep_watch(self, ended: anyio.Event) -> None:
        try:
            while self._waiters or ((self.held or self._noted) and not self._ledger.is_closed):
                self._sleep = anyio.CancelScope()
                try:
                    await self._note_waits()
                    self._waits, self._read_at = await self._ledger.waits(), monotonic()
                    self._serve_waits()
                except Exception as error:
                    logger.debug("Cannot look at who waits for actors: %r", error)
                self._release_idle()
                with self._sleep:
                    await anyio.sleep(
                        _BUSY_TICK if monotonic() < self._contended_at + _BUSY_SECONDS else _QUIET_TICK
                    )
        finally:
            self._watching = None
            ended.set()

    async def _note_waits(self) -> None:
        waiters = list(self._waiters.items())
        waits = {each.id: Wait(address, each.id, sorted(self._blocked_by(each))) for address, each in waiters}
        for id in self._noted.keys() - waits.keys():
            try:
                await self._ledger.end_wait(self._noted[id].actor, id)
            finally:
                del self._noted[id]  # if not, it lapses
        if waits and (waits != self._noted or monotonic() > self._renewed_at + _RENEW_SECONDS):
            self._noted, self._renewed_at = waits, monotonic()
            try:
                await self._ledger.note_waits(list(waits.values()), _LAPSE_SECONDS)
            except Exception as error:
                for _, waiter in waiters:
                    waiter.error = error
                    waiter.turn.set()

    def _serve_waits(self) -> None:
        if self._waits:
            self._contended_at = monotonic()
        first: dict[str, Wait] = {}
        for wait in self._waits:
            first.setdefault(wait.actor, wait)
            if wait.waiter not in self._noted and (lease := self.held.get(wait.actor)):
                lease.is_wanted = True
                if not lease.actor.running:
                    self.release(lease)
        for address, waiter in list(self._waiters.items()):
            if address in first and first[address].waiter == waiter.id:
                waiter.turn.set()
            self._end_cycle(address, waiter)

    def _release_idle(self) -> None:
        since = monotonic() - _IDLE_SECONDS
        for _ in range(len(self.held)):
            lease = next(iter(self.held.values()))
            if lease.used > since and len(self.held) <= _MOST_IDLE_LOCKS:
                return
            if lease.actor.running:
                self.held.move_to_end(lease.address)
            else:
                self.release(lease)

    # Cycles

    def _blocked_by(self, waiter: _Waiter) -> dict[str, Envelope[Actor]]:
        """The locked actors that are held up by a wait, each with the request to its actor that does so."""
        blocked, seen = {}, {waiter.actor}
        for request in _envelopes(waiter.actor):
            unseen = [request.caller]
            while unseen:
                if (caller := unseen.pop()) is None or caller.done:
                    continue
                unseen.append(caller.caller)
                if caller.actor not in seen and len(caller.actor.running) >= caller.actor.limit:
                    seen.add(caller.actor)
                    unseen += (queued.caller for queued in caller.actor.queue or ())
                    if (address := address_of(caller.actor.id)) in self.held:
                        blocked[address] = request
        return blocked

    def _end_cycle(self, address: str, waiter: _Waiter) -> None:
        blocked = self._blocked_by(waiter) if waiter.id in self._noted else {}
        older = list(takewhile(lambda wait: wait.waiter != waiter.id, self._waits)) if blocked else []
        paths, seen = [[address]], {address}
        for path in paths:
            if request := blocked.get(path[-1]):
                waiter.in_cycle_since = min(waiter.in_cycle_since, self._read_at)
                if self._read_at - waiter.in_cycle_since >= _CYCLE_SECONDS:
                    names = " -> ".join(str(id_at(each)) for each in [path[-1], *path])
                    self._cancel(
                        request, DeadlockError(f"These actors wait on each other across processes: {names}")
                    )
                return
            for wait in older:
                if path[-1] in wait.blocks and wait.actor not in seen:
                    seen.add(wait.actor)
                    paths.append([*path, wait.actor])
        waiter.in_cycle_since = math.inf


def _envelopes(actor: Actor) -> Iterator[Envelope[Actor]]:
    yield from actor.running
    yield from actor.queue or ()

"""Workers, and how they acquire leases. This is the one kind of ownership.

A worker is a row that says until when it lives, by the database's clock. An address names its holder, so one
write renews all that a worker holds. Each worker also clears away the others that have expired or died, which
frees their addresses. None of this has to be exact. A worker that only seemed gone is stopped by the fence in
`_commits.py`, and that is before any effect, since an effect starts with a commit.
"""

import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from threading import Event, Thread
from time import monotonic
from typing import TypeVar

import anyio

from greenroom.runtime import SerializationError, detach
from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import (
    Acquired,
    Commit,
    Inbox,
    Lease,
    Look,
    Mail,
    MailChange,
    new_id,
)

from .._errors import StoreError
from . import _looks
from ._commits import Holders, Write, size_of
from ._database import Database
from ._erasing import erase
from ._errors import UnstorableError
from ._group_commit import GroupCommit, Query
from ._leases import StoredLease
from ._limits import END_SHARES, StoredShares
from ._looks import Reading, state_in
from ._upgrades import VERSION

T = TypeVar("T")

LEASE_SECONDS = 15.0
_BEAT_SECONDS = 1.0
_RENEWALS = 5  # in each lease, so that several may fail

# A new address's epochs start at the time, so that they are not those of one that was deleted. A row that
# has a holder is not even tried: that would lock it, and might deadlock with the holder's own batch.
_ACQUIRE = f"""
    INSERT INTO greenroom_durable_actors (actor, epoch, last_commit, store_version, holder)
    SELECT actor, $3, 0, {VERSION}, $2 FROM wanted
    WHERE coalesce((SELECT holder FROM greenroom_durable_actors AS t WHERE t.actor = wanted.actor), $2) = $2
    ORDER BY actor
    ON CONFLICT (actor) DO UPDATE SET epoch = greenroom_durable_actors.epoch + 1, last_commit = 0,
        holder = $2
    WHERE coalesce(greenroom_durable_actors.holder, $2) = $2
    RETURNING actor, epoch, crashed
"""
_FREE = """
    UPDATE greenroom_durable_actors SET holder = NULL, crashed = $2
    WHERE holder = $1 AND NOT EXISTS (SELECT 1 FROM greenroom_workers WHERE id = $1)
"""
_RELEASE = """
    UPDATE greenroom_durable_actors SET holder = NULL
    WHERE holder = $3 AND (actor, CAST(epoch AS TEXT)) IN (SELECT actor, epoch FROM wanted)
"""


class StoredWorker:
    """`Worker` gives the contract."""

    def __init__(self, database: Database, looks: GroupCommit[Reading], seconds: float, grace: float) -> None:
        self.id, self.database, self.looks = new_id(), database, looks
        self.on_mail: Callable[[Mail, str | None], None] | None = None
        self.shares = StoredShares(database, self.id)
        self._seconds, self._grace = seconds, grace
        self._held: dict[str, StoredLease] = {}
        self._acquiring: set[str] = set()
        self._claimed: dict[str, Acquired] = {}  # by a post, while it tells the address's driver
        self._releasing: dict[str, Future[None]] = {}
        self._acquires = GroupCommit(self._acquire_all, database.retry)
        self._types, self._peers, self._peers_types = "", set[str](), set[tuple[str, str]]()
        self._renewed_at = self._back_at = -math.inf
        self._doubts: int | None = None
        """What its row last said. Whoever takes an address from it changes that, and so does a new row."""
        self._is_in_doubt = False  # about which addresses the store takes it to hold
        self._one_beat: anyio.Lock | None = None
        self._beating: anyio.CancelScope | None = None
        self._has_row = False

    # Addresses

    def acquire(self, address: str, look: Look, again: Lease | None = None) -> Future[Acquired]:
        def start() -> None:
            acquiring: Query[tuple[str, Look], Acquired] = Query((address, look))
            if claimed := self._claimed.pop(address, None):
                acquiring.end(claimed)
            else:
                self._acquires.add(acquiring)
            acquiring.then(partial(conclude, acquiring))

        def conclude(acquiring: Future[Acquired]) -> None:
            self._acquiring.discard(address)
            if acquiring.error is not None:
                self._doubt()
            elif isinstance(lease := acquiring.result.lease, StoredLease):
                self._held[address] = lease
                self._keep_beating()
            else:
                self._held.pop(address, None)
            acquired.end(acquiring.result, acquiring.error)

        acquired: Future[Acquired] = Future()
        if address in self._acquiring or self._held.get(address, again) is not again:
            acquired.end(Acquired(None, Inbox([], {}, False), self.id))
            return acquired
        self._acquiring.add(address)
        # A new epoch would fence the last commit of the lease before it.
        self._releasing[address].then(start) if address in self._releasing else start()
        return acquired

    async def _acquire_all(self, calls: list[Query[tuple[str, Look], Acquired]]) -> list[Acquired]:
        batch = [call.value for call in calls]
        is_fresh = monotonic() > self._renewed_at + self._seconds / 2
        if is_fresh:
            await self._beat()
        acquired = await self._try(batch)
        holders = {each.holder for each in acquired if each.holder}
        is_unsure = not (is_fresh or self._beating) or any(map(self.database.is_dead, holders))
        if holders and (is_unsure or not holders <= self._peers) and await self._beat(holders):
            again = iter(
                await self._try([ask for ask, got in zip(batch, acquired, strict=True) if not got.lease])
            )
            acquired = [each if each.lease else next(again) for each in acquired]
        return acquired

    async def _try(self, batch: list[tuple[str, Look]]) -> list[Acquired]:
        database = self.database
        query, addresses = database.with_rows("actor", [[address] for address, _ in batch], _ACQUIRE)
        rows = await database.write_once((query, addresses, self.id, time.time_ns() // 1_000))
        won = {address: (epoch, bool(crashed)) for address, epoch, crashed in rows}
        readings = [
            Reading(address, look if address in won else None, address in won) for address, look in batch
        ]
        _looks.results(readings, await database.fetch(*_looks.statement(database, readings)))
        acquired = []
        for found in readings:
            if (address := found.address) in won:
                lease = StoredLease(self, address, *won[address], *state_in(found.states, address))
                acquired.append(Acquired(lease, found.inbox(), None))
            else:
                acquired.append(Acquired(None, found.inbox(), found.holder))
        return acquired

    def on_release(self, lease: StoredLease, released: Future[None]) -> None:
        def conclude() -> None:
            if self._releasing.get(lease.address) is released:
                del self._releasing[lease.address]
            if released.error is not None:
                self._doubt()

        if self._held.get(lease.address) is lease:
            del self._held[lease.address]
            self._releasing[lease.address] = released
            released.then(conclude)

    def post(
        self,
        changes: Sequence[MailChange],
        admitted: tuple[str, int] | None = None,
        after: Lease | None = None,
    ) -> Future[bool]:
        def conclude() -> None:
            holders = None if writing.error else writing.result
            error = writing.error
            if isinstance(error, UnstorableError) and admitted is None:
                (error := SerializationError(str(error))).__cause__ = writing.error
            if holders is not None and writing.has_claimed:
                assert isinstance(after, StoredLease)
                self._hand_to_driver(after.successor(self), commit)
            elif holders is not None:
                self.notice(commit, holders)
            elif error is not None and writing.claims:
                self._doubt()
            posted.end(holders is not None, error)

        commit = Commit(mail={change[:2]: change for change in changes})
        posted: Future[bool] = Future()
        writing = Write(commit, admitted[0] if admitted else "")
        writing.number, writing.size = admitted[1] + 1 if admitted else 0, size_of(commit)
        if after is not None and after.fault is None and monotonic() < self._renewed_at + self._seconds / 2:
            writing.worker, writing.claims = self.id, after.epoch + 1
        self.database.commits.add(writing).then(conclude)
        return posted

    def _hand_to_driver(self, lease: StoredLease, posted: Commit) -> None:
        """The mail wakes it, and its `acquire` needs no round trip."""
        address = lease.address
        if not (address in self._acquiring or address in self._held):  # or that has a later epoch
            mail = [change.mail for change in posted.mail.values() if change.mail]
            self._claimed[address] = Acquired(lease, Inbox(mail, {}, False), None)
        self.notice(posted, {}, address)
        if self._claimed.pop(address, None):  # it did not ask
            self._held[address] = lease
            lease.release()

    def notice(self, commit: Commit, holders: Holders, held: str | None = None) -> None:
        for address, _, mail, _ in commit.mail.values():
            if mail and self.on_mail:
                self.on_mail(mail, self.id if address == held else holders.get(address))

    async def erase(
        self, leases: Sequence[Lease], *, sent: bool = False, unless_mail: bool = False
    ) -> list[str]:
        epochs = {each.address: each.epoch for each in leases}
        ended: Collection[str] = epochs  # if it fails, any may be gone
        try:
            ended = erased = await erase(self.database, epochs, sent=sent, unless_mail=unless_mail)
            return erased
        finally:
            for lease in (each for each in leases if each.address in ended):
                assert isinstance(lease, StoredLease)
                lease.lose()

    # Staying alive

    async def host(self, types: Mapping[str, str]) -> None:
        async with self._turn():  # or a renewal that is on its way would pass for this one's
            self._types, self._renewed_at = "\n".join(map("\t".join, types.items())), -math.inf
        await self.database.patiently(self._beat).get()
        self._keep_beating()

    async def has_peer(self, type: str, unlike: str | None = None) -> bool:
        await self.database.patiently(self._beat).get()
        return any(hosted == type and signature != unlike for hosted, signature in self._peers_types)

    async def is_held(self, address: str, *, with_grace: bool) -> bool:
        """By anyone who lives or, `with_grace`, who may be back soon from an outage. This only reads."""
        database = self.database
        query = f"""
            SELECT id, expires < {database.NOW}, {database.UPTIME}
            FROM greenroom_durable_actors JOIN greenroom_workers ON id = holder WHERE actor = $1
        """
        for id, has_expired, uptime in await self._in_touch(database.fetch(query, address)):
            is_spared = with_grace and self._is_after_outage(uptime)
            return not (database.is_dead(id) or (has_expired and not is_spared))
        return False

    async def close(self) -> None:
        if self._beating is not None:
            self._beating.cancel()
        for lease in self._held.values():
            lease.on_fault = None
            lease.lose()
        self._held, self._types, self._beating, self._renewed_at = {}, "", None, -math.inf
        await self.shares.close()
        for released in list(self._releasing.values()):
            with anyio.move_on_after(_BEAT_SECONDS):
                await released.settled()
        if self._has_row:
            self._has_row = False
            try:
                async with self._turn():
                    await self._remove(self.id, "true", crashed=False)
            except StoreError:
                self.database.end_life(self.id, leave_proof=True)

    def _doubt(self) -> None:
        self._is_in_doubt = True
        self._keep_beating()

    def _keep_beating(self) -> None:
        if self._beating is None and self._has_row and not self.database.is_closed:
            self._beating = anyio.CancelScope()
            Context().run(detach, self._beat_on, self._beating)

    async def _beat_on(self, scope: anyio.CancelScope) -> None:
        stand_in = StandIn(self._seconds / _RENEWALS, self._renew_if_late)
        try:
            with scope:
                while (self._held or self._types or self._is_in_doubt) and not self.database.is_closed:
                    await anyio.sleep(min(_BEAT_SECONDS, self._seconds / _RENEWALS))
                    with suppress(StoreError):
                        await self._beat()
        finally:
            stand_in.stop()
            if self._beating is scope:
                self._beating = None

    def _renew_if_late(self) -> None:
        """In a thread, so that a worker whose event loop is only busy keeps its addresses."""
        if monotonic() > self._renewed_at + 2 * self._seconds / _RENEWALS:
            query = (
                f"UPDATE greenroom_workers SET expires = {self.database.NOW} + {self._seconds} WHERE id = $1"
            )
            with suppress(StoreError):
                self.database.write_from_thread(query, self.id)

    def _turn(self) -> anyio.Lock:
        self._one_beat = self._one_beat or anyio.Lock(fast_acquire=True)
        return self._one_beat

    async def _beat(self, holders: Collection[str] = ()) -> bool:
        """Renew if it is time, and clear away the workers that are gone. Says whether there were any.

        One of `holders` that has no row had lost it just as it acquired an address.
        """
        async with self._turn():
            return await self._in_touch(self._renew_and_reap(holders))

    async def _renew_and_reap(self, holders: Collection[str]) -> bool:
        database, started = self.database, monotonic()
        if started >= self._renewed_at + self._seconds / _RENEWALS:
            if not self._has_row:
                database.show_life(self.id)
                self._has_row = True
            renew = f"""
                INSERT INTO greenroom_workers VALUES ($1, {database.NOW} + {self._seconds}, $2, $3)
                ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, types = excluded.types
            """
            await database.write_once((renew, self.id, self._types, time.time_ns() // 1_000))
            self._renewed_at = started
        everyone = (
            f"SELECT id, types, doubts, expires < {database.NOW}, {database.UPTIME} FROM greenroom_workers"
        )
        workers = {id: rest for id, *rest in await database.fetch(everyone)}
        if self.id not in workers:
            self._renewed_at = -math.inf
        doubts = workers.pop(self.id, [None, None])[1]
        gone = dict.fromkeys(set(holders) - workers.keys() - {self.id}, "false")
        for id, (_, _, has_expired, uptime) in workers.items():
            if database.is_dead(id):
                gone[id] = "true"
            elif has_expired and not self._is_after_outage(uptime):
                gone[id] = f"expires < {database.NOW}"  # unless it has just renewed
        for id, condition in gone.items():
            await self._remove(id, condition, crashed=True)
        self._peers = workers.keys() - gone.keys()
        self._peers_types = {
            line.partition("\t")[::2] for id in self._peers for line in workers[id][0].split("\n")
        }
        if self._is_in_doubt or (doubts != self._doubts and self._held):
            await self._reconcile()
        self._doubts = doubts
        return bool(gone)

    async def _in_touch(self, call: Awaitable[T]) -> T:
        """Await a call to the store, and note when that has come back from an outage."""
        started = monotonic()
        try:
            result = await call
        except StoreError:
            self._back_at = math.inf
            raise
        if self._back_at == math.inf or monotonic() > started + self._seconds / 2:
            self._back_at = monotonic()
        return result

    def _is_after_outage(self, uptime: float) -> bool:
        return min(uptime, monotonic() - self._back_at) < self._grace

    async def _remove(self, worker: str, condition: str, *, crashed: bool) -> None:
        delete = f"DELETE FROM greenroom_workers WHERE id = $1 AND {condition}"
        await self.database.write_once((delete, worker), (_FREE, worker, crashed), (END_SHARES, worker))
        if condition == "true":
            self.database.end_life(worker)

    async def _reconcile(self) -> None:
        """Give up the leases that the store no longer has, and release those that only it has."""
        database, before, self._is_in_doubt = self.database, dict(self._held), False
        try:
            query = "SELECT actor, epoch FROM greenroom_durable_actors WHERE holder = $1"
            stored = {row[0]: row[1] for row in await database.fetch(query, self.id)}
            for address, lease in before.items():
                if stored.get(address) != lease.epoch and self._held.get(address) is lease:
                    lease.lose()
            known = self._held.keys() | self._acquiring | self._releasing.keys()
            if strays := [(address, str(epoch)) for address, epoch in stored.items() if address not in known]:
                await database.write_once((*database.with_rows("actor, epoch", strays, _RELEASE), self.id))
        except BaseException:
            self._is_in_doubt = True
            raise


class StandIn:
    """A thread that calls a function every so many seconds."""

    def __init__(self, seconds: float, function: Callable[[], None]) -> None:
        def run() -> None:
            while not stopped.wait(seconds):
                function()

        stopped = self._stopped = Event()
        Thread(target=run, name="greenroom-lease", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

"""Reading journals, and holding them under their leases to write, make or erase them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from operator import itemgetter
from typing import Any

import anyio
import anyio.to_thread

from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    PARKED,
    Acquired,
    Commit,
    Labels,
    Lease,
    Look,
)

from .._errors import (
    ConversationBusyError,
    ConversationExistsError,
    DamagedJournalError,
    UnknownConversationError,
)
from .._inbox import Item, conversation_address, wake_mail
from ..journal._recording import LatestState, Recording
from ..journal._writer import Journal, Unstored, stored
from ..steps._scope import Scope
from ._database import READ_JOURNAL, Database
from ._workers import StoredWorker

MAX_ID_LENGTH = 200
_ROWS_ON_THE_LOOP = 100  # more are decoded in a thread
_RECENT = 100  # journals that are kept for a quick reopening
_RELEASE_SECONDS = 2  # for which closing waits for a release. In an outage that goes on behind


class Journals:
    """`worker` holds the conversations that are opened directly, and not by a host."""

    def __init__(self, database: Database, worker: StoredWorker) -> None:
        self.database, self.worker = database, worker
        self._kept: dict[str, Unstored] = {}  # what an outage kept back, by conversation
        self.recent: dict[str, Journal] = {}

    async def refresh(self, recording: Recording) -> None:
        id, known = recording.id, recording._decoder
        async with recording._refreshing:
            found = await self.database.fetch(READ_JOURNAL, id, known.rows)
            if not found:
                raise UnknownConversationError(f"There is no conversation {id!r}")
            heads = [(length, checksum) for length, checksum, data in found if data is None]
            rows = [data for _, _, data in sorted(found, key=itemgetter(0)) if data is not None]
            if len(rows) > _ROWS_ON_THE_LOOP:
                await anyio.to_thread.run_sync(recording._extend, rows)
            else:
                recording._extend(rows)
        if heads != [(known.rows, known.checksum)]:
            raise DamagedJournalError(f"The journal of {id!r} is incomplete: it ends after {known.rows} rows")

    @asynccontextmanager
    async def open(
        self, id: str, read_inbox: Callable[[], Awaitable[list[Item]]], *, keep: bool
    ) -> AsyncIterator[Journal]:
        async with self.leased(id) as lease, self.under(lease, keep=keep) as journal:
            changes, journal.read_inbox = len(journal.head.changes), read_inbox
            try:
                await journal.take_earlier_commands()  # before anything can find their asks expired
                yield journal
            finally:
                journal.read_inbox = None
                # Only a host gives the address a state. It has changes to publish, and maybe a new expiry.
                if lease.state is not None and len(journal.head.changes) > changes:
                    (wake := Commit()).change(wake_mail(id, journal.head.label, AT_ONCE))
                    journal.lease.commit(wake)
                if journal.lease is not lease:
                    await released([journal.lease.release()])

    @asynccontextmanager
    async def under(self, lease: Lease, *, keep: bool) -> AsyncIterator[Journal]:
        id = lease.address[1:]
        recent = self.recent.pop(id, None)
        caught_up = id in self._kept and await self._catch_up(lease, self._kept[id])
        self._kept.pop(id, None)
        is_current = (
            recent and recent.lease.epoch == lease.epoch - 1 and not (recent.lease.fault or caught_up)
        )
        if keep and recent and is_current:
            journal, journal.lease = recent, lease
        else:
            journal = Journal(lease, await self._latest(id))
        journal.caught_up = caught_up
        try:
            yield journal
        finally:
            await released([journal.lease.flushed()])  # a commit whose caller was cancelled may yet fail
            if journal.is_behind:
                self._kept[id] = journal.unstored()
            elif keep and journal.is_all_stored:
                self.recent[id] = journal
                if len(self.recent) > _RECENT:
                    del self.recent[next(iter(self.recent))]

    async def _latest(self, id: str) -> Recording:
        recording = LatestState(id)
        with suppress(UnknownConversationError):
            await self.refresh(recording)
        recording.require_real()
        return recording

    async def _catch_up(self, lease: Lease, unstored: Unstored) -> bool:
        """Store what an outage kept back, unless someone else has written since and gone on without it."""
        found = await self.database.fetch(READ_JOURNAL, unstored.append.id, unstored.append.position)
        if (rest := unstored.rest_after(found)) is not None and rest.rows:
            await stored(lease.commit(Commit(append=rest)), rest.id)
        return rest is not None

    async def try_again(self, journal: Journal) -> None:
        """If the store was away, give it what it lacks, and let go of the address at no point in between."""
        # One that has let go already left its rows here, and would not release another lease.
        if journal.is_behind and not journal.lease.is_released:
            unstored, old = journal.unstored(), journal.lease
            if lease := (await self.worker.acquire(old.address, Look(PARKED), old).get()).lease:
                journal.lease = lease
                await self._catch_up(lease, unstored)

    @asynccontextmanager
    async def leased(self, id: str) -> AsyncIterator[Lease]:
        async with self.holding([checked_id(id)]) as acquired:
            if (lease := acquired[id].lease) is None:
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            yield lease

    @asynccontextmanager
    async def holding(self, ids: list[str]) -> AsyncIterator[dict[str, Acquired]]:
        """Try for the lease of each. One that comes after its caller was cancelled is released too."""

        def release(id: str, acquiring: Future[Acquired]) -> None:
            if acquiring.error is None and (lease := acquiring.result.lease):
                last = Commit()
                for mail in acquiring.result.inbox.mail[:1]:  # which a host may now be able to go on with
                    last.change(wake_mail(id, mail.type[1:], AT_ONCE))
                releases.append(lease.release(last))

        Scope.announce("open_conversation", ids[0])  # its turns would have a recorder of their own
        futures = {id: self.worker.acquire(conversation_address(id), Look(PARKED)) for id in ids}
        releases: list[Future[None]] = []
        try:
            yield {id: await future.get() for id, future in futures.items()}
        finally:
            for id, future in futures.items():
                future.then(partial(release, id, future))
            await released(releases)

    async def exists(self, id: str) -> bool:
        return bool(await self.database.fetch("SELECT 1 FROM greenroom_journals WHERE id = $1", id))

    async def create(
        self,
        id: str,
        rows: list[bytes],
        *records: dict[str, Any],
        labels: Labels | None = None,
        commands: Sequence[Item] = (),
        copy: Recording | None = None,
    ) -> None:
        """`copy` has read just these rows, and is used up."""
        async with self.leased(id) as lease:
            if await self.exists(id):
                raise ConversationExistsError(f"There is a conversation {id!r} already")
            if copy is None:
                await anyio.to_thread.run_sync((copy := LatestState(id))._extend, rows)
            copy.id = id
            journal = Journal(lease, copy, unstored=rows)
            for record in records:
                journal.note(record)
            head, journal.labels = journal.head, labels
            mail = [command.as_mail(id, head.label, None) for command in commands]
            if head.is_hosted and (due := head.due) is not None:
                mail.append(wake_mail(id, head.label, due))
            journal.attach = lambda commit: commit.mail.update({(m.address, m.name): m for m in mail})
            await journal.flush()

    async def erase(self, acquired: Mapping[str, Acquired], *, unless_mail: bool = False) -> list[str]:
        for id in acquired:
            self.forget(id)
        leases = [each.lease for each in acquired.values() if each.lease]
        erased = set(await self.worker.erase(leases, unless_mail=unless_mail)) if leases else set()
        return [id for id in acquired if conversation_address(id) in erased]

    def forget(self, id: str) -> None:
        self.recent.pop(id, None)
        self._kept.pop(id, None)


async def released(releases: list[Future[None]]) -> None:
    if pending := [each for each in releases if not each.is_done]:
        with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
            for each in pending:
                await each.settled()


def checked_id(id: str) -> str:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
        raise ValueError(f"A conversation id is 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id

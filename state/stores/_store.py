"""A store of conversations and actors."""

import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread

from greenroom.runtime import AgentId, detach
from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import (
    AT_ONCE,
    CONVERSATION,
    PARKED,
    Acquired,
    Commit,
    Labels,
    Lease,
    Look,
    Mail,
    address_of,
)

from .._errors import (
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    DamagedJournalError,
    StoreError,
    UnknownConversationError,
)
from .._inbox import WAKE, Item, conversation_address, items_in, queued_among, team_of, wake_mail
from ..journal._edit import edit_record
from ..journal._head import Status
from ..journal._overview import Overview, why_in
from ..journal._recording import LatestState, Recording
from ..journal._writer import Journal, Unstored, checked_about, checked_labels, stored
from ..steps._ask import moment
from ..steps._scope import Scope
from ._database import READ_JOURNAL, Database, Rows
from ._erasing import erase, seizure
from ._labels import conversation_labels, descendants_of, labels_for_fork, read_labels
from ._limits import LimitUse, erase_shares, limits_in_use
from ._listing import ConversationSummary, listing_query
from ._postgres_url import is_postgres
from ._storage import MAIL_FIELDS, DatabaseStorage
from ._upgrades import VERSION
from ._workers import LEASE_SECONDS

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Engine, RuntimeParts

    from ._actors import StoredActors

MAX_ID_LENGTH = 200
_SUSPECTS = "\tsuspects"  # an id that no conversation can have
_ROWS_ON_THE_LOOP = 100  # more are decoded in a thread
_RECENT = 100  # journals that are kept for a quick reopening
_ERASED_AT_ONCE = 200
_RELEASE_SECONDS = 2  # for which closing waits for a release. In an outage that goes on behind


class Store:
    """Get one from `open_store`. Reading needs no lock, and never waits for a writer."""

    def __init__(self, database: Database, grace_period: float) -> None:
        self._database, self._storage = database, DatabaseStorage(database, grace_period)
        self._worker = self._storage.worker(LEASE_SECONDS)  # for conversations that are opened directly
        self._kept: dict[str, Unstored] = {}  # what an outage kept back, by conversation
        self._recent: dict[str, Journal] = {}

    @cached_property
    def actors(self) -> "StoredActors":
        """The durable actors in this store."""
        from ._actors import StoredActors  # a command that only reads a conversation starts sooner without

        return StoredActors(self._database, self._storage)

    async def conversations(
        self,
        *,
        status: Status | None = None,
        owner: str | None = None,
        team: str | None = None,
        parent: str | None = None,
        where: Mapping[str, object] | None = None,
        asking: bool = False,
        newest: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[ConversationSummary]:
        """In order of id or, if `newest`, of latest activity. `after` is a page's last `cursor`.

        `where` gives labels that they must all have. With `asking`, they wait for a person, and not only
        for signals, though one that an earlier release left waiting is listed either way.
        """
        wanted, version = checked_labels(where), await self._database.version()
        if "" in (owner, parent) or (wanted and version < VERSION):
            return []  # the tables have "" for none, and it must not find them
        filters = {"owner": owner, "status": status, "team": team and team_of(team), "parent": parent}
        query, values = listing_query(filters, wanted, asking, newest, after, limit, version)
        rows, found = await self._database.fetch(query, *values), []
        labels = await read_labels(self._database, [conversation_address(row[0]) for row in rows])
        for row, marks in zip(rows, labels.values(), strict=True):
            id, label, now, turns, at, whose, origin, active, overview = row
            origin = await self._parent_of_old(id) if origin is None else origin
            try:
                if overview is not None:
                    asks, why = why_in(overview)
                elif now in ("waiting", "retrying", "failed"):  # release 0.1.0 wrote it last
                    asks, why = (old := await self.overview(id)).waiting, old.reason
                else:
                    asks, why = [], None
            except (UnknownConversationError, DamagedJournalError, ValueError):  # the others are still listed
                asks, why = [], None
            cursor = f"{active!r} {id}" if newest else id
            found.append(
                ConversationSummary(
                    id, label, now, turns, moment(at), whose or None, origin or None, marks, asks, why, cursor
                )
            )
        return found

    async def label(self, id: str, labels: Mapping[str, object]) -> None:
        """Give a conversation labels, for `conversations(where=...)`. None removes one. Others stay."""
        statements = conversation_labels(conversation_address(_checked(id)), checked_labels(labels))
        if not await self._database.write(
            *statements, ("SELECT 1 FROM greenroom_journals WHERE id = $1", id)
        ):
            raise UnknownConversationError(f"There is no conversation {id!r}")

    async def labels(self, id: str) -> dict[str, str]:
        """A conversation's labels, each as text."""
        address = conversation_address(_checked(id))
        return (await read_labels(self._database, [address]))[address]

    async def overview(self, id: str) -> Overview:
        """Where a conversation stands, without reading its journal."""
        if await self._database.version() > 1:
            query = "SELECT overview FROM greenroom_journals WHERE id = $1"
            if not (rows := await self._database.fetch(query, _checked(id))):
                raise UnknownConversationError(f"There is no conversation {id!r}")
            if (data := rows[0][0]) is not None:
                return Overview.load(id, data)
        await self.refresh(recording := LatestState(_checked(id)))  # release 0.1.0 wrote it last
        return recording.overview()

    async def _overview_and_inbox(self, id: str) -> tuple[Overview, list[Mail], int]:
        """As of one moment, with how many posts it has admitted."""
        query = f"""
            SELECT number, {MAIL_FIELDS} FROM greenroom_durable_mail WHERE actor = $2
            UNION ALL SELECT (SELECT admitted FROM greenroom_admissions WHERE actor = $2),
                NULL, NULL, NULL, NULL, NULL, NULL, overview, NULL
            FROM greenroom_journals WHERE id = $1
        """
        if await self._database.version() < VERSION:
            return await self.overview(id), [], 0
        rows = await self._database.fetch(query, _checked(id), conversation_address(id))
        if (head := next((row for row in rows if row[1] is None), None)) is None:
            raise UnknownConversationError(f"There is no conversation {id!r}")
        overview = await self.overview(id) if head[7] is None else Overview.load(id, head[7])
        mail = sorted((row for row in rows if row is not head), key=itemgetter(0))
        return overview, [Mail(*row[1:]) for row in mail], head[0] or 0

    async def _items(self, id: str) -> list[Item]:
        return items_in((await self._overview_and_inbox(id))[1])

    async def queued(self, ids: Iterable[str]) -> dict[str, int]:
        """For those of these conversations that have any, how many tasks wait for a host behind their run."""
        counts = {id: len(queued_among(items)) for id, items in (await self._inboxes(list(ids))).items()}
        return {id: count for id, count in counts.items() if count}

    async def _inboxes(self, ids: list[str]) -> dict[str, list[Item]]:
        if not ids or await self._database.version() < VERSION:
            return {}
        mail = self._database.lookup("greenroom_durable_mail", "found", f"t.actor = '{CONVERSATION}' || id")
        query = f"SELECT id, {MAIL_FIELDS} FROM wanted {mail} WHERE name <> '{WAKE}' ORDER BY id, number"
        rows = await self._database.fetch(*self._database.with_rows("id", [[id] for id in ids], query))
        return {id: items_in(Mail(*row[1:]) for row in own) for id, own in groupby(rows, itemgetter(0))}

    async def _parent_of_old(self, id: str) -> str:
        """A fork is marked in a row of its own, and a row of format 1 can be read alone this far."""
        query = "SELECT data FROM greenroom_rows WHERE id = $1 AND length(data) < 1000 ORDER BY position"
        if not any(b"\xa4fork" in bytes(data) for [data] in await self._database.fetch(query, id)):
            return ""
        with suppress(ConversationError):
            return ((await self.overview(id)).parent or [""])[0]
        return ""

    async def read(self, id: str) -> Recording:
        recording = Recording(_checked(id))
        # The inbox first, or a command that enters the journal meanwhile would be in neither.
        items = (await self._inboxes([id])).get(id, [])
        await self.refresh(recording)
        head, recording.labels = recording._head, await self.labels(id)
        items = [item for item in items if item.born == head.born and item.id not in head.requests]
        recording._commands = [item for item in items if not item.is_awaited]  # the others may be refused
        recording.queued = len(queued_among(items))
        return recording

    async def refresh(self, recording: Recording) -> None:
        """Add to `recording` what has been committed since it was read."""
        id, known = recording.id, recording._decoder
        async with recording._refreshing:
            found = await self._database.fetch(READ_JOURNAL, id, known.rows)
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

    async def state_at(self, id: str, turn: int | None = None) -> dict[str, Any]:
        """The `TeamState` just after a turn, or the latest. Turn 0 is just after the first task."""
        return (await self.read(id)).state_at(turn)

    async def fork(
        self, id: str, turn: int | None = None, *, to: str, edit: Mapping[str, str] | None = None
    ) -> None:
        """Start the conversation `to` from a turn of another, by default its last. It has its own copy.

        `edit` gives messages, by id, another text in every actor that holds them.

        Whatever depended on the old text is decided again: which edges of a graph are followed, what a
        `selector_func` chooses, and whether the run ends. Only the outermost team decides again, and a choice
        that came from a model stands.
        """
        await self.refresh(parent := Recording(_checked(id)))
        parent.require_real()
        rows = parent._rows[: parent._settled_rows if turn is None else parent._end_of(turn)[0]]
        edits = [await anyio.to_thread.run_sync(edit_record, id, rows, edit)] if edit else []
        mark = {"kind": "fork", "at": time.time(), "parent": id}
        copy = parent if len(rows) == len(parent._rows) else None  # nobody else has it
        labels = await labels_for_fork(self._database, id, parent._head.born)
        await self._create(to, rows, mark, *edits, labels=labels, copy=copy)

    async def add(self, recording: Recording, *, to: str | None = None) -> None:
        """Store a copy of a recording, such as an exported one, under its own id or as `to`.

        One that `read` gave brings its labels, and its queued tasks and whatever else waited for a host.
        """
        id, labels = recording.id if to is None else to, checked_labels(recording.labels)
        await self._create(id, recording._rows, labels=labels, commands=recording._commands)

    async def is_open(self, id: str) -> bool:
        """Whether anyone has the conversation's lease. Looking never gets in the way of an opener."""
        return await self._is_held(id, with_grace=False)

    async def is_unattended(self, id: str) -> bool:
        """Whether a run may be resumed unasked: nobody has it open, or may be coming back from an outage."""
        return not await self._is_held(id, with_grace=True)

    async def _running_unhosted(self) -> Rows:
        """The id and label of each run that no host will find by its mail. A host's own all have some."""
        query = f"""
            SELECT id, label FROM greenroom_journals WHERE status = 'running' AND (
                SELECT true FROM greenroom_durable_mail
                WHERE actor = '{CONVERSATION}' || id AND name = '{WAKE}' AND due + 0 <= $1) IS NULL
        """
        is_current = await self._database.version() == VERSION
        return await self._database.fetch(query, time.time()) if is_current else []

    async def _is_held(self, id: str, *, with_grace: bool) -> bool:
        if await self._database.version() < VERSION:
            return await self._database.is_locked_by_older(_checked(id))
        return await self._worker.is_held(conversation_address(_checked(id)), with_grace=with_grace)

    async def break_lock(self, id: str) -> None:
        """End a conversation's lease now. Whatever its holder writes from then on is refused."""
        if await self._is_held(id, with_grace=True):
            await self._database.write(*seizure(conversation_address(id), None))

    async def delete(self, id: str, *, forks: bool = False) -> list[str]:
        """Delete a conversation and, if `forks`, all that descend from it. Gives their ids."""
        if not await self._exists(_checked(id)):
            raise UnknownConversationError(f"There is no conversation {id!r}")
        return await self._delete_all(await self.family(id) if forks else [id])

    async def delete_owned(self, owner: str) -> list[str]:
        """Delete an owner's conversations, and the actors whose indexed field `owner` names them.

        Gives the ids of both, an actor's as `type/key`.
        """
        owned = await self.conversations(owner=checked_about(owner, None)["owner"])
        return await self._delete_all([each.id for each in owned]) + await self._delete_rest_of(owner)

    async def _delete_rest_of(self, owner: str) -> list[str]:
        """All but the conversations. Gives the ids of the actors."""
        has_actors = any("owner" in fields for fields in (await self.actors.indexed()).values())
        actors = await self.actors.delete_all(where={"owner": owner}) if has_actors else []
        if await self._database.version() == VERSION:
            await erase_shares(self._database, owner)
        return list(map(str, actors))

    async def family(self, id: str) -> list[str]:
        """A conversation and all that descend from it, parents first. Some in between may be deleted."""
        ids = [id, *await self._descendants(id)]
        # A fork that was imported, or that an earlier release made, is found only by the id of its parent.
        old = await self._database.fetch(
            "SELECT id FROM greenroom_journals"
            + (" WHERE parent IS NULL" * (await self._database.version() > 1))
        )
        seen, old_children = set(ids), dict[str, list[str]]()
        for [child] in old:
            old_children.setdefault(await self._parent_of_old(child), []).append(child)
        for parent in ids:
            children = [each.id for each in await self.conversations(parent=parent)]
            for child in *children, *old_children.get(parent, ()):
                if child not in seen and await self._may_be_fork(child, parent):
                    ids += (
                        new := [each for each in (child, *await self._descendants(child)) if each not in seen]
                    )
                    seen.update(new)
        return ids

    async def _descendants(self, id: str) -> list[str]:
        with suppress(UnknownConversationError, DamagedJournalError):
            return await descendants_of(self._database, id, (await self.overview(id)).fields["born"])
        return []

    async def _may_be_fork(self, id: str, of: str) -> bool:
        """Its parent may have been deleted, and that id used again by a stranger."""
        with suppress(UnknownConversationError, DamagedJournalError):
            fork, parent = await self.overview(id), await self.overview(of)
            is_same_owner = None in (fork.owner, parent.owner) or fork.owner == parent.owner
            return is_same_owner and fork.fields["born"] >= parent.fields["born"]
        return True

    async def _delete_all(self, ids: list[str]) -> list[str]:
        """Descendants go first, so that a second try after a failure finds the rest."""
        for end in range(len(ids), 0, -_ERASED_AT_ONCE):
            async with self._holding(ids[max(end - _ERASED_AT_ONCE, 0) : end]) as acquired:
                if busy := [id for id, each in acquired.items() if each.lease is None]:
                    raise ConversationBusyError(f"The conversation {busy[-1]!r} is open elsewhere")
                erased = await self._erase(acquired)
                for id in acquired:
                    if id not in erased and await self._exists(id):
                        raise ConversationBusyError(f"The conversation {id!r} was opened elsewhere meanwhile")
        return ids

    async def _erase(self, acquired: Mapping[str, Acquired], *, unless_mail: bool = False) -> list[str]:
        for id in acquired:
            self._recent.pop(id, None)
            self._kept.pop(id, None)
        leases = [each.lease for each in acquired.values() if each.lease]
        erased = set(await self._worker.erase(leases, unless_mail=unless_mail)) if leases else set()
        return [id for id in acquired if conversation_address(id) in erased]

    async def _delete_if_unused(self, id: str) -> None:
        async with self._holding([id]) as acquired:
            if acquired[id].lease is None:
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            if not (await self.overview(id)).messages:
                await self._erase(acquired, unless_mail=True)

    async def _delete_from_host(self, id: str) -> bool:
        """Whether a host had its lease, as one does while a task waits for room. If not, nothing is done."""
        query = """
            SELECT 1 FROM greenroom_durable_actors JOIN greenroom_workers ON id = holder
            WHERE actor = $1 AND types <> ''
        """
        if is_held := bool(await self._database.fetch(query, address := conversation_address(id))):
            self._kept.pop(id, None)
            await erase(self._database, {address: None}, sent=False)
        return is_held

    async def prune(self, older_than: timedelta) -> list[str]:
        """Delete the idle conversations that nobody has open or has written to for so long, and list them."""
        database, stale = self._database, "status = 'idle' AND updated <= "
        cutoff, pruned = time.time() - older_than.total_seconds(), []
        ids = [
            id
            for [id] in await database.fetch(
                f"SELECT id FROM greenroom_journals WHERE {stale} $1 ORDER BY id", cutoff
            )
        ]
        heads = database.lookup("greenroom_journals", "found", "t.id = wanted.id")
        still = f"SELECT found.id FROM wanted {heads}"
        for start in range(0, len(ids), _ERASED_AT_ONCE):
            async with self._holding(ids[start : start + _ERASED_AT_ONCE]) as acquired:
                query = database.with_rows("id", [[id] for id in acquired], f"{still} WHERE {stale} $2")
                are_stale = {id for [id] in await database.fetch(*query, cutoff)}
                # One with a task in its inbox only looks idle.
                pruned += await self._erase(
                    {id: each for id, each in acquired.items() if id in are_stale}, unless_mail=True
                )
        return pruned

    async def limits(self, name: str | None = None) -> list[LimitUse]:
        """Who holds a share of each `Limit` and who waits for one, in all processes."""
        return await limits_in_use(self._database, name) if await self._database.version() == VERSION else []

    async def load_actor(self, key: str) -> bytes | None:
        """What `save_actor` last stored or, if it stored nothing, the state of the durable actor `key`."""
        if rows := await self._database.fetch("SELECT data FROM greenroom_actors WHERE key = $1", key):
            return bytes(rows[0][0])
        try:
            address = address_of(AgentId.from_str(key))
        except ValueError:
            return None
        return await self._storage.state(address)

    async def save_actor(self, key: str, data: bytes) -> None:
        await self._database.save_actor(key, data)

    def _engine_for(self, parts: "RuntimeParts") -> "Engine":
        from greenroom.runtime.durable._internal import Engine

        return Engine(parts, self._storage)

    # Writing to a journal

    @asynccontextmanager
    async def journal(self, id: str, *, keep: bool = False) -> AsyncIterator[Journal]:
        """Be the one writer of a conversation, which may be new. `Conversation` is built on this.

        With `keep`, it stays in a bounded cache, and is given again unless someone else has held it.
        """
        async with self._leased(id) as lease, self._journal_under(lease, keep=keep) as journal:
            changes, journal.read_inbox = len(journal.head.changes), partial(self._items, id)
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
                    await _released([journal.lease.release()])

    @asynccontextmanager
    async def _journal_under(self, lease: Lease, *, keep: bool) -> AsyncIterator[Journal]:
        id = lease.address[1:]
        recent, caught_up = (
            self._recent.pop(id, None),
            id in self._kept and await self._catch_up(lease, self._kept[id]),
        )
        self._kept.pop(id, None)
        if (
            keep
            and recent
            and recent.lease.epoch == lease.epoch - 1
            and not (recent.lease.fault or caught_up)
        ):
            journal, journal.lease = recent, lease
        else:
            journal = Journal(lease, await self._latest(id))
        journal.caught_up = caught_up
        try:
            yield journal
        finally:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
                await journal.lease.flushed().settled()  # a commit whose caller was cancelled may yet fail
            if journal.is_behind:
                self._kept[id] = journal.unstored()
            elif keep and journal.is_all_stored:
                self._recent[id] = journal
                if len(self._recent) > _RECENT:
                    del self._recent[next(iter(self._recent))]

    async def _latest(self, id: str) -> Recording:
        recording = LatestState(id)
        with suppress(UnknownConversationError):
            await self.refresh(recording)
        recording.require_real()
        return recording

    async def _catch_up(self, lease: Lease, unstored: Unstored) -> bool:
        """Store what an outage kept back, unless someone else has written since and gone on without it."""
        found = await self._database.fetch(READ_JOURNAL, unstored.append.id, unstored.append.position)
        if (rest := unstored.rest_after(found)) is not None and rest.rows:
            await stored(lease.commit(Commit(append=rest)), rest.id)
        return rest is not None

    async def _try_again(self, journal: Journal) -> None:
        """If the store was away, give it what it lacks, and let go of the address at no point in between."""
        # One that has let go already left its rows here, and would not release another lease.
        if journal.is_behind and not journal.lease.is_released:
            unstored, old = journal.unstored(), journal.lease
            if lease := (await self._worker.acquire(old.address, Look(PARKED), old).get()).lease:
                journal.lease = lease
                await self._catch_up(lease, unstored)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no other work that is suspected of killing its process is running on this store."""
        while True:
            async with self._holding([_SUSPECTS]) as acquired:
                if acquired[_SUSPECTS].lease:
                    yield
                    return
            await anyio.sleep(0.1)

    @asynccontextmanager
    async def _leased(self, id: str) -> AsyncIterator[Lease]:
        async with self._holding([_checked(id)]) as acquired:
            if (lease := acquired[id].lease) is None:
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            yield lease

    @asynccontextmanager
    async def _holding(self, ids: list[str]) -> AsyncIterator[dict[str, Acquired]]:
        """Try for the lease of each. One that comes after its caller was cancelled is released too."""

        def release(id: str, acquiring: Future[Acquired]) -> None:
            if acquiring.error is None and (lease := acquiring.result.lease):
                last = Commit()
                for mail in acquiring.result.inbox.mail[:1]:  # which a host may now be able to go on with
                    last.change(wake_mail(id, mail.type[1:], AT_ONCE))
                releases.append(lease.release(last))

        if ids != [_SUSPECTS]:
            Scope.announce("open_conversation", ids[0])  # its turns would have a recorder of their own
        futures = {id: self._worker.acquire(conversation_address(id), Look(PARKED)) for id in ids}
        releases: list[Future[None]] = []
        try:
            yield {id: await future.get() for id, future in futures.items()}
        finally:
            for id, future in futures.items():
                future.then(partial(release, id, future))
            await _released(releases)

    async def _exists(self, id: str) -> bool:
        return bool(await self._database.fetch("SELECT 1 FROM greenroom_journals WHERE id = $1", id))

    async def _create(
        self,
        id: str,
        rows: list[bytes],
        *records: dict[str, Any],
        labels: Labels | None = None,
        commands: Sequence[Item] = (),
        copy: Recording | None = None,
    ) -> None:
        """`copy` has read just these rows, and is used up."""
        async with self._leased(id) as lease:
            if await self._exists(id):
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

    async def _close(self) -> None:
        async def give_up_in_time() -> None:
            """A shutdown has no time to wait out an outage."""
            await _released([closed])
            if not closed.is_done:
                self._database.give_up()

        closed: Future[None] = Future()
        detach(give_up_in_time)
        try:
            for worker in sorted(self._storage.workers, key=lambda each: each.id):
                await worker.close()
            await self._database.close()
        finally:
            closed.end()


async def _released(releases: list[Future[None]]) -> None:
    with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
        for released in releases:
            await released.settled()


@asynccontextmanager
async def open_store(
    location: str | PathLike[str], *, create: bool = True, outage_timeout: float = 30, grace_period: float = 5
) -> AsyncIterator[Store]:
    """Open a SQLite file, by path or `sqlite:///path`, or PostgreSQL, by a URL or string that `psql` takes.

    `:memory:` is a store that ends with the block. Unless `create`, a store that is missing is an error.
    While the store is away, a write is tried for `outage_timeout` seconds, then raises `StoreError`.
    `grace_period` is the seconds that holders get to renew their leases after an outage.

    A server that is silent can add about 20 seconds to `outage_timeout`. Closing the store waits for only 2
    seconds.

    Writes that arrive together share a transaction, and a bad one fails alone with `UnstorableError`. That is
    a write of over 900 MB or, on PostgreSQL, an actor's key that holds a NUL or is too long to index, at
    about 2,700 bytes.

    The PostgreSQL driver is asyncpg, which differs from `psql` in these settings:

    - It lacks some safeguards, so these are refused: `channel_binding=require`, `gssencmode=require`,
      `require_auth`, `requirepeer`, `sslcrldir`, an `sslcertmode` other than `allow`, and a
      `min_protocol_version` above 3.0. Use `sslmode=verify-full` to be sure of the server.
    - `keepalives*`, `tcp_user_timeout`, `client_encoding`, `sslsni`, `sslcompression`, `gssdelegation` and
      `max_protocol_version` have no effect.
    - `hostaddr` replaces `host`, so the certificate is checked against the address.
    - `connect_timeout` is 10 seconds if it is left out or 0.
    """
    for name, seconds in {"outage_timeout": outage_timeout, "grace_period": grace_period}.items():
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"{name} is a number of seconds from 0 up, not {seconds!r}")
    async with AsyncExitStack() as stack:
        where = fspath(location)
        if where == ":memory:":
            where = f"{stack.enter_context(TemporaryDirectory())}/store.db"
        store = Store(await _connect(where, create, outage_timeout), grace_period)
        try:
            yield store
        finally:
            with anyio.CancelScope(shield=True):
                await store._close()


async def _connect(where: str, create: bool, outage_timeout: float) -> Database:
    if is_postgres(where):
        from ._postgres import PostgresDatabase

        return await PostgresDatabase.open(where, create, outage_timeout)
    path = where.removeprefix("sqlite:///")
    if "://" in path or not path:
        raise StoreError("A store is a path, a sqlite:///path URL or a postgresql:// URL")
    from ._sqlite import SqliteDatabase

    return await SqliteDatabase.open(Path(path).expanduser(), create, outage_timeout)


def _checked(id: str) -> str:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
        raise ValueError(f"A conversation id is 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id

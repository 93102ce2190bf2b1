"""A store of conversations and actors."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import anyio.to_thread

from greenroom.runtime import AgentId
from greenroom.runtime.durable._internal import address_of

from .._errors import (
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    DamagedJournalError,
    StoreError,
    UnknownConversationError,
)
from ..journal._edit import edit_record
from ..journal._head import Status
from ..journal._log import Append, host_type, team_of
from ..journal._overview import Overview
from ..journal._recording import LatestState, Recording
from ..journal._writer import Journal, checked_about
from ..steps._ask import moment
from ..steps._scope import Scope
from ._actors import StoredActors
from ._database import READ_JOURNAL, Database
from ._ledger import StoredLedger
from ._listing import ConversationSummary, listing_query
from ._postgres_url import is_postgres
from ._shielded import ShieldedTask

MAX_ID_LENGTH = 200
_SUSPECTS = "\tsuspects"  # a lock that no conversation's id can name
_ROWS_ON_THE_LOOP = 100  # more are decoded in a thread

_RECENT = 100  # journals that are kept for a quick reopening


class Store:
    """Get one from `open_store`. Reading needs no lock, and never waits for a writer."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._ledger = StoredLedger(database)
        self.actors = StoredActors(database, self._ledger)
        self._kept: dict[str, Append] = {}  # what an outage kept back, by conversation
        self._recent: dict[str, Journal] = {}

    async def conversations(
        self,
        *,
        status: Status | None = None,
        owner: str | None = None,
        team: str | None = None,
        parent: str | None = None,
        newest: bool = False,
        after: str = "",
        limit: int | None = None,
    ) -> list[ConversationSummary]:
        """In order of id or, if `newest`, of latest activity. `after` is a page's last `cursor`."""
        if "" in (owner, parent):
            return []  # the tables have this for none, and it must not find them
        filters = {"owner": owner, "status": status, "team": team and team_of(team), "parent": parent}
        query, values = listing_query(filters, newest, after, limit, await self._database.is_upgraded())
        found = []
        for id, label, now, turns, at, whose, origin, active in await self._database.fetch(query, *values):
            cursor = f"{active!r} {id}" if newest else id
            origin = await self._parent_of_old(id) if origin is None else origin
            found.append(
                ConversationSummary(id, label, now, turns, moment(at), whose or None, origin or None, cursor)
            )
        return found

    async def overview(self, id: str) -> Overview:
        """Where a conversation stands, without reading its journal."""
        if await self._database.is_upgraded():
            query = "SELECT overview FROM greenroom_journals WHERE id = $1"
            for [data] in await self._database.fetch(query, _checked(id)):
                if data is not None:
                    return Overview.load(id, data)
        await self.refresh(recording := LatestState(_checked(id)))  # release 0.1.0 wrote it last
        return recording.overview()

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
        await self.refresh(recording)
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
        """
        parent = await self.read(id)
        parent.require_real()
        rows = parent._rows[: parent._settled_rows if turn is None else parent._end_of(turn)[0]]
        edits = [await anyio.to_thread.run_sync(edit_record, id, rows, edit)] if edit else []
        await self._create(to, rows, {"kind": "fork", "at": time.time(), "parent": id}, *edits)

    async def add(self, recording: Recording, *, to: str | None = None) -> None:
        """Store a copy of a recording, such as an exported one, under its own id or as `to`."""
        await self._create(recording.id if to is None else to, recording._rows)

    async def is_open(self, id: str) -> bool:
        """Whether anyone has the conversation's lock. Looking never gets in the way of an opener."""
        return await self._database.is_locked(_checked(id))

    async def is_unattended(self, id: str) -> bool:
        """Whether a run may be resumed unasked: nobody has it open, or may be coming back from an outage.

        Ask repeatedly. A holder that has vanished from PostgreSQL gets the grace period, from the first ask.
        """
        return await self._database.is_unattended(_checked(id))

    async def break_lock(self, id: str) -> None:
        """Free a conversation from a frozen process, on PostgreSQL. Its other locks are free until it wakes.

        It never gets this lock back, and the journal refuses its writes once anyone else has written.
        """
        await self._database.break_lock(_checked(id))

    async def delete(self, id: str, *, forks: bool = False) -> list[str]:
        """Delete a conversation and, if `forks`, all that descend from it. Gives their ids."""
        if not await self._exists(_checked(id)):
            raise UnknownConversationError(f"There is no conversation {id!r}")
        return await self._delete_all(await self.family(id) if forks else [id])

    async def delete_owned(self, owner: str) -> list[str]:
        """Delete all of an owner's conversations, and give their ids."""
        return await self._delete_all(
            [each.id for each in await self.conversations(owner=checked_about(owner, None)["owner"])]
        )

    async def family(self, id: str) -> list[str]:
        """A conversation and all that descend from it, parents first."""
        ids = [id]
        old = await self._database.fetch(
            "SELECT id FROM greenroom_journals"
            + (" WHERE parent IS NULL" * await self._database.is_upgraded())
        )
        parents = {id: await self._parent_of_old(id) for [id] in old}
        for id in ids:
            children = [each.id for each in await self.conversations(parent=id)]
            children += [child for child, parent in parents.items() if parent == id]
            ids += [child for child in dict.fromkeys(children) if child not in ids]
        return ids

    async def _delete_all(self, ids: list[str]) -> list[str]:
        """Descendants go first, so that a second try after a failure finds the rest."""
        try:
            for id in reversed(ids):
                async with self._locked(id):
                    if not await self._delete(id):
                        raise ConversationBusyError(f"The conversation {id!r} was opened elsewhere meanwhile")
        finally:
            await self._database.scrub()
        return ids

    async def _delete(self, id: str) -> bool:
        self._recent.pop(id, None)
        self._kept.pop(id, None)
        for [label] in await self._database.fetch("SELECT label FROM greenroom_journals WHERE id = $1", id):
            inbox = AgentId(host_type(team_of(label)), id)
            if await self._database.is_upgraded() and await self.load_actor(str(inbox)):
                await self.actors.delete(inbox)
        return await self._database.delete(id)

    async def prune(self, older_than: timedelta) -> list[str]:
        """Delete the idle conversations that nobody has open or has written to for so long, and list them."""
        stale = "SELECT id FROM greenroom_journals WHERE status = 'idle' AND updated <= $1"
        cutoff, pruned = time.time() - older_than.total_seconds(), []
        for [id] in await self._database.fetch(f"{stale} ORDER BY id", cutoff):
            with suppress(ConversationBusyError):
                async with self._locked(id):
                    is_stale = await self._database.fetch(f"{stale} AND id = $2", cutoff, id)
                    if is_stale and await self._delete(id):
                        pruned.append(id)
        await self._database.scrub()
        return pruned

    async def load_actor(self, key: str) -> bytes | None:
        """What `save_actor` last stored or, if it stored nothing, the state of the durable actor `key`."""
        if rows := await self._database.fetch("SELECT data FROM greenroom_actors WHERE key = $1", key):
            return bytes(rows[0][0])
        try:
            address = address_of(AgentId.from_str(key))
        except ValueError:
            return None
        return await self._ledger.state(address)

    async def save_actor(self, key: str, data: bytes) -> None:
        await self._database.save_actor(key, data)

    async def ledger(self) -> StoredLedger:
        """The tables of durable actors, made ready for a cluster. `NatsRuntime` is built on this."""
        await self._database.prepare_for_cluster()
        return self._ledger

    def local_ledger(self) -> StoredLedger:
        """The same tables as they are. `LocalRuntime` is built on this."""
        return self._ledger

    @asynccontextmanager
    async def journal(self, id: str, *, keep: bool = False) -> AsyncIterator[Journal]:
        """Be the one writer of a conversation, which may be new. `Conversation` is built on this.

        With `keep`, it stays in a bounded cache, and is given again unless someone else has written to it.
        """
        async with self._locked(id):
            # If someone else has written since, the conversation has gone on without those rows.
            caught_up = id in self._kept and await self._database.append(self._kept[id])
            self._kept.pop(id, None)
            journal = await self._open_journal(id, self._recent.pop(id, None) if keep else None)
            journal.caught_up = caught_up
            try:
                yield journal
            finally:
                if journal.is_behind:
                    self._kept[id] = journal.unstored()
                elif keep and journal.position:
                    self._recent[id] = journal
                    if len(self._recent) > _RECENT:
                        del self._recent[next(iter(self._recent))]

    async def _open_journal(self, id: str, recent: Journal | None) -> Journal:
        if recent is not None:
            head = await self._database.fetch(
                "SELECT length, checksum FROM greenroom_journals WHERE id = $1", id
            )
            if list(map(tuple, head)) == [recent.position]:
                return recent
        recording = LatestState(id)
        with suppress(UnknownConversationError):
            await self.refresh(recording)
        recording.require_real()
        return Journal(self._database, recording)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no other work that is suspected of killing its process is running on this store."""
        async with AsyncExitStack() as stack:
            while True:
                with suppress(ConversationBusyError):
                    await stack.enter_async_context(self._holding(_SUSPECTS))
                    break
                await anyio.sleep(0.1)
            yield

    def _locked(self, id: str) -> AbstractAsyncContextManager[None]:
        Scope.announce("open_conversation", id)  # its turns would have a recorder of their own
        return self._holding(_checked(id))

    @asynccontextmanager
    async def _holding(self, id: str) -> AsyncIterator[None]:
        taking = ShieldedTask(partial(self._database.lock, id))

        async def release() -> None:
            if await taking.result():
                await self._database.settle(id)
                await self._database.unlock(id)

        try:
            if not await taking.result():
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            yield
        finally:
            await ShieldedTask(release).result()

    async def _exists(self, id: str) -> bool:
        return bool(await self._database.fetch("SELECT 1 FROM greenroom_journals WHERE id = $1", id))

    async def _create(self, id: str, rows: list[bytes], *records: dict[str, Any]) -> None:
        async with self._locked(id):
            if await self._exists(id):
                raise ConversationExistsError(f"There is a conversation {id!r} already")
            copy = Recording(id)
            await anyio.to_thread.run_sync(copy._extend, rows)
            journal = Journal(self._database, copy, unstored=rows)
            for record in records:
                journal.note(record)
            await journal.flush()


@asynccontextmanager
async def open_store(
    location: str | PathLike[str], *, create: bool = True, outage_timeout: float = 30, grace_period: float = 5
) -> AsyncIterator[Store]:
    """Open a SQLite file, by path or `sqlite:///path`, or PostgreSQL, by a URL or string that `psql` takes.

    `:memory:` is a store that ends with the block. Unless `create`, a store that is missing is an error.
    While the store is away, a write is tried for `outage_timeout` seconds, then raises `StoreError`.
    `grace_period` is the seconds that `Store.is_unattended` gives a holder to come back.
    """
    for name, seconds in {"outage_timeout": outage_timeout, "grace_period": grace_period}.items():
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"{name} is a number of seconds from 0 up, not {seconds!r}")
    async with AsyncExitStack() as stack:
        where = fspath(location)
        if where == ":memory:":
            where = f"{stack.enter_context(TemporaryDirectory())}/store.db"
        database = await _connect(where, create, outage_timeout, grace_period)
        try:
            yield Store(database)
        finally:
            with anyio.CancelScope(shield=True):
                await database.close()


async def _connect(where: str, create: bool, outage_timeout: float, grace_period: float) -> Database:
    if is_postgres(where):
        from ._postgres import PostgresDatabase

        return await PostgresDatabase.open(where, create, outage_timeout, grace_period)
    path = where.removeprefix("sqlite:///")
    if "://" in path or not path:
        raise StoreError("A store is a path, a sqlite:///path URL or a postgresql:// URL")
    from ._sqlite import SqliteDatabase

    return await SqliteDatabase.open(Path(path).expanduser(), create, outage_timeout)


def _checked(id: str) -> str:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
        raise ValueError(f"A conversation id is 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id

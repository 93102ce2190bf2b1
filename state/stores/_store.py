"""A store of conversations and actors."""

import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from copy import copy
from datetime import timedelta
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import anyio.to_thread

from greenroom.runtime import AgentId, detach
from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import (
    CONVERSATION,
    Lease,
    Mail,
    Suspects,
    address_of,
)

from .._errors import (
    ConversationBusyError,
    DamagedJournalError,
    StoreError,
    UnknownConversationError,
)
from .._inbox import WAKE, Item, conversation_address, items_in, queued_among, team_of
from ..journal._edit import edit_record
from ..journal._head import Status
from ..journal._overview import Overview, why_in
from ..journal._recording import LatestState, Recording
from ..journal._writer import Journal, checked_about, checked_labels
from ..steps._ask import moment
from . import _deleting as deleting
from ._database import Database, Rows
from ._erasing import seizure
from ._families import Families
from ._journals import Journals, checked_id, released
from ._labels import conversation_labels, labels_for_fork, read_labels
from ._limits import LimitUse, erase_shares, limits_in_use
from ._listing import ConversationSummary, listing_query
from ._postgres_url import is_postgres
from ._storage import MAIL_FIELDS, DatabaseStorage
from ._upgrades import VERSION
from ._workers import LEASE_SECONDS

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import Engine, RuntimeParts

    from ._actors import StoredActors

_Found = TypeVar("_Found", Overview, Recording)


class Store:
    """Get one from `open_store`. Reading needs no lock, and never waits for a writer."""

    _owners: dict[str, str | None] | None = None

    def __init__(self, database: Database, grace_period: float) -> None:
        self._database, self._storage = database, DatabaseStorage(database, grace_period)
        self._families = Families(database, self.overview)
        self._suspects = Suspects()  # among conversations. One may be run by a handler that has its own turn
        self._journals = Journals(database, self._storage.worker(LEASE_SECONDS))

    @cached_property
    def actors(self) -> "StoredActors":
        """The durable actors in this store."""
        from ._actors import StoredActors  # a command that only reads a conversation starts sooner without

        return StoredActors(self._database, self._storage)

    def _with_fixed_owners(self, known: Mapping[str, str | None]) -> "Store":
        """A view in which each id keeps the owner that it is first found with, or else is unknown.

        An id may be deleted and used again between a request's check of its owner and the action.
        """
        view = copy(self)
        view._owners = dict(known)
        return view

    def _require_owner(self, found: _Found) -> _Found:
        if self._owners is not None and self._owners.setdefault(found.id, found.owner) != found.owner:
            raise UnknownConversationError(f"There is no conversation {found.id!r}")
        return found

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
            origin = await self._families.parent_of_old(id) if origin is None else origin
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
        owner = (self._owners[id] or "") if self._owners and id in self._owners else None
        if not await self._database.write(
            *conversation_labels(checked_id(id), checked_labels(labels), owner)
        ):
            raise UnknownConversationError(f"There is no conversation {id!r}")

    async def labels(self, id: str) -> dict[str, str]:
        """A conversation's labels, each as text."""
        address = conversation_address(checked_id(id))
        return (await read_labels(self._database, [address]))[address]

    async def overview(self, id: str) -> Overview:
        """Where a conversation stands, without reading its journal."""
        if await self._database.version() > 1:
            query = "SELECT overview FROM greenroom_journals WHERE id = $1"
            if not (rows := await self._database.fetch(query, checked_id(id))):
                raise UnknownConversationError(f"There is no conversation {id!r}")
            if (data := rows[0][0]) is not None:
                return self._require_owner(Overview.load(id, data))
        await self.refresh(recording := LatestState(checked_id(id)))  # release 0.1.0 wrote it last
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
        rows = await self._database.fetch(query, checked_id(id), conversation_address(id))
        if (head := next((row for row in rows if row[1] is None), None)) is None:
            raise UnknownConversationError(f"There is no conversation {id!r}")
        overview = await self.overview(id) if head[7] is None else Overview.load(id, head[7])
        mail = sorted((row for row in rows if row is not head), key=itemgetter(0))
        return self._require_owner(overview), [Mail(*row[1:]) for row in mail], head[0] or 0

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

    async def read(self, id: str) -> Recording:
        await self.refresh(recording := Recording(checked_id(id)))
        return recording

    async def refresh(self, recording: Recording) -> None:
        """Add to `recording` what has been committed since it was read."""
        await self._journals.refresh(recording)
        self._require_owner(recording)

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
        (parent := await self.read(id)).require_real()
        rows = parent._rows[: parent._settled_rows if turn is None else parent._end_of(turn)[0]]
        edits = [await anyio.to_thread.run_sync(edit_record, id, rows, edit)] if edit else []
        mark = {"kind": "fork", "at": time.time(), "parent": id}
        read = parent if len(rows) == len(parent._rows) else None  # nobody else has it
        labels = await labels_for_fork(self._database, id, parent._head.born)
        await self._journals.create(to, rows, mark, *edits, labels=labels, copy=read)

    async def add(self, recording: Recording, *, to: str | None = None) -> None:
        """Store a copy of a recording, such as an exported one, under its own id or as `to`."""
        await self._journals.create(recording.id if to is None else to, recording._rows)

    async def copy_from(self, source: "Store", id: str, *, to: str | None = None) -> None:
        """Copy a conversation with its labels, its queued tasks and whatever else waited for a host."""
        # The inbox first, or a command that enters the journal meanwhile would be in neither.
        items, recording = await source._items(id), await source.read(id)
        head, labels = recording._head, checked_labels(await source.labels(id))
        items = [item for item in items if item.born == head.born and item.id not in head.requests]
        items = [item for item in items if not item.is_awaited]  # the others may be refused
        await self._journals.create(id if to is None else to, recording._rows, labels=labels, commands=items)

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
            return await self._database.is_locked_by_older(checked_id(id))
        return await self._journals.worker.is_held(
            conversation_address(checked_id(id)), with_grace=with_grace
        )

    async def break_lock(self, id: str) -> None:
        """End a conversation's lease now. Whatever its holder writes from then on is refused."""
        if await self._is_held(id, with_grace=True):
            await self._database.write(*seizure(conversation_address(id), None))

    async def delete(self, id: str, *, forks: bool = False) -> list[str]:
        """Delete a conversation and, if `forks`, all that descend from it. Gives their ids."""
        if not await self._journals.exists(checked_id(id)):
            raise UnknownConversationError(f"There is no conversation {id!r}")
        ids = await self.family(id) if forks else [id]
        return await deleting.delete_all(self._journals, ids, self.overview if self._owners else None)

    async def delete_owned(self, owner: str) -> list[str]:
        """Delete an owner's conversations, and the actors whose indexed field `owner` names them.

        Gives the ids of both, an actor's as `type/key`.
        """
        owned = await self.conversations(owner=checked_about(owner, None)["owner"])
        ids = await deleting.delete_all(self._journals, [each.id for each in owned])
        return ids + await self._delete_rest_of(owner)

    async def _delete_rest_of(self, owner: str) -> list[str]:
        """All but the conversations. Gives the ids of the actors."""
        has_actors = any("owner" in fields for fields in (await self.actors.indexed()).values())
        actors = await self.actors.delete_all(where={"owner": owner}) if has_actors else []
        if await self._database.version() == VERSION:
            await erase_shares(self._database, owner)
        return list(map(str, actors))

    async def family(self, id: str) -> list[str]:
        """A conversation and all that descend from it, parents first. Some in between may be deleted."""
        return await self._families.of(id)

    async def _delete_if_unused(self, id: str) -> None:
        async with self._journals.holding([id]) as acquired:
            if acquired[id].lease is None:
                raise ConversationBusyError(f"The conversation {id!r} is open elsewhere")
            if not (await self.overview(id)).messages:
                await self._journals.erase(acquired, unless_mail=True)

    async def _delete_from_host(self, id: str) -> bool:
        """Whether a host had its lease, as one does while a task waits for room. If not, nothing is done."""
        return await deleting.delete_from_host(self._journals, id)

    async def prune(self, older_than: timedelta) -> list[str]:
        """Delete the idle conversations that nobody has open or has written to for so long, and list them."""
        return await deleting.prune(self._journals, time.time() - older_than.total_seconds())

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

    def journal(self, id: str, *, keep: bool = False) -> AbstractAsyncContextManager[Journal]:
        """Be the one writer of a conversation, which may be new. `Conversation` is built on this.

        With `keep`, it stays in a bounded cache, and is given again unless someone else has held it.
        """
        return self._journals.open(id, partial(self._items, id), keep=keep)

    def _journal_under(self, lease: Lease, *, keep: bool) -> AbstractAsyncContextManager[Journal]:
        return self._journals.under(lease, keep=keep)

    async def _try_again(self, journal: Journal) -> None:
        await self._journals.try_again(journal)

    async def _close(self) -> None:
        async def give_up_in_time() -> None:
            """A shutdown has no time to wait out an outage."""
            await released([closed])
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

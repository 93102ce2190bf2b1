"""The tables of durable actors. `greenroom.runtime.durable._ledger` gives the contract of each method."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from greenroom.runtime import SerializationError
from greenroom.runtime.durable._internal import (
    Commit,
    Look,
    Mail,
    MailChange,
    MessageHistory,
    StepHost,
    Wait,
    id_at,
)

from ..legacy._handler import handler_steps
from ..steps._handler import HandlerSteps
from ._actor_commits import ActorWrite
from ._actor_states import StoredState
from ._database import Database
from ._errors import UnstorableError
from ._group_commit import GroupCommit
from ._shielded import ShieldedTask
from ._upgrades import VERSION

_LOCK = "\tactor "  # no conversation's id can begin so
_PRUNE_LETTERS = 2_000

# A new actor's epochs start at the time, so that they are not those of one that was deleted.
_CLAIM = f"""
    INSERT INTO greenroom_durable_actors (actor, epoch, commits, last_commits, store_version)
    SELECT actor, $2, 0, 1, {VERSION} FROM wanted WHERE true ORDER BY actor
    ON CONFLICT (actor) DO UPDATE
    SET epoch = greenroom_durable_actors.epoch + 1,
        last_commits = greenroom_durable_actors.commits, commits = 0
    RETURNING actor, epoch, last_commits
"""
# A row of `greenroom_actors` has the position -1.
_STATES = """
    SELECT wanted.actor, position, data, store_version
    FROM wanted CROSS JOIN greenroom_durable_states AS states WHERE states.actor = wanted.actor
    UNION ALL SELECT actor, -1, data, store_version
    FROM wanted CROSS JOIN greenroom_actors AS saved WHERE saved.key = wanted.key
    ORDER BY 2
"""
_LOOK = """
    SELECT wanted.actor, wanted.letter, part, data, NULL, NULL
    FROM wanted CROSS JOIN greenroom_durable_records AS records
    WHERE records.actor = wanted.actor AND records.letter = wanted.letter
    UNION ALL SELECT actor, letter, NULL, NULL,
        (SELECT epoch FROM greenroom_durable_actors AS actors WHERE actors.actor = wanted.actor),
        (SELECT min(due) FROM greenroom_durable_mail AS mail WHERE mail.actor = wanted.actor)
    FROM wanted
"""
_READ = """
    SELECT wanted.actor, wanted.letter, wanted.part, data
    FROM wanted CROSS JOIN greenroom_durable_records AS records
    WHERE records.actor = wanted.actor AND records.letter = wanted.letter AND records.part = wanted.part
"""
_DEAD = "FROM greenroom_durable_records WHERE part = 'dead'"
_PRUNE = f"""
    DELETE FROM greenroom_durable_records WHERE (actor, letter) IN (
        SELECT actor, letter FROM greenroom_durable_records AS old WHERE written < $1
        AND NOT EXISTS (
            SELECT 1 FROM greenroom_durable_records AS new
            WHERE new.actor = old.actor AND new.letter = old.letter AND new.written >= $1)
        AND NOT EXISTS (
            SELECT 1 FROM greenroom_durable_mail AS mail
            WHERE mail.actor = old.actor AND mail.name = old.letter)
        AND (actor, letter) NOT IN (SELECT actor, letter {_DEAD} ORDER BY written DESC LIMIT $2)
        LIMIT {_PRUNE_LETTERS}
    ) RETURNING 1
"""
_IS_LATEST = "EXISTS (SELECT 1 FROM greenroom_durable_actors WHERE actor = $1 AND epoch = $2)"
MAIL_FIELDS = "actor, name, letter, due, started, sender, data"


class StoredClaim:
    def __init__(
        self,
        database: Database,
        actor: str,
        epoch: int,
        last_commits: int,
        state: StoredState,
        key: str | None,
    ) -> None:
        self.epoch, self.last_was_barren, self.state = epoch, not last_commits, state.data
        self._database, self._actor, self._stored = database, actor, state
        self._saved_as = key  # in `greenroom_actors`, until a commit moves it
        self._numbers = count(1)

    async def commit(self, commit: Commit) -> bool:
        write = ActorWrite(
            commit.mail,
            self._actor,
            self.epoch,
            next(self._numbers),
            commit.letter,
            commit.sender,
            commit.parts,
        )
        if commit.state is not None:
            row = self._stored.change(commit.state, whole=self._saved_as is not None)
            write = write._replace(state=row, replaces=self._saved_as)
        try:
            accepted = await self._database.write_actor(self._actor, write)
        except UnstorableError as error:
            self._stored = StoredState([])  # so that the next state is written whole
            raise SerializationError(str(error)) from error
        if commit.state is not None:
            self.state, self._saved_as = commit.state, None
        return accepted

    async def erase(self, *, sent: bool) -> None:
        own = [f"greenroom_durable_{table} WHERE actor = $1" for table in ("states", "records", "mail")]
        theirs = [
            "greenroom_durable_mail WHERE sender = $1",
            "greenroom_durable_records WHERE part = 'blob' AND sender = $1",
            f"""greenroom_durable_records
            WHERE (actor, letter) IN (SELECT actor, letter {_DEAD} AND sender = $1)""",
        ]
        fence = self._actor, self.epoch
        await self._database.write(
            ("UPDATE greenroom_durable_actors SET commits = commits WHERE actor = $1 AND epoch = $2", *fence),
            *((f"DELETE FROM {rows} AND {_IS_LATEST}", *fence) for rows in (own + theirs if sent else own)),
            (f"DELETE FROM greenroom_actors WHERE key = $3 AND {_IS_LATEST}", *fence, _key(self._actor)),
            ("DELETE FROM greenroom_durable_actors WHERE actor = $1 AND epoch = $2", *fence),
        )
        await self._database.scrub()


class StoredLedger:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._claims = GroupCommit(self._claim_all)
        self._looks = GroupCommit(self._look_at_all, database.retry)
        self._numbers = count()

    @property
    def is_closed(self) -> bool:
        return self._database.is_closed

    # Actors

    async def claim(self, actor: str) -> StoredClaim:
        claimed: list[StoredClaim] = []
        await self._claims.submit(actor, claimed)
        return claimed[0]

    async def _claim_all(self, claims: dict[str, list[StoredClaim]]) -> set[str]:
        database = self._database
        query, actors = database.with_rows("actor", [[actor] for actor in claims], _CLAIM)
        epochs = await database.write((query, actors, time.time_ns() // 1_000))
        states = await database.patiently(partial(self._states, list(claims)))
        for actor, epoch, last_commits in epochs:
            claims[actor].append(StoredClaim(database, actor, epoch, last_commits, *states[actor]))
        return set(claims)

    async def _states(self, actors: Sequence[str]) -> dict[str, tuple[StoredState, str | None]]:
        """Each with its key in `greenroom_actors`, if it is from there.

        That is so for what release 0.1.0 saved locally, unless a cluster had a state of its own, and for
        what was saved later while the class was not durable.
        """
        rows: dict[str, list[bytes]] = {actor: [] for actor in actors}
        saved: dict[str, tuple[bytes, int]] = {}
        wanted = [(actor, _key(actor)) for actor in actors]
        for actor, position, data, version in await self._fetch_for("actor, key", wanted, _STATES):
            if position < 0:
                saved[actor] = data, version
            else:
                rows[actor].append(data)
        return {
            actor: (StoredState([saved[actor][0]]), _key(actor))
            if actor in saved and (saved[actor][1] > 1 or not found)
            else (StoredState(found), None)
            for actor, found in rows.items()
        }

    async def epochs(self, actors: Sequence[str]) -> dict[str, int]:
        query = "SELECT actor, epoch FROM wanted JOIN greenroom_durable_actors USING (actor)"
        return {row[0]: row[1] for row in await self._fetch_for("actor", [[each] for each in actors], query)}

    async def state(self, actor: str) -> bytes | None:
        if await self._database.is_upgraded():
            return (await self._states([actor]))[actor][0].data
        rows = await self._database.fetch("SELECT data FROM greenroom_actors WHERE key = $1", _key(actor))
        return rows[0][0] if rows else None

    async def states(self) -> dict[str, bytes]:
        rows: dict[str, list[bytes]] = {}
        query = "SELECT actor, data FROM greenroom_durable_states ORDER BY actor, position"
        for actor, data in await self._database.fetch(query):
            rows.setdefault(actor, []).append(data)
        return {actor: StoredState(found).data or b"" for actor, found in rows.items()}

    # Records

    async def look(self, actor: str, letter: str) -> Look:
        found: list[Look] = []
        await self._looks.submit(f"{actor} {letter}", found)
        return found[0]

    async def _look_at_all(self, looks: dict[str, list[Look]]) -> set[str]:
        parts: dict[str, dict[str, bytes]] = {key: {} for key in looks}
        wanted = [key.split(" ") for key in looks]
        for actor, letter, part, data, epoch, due in await self._fetch_for("actor, letter", wanted, _LOOK):
            key = f"{actor} {letter}"
            if part is None:
                looks[key].append(Look(epoch, due, MessageHistory(parts[key])))
            else:
                parts[key][part] = data
        return set(looks)

    async def read(self, parts: Sequence[tuple[str, str, str]]) -> dict[tuple[str, str, str], bytes]:
        found = await self._fetch_for("actor, letter, part", parts, _READ)
        return {(actor, letter, part): data for actor, letter, part, data in found}

    async def put(self, actor: str, letter: str, part: str, data: bytes, sender: str | None = None) -> None:
        query = f"INSERT INTO greenroom_durable_records VALUES ($1, $2, $3, $4, $5, $6, {VERSION})"
        await self._database.write(
            (f"{query} ON CONFLICT DO NOTHING", actor, letter, part, data, sender, time.time())
        )

    async def dead_letters(self, limit: int, actor: str | None = None) -> list[tuple[str, float, bytes]]:
        query = (
            f"SELECT letter, written, data {_DEAD} AND (actor = $2 OR $2 = '') ORDER BY written DESC LIMIT $1"
        )
        return [
            (row[0], row[1], row[2])
            for row in reversed(await self._database.fetch(query, limit, actor or ""))
        ]

    async def prune(self, retention: float, dead_letters: int, before: float | None = None) -> None:
        database = self._database
        if not await database.is_upgraded():
            return
        # A half-handled letter may send its requests again, and their receipts must be there then.
        [[oldest]] = await database.fetch("SELECT min(written) FROM greenroom_durable_mail WHERE started")
        cutoff = min(each for each in (time.time(), before, oldest) if each is not None) - retention
        if await database.fetch("SELECT 1 FROM greenroom_durable_records WHERE written < $1 LIMIT 1", cutoff):
            while len(await database.write((_PRUNE, cutoff, dead_letters))) >= _PRUNE_LETTERS:
                pass

    def steps(self, host: StepHost) -> HandlerSteps:
        return handler_steps(host)

    # Mail and timers

    async def post(self, changes: Sequence[MailChange]) -> None:
        await self._database.write_actor(f" {next(self._numbers)}", ActorWrite(changes))

    async def mail(self, actor: str, until: float, limit: int, *, timers: bool | None = None) -> list[Mail]:
        query = f"SELECT {MAIL_FIELDS} FROM greenroom_durable_mail WHERE actor = $1 AND due <= $2"
        if timers is not None:
            query += " AND name <> letter" if timers else " AND name = letter"
        fetch = partial(self._database.fetch, f"{query} ORDER BY due, number LIMIT $3", actor, until, limit)
        return [Mail._make(row) for row in await self._database.patiently(fetch)]

    async def started(self, actor: str) -> list[str]:
        query = "SELECT letter FROM greenroom_durable_mail WHERE actor = $1 AND started"
        return [
            letter for [letter] in await self._database.patiently(partial(self._database.fetch, query, actor))
        ]

    async def next_due(self, types: Sequence[str]) -> dict[str, float]:
        if not await self._database.is_upgraded():
            return {}
        query = """
            SELECT type, (SELECT min(due) FROM greenroom_durable_mail AS mail WHERE mail.type = wanted.type)
            FROM wanted
        """
        found = await self._fetch_for("type", [[type] for type in types], query)
        return {type: due for type, due in found if due is not None}

    async def due(
        self, type: str, until: float, after: tuple[float, int], limit: int
    ) -> list[tuple[str, float, int]]:
        query = """
            SELECT actor, due, number FROM greenroom_durable_mail
            WHERE type = $1 AND due <= $2 AND (due, number) > ($3, $4) ORDER BY due, number LIMIT $5
        """
        return [
            (row[0], row[1], row[2]) for row in await self._database.fetch(query, type, until, *after, limit)
        ]

    # Locks

    async def lock(self, actor: str, *, unasked: bool = False) -> bool:
        database, name = self._database, _LOCK + actor
        if unasked and not await database.is_unattended(name):
            return False
        return await database.patiently(partial(database.lock, name))

    async def unlock(self, actor: str) -> None:
        await ShieldedTask(partial(self._database.unlock, _LOCK + actor)).result()

    async def note_waits(self, waits: Sequence[Wait], seconds: float) -> None:
        now = self._database.NOW
        query = f"""
            INSERT INTO greenroom_durable_waits SELECT actor, waiter, blocks, {now}, {now} + {seconds}
            FROM wanted WHERE true
            ON CONFLICT (actor, waiter) DO UPDATE SET blocks = excluded.blocks, expires = excluded.expires
        """
        rows = [(wait.actor, wait.waiter, " ".join(wait.blocks)) for wait in waits]
        await self._database.write(self._database.with_rows("actor, waiter, blocks", rows, query))

    async def end_wait(self, actor: str, waiter: str) -> None:
        lapsed = f"expires < {self._database.NOW} - 60"
        query = f"DELETE FROM greenroom_durable_waits WHERE (actor = $1 AND waiter = $2) OR {lapsed}"
        await self._database.write((query, actor, waiter))

    async def waits(self) -> list[Wait]:
        if not await self._database.is_upgraded():
            return []
        live = (
            f"SELECT actor, waiter, blocks FROM greenroom_durable_waits WHERE expires > {self._database.NOW}"
        )
        found = await self._database.fetch(f"{live} ORDER BY since, waiter, actor")
        return [Wait(actor, waiter, blocks.split()) for actor, waiter, blocks in found]

    # A cluster's subscriptions, and so on PostgreSQL only

    async def subscribe(self, pattern: str, agent_type: str) -> None:
        query = (
            f"INSERT INTO greenroom_cluster_subscriptions VALUES ($1, $2, {VERSION}) ON CONFLICT DO NOTHING"
        )
        await self._database.fetch(query, pattern, agent_type)

    async def unsubscribe(self, pattern: str, agent_type: str) -> None:
        query = "DELETE FROM greenroom_cluster_subscriptions WHERE pattern = $1 AND agent_type = $2"
        await self._database.fetch(query, pattern, agent_type)

    async def subscribers(self, topic_type: str) -> list[tuple[str, str]]:
        query = """
            SELECT pattern, agent_type FROM greenroom_cluster_subscriptions WHERE pattern = ANY(
                ARRAY(SELECT left($1, n) || '*' FROM generate_series(0, length($1::text)) AS n) || $1::text)
        """
        return [(pattern, type) for pattern, type in await self._database.fetch(query, topic_type)]

    async def _fetch_for(
        self, columns: str, rows: Sequence[Sequence[str | None]], query: str
    ) -> Sequence[Sequence[Any]]:
        return await self._database.fetch(*self._database.with_rows(columns, rows, query)) if rows else []


def _key(actor: str) -> str | None:
    """Its key in `greenroom_actors`, if it could have one."""
    key = str(id_at(actor))
    return None if "\0" in key else key

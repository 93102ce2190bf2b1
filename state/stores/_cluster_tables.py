"""A cluster's ledger in PostgreSQL. `greenroom.runtime.cluster.Ledger` gives the contract of each method."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple, Self

from ..steps._handler import HandlerSteps
from ._database import Database
from ._group_commit import GroupCommit
from ._upgrades import VERSION

_CLAIM = f"""
    INSERT INTO greenroom_cluster_actors AS old SELECT unnest($1::text[]), 1, 0, NULL, {VERSION}
    ON CONFLICT (actor) DO UPDATE SET epoch = old.epoch + 1, commits = 0 RETURNING actor, epoch, state
"""
# The update locks the actor's row, so a claim comes wholly before this or wholly after.
_COMMIT = f"""
    WITH accepted AS (
        UPDATE greenroom_cluster_actors AS old
        SET commits = new.number, state = coalesce(new.state, old.state), store_version = {VERSION}
        FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::bytea[]) AS new (actor, epoch, number, state)
        WHERE old.actor = new.actor AND old.epoch = new.epoch AND old.commits <= new.number
        RETURNING old.actor
    ), written AS (
        INSERT INTO greenroom_cluster_letters
        SELECT *, now(), {VERSION} FROM unnest($5::text[], $6::text[], $7::text[], $8::bytea[]) AS new (actor)
        WHERE actor IN (SELECT actor FROM accepted)
        ON CONFLICT (letter, actor, part) DO UPDATE SET data = excluded.data, store_version = {VERSION}
    )
    SELECT actor FROM accepted
"""
_PUT = f"""
    INSERT INTO greenroom_cluster_letters VALUES ($1, $2, $3, $4, now(), {VERSION}) ON CONFLICT DO NOTHING
"""
_SUBSCRIBE = f"INSERT INTO greenroom_cluster_subscriptions VALUES ($1, $2, {VERSION}) ON CONFLICT DO NOTHING"
_READ = """
    SELECT actor, letter, part, data FROM greenroom_cluster_letters
    WHERE letter = ANY($1::text[]) AND (part = $2 OR $2 IS NULL)
"""
_DEAD = "FROM greenroom_cluster_letters WHERE part = 'dead' ORDER BY written DESC LIMIT $1"
_PRUNE_ROWS = 10_000
_PRUNE = f"""
    WITH pruned AS (
        DELETE FROM greenroom_cluster_letters WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM greenroom_cluster_letters
            WHERE written < $2 AND ctid NOT IN (SELECT ctid {_DEAD})
            LIMIT {_PRUNE_ROWS} FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    )
    SELECT count(*) FROM pruned
"""

# What a caller hands to a shared query, to be filled in.
_Claimed = list[tuple[int, bytes | None]]
_Found = dict[tuple[str, str], dict[str, bytes]]


class _Commit(NamedTuple):
    epoch: int
    number: int
    state: bytes | None
    letter: str
    parts: Mapping[str, bytes]


class PostgresLedger:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._claims, self._commits = GroupCommit(self._claim_all), GroupCommit(self._commit_all)
        self._reads: dict[str | None, GroupCommit[_Found]] = {}

    @classmethod
    async def open(cls, database: Database) -> Self:
        await database.prepare_for_cluster()
        return cls(database)

    async def claim(self, actor: str) -> tuple[int, bytes | None]:
        claimed: _Claimed = []
        await self._claims.submit(actor, claimed)
        return claimed[0]

    async def _claim_all(self, claims: dict[str, _Claimed]) -> set[str]:
        for actor, epoch, state in await self._fetch(_CLAIM, sorted(claims)):
            claims[actor].append((epoch, state))
        return set(claims)

    async def epochs(self, actors: Sequence[str]) -> dict[str, int]:
        query = "SELECT actor, epoch FROM greenroom_cluster_actors WHERE actor = ANY($1::text[])"
        return {row[0]: row[1] for row in await self._fetch(query, actors)}

    async def commit(
        self, actor: str, epoch: int, number: int, state: bytes | None, letter: str, parts: dict[str, bytes]
    ) -> bool:
        return await self._commits.submit(actor, _Commit(epoch, number, state, letter, parts))

    async def _commit_all(self, commits: dict[str, _Commit]) -> set[str]:
        heads = [(actor, *commit[:3]) for actor, commit in commits.items()]
        parts = [
            (actor, each.letter, *part) for actor, each in commits.items() for part in each.parts.items()
        ]
        accepted = await self._fetch(_COMMIT, *zip(*heads, strict=True), *zip(*parts, strict=True))
        return {actor for [actor] in accepted}

    async def put(self, actor: str, letter: str, part: str, data: bytes) -> None:
        await self._fetch(_PUT, actor, letter, part, data)

    async def read(
        self, letters: Sequence[tuple[str, str]], part: str | None = None
    ) -> dict[tuple[str, str], dict[str, bytes]]:
        found: _Found = {letter: {} for letter in letters}
        if part not in self._reads:
            self._reads[part] = GroupCommit(partial(self._read_all, part))
        await self._reads[part].submit(str(id(found)), found)
        return {letter: parts for letter, parts in found.items() if parts}

    async def _read_all(self, part: str | None, reads: dict[str, _Found]) -> set[str]:
        wanted: dict[tuple[str, str], list[dict[str, bytes]]] = {}
        for found in reads.values():
            for letter, parts in found.items():
                wanted.setdefault(letter, []).append(parts)
        for actor, id, name, data in await self._fetch(_READ, [id for _, id in wanted], part):
            for parts in wanted.get((actor, id), ()):
                parts[name] = data
        return set(reads)

    async def states(self) -> dict[str, bytes]:
        query = "SELECT actor, state FROM greenroom_cluster_actors WHERE state IS NOT NULL"
        return {row[0]: row[1] for row in await self._fetch(query)}

    async def dead_letters(self, limit: int) -> list[bytes]:
        return [data for [data] in reversed(await self._fetch(f"SELECT data {_DEAD}", limit))]

    async def prune(self, before: datetime, dead_letters: int) -> None:
        while (await self._fetch(_PRUNE, dead_letters, before))[0][0] == _PRUNE_ROWS:
            pass

    async def subscribe(self, pattern: str, agent_type: str) -> None:
        await self._fetch(_SUBSCRIBE, pattern, agent_type)

    async def unsubscribe(self, pattern: str, agent_type: str) -> None:
        query = "DELETE FROM greenroom_cluster_subscriptions WHERE pattern = $1 AND agent_type = $2"
        await self._fetch(query, pattern, agent_type)

    async def subscribers(self, topic_type: str) -> list[tuple[str, str]]:
        query = """
            SELECT pattern, agent_type FROM greenroom_cluster_subscriptions WHERE pattern = ANY(
                ARRAY(SELECT left($1, n) || '*' FROM generate_series(0, length($1::text)) AS n) || $1::text)
        """
        return [(pattern, agent_type) for pattern, agent_type in await self._fetch(query, topic_type)]

    def steps(
        self,
        name: str,
        recorded: Mapping[str, bytes],
        note: Callable[[str, bytes], None],
        flush: Callable[[], Awaitable[None]],
    ) -> HandlerSteps:
        return HandlerSteps(name, recorded, note, flush)

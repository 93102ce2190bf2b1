"""The engine's tables, as far as they need no lease. `Storage` gives the contract of each method."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet

from greenroom.runtime._internal import Future
from greenroom.runtime.durable._internal import (
    MARKER,
    OWN,
    PARKED,
    SIGNAL,
    URGENT,
    Commands,
    Due,
    Inbox,
    Index,
    Labels,
    Letter,
    Look,
    Mail,
    MailChange,
    MessageHistory,
    StepHost,
    Stored,
    Wait,
)

from .._patience import patient_reads
from ..legacy._handler import handler_steps
from ..steps._handler import HandlerSteps
from . import _labels, _looks
from ._actor_commands import ActorCommands
from ._actor_states import StoredState
from ._commits import PUT_NEW_MAIL
from ._database import Database, Rows, Statement
from ._erasing import SERVES_A_RETRY
from ._group_commit import Query
from ._limits import clear_ended_shares
from ._looks import Reading
from ._upgrades import VERSION
from ._workers import StoredWorker

_PRUNE_LETTERS = 2_000
_MOST_TOPICS = 10_000  # whose subscribers are remembered
_EXPIRED = "written < $1 AND actor >= $2 AND actor < $3 AND written >= $4"
_FIRST_SINCE = "SELECT min(written) FROM greenroom_durable_records WHERE written >= $1"
_ANY_EXPIRED = f"SELECT 1 FROM greenroom_durable_records WHERE {_EXPIRED} LIMIT 1"
# A paused handler may yet ask for the result of a call that it has sent, so those records stay too.
_PRUNE = f"""
    DELETE FROM greenroom_durable_records WHERE (actor, letter) IN (
        SELECT actor, letter FROM greenroom_durable_records AS old WHERE {_EXPIRED}
        AND NOT EXISTS (
            SELECT 1 FROM greenroom_durable_records AS new
            WHERE new.actor = old.actor AND new.letter = old.letter
            AND (new.written >= $1 OR new.part = 'dead' OR EXISTS (
                SELECT 1 FROM greenroom_durable_mail AS marker JOIN greenroom_durable_mail AS paused
                    ON paused.actor = marker.actor
                    AND paused.name >= marker.letter AND paused.name < marker.letter || '~'
                WHERE marker.actor = new.sender AND marker.name = '{MARKER}'
                    AND paused.written <= new.written)
                OR {SERVES_A_RETRY.format("new")}))
        AND NOT EXISTS (
            SELECT 1 FROM greenroom_durable_mail AS mail
            WHERE mail.actor = old.actor AND mail.name >= old.letter AND mail.name < old.letter || '~')
        LIMIT {_PRUNE_LETTERS}
    ) RETURNING 1
"""
DISCARD_DEAD = """
    DELETE FROM greenroom_durable_records WHERE actor = $1 AND letter = $2 AND part = 'dead' AND data = $3
"""
MAIL_FIELDS = "actor, name, letter, due, started, sender, data, type"


class DatabaseStorage:
    def __init__(self, database: Database, grace_period: float) -> None:
        self._database, self._grace_period, self.channel = database, grace_period, database.channel
        self.outage_timeout = database.retry.timeout
        self._looks = database.reader(partial(_looks.statement, database), _looks.results)
        self._heads = database.reader(
            partial(_looks.statement, database, with_histories=False), _looks.results
        )
        self._mail_checks = database.reader(
            lambda checks: self._find_mail([each.value for each in checks]), _are_among
        )
        self._subscriber_reads = database.reader(self._find_subscribers, _subscribers_of)
        self._subscribers: dict[str, tuple[float, list[tuple[str, str]]]] = {}
        self._pruned: dict[str, tuple[float, float]] = {}
        """By prefix, the cutoffs of the last pass over all its records, and of the last pass."""
        self._declared: dict[str, Future[bool]] = {}
        self.workers = WeakSet[StoredWorker]()
        self.commands: Commands = ActorCommands(self)

    @property
    def is_closed(self) -> bool:
        return self._database.is_closed

    def worker(self, lease_seconds: float) -> StoredWorker:
        self.workers.add(
            worker := StoredWorker(self._database, self._looks, lease_seconds, self._grace_period)
        )
        return worker

    def patient_reads(self) -> AbstractContextManager[None]:
        return patient_reads()

    def steps(self, host: StepHost) -> HandlerSteps:
        return handler_steps(host)

    async def state(self, address: str) -> bytes | None:
        database, key = self._database, _looks.saved_key(address)
        query = "SELECT -1, data, 1 FROM greenroom_actors WHERE key = $1 AND $2 <> ''"
        if await database.version() > 1:
            query = """
                SELECT -1, data, store_version FROM greenroom_actors WHERE key = $1
                UNION ALL SELECT position, data, store_version FROM greenroom_durable_states WHERE actor = $2
            """
        return _looks.state_in(await database.fetch(query, key, address), address)[0].data

    async def states(self) -> dict[str, bytes]:
        rows: dict[str, list[bytes]] = {}
        query = "SELECT actor, data FROM greenroom_durable_states WHERE actor > '$' ORDER BY actor, position"
        for address, data in await self._database.fetch(query):
            rows.setdefault(address, []).append(data)
        return {address: StoredState(found).data or b"" for address, found in rows.items()}

    # Mail

    async def mail(self, address: str, limit: int, *, timers: bool) -> list[Mail]:
        query = f"""
            SELECT {MAIL_FIELDS} FROM greenroom_durable_mail
            WHERE actor = $1 AND name {"" if timers else "NOT"} LIKE '%:%' AND name NOT LIKE '{OWN}%'
            AND due IS NOT NULL ORDER BY due, number LIMIT $2
        """
        return [Mail._make(row) for row in await self._database.fetch(query, address, limit)]

    async def history(self, address: str, letter: str) -> dict[str, bytes]:
        query = "SELECT part, data FROM greenroom_durable_records WHERE actor = $1 AND letter = $2"
        return {row[0]: row[1] for row in await self._database.fetch(query, address, letter)}

    async def named(self, address: str, name: str) -> Mail | None:
        return next(iter(await self.mail_where("actor = $1 AND name = $2", address, name)), None)

    async def mail_of(self, letter: Letter) -> list[Mail]:
        where = "actor = $1 AND name >= $2 AND name < $2 || 'g' ORDER BY due, number"
        return await self.mail_where(where, letter.to, letter.id)

    async def parked(self, address: str, *, signals: bool) -> list[Mail]:
        where = f"actor = $1 AND due = $2 AND name {'' if signals else 'NOT'} LIKE '{OWN}%' ORDER BY number"
        return await self.mail_where(where, address, PARKED)

    async def count_signals(self, address: str) -> int:
        query = f"SELECT count(*) FROM greenroom_durable_mail WHERE actor = $1 AND name LIKE '{SIGNAL}%'"
        return int((await self._database.fetch(query, address))[0][0])

    async def head(self, address: str, until: float) -> Inbox:
        """The first page of an inbox, with no histories, for one who does not hold the address."""
        if await self._database.version() < VERSION:
            await self._database.write(("SELECT 1",))  # which upgrades it
        await self._heads.add(found := Reading(address, Look(until))).get()
        return found.inbox()

    async def mail_where(self, where: str, *values: object) -> list[Mail]:
        if await self._database.version() < VERSION:
            return []
        rows = await self._database.fetch(
            f"SELECT {MAIL_FIELDS} FROM greenroom_durable_mail WHERE {where}", *values
        )
        return [Mail._make(row) for row in rows]

    async def next_due(self, types: Sequence[str]) -> dict[str, float]:
        if await self._database.version() < 2:
            return {}
        query = """
            SELECT type, (SELECT min(due) FROM greenroom_durable_mail AS mail WHERE mail.type = wanted.type)
            FROM wanted
        """
        found = await self._fetch_for("type", [[type] for type in types], query)
        return {type: due for type, due in found if due is not None}

    async def due(self, type: str, until: float, after: tuple[float, int], limit: int) -> list[Due]:
        if await self._database.version() < VERSION:
            await self._database.write(("SELECT 1",))  # which upgrades it, as taking its mail would
        query = """
            SELECT actor, name, due, number, (
                SELECT id FROM greenroom_workers
                WHERE id = (SELECT holder FROM greenroom_durable_actors AS t WHERE t.actor = mail.actor))
            FROM greenroom_durable_mail AS mail
            WHERE type = $1 AND due <= $2 AND (due, number) > ($3, $4) ORDER BY due, number LIMIT $5
        """
        return [Due._make(row) for row in await self._database.fetch(query, type, until, *after, limit)]

    async def put_first(self, news: MailChange) -> bool:
        """Store news unless its letter has other news for that part. False if it has."""
        mail = news.mail
        assert mail is not None
        letter = Stored.load(mail).letter
        # A worker moves it from the inbox to the record in one commit, so one query sees either.
        first = """
            SELECT coalesce(
                (SELECT data = $5 FROM greenroom_durable_records
                    WHERE actor = $1 AND letter = $3 AND part = $4),
                (SELECT data = $6 FROM greenroom_durable_mail WHERE actor = $1 AND name = $2))
        """
        [[is_first]] = await self._database.write(
            (PUT_NEW_MAIL, *mail, time.time()),
            (first, mail.address, mail.name, letter.id, letter.message_id, letter.body, mail.data),
        )
        return bool(is_first)

    async def among_mail(self, names: Sequence[tuple[str, str]]) -> set[tuple[str, str]]:
        """Those that exist, of names that each come with an address."""
        statement = self._find_mail([(*each, "") for each in names])
        return {(row[0], row[1]) for row in await self._database.fetch(*statement)} if names else set()

    def has_mail(self, address: str, name: str, letter: str) -> Future[bool]:
        return self._mail_checks.add(Query((address, name, letter)))

    def _find_mail(self, wanted: list[tuple[str, str, str]]) -> Statement:
        mail = self._database.lookup(
            "greenroom_durable_mail", "found", "t.actor = wanted.actor AND t.name = wanted.name"
        )
        query = f"SELECT found.actor, found.name, found.letter FROM wanted {mail}"
        return self._database.with_rows("actor, name, letter", wanted, query)

    # Records

    async def read(self, parts: Sequence[tuple[str, str, str]]) -> dict[tuple[str, str, str], bytes]:
        where = "t.actor = wanted.actor AND t.letter = wanted.letter AND t.part = wanted.part"
        records = self._database.lookup("greenroom_durable_records", "found", where)
        query = f"SELECT found.actor, found.letter, found.part, data FROM wanted {records}"
        found = await self._fetch_for("actor, letter, part", parts, query)
        return {(address, letter, part): data for address, letter, part, data in found}

    async def put(self, address: str, letter: str, part: str, data: bytes) -> bytes:
        query = f"""
            INSERT INTO greenroom_durable_records VALUES ($1, $2, $3, $4, NULL, $5, {VERSION})
            ON CONFLICT (actor, letter, part) DO UPDATE SET written = excluded.written RETURNING data
        """
        return bytes((await self._database.write((query, address, letter, part, data, time.time())))[0][0])

    async def discard_dead(self, address: str, letter: str, data: bytes) -> None:
        await self._database.write((DISCARD_DEAD, address, letter, data))

    async def dead_letters(
        self, limit: int, first: str = "", last: str = ""
    ) -> list[tuple[str, str, float, bytes]]:
        """Of the addresses from `first` to `last`, if those are given."""
        among = "AND actor >= $2 AND actor <= $3" if first else ""
        query = f"""
            SELECT actor, letter, written, data FROM greenroom_durable_records WHERE part = 'dead' {among}
            ORDER BY written DESC LIMIT $1
        """
        rows = await self._database.fetch(query, limit, *((first, last) if first else ()))
        return list(map(tuple, reversed(rows)))

    async def prune(self, prefixes: Sequence[str], retention: float) -> None:
        database = self._database
        await clear_ended_shares(database)
        # A half-handled letter may send its requests again, and their receipts must be there then.
        [[oldest]] = await database.fetch("SELECT min(written) FROM greenroom_durable_mail WHERE started")
        cutoff = min(time.time(), oldest or time.time()) - retention
        for prefix in prefixes:
            # What a waiting handler keeps is passed over once in each retention time, and not each minute.
            began, since = self._pruned.get(prefix, (-math.inf, 0.0))
            began, since = (cutoff, 0.0) if cutoff > began + retention else (began, since)
            # This reads one entry of an index. For the search below, PostgreSQL may read every record.
            [[first]] = await database.fetch(_FIRST_SINCE, since)
            expired = cutoff, prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1), since
            if first is not None and first < cutoff and await database.fetch(_ANY_EXPIRED, *expired):
                while len(await database.write_once((_PRUNE, *expired))) >= _PRUNE_LETTERS:
                    pass
            self._pruned[prefix] = began, cutoff

    async def share_waits(self, worker: str, waits: Sequence[Wait], seconds: float) -> list[Wait]:
        database, now = self._database, self._database.NOW
        statements = [(f"DELETE FROM greenroom_waits WHERE worker = $1 OR expires < {now} - 60", worker)]
        if rows := [
            (worker, each.address, each.name, repr(each.since), " ".join(each.blocks)) for each in waits
        ]:
            add = f"""
                INSERT INTO greenroom_waits
                SELECT worker, actor, name, CAST(since AS DOUBLE PRECISION), blocks, {now} + {seconds}
                FROM wanted
            """
            statements.append(database.with_rows("worker, actor, name, since, blocks", rows, add))
        live = f"SELECT actor, name, since, blocks FROM greenroom_waits WHERE expires > {now}"
        return [
            Wait(row[0], row[1], row[2], row[3].split())
            for row in await database.write_once(*statements, (live,))
        ]

    # Types and subscriptions

    def is_declared(self, agent_type: str) -> Future[bool]:
        async def read() -> bool:
            query = "SELECT 1 FROM greenroom_types WHERE type = $1"
            if await database.version() == VERSION and await database.fetch(query, agent_type):
                self._declared[agent_type] = reading  # for good, since no type is ever removed
            return agent_type in self._declared

        database = self._database
        reading: Future[bool] = self._declared.get(agent_type) or database.patiently(read)
        return reading

    async def declare(self, agent_types: Sequence[str], subscriptions: Sequence[tuple[str, str]]) -> None:
        add_type = "INSERT INTO greenroom_types (type) VALUES ($1) ON CONFLICT DO NOTHING"
        subscribe = f"INSERT INTO greenroom_subscriptions VALUES ($1, $2, {VERSION}) ON CONFLICT DO NOTHING"
        await self._database.write(
            *((add_type, type) for type in agent_types), *((subscribe, *each) for each in subscriptions)
        )
        self._subscribers.clear()

    async def indexes(self) -> dict[str, Index]:
        return await self._database.patiently(partial(_labels.indexes, self._database)).get()

    async def reindex(self, type: str, index: Index, labels: Callable[[bytes], Labels] | None) -> None:
        await _labels.reindex(self._database, type, index, labels)

    async def unsubscribe(self, pattern: str, agent_type: str) -> None:
        query = "DELETE FROM greenroom_subscriptions WHERE pattern = $1 AND agent_type = $2"
        await self._database.write((query, pattern, agent_type))
        self._subscribers.clear()

    async def subscribers(self, topic_type: str, max_age: float) -> list[tuple[str, str]]:
        now, known = monotonic(), self._subscribers.get(topic_type)
        if known and now < known[0] + max_age:
            return known[1]
        is_current = await self._database.version() == VERSION
        found: list[tuple[str, str]] = (
            await self._subscriber_reads.add(Query(topic_type)).get() if is_current else []
        )
        if len(self._subscribers) >= _MOST_TOPICS:
            self._subscribers.clear()
        self._subscribers[topic_type] = now, found
        return found

    def _find_subscribers(self, topic_types: list[Query[str, Any]]) -> Statement:
        patterns = [
            [pattern] for pattern in {each for type in topic_types for each in _patterns_of(type.value)}
        ]
        subscriptions = self._database.lookup(
            "greenroom_subscriptions", "found", "t.pattern = wanted.pattern"
        )
        query = f"SELECT found.pattern, agent_type FROM wanted {subscriptions}"
        return self._database.with_rows("pattern", patterns, query)

    # For a cluster as it starts

    async def prepare_for_cluster(self) -> None:
        await self._database.prepare_for_cluster()

    async def may_have_old_mail(self) -> bool:
        return bool(await self._database.fetch("SELECT 1 FROM greenroom_store WHERE may_have_old_mail"))

    async def forget_old_mail(self) -> None:
        await self._database.write(("UPDATE greenroom_store SET may_have_old_mail = false",))

    async def is_half_handled(self, letter: Letter) -> bool:
        await self._looks.add(found := Reading(letter.to, Look(URGENT, letters=[letter.id]))).get()
        parts = found.histories.get(letter.id)
        return bool(parts) and not MessageHistory(parts).settled(letter)

    async def _fetch_for(self, columns: str, rows: Sequence[Sequence[str | None]], query: str) -> Rows:
        return await self._database.fetch(*self._database.with_rows(columns, rows, query)) if rows else []


def _are_among(wanted: list[Query[tuple[str, str, str], bool]], rows: Rows) -> list[bool]:
    found = set(map(tuple, rows))
    return [each.value in found for each in wanted]


def _patterns_of(topic_type: str) -> list[str]:
    return [topic_type, *(f"{topic_type[:length]}*" for length in range(len(topic_type) + 1))]


def _subscribers_of(calls: list[Query[str, Any]], rows: Rows) -> list[list[tuple[str, str]]]:
    topic_types = [call.value for call in calls]
    found = sorted((pattern, type) for pattern, type in rows)
    matches = {type: set(_patterns_of(type)) for type in set(topic_types)}
    return [[each for each in found if each[0] in matches[type]] for type in topic_types]

"""Commits, as each database writes a batch of them. This is the one fence.

A commit is applied if its worker holds the address in its epoch, and the store has the commit before it. A
replica that lagged may not, and nothing must land on that gap. One that was applied already, by a try whose
reply was lost, is accepted and not applied again: its mail may have been handled since.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from greenroom.runtime.durable._internal import SIGNAL, Append, Commit, Labels

from ._upgrades import VERSION

Holders = dict[str, str]
"""For the addresses to which a commit has sent mail, the workers that hold them."""


class Write(NamedTuple):
    """With no `epoch`, it only changes mail, and is not fenced."""

    commit: Commit
    address: str
    worker: str
    epoch: int | None
    number: int
    """Of the commit in its epoch. With no epoch, of the post among those that `address` has admitted."""
    size: int
    state: tuple[int, bytes] | None = None
    drops_patches: bool = False
    replaces: str | None = None
    """The key in `greenroom_actors` from which the state came."""
    labels: Labels | None = None
    """Unless the store has them already."""


def size_of(commit: Commit) -> int:
    """Less its state, of which only a patch may be written."""
    size = sum(map(len, commit.append.rows)) if commit.append else 0
    for data, _ in commit.parts.values():
        size += len(data)
    for change in commit.mail.values():
        size += len(change.mail.data) if change.mail else 0
    return size


_MAIL_COLUMNS = "actor, name, letter, due, started, sender, data, type, written, store_version"
# Mail that comes twice keeps its place, and stays half handled if it is. A signal also keeps its time.
_ON_MAIL_CONFLICT = f"""
    ON CONFLICT (actor, name) DO UPDATE SET letter = excluded.letter, due = excluded.due,
        data = excluded.data, started = excluded.started, sender = excluded.sender,
        store_version = excluded.store_version
    WHERE excluded.due <> 0 AND excluded.name NOT LIKE '{SIGNAL}%'
"""
_ON_PART_CONFLICT = """
    ON CONFLICT (actor, letter, part) DO UPDATE
    SET data = excluded.data, written = excluded.written, store_version = excluded.store_version
"""
_ON_STATE_CONFLICT = """
    ON CONFLICT (actor, position) DO UPDATE SET data = excluded.data, store_version = excluded.store_version
"""
ON_LABEL_CONFLICT = """
    ON CONFLICT (actor, field) DO UPDATE SET value = excluded.value, stamp = excluded.stamp
"""
_ON_ADMISSION_CONFLICT = """
    ON CONFLICT (actor) DO UPDATE SET admitted = excluded.admitted
    WHERE greenroom_admissions.admitted = excluded.admitted - 1
"""
_INSERT_MAIL = f"""
    INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, {VERSION})
"""
PUT_MAIL = _INSERT_MAIL + _ON_MAIL_CONFLICT
PUT_NEW_MAIL = f"{_INSERT_MAIL} ON CONFLICT (actor, name) DO NOTHING"
_HOLDERS = """
    SELECT actor, holder FROM greenroom_durable_actors
    WHERE (SELECT true FROM greenroom_workers WHERE id = holder)
"""
_APPLIED = """
    SELECT 1 FROM greenroom_durable_actors
    WHERE actor = $1 AND coalesce(holder, $2) = $2 AND epoch = $3 AND commits >= $4
"""
_HEAD = "length, checksum, label, turns, updated, overview"
_LISTING = "status, owner, team, parent, active, asking"


def put_mail_if(condition: str) -> str:
    return f"""
        INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
        SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, {VERSION} WHERE {condition} {_ON_MAIL_CONFLICT}
    """


def _head_of(append: Append) -> tuple[Any, ...]:
    head = append.length, append.checksum, append.label, append.turns, append.updated, append.overview
    listing = append.status, append.owner, append.team, append.parent, append.active, append.asking
    return (append.id, *head, *listing)


def _set_from(columns: str, source: str) -> str:
    return f"({columns}) = ({source}.{columns.replace(' ', f' {source}.')})"


def _rows(write: Write, now: float) -> Iterator[tuple[str, Sequence[Any]]]:
    """What a write does, as rows for each database's clauses of the same names."""
    commit, address = write.commit, write.address
    for (letter, part), (data, sender) in commit.parts.items():
        yield "parts", (address, letter, part, data, sender, now)
    if write.state:
        yield "states", (address, *write.state)
        if write.drops_patches:
            yield "wholes", (address,)
    for field, value in write.labels.items() if write.labels else ():
        yield "labels", (address, field, value, time.time_ns())
    if write.replaces is not None:
        yield "replaced", (write.replaces,)
    for to, name, mail, if_letter in commit.mail.values():
        if mail is None:
            yield "removed", (to, name, if_letter)
        elif if_letter:
            yield "moved", (to, name, if_letter, mail.letter, mail.due, mail.data)
        else:
            yield "added", (*mail, now)
            if to != address or write.epoch is None:
                yield "notified", (to,)
    if append := commit.append:
        yield "heads", _head_of(append)
        for position, row in enumerate(append.rows, append.position):
            yield "journal", (append.id, position, row)


def _without_clashes(writes: list[Write]) -> Iterator[list[tuple[int, Write]]]:
    """Each clause does its rows at once, so two writes that change one row can't share a statement."""
    batch: list[tuple[int, Write]] = []
    names: set[object] = set()
    for id, write in enumerate(writes):
        own = (
            write.commit.mail.keys() | {write.address}
            if write.number and write.epoch is None
            else write.commit.mail
        )
        if not names.isdisjoint(own):
            yield batch
            batch, names = [], set()
        batch.append((id, write))
        names.update(own)
    yield batch


# SQLite


def _numbered(query: str) -> str:
    return query.replace("$", "?")


_SQLITE_FENCE = """
    UPDATE greenroom_durable_actors SET commits = ?4, crashed = false, worked = coalesce(?5, worked)
    WHERE actor = ?1 AND holder = ?2 AND epoch = ?3 AND commits = ?4 - 1
"""
_SQLITE_CLAUSES = {
    "parts": [
        f"INSERT INTO greenroom_durable_records VALUES (?, ?, ?, ?, ?, ?, {VERSION}) {_ON_PART_CONFLICT}"
    ],
    "states": [f"INSERT INTO greenroom_durable_states VALUES (?, ?, ?, {VERSION}) {_ON_STATE_CONFLICT}"],
    "labels": [f"INSERT INTO greenroom_labels VALUES (?, ?, ?, ?) {ON_LABEL_CONFLICT}"],
    "wholes": ["DELETE FROM greenroom_durable_states WHERE actor = ? AND position > 0"],
    "replaced": ["DELETE FROM greenroom_actors WHERE key = ?"],
    "removed": [
        "DELETE FROM greenroom_durable_mail WHERE actor = ? AND name = ? AND letter = coalesce(?, letter)"
    ],
    "moved": [
        """UPDATE greenroom_durable_mail SET letter = ?4, due = ?5, data = ?6
        WHERE actor = ?1 AND name = ?2 AND letter = ?3"""
    ],
    "added": [_numbered(PUT_MAIL)],
    # In two, since SQLite rewrites the index of a column that is set even to the same value.
    "heads": [
        f"""INSERT INTO greenroom_journals (id, {_HEAD}, {_LISTING}) VALUES ({", ".join("?" * 13)})
        ON CONFLICT (id) DO UPDATE SET {_set_from(_HEAD, "excluded")}""",
        f"""UPDATE greenroom_journals SET ({_LISTING}) = (?8, ?9, ?10, ?11, ?12, ?13)
        WHERE id = ?1 AND ({_LISTING}) IS NOT (?8, ?9, ?10, ?11, ?12, ?13)""",
    ],
    "journal": [
        f"INSERT INTO greenroom_rows (id, position, data, store_version) VALUES (?, ?, ?, {VERSION})"
    ],
    "released": ["UPDATE greenroom_durable_actors SET holder = NULL WHERE actor = ?"],
}


def write_to_sqlite(connection: sqlite3.Connection, writes: list[Write]) -> list[Holders | None]:
    run, now = connection.execute, time.time()
    holders: Holders = {}
    results: list[Holders | None] = [holders] * len(writes)
    for batch in _without_clashes(writes):
        rows: dict[str, list[Sequence[Any]]] = {}
        for id, write in batch:
            worked = now if write.commit.is_work else None
            if write.epoch is not None and not run(_SQLITE_FENCE, (*write[1:5], worked)).rowcount:
                results[id] = holders if run(_numbered(_APPLIED), write[1:5]).fetchone() else None
            elif write.epoch is None and write.number and not _admit(connection, write):
                results[id] = None
            else:
                for clause, row in _rows(write, now):
                    rows.setdefault(clause, []).append(row)
                if write.commit.release:
                    rows.setdefault("released", []).append((write.address,))
        for row in rows.pop("notified", ()):
            holders.update(run(f"{_HOLDERS} AND actor = ?", row))
        for clause, values in rows.items():
            for statement in _SQLITE_CLAUSES[clause]:
                connection.executemany(statement, values)
    return results


def _admit(connection: sqlite3.Connection, write: Write) -> bool:
    statement = f"INSERT INTO greenroom_admissions VALUES (?, ?) {_ON_ADMISSION_CONFLICT}"
    return bool(connection.execute(statement, (write.address, write.number)).rowcount)


# PostgreSQL takes a batch in one statement, which has only the clauses that the batch needs. Each clause
# reads rows of these columns, after one that says which write a row belongs to.

_MAIL_TYPES = (
    "actor text, name text, letter text, due float8, started bool, sender text, data bytea, type text"
)
_HEAD_TYPES = """id text, length bigint, checksum bigint, label text, turns bigint, updated float8,
    overview bytea, status text, owner text, team text, parent text, active float8, asking bool"""
# If its statistics say that a table is tiny, PostgreSQL reads all of it for a join on `=`, and keeps that
# plan as the table grows. `= ANY(ARRAY[...])` it can only look up by index, for each new row.
_IS_SAME_MAIL = "old.actor = ANY(ARRAY[new.actor]) AND old.name = new.name"
_CLAUSES = {
    "parts": (
        "actor text, letter text, part text, data bytea, sender text, written float8",
        f"""INSERT INTO greenroom_durable_records
        SELECT actor, letter, part, data, sender, written, {VERSION} FROM parts {_ON_PART_CONFLICT}""",
    ),
    "states": (
        "actor text, position bigint, data bytea",
        f"""INSERT INTO greenroom_durable_states
        SELECT actor, position, data, {VERSION} FROM states {_ON_STATE_CONFLICT}""",
    ),
    "labels": (
        "actor text, field text, value text, stamp bigint",
        f"INSERT INTO greenroom_labels SELECT actor, field, value, stamp FROM labels {ON_LABEL_CONFLICT}",
    ),
    "wholes": (
        "actor text",
        """DELETE FROM greenroom_durable_states
        WHERE actor = ANY(ARRAY(SELECT actor FROM wholes)) AND position > 0""",
    ),
    "replaced": ("key text", "DELETE FROM greenroom_actors WHERE key = ANY(ARRAY(SELECT key FROM replaced))"),
    "removed": (
        "actor text, name text, letter text",
        f"""DELETE FROM greenroom_durable_mail AS old USING removed AS new
        WHERE {_IS_SAME_MAIL} AND coalesce(new.letter = old.letter, true)""",
    ),
    "moved": (
        "actor text, name text, if_letter text, letter text, due float8, data bytea",
        f"""UPDATE greenroom_durable_mail AS old SET letter = new.letter, due = new.due, data = new.data
        FROM moved AS new WHERE {_IS_SAME_MAIL} AND old.letter = new.if_letter""",
    ),
    "added": (
        f"{_MAIL_TYPES}, written float8",
        f"""INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
        SELECT {_MAIL_COLUMNS.replace("store_version", str(VERSION))} FROM added ORDER BY ordinality
        {_ON_MAIL_CONFLICT}""",
    ),
    "heads": (
        _HEAD_TYPES,
        f"""INSERT INTO greenroom_journals (id, {_HEAD}, {_LISTING}) SELECT id, {_HEAD}, {_LISTING} FROM heads
        ON CONFLICT (id) DO UPDATE SET {_set_from(f"{_HEAD}, {_LISTING}", "excluded")}""",
    ),
    "journal": (
        "id text, position bigint, data bytea",
        f"""INSERT INTO greenroom_rows (id, position, data, store_version)
        SELECT id, position, data, {VERSION} FROM journal""",
    ),
    "notified": ("actor text", ""),
}
# `coalesce` keeps the planner off the index of holders. The update locks the address's row, so a takeover
# comes wholly before this or wholly after.
_FENCE = """
    WITH writes AS (
        SELECT * FROM unnest(
            $1::int[], $2::text[], $3::text[], $4::bigint[], $5::bigint[], $6::bool[], $7::float8[]
        ) AS new (write, actor, worker, epoch, number, releases, worked)
    ), fenced AS (
        UPDATE greenroom_durable_actors AS old
        SET commits = new.number, crashed = false, holder = CASE WHEN NOT releases THEN holder END,
            worked = coalesce(new.worked, old.worked)
        FROM writes AS new WHERE old.actor = ANY(ARRAY[new.actor])
        AND (coalesce(old.holder, ''), old.epoch, old.commits) = (new.worker, new.epoch, new.number - 1)
        RETURNING new.write
    ){admission}, accepted AS (
        SELECT write FROM fenced UNION ALL SELECT write FROM writes WHERE epoch IS NULL AND ({is_admitted})
    )
"""
_ADMISSION = f""", admitted AS (
    INSERT INTO greenroom_admissions SELECT actor, number FROM writes WHERE epoch IS NULL AND number > 0
    ORDER BY actor {_ON_ADMISSION_CONFLICT} RETURNING actor
)"""

Fetch = Callable[..., Awaitable[Sequence[Sequence[Any]]]]


async def write_to_postgres(fetch: Fetch, writes: list[Write]) -> list[Holders | None]:
    now = time.time()
    holders: Holders = {}
    results: list[Holders | None] = [None] * len(writes)
    for batch in _without_clashes(writes):
        rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        for id, write in batch:
            for clause, row in _rows(write, now):
                rows[clause].append((id, *row))
        clauses = tuple(filter(rows.get, _CLAUSES))
        heads = [
            (id, *write[1:5], write.commit.release, now if write.commit.is_work else None)
            for id, write in batch
        ]
        columns: list[Sequence[Any]] = []
        for table in heads, *map(rows.__getitem__, clauses):
            columns += zip(*table, strict=True)
        admits = any(write.number and write.epoch is None for _, write in batch)
        for id, address, holder in await fetch(_statement(clauses, admits), *columns):
            if id is None:
                holders[address] = holder
            else:
                results[id] = holders
    for id, write in enumerate(writes):
        if results[id] is None and write.epoch is not None and await fetch(_APPLIED, *write[1:5]):
            results[id] = holders
    return results


@cache
def _statement(clauses: tuple[str, ...], admits: bool) -> str:
    is_admitted = "number = 0 OR actor IN (SELECT actor FROM admitted)" if admits else "true"
    text, used = _FENCE.format(admission=_ADMISSION * admits, is_admitted=is_admitted), 7
    for clause in clauses:
        declared, action = _CLAUSES[clause]
        columns = [column.split() for column in f"write int, {declared}".split(",")]
        arrays = ", ".join(f"${used + number}::{type}[]" for number, (_, type) in enumerate(columns, 1))
        used += len(columns)
        text += f""", {clause} AS (
            SELECT * FROM unnest({arrays}) WITH ORDINALITY AS new ({", ".join(name for name, _ in columns)})
            WHERE write = ANY(ARRAY(SELECT write FROM accepted))
        )"""
        text += f", write_{clause} AS ({action})" if action else ""
    text += " SELECT write, NULL::text, NULL::text FROM accepted"
    if "notified" in clauses:
        held = f"{_HOLDERS} AND actor = ANY(ARRAY(SELECT actor FROM notified))"
        text += f" UNION ALL SELECT NULL, * FROM ({held}) AS held"
    return text

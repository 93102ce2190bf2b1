"""Commits, as each database writes a batch of them. This is the one fence.

A commit is applied if its worker holds the address in its epoch, and the store has the commit before it. A
replica that lagged may not, and nothing must land on that gap. One that was applied already, by a try whose
reply was lost, is accepted and not applied again: its mail may have been handled since.
"""

import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

from greenroom.runtime.durable._internal import SIGNAL, Append, Commit, Labels

from ._group_commit import Call
from ._upgrades import VERSION

Holders = dict[str, str]
"""For the addresses to which a commit has sent mail, the workers that hold them."""


class Write(Call[Any]):
    """A commit on its way. With no `epoch`, it only changes mail, and is not fenced."""

    worker = ""
    epoch: int | None = None
    number = 0
    """Of the commit in its epoch. With no epoch, of the post among those that `address` has admitted."""
    claims: int | None = None
    """An admitted post gives `worker` the lease in this epoch, if it is the next and the address is free."""
    has_claimed = False
    state: tuple[int, bytes] | None = None
    drops_patches = False
    replaces: str | None = None
    """The key in `greenroom_actors` from which the state came."""
    labels: Labels | None = None
    """Unless the store has them already."""

    def __init__(self, commit: Commit, address: str) -> None:
        Call.__init__(self)
        self.commit, self.address = commit, address


_fence_of = attrgetter("address", "worker", "epoch", "number")


def size_of(commit: Commit) -> int:
    """Less its state, of which only a patch may be written."""
    size = sum(map(len, commit.append.rows)) if commit.append else 0
    for parts, _ in commit.records.values():
        size += sum(map(len, parts.values()))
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
    WHERE actor = $1 AND coalesce(holder, $2) = $2 AND epoch = $3 AND last_commit >= $4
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


Tables = dict[str, list[tuple[Any, ...]]]


def _rows(writes: Sequence[Write], now: float) -> Tables:
    """What writes do, as rows for each database's clauses of the same names.

    A row starts with the address of its write, and one that is stamped ends with the time.
    """
    rows: Tables = defaultdict(list)
    for write in writes:
        commit, address = write.commit, write.address
        for letter, (parts, sender) in commit.records.items():
            for part, data in parts.items():
                rows["parts"].append((address, letter, part, data, sender, now))
        if write.state:
            rows["states"].append((address, *write.state))
            if write.drops_patches:
                rows["wholes"].append((address,))
            if write.replaces is not None:
                rows["replaced"].append((address, write.replaces))
        if write.labels:
            rows["labels"] += [(address, *label, time.time_ns()) for label in write.labels.items()]
        for to, name, mail, if_letter in commit.mail.values():
            if mail is None:
                rows["removed"].append((address, to, name, if_letter))
            elif if_letter:
                rows["moved"].append((address, to, name, if_letter, mail.letter, mail.due, mail.data))
            else:
                rows["added"].append((address, *mail, now))
                if to != address or write.epoch is None:
                    rows["notified"].append((address, to))
        if append := commit.append:
            rows["heads"].append((address, *_head_of(append)))
            rows["journal"] += [(address, append.id, *row) for row in enumerate(append.rows, append.position)]
    return rows


def _without_clashes(writes: list[Write]) -> Iterator[list[Write]]:
    """Each clause does its rows at once, so two writes that change one row can't share a statement."""
    start, names = 0, set[object]()
    for index, write in enumerate(writes):
        if write.address in names or not names.isdisjoint(write.commit.mail):
            yield writes[start:index]
            start, names = index, set()
        names.update(write.commit.mail)
        names.add(write.address or None)
    yield writes[start:]


# SQLite


def _numbered(query: str, skipped: int = 0) -> str:
    return re.sub(r"\$(\d+)", lambda number: f"?{int(number[1]) + skipped}", query)


_SQLITE_FENCE = """
    UPDATE greenroom_durable_actors SET last_commit = ?4, crashed = false, worked = coalesce(?5, worked)
    WHERE actor = ?1 AND holder = ?2 AND epoch = ?3 AND last_commit = ?4 - 1
"""
_SQLITE_CLAUSES = {
    "parts": [
        f"INSERT INTO greenroom_durable_records VALUES (?, ?, ?, ?, ?, ?, {VERSION}) {_ON_PART_CONFLICT}"
    ],
    "states": [f"INSERT INTO greenroom_durable_states VALUES (?, ?, ?, {VERSION}) {_ON_STATE_CONFLICT}"],
    "labels": [f"INSERT INTO greenroom_labels VALUES (?, ?, ?, ?) {ON_LABEL_CONFLICT}"],
    "wholes": ["DELETE FROM greenroom_durable_states WHERE actor = ? AND position > 0"],
    "replaced": ["DELETE FROM greenroom_actors WHERE key = ?2"],
    "removed": [
        "DELETE FROM greenroom_durable_mail WHERE actor = ?2 AND name = ?3 AND letter = coalesce(?4, letter)"
    ],
    "moved": [
        """UPDATE greenroom_durable_mail SET letter = ?5, due = ?6, data = ?7
        WHERE actor = ?2 AND name = ?3 AND letter = ?4"""
    ],
    "added": [_numbered(PUT_MAIL, 1)],
    # In two, since SQLite rewrites the index of a column that is set even to the same value.
    "heads": [
        f"""INSERT INTO greenroom_journals (id, {_HEAD}, {_LISTING}) VALUES (?2{", ?" * 12})
        ON CONFLICT (id) DO UPDATE SET {_set_from(_HEAD, "excluded")}""",
        f"""UPDATE greenroom_journals SET ({_LISTING}) = (?9, ?10, ?11, ?12, ?13, ?14)
        WHERE id = ?2 AND ({_LISTING}) IS NOT (?9, ?10, ?11, ?12, ?13, ?14)""",
    ],
    "journal": [
        f"INSERT INTO greenroom_rows (id, position, data, store_version) VALUES (?2, ?3, ?4, {VERSION})"
    ],
}
_SQLITE_CLAIM = """
    UPDATE greenroom_durable_actors SET holder = ?2, epoch = ?3, last_commit = 0
    WHERE actor = ?1 AND holder IS NULL AND epoch = ?3 - 1 AND NOT crashed
"""
_SQLITE_RELEASE = "UPDATE greenroom_durable_actors SET holder = NULL WHERE actor = ?"


def write_to_sqlite(connection: sqlite3.Connection, writes: list[Write]) -> list[Holders | None]:
    run, now = connection.execute, time.time()
    holders: Holders = {}
    results: list[Holders | None] = []
    for batch in _without_clashes(writes):
        accepted = []
        for write in batch:
            if write.epoch is None:
                is_stored = is_new = not write.number or _admit(connection, write)
                if write.claims:
                    claim = write.address, write.worker, write.claims
                    write.has_claimed = is_new and run(_SQLITE_CLAIM, claim).rowcount > 0
            else:
                is_new = (
                    run(_SQLITE_FENCE, (*_fence_of(write), now if write.commit.is_work else None)).rowcount
                    > 0
                )
                is_stored = is_new or bool(run(_numbered(_APPLIED), _fence_of(write)).fetchone())
            results.append(holders if is_stored else None)
            if is_new:
                accepted.append(write)
                if write.commit.release:
                    run(_SQLITE_RELEASE, (write.address,))
        rows = _rows(accepted, now)
        for _, address in rows.pop("notified", ()):
            holders.update(run(f"{_HOLDERS} AND actor = ?", (address,)))
        for clause, values in rows.items():
            for statement in _SQLITE_CLAUSES[clause]:
                connection.executemany(statement, values)
    return results


def _admit(connection: sqlite3.Connection, write: Write) -> bool:
    statement = f"INSERT INTO greenroom_admissions VALUES (?, ?) {_ON_ADMISSION_CONFLICT}"
    return bool(connection.execute(statement, (write.address, write.number)).rowcount)


# PostgreSQL takes a batch in one statement, which has only the clauses that the batch needs. Each clause
# reads rows of these columns, after the address of their write, which is `origin`. `$1` is the time.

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
        "letter text, part text, data bytea, sender text",
        f"""INSERT INTO greenroom_durable_records
        SELECT origin, letter, part, data, sender, $1, {VERSION} FROM parts {_ON_PART_CONFLICT}""",
    ),
    "states": (
        "position bigint, data bytea",
        f"""INSERT INTO greenroom_durable_states
        SELECT origin, position, data, {VERSION} FROM states {_ON_STATE_CONFLICT}""",
    ),
    "labels": (
        "field text, value text, stamp bigint",
        f"INSERT INTO greenroom_labels SELECT origin, field, value, stamp FROM labels {ON_LABEL_CONFLICT}",
    ),
    "wholes": (
        "",
        """DELETE FROM greenroom_durable_states
        WHERE actor = ANY(ARRAY(SELECT origin FROM wholes)) AND position > 0""",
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
        _MAIL_TYPES,
        f"""INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
        SELECT {_MAIL_COLUMNS.replace("written, store_version", f"$1, {VERSION}")} FROM added
        ORDER BY ordinality {_ON_MAIL_CONFLICT}""",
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
    WITH fenced AS (
        UPDATE greenroom_durable_actors AS old
        SET last_commit = new.number, crashed = false,
            holder = CASE WHEN new.actor <> ALL($6::text[]) THEN holder END,
            worked = CASE WHEN new.actor <> ALL($7::text[]) THEN $1::float8 ELSE worked END
        FROM unnest($2::text[], $3::text[], $4::bigint[], $5::bigint[]) AS new (actor, worker, epoch, number)
        WHERE old.actor = ANY(ARRAY[new.actor])
        AND (coalesce(old.holder, ''), old.epoch, old.last_commit) = (new.worker, new.epoch, new.number - 1)
        RETURNING old.actor
    )
"""
_ADMISSION = f""", admitted AS (
    INSERT INTO greenroom_admissions SELECT * FROM unnest($8::text[], $9::bigint[])
    ORDER BY 1 {_ON_ADMISSION_CONFLICT} RETURNING actor
), claimed AS (
    UPDATE greenroom_durable_actors AS old SET holder = new.worker, epoch = new.epoch, last_commit = 0
    FROM unnest($8::text[], $10::text[], $11::bigint[]) AS new (actor, worker, epoch)
    WHERE old.actor = ANY(ARRAY[new.actor]) AND new.actor IN (SELECT actor FROM admitted)
    AND (coalesce(old.holder, ''), old.epoch, old.crashed) = ('', new.epoch - 1, false)
    RETURNING old.actor
)"""
_WIDTHS = {clause: 1 + len(columns.split()) // 2 for clause, (columns, _) in _CLAUSES.items()}

Fetch = Callable[..., Awaitable[Sequence[Sequence[Any]]]]


async def write_to_postgres(fetch: Fetch, writes: list[Write]) -> list[Holders | None]:
    holders: Holders = {}
    results: list[Holders | None] = []
    for batch in _without_clashes(writes):
        found = await fetch(*_statement(batch))
        accepted = {"", *found[0][0]}
        holders.update((address, holder) for _, _, address, holder in found[1:])
        for write in batch:
            write.has_claimed = write.address in found[0][1]
            is_stored = write.address in accepted or (
                write.epoch is not None and await fetch(_APPLIED, *_fence_of(write))
            )
            results.append(holders if is_stored else None)
    return results


def _statement(batch: list[Write]) -> list[Any]:
    """The driver takes its time over each member of an array, so what most writes share is not repeated."""
    rows = _rows(batch, now := time.time())
    fenced = [write for write in batch if write.epoch is not None]
    values: list[Any] = [now, *(zip(*map(_fence_of, fenced), strict=True) if fenced else [()] * 4)]
    values.append([write.address for write in fenced if write.commit.release])
    values.append([write.address for write in fenced if not write.commit.is_work])
    posts = [each for each in batch if each.epoch is None] if len(fenced) < len(batch) else ()
    admissions = [(each.address, each.number, each.worker, each.claims) for each in posts if each.number]
    values += zip(*admissions, strict=True)
    for clause in (clauses := tuple(filter(rows.__contains__, _CLAUSES))):
        values += islice(zip(*rows[clause], strict=True), _WIDTHS[clause])
    return [_query(clauses, bool(admissions)), *values]


@cache
def _query(clauses: tuple[str, ...], admits: bool) -> str:
    """The first row of its answer has the addresses that it wrote and claimed. Each other names a holder."""
    accepted = f"ARRAY(SELECT actor FROM fenced{' UNION ALL SELECT actor FROM admitted' * admits})"
    text, used = _FENCE + _ADMISSION * admits, 11 if admits else 7
    for clause in clauses:
        declared, action = _CLAUSES[clause]
        columns = [column.split() for column in f"origin text, {declared}".split(",") if column.strip()]
        arrays = ", ".join(f"${used + number}::{type}[]" for number, (_, type) in enumerate(columns, 1))
        used += len(columns)
        text += f""", {clause} AS (
            SELECT * FROM unnest({arrays}) WITH ORDINALITY AS new ({", ".join(name for name, _ in columns)})
            WHERE origin = '' OR origin = ANY({accepted})
        )"""
        text += f", write_{clause} AS ({action})" if action else ""
    claimed = "ARRAY(SELECT actor FROM claimed)" if admits else "ARRAY[]::text[]"
    text += f" SELECT {accepted}, {claimed}, NULL::text, NULL::text"
    if "notified" in clauses:
        held = f"{_HOLDERS} AND actor = ANY(ARRAY(SELECT actor FROM notified))"
        text += f" UNION ALL SELECT NULL, NULL, * FROM ({held}) AS held"
    return text

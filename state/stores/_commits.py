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
from itertools import chain
from typing import Any, NamedTuple

from greenroom.runtime.durable._internal import Append, Commit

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


def size_of(commit: Commit) -> int:
    """Less its state, of which only a patch may be written."""
    size = sum(map(len, commit.append.rows)) if commit.append else 0
    for data, _ in commit.parts.values():
        size += len(data)
    for change in commit.mail.values():
        size += len(change.mail.data) if change.mail else 0
    return size


_MAIL_COLUMNS = "actor, name, letter, due, started, sender, data, type, written, store_version"
# Mail that comes twice keeps its place, and stays half handled if it is.
_ON_MAIL_CONFLICT = """
    ON CONFLICT (actor, name) DO UPDATE SET letter = excluded.letter, due = excluded.due,
        data = excluded.data, started = excluded.started, sender = excluded.sender,
        store_version = excluded.store_version
    WHERE excluded.due <> 0
"""
_ON_ADMISSION_CONFLICT = """
    ON CONFLICT (actor) DO UPDATE SET admitted = excluded.admitted
    WHERE greenroom_admissions.admitted = excluded.admitted - 1
"""
PUT_MAIL = f"""
    INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, {VERSION}) {_ON_MAIL_CONFLICT}
"""
_HOLDERS = """
    SELECT actor, holder FROM greenroom_durable_actors
    WHERE (SELECT true FROM greenroom_workers WHERE id = holder)
"""
_APPLIED = """
    SELECT 1 FROM greenroom_durable_actors
    WHERE actor = $1 AND coalesce(holder, $2) = $2 AND epoch = $3 AND commits >= $4
"""
_HEAD = "length, checksum, label, turns, updated, overview"
_LISTING = "status, owner, team, parent, active"


def _head_of(append: Append) -> tuple[Any, ...]:
    head = append.length, append.checksum, append.label, append.turns, append.updated, append.overview
    return (append.id, *head, append.status, append.owner, append.team, append.parent, append.active)


def _set_from(columns: str, source: str) -> str:
    return f"({columns}) = ({source}.{columns.replace(' ', f' {source}.')})"


def _rows(batch: Sequence[tuple[int, Write]]) -> dict[str, list[tuple[Any, ...]]]:
    """What writes do, as rows for the clauses of the same names. Each starts with the id of its write."""
    rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    now = time.time()
    for id, write in batch:
        commit, address = write.commit, write.address
        for (letter, part), (data, sender) in commit.parts.items():
            rows["parts"].append((id, address, letter, part, data, sender, now))
        if write.state:
            rows["states"].append((id, address, *write.state))
            if write.drops_patches:
                rows["wholes"].append((id, address))
        if write.replaces is not None:
            rows["replaced"].append((id, write.replaces))
        for to, name, mail, if_letter in commit.mail.values():
            if mail is None:
                rows["removed"].append((id, to, name, if_letter))
            elif if_letter:
                rows["moved"].append((id, to, name, if_letter, mail.letter, mail.due, mail.data))
            else:
                rows["added"].append((id, *mail, now))
                if to != address or write.epoch is None:
                    rows["notified"].append((id, to))
        if append := commit.append:
            rows["heads"].append((id, *_head_of(append)))
            rows["journal"] += [(id, append.id, *row) for row in enumerate(append.rows, append.position)]
    return rows


def _claims(batch: Sequence[tuple[int, Write]]) -> list[tuple[Any, ...]]:
    return [(id, *write[1:5], write.commit.release) for id, write in batch]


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


# A clause is a table of new rows, with these columns after `write`, and a statement that applies them all.
# `WHERE true` lets SQLite tell `ON CONFLICT` from a join's `ON`.

_MAIL_TYPES = (
    "actor text, name text, letter text, due float8, started bool, sender text, data bytea, type text"
)
_HEAD_TYPES = """id text, length bigint, checksum bigint, label text, turns bigint, updated float8,
    overview bytea, status text, owner text, team text, parent text, active float8"""
_PUT_HEADS = f"""
    INSERT INTO greenroom_journals (id, {_HEAD}, {_LISTING})
    SELECT id, {_HEAD}, {_LISTING} FROM heads WHERE true ON CONFLICT (id) DO UPDATE SET
"""
# If its statistics say that a table is tiny, PostgreSQL reads all of it for a join on `=`, and keeps that plan
# as the table grows. This form it can only look up by index, for each new row.
_IS_SAME_MAIL = "old.actor = ANY(ARRAY[new.actor]) AND old.name = new.name"
_CLAUSES = {
    "parts": (
        "actor text, letter text, part text, data bytea, sender text, written float8",
        f"""INSERT INTO greenroom_durable_records
        SELECT actor, letter, part, data, sender, written, {VERSION} FROM parts WHERE true
        ON CONFLICT (actor, letter, part) DO UPDATE
        SET data = excluded.data, written = excluded.written, store_version = excluded.store_version""",
    ),
    "states": (
        "actor text, position bigint, data bytea",
        f"""INSERT INTO greenroom_durable_states
        SELECT actor, position, data, {VERSION} FROM states WHERE true ON CONFLICT (actor, position) DO UPDATE
        SET data = excluded.data, store_version = excluded.store_version""",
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
        SELECT {_MAIL_COLUMNS.replace("store_version", str(VERSION))} FROM added WHERE true
        ORDER BY ordinality {_ON_MAIL_CONFLICT}""",
    ),
    "heads": (_HEAD_TYPES, _PUT_HEADS + _set_from(f"{_HEAD}, {_LISTING}", "excluded")),
    "journal": (
        "id text, position bigint, data bytea",
        f"""INSERT INTO greenroom_rows (id, position, data, store_version)
        SELECT id, position, data, {VERSION} FROM journal""",
    ),
    "notified": ("actor text", ""),
}
_WRITE_TYPES = "actor text, worker text, epoch bigint, number bigint, releases bool"


def _columns(declared: str) -> list[list[str]]:
    return [column.split() for column in f"write int, {declared}".split(",")]


# SQLite takes a statement for each clause. One for each row would be as quick, were it not that each lets go
# of the interpreter's lock, and then has to get it back from a busy event loop.

_MOST_ROWS = 256
_SQLITE_FENCE = """
    SELECT write FROM writes LEFT JOIN greenroom_durable_actors AS old ON old.actor = writes.actor
    WHERE (old.holder, old.epoch, old.commits) IS NOT (worker, writes.epoch, number - 1)
"""
_SQLITE_ACTIONS = {clause: [action.replace("ORDER BY ordinality", "")] for clause, (_, action) in _CLAUSES.items()} | {
    "writes": [
        """UPDATE greenroom_durable_actors SET commits = commits + 1, crashed = false
        WHERE actor IN (SELECT actor FROM writes)"""
    ],
    "released": ["UPDATE greenroom_durable_actors SET holder = NULL WHERE actor IN (SELECT actor FROM released)"],
    "wholes": [
        "DELETE FROM greenroom_durable_states WHERE actor IN (SELECT actor FROM wholes) AND position > 0"
    ],
    "replaced": ["DELETE FROM greenroom_actors WHERE key IN (SELECT key FROM replaced)"],
    "removed": [
        """DELETE FROM greenroom_durable_mail WHERE number IN (
            SELECT old.number FROM removed AS new CROSS JOIN greenroom_durable_mail AS old
            ON (old.actor, old.name, old.letter) = (new.actor, new.name, coalesce(new.letter, old.letter)))"""
    ],
    "moved": [
        """UPDATE greenroom_durable_mail AS old SET letter = new.letter, due = new.due, data = new.data
        FROM moved AS new WHERE (old.actor, old.name, old.letter) = (new.actor, new.name, new.if_letter)"""
    ],
    # In two, since SQLite rewrites the index of a column that is set even to the same value.
    "heads": [
        _PUT_HEADS + _set_from(_HEAD, "excluded"),
        f"""{_PUT_HEADS} {_set_from(_LISTING, "excluded")}
        WHERE {_set_from(_LISTING, "excluded").replace("=", "IS NOT")}""",
    ],
    "notified": [f"{_HOLDERS} AND actor IN (SELECT actor FROM notified)"],
}


def write_to_sqlite(connection: sqlite3.Connection, writes: list[Write]) -> list[Holders | None]:
    holders: Holders = {}
    results: list[Holders | None] = [holders] * len(writes)
    for batch in _without_clashes(writes):
        fenced = _claims([each for each in batch if each[1].epoch is not None])
        refused = {id for [id] in _apply(connection, "writes", _SQLITE_FENCE, fenced)}
        for id, write in batch:
            if id in refused:
                is_applied = connection.execute(_APPLIED.replace("$", "?"), write[1:5]).fetchone()
                results[id] = holders if is_applied else None
            elif write.epoch is None and write.number and not _admit(connection, write):
                results[id] = None
                refused.add(id)
        rows = _rows([each for each in batch if each[0] not in refused])
        rows["writes"] = [row for row in fenced if row[0] not in refused]
        rows["released"] = [row for row in rows["writes"] if row[-1]]
        for clause in sorted(rows, key="notified".__ne__):  # which is to see the holders before any release
            for action in _SQLITE_ACTIONS[clause]:
                holders.update(_apply(connection, clause, action, rows[clause]))
    return results


def _apply(connection: sqlite3.Connection, clause: str, action: str, rows: list[tuple[Any, ...]]) -> list[Any]:
    """Rows of NULL fill each statement up to a power of two, so that there are few to prepare."""
    found = []
    for start in range(0, len(rows), _MOST_ROWS):
        some = rows[start : start + _MOST_ROWS]
        count = 1 << (len(some) - 1).bit_length()
        values = [*chain.from_iterable(some), *[None] * (len(some[0]) * (count - len(some)))]
        found += connection.execute(_with_values(clause, action, count), values)
    return found


@cache
def _with_values(clause: str, action: str, count: int) -> str:
    names = [name for name, _ in _columns(_CLAUSES[clause][0] if clause in _CLAUSES else _WRITE_TYPES)]
    rows = ", ".join([f"({', '.join('?' * len(names))})"] * count)
    return f"WITH {clause} ({', '.join(names)}) AS (SELECT * FROM (VALUES {rows}) WHERE column1 >= 0) {action}"


def _admit(connection: sqlite3.Connection, write: Write) -> bool:
    statement = f"INSERT INTO greenroom_admissions VALUES (?, ?) {_ON_ADMISSION_CONFLICT}"
    return bool(connection.execute(statement, (write.address, write.number)).rowcount)


# PostgreSQL takes a batch in one statement, which has only the clauses that the batch needs.

# `coalesce` keeps the planner off the index of holders. The update locks the address's row, so a takeover
# comes wholly before this or wholly after.
_FENCE = """
    WITH writes AS (
        SELECT * FROM unnest($1::int[], $2::text[], $3::text[], $4::bigint[], $5::bigint[], $6::bool[])
        AS new (write, actor, worker, epoch, number, releases)
    ), fenced AS (
        UPDATE greenroom_durable_actors AS old
        SET commits = new.number, crashed = false, holder = CASE WHEN NOT releases THEN holder END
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
    holders: Holders = {}
    results: list[Holders | None] = [None] * len(writes)
    for batch in _without_clashes(writes):
        rows = _rows(batch)
        clauses = tuple(filter(rows.get, _CLAUSES))
        columns: list[Sequence[Any]] = []
        for table in _claims(batch), *map(rows.__getitem__, clauses):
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
    text, used = _FENCE.format(admission=_ADMISSION * admits, is_admitted=is_admitted), 6
    for clause in clauses:
        declared, action = _CLAUSES[clause]
        columns = _columns(declared)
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

"""A durable actor's commit, as each database writes a batch of them.

A commit is applied if its epoch is the latest and its number is new. One that was applied already, by a try
whose reply was lost, is accepted and not applied again: its mail may have been handled since.
"""

import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from greenroom.runtime.durable._internal import Mail, MailChange

from ._upgrades import VERSION


class ActorWrite(NamedTuple):
    """With no `epoch`, it only changes mail, and is not fenced."""

    mail: Sequence[MailChange]
    actor: str = ""
    epoch: int | None = None
    number: int = 0
    letter: str = ""
    sender: str | None = None
    parts: Mapping[str, bytes] = {}
    state: tuple[int, bytes] | None = None
    replaces: str | None = None
    """The key in `greenroom_actors` from which the state came."""

    @property
    def size(self) -> int:
        mail = sum(len(change.mail.data) for change in self.mail if change.mail)
        return mail + sum(map(len, self.parts.values())) + len(self.state[1] if self.state else b"")


_MAIL_COLUMNS = "actor, name, letter, due, started, sender, data, type, written, store_version"
# Mail that comes twice keeps its place, and stays half handled if it is.
_ON_MAIL_CONFLICT = """
    ON CONFLICT (actor, name) DO UPDATE SET letter = excluded.letter, due = excluded.due,
        data = excluded.data, started = excluded.started, sender = excluded.sender,
        store_version = excluded.store_version
    WHERE excluded.due <> 0
"""
_ON_PART_CONFLICT = """
    ON CONFLICT (actor, letter, part) DO UPDATE
    SET data = excluded.data, written = excluded.written, store_version = excluded.store_version
"""
_ON_STATE_CONFLICT = """
    ON CONFLICT (actor, position) DO UPDATE SET data = excluded.data, store_version = excluded.store_version
"""
PUT_MAIL = f"""
    INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, {VERSION}) {_ON_MAIL_CONFLICT}
"""


def mail_row(mail: Mail) -> tuple[Any, ...]:
    return (*mail, mail.actor.partition(".")[0], time.time())


def write_to_sqlite(connection: sqlite3.Connection, write: ActorWrite) -> bool:
    run, actor = connection.execute, write.actor
    if write.epoch is not None:
        fence = "SELECT commits FROM greenroom_durable_actors WHERE actor = ? AND epoch = ?"
        found = run(fence, (actor, write.epoch)).fetchone()
        if found is None or found[0] >= write.number:
            return found is not None
        run("UPDATE greenroom_durable_actors SET commits = ? WHERE actor = ?", (write.number, actor))
    connection.executemany(
        f"INSERT INTO greenroom_durable_records VALUES (?, ?, ?, ?, ?, ?, {VERSION}) {_ON_PART_CONFLICT}",
        [(actor, write.letter, *part, write.sender, time.time()) for part in write.parts.items()],
    )
    if write.state:
        position, data = write.state
        run("DELETE FROM greenroom_durable_states WHERE actor = ? AND position > ?", (actor, position))
        add = f"INSERT INTO greenroom_durable_states VALUES (?, ?, ?, {VERSION}) {_ON_STATE_CONFLICT}"
        run(add, (actor, position, data))
    if write.replaces is not None:
        run("DELETE FROM greenroom_actors WHERE key = ?", [write.replaces])
    for change in write.mail:
        if change.mail is None or change.if_letter:
            remove = "DELETE FROM greenroom_durable_mail WHERE actor = ? AND name = ?"
            if not run(
                f"{remove} AND letter = coalesce(?, letter)", (*change[:2], change.if_letter)
            ).rowcount:
                continue
        if change.mail:
            run(PUT_MAIL.replace("$", "?"), mail_row(change.mail))
    return True


# PostgreSQL takes a batch in one statement, which has only the clauses that the batch needs. Each clause
# reads rows of these columns. The first says which write a row belongs to.
_MAIL_TYPES = "actor text, name text, letter text, due float8, started bool, sender text, data bytea"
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
    "wholes": (
        "actor text",
        """DELETE FROM greenroom_durable_states
        WHERE actor = ANY(ARRAY(SELECT actor FROM wholes)) AND position > 0""",
    ),
    "replaced": ("key text", "DELETE FROM greenroom_actors WHERE key IN (SELECT key FROM replaced)"),
    "removed": (
        "actor text, name text, letter text",
        """DELETE FROM greenroom_durable_mail AS old USING removed AS new
        WHERE (old.actor, old.name) = (new.actor, new.name)
        AND old.letter = coalesce(new.letter, old.letter)""",
    ),
    "moved": (
        f"{_MAIL_TYPES}, if_letter text",
        """UPDATE greenroom_durable_mail AS old SET letter = new.letter, due = new.due, data = new.data
        FROM moved AS new WHERE (old.actor, old.name, old.letter) = (new.actor, new.name, new.if_letter)""",
    ),
    "added": (
        f"{_MAIL_TYPES}, type text, written float8",
        f"""INSERT INTO greenroom_durable_mail ({_MAIL_COLUMNS})
        SELECT {_MAIL_COLUMNS.replace("store_version", str(VERSION))} FROM added ORDER BY ordinality
        {_ON_MAIL_CONFLICT}""",
    ),
}
# The update locks the actor's row, so a claim comes wholly before this or wholly after.
_FENCE = """
    WITH writes AS (
        SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[])
        AS new (id, actor, epoch, number)
    ), fenced AS (
        UPDATE greenroom_durable_actors AS old SET commits = new.number FROM writes AS new
        WHERE old.actor = new.actor AND old.epoch = new.epoch AND old.commits < new.number RETURNING new.id
    ), accepted AS (SELECT id FROM fenced UNION ALL SELECT id FROM writes WHERE epoch IS NULL)
"""
_APPLIED = "SELECT 1 FROM greenroom_durable_actors WHERE actor = $1 AND epoch = $2 AND commits >= $3"

Fetch = Callable[..., Awaitable[Sequence[Sequence[Any]]]]


async def write_to_postgres(fetch: Fetch, writes: dict[str, ActorWrite]) -> set[str]:
    accepted: set[str] = set()
    for batch in _without_clashes(writes):
        rows: dict[str, list[tuple[Any, ...]]] = {}
        for id, write in batch.items():
            for clause, row in _rows(write):
                rows.setdefault(clause, []).append((id, *row))
        clauses = tuple(clause for clause in _CLAUSES if clause in rows)
        heads = [(id, write.actor, write.epoch, write.number) for id, write in batch.items()]
        columns = [
            column
            for table in (heads, *map(rows.__getitem__, clauses))
            for column in zip(*table, strict=True)
        ]
        accepted.update(id for [id] in await fetch(_statement(clauses), *columns))
    for id in writes.keys() - accepted:
        if await fetch(_APPLIED, writes[id].actor, writes[id].epoch, writes[id].number):
            accepted.add(id)
    return accepted


def _without_clashes(writes: dict[str, ActorWrite]) -> Iterator[dict[str, ActorWrite]]:
    """One statement can't change a row twice."""
    batch: dict[str, ActorWrite] = {}
    names: set[tuple[str, str]] = set()
    for id, write in writes.items():
        own = {change[:2] for change in write.mail}
        if not names.isdisjoint(own):
            yield batch
            batch, names = {}, set()
        batch[id] = write
        names |= own
    yield batch


def _rows(write: ActorWrite) -> Iterator[tuple[str, Sequence[Any]]]:
    for part in write.parts.items():
        yield "parts", (write.actor, write.letter, *part, write.sender, time.time())
    if write.state:
        yield "states", (write.actor, *write.state)
        if write.state[0] == 0:
            yield "wholes", [write.actor]
    if write.replaces is not None:
        yield "replaced", [write.replaces]
    for change in write.mail:
        if change.mail is None:
            yield "removed", (change.actor, change.name, change.if_letter)
        elif change.if_letter:
            yield "moved", (*change.mail, change.if_letter)
        else:
            yield "added", mail_row(change.mail)


@cache
def _statement(clauses: tuple[str, ...]) -> str:
    text, used = _FENCE, 4
    for clause in clauses:
        declared, action = _CLAUSES[clause]
        columns = [column.split() for column in f"id text, {declared}".split(", ")]
        arrays = ", ".join(f"${used + number}::{type}[]" for number, (_, type) in enumerate(columns, 1))
        used += len(columns)
        text += f""", {clause} AS (
            SELECT * FROM unnest({arrays}) WITH ORDINALITY AS new ({", ".join(name for name, _ in columns)})
            WHERE id IN (SELECT id FROM accepted)
        ), write_{clause} AS ({action})"""
    return f"{text} SELECT id FROM accepted"

"""What a holder reads of its addresses: lease, inbox, histories and state, for many in one query."""

from collections.abc import Iterable, Sequence
from functools import cache
from heapq import merge
from operator import attrgetter, itemgetter
from typing import Any

from greenroom.runtime.durable._internal import (
    AT_ONCE,
    CONVERSATION,
    MARKER,
    PAGE,
    Inbox,
    Look,
    Mail,
    Parts,
    id_at,
)

from ._actor_states import StoredState
from ._database import Database, Rows, Statement
from ._group_commit import Call

_LEASE, _MAIL, _PART, _STATE = range(4)  # what a row of the answer is
_NO_MAIL = Look(-10)
_UNTIL, _OWN = "CAST(wanted.until AS DOUBLE PRECISION)", "t.actor = wanted.actor"
_IS_NEW = "{}(wanted.known, '\n' || t.name || '\n') = 0"


class Reading(Call[Any]):
    """One look at an address, and what it has found. With no `look`, only the lease is read."""

    holder: str | None = None
    epoch = commits = -1
    has_unread_mail = False
    """Only the short query was run, and there is mail after all."""
    mail: tuple[Sequence[Any], ...] = ()
    states: Sequence[tuple[int, bytes, int]] = ()

    def __init__(self, address: str, look: Look | None, with_state: bool = False) -> None:
        Call.__init__(self)
        self.address, self.look, self.with_state = address, look, with_state
        self.histories: dict[str, Parts] = {}

    def inbox(self) -> Inbox:
        """Mail is in the order of its numbers, whatever its senders' clocks say. Timers go in by time."""
        if not self.mail:
            return Inbox([], self.histories, False)
        rows = page = sorted(self.mail, key=itemgetter(4, 9))
        if rows[0][4] <= AT_ONCE < rows[-1][4]:
            ready = [(row[10] if row[4] == AT_ONCE else row[4], row) for row in rows if row[4] <= AT_ONCE]
            timed = [(row[4], row) for row in rows[len(ready) :]]
            page = [row for _, row in merge(ready, timed, key=itemgetter(0))]
        return Inbox([Mail(*row[11:], *row[2:9]) for row in page[:PAGE]], self.histories, len(rows) >= PAGE)


def state_in(rows: Iterable[Sequence[Any]], address: str) -> tuple[StoredState, str | None]:
    """From each row's position, data and version. With its key in `greenroom_actors`, if it is from there.

    That is so for what release 0.1.0 saved locally, unless a cluster had a state of its own, and for
    what was saved later while the class was not durable.
    """
    rows = sorted(rows, key=itemgetter(0))
    if rows and rows[0][0] < 0:
        _, data, version = rows.pop(0)
        if version > 1 or not rows:
            return StoredState([data]), saved_key(address)
    return StoredState([data for _, data, _ in rows]), None


def saved_key(address: str) -> str | None:
    """Its key in `greenroom_actors`, if it could have one."""
    key = "\0" if address.startswith(CONVERSATION) else str(id_at(address))
    return None if "\0" in key else key


def statement(database: Database, batch: list[Reading], with_histories: bool = True) -> Statement:
    """A letter whose history is asked for has a row of its own, which has only that."""
    rows: list[tuple[str | None, ...]] = []
    is_short, dialect = True, (database.lookup.__func__, database.FIND)  # type: ignore[attr-defined]
    for number, reading in enumerate(batch):
        until, known, letters, expects_nothing = reading.look or _NO_MAIL
        key = saved_key(reading.address) or "" if reading.with_state else None
        rows.append((str(number), reading.address, repr(until), "\n".join(["", *known, ""]), key, None))
        if letters:
            rows += [(str(number), reading.address, None, None, None, letter) for letter in letters]
        is_short = is_short and expects_nothing and not (letters or reading.with_state)
    if is_short:
        return database.with_rows(
            "id, actor, until, known", [row[:4] for row in rows], _short_query(*dialect)
        )
    query = _query(*dialect, any(map(attrgetter("with_state"), batch)), with_histories)
    return database.with_rows("id, actor, until, known, key, letter", rows, query)


def results(batch: list[Reading], rows: Rows) -> list[None]:
    """Each reading is given what was found for it."""
    states: dict[Reading, list[tuple[int, bytes, int]]] = {}
    for row in rows:
        reading, kind = batch[int(row[1])], row[0]
        if kind == _LEASE:
            reading.holder, reading.epoch, reading.commits = row[2], row[9], int(row[10])
            reading.has_unread_mail = row[3] is not None
        elif kind == _MAIL:
            reading.mail += ((*row, reading.address),)
        elif kind == _PART:
            reading.histories.setdefault(row[3], {})[row[2]] = row[7]
        else:
            (found := states.setdefault(reading, [])).append((row[9], row[7], row[10]))
            reading.states = found
    return [None] * len(batch)


@cache
def _short_query(join: Any, find: str) -> str:
    """It gives the rows of leases, each with the letter of any mail."""
    first = f"""SELECT letter FROM greenroom_durable_mail AS t
        WHERE {_OWN} AND t.due <= {_UNTIL} AND {_IS_NEW.format(find)} ORDER BY t.due, t.number LIMIT 1"""
    return f"""SELECT {_LEASE}, wanted.id, holder, ({first}), NULL, NULL, NULL, NULL, NULL, epoch, last_commit
        FROM wanted {join(None, "greenroom_durable_actors", "found", _OWN)}"""


@cache
def _query(join: Any, find: str, with_state: bool, with_histories: bool) -> str:
    def lookup(table: str, where: str, order: str = "") -> str:
        return str(join(None, table, "found", where, order))

    fields = "found.name, found.letter, found.due, found.started, found.sender, found.data, found.type"
    # Timers have a page of their own, or a long queue would hide them.
    page = f"ORDER BY t.due, t.number LIMIT {PAGE}"
    mail = " UNION ALL ".join(
        f"""SELECT wanted.id, wanted.actor, {fields}, found.number, found.written FROM wanted
        {lookup("greenroom_durable_mail", f"{_OWN} AND {due} AND {_IS_NEW.format(find)}", page)}"""
        for due in (f"t.due <= 0 AND t.due <= {_UNTIL}", f"t.due > 0 AND t.due <= {_UNTIL}")
    )
    parts = lookup("greenroom_durable_records", "t.actor = asked.actor AND t.letter = asked.letter")
    query = f""", mail AS MATERIALIZED ({mail})
        SELECT {_MAIL}, id, name, letter, due, started, sender, data, type, number, written FROM mail
        UNION ALL SELECT {_LEASE}, wanted.id, holder, NULL, NULL, NULL, NULL, NULL, NULL, epoch, last_commit
        FROM wanted {lookup("greenroom_durable_actors", _OWN)} WHERE wanted.letter IS NULL
    """
    if with_histories:
        # A history may be long, and each piece of news for its letter names it. So does a pause's marker.
        query += f"""
            UNION ALL SELECT {_PART}, asked.id, part, found.letter, NULL, NULL, NULL, data, NULL, NULL, NULL
            FROM (
                SELECT id, actor, letter FROM mail WHERE name <> '{MARKER}'
                UNION SELECT id, actor, letter FROM wanted WHERE letter IS NOT NULL
            ) AS asked {parts}
        """
    # A row of `greenroom_actors` has the position -1.
    for table, position, where in [
        ("durable_states", "position", _OWN),
        ("actors", "-1", "t.key = wanted.key"),
    ] * with_state:
        query += f"""
            UNION ALL SELECT {_STATE}, wanted.id, NULL, NULL, NULL, NULL, NULL, data, NULL,
                {position}, store_version
            FROM wanted {lookup(f"greenroom_{table}", where)}
            WHERE wanted.key <> '' OR (wanted.key = '' AND {position} >= 0)
        """
    return query

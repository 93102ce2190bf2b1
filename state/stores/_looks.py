"""What a holder reads of its addresses: lease, inbox, histories and state, for many in one query."""

from collections.abc import Sequence
from functools import cache
from heapq import merge
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from greenroom.runtime.durable._internal import AT_ONCE, CONVERSATION, PAGE, Inbox, Look, Mail, Parts, id_at

from ._actor_states import StoredState
from ._database import Database, Rows, Statement

_LEASE, _MAIL, _PART, _STATE = range(4)  # what a row of the answer is
_NO_MAIL = "-10"


class Wanted(NamedTuple):
    address: str
    look: Look | None
    """With none, only the lease is read."""
    with_state: bool = False


class Found:
    __slots__ = ("commits", "epoch", "histories", "holder", "mail", "states")

    def __init__(self) -> None:
        self.holder: str | None = None
        self.epoch = self.commits = -1
        self.mail: list[Sequence[Any]] = []
        self.histories: dict[str, Parts] = {}
        self.states: list[tuple[int, bytes, int]] = []

    def inbox(self) -> Inbox:
        """Mail is in the order of its numbers, whatever its senders' clocks say. Timers go in by time."""
        if not self.mail:
            return Inbox([], self.histories, False)
        rows = sorted(self.mail, key=itemgetter(4, 9))
        ready = [(row[10] if row[4] == AT_ONCE else row[4], row) for row in rows if row[4] <= AT_ONCE]
        timed = [(row[4], row) for row in rows if row[4] > AT_ONCE]
        page = islice(merge(ready, timed, key=itemgetter(0)), PAGE)
        return Inbox([Mail(*row[11:], *row[2:9]) for _, row in page], self.histories, len(rows) >= PAGE)

    def state(self, address: str) -> tuple[StoredState, str | None]:
        """With its key in `greenroom_actors`, if it is from there.

        That is so for what release 0.1.0 saved locally, unless a cluster had a state of its own, and for
        what was saved later while the class was not durable.
        """
        rows = sorted(self.states)
        if rows and rows[0][0] < 0:
            _, data, version = rows.pop(0)
            if version > 1 or not rows:
                return StoredState([data]), saved_key(address)
        return StoredState([data for _, data, _ in rows]), None


def saved_key(address: str) -> str | None:
    """Its key in `greenroom_actors`, if it could have one."""
    key = "\0" if address.startswith(CONVERSATION) else str(id_at(address))
    return None if "\0" in key else key


def statement(database: Database, batch: list[Wanted]) -> Statement:
    """A letter whose history is asked for has a row of its own, which has only that."""
    rows: list[tuple[str | None, ...]] = []
    for number, (address, look, with_state) in enumerate(batch):
        known = "\n".join(["", *look.known, ""]) if look else ""
        until, key = repr(look.until) if look else _NO_MAIL, saved_key(address) or "" if with_state else None
        rows.append((str(number), address, until, known, key, None))
        if look and look.letters:
            rows += [(str(number), address, None, None, None, letter) for letter in look.letters]
    query = _query(database.lookup.__func__, database.FIND, any(each.with_state for each in batch))  # type: ignore[attr-defined]
    return database.with_rows("id, actor, until, known, key, letter", rows, query)


def results(batch: list[Wanted], rows: Rows) -> list[Found]:
    found = [Found() for _ in batch]
    for row in rows:
        each, kind = found[number := int(row[1])], row[0]
        if kind == _LEASE:
            each.holder, each.epoch, each.commits = row[2], row[9], int(row[10])
        elif kind == _MAIL:
            each.mail.append((*row, batch[number].address))
        elif kind == _PART:
            each.histories.setdefault(row[3], {})[row[2]] = row[7]
        else:
            each.states.append((row[9], row[7], row[10]))
    return found


@cache
def _query(join: Any, find: str, with_state: bool) -> str:
    def lookup(table: str, where: str, order: str = "") -> str:
        return str(join(None, table, "found", where, order))

    until, own = "CAST(wanted.until AS DOUBLE PRECISION)", "t.actor = wanted.actor"
    is_new = f"{find}(wanted.known, '\n' || t.name || '\n') = 0"
    fields = "found.name, found.letter, found.due, found.started, found.sender, found.data, found.type"
    # Timers have a page of their own, or a long queue would hide them.
    page = f"ORDER BY t.due, t.number LIMIT {PAGE}"
    mail = " UNION ALL ".join(
        f"""SELECT wanted.id, wanted.actor, {fields}, found.number, found.written FROM wanted
        {lookup("greenroom_durable_mail", f"{own} AND {due} AND {is_new}", page)}"""
        for due in (f"t.due <= 0 AND t.due <= {until}", f"t.due > 0 AND t.due <= {until}")
    )
    parts = lookup("greenroom_durable_records", "t.actor = asked.actor AND t.letter = asked.letter")
    query = f""", mail AS MATERIALIZED ({mail})
        SELECT {_MAIL}, id, name, letter, due, started, sender, data, type, number, written FROM mail
        UNION ALL SELECT {_LEASE}, wanted.id, holder, NULL, NULL, NULL, NULL, NULL, NULL, epoch, commits
        FROM wanted {lookup("greenroom_durable_actors", own)} WHERE wanted.letter IS NULL
        UNION ALL SELECT {_PART}, asked.id, part, found.letter, NULL, NULL, NULL, data, NULL, NULL, NULL
        FROM (
            SELECT id, actor, letter FROM mail
            UNION ALL SELECT id, actor, letter FROM wanted WHERE letter IS NOT NULL
        ) AS asked {parts}
    """
    # A row of `greenroom_actors` has the position -1.
    for table, position, where in [
        ("durable_states", "position", own),
        ("actors", "-1", "t.key = wanted.key"),
    ] * with_state:
        query += f"""
            UNION ALL SELECT {_STATE}, wanted.id, NULL, NULL, NULL, NULL, NULL, data, NULL,
                {position}, store_version
            FROM wanted {lookup(f"greenroom_{table}", where)}
            WHERE wanted.key <> '' OR (wanted.key = '' AND {position} >= 0)
        """
    return query

"""Finding actors by their labels and by where they stand, at a cost that does not grow with the store.

No status is stored, since it would have to be kept in step. It follows from what an actor has: the marker of
a pause, mail that is due, or a dead letter. Each of those has an index in order of address, and so has each
label. A search reads a page from the index of each of its conditions. The page that reaches furthest is from
the rarest condition, so those actors are looked up and tested against the rest.
"""

import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, get_args

from greenroom.runtime.durable._internal import (
    ASKING,
    DIVERGED,
    FAILED,
    MARKER,
    OWN,
    PAUSED,
    RETRYING,
    id_at,
    subject_token,
)

from ..journal._writer import checked_labels
from ._actor_views import ActorCount, ActorStatus, date_of
from ._database import Database
from ._labels import addresses_of, indexes, read_labels
from ._upgrades import VERSION

STATUSES: tuple[ActorStatus, ...] = get_args(ActorStatus)
STUCK: tuple[ActorStatus, ...] = "parked", "retrying", "dead"
_PAUSES: dict[str, ActorStatus] = {
    FAILED: "parked",
    DIVERGED: "parked",
    RETRYING: "retrying",
    PAUSED: "waiting",
    ASKING: "waiting",
}
_LARGEST_PAGE = 500
_LONG_BACKLOG = 5_000

_MAIL, _RECORDS = "greenroom_durable_mail", "greenroom_durable_records"
_DEAD = f"{_RECORDS} WHERE part = 'dead'"
# The limit keeps the planner from walking through all mail for the sake of its order.
_DUE = f"""(
    SELECT actor, due, written FROM {_MAIL} WHERE type = {{}} AND due <= {{}} AND name NOT LIKE '{OWN}%'
    LIMIT {2**62}
) AS due"""
# These are as many as the workers have room for, however long the backlog is.
_HELD_WITH_MAIL = f"""(
    SELECT actor FROM greenroom_durable_actors AS held WHERE holder > ''
    AND (SELECT true FROM {_MAIL} AS t WHERE t.actor = held.actor LIMIT 1) LIMIT {2**62}
) AS held"""
# Only the index of labels has this order. Asked for `field = ... ORDER BY actor`, PostgreSQL may walk through
# the primary key instead, which reads every label to find a rare one.
_BY_LABEL = """greenroom_labels WHERE value IS NOT NULL
    AND (field, value, actor) > ({0}, {1}, $1) AND (field, value, actor) < ({0}, {1}, $2)"""
_PAGE_BY_LABEL = "SELECT actor FROM {} ORDER BY field, value, actor LIMIT $3"
# One step down the index for each type, where DISTINCT would read all of it.
_TYPES_WITH_MAIL = f"""
    WITH RECURSIVE types (type) AS (
        SELECT (SELECT type FROM {_MAIL} WHERE type > '$' AND due IS NOT NULL ORDER BY type LIMIT 1)
        UNION ALL SELECT (
            SELECT type FROM {_MAIL} AS t WHERE t.type > types.type AND due IS NOT NULL ORDER BY type LIMIT 1
        ) FROM types WHERE type IS NOT NULL
    ) SELECT type FROM types WHERE type NOT LIKE '{PAUSED}%'
"""


@dataclass(frozen=True, slots=True)
class Search:
    type: str | None
    labels: Mapping[str, str]
    statuses: tuple[ActorStatus, ...]
    """With none, any will do."""

    @classmethod
    def of(
        cls, type: str | None, where: Mapping[str, object] | None, status: str | Iterable[str] | None
    ) -> "Search":
        given = [status] if isinstance(status, str) else list(status or ())
        if unknown := [each for each in given if each not in (*STATUSES, "stuck")]:
            raise ValueError(
                f"A status is {', '.join(STATUSES)} or stuck, not {unknown[0]!r:.80}. "
                "For a field of the state, use where."
            )
        statuses = tuple(each for each in STATUSES if each in given or ("stuck" in given and each in STUCK))
        return cls(type, checked_labels(where), statuses)

    def among(self, rows: Iterable["ActorRow"]) -> "Found":
        """Those that match, each with the first of its statuses that was asked for."""
        found: Found = []
        for each in rows:
            statuses = [status for status in each.statuses if status in (self.statuses or STATUSES)]
            if statuses and self.labels.items() <= each.labels.items():
                found.append((each, statuses[0]))
        return found


class ActorRow(NamedTuple):
    """An actor, as far as its rows tell without being decoded."""

    address: str
    pause: str | None
    """The type of its marker."""
    next_mail: str | None
    """The name of the first that is due."""
    dead_letters: int
    worked: float | None
    is_held: bool
    mail: int
    schedules: int
    labels: dict[str, str]

    @property
    def statuses(self) -> list[ActorStatus]:
        """A dead letter holds nothing up, so its actor may be doing something else too."""
        found: list[ActorStatus] = []
        if self.pause:
            found.append(_PAUSES[self.pause])
        elif self.next_mail:
            found.append("running" if self.is_held else "queued")
        if self.dead_letters:
            found.append("dead")
        is_actor = self.worked is not None or self.mail or self.schedules
        return found or (["idle"] if is_actor else [])


Found = list[tuple[ActorRow, ActorStatus]]


class _Source(NamedTuple):
    """Rows that name actors. Each `{}` is one of the values."""

    rows: str
    values: Sequence[Any] = ()
    page: str = "SELECT DISTINCT actor FROM {} AND actor > $1 AND actor < $2 ORDER BY actor LIMIT $3"


async def matches(database: Database, search: Search, after: str, limit: int | None) -> AsyncIterator[Found]:
    """Pages of them in order of address."""
    first, last = addresses_of(search.type)
    after, conditions = max(first, after), await _conditions(database, search)
    size = min(limit or _LARGEST_PAGE, _LARGEST_PAGE)
    while limit != 0:
        pages = [await _page(database, sources, after, last, size) for sources in conditions]
        page = _rarest(pages, size)
        found = search.among(await actor_rows(database, page))[:limit]
        yield found
        if len(page) < size:
            return
        after, size = page[-1], min(size * 2, _LARGEST_PAGE)
        limit = limit and limit - len(found)


async def count(database: Database, search: Search) -> int:
    """The database tests those of the rarest condition, as `Search.among` would."""
    (first, last), conditions = addresses_of(search.type), await _conditions(database, search)
    rarest = conditions[0]
    if len(conditions) > 1:
        pages = [await _page(database, sources, first, last, _LARGEST_PAGE) for sources in conditions]
        rarest = conditions[pages.index(_rarest(pages, _LARGEST_PAGE))]
    if not rarest:
        return 0
    source, values = _union(rarest, first, last, 2**62)
    tests = [_has_status(database, search.statuses or STATUSES, await database.version())]
    for label in search.labels.items():
        values += label
        tests.append(_has("greenroom_labels", f"field = ${len(values) - 1} AND value = ${len(values)}"))
    clock = f"(SELECT CAST(${len(values) + 1} AS DOUBLE PRECISION) AS now) AS clock"
    query = f"SELECT count(*) FROM ({source}) AS wanted CROSS JOIN {clock} WHERE {' AND '.join(tests)}"
    return int((await database.fetch(query, *values, time.time()))[0][0])


def _has_status(database: Database, statuses: Sequence[ActorStatus], version: int) -> str:
    """`ActorRow.statuses` as a test of the row `wanted`."""
    is_current, marker, theirs = version == VERSION, f"name = '{MARKER}'", f"name NOT LIKE '{OWN}%'"
    is_due, is_dead = _has(_MAIL, f"due <= clock.now AND {theirs}"), _has(_RECORDS, "part = 'dead'")
    is_paused = _has(_MAIL, marker)
    is_held = _is_held(database, "wanted.actor") if is_current else "false"
    has_worked = _has("greenroom_durable_actors", "worked IS NOT NULL") if is_current else "true"
    tests: list[tuple[ActorStatus, str]] = [
        ("idle", f"NOT ({is_paused} OR {is_due} OR {is_dead}) AND ({has_worked} OR {_has(_MAIL, theirs)})"),
        *((status, _has(_MAIL, f"{marker} AND type = '{type}'")) for type, status in _PAUSES.items()),
        ("running", f"{is_due} AND NOT {is_paused} AND {is_held}"),
        ("queued", f"{is_due} AND NOT {is_paused} AND NOT {is_held}"),
        ("dead", is_dead),
    ]
    return f"({' OR '.join(test for status, test in tests if status in statuses)})"


def _has(table: str, where: str) -> str:
    """Not `EXISTS`, for which a planner may read the whole table."""
    return f"(SELECT true FROM {table} AS t WHERE t.actor = wanted.actor AND {where} LIMIT 1) IS NOT NULL"


def _rarest(pages: list[list[str]], size: int) -> list[str]:
    return min(pages, key=len) if any(len(each) < size for each in pages) else max(pages, key=itemgetter(-1))


async def _conditions(database: Database, search: Search) -> list[list[_Source]]:
    """An actor that matches is in a source of each."""
    await _require_indexed(database, search)
    conditions = [[_Source(_BY_LABEL, label, _PAGE_BY_LABEL)] for label in search.labels.items()]
    if search.statuses and "idle" not in search.statuses:
        sources = [_Source(_paused(type)) for type, status in _PAUSES.items() if status in search.statuses]
        sources += [_Source(_DEAD)] * ("dead" in search.statuses)
        if "queued" in search.statuses:
            sources += [
                await _with_due_mail(database, type) for type in await _types_with_mail(database, search.type)
            ]
        elif "running" in search.statuses and await database.version() == VERSION:
            sources.append(_Source(f"{_HELD_WITH_MAIL} WHERE true"))
        conditions.append(sources)
    return conditions or [[_Source("greenroom_durable_actors WHERE true"), _Source(f"{_MAIL} WHERE true")]]


async def _with_due_mail(database: Database, type: str) -> _Source:
    """Due mail has no index in order of address, so each page sorts all of it. If there is much of it, a walk
    through the mail is cheaper, and its pages together read that only once.
    """
    now = time.time()
    probe = f"SELECT count(*) FROM (SELECT 1 FROM {_MAIL} WHERE type = $1 AND due <= $2 LIMIT $3) AS due"
    if (await database.fetch(probe, type, now, _LONG_BACKLOG))[0][0] < _LONG_BACKLOG:
        return _Source(f"{_DUE} WHERE true", (type, now))
    # The sum keeps either database off the index of times.
    return _Source(f"{_MAIL} WHERE due + 0 <= {{}} AND name NOT LIKE '{OWN}%'", (now,))


def _paused(type: str) -> str:
    return f"{_MAIL} WHERE name = '{MARKER}' AND type = '{type}'"


async def _require_indexed(database: Database, search: Search) -> None:
    """Or a misspelt field would find nothing, and seem to say that nothing matches."""
    if search.labels:
        stored = await indexes(database)
        known = {f for type, index in stored.items() if search.type in (None, type) for f in index.fields}
        if unknown := sorted(search.labels.keys() - known):
            whose = (
                "No type of actor has" if search.type is None else f"The type {search.type!r} does not have"
            )
            raise ValueError(
                f"{whose} {unknown[0]!r} among its indexed fields: {', '.join(sorted(known)) or 'none'}"
            )


async def _types_with_mail(database: Database, type: str | None) -> list[str]:
    return (
        [subject_token(type)]
        if type is not None
        else [row[0] for row in await database.fetch(_TYPES_WITH_MAIL)]
    )


async def _page(database: Database, sources: list[_Source], after: str, last: str, size: int) -> list[str]:
    query, values = _union(sources, after, last, size)
    return [row[0] for row in await database.fetch(query, *values)] if sources else []


def _union(sources: list[_Source], after: str, last: str, size: int) -> tuple[str, list[Any]]:
    parts, values = [], [after, last, size]
    for rows, own, page in sources:
        rows = rows.format(*(f"${number}" for number, _ in enumerate(own, len(values) + 1)))
        parts.append(f"SELECT actor FROM ({page.format(rows)}) AS page")
        values += own
    return f"{' UNION '.join(parts)} ORDER BY actor LIMIT $3", values


async def actor_rows(database: Database, addresses: list[str]) -> list[ActorRow]:
    if not addresses:
        return []
    is_current, own = await database.version() == VERSION, "t.actor = wanted.actor"
    messages = f"SELECT count(*) FROM {_MAIL} AS t WHERE {own} AND name NOT LIKE '{OWN}%' AND name"
    query = f"""
        SELECT actor,
            (SELECT type FROM {_MAIL} AS t WHERE {own} AND name = '{MARKER}'),
            (SELECT name FROM {_MAIL} AS t WHERE {own} AND due <= $2 AND name NOT LIKE '{OWN}%'
                ORDER BY due, number LIMIT 1),
            (SELECT count(*) FROM {_RECORDS} AS t WHERE {own} AND part = 'dead'),
            (SELECT {"worked" if is_current else "0.0"} FROM greenroom_durable_actors AS t WHERE {own}),
            {_is_held(database, "wanted.actor") if is_current else "false"},
            ({messages} NOT LIKE '%:%'), ({messages} LIKE '%:%')
        FROM wanted
    """
    rows = await database.fetch(
        *database.with_rows("actor", [[each] for each in addresses], query), time.time()
    )
    labels = await read_labels(database, addresses)
    return sorted(ActorRow._make((*row, labels[row[0]])) for row in rows)


def _is_held(database: Database, address: str) -> str:
    holder = f"SELECT holder FROM greenroom_durable_actors AS t WHERE t.actor = {address}"
    return f"coalesce((SELECT expires > {database.NOW} FROM greenroom_workers WHERE id = ({holder})), false)"


async def counts(database: Database, statuses: Sequence[ActorStatus]) -> list[ActorCount]:
    """The database counts them, and reads nothing of an idle actor."""
    rows: list[tuple[ActorStatus, str, int, float]] = []
    type_of = f"substr(actor, 1, {database.FIND}(actor, '.') - 1)"
    sources = [(status, _paused(type)) for type, status in _PAUSES.items()]
    for status, source in [*sources, (STUCK[-1], f"{_DEAD} AND actor > '$'")]:
        if status in statuses:
            query = f"SELECT {type_of}, count(DISTINCT actor), min(written) FROM {source} GROUP BY 1"
            rows += [(status, *row) for row in await database.fetch(query)]  # type: ignore[misc]
    is_held = _is_held(database, "due.actor") if await database.version() == VERSION else "false"
    query = f"""
        SELECT {is_held}, count(DISTINCT actor), min(CASE WHEN due > 1 THEN due ELSE written END)
        FROM {_DUE.format("$1", "$2")}
        WHERE (SELECT true FROM {_MAIL} AS t WHERE t.actor = due.actor AND name = '{MARKER}') IS NULL
        GROUP BY 1
    """
    for type in await _types_with_mail(database, None) if {"running", "queued"} & set(statuses) else ():
        for held, *rest in await database.fetch(query, type, time.time()):
            rows.append(("running" if held else "queued", type, *rest))  # type: ignore[arg-type]
    totals: dict[tuple[str, ActorStatus], tuple[int, float]] = {}
    for status, type, number, since in rows:
        before = totals.get(key := (id_at(f"{type}.%").type, status), (0, since))
        totals[key] = before[0] + number, min(before[1], since)
    return [
        ActorCount(*key, n, date_of(since))
        for key, (n, since) in sorted(totals.items())
        if key[1] in statuses
    ]


async def candidates(database: Database, search: Search) -> AsyncIterator[list[str]]:
    """Pages of the addresses that match. With no labels, that includes those that never became actors."""
    if search.labels:
        async for found in matches(database, search, "", None):
            yield [each.address for each, _ in found]
        return
    (after, last), everyone = addresses_of(search.type), [_Source("greenroom_durable_actors WHERE true")]
    while page := await _page(database, everyone, after, last, _LARGEST_PAGE):
        yield page
        after = page[-1]

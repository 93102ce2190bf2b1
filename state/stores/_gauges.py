"""The gauges of each open store: what is due, what waits and what has failed, across all its workers.

They are read when the metrics are collected, on a connection of their own. So they cost nothing while nobody
collects, and they still report a worker whose event loop is stuck.
"""

import time
from collections.abc import Iterator
from urllib.parse import unquote

from greenroom.runtime._internal import Reading, find_metrics, gauge_sources, logger
from greenroom.runtime.durable._internal import ASKING, CONVERSATION, DEAD, PAUSED, RETRYING

from .._errors import StoreError
from .._inbox import WAKE
from ._database import Database

Series = tuple[str, str, str]
"""A gauge, the type of an actor or of a conversation's mail, and a status if the gauge has one."""

_watched: dict[Database, set[Series]] = {}
"""Each with the series that it has reported. One that has emptied goes on as 0, so that an alert ends."""


def watch(database: Database) -> None:
    _watched[database] = set()
    database.commits.labels = {"greenroom.store": database.name}
    find_metrics()  # which makes the gauges, also in a process that never commits


def unwatch(database: Database) -> None:
    _watched.pop(database, None)


def _query(database: Database) -> str:
    """Each part reads one range of an index, so an idle actor or a timer that is not due costs nothing."""
    mail, is_alive = "greenroom_durable_mail", f"expires > {database.NOW}"
    type_of_actor = f"substr(actor, 1, {database.FIND}(actor, '.') - 1)"
    # A half-handled message, and the mail that stands for a hosted run, are late only with no worker.
    is_under_way = f"""(due.started OR due.name = '{WAKE}') AND EXISTS (
        SELECT 1 FROM greenroom_workers WHERE {is_alive}
        AND id = (SELECT holder FROM greenroom_durable_actors AS held WHERE held.actor = due.actor))"""
    return f"""
        WITH RECURSIVE types (type) AS (
            SELECT min(type) FROM {mail} WHERE due IS NOT NULL
            UNION ALL SELECT (SELECT min(type) FROM {mail} AS t WHERE t.type > types.type AND due IS NOT NULL)
            FROM types WHERE types.type IS NOT NULL
        )
        SELECT 'workers', '', '', count(*), CAST(NULL AS DOUBLE PRECISION)
        FROM greenroom_workers WHERE types <> '' AND {is_alive}
        UNION ALL
        SELECT 'backlog', types.type, '', count(*),
            min(CASE WHEN due.due > due.written THEN due.due ELSE due.written END)
        FROM (SELECT type FROM types WHERE type NOT LIKE '{PAUSED}%') AS types
        {database.lookup(mail, "due", "t.type = types.type AND t.due <= $1", "ORDER BY t.due")}
        WHERE NOT ({is_under_way}) GROUP BY 2
        UNION ALL
        SELECT CASE WHEN type IN ('{PAUSED}', '{ASKING}', '{RETRYING}') THEN 'waits' ELSE 'dead_letters' END,
            {type_of_actor},
            CASE type WHEN '{PAUSED}' THEN 'waiting' WHEN '{ASKING}' THEN 'asking'
                WHEN '{RETRYING}' THEN 'retrying' ELSE 'parked' END,
            count(*), min(written)
        FROM {mail} WHERE type >= '{PAUSED}' AND type < '{PAUSED}~' AND due IS NOT NULL GROUP BY 1, 2, 3
        UNION ALL
        SELECT 'dead_letters', {type_of_actor}, 'dead', count(*), min(written)
        FROM greenroom_durable_records WHERE part = '{DEAD}' AND written > 0 GROUP BY 2
        UNION ALL
        SELECT CASE status WHEN 'failed' THEN 'dead_letters' ELSE 'waits' END, '{CONVERSATION}' || team,
            status, count(*), min(active)
        FROM greenroom_journals WHERE status IN ('waiting', 'retrying', 'failed') GROUP BY status, team
    """


def _read(database: Database, reported: set[Series]) -> Iterator[Reading]:
    now = time.time()
    try:
        rows = database.fetch_blocking(_query(database), now)
    except StoreError as error:
        logger.warning("The gauges of a store could not be read: %s", error)
        return
    found = {(gauge, type, status): (count, since) for gauge, type, status, count, since in rows}
    reported.update(found)
    for series in reported:
        (gauge, type, status), (count, since) = series, found.get(series, (0, now))
        labels = {"greenroom.store": database.name}
        if type.startswith(CONVERSATION):
            labels |= {"greenroom.kind": "conversation", "greenroom.type": type.removeprefix(CONVERSATION)}
        elif type:
            labels |= {"greenroom.kind": "actor", "greenroom.type": unquote(type)}
        if status:
            labels["greenroom.status"] = status
        yield Reading(f"greenroom.{gauge}", count, labels)
        if gauge in ("backlog", "waits"):
            yield Reading(f"greenroom.{gauge}.age", max(0.0, now - since), labels)


def _read_all() -> list[Reading]:
    """A store that this process has opened twice is read once."""
    distinct = {database.name: (database, reported) for database, reported in _watched.copy().items()}
    return [reading for each in distinct.values() for reading in _read(*each)]


gauge_sources.append(_read_all)

"""Labels that are written outside a commit: a conversation's, and those that a change of code calls for."""

import json
import time
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter

from greenroom.runtime._internal import logger
from greenroom.runtime.durable._internal import NO_VALUE, Index, Labels, derived_id, id_at, subject_token

from .._inbox import conversation_address
from ._actor_states import StoredState
from ._commits import ON_LABEL_CONFLICT
from ._database import Database, Statement
from ._upgrades import VERSION

_PAGE = 500
_ANCESTOR = "\x1e"  # no name of a user's starts so, since it is not printable

# A holder may commit between our read of a state and this write. It stamps the label if that has changed, so
# the label is replaced only if it has the stamp that it had before the state was read.
_RELABEL = f"""
    INSERT INTO greenroom_labels SELECT actor, field, value, CAST(stamp AS BIGINT) FROM wanted
    WHERE (SELECT true FROM greenroom_durable_actors AS t WHERE t.actor = wanted.actor) ORDER BY actor
    {ON_LABEL_CONFLICT} WHERE greenroom_labels.stamp = excluded.stamp
"""


def addresses_of(type: str | None) -> tuple[str, str]:
    """Those of a type's actors, or of all actors, lie strictly between these."""
    return ("$", "\x7f") if type is None else (f"{subject_token(type)}.", f"{subject_token(type)}/")


async def read_labels(database: Database, addresses: list[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {address: {} for address in addresses}
    for address, field, value, _ in await _stamped(database, addresses):
        if not field.startswith(_ANCESTOR):
            found[address][field] = value
    return found


async def _stamped(database: Database, addresses: list[str]) -> list[tuple[str, str, str, int]]:
    if not addresses or await database.version() < VERSION:
        return []
    labels = database.lookup("greenroom_labels", "found", "t.actor = wanted.actor")
    query = f"SELECT found.actor, field, value, stamp FROM wanted {labels}"
    return list(
        map(tuple, await database.fetch(*database.with_rows("actor", [[a] for a in addresses], query)))
    )


def conversation_labels(id: str, labels: Labels, owner: str | None) -> list[Statement]:
    """None removes a label. Nothing changes, and no row comes back, if it is gone or is not `owner`'s."""
    address = conversation_address(id)
    found = "FROM greenroom_journals WHERE id = $1 AND owner = COALESCE($2, owner)"
    put = f"INSERT INTO greenroom_labels SELECT $3, $4, $5, $6 {found} {ON_LABEL_CONFLICT}"
    remove = f"DELETE FROM greenroom_labels WHERE EXISTS (SELECT 1 {found}) AND actor = $3 AND field = $4"
    changes: list[Statement] = [
        (remove, id, owner, address, field)
        if value == NO_VALUE
        else (put, id, owner, address, field, value, time.time_ns())
        for field, value in sorted(labels.items())
    ]
    # An erasure deletes this row before the labels, so it waits for these, or they wait for it.
    lock: Statement = "UPDATE greenroom_journals SET turns = turns WHERE id = $1", id
    return [lock, *changes, (f"SELECT 1 {found}", id, owner)]


async def labels_for_fork(database: Database, parent: str, born: float) -> Labels:
    """Its parent's, and a hidden one for each ancestor, which finds it though the forks between have gone."""
    rows = await _stamped(database, [conversation_address(parent)])
    labels = {field: value for _, field, value, _ in rows}
    ancestors = [*(field for field in labels if field.startswith(_ANCESTOR)), _ancestor_field(parent, born)]
    return labels | dict.fromkeys(ancestors, str(len(ancestors)))


async def descendants_of(database: Database, id: str, born: float) -> list[str]:
    """Their ids, parents first."""
    if await database.version() < VERSION:
        return []
    query = "SELECT value, actor FROM greenroom_labels WHERE field = $1 AND value IS NOT NULL"
    rows = await database.fetch(query, _ancestor_field(id, born))
    return [address[1:] for _, address in sorted((int(depth), address) for depth, address in rows)]


def _ancestor_field(id: str, born: float) -> str:
    """An id may be deleted, and used again by a stranger."""
    return _ANCESTOR + derived_id(id, repr(born))


async def indexes(database: Database) -> dict[str, Index]:
    if await database.version() < VERSION:
        return {}
    rows = await database.fetch("SELECT type, indexed, code FROM greenroom_types WHERE indexed <> ''")
    return {type: Index(json.loads(fields), code) for type, fields, code in rows}


async def reindex(
    database: Database, type: str, index: Index, labels: Callable[[bytes], Labels] | None
) -> None:
    """The index is noted last, so that a search is refused until it would be complete."""
    first, last = addresses_of(type)
    page = (
        "SELECT actor FROM greenroom_durable_actors WHERE actor > $1 AND actor < $2 ORDER BY actor LIMIT $3"
    )
    after = first
    while labels and (addresses := [row[0] for row in await database.fetch(page, after, last, _PAGE)]):
        if rows := await _stale_labels(database, addresses, labels):
            await database.write(database.with_rows("actor, field, value, stamp", rows, _RELABEL))
        after = addresses[-1]
    dropped = set((await indexes(database)).get(type, Index()).fields) - set(index.fields)
    drop = "DELETE FROM greenroom_labels WHERE field = $1 AND actor > $2 AND actor < $3"
    note = "UPDATE greenroom_types SET indexed = $2, code = $3 WHERE type = $1"
    await database.write(
        *((drop, field, first, last) for field in dropped),
        (note, type, json.dumps(index.fields) if index.fields else "", index.code),
    )


async def _stale_labels(
    database: Database, addresses: list[str], labels: Callable[[bytes], Labels]
) -> list[tuple[str, ...]]:
    stored = {row[:2]: row[2:] for row in await _stamped(database, addresses)}
    query = """
        SELECT actor, data FROM greenroom_durable_states WHERE actor >= $1 AND actor <= $2
        ORDER BY actor, position
    """
    stale: list[tuple[str, ...]] = []
    for address, rows in groupby(await database.fetch(query, addresses[0], addresses[-1]), itemgetter(0)):
        try:
            today = labels(StoredState([data for _, data in rows]).data or b"")
        except Exception as error:  # its next message will fail in the same way, or go to other code
            logger.warning(
                "%s keeps its old labels, since its state does not load: %s", id_at(address), error
            )
            continue
        for field, value in today.items():
            old, stamp = stored.get((address, field), (None, 0))
            if value != old:
                stale.append((address, field, value, repr(stamp)))
    return stale

"""Deleting addresses with all that they hold, and taking them from their holders."""

import time
from collections.abc import Mapping
from itertools import accumulate

from greenroom.runtime import AgentId
from greenroom.runtime.durable._internal import (
    CONVERSATION,
    GONE,
    MARKER,
    OWN,
    PARKED,
    SIGNAL,
    Letter,
    Mail,
    Stored,
    address_of,
    id_at,
    new_id,
    reply_news,
)

from .._context import REMOTE_AGENT
from .._inbox import WAKE
from ._commits import put_mail_if
from ._database import Database, Statement
from ._looks import saved_key
from ._upgrades import VERSION

_DOOMED = "SELECT actor FROM greenroom_durable_actors WHERE holder = $1"
_JOURNALS = f"SELECT substr(actor, 2) FROM ({_DOOMED}) AS doomed WHERE actor LIKE '{CONVERSATION}%'"
_LOG = [
    f"greenroom_{table} WHERE actor IN ({_DOOMED})"
    for table in ("durable_states", "durable_records", "labels")
]
_INBOX = f"greenroom_durable_mail WHERE actor IN ({_DOOMED})"
_LAST = "DELETE FROM greenroom_durable_actors WHERE holder = $1 RETURNING actor, worked"
_OF_CONVERSATIONS = [
    f"greenroom_admissions WHERE actor IN ({_DOOMED})",
    f"greenroom_rows WHERE id IN ({_JOURNALS})",
    f"greenroom_journals WHERE id IN ({_JOURNALS})",
]
# A post locks this row, so it comes wholly before the look for mail or wholly after the delete.
_AWAIT_POSTS = """
    INSERT INTO greenroom_admissions SELECT actor, 0 FROM wanted WHERE true ORDER BY actor
    ON CONFLICT (actor) DO UPDATE SET admitted = greenroom_admissions.admitted
"""
_HAS_NO_MAIL = f"""AND NOT EXISTS (
    SELECT 1 FROM greenroom_durable_mail AS mail
    WHERE mail.actor = greenroom_durable_actors.actor AND name <> '{WAKE}')"""
_TELL_WAITER = put_mail_if(
    "$11 IN ({0}) AND $1 NOT IN ({0})".format("SELECT actor FROM greenroom_durable_actors WHERE holder = $10")
)
_SENT = [
    f"greenroom_durable_mail WHERE sender IN ({_DOOMED})",
    f"greenroom_durable_records WHERE part = 'blob' AND sender IN ({_DOOMED})",
    f"""greenroom_durable_records WHERE (actor, letter) IN (
        SELECT actor, letter FROM greenroom_durable_records WHERE part = 'dead' AND sender IN ({_DOOMED}))""",
]
# A dead letter's retry sends its unfinished requests again, whose handlers must find their finished steps.
# No record says which message led to it. But a failure passes up through its callers at once, so time does.
SERVES_A_RETRY = """({0}.sender IS NOT NULL AND EXISTS (
    SELECT 1 FROM greenroom_durable_records AS dead
    WHERE dead.part = 'dead' AND dead.written BETWEEN {0}.written - 600 AND {0}.written + 600
    AND (dead.actor = {0}.sender OR {0}.part LIKE 'failed/%')))"""


async def erase(
    database: Database, epochs: Mapping[str, int | None], *, sent: bool, unless_mail: bool = False
) -> list[str]:
    """Gives the addresses that were still in their epochs. One with none is taken from whoever holds it.

    They are first marked with a holder that no worker is, which is the fence for the deletes that follow.
    """
    mark, statements = new_id(), []
    awaited = [letter for address in epochs for letter in await _awaited_at(database, address)]
    for address in (address for address, epoch in epochs.items() if epoch is None):
        statements += seizure(address, mark)
    if fenced := [(address, str(epoch)) for address, epoch in epochs.items() if epoch is not None]:
        found = database.lookup("greenroom_durable_actors", "found", "t.actor = wanted.actor")
        claim = f"""
            UPDATE greenroom_durable_actors SET holder = $3
            WHERE actor IN (SELECT found.actor FROM wanted {found})
            AND (actor, CAST(epoch AS TEXT)) IN (SELECT actor, epoch FROM wanted)
            {_HAS_NO_MAIL * unless_mail}
        """
        if unless_mail:
            statements.append(database.with_rows("actor", [each[:1] for each in fenced], _AWAIT_POSTS))
        statements.append((*database.with_rows("actor, epoch", fenced, claim), mark))
    has_journals = any(address.startswith(CONVERSATION) for address in epochs)
    statements += [
        (f"DELETE FROM {rows}", mark)
        for rows in _OF_CONVERSATIONS * has_journals + [*_LOG, _INBOX] + _SENT * sent
    ]
    for address in epochs:
        if (key := saved_key(address)) is not None:
            statements.append(
                (f"DELETE FROM greenroom_actors WHERE key = $2 AND $3 IN ({_DOOMED})", mark, key, address)
            )
    # A handler that waits for a reply holds no task, and so would never look for it.
    for letter in awaited:
        if mail := reply_news(letter, now := time.time(), GONE).mail:
            statements.append((_TELL_WAITER, *mail, now, mark, letter.to))
    addresses = [row[0] for row in await database.write(*statements, (_LAST, mark))]
    ids = [address[1:] for address in addresses if address.startswith(CONVERSATION)]
    if ids and (remote := await _remote_agents_of(database, ids)):
        await erase(database, dict.fromkeys(remote), sent=False)
    await database.scrub()
    return addresses


async def _remote_agents_of(database: Database, ids: list[str]) -> list[str]:
    """The addresses of the actors that hold the remote turns of conversations which have just been erased.

    A key is a conversation's id, a slash, and the agent's place in its team. An id may hold a slash too.
    """
    types = await database.fetch(f"SELECT type FROM greenroom_types WHERE type LIKE '{REMOTE_AGENT}%'")
    starts = [address_of(AgentId(type, f"{id}/")) for [type] in types for id in ids]
    if not starts:
        return []
    within = "t.actor > wanted.start AND t.actor < wanted.start || '\x7f'"
    query = f"SELECT found.actor FROM wanted {database.lookup('greenroom_durable_actors', 'found', within)}"
    found = []
    for [address] in await database.fetch(*database.with_rows("start", [[each] for each in starts], query)):
        *parts, name = (actor := id_at(address)).key.split("/")
        owners = [[each] for each in accumulate(parts, "{}/{}".format)]
        others = "SELECT 1 FROM greenroom_journals WHERE id IN (SELECT id FROM wanted)"
        if actor.type == REMOTE_AGENT + name and not await database.fetch(
            *database.with_rows("id", owners, others)
        ):
            found.append(address)
    return found


async def erase_if_finished(database: Database, addresses: list[str], cutoff: float) -> list[str]:
    """Gives those that were actors. Mail that comes meanwhile stays, and finds its actor new."""
    mark, own = new_id(), "t.actor = greenroom_durable_actors.actor"
    is_kept_signal = f"name LIKE '{SIGNAL}%' AND due = {PARKED!r}"
    # An address's epochs start at the time at which it was first held, in microseconds.
    claim = f"""
        UPDATE greenroom_durable_actors SET holder = $2 WHERE actor IN (SELECT actor FROM wanted)
        AND NOT EXISTS (SELECT 1 FROM greenroom_workers WHERE id = holder AND expires > {database.NOW})
        AND coalesce(worked, epoch / 1e6) <= $3
        AND NOT EXISTS (SELECT 1 FROM greenroom_durable_mail AS t WHERE {own} AND NOT ({is_kept_signal}))
        AND NOT EXISTS (
            SELECT 1 FROM greenroom_durable_records AS t WHERE {own} AND (part = 'dead' OR EXISTS (
                SELECT 1 FROM greenroom_durable_mail AS caller
                WHERE caller.actor = t.sender AND (caller.name = '{MARKER}' OR caller.started))
            OR {SERVES_A_RETRY.format("t")}))
    """
    if not addresses:
        return []
    erased = await database.write(
        (*database.with_rows("actor", [[each] for each in addresses], claim), mark, cutoff),
        *((f"DELETE FROM {rows}", mark) for rows in [*_LOG, f"{_INBOX} AND {is_kept_signal}"]),
        (_LAST, mark),
    )
    if erased:
        await database.scrub()
    return [address for address, worked in erased if worked is not None]


async def _awaited_at(database: Database, address: str) -> list[Letter]:
    """The letters in an actor's inbox whose replies are to go to other inboxes."""
    if address.startswith(CONVERSATION) or await database.version() < VERSION:
        return []
    query = f"""
        SELECT actor, name, letter, due, started, sender, data, type FROM greenroom_durable_mail
        WHERE actor = $1 AND name NOT LIKE '{OWN}%'
    """
    letters = (Stored.load(Mail._make(row)).letter for row in await database.fetch(query, address))
    return [each for each in letters if each.waiter and each.is_detached]


def seizure(address: str, holder: str | None) -> list[Statement]:
    """End an address's lease, and have its worker notice."""
    warn = """
        UPDATE greenroom_workers SET doubts = doubts + 1
        WHERE id = (SELECT holder FROM greenroom_durable_actors WHERE actor = $1)
    """
    take = f"""
        INSERT INTO greenroom_durable_actors (actor, epoch, last_commit, store_version, holder)
        VALUES ($1, 0, 0, {VERSION}, $2)
        ON CONFLICT (actor) DO UPDATE
        SET epoch = greenroom_durable_actors.epoch + 1, holder = $2, crashed = true
    """
    return [(warn, address), (take, address, holder)]

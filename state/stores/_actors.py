"""Seeing and mending the durable actors of a store, with no runtime and none of their code."""

import time
from datetime import timedelta
from secrets import token_hex
from typing import Any, Literal

from greenroom.runtime import AgentId
from greenroom.runtime._internal import unpack_to_show, without_classes
from greenroom.runtime.durable._internal import (
    DEAD,
    SCHEDULE,
    MessageHistory,
    Receipt,
    Stored,
    address_of,
    id_at,
    load_dead,
    subject_token,
    waiting,
)

from .._errors import StoreError
from ..steps._handler import read_steps
from ..steps._log import Entry
from ._actor_views import (
    ActorSummary,
    RecordedMessage,
    RecordedStep,
    StoredActor,
    StoredDeadLetter,
    StoredSchedule,
    WaitingMessage,
    date_of,
    error_of,
    id_of,
    stored_dead_letter,
    stored_value,
)
from ._commits import PUT_MAIL
from ._database import Database
from ._erasing import erase
from ._storage import DatabaseStorage

_ALL = 2**62
_TABLES = "actors", "mail"
_PAGE = (
    "SELECT DISTINCT actor FROM greenroom_durable_{} WHERE actor > $1 AND actor < $2 ORDER BY actor LIMIT $3"
)
_LIST = f"""
    SELECT actor,
        (SELECT count(*) FROM greenroom_durable_mail AS mail
            WHERE mail.actor = page.actor AND name NOT LIKE '%:%'),
        (SELECT count(*) FROM greenroom_durable_mail AS mail
            WHERE mail.actor = page.actor AND name LIKE '%:%'),
        (SELECT count(*) FROM greenroom_durable_records AS records
            WHERE records.actor = page.actor AND part = 'dead')
    FROM (
        {" UNION ".join(f"SELECT actor FROM ({_PAGE.format(table)}) AS {table}" for table in _TABLES)}
    ) AS page ORDER BY actor LIMIT $3
"""
_RECORDS = """
    SELECT letter, part, data, written FROM greenroom_durable_records WHERE actor = $1 AND letter IN (
        SELECT letter FROM greenroom_durable_records WHERE actor = $1 AND part <> 'blob'
        GROUP BY letter ORDER BY max(written) DESC LIMIT $2)
    ORDER BY written, part
"""


class StoredActors:
    """A store's `actors`. Reading takes no lock, and sees what is committed."""

    def __init__(self, database: Database, storage: DatabaseStorage) -> None:
        self._database, self._storage = database, storage

    async def summaries(
        self, *, type: str | None = None, after: AgentId | None = None, limit: int | None = None
    ) -> list[ActorSummary]:
        """Those that have had a message or have one waiting. `after` is a page's last id."""
        await self._require_current()
        first, last = (
            ("$", "\x7f") if type is None else (f"{subject_token(type)}.", f"{subject_token(type)}/")
        )
        first = max(first, address_of(after)) if after else first
        rows = await self._database.fetch(_LIST, first, last, _ALL if limit is None else limit)
        return [ActorSummary(id_at(actor), *counts) for actor, *counts in rows]

    async def read(self, id: AgentId, *, limit: int = 100) -> StoredActor:
        """One actor, with at most `limit` of each kind of record. An id that was never used has none."""
        await self._require_current()
        address, records = address_of(id), dict[str, dict[str, bytes]]()
        written: dict[str, float] = {}
        for letter, part, data, at in await self._database.fetch(_RECORDS, address, limit):
            records.setdefault(letter, {})[part], written[letter] = data, at
        state = await self._storage.state(address)
        mail = map(Stored.load, await self._storage.mail(address, limit, timers=False))
        timers = map(Stored.load, await self._storage.mail(address, limit, timers=True))
        return StoredActor(
            id,
            None if state is None else unpack_to_show(state),
            [_waiting(each) for each in mail],
            [_schedule(each) for each in timers],
            [_message(letter, MessageHistory(parts), written[letter]) for letter, parts in records.items()],
            await self.dead_letters(id, limit=limit),
        )

    async def dead_letters(self, id: AgentId | None = None, *, limit: int = 1_000) -> list[StoredDeadLetter]:
        """The latest of one actor or of all, oldest first."""
        await self._require_current()
        found = await self._storage.dead_letters(limit, address_of(id) if id else None)
        return [stored_dead_letter(*load_dead(letter, data), at) for letter, at, data in found]

    async def retry(self, dead_letter: StoredDeadLetter) -> bool:
        """Make it mail again, with its finished steps on record. False if it is no longer a dead letter."""
        await self._require_current()
        key = address_of(dead_letter.recipient), dead_letter.id, DEAD
        if (data := (await self._storage.read([key])).get(key)) is None:
            return False
        letter = load_dead(dead_letter.id, data)[0]._replace(attempt=token_hex(16), reply_to=None, chain=())
        mail = waiting(letter).mail
        assert mail is not None
        remove = "DELETE FROM greenroom_durable_records WHERE actor = $1 AND letter = $2 AND part = $3"
        await self._database.write((PUT_MAIL, *mail, time.time()), (remove, *key))
        return True

    async def delete(self, id: AgentId, *, sent: bool = False) -> None:
        """Delete an actor's state, mail, schedules and records now. A handler that is running can't commit.

        With `sent`, the mail, schedules and dead letters that it has sent to others go too.
        """
        await erase(self._database, {address_of(id): None}, sent=sent)

    async def _require_current(self) -> None:
        if await self._database.version() < 2:
            raise StoreError(
                "The store is as an older release left it. Its first write by this one upgrades it."
            )


def _waiting(stored: Stored) -> WaitingMessage:
    letter = stored.letter
    return WaitingMessage(
        letter.id, stored_value(letter.body), id_of(letter.sender), bool(stored.mail.started)
    )


def _schedule(stored: Stored) -> StoredSchedule:
    name = stored.mail.name.removeprefix(SCHEDULE) if stored.mail.name.startswith(SCHEDULE) else None
    _, every, cron, timezone = stored.when or (None, None, None, None)
    period = None if every is None else timedelta(seconds=every)
    return StoredSchedule(
        name, stored_value(stored.letter.body), date_of(stored.mail.due), period, cron, timezone
    )


def _message(letter: str, history: MessageHistory, written: float) -> RecordedMessage:
    receipt = next(history.receipts, Receipt(b""))
    status: Literal["handled", "failed", "cancelled", "unfinished"] = "unfinished"
    reply, error = None, error_of(receipt.outcome) if receipt.is_failure else None
    if receipt.outcome and not receipt.is_failure:
        status, reply = "handled", stored_value(receipt.outcome)
    elif history.receipt and receipt.type_name is not None:  # its reply could not be stored
        status = "handled"
    elif receipt.outcome:
        status = "failed" if error else "cancelled"
    steps = list(map(_step, read_steps(letter, history)[0].entries.values()))
    sender, at = id_of(receipt.sender), date_of(written)
    return RecordedMessage(
        letter, receipt.message_id, receipt.type_name, sender, at, status, reply, error, steps
    )


def _step(entry: Entry) -> RecordedStep:
    what, outcome = (entry.kind, entry.name, entry.input, entry.effect_key), entry.outcome
    if outcome is None:
        return RecordedStep(*what, "unfinished" if entry.in_doubt else "failed", None)
    if "error" in outcome:
        return RecordedStep(*what, "failed", outcome["error"]["text"])
    value: Any = outcome["value"]
    if entry.kind == "message" and value is not None:
        value = stored_value(value)
    elif entry.kind == "step" and isinstance(value, dict):
        value = (
            without_classes(value["data"])
            if "data" in value
            else value.get("plain", value.get("typed", value))
        )
    return RecordedStep(*what, "done", value)

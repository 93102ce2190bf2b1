"""Seeing and mending the durable actors of a store, with no runtime and none of their code."""

import time
from datetime import timedelta
from operator import attrgetter
from secrets import token_hex
from typing import Any, Literal

from greenroom.runtime import AgentId
from greenroom.runtime._internal import unpack_to_show, without_classes
from greenroom.runtime.durable._internal import (
    ASKING,
    DEAD,
    FAILED,
    GIVEN_UP,
    MARKER,
    OWN,
    SCHEDULE,
    Marker,
    MessageHistory,
    Receipt,
    Stored,
    address_of,
    encode_error,
    id_at,
    load_dead,
    news,
    status_part,
    subject_token,
    waiting,
)

from .._errors import Cancelled, NotWaitingError, StoreError
from ..journal._answers import ask_of
from ..steps._handler import read_steps
from ..steps._log import Entry
from ..steps._news import OF_PEOPLE
from ._actor_views import (
    ActorSummary,
    RecordedMessage,
    RecordedStep,
    StoredActor,
    StoredAsk,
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
            WHERE mail.actor = page.actor AND name NOT LIKE '%:%' AND name NOT LIKE '{OWN}%'),
        (SELECT count(*) FROM greenroom_durable_mail AS mail
            WHERE mail.actor = page.actor AND name LIKE '%:%' AND name NOT LIKE '{OWN}%'),
        (SELECT count(*) FROM greenroom_durable_records AS records
            WHERE records.actor = page.actor AND part = 'dead')
        + (SELECT count(*) FROM greenroom_durable_mail AS mail
            WHERE mail.actor = page.actor AND name = '{MARKER}' AND type LIKE '{FAILED}%')
    FROM (
        {" UNION ".join(f"SELECT actor FROM ({_PAGE.format(table)}) AS {table}" for table in _TABLES)}
    ) AS page ORDER BY actor LIMIT $3
"""
_REMOVE = "DELETE FROM greenroom_durable_records WHERE actor = $1 AND letter = $2 AND part = $3"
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
        state, marker = await self._storage.state(address), await self._marker(address)
        mail = map(Stored.load, await self._storage.mail(address, limit, timers=False))
        timers = map(Stored.load, await self._storage.mail(address, limit, timers=True))
        return StoredActor(
            id,
            None if state is None else unpack_to_show(state),
            [_waiting(each, marker) for each in mail],
            [_schedule(each) for each in timers],
            [
                _message(letter, MessageHistory(parts), written[letter])
                for letter, parts in records.items()
                if "taken" not in parts
            ],
            await self.dead_letters(id, limit=limit),
            [each.ask for each in _asks_of(marker)] if marker else [],
        )

    async def dead_letters(self, id: AgentId | None = None, *, limit: int = 1_000) -> list[StoredDeadLetter]:
        """The latest of one actor or of all, oldest first."""
        await self._require_current()
        found = await self._storage.dead_letters(limit, address_of(id) if id else None)
        dead = [stored_dead_letter(*load_dead(letter, data), at) for letter, at, data in found]
        for marker in await self._markers(id, FAILED, FAILED + "~", limit):
            if marker.pause.error:
                dead.append(
                    stored_dead_letter(marker.letter, marker.pause.error, marker.since, is_parked=True)
                )
        return sorted(dead, key=attrgetter("at"))[-limit:]

    async def asks(self, id: AgentId | None = None, *, limit: int = 1_000) -> list[StoredAsk]:
        """What one actor or all of them wait for a person to answer, oldest first."""
        markers = await self._markers(id, ASKING, ASKING, limit)
        return [each for marker in markers for each in _asks_of(marker) if each.ask.kind in OF_PEOPLE]

    async def give_up(self, id: AgentId) -> None:
        """End the message that an actor is parked on, or waits in. The state stays as of its last wait."""
        if (marker := await self._marker(address_of(id))) is None:
            raise NotWaitingError(f"{id} is neither parked nor waiting")
        outcome = marker.pause.error or encode_error(Cancelled("The message was given up"))
        await self._tell(marker, GIVEN_UP, outcome)

    async def _marker(self, address: str) -> Marker | None:
        mail = await self._storage.named(address, MARKER)
        return mail and Marker.load(mail)

    async def _markers(self, id: AgentId | None, first_type: str, last_type: str, limit: int) -> list[Marker]:
        if id is None:
            return list(map(Marker.load, await self._storage.markers(first_type, last_type, limit)))
        return [marker] if (marker := await self._marker(address_of(id))) else []

    async def _tell(self, marker: Marker, part: str, data: bytes = b"") -> None:
        letter = marker.letter
        mail = news(letter.to, letter.id, part, data).mail
        assert mail is not None
        # The old error goes at once, or whoever attaches to the call next would take it for the outcome.
        await self._database.write(
            (PUT_MAIL, *mail, time.time()), (_REMOVE, letter.to, letter.id, status_part(letter))
        )

    async def retry(self, dead_letter: StoredDeadLetter) -> bool:
        """Make it mail again, with its finished steps on record. False if it is no longer a dead letter."""
        await self._require_current()
        key = address_of(dead_letter.recipient), dead_letter.id, DEAD
        if (
            (marker := await self._marker(key[0]))
            and marker.pause.error
            and marker.letter.id == dead_letter.id
        ):
            await self._tell(marker, f"retry/{token_hex(16)}")
            return True
        if (data := (await self._storage.read([key])).get(key)) is None:
            return False
        letter = load_dead(dead_letter.id, data)[0]._replace(
            attempt=token_hex(16), reply_to=None, chain=(), waiter=None
        )
        mail = waiting(letter).mail
        assert mail is not None
        await self._database.write((PUT_MAIL, *mail, time.time()), (_REMOVE, *key))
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


def _asks_of(marker: Marker) -> list[StoredAsk]:
    id, asks = marker.letter.recipient, unpack_to_show(marker.pause.asks) if marker.pause.asks else ()
    return [StoredAsk(id, ask_of(ask), date_of(marker.since)) for ask in asks]


def _waiting(stored: Stored, marker: Marker | None) -> WaitingMessage:
    letter, is_paused = stored.letter, marker is not None and marker.name == stored.mail.name
    return WaitingMessage(
        letter.id, stored_value(letter.body), id_of(letter.sender), is_paused or bool(stored.mail.started)
    )


def _schedule(stored: Stored) -> StoredSchedule:
    name = stored.mail.name.removeprefix(SCHEDULE) if stored.mail.name.startswith(SCHEDULE) else None
    every, cron, timezone = stored.when[1:4] if stored.when else (None, None, None)
    period = None if every is None else timedelta(seconds=every)
    return StoredSchedule(
        name,
        stored_value(stored.letter.body),
        date_of(stored.when.due if stored.when else stored.mail.due),
        period,
        cron,
        timezone,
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

"""An actor's records, read as the timeline of its messages and as the reason why it stands where it does."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from greenroom.runtime._internal import load_error, unpack_to_show, without_classes
from greenroom.runtime.durable._internal import (
    DAMAGE,
    DAMAGED,
    MARKER,
    NO_VALUE,
    Letter,
    Mail,
    Marker,
    MessageHistory,
    Pause,
    Receipt,
    Stored,
    decode_error,
    id_at,
    load_dead,
)

from ..journal._answers import ask_of
from ..steps._ask import Approval, Ask
from ..steps._log import Entry, Record, StepLog
from ._actor_search import ActorRow, Found, Search, actor_rows
from ._actor_views import (
    ActorStatus,
    ActorSummary,
    RecordedMessage,
    RecordedStep,
    RecordedWait,
    date_of,
    error_of,
    id_of,
    stored_value,
)
from ._database import Database
from ._storage import MAIL_FIELDS

_READS_AGAIN = 3  # at most, since a busy actor may always be on its next message by then
_LATEST = """
    SELECT letter, part, data, written FROM greenroom_durable_records WHERE actor = $1 AND letter IN (
        SELECT letter FROM greenroom_durable_records WHERE actor = $1 AND part <> 'blob'
        GROUP BY letter HAVING min(CASE WHEN part = 'taken' THEN 0 ELSE 1 END) = 1
        ORDER BY max(written) DESC LIMIT $2)
    ORDER BY written, part
"""
_HOW_MANY = """
    SELECT count(DISTINCT letter) FROM greenroom_durable_records
    WHERE actor = $1 AND part NOT IN ('blob', 'taken')
"""
_LAST_DEAD = """
    SELECT actor, letter, data, written FROM (SELECT actor AS address FROM wanted) AS each_one
    JOIN greenroom_durable_records ON actor = address AND part = 'dead' AND letter = (
        SELECT letter FROM greenroom_durable_records AS t WHERE t.actor = address AND t.part = 'dead'
        ORDER BY t.written + 0 DESC LIMIT 1)
"""
_HELD_BACK = """
    SELECT actor, name, what FROM greenroom_shares
    WHERE granted IS NULL AND worker IS NOT NULL AND actor IN (SELECT actor FROM wanted)
"""


async def timeline(database: Database, address: str, limit: int) -> tuple[list[RecordedMessage], int]:
    """Its latest messages, and how many earlier ones are on record."""
    parts: dict[str, dict[str, bytes]] = {}
    times: dict[str, dict[str, float]] = {}
    for letter, part, data, written in await database.fetch(_LATEST, address, limit):
        parts.setdefault(letter, {})[part], times.setdefault(letter, {})[part] = data, written
    messages = [_message_or_damage(letter, parts[letter], times[letter]) for letter in parts]
    total = (await database.fetch(_HOW_MANY, address))[0][0] if len(messages) == limit else 0
    return sorted(messages, key=lambda each: each.at), max(total - len(messages), 0)


def _message_or_damage(letter: str, parts: dict[str, bytes], times: Mapping[str, float]) -> RecordedMessage:
    try:
        return _message(letter, MessageHistory(parts), times)
    except DAMAGE:
        return replace(_message(letter, MessageHistory(), {"": min(times.values())}), error=error_of(DAMAGED))


def _message(letter: str, history: MessageHistory, times: Mapping[str, float]) -> RecordedMessage:
    receipt = next(history.receipts, Receipt(b""))
    status: Literal["handled", "failed", "cancelled", "unfinished"] = "unfinished"
    reply, error = None, error_of(receipt.outcome) if receipt.is_failure else None
    if receipt.outcome and not receipt.is_failure:
        status, reply = "handled", stored_value(receipt.outcome)
    elif history.receipt and receipt.type_name is not None:  # its reply could not be stored
        status = "handled"
    elif receipt.outcome:
        status = "failed" if error else "cancelled"
    log, records = _steps_as_they_ended(letter, history)
    written = [times[part] for part in sorted(times) if part.startswith(f"step/{letter}/")]
    of_step: dict[str, list[tuple[Record, float]]] = {}
    for record, at in zip(records, written, strict=True):
        key = log.asks.get(record["id"], {}).get("key") if record["kind"] == "answer" else record.get("key")
        of_step.setdefault(key or "", []).append((record, at))
    return RecordedMessage(
        letter,
        receipt.message_id,
        receipt.type_name,
        id_of(receipt.sender),
        date_of(max(times.values())),
        status,
        reply,
        error,
        [_step(entry, of_step[entry.key], is_open=status == "unfinished") for entry in log.entries.values()],
        next((each.method for each in history.receipts if each.method), None),
        date_of(min(times.values())),
    )


def _steps_as_they_ended(letter: str, history: MessageHistory) -> tuple[StepLog, list[Record]]:
    """A failure that ends a handler is taken back, for its next try. Until that comes, it is the news."""
    log, records = StepLog(), list(map(unpack_to_show, history.steps(letter)))
    latest = {record.get("key"): record for record in records}
    for record in records:
        if not (record["kind"] == "retry" and latest[record["key"]] is record):
            log.absorb(record)
    return log, records


def _step(entry: Entry, records: Sequence[tuple[Record, float]], *, is_open: bool) -> RecordedStep:
    at = {(record["kind"], record.get("id")): date_of(written) for record, written in records}
    waits = [
        RecordedWait(ask_of(ask), at["ask", ask["id"]], at.get(("answer", ask["id"])), *_answer(ask))
        for ask in entry.asks.values()
    ]
    status: Literal["done", "failed", "cancelled", "waiting", "unfinished"] = "failed"
    outcome, result, error = entry.outcome, None, None
    if entry.cancel or (outcome and "cancelled" in outcome):
        status = "cancelled"
    elif outcome and "error" in outcome:
        result, error = outcome["error"]["text"], load_error(outcome["error"])
    elif outcome:
        status, result = "done", _result(entry.kind, outcome["value"])
    elif is_open and any(each.ended is None for each in waits):
        status = "waiting"
    elif entry.in_doubt or waits:
        status = "unfinished"
    started, ended = date_of(records[0][1]), date_of(records[-1][1]) if entry.ending else None
    return RecordedStep(
        entry.kind, entry.name, entry.input, entry.effect_key, status, result, error, started, ended, waits
    )


def _answer(ask: Record) -> tuple[Any, bool]:
    if "answer" not in ask or "expired" in ask or ask["ask"] == "reply":  # a reply is its step's result
        return None, "expired" in ask
    return Approval.from_record(ask) if ask["ask"] == "approval" else ask["answer"], False


def _result(kind: str, value: Any) -> Any:
    if kind == "message" and value is not None:
        return stored_value(value)
    if kind == "step" and isinstance(value, dict):
        return (
            without_classes(value["data"])
            if "data" in value
            else value.get("plain", value.get("typed", value))
        )
    return value


def marker_to_show(mail: Mail) -> Marker:
    """One that is damaged has that for its error, so that it hides no other actor from a listing."""
    try:
        marker = Marker.load(mail)
        list(map(ask_of, asks_of(marker)))
    except DAMAGE:
        return Marker(
            Pause(error=DAMAGED), Letter(mail.letter, mail.address, b"?" + mail.data), "", time.time()
        )
    return marker


def asks_of(marker: Marker) -> list[Record]:
    return list(unpack_to_show(marker.pause.asks)) if marker.pause.asks else []


async def summarize(database: Database, found: Found, search: Search) -> list[ActorSummary]:
    """One that has moved on since it was found is read again, and left out if it no longer matches."""
    summaries = await _summaries(database, found)
    for _ in range(_READS_AGAIN):
        moved = [
            address for address, each in summaries.items() if not (each.message or each.status == "idle")
        ]
        again = await _summaries(database, search.among(await actor_rows(database, moved)))
        for address in set(moved) - again.keys():
            del summaries[address]
        summaries |= again
    return list(summaries.values())


async def _summaries(database: Database, found: Found) -> dict[str, ActorSummary]:
    """A page takes four queries at most. A status whose cause has gone meanwhile gets no message."""

    async def fetch(columns: str, wanted: Sequence[Sequence[str]], query: str) -> Sequence[Sequence[Any]]:
        return await database.fetch(*database.with_rows(columns, wanted, query)) if wanted else []

    summaries = {each.address: _bare(each, status) for each, status in found}
    heads = [
        (each.address, MARKER if each.pause else each.next_mail or "")
        for each, status in found
        if status not in ("dead", "idle")
    ]
    mail = database.lookup(
        "greenroom_durable_mail", "found", "t.actor = wanted.actor AND t.name = wanted.name"
    )
    query = f"SELECT written, found.{MAIL_FIELDS.replace(' ', ' found.')} FROM wanted {mail}"
    pauses = {each.address: each.pause for each, _ in found}
    for written, *row in await fetch("actor, name", heads, query):
        if pauses[(head := Mail._make(row)).address] in (None, head.type):
            summaries[head.address] = _with_mail(summaries[head.address], head, written)
    dead = [(each.address,) for each, status in found if status == "dead"]
    for address, id, data, written in await fetch("actor", dead, _LAST_DEAD):
        summaries[address] = _about(summaries[address], written, *load_dead(address, id, data))

    begun = [
        (address, each.message)
        for address, each in summaries.items()
        if each.message and each.status not in ("waiting", "queued")
    ]
    where = "t.actor = wanted.actor AND t.letter = wanted.letter AND t.part > 'step/' AND t.part < 'step0'"
    steps = database.lookup("greenroom_durable_records", "found", where)
    query = f"SELECT found.actor, part, data FROM wanted {steps}"
    histories: dict[str, MessageHistory] = {}
    for address, part, data in await fetch("actor, letter", begun, query):
        histories.setdefault(address, MessageHistory()).parts[part] = data
    for address, history in histories.items():
        with suppress(*DAMAGE):  # its timeline says so
            step = _step_in_question(summaries[address], history)
            summaries[address] = replace(summaries[address], step=step)
    running = [(each.address,) for each, status in found if status == "running"]
    for address, limit, step in await fetch("actor", running, _HELD_BACK):
        summaries[address] = replace(summaries[address], limit=limit, step=step)
    return summaries


def _bare(row: ActorRow, status: ActorStatus) -> ActorSummary:
    dead_letters = row.dead_letters + (row.statuses[0] == "parked")
    fields = {name: None if value == NO_VALUE else value for name, value in sorted(row.labels.items())}
    since = date_of(row.worked) if row.worked else None
    return ActorSummary(id_at(row.address), row.mail, row.schedules, dead_letters, status, since, fields)


def _with_mail(summary: ActorSummary, mail: Mail, written: float) -> ActorSummary:
    if mail.name != MARKER:
        return _about(summary, mail.due if mail.due > 1 else written, Stored.load(mail).letter, None)
    pause, letter, _, since = marker = marker_to_show(mail)
    waiting: list[Ask] = list(map(ask_of, asks_of(marker)))
    until = date_of(pause.until) if pause.until and pause.until > 1 else None
    return replace(
        _about(summary, since, letter, pause.error or pause.retrying), waiting=waiting, until=until
    )


def _about(summary: ActorSummary, since: float, letter: Letter, error: bytes | None) -> ActorSummary:
    title = stored_value(letter.body).title if letter.verb == "handle" else letter.verb
    failure = decode_error(error) if error else None
    return replace(summary, since=date_of(since), message=letter.id, title=title, error=failure)


def _step_in_question(summary: ActorSummary, history: MessageHistory) -> str | None:
    """The one that raised the message's error, or else the latest that has begun and not ended."""
    entries = list(_steps_as_they_ended(summary.message or "", history)[0].entries.values())[::-1]
    cause = summary.error
    while cause:
        for entry in entries:
            if (entry.outcome or {}).get("error", {}).get("text") == str(cause):
                return entry.name
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__  # type: ignore[assignment]
    return next((entry.name for entry in entries if entry.in_doubt and not entry.cancel), None)

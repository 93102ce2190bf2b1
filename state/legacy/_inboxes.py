"""Release 0.2.0 kept a hosted conversation's inbox in the state of an actor. The upgrade makes it mail."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from greenroom.runtime import SerializationError, unpack
from greenroom.runtime._internal import pack_plain
from greenroom.runtime.durable._internal import AT_ONCE, id_at

from .._inbox import Hosting, Item, conversation_address, wake_mail

Statements = Generator[tuple[Any, ...], Any, None]
"""Yields each statement with its values, and is sent its rows."""

_HOSTED = "actor >= 'hosted%2E' AND actor < 'hosted%2F'"
_PUT_MAIL = """
    INSERT INTO greenroom_durable_mail
        (actor, name, letter, due, started, sender, data, type, written, store_version)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 0, 3) ON CONFLICT DO NOTHING
"""


def move_inboxes(state_of: Callable[[Sequence[bytes]], bytes | None]) -> Statements:
    """`state_of` puts an actor's rows together."""
    for [actor] in (yield (f"SELECT actor FROM greenroom_durable_states WHERE {_HOSTED} AND position = 0",)):
        id = id_at(actor).key
        rows = yield ("SELECT data FROM greenroom_durable_states WHERE actor = $1 ORDER BY position", actor)
        labels = yield ("SELECT label FROM greenroom_journals WHERE id = $1", id)
        try:
            inbox = unpack(state_of([bytes(data) for [data] in rows]) or b"")
            items = [Item(**{**item, "is_awaited": False}, born=inbox["born"]) for item in inbox["items"]]
        except (SerializationError, KeyError, TypeError):
            continue  # it is a user's own actor, whose type happens to begin so
        timers = yield ("SELECT min(due) FROM greenroom_durable_mail WHERE actor = $1", actor)
        for [label] in labels:
            mail = [item.as_mail(id, label, None).mail for item in items]
            if timers[0][0] is not None or not inbox["is_resting"]:
                mail.append(wake_mail(id, label, AT_ONCE).mail)
            for each in filter(None, mail):
                yield (_PUT_MAIL, *each)
            put_state = "INSERT INTO greenroom_durable_states VALUES ($1, 0, $2, 3) ON CONFLICT DO NOTHING"
            yield (put_state, conversation_address(id), pack_plain(list(Hosting(inbox["published"]))))
        for table in "actors", "states", "records", "mail":
            yield (f"DELETE FROM greenroom_durable_{table} WHERE actor = $1", actor)

"""The `indexed` fields of actors. Each is a label, which is text that the store can find an actor by.

A label is committed with the state that it comes from. That is not enough when the code changes: a field that
is newly indexed has no labels yet, and a worker with older code goes on committing without them. So the store
notes which code wrote all the labels of a type. Other code makes them afresh from the stored states as it
starts, and once more when the last worker that differs from it has gone.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from .._errors import SerializationError
from .._ids import AgentId
from ..serialization._values import unpack_to_show
from ._letters import subject_token

if TYPE_CHECKING:
    from ._engine import Engine

Labels = Mapping[str, str]

NO_VALUE = "\x1f"
"""The label of None. No text has it, since it is not printable."""

_LONGEST = 200  # bytes. PostgreSQL has to fit a label and its address in one entry of an index


class Index(NamedTuple):
    """What the store has for a type."""

    fields: Sequence[str] = ()
    code: str = ""
    """The signature of the code that wrote all its labels. Empty while workers differ."""


def label_of(value: object, field: str) -> str:
    """Equal values have one label, and it is what a person would type for them."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str | UUID | AgentId):
        text = str(value)
    elif value is None:
        return NO_VALUE
    elif isinstance(value, bool):
        return str(value).lower()
    elif isinstance(value, int | float | Decimal):
        text = _plain_number(Decimal(repr(float(value)) if isinstance(value, float) else value))
    elif isinstance(value, date | time):
        text = (value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value).isoformat()
    else:
        raise SerializationError(
            f"The indexed field {field!r} must hold text, a number, a date, an id, an enum or None, "
            f"not a {type(value).__name__}"
        )
    if text.isprintable() and len(text.encode()) <= _LONGEST:
        return text
    # It is longer than any text that is kept whole, and so equals none of those.
    start = "".join(each if each.isprintable() else " " for each in text[:_LONGEST])
    start = start.encode().ljust(_LONGEST)[:_LONGEST].decode(errors="ignore")
    return f"{start}…{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:32]}"


def _plain_number(number: Decimal) -> str:
    if not number.is_finite() or abs(number.adjusted()) > _LONGEST:
        return str(number)
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def indexed_fields(cls: object) -> tuple[str, ...]:
    """A `RoutedAgent` may use the name for something of its own."""
    fields = getattr(cls, "indexed", ())
    return fields if type(fields) is tuple and all(type(each) is str for each in fields) else ()


def labels_of(fields: Sequence[str], values: Callable[[str], object]) -> Labels:
    return {field: label_of(values(field), field) for field in fields}


def signature_of(engine: Engine, name: str) -> str:
    """What two workers must share for their labels to agree. An upgrade may change a field's value."""
    cls = kind.agent_class if (kind := engine.actors.types.get(name)) else None
    return repr((indexed_fields(cls), getattr(cls, "version", 1))) if indexed_fields(cls) else ""


async def keep_index(engine: Engine, name: str, stored: Index) -> None:
    """Bring the labels of a type into line with this worker's class."""
    cls, code = engine.actors.types[name].agent_class, signature_of(engine, name)
    if not (fields := indexed_fields(cls)) and not stored.fields:
        return
    if await engine.worker.has_peer(subject_token(name), unlike=code):
        index = Index([*stored.fields, *(each for each in fields if each not in stored.fields)])
        stale = index.fields[len(stored.fields) :]
    else:
        index, stale = Index(list(fields), code), fields if code != stored.code else ()
    if index != stored:
        await engine.storage.reindex(name, index, partial(_stored_labels, cls, stale) if stale else None)


def _stored_labels(cls: Any, fields: Sequence[str], state: bytes) -> Labels:
    values = getattr(cls, "_stored_fields", unpack_to_show)(state)
    return labels_of(fields, values.get)

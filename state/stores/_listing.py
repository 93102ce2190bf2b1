"""Finding conversations, from indexes."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ..journal._head import Status

# Version 1 has no such columns, and readers do not add them.
_VERSION_1 = """(
    SELECT *, '' AS owner, CAST(NULL AS TEXT) AS parent, updated AS active,
        substr(label, length(rtrim(label, replace(label, ':', ''))) + 1) AS team
    FROM greenroom_journals
) AS journals"""


@dataclass(frozen=True, slots=True)
class ConversationSummary:
    id: str
    label: str
    status: Status
    turns: int
    updated: datetime
    owner: str | None = None
    parent: str | None = None
    """For a fork, the conversation that it came from."""
    cursor: str = field(default="", repr=False, compare=False)
    """Pass the last one as `after`, for the next page."""


def listing_query(
    filters: dict[str, str | None], newest: bool, after: str, limit: int | None, is_upgraded: bool
) -> tuple[str, list[Any]]:
    values: list[Any] = [value for value in filters.values() if value is not None]
    names = [name for name, value in filters.items() if value is not None]
    conditions = [f"{name} = ${number}" for number, name in enumerate(names, 1)]
    if after and newest:
        active, _, id = after.partition(" ")
        try:
            values += [float(active), id]
        except ValueError:
            raise ValueError(f"after is the cursor of an earlier page, not {after!r:.80}") from None
        conditions.append(f"(active, id) < (${len(values) - 1}, ${len(values)})")
    elif after:
        values.append(after)
        conditions.append(f"id > ${len(values)}")
    query = f"""
        SELECT id, label, status, turns, updated, owner, parent, active
        FROM {"greenroom_journals" if is_upgraded else _VERSION_1} WHERE {" AND ".join(conditions) or "true"}
        ORDER BY {"active DESC, id DESC" if newest else "id"} LIMIT {2**62 if limit is None else int(limit)}
    """
    return query, values

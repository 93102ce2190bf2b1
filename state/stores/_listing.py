"""Finding conversations, from indexes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .._inbox import conversation_address
from ..journal._head import Status
from ..steps._ask import Ask
from ._upgrades import IS_ASKING, VERSION

# Version 1 has no such columns, and readers do not add them.
_VERSION_1 = """(
    SELECT *, '' AS owner, CAST(NULL AS TEXT) AS parent, updated AS active, NULL AS overview,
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
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    waiting: list[Ask] = field(default_factory=list, hash=False)
    """Its open asks, if its status is `waiting`."""
    reason: str | None = None
    """Why one that is waiting, retrying or failed has stopped."""
    cursor: str = field(default="", repr=False, compare=False)
    """Pass the last one as `after`, for the next page."""


def listing_query(
    filters: dict[str, str | None],
    labels: Mapping[str, str],
    asking: bool,
    newest: bool,
    after: str,
    limit: int | None,
    version: int,
) -> tuple[str, list[Any]]:
    values: list[Any] = [value for value in filters.values() if value is not None]
    names = [name for name, value in filters.items() if value is not None]
    conditions = [f"{name} = ${number}" for number, name in enumerate(names, 1)]
    if asking:
        conditions.append(IS_ASKING if version == VERSION else "status = 'waiting'")
    source, order = "greenroom_journals" if version > 1 else _VERSION_1, "id"
    for label in labels.items():
        values += label
        has = f"field = ${len(values) - 1} AND value = ${len(values)}"
        if order == "id":  # the first label's index is in order of id, and leads
            source = f"greenroom_labels AS found CROSS JOIN {source}"
            conditions.append(f"{has} AND actor > '#' AND actor < '$' AND id = substr(actor, 2)")
            order = "actor"
        else:
            conditions.append(
                f"(SELECT true FROM greenroom_labels AS t WHERE t.actor = found.actor AND {has})"
            )
    if after and newest:
        active, _, id = after.partition(" ")
        try:
            values += [float(active), id]
        except ValueError:
            raise ValueError(f"after is the cursor of an earlier page, not {after!r:.80}") from None
        conditions.append(f"(active, id) < (${len(values) - 1}, ${len(values)})")
    elif after:
        values.append(conversation_address(after) if labels else after)
        conditions.append(f"{order} > ${len(values)}")
    query = f"""
        SELECT id, label, status, turns, updated, owner, parent, active,
            CASE WHEN status IN ('waiting', 'retrying', 'failed') THEN overview END
        FROM {source} WHERE {" AND ".join(conditions) or "true"}
        ORDER BY {"active DESC, id DESC" if newest else order} LIMIT {2**62 if limit is None else int(limit)}
    """
    return query, values

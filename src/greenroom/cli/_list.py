"""`list` and `limits`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from click import IntRange, option

from greenroom.state import ConversationSummary, Status, open_store

from . import _options as options
from ._options import read_where
from ._output import one_line, plain, say_json, say_table, without_empty


@option("--status", type=options.STATUS, help="Only those with this status.")
@option("--owner", metavar="NAME", help="Only this owner's.")
@option("--team", metavar="NAME", help="Only this team's.")
@options.where
@option("--newest", is_flag=True, help="By latest activity.")
@option("--limit", type=IntRange(1), metavar="N")
@options.store
@options.as_json
async def list_conversations(
    status: Status | None,
    owner: str | None,
    team: str | None,
    where: Sequence[str],
    newest: bool,
    limit: int | None,
    location: str,
    as_json: bool,
) -> None:
    """List the conversations in a store, in order of id."""
    async with open_store(location, create=False) as store:
        found = await store.conversations(
            status=status, owner=owner, team=team, where=read_where(where), newest=newest, limit=limit
        )
        queued = await store.queued(each.id for each in found)
    if as_json:
        say_json([_entry(each) | {"queued": queued.get(each.id, 0)} for each in found])
        return
    rows = [("ID", "STATUS", "TURNS", "UPDATED", "TEAM", "QUEUED", "OWNER", "FORK OF", "LABELS", "WHY")]
    for each in found:
        updated = f"{each.updated.astimezone():%Y-%m-%d %H:%M}"
        rows.append(
            (
                each.id,
                each.status,
                str(each.turns),
                updated,
                one_line(each.label),
                str(queued.get(each.id, "")),
                each.owner or "",
                each.parent or "",
                " ".join(map("=".join, sorted(each.labels.items()))),
                one_line(each.waiting[0].prompt.strip() if each.waiting else each.reason or ""),
            )
        )
    say_table(without_empty(rows, keep=5))


@options.store
@options.as_json
async def list_limits(location: str, as_json: bool) -> None:
    """List the limits that are in use, with how many calls of all workers hold each and wait for it."""
    async with open_store(location, create=False) as store:
        uses = await store.limits()
    if as_json:
        return say_json(plain(uses))
    rows = [
        (
            each.name,
            each.per or "",
            f"{len(each.holders):,}{f' of {each.concurrent:,}' if each.concurrent else ''}",
            f"{each.started:,} of {each.per_minute:,}" if each.per_minute else "",
            f"{len(each.waiters):,}",
        )
        for each in uses
    ]
    return say_table([("NAME", "PER", "RUNNING", "THIS MINUTE", "WAITING"), *rows])


def _entry(summary: ConversationSummary) -> dict[str, Any]:
    entry = {**asdict(summary), "updated": summary.updated.isoformat()}
    del entry["cursor"], entry["waiting"]
    return entry

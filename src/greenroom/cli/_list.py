"""`list` and `limits`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from greenroom.state import ConversationSummary, Status, open_store

from ._actor_text import plain
from ._options import DEFAULT_STORE, AsJson, Location, Where, read_where
from ._output import one_line, say_json, say_table, without_empty


async def list_conversations(
    status: Annotated[Status | None, Option(help="Only those with this status.")] = None,
    owner: Annotated[str | None, Option(metavar="NAME", help="Only this owner's.")] = None,
    team: Annotated[str | None, Option(metavar="NAME", help="Only this team's.")] = None,
    where: Where = None,
    newest: Annotated[bool, Option("--newest", help="By latest activity.")] = False,
    limit: Annotated[int | None, Option(min=1, metavar="N")] = None,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List the conversations in a store, in order of id."""
    async with open_store(location, create=False) as store:
        found = await store.conversations(
            status=status, owner=owner, team=team, where=read_where(where), newest=newest, limit=limit
        )
    if as_json:
        say_json([_entry(each) for each in found])
        return
    rows = [("ID", "STATUS", "TURNS", "UPDATED", "TEAM", "OWNER", "FORK OF", "LABELS", "WHY")]
    for each in found:
        updated = f"{each.updated.astimezone():%Y-%m-%d %H:%M}"
        rows.append(
            (
                each.id,
                each.status,
                str(each.turns),
                updated,
                one_line(each.label),
                each.owner or "",
                each.parent or "",
                " ".join(map("=".join, sorted(each.labels.items()))),
                one_line(each.waiting[0].prompt.strip() if each.waiting else each.reason or ""),
            )
        )
    say_table(without_empty(rows, keep=5))


async def list_limits(location: Location = DEFAULT_STORE, as_json: AsJson = False) -> None:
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

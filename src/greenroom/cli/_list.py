"""`list`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from greenroom.state import ConversationSummary, Status, open_store

from ._options import DEFAULT_STORE, AsJson, Location
from ._output import one_line, say_json, say_table


async def list_conversations(
    status: Annotated[Status | None, Option(help="Only those with this status.")] = None,
    owner: Annotated[str | None, Option(metavar="NAME", help="Only this owner's.")] = None,
    team: Annotated[str | None, Option(metavar="NAME", help="Only this team's.")] = None,
    newest: Annotated[bool, Option("--newest", help="By latest activity.")] = False,
    limit: Annotated[int | None, Option(min=1, metavar="N")] = None,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List the conversations in a store, in order of id."""
    async with open_store(location, create=False) as store:
        found = await store.conversations(status=status, owner=owner, team=team, newest=newest, limit=limit)
    if as_json:
        say_json([_entry(each) for each in found])
        return
    rows = [("ID", "STATUS", "TURNS", "UPDATED", "TEAM", "OWNER", "FORK OF")]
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
            )
        )
    used = [
        column
        for column in zip(*rows, strict=True)
        if any(column[1:]) or column[0] not in ("OWNER", "FORK OF")
    ]
    rows = list(zip(*used, strict=True))
    say_table(rows)


def _entry(summary: ConversationSummary) -> dict[str, Any]:
    entry = {**asdict(summary), "updated": summary.updated.isoformat()}
    del entry["cursor"]
    return entry

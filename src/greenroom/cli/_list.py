"""`list`."""

from dataclasses import asdict
from typing import Annotated

from rich.cells import cell_len, set_cell_size
from typer import Option

from greenroom.state import Status, open_store

from ._options import DEFAULT_STORE, AsJson, Location
from ._output import one_line, say, say_json


async def list_conversations(
    status: Annotated[Status | None, Option(help="Only those with this status.")] = None,
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List the conversations in a store, in order of id."""
    async with open_store(location, create=False) as store:
        found = await store.conversations(status=status)
    if as_json:
        say_json([{**asdict(each), "updated": each.updated.isoformat()} for each in found])
        return
    rows = [("ID", "STATUS", "TURNS", "UPDATED", "TEAM")]
    for each in found:
        updated = f"{each.updated.astimezone():%Y-%m-%d %H:%M}"
        rows.append((each.id, each.status, str(each.turns), updated, one_line(each.label)))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(set_cell_size, row, widths)).rstrip())

"""`fork`, `prune` and `delete`."""

import re
from datetime import timedelta
from typing import Annotated

from typer import Argument, Option

from greenroom.state import open_store

from ._options import DEFAULT_STORE, AsJson, Id, Location
from ._output import count, note, say, say_json

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


async def fork(
    id: Id,
    to: Annotated[str, Argument(metavar="NEW_ID", help="The fork's id.")],
    turn: Annotated[int | None, Option(min=0, metavar="N", help="By default, the last.")] = None,
    location: Location = DEFAULT_STORE,
) -> None:
    """Start a new conversation from just after a turn of another, repeating none of its effects."""
    async with open_store(location, create=False) as store:
        await store.fork(id, turn, to=to)
        say(f"Forked {id} at turn {(await store.read(to)).turns} to {to}.")


async def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90s, 45m, 12h, 30d or 2w.")],
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Delete the idle conversations that nobody has written to for so long, and print their ids."""
    if not (age := re.fullmatch(r"([0-9]{1,8})([smhdw])", older_than)):
        raise ValueError(f"An age is a number and a unit, such as 90s, 45m, 12h or 30d, not {older_than!r}")
    async with open_store(location, create=False) as store:
        pruned = await store.prune(timedelta(**{_UNITS[age[2]]: int(age[1])}))
    if as_json:
        say_json(pruned)
        return
    for id in pruned:
        say(id)
    note(f"Deleted {count(len(pruned), 'conversation')}.")


async def delete(id: Id, location: Location = DEFAULT_STORE) -> None:
    """Delete a conversation, whatever its status, unless it is open. Its forks are not affected."""
    async with open_store(location, create=False) as store:
        await store.delete(id)
    say(f"Deleted {id}.")

"""`fork`, `prune` and `delete`."""

from typing import Annotated

from typer import Argument, Option

from greenroom.state import open_store

from ._options import DEFAULT_STORE, AsJson, Edits, Id, Location, read_age, read_edits
from ._output import count, note, say, say_json


async def fork(
    id: Id,
    to: Annotated[str, Argument(metavar="NEW_ID", help="The fork's id.")],
    turn: Annotated[int | None, Option(min=0, metavar="N", help="By default, the last.")] = None,
    edit: Edits = None,
    location: Location = DEFAULT_STORE,
) -> None:
    """Start a new conversation from just after a turn of another, repeating none of its effects."""
    async with open_store(location, create=False) as store:
        await store.fork(id, turn, to=to, edit=read_edits(edit))
        say(f"Forked {id} at turn {(await store.read(to)).turns} to {to}.")


async def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90s, 45m, 12h, 30d or 2w.")],
    location: Location = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Delete the idle conversations that nobody has written to for so long, and print their ids."""
    age = read_age(older_than)
    async with open_store(location, create=False) as store:
        pruned = await store.prune(age)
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

"""`fork`, `prune` and `delete`."""

from collections.abc import Sequence

from click import IntRange, argument, option

from greenroom.state import open_store

from . import _options as options
from ._options import read_age, read_edits, read_where
from ._output import count, note, one_line, say, say_json


@options.conversation
@argument("to", metavar="NEW_ID", help="The fork's id.")
@option("--turn", type=IntRange(0), metavar="N", help="By default, the last.")
@options.edit
@options.store
async def fork(id: str, to: str, turn: int | None, edit: Sequence[str], location: str) -> None:
    """Start a new conversation from just after a turn of another, repeating none of its effects."""
    async with open_store(location, create=False) as store:
        await store.fork(id, turn, to=to, edit=read_edits(edit))
        say(f"Forked {id} at turn {(await store.read(to)).turns} to {to}.")


@option("--older-than", required=True, metavar="AGE", help="Such as 90s, 45m, 12h, 30d or 2w.")
@option("--actors", metavar="TYPE", help="Finished actors, and no conversations.")
@options.where
@options.store
@options.as_json
async def prune(
    older_than: str, actors: str | None, where: Sequence[str], location: str, as_json: bool
) -> None:
    """Delete the idle conversations, or actors, that have not been used for so long, and print their ids."""
    age = read_age(older_than)
    if where and actors is None:
        raise ValueError("--where needs --actors")
    async with open_store(location, create=False) as store:
        if actors is None:
            pruned = await store.prune(age)
        else:
            pruned = list(map(str, await store.actors.prune(age, type=actors, where=read_where(where))))
    if as_json:
        say_json(pruned)
        return
    for id in pruned:
        say(one_line(id))
    note(f"Deleted {count(len(pruned), 'conversation' if actors is None else 'actor')}.")


@argument("id", required=False, help="A conversation's id.")
@option("--forks", is_flag=True, help="Also the forks that descend from it.")
@option("--owner", metavar="NAME", help="All their conversations and actors.")
@options.store
async def delete(id: str | None, forks: bool, owner: str | None, location: str) -> None:
    """Delete a conversation, unless it is open, and name the forks that still hold its text."""
    if (id is None) == (owner is None) or (forks and id is None):
        raise ValueError("Give either a conversation's id or --owner. --forks goes with an id")
    async with open_store(location, create=False) as store:
        kept = (await store.family(id))[1:] if id and not forks else []
        deleted = await store.delete_owned(owner or "") if id is None else await store.delete(id, forks=forks)
        ownerless = [type for type, fields in (await store.actors.indexed()).items() if "owner" not in fields]
    for each in deleted:
        say(one_line(f"Deleted {each}."))
    if not deleted:
        say(f"No conversation or actor has the owner {owner!r}.")
    if owner is not None and ownerless:
        note(
            f"Actors of {', '.join(ownerless)} have no indexed field `owner`, and were left. To erase by "
            "another field: greenroom actors TYPE --where FIELD=VALUE --delete --all"
        )
    if kept:
        note(f"Its text is still in {count(len(kept), 'fork')}: {', '.join(kept)}. Delete each with --forks.")

"""Deleting conversations, each under its lease."""

from collections.abc import Awaitable, Callable

from .._errors import ConversationBusyError
from .._inbox import conversation_address
from ._erasing import erase
from ._journals import Journals

_ERASED_AT_ONCE = 200


async def delete_all(
    journals: Journals, ids: list[str], check: Callable[[str], Awaitable[object]] | None = None
) -> list[str]:
    """Descendants go first, so that a second try after a failure finds the rest. `check` may refuse one."""
    for end in range(len(ids), 0, -_ERASED_AT_ONCE):
        async with journals.holding(ids[max(end - _ERASED_AT_ONCE, 0) : end]) as acquired:
            if busy := [id for id, each in acquired.items() if each.lease is None]:
                raise ConversationBusyError(f"The conversation {busy[-1]!r} is open elsewhere")
            if check:
                for id in acquired:
                    await check(id)
            erased = await journals.erase(acquired)
            for id in acquired:
                if id not in erased and await journals.exists(id):
                    raise ConversationBusyError(f"The conversation {id!r} was opened elsewhere meanwhile")
    return ids


async def delete_from_host(journals: Journals, id: str) -> bool:
    query = """
        SELECT 1 FROM greenroom_durable_actors JOIN greenroom_workers ON id = holder
        WHERE actor = $1 AND types <> ''
    """
    if is_held := bool(await journals.database.fetch(query, address := conversation_address(id))):
        journals.forget(id)
        await erase(journals.database, {address: None}, sent=False)
    return is_held


async def prune(journals: Journals, cutoff: float) -> list[str]:
    database, stale = journals.database, "status = 'idle' AND updated <= "
    rows = await database.fetch(f"SELECT id FROM greenroom_journals WHERE {stale} $1 ORDER BY id", cutoff)
    ids, pruned = [id for [id] in rows], []
    heads = database.lookup("greenroom_journals", "found", "t.id = wanted.id")
    still = f"SELECT found.id FROM wanted {heads}"
    for start in range(0, len(ids), _ERASED_AT_ONCE):
        async with journals.holding(ids[start : start + _ERASED_AT_ONCE]) as acquired:
            query = database.with_rows("id", [[id] for id in acquired], f"{still} WHERE {stale} $2")
            are_stale = {id for [id] in await database.fetch(*query, cutoff)}
            # One with a task in its inbox only looks idle.
            pruned += await journals.erase(
                {id: each for id, each in acquired.items() if id in are_stale}, unless_mail=True
            )
    return pruned

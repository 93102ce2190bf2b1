"""Finding the conversations that descend from one.

A fork has a label for each of its ancestors, which finds it though the forks between have gone. One that was
imported, or that an earlier release made, has none, and is found only by the id of its parent.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from .._errors import ConversationError, DamagedJournalError, UnknownConversationError
from ..journal._overview import Overview
from ._database import Database
from ._labels import descendants_of


class Families:
    def __init__(self, database: Database, overview: Callable[[str], Awaitable[Overview]]) -> None:
        self._database, self._overview = database, overview

    async def of(self, id: str) -> list[str]:
        """Parents first."""
        family, roots, old = dict[str, None](), [id], await self._old_parents()
        while roots:
            found = dict.fromkeys([each for root in roots for each in (root, *await self._descendants(root))])
            new = {each: None for each in found if each not in family}
            family |= new
            parents = await self._children(list(new)) | {child: of for child, of in old.items() if of in new}
            roots = [
                child
                for child, of in parents.items()
                if child not in family and await self._may_be_fork(child, of)
            ]
        return list(family)

    async def _children(self, ids: list[str]) -> dict[str, str]:
        """Each with its parent."""
        database = self._database
        if await database.version() == 1:
            return {}
        children = database.lookup("greenroom_journals", "found", "t.parent = wanted.id", "ORDER BY t.id")
        query = f"SELECT found.id, wanted.id FROM wanted {children} ORDER BY 1"
        rows = await database.fetch(*database.with_rows("id", [[id] for id in ids], query))
        return dict(map(tuple, rows))

    async def _old_parents(self) -> dict[str, str]:
        """Of those that release 0.1.0 wrote last."""
        where = "parent IS NULL" if await self._database.version() > 1 else "true"
        rows = await self._database.fetch(f"SELECT id FROM greenroom_journals WHERE {where}")
        return {id: await self.parent_of_old(id) for [id] in rows}

    async def parent_of_old(self, id: str) -> str:
        """A fork is marked in a row of its own, and a row of format 1 can be read alone this far."""
        query = "SELECT data FROM greenroom_rows WHERE id = $1 AND length(data) < 1000 ORDER BY position"
        if not any(b"\xa4fork" in bytes(data) for [data] in await self._database.fetch(query, id)):
            return ""
        with suppress(ConversationError):
            return ((await self._overview(id)).parent or [""])[0]
        return ""

    async def _descendants(self, id: str) -> list[str]:
        with suppress(UnknownConversationError, DamagedJournalError):
            return await descendants_of(self._database, id, (await self._overview(id)).fields["born"])
        return []

    async def _may_be_fork(self, id: str, of: str) -> bool:
        """Its parent may have been deleted, and that id used again by a stranger."""
        with suppress(UnknownConversationError, DamagedJournalError):
            fork, parent = await self._overview(id), await self._overview(of)
            is_same_owner = None in (fork.owner, parent.owner) or fork.owner == parent.owner
            return is_same_owner and fork.fields["born"] >= parent.fields["born"]
        return True

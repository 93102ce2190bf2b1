"""Conversations as read from the store. Those who read one at the same time share a copy."""

from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from greenroom.state import DamagedJournalError, Overview, Recording, Store, UnknownConversationError

from ._inbox import Inbox
from ._ticket import Ticket

InboxOf = Callable[[Overview], Awaitable[Inbox]]


class Reading:
    """A recording and its ticket, as of the last refresh."""

    ticket: Ticket

    def __init__(self, id: str, inbox_of: InboxOf) -> None:
        self.recording, self._inbox_of = Recording(id), inbox_of
        self._lock = anyio.Lock(fast_acquire=True)  # a long refresh changes the recording from a thread

    async def refresh(self, store: Store) -> None:
        async with self._lock:
            await store.refresh(self.recording)
            overview = self.recording.overview()
            self.ticket = Ticket.of(overview, await self._inbox_of(overview))

    async def moment(self, turn: int | None) -> tuple[Any, list[str]]:
        """The state after a turn, which must not be edited, and who was chosen to speak next."""
        async with self._lock:
            state = await anyio.to_thread.run_sync(self.recording.peek, turn)
            return state, self.recording.speakers((self.recording.turns if turn is None else turn) + 1)


class Readings:
    """Keeps a conversation only while a request or an event stream holds it."""

    def __init__(self, store: Store, inbox_of: InboxOf) -> None:
        self._store, self._inbox_of = store, inbox_of
        self._held = WeakValueDictionary[str, Reading]()

    async def get(self, id: str) -> Reading:
        """The conversation, up to date. It is a new object if its id was deleted and used again."""
        if (held := self._held.get(id)) is not None:
            try:
                await held.refresh(self._store)
                return held
            except (DamagedJournalError, UnknownConversationError):
                if self._held.get(id) is held:
                    del self._held[id]
        fresh = Reading(id, self._inbox_of)
        await fresh.refresh(self._store)
        if (held := self._held.setdefault(id, fresh)) is not fresh:  # someone else read it meanwhile
            await held.refresh(self._store)
        return held

    async def find(self, id: str) -> Reading | None:
        try:
            return await self.get(id)
        except UnknownConversationError:
            return None

"""Conversations as read from the store. Those who read one at the same time share a copy."""

from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from greenroom.state import DamagedJournalError, Recording, Store, UnknownConversationError

from ._inbox import HostedInbox
from ._ticket import Ticket

_KEPT_FROM = 10  # turns. A shorter conversation is read in about the time that a request takes
_MOST_KEPT = 32


class Reading:
    """A recording and its ticket, as of the last refresh."""

    ticket: Ticket
    inbox: HostedInbox

    def __init__(self, id: str) -> None:
        self.recording = Recording(id)
        self._lock = anyio.Lock(fast_acquire=True)  # a long refresh changes the recording from a thread

    async def refresh(self, store: Store) -> None:
        async with self._lock:
            # In this order, so that whatever has left the inbox is in the recording.
            self.inbox = await HostedInbox.read(store, self.recording.id)
            await store.refresh(self.recording)
            self.ticket = Ticket.of(self.inbox, self.recording.overview())

    async def moment(self, turn: int | None) -> tuple[Any, list[str]]:
        """The state after a turn, which must not be edited, and who was chosen to speak next."""
        async with self._lock:
            state = await anyio.to_thread.run_sync(self.recording.peek, turn)
            return state, self.recording.speakers((self.recording.turns if turn is None else turn) + 1)


class Readings:
    """Keeps a conversation while a request or an event stream holds it, and the latest few long ones too."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held = WeakValueDictionary[str, Reading]()
        self._kept: dict[str, Reading] = {}  # the least lately used first

    async def get(self, id: str) -> Reading:
        """The conversation, up to date. It is a new object if its id was deleted and used again."""
        try:
            reading = await self._read(id)
        finally:
            self.forget(id)
        if reading.recording.turns >= _KEPT_FROM:
            self._kept[id] = reading
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return reading

    def forget(self, id: str) -> None:
        self._kept.pop(id, None)

    async def _read(self, id: str) -> Reading:
        if (held := self._held.get(id)) is not None:
            try:
                await held.refresh(self._store)
                return held
            except (DamagedJournalError, UnknownConversationError):
                if self._held.get(id) is held:
                    del self._held[id]
        fresh = Reading(id)
        await fresh.refresh(self._store)
        if (held := self._held.setdefault(id, fresh)) is not fresh:  # someone else read it meanwhile
            await held.refresh(self._store)
        return held

    async def find(self, id: str) -> Reading | None:
        try:
            return await self.get(id)
        except UnknownConversationError:
            return None

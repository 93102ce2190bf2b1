"""What a runner has read of its inbox: the items that have yet to enter the journal, and those that leave."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from greenroom.runtime._internal import encode_value
from greenroom.runtime.durable._internal import (
    PARKED,
    Engine,
    Letter,
    MessageHistory,
    Receipt,
    Stored,
    encode_error,
    failure_part,
)
from greenroom.state import StoreError
from greenroom.state.journal._internal import Item

logger = logging.getLogger("greenroom.host")


class Entry(NamedTuple):
    item: Item
    stored: Stored


Dropped = list[tuple[Stored, bytes | None]]
"""Mail that a commit is to remove, each with its refusal if it has one."""


async def give_verdict(engine: Engine, letter: Letter, outcome: bytes) -> bytes:
    """The holder may refuse an item just as its sender stops waiting to hear. The first to say so stands."""
    receipt = Receipt(outcome, type_name="").dump()
    return Receipt.load(await engine.storage.put(letter.to, letter.id, failure_part(letter), receipt)).outcome


class Pending:
    def __init__(self, engine: Engine, id: str) -> None:
        self._engine, self._id = engine, id
        self._entries: dict[str, Entry] = {}  # by the name of their mail
        self._dropped: Dropped = []
        self.known: set[str] = set()
        """The names of all mail that it has read, until its removal is stored."""

    def __iter__(self) -> Iterator[Entry]:
        """In order of arrival. One that is dropped meanwhile is left out, and so is one that is added."""
        return (self._entries[name] for name in list(self._entries) if name in self._entries)

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def names(self) -> set[str]:
        return set(self._entries)

    @property
    def items(self) -> list[Item]:
        return [entry.item for entry in self._entries.values()]

    def add(self, stored: Stored, history: MessageHistory) -> bool:
        """Says whether it is to be acted on."""
        self.known.add(name := stored.mail.name)
        try:
            item = Item.load(stored)
        except ValueError as error:
            logger.error("A command for %r is damaged, and is dropped: %s", self._id, error)
            self._dropped.append((stored, None))
            return False
        if (verdict := history.settled(stored.letter)) and verdict.is_failure:
            self._dropped.append((stored, verdict.outcome))
            return False
        self._entries[name] = Entry(item, stored)
        if stored.mail.due == PARKED:  # it is read last, though it came first
            in_order = sorted(self._entries.values(), key=lambda each: each.stored.mail.due != PARKED)
            self._entries = {each.stored.mail.name: each for each in in_order}
        return True

    def entry_of(self, item: Item) -> Entry:
        return next(each for each in self._entries.values() if each.item is item)

    def drop(self, entry: Entry, refusal: bytes | None = None) -> None:
        if self._entries.pop(entry.stored.mail.name, None):
            self._dropped.append((entry.stored, refusal))

    async def refuse(self, entry: Entry, error: Exception) -> bool:
        """Unless its sender no longer waits to hear, in which case it has been accepted for good."""
        if entry.item.is_awaited:
            entry.item.is_awaited, refusal = False, encode_error(error)
            if await give_verdict(self._engine, entry.stored.letter, refusal) == refusal:
                self.drop(entry, refusal)
                return True
        return False

    async def refuse_all(self, error: Exception) -> None:
        """With no journal to commit to. The verdicts stand, so their mail is dropped if it is ever mended."""
        with suppress(StoreError):
            for entry in self:
                if await self.refuse(entry, error):
                    self.tell_sender(entry.stored, encode_error(error))

    def take_dropped(self) -> Dropped:
        dropped, self._dropped = self._dropped, []
        return dropped

    def on_removed(self, dropped: Dropped) -> None:
        for stored, refusal in dropped:
            self.known.discard(stored.mail.name)
            self.tell_sender(stored, refusal)

    def tell_sender(self, stored: Stored, refusal: bytes | None) -> None:
        self._engine.requests.reply(stored.letter, refusal or encode_value(self._engine.codec, None))

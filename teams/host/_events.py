"""One reader's view of a conversation. Messages come from the journal, so none is lost or doubled."""

import re
from collections import deque
from collections.abc import AsyncGenerator, Callable
from itertools import islice
from typing import Any, Literal, NamedTuple

import anyio.lowlevel

from ._feed import MOST_DRAFTS, Draft, Feed, Watch
from ._inbox import HostedInbox
from ._readings import Reading, Readings
from ._ticket import Ticket

CURSOR = r"^[0-9]{1,12}(,[0-9a-f]{8}:[0-9]{1,9}){0,64}$"
"""How many messages the reader has had, then how many tokens of each unfinished one."""
_BATCH = 100
_RECENT = 16


class Token(NamedTuple):
    """The texts of one draft add up to the start of that speaker's next message."""

    draft: str
    source: str
    text: str
    message_id: str | None = None
    """The id that the message is expected to have."""


class Event(NamedTuple):
    kind: Literal["message", "token", "status", "deleted"]
    data: Any
    """A `Shown`, a `Token`, a `Ticket`, or the id."""
    cursor: str | None = None
    """Pass the last that you had as `after`, to go on with no gap and no repeat."""


class Reader:
    def __init__(self, readings: Readings, feed: Feed, reading: Reading, cursor: str) -> None:
        if not re.match(CURSOR, cursor):
            raise ValueError(f"after is an event's cursor, not {cursor!r:.80}")
        self._readings, self._feed, self._reading = readings, feed, reading
        sent, *drafts = cursor.split(",")
        self._sent = int(sent)
        self._tokens = {key: int(count) for key, count in (each.split(":") for each in drafts)}
        # The cursor's drafts, which another worker may have yet to send here.
        self._unseen = set(self._tokens)
        self._open: deque[Draft] | None = None  # the drafts, as of the last tokens that it sent
        self._recent: set[str | None] = set()  # the ids of the last messages that it has sent
        if self._sent > (count := reading.ticket.messages):
            raise ValueError(f"The cursor is past the conversation's {count} messages")

    async def batches(
        self, is_over: Callable[[Ticket, HostedInbox], bool]
    ) -> AsyncGenerator[list[Event], None]:
        id = self._reading.recording.id
        told: Ticket | None = None
        with self._feed.watch(id, with_tokens=True) as watch:
            while True:
                if watch.stale:
                    watch.stale = False
                    if await self._readings.find(id) is not self._reading:
                        yield [Event("deleted", id)]
                        return
                    ticket, inbox = self._reading.ticket, self._reading.inbox
                    while self._sent < ticket.messages:
                        yield self._messages(watch, min(ticket.messages, self._sent + _BATCH))
                        await anyio.lowlevel.checkpoint()
                    recent = self._reading.recording.transcript[max(0, self._sent - _RECENT) : self._sent]
                    self._recent = {shown.message.get("id") for shown in recent}
                    if ticket.status != "running" or (told and ticket.turns != told.turns):
                        self._unseen.clear()
                    if ticket != told:
                        yield [Event("status", told := ticket)]
                    if is_over(ticket, inbox):
                        return
                # While the store has news, a draft might overtake the message before it.
                if not watch.stale and (tokens := self._drafts(watch)):
                    yield tokens
                await watch.wait()

    def _messages(self, watch: Watch, end: int) -> list[Event]:
        events = []
        for shown in self._reading.recording.transcript[self._sent : end]:
            for draft in [each for each in watch.drafts if each.message == shown.message.get("id")]:
                events += self._rest_of(draft)
                watch.drafts.remove(draft)
            self._forget(watch)
            self._sent += 1
            events.append(Event("message", shown, self._cursor()))
        return events

    def _drafts(self, watch: Watch) -> list[Event]:
        events, drafts = [], watch.drafts
        for draft in tuple(drafts):
            if draft.done or draft.message in self._recent:
                drafts.remove(draft)
        if drafts != self._open:
            self._open = drafts.copy()
            self._forget(watch)
        for draft in drafts:
            events += self._rest_of(draft)
        return events

    def _rest_of(self, draft: Draft) -> list[Event]:
        start = self._tokens.get(draft.key, 0)
        self._tokens[draft.key] = max(start, len(draft.tokens))  # another worker's comes in pieces
        self._unseen.discard(draft.key)
        text = "".join(draft.tokens[start:])
        token = Token(draft.key, draft.source, text, draft.message)
        return [Event("token", token, self._cursor())] if text else []

    def _forget(self, watch: Watch) -> None:
        keys = self._unseen.union(each.key for each in watch.drafts)
        self._tokens = {key: count for key, count in self._tokens.items() if key in keys}

    def _cursor(self) -> str:
        cursor = str(self._sent)
        for key, count in islice(self._tokens.items(), MOST_DRAFTS):
            cursor += f",{key}:{count}"
        return cursor

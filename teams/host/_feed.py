"""Tells event streams that there is something new. It queues nothing, so a slow reader costs nothing."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from secrets import token_hex

import anyio

from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent

_MOST_DRAFTS = 64  # a reader that is further behind gets whole messages only


@dataclass(slots=True, eq=False)
class Draft:
    """The tokens of a message that is being written."""

    source: str
    message: str | None
    """The id that the message will have or, once it is `done`, has."""
    key: str = field(default_factory=lambda: token_hex(4))
    tokens: list[str] = field(default_factory=list)
    done: bool = False


class Watch:
    def __init__(self, drafts: list[Draft]) -> None:
        self.drafts = deque(drafts, _MOST_DRAFTS)
        self.stale = True
        """Whether the store may have more than the reader has seen."""
        self._news = anyio.Event()

    def wake(self, *, stale: bool) -> None:
        self.stale |= stale
        self._news.set()

    async def wait(self) -> None:
        await self._news.wait()
        self._news = anyio.Event()


class Feed:
    """A runner calls `hear`, `end` and `poke`. An event stream holds a `watch`."""

    def __init__(self, on_watch: Callable[[], None]) -> None:
        self._on_watch = on_watch
        self._watches: dict[str, set[Watch]] = {}
        self._drafts: dict[str, dict[str, Draft]] = {}  # by conversation and speaker

    @property
    def watched(self) -> list[str]:
        return list(self._watches)

    def hear(self, id: str, message: AnyMessage) -> None:
        """A run has given a token, or has committed a message."""
        drafts = self._drafts.setdefault(id, {})
        draft = drafts.get(message.source)
        if not isinstance(message, ModelClientStreamingChunkEvent):
            if draft is not None:
                draft.message, draft.done = message.id, True
                del drafts[message.source]
            self.poke(id)
            return
        watches = self._watches.get(id, ())
        if draft is None or draft.message != message.full_message_id:
            if draft is not None:
                draft.done = True
            draft = drafts[message.source] = Draft(message.source, message.full_message_id)
            for watch in watches:
                watch.drafts.append(draft)
        draft.tokens.append(message.content)
        for watch in watches:
            watch.wake(stale=False)

    def end(self, id: str) -> None:
        """A run is over."""
        for draft in self._drafts.pop(id, {}).values():
            draft.done = True
        self.poke(id)

    def poke(self, id: str) -> None:
        """The conversation may have changed in the store."""
        for watch in self._watches.get(id, ()):
            watch.wake(stale=True)

    @contextmanager
    def watch(self, id: str) -> Iterator[Watch]:
        watch = Watch(list(self._drafts.get(id, {}).values()))
        self._watches.setdefault(id, set()).add(watch)
        self._on_watch()
        try:
            yield watch
        finally:
            self._watches[id].remove(watch)
            if not self._watches[id]:
                del self._watches[id]

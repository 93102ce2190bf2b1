"""Tells event streams that there is something new, in this process and, by hints, in the others.

It queues nothing, so a slow reader costs nothing. No hint is sent about a conversation unless another worker
has said, within the last few polls, that it watches it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from secrets import token_hex
from time import monotonic

import anyio

from greenroom.agents.messages import AnyMessage, ModelClientStreamingChunkEvent
from greenroom.runtime._internal import Wakeup, new_wakeup
from greenroom.runtime.durable._internal import EVERYONE, Engine, HostHint

MOST_DRAFTS = 64  # a reader that is further behind gets whole messages only
_INTEREST_SECONDS = 3
_READS_A_POLL = 200  # more conversations take turns
_TOKENS_A_HINT = 20
_BURST_SECONDS = 0.01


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
    def __init__(self, drafts: list[Draft], with_tokens: bool, ask_others: Callable[["Watch"], None]) -> None:
        self.has_asked, self._ask_others = False, ask_others
        self.drafts, self.with_tokens = deque(drafts, MOST_DRAFTS), with_tokens
        self.stale = True
        """Whether the store may have more than the reader has seen."""
        self._has_news = False
        self._wakeup: Wakeup | None = None

    def wake(self, *, stale: bool) -> None:
        self.stale |= stale
        self._has_news = True
        if self._wakeup is not None:
            self._wakeup.set()

    async def wait(self) -> None:
        """Until it is woken, unless it has been since the last wait."""
        if not self._has_news:
            self._ask_others(self)
            self._wakeup = new_wakeup()
            await self._wakeup.wait()
        self._has_news, self._wakeup = False, None


class Feed:
    """A runner calls `hear`, `end` and `changed`. An event stream holds a `watch`."""

    def __init__(self, engine: Engine, is_running: Callable[[str], bool]) -> None:
        self._engine, self._is_running = engine, is_running
        self._watches: dict[str, set[Watch]] = {}
        self._drafts: dict[str, dict[str, Draft]] = {}  # by conversation and speaker
        self._watchers: dict[str, dict[str, float]] = {}  # by conversation, until when other workers watch it
        self._wanted: dict[str, float] = {}  # the same for its changes, with or without tokens
        # Those that changed unwatched, in this poll and the last. A watcher's word may be on its way.
        self._untold = deque([set[str]()], 2)
        self._polls = count()
        self._changed: set[str] = set()  # the conversations of which other workers have yet to hear
        self._is_telling = False

    # From a run here

    def hear(self, id: str, message: AnyMessage) -> None:
        """A run has given a token, or has committed a message."""
        draft = self._drafts.get(id, {}).get(message.source)
        if not isinstance(message, ModelClientStreamingChunkEvent):
            if draft is not None:
                self._finish(id, message.source, message.id)
                self._tell_watchers(id, "finish", message.source, message.id)
            return
        if draft is None or draft.message != message.full_message_id:
            draft = self._begin(id, Draft(message.source, message.full_message_id))
        tokens = [message.content]
        if id in self._watchers:
            self._tell_watchers(
                id, "tokens", draft.source, draft.message, draft.key, len(draft.tokens), tokens
            )
        self._extend(id, draft, tokens)

    def end(self, id: str) -> None:
        """A run is over."""
        if self._forget(id):
            self._tell_watchers(id, "end")

    def changed(self, id: str) -> None:
        """The conversation has changed in the store."""
        self._poke(id)
        if id in self._wanted:
            self._tell_change(id)
        else:
            self._untold[-1].add(id)

    def _tell_change(self, id: str) -> None:
        self._changed.add(id)
        if not self._is_telling:
            self._is_telling = True
            self._engine.in_background(self._tell_changes)

    async def _tell_changes(self) -> None:
        """The first at once. A run makes them in bursts, and each hint costs its hearers a read."""
        try:
            while changed := self._changed:
                self._changed = set()
                for id in changed:
                    self._send(EVERYONE, "changed", id)
                await anyio.sleep(_BURST_SECONDS)
        finally:
            self._is_telling = False

    def _tell_watchers(self, id: str, kind: str, *details: object) -> None:
        for worker in self._watchers.get(id, ()):
            self._send(worker, kind, id, *details)

    def _send(self, to: str, *data: object) -> None:
        self._engine.hints.send(to, HostHint(self._engine.worker.id, data))

    # From other workers, and at each poll

    def listen(self, news: HostHint | None) -> None:
        match news and news.data:
            case None:
                self._make_round()
            case ["changed", id]:
                self._poke(id)
            case ["watch" | "still" as kind, id, with_tokens] if news:
                if id not in self._wanted and any(id in each for each in self._untold):
                    self._tell_change(id)
                self._wanted[id] = monotonic() + _INTEREST_SECONDS
                if with_tokens:
                    self._add_watcher(id, news.sender, is_new=kind == "watch")
            case ["tokens", id, source, message, key, start, tokens] if id in self._watches:
                draft = self._drafts.get(id, {}).get(source)
                if start == 0 and (draft is None or draft.key != key):
                    self._poke(id)  # the message before it goes first
                    draft = self._begin(id, Draft(source, message, key))
                # After a hint is lost, the draft stays as it is until the whole message comes.
                if draft is not None and (draft.key, len(draft.tokens)) == (key, start):
                    self._extend(id, draft, tokens)
            case ["finish", id, source, message]:
                self._finish(id, source, message)
                self._poke(id)
            case ["end", id]:
                self._forget(id)

    def _add_watcher(self, id: str, worker: str, *, is_new: bool) -> None:
        watchers = self._watchers.setdefault(id, {})
        lacks_drafts = (is_new or worker not in watchers) and self._is_running(id)
        for draft in self._drafts.get(id, {}).values() if lacks_drafts else ():
            for start in range(0, len(draft.tokens), _TOKENS_A_HINT):
                tokens = draft.tokens[start : start + _TOKENS_A_HINT]
                self._send(worker, "tokens", id, draft.source, draft.message, draft.key, start, tokens)
        watchers[worker] = monotonic() + _INTEREST_SECONDS

    def _make_round(self) -> None:
        for id, watchers in list(self._watchers.items()):
            self._watchers[id] = {worker: until for worker, until in watchers.items() if until > monotonic()}
            if not self._watchers[id]:
                del self._watchers[id]
        self._wanted = {id: until for id, until in self._wanted.items() if until > monotonic()}
        self._untold.append(set())
        elsewhere = [id for id in self._watches if not self._is_running(id)]
        for id in elsewhere:
            self._send(EVERYONE, "still", id, any(watch.with_tokens for watch in self._watches[id]))
        stride = 1 + len(elsewhere) // _READS_A_POLL
        for id in elsewhere[next(self._polls) % stride :: stride]:
            self._poke(id)

    # For the readers here

    def _begin(self, id: str, draft: Draft) -> Draft:
        drafts = self._drafts.setdefault(id, {})
        if earlier := drafts.get(draft.source):
            earlier.done = True
        drafts[draft.source] = draft
        for watch in self._watches.get(id, ()):
            watch.drafts.append(draft)
        return draft

    def _extend(self, id: str, draft: Draft, tokens: list[str]) -> None:
        draft.tokens += tokens
        for watch in self._watches.get(id, ()):
            watch.wake(stale=False)

    def _finish(self, id: str, source: str, message: str) -> None:
        if draft := self._drafts.get(id, {}).pop(source, None):
            draft.message, draft.done = message, True

    def _forget(self, id: str) -> bool:
        drafts = self._drafts.pop(id, {})
        for draft in drafts.values():
            draft.done = True
        return bool(drafts)

    def _poke(self, id: str) -> None:
        for watch in self._watches.get(id, ()):
            watch.wake(stale=True)

    def _ask_others(self, id: str, watch: Watch) -> None:
        """Once for each spell in which the conversation does not run here."""
        is_elsewhere = not self._is_running(id)
        if is_elsewhere and not watch.has_asked:
            self._send(EVERYONE, "watch", id, watch.with_tokens)
        watch.has_asked = is_elsewhere

    @contextmanager
    def watch(self, id: str, *, with_tokens: bool = False) -> Iterator[Watch]:
        watch = Watch(list(self._drafts.get(id, {}).values()), with_tokens, partial(self._ask_others, id))
        self._watches.setdefault(id, set()).add(watch)
        if with_tokens:  # at once, so that the drafts so far are here once it has read the history
            self._ask_others(id, watch)
        self._engine.watches += 1
        try:
            self._engine.keep_polling()
            yield watch
        finally:
            self._engine.watches -= 1
            self._watches[id].remove(watch)
            if not self._watches[id]:
                del self._watches[id]
                if not self._is_running(id):
                    self._forget(id)

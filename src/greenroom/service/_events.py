"""One reader's stream of server-sent events. Messages come from the journal, so none is lost or doubled."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio.lowlevel
from fastapi import HTTPException
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Receive, Scope, Send

from greenroom.state import ConversationError

from ._backend import Backend
from ._errors import explain, too_many
from ._feed import Draft, Watch
from ._readings import Reading
from ._shapes import Summary, as_json

# How many messages the reader has had, then how many tokens of each unfinished one.
EVENT_ID = r"^[0-9]{1,12}(,[0-9a-f]{8}:[0-9]{1,9}){0,64}$"
_BATCH = 100
_RECENT = 16


class EventStream(EventSourceResponse):
    def __init__(self, backend: Backend, reading: Reading, last_id: str, follow: bool) -> None:
        self._backend = backend
        reader = _Reader(backend, reading, last_id)
        super().__init__(reader.events(follow), sep="\n", send_timeout=backend.limits.stall_seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backend = self._backend
        if backend.readers >= backend.limits.readers:
            raise too_many("event streams", backend.limits.readers)
        backend.readers += 1
        try:
            with suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            backend.readers -= 1


class _Reader:
    def __init__(self, backend: Backend, reading: Reading, last_id: str) -> None:
        self._backend, self._reading = backend, reading
        sent, *drafts = last_id.split(",")
        self._sent = int(sent)
        self._tokens = {key: int(count) for key, count in (each.split(":") for each in drafts)}
        if self._sent > (count := reading.summary["messages"]):
            raise HTTPException(409, f"Last-Event-ID is past the conversation's {count} messages")

    async def events(self, follow: bool) -> AsyncIterator[bytes]:
        id = self._reading.recording.id
        told: Summary | None = None
        with self._backend.feed.watch(id) as watch:
            while True:
                if watch.stale:
                    watch.stale = False
                    try:
                        if await self._backend.readings.find(id) is not self._reading:
                            yield _event("deleted", {"id": id})
                            return
                    except ConversationError as error:
                        yield _event("error", {"detail": explain(error).detail})
                        return
                    summary = self._reading.summary
                    while self._sent < summary["messages"]:
                        yield self._messages(watch, min(summary["messages"], self._sent + _BATCH))
                        await anyio.lowlevel.checkpoint()
                    if summary != told:
                        yield _event("status", told := summary)
                    if not follow and summary["status"] != "running":
                        return
                # While the store has news, a draft might overtake the message before it.
                if not watch.stale and (tokens := self._drafts(watch)):
                    yield tokens
                await watch.wait()

    def _messages(self, watch: Watch, end: int) -> bytes:
        events = []
        for shown in self._reading.recording.transcript[self._sent : end]:
            for draft in [each for each in watch.drafts if each.message == shown.message.get("id")]:
                events.append(self._rest_of(draft))
                watch.drafts.remove(draft)
            self._forget(watch)
            self._sent += 1
            events.append(_event("message", {"turn": shown.turn, "message": shown.message}, self._id()))
        return b"".join(events)

    def _drafts(self, watch: Watch) -> bytes:
        recent = self._reading.recording.transcript[max(0, self._sent - _RECENT) : self._sent]
        sent = {shown.message.get("id") for shown in recent}
        for draft in [each for each in watch.drafts if each.done or each.message in sent]:
            watch.drafts.remove(draft)
        self._forget(watch)
        return b"".join(map(self._rest_of, watch.drafts))

    def _rest_of(self, draft: Draft) -> bytes:
        start, self._tokens[draft.key] = self._tokens.get(draft.key, 0), len(draft.tokens)
        if not (text := "".join(draft.tokens[start:])):
            return b""
        return _event("token", {"draft": draft.key, "source": draft.source, "text": text}, self._id())

    def _forget(self, watch: Watch) -> None:
        self._tokens = {each.key: self._tokens[each.key] for each in watch.drafts if each.key in self._tokens}

    def _id(self) -> str:
        return ",".join([str(self._sent), *(f"{key}:{count}" for key, count in self._tokens.items())])


def _event(kind: str, data: Any, id: str | None = None) -> bytes:
    head = "" if id is None else f"id: {id}\n"
    return f"{head}event: {kind}\ndata: {as_json(data)}\n\n".encode()

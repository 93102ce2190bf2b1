"""A host's events as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Protocol, Self

from sse_starlette.event import ensure_bytes
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Message, Receive, Scope, Send

from greenroom.state import ConversationError
from greenroom.teams import Event

from ._backend import Backend
from ._errors import explain
from ._shapes import as_json, summary_of

_PING_SECONDS = 15


class Events(Protocol):
    def __aiter__(self) -> AsyncIterator[Any]: ...

    async def aclose(self) -> None: ...


class _Pour:
    """Sends the events itself, and so gives the response none. That would set a timer for each."""

    send: Send

    def __init__(self, events: Events) -> None:
        self._events, self.aclose = events, events.aclose
        self.is_sending = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        async for event in self._events:
            self.is_sending = True
            await self.send(
                {"type": "http.response.body", "body": ensure_bytes(event, "\n"), "more_body": True}
            )
            self.is_sending = False
        raise StopAsyncIteration


class EventStream(EventSourceResponse):
    """A reader that has stalled does not take the next ping either, and is cut off for that."""

    def __init__(self, backend: Backend, events: Events, **options: Any) -> None:
        self._backend, self._pour, stall = backend, _Pour(events), backend.limits.stall_seconds
        super().__init__(
            self._pour, sep="\n", ping=min(_PING_SECONDS, stall / 2), send_timeout=stall, **options
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_stalled(message: Message) -> None:
            """A shutdown does not wait to end the body of a reader that is behind."""
            if message.get("more_body", True) or not self._pour.is_sending:
                await send(message)

        self._pour.send = send
        with self._backend.reader(), suppress(SendTimeoutError):
            await super().__call__(scope, receive, send_unless_stalled)


async def encoded(batches: AsyncGenerator[list[Event], None]) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(batches):
            async for batch in batches:
                yield b"".join([sse(event.kind, _data(event), event.cursor) for event in batch])
    except ConversationError as error:
        yield sse("error", {"detail": explain(error).detail})


def _data(event: Event) -> Any:
    match event.kind:
        case "message":
            return {"turn": event.data.turn, "message": event.data.message}
        case "token":
            return {"draft": event.data.draft, "source": event.data.source, "text": event.data.text}
        case "status":
            return summary_of(event.data)
        case "deleted":
            return {"id": event.data}


def sse(kind: str, data: Any, id: str | None = None) -> bytes:
    head = "" if id is None else f"id: {id}\n"
    return f"{head}event: {kind}\ndata: {as_json(data)}\n\n".encode()

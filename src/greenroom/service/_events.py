"""A host's events as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Receive, Scope, Send

from greenroom.state import ConversationError
from greenroom.teams import Event

from ._backend import Backend
from ._errors import explain
from ._shapes import as_json, summary_of


class EventStream(EventSourceResponse):
    def __init__(self, backend: Backend, content: AsyncIterable[Any], **options: Any) -> None:
        self._backend = backend
        super().__init__(content, sep="\n", send_timeout=backend.limits.stall_seconds, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._backend.reader(), suppress(SendTimeoutError):
            await super().__call__(scope, receive, send)


async def encoded(batches: AsyncGenerator[list[Event], None]) -> AsyncIterator[bytes]:
    try:
        async with aclosing(batches):
            async for batch in batches:
                yield b"".join(sse(event.kind, _data(event), event.cursor) for event in batch)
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

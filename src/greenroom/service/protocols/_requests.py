"""Reading a request, and ending its reply if the client or the server goes away."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import anyio
from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from sse_starlette.event import ensure_bytes
from sse_starlette.sse import AppStatus
from starlette.types import Message, Receive, Scope, Send

from .._backend import Backend
from .._events import EventStream

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

CONVERSATION_HEADER = "X-Conversation-Id"
STOPPING = "The server is shutting down. The run is kept, so send the request again."
_MOST_VALUES = 30_000  # checking a megabyte of tiny ones would hold every other request up for seconds


class ReplyStream(EventStream):
    """Cut short by a shutdown, it ends in `farewell`. A client takes a clean end for a whole reply.

    If the client hangs up before the end, it calls `on_hang_up`.
    """

    def __init__(
        self,
        backend: Backend,
        events: AsyncGenerator[Any, None],
        farewell: Any,
        on_hang_up: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._farewell, self._on_hang_up = ensure_bytes(farewell, "\n"), on_hang_up
        super().__init__(backend, self._to_the_end(events))
        self.client_close_handler_callable = self._hung_up

    async def _hung_up(self, message: Message) -> None:
        if self._on_hang_up and self._farewell and not AppStatus.should_exit:
            await self._on_hang_up()

    async def _to_the_end(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        async with aclosing(events):
            async for event in events:
                yield event
        self._farewell = b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_farewell(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            await send({**message, "body": self._farewell} if is_last else message)

        await super().__call__(scope, receive, send_with_farewell)


def name_conversation(response: Response, id: str) -> Response:
    """Give the id for the service's other routes. If a header can't hold it, it is percent-encoded."""
    response.headers[CONVERSATION_HEADER] = id if max(id) <= "\xff" else quote(id)
    return response


async def checked_json(request: Request) -> Any:
    """Unlike the standard parser, this one refuses lone surrogates and deep nesting."""
    try:
        values = [from_json(await request.body())]
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}") from None
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > _MOST_VALUES:
            raise HTTPException(413, f"The body has more than the limit of {_MOST_VALUES:,} JSON values")
    return values[0]


async def parsed(request: Request, shape: type[Body]) -> Body:
    return validated(await checked_json(request), shape)


def validated(value: Any, shape: type[Body]) -> Body:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, each['loc'])) or 'body':.100}: {each['msg']:.200}"
            for each in error.errors()[:5]
        )
        raise HTTPException(400, "; ".join(faults)) from None


async def while_connected(request: Request, work: Callable[[], Awaitable[T]]) -> T:
    """Stop waiting for a reply once the client has gone or the server is stopping. The run goes on."""
    await request.body()

    async def hang_up() -> NoReturn:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise HTTPException(499, "The client has gone")

    return await first_of(work, hang_up, partial(shutdown, STOPPING))


async def shutdown(detail: str) -> NoReturn:
    """Raises once the server is stopping."""
    while not AppStatus.should_exit:
        await anyio.sleep(0.5)
    raise HTTPException(503, detail, {"Retry-After": "1"})


async def first_of(*rivals: Callable[[], Awaitable[T]]) -> T:
    """Ends as the first of them to end does, and cancels the others."""
    results: list[T] = []
    failures: list[Exception] = []

    async def run(rival: Callable[[], Awaitable[T]]) -> None:
        try:
            results.append(await rival())
        except Exception as error:  # raised below, where no group wraps it
            failures.append(error)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for rival in rivals:
            tasks.start_soon(run, rival)
    if not results:
        raise failures[0]
    return results[0]

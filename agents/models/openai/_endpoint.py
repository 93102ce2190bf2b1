"""HTTP to a model server, through the openai SDK's authentication and retries."""

import json
import re
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import anyio
import anyio.lowlevel
import anyio.to_thread

from .._errors import ModelError, ModelUnavailableError, server_error
from .._types import CreateResult

if TYPE_CHECKING:
    import httpx2
    import openai

_MAX_EVENT_BYTES = 64 * 2**20
_DRAIN_SECONDS = 0.2
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")


class Reply(Protocol):
    """Puts a result together from the events of a stream, or from one whole body."""

    complete: bool

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        """Take in an event, and yield the text to show for it."""

    def result(self) -> CreateResult: ...


@dataclass
class _Session:
    loop: object
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    sdk: "openai.AsyncOpenAI | None" = None
    keeper: AsyncGenerator[None, None] | None = None


class Endpoint:
    """Gives each event loop an SDK client of its own, since connections cannot move between loops.

    Connections that are not `owned` are the user's, and stay open until `close` is called.
    """

    def __init__(
        self, make_sdk: Callable[[], "openai.AsyncOpenAI"], address: str | None, owned: bool = True
    ) -> None:
        self.tokens: deque[str] = deque(maxlen=8)  # credentials in use that the SDK does not reveal
        self._owned = owned
        self.address = address
        self._make_sdk = make_sdk
        self._thread = threading.local()

    async def connect(self) -> "openai.AsyncOpenAI":
        session = self._session()
        if session.sdk is None:
            async with session.lock:
                if session.sdk is None:
                    # Importing the SDK takes a second, and starting a local model far longer.
                    session.sdk = await anyio.to_thread.run_sync(self._make_sdk, abandon_on_cancel=True)
                    if self._owned:
                        session.keeper = _keep_open(session.sdk)
                        await anext(session.keeper)
        return session.sdk

    async def close(self) -> None:
        """Close this loop's connections. If they were owned, a later request opens new ones."""
        session = self._session()
        del self._thread.session
        if session.keeper is not None:
            await session.keeper.aclose()
        elif session.sdk is not None:
            await session.sdk.close()

    def _session(self) -> _Session:
        loop = anyio.lowlevel.current_token().native_token
        session: _Session | None = getattr(self._thread, "session", None)
        if session is None or session.loop is not loop:
            session = self._thread.session = _Session(loop)
        return session


async def _keep_open(sdk: "openai.AsyncOpenAI") -> AsyncGenerator[None, None]:
    # A loop closes its suspended generators as it ends, so the sockets are freed even without close().
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await sdk.close()


async def exchange(
    sdk: "openai.AsyncOpenAI",
    path: str,
    body: bytes,
    options: "openai.RequestOptions",
    reply: Reply,
    stream: bool,
    tokens: Iterable[str],
) -> AsyncGenerator[str | CreateResult, None]:
    """Post `body`, yield the reply's text and then its result. Failures are ModelErrors that hold no key."""
    import httpx2
    import openai

    options = {**options, "security": {"bearer_auth": True}}  # never fall back on an admin key
    response: httpx2.Response | None = None
    try:
        response = await sdk.post(path, cast_to=httpx2.Response, content=body, options=options, stream=stream)
        async with aclosing(_events(response, reply)) as events:
            async for event in events:
                if event.get("error"):
                    raise server_error(event)
                for text in reply.add(event):
                    yield text
        if not reply.complete:
            raise ModelUnavailableError("The server ended its reply before it was complete.")
        result = reply.result()
    except openai.APIStatusError as error:
        failure = server_error(error.body, error.status_code)
    except (openai.APIConnectionError, httpx2.RequestError) as error:
        cause = error.__cause__ if isinstance(error, openai.APIError) and error.__cause__ else error
        text = f"The connection to {sdk.base_url.netloc.decode()} failed: {type(cause).__name__}: {cause}"
        failure = ModelUnavailableError(text.rstrip(": "))
    except (ModelError, ValueError, TypeError, LookupError, AttributeError) as error:
        if response is None:
            raise
        unreadable = ModelUnavailableError(f"The server's reply does not follow the OpenAI protocol: {error}")
        failure = error if isinstance(error, ModelError) else unreadable
    else:
        yield result
        return
    # Raised outside the handlers, so that the unredacted original is not chained to it.
    raise _redact(failure, [*_credentials(sdk, options), *tokens])


async def _events(response: "httpx2.Response", reply: Reply) -> AsyncGenerator[dict[str, Any], None]:
    """The JSON objects in a response. The SDK's own stream hides `[DONE]`, and fails on an empty event."""
    import httpx2

    source = aiter(httpx2.EventSource(response, _MAX_EVENT_BYTES))
    try:
        if "text/event-stream" not in response.headers.get("content-type", ""):
            body = await response.aread()
            if not body.lstrip().startswith((b"data:", b"event:", b":")):
                yield json.loads(body)
                return
            response.headers["content-type"] = "text/event-stream"  # a stream under another label
        async for event in source:
            data = event.data.strip()
            if data == "[DONE]":
                reply.complete = True
                # Reading to the end lets the connection be used again.
                with anyio.move_on_after(_DRAIN_SECONDS), suppress(httpx2.RequestError):
                    await anext(source, None)
                return
            if data and isinstance(parsed := json.loads(data), dict):
                yield parsed
    finally:
        with (
            anyio.move_on_after(_DRAIN_SECONDS, shield=True),
            suppress(httpx2.RequestError, httpx2.StreamError),
        ):
            await response.aclose()
            # Closing `source` would leave the generators inside it open. A failed read ends them all.
            async for _ in source:
                pass


def _credentials(sdk: "openai.AsyncOpenAI", options: "openai.RequestOptions") -> Iterator[str]:
    yield sdk.api_key
    for fields in sdk.default_query, sdk.default_headers, options.get("headers", {}):
        for name, value in fields.items():
            if isinstance(value, str) and _SECRET_HEADER.search(name.lower()):
                yield value.strip().rpartition(" ")[2]  # after a scheme such as "Bearer"


def _redact(error: ModelError, secrets: Iterable[str]) -> ModelError:
    """A new error like this one, without the credentials that a server may have echoed."""
    text = str(error)
    for secret in secrets:
        if len(secret) > 3:  # anything shorter is a placeholder, and a part of ordinary words
            text = text.replace(secret, "[redacted]")
    return type(error)(text[:2000])

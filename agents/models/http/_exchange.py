"""One request to a model server, and the events of its reply."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import anyio

from .._errors import ModelAuthenticationError, ModelError, ModelUnavailableError, server_error
from .._transcript import Transcript
from .._types import CreateResult
from ._endpoint import Endpoint

if TYPE_CHECKING:
    import httpx2

_MAX_EVENT_BYTES = 64 * 2**20
_DRAIN_SECONDS = 0.2
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")


async def exchange(
    endpoint: Endpoint, path: str, body: bytes, options: Mapping[str, Any], reply: Transcript, stream: bool
) -> AsyncGenerator[str | CreateResult, None]:
    """Post `body`, yield the reply's text and then its result. Failures are ModelErrors that hold no key."""
    sdk: Any = await endpoint.connect()
    import httpx2

    package = import_module(endpoint.package)  # the SDKs come from one generator, and have the same names
    headers = {name: value or package.omit for name, value in endpoint.access.headers.items()}
    options = {**options, "headers": headers | {name.lower(): v for name, v in options["headers"].items()}}
    if endpoint.package == "openai":
        options["security"] = {"bearer_auth": True}  # never fall back on an admin key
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
    except package.APIStatusError as error:
        failure = server_error(error.body, error.status_code)
    except (package.APIConnectionError, httpx2.RequestError) as error:
        cause = error.__cause__ if isinstance(error, package.APIError) and error.__cause__ else error
        text = f"The connection to {sdk.base_url.netloc.decode()} failed: {type(cause).__name__}: {cause}"
        failure = ModelUnavailableError(text.rstrip(": "))
    except (ModelError, ValueError, TypeError, LookupError, AttributeError) as error:
        if response is None:
            raise
        unreadable = ModelUnavailableError(f"The server's reply does not follow its protocol: {error}")
        failure = error if isinstance(error, ModelError) else unreadable
    else:
        yield result
        return
    if isinstance(failure, ModelAuthenticationError) and endpoint.access.advice:
        failure = ModelAuthenticationError(f"{endpoint.access.advice} {failure}")
    # Raised outside the handlers, so that the unredacted original is not chained to it.
    raise redact(failure, [*_credentials(sdk, options), *endpoint.tokens])


async def _events(response: "httpx2.Response", reply: Transcript) -> AsyncGenerator[dict[str, Any], None]:
    """The JSON objects in a response. The SDK's own stream hides `[DONE]`, and fails on an empty event."""
    import httpx2

    kind = response.headers.get("content-type", "")
    source: AsyncIterator[Any] = (
        response.aiter_bytes() if "ndjson" in kind else aiter(httpx2.EventSource(response, _MAX_EVENT_BYTES))
    )
    try:
        if "ndjson" in kind:
            rest = b""
            async for piece in source:  # `aiter_lines` would also break at a U+0085 in the text
                *lines, rest = (rest + piece).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield json.loads(line)
            if rest.strip():
                yield json.loads(rest)
            return
        if "text/event-stream" not in kind:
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


def _credentials(sdk: Any, options: Mapping[str, Any]) -> Iterator[str]:
    yield sdk.api_key or getattr(sdk, "auth_token", None) or ""
    for fields in sdk.default_query, sdk.default_headers, options.get("headers", {}):
        for name, value in fields.items():
            if isinstance(value, str) and _SECRET_HEADER.search(name.lower()):
                yield value.strip().rpartition(" ")[2]  # after a scheme such as "Bearer"


def redact(error: ModelError, secrets: Iterable[str]) -> ModelError:
    """A new error like this one, without the credentials that a server may have echoed."""
    text = str(error)
    for secret in secrets:
        if len(secret) > 3:  # anything shorter is a placeholder, and a part of ordinary words
            text = text.replace(secret, "[redacted]")
    return type(error)(text[:2000])

"""What every request passes first, and every reply last."""

import ipaddress
from hmac import compare_digest
from urllib.parse import unquote, urlsplit

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._errors import explain
from ._shapes import Reply

SLASH = "\x1f"  # in a route's path, one that was percent-encoded. No id can hold this
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types markdown"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Checks who is asking, limits the body, and turns an error into a reply."""

    def __init__(self, app: ASGIApp, *, token: str | None, host_authorizes: bool, body_bytes: int) -> None:
        self._app, self._token, self._body_bytes = app, token, body_bytes
        self._has_credentials = token is not None or host_authorizes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received, replying = 0, False

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal replying
            if message["type"] == "http.response.start":
                replying = True
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if not headers.get("Cache-Control", "").startswith("private"):  # unless a route allows it
                    headers["Cache-Control"] = "no-store"
            await send(message)

        try:
            self._check(Request(scope))
            await self._app(_with_ids_whole(scope), receive_within_limit, send_with_headers)
        except Exception as error:
            if replying:
                raise
            problem = explain(error)
            reply = Reply({"detail": problem.detail}, problem.status_code, problem.headers)
            await reply(scope, receive, send_with_headers)

    def _check(self, request: Request) -> None:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if not self._has_credentials and not _is_local(request):
            raise HTTPException(403, "Without a token, the server answers only on localhost")
        if path in ("/", "/health", "/ready") or path.startswith("/static/"):  # these hold no data
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        has_bearer = scheme.lower() == "bearer"
        if self._token is not None and not (
            has_bearer and compare_digest(bearer.encode("latin-1"), self._token.encode())
        ):
            raise HTTPException(401, "Send the token as a bearer token", {"WWW-Authenticate": "Bearer"})
        # A browser adds cookies to another site's requests, but never a bearer token.
        if not (self._has_credentials and has_bearer) and _is_cross_site(request):
            raise HTTPException(403, "Requests from other sites are refused")
        if (length := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(length))

    def _check_size(self, size: int) -> None:
        if size > self._body_bytes:
            raise HTTPException(413, f"The body is larger than the limit of {self._body_bytes} bytes")


def _with_ids_whole(scope: Scope) -> Scope:
    """Routes match the decoded path, in which the id `a%2Fevents` would end like a route."""
    _, found, raw = (scope.get("raw_path") or b"").partition(b"?")[0].partition(b"/conversations/")
    decoded = unquote(raw.decode("latin-1"))
    if not found or b"%2f" not in raw.lower() or not scope["path"].endswith(decoded):
        return scope
    whole = "/".join(unquote(part).replace("/", SLASH) for part in raw.decode("latin-1").split("/"))
    return {**scope, "path": scope["path"].removesuffix(decoded) + whole}


def _is_local(request: Request) -> bool:
    """A site that points its own name at 127.0.0.1 still sends that name as the Host."""
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    peer = request.client.host if request.client else "localhost"
    return is_loopback(host) and (is_loopback(peer) or peer == "testclient")  # Starlette's, with no socket


def _is_cross_site(request: Request) -> bool:
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")

"""One HTTP route as a tool."""

import json
import re
from collections.abc import Mapping
from functools import cache
from ssl import SSLContext
from typing import Any, Literal, cast
from urllib.parse import quote, urlencode

import anyio
from pydantic import BaseModel

from greenroom.runtime import CancellationToken
from greenroom.state import idempotency_key

from ..messages import schema_to_pydantic_model
from ..models import ParametersSchema, ToolSchema
from ._base import BaseTool
from ._errors import UNKNOWN, ConnectionLostError, ToolError, ToolTimeoutError, ToolValueError

_HOST = re.compile(r"[\w.-]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*")  # a name, IPv4 or IPv6
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_METHODS = ("GET", "POST", "PUT", "DELETE", "PATCH")
_ERROR_EXCERPT = 2000


class HttpTool(BaseTool[BaseModel, Any]):
    """Makes a request from the arguments that `json_schema` describes.

    An argument fills its `{name}` in `path`. The others are the query of a GET or a DELETE, or else the
    JSON body. None reaches the host or a header. Any status but 2xx is an error, and no redirect is followed.
    The call's `idempotency_key()` goes in the header `Idempotency-Key`, unless `headers` has one.

    An argument that is left out is sent only if the schema gives it a default, and one that the schema does
    not name is never sent. One in `path` is refused if it is empty, or has `.` or `..` as a part. In a query,
    a list repeats its name, an object is JSON, and a null is left out. `timeout` is the seconds for the whole
    request, and `max_response_size` the bytes of its reply.
    """

    component_risk = "sends requests to any address that this machine reaches"

    def __init__(
        self,
        name: str,
        host: str,
        port: int,
        json_schema: dict[str, Any],
        headers: dict[str, Any] | None = None,
        description: str = "HTTP tool",
        path: str = "/",
        scheme: Literal["http", "https"] = "http",
        method: Literal["GET", "POST", "PUT", "DELETE", "PATCH"] = "POST",
        return_type: Literal["text", "json"] = "text",
        timeout: float = 5.0,
        *,
        max_response_size: int = 10_000_000,
    ) -> None:
        _check_choice("scheme", scheme, ("http", "https"))
        _check_choice("method", method, _METHODS)
        _check_choice("return_type", return_type, ("text", "json"))
        self.__json_schema = {"type": "object", "properties": {}, **json_schema}
        super().__init__(schema_to_pydantic_model(self.__json_schema, name), object, name, description)
        self.__origin = _origin(scheme, host, port)
        self.__path = _checked_path(path, self.__json_schema["properties"])
        self.__headers = _checked_headers(headers or {})
        self.__method = method
        self.__returns_json = return_type == "json"
        self.__timeout = timeout
        self.__max_response_size = max_response_size

    @property
    def schema(self) -> ToolSchema:
        parameters = cast(ParametersSchema, self.__json_schema)
        return ToolSchema(name=self.name, description=self.description, parameters=parameters, strict=False)

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        given = args.model_dump(mode="json", exclude_unset=True)
        defaults = args.model_dump(mode="json", exclude=set(given), exclude_none=True)
        path, rest = _fill_path(self.__path, given | defaults)
        with cancellation_token.scope(), anyio.move_on_after(self.__timeout):
            if self.__method in ("GET", "DELETE"):
                return await self.__request(path + _query(rest), None)
            return await self.__request(path, rest)
        raise ToolTimeoutError(f"{self.__origin} did not answer within {self.__timeout:g} seconds. {UNKNOWN}")

    async def __request(self, target: str, body: dict[str, Any] | None) -> Any:
        import httpx2

        data, headers = bytearray(), httpx2.Headers(self.__headers)
        headers.setdefault("Idempotency-Key", idempotency_key())
        try:
            async with (
                httpx2.AsyncClient(headers=headers, timeout=None, verify=_tls()) as client,
                client.stream(self.__method, self.__origin + target, json=body) as response,
            ):
                async for chunk in response.aiter_bytes():
                    data += chunk
                    if len(data) > self.__max_response_size:
                        raise ToolValueError(
                            f"The reply is over the limit of {self.__max_response_size:,} bytes"
                        )
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:  # nothing was sent
            raise ConnectionError(f"The request to {self.__origin} failed: {error!r}") from error
        except httpx2.HTTPError as error:
            problem = f"The request to {self.__origin} failed: {error!r}. {UNKNOWN}"
            raise ConnectionLostError(problem) from error
        text = data.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        if not response.is_success:
            raise ToolError(f"HTTP {response.status_code} {response.reason_phrase}: {_excerpt(text)}")
        if not self.__returns_json:
            return text
        try:
            return json.loads(text) if text else None
        except ValueError:
            raise ToolValueError(
                f"The request succeeded, but its reply is not JSON: {_excerpt(text)}"
            ) from None


@cache
def _tls() -> SSLContext:
    """Reading the certificates costs more than a request."""
    import httpx2

    return httpx2.create_ssl_context()


def _check_choice(setting: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{setting} must be one of {', '.join(allowed)}, not {value!r}")


def _origin(scheme: str, host: str, port: int) -> str:
    host = host.removeprefix("[").removesuffix("]")
    if not _HOST.fullmatch(host):  # not shown, since it may hold a password
        raise ValueError("host must be a bare name or address, with no scheme, user, port or path")
    if not 0 < int(port) < 65536:
        raise ValueError(f"port must be from 1 to 65535, not {port}")
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _checked_path(path: str, properties: Mapping[str, Any]) -> str:
    if not path.startswith("/") or "?" in path or "#" in path:
        raise ValueError("path must start with / and hold no ? or #. A query is made from the arguments")
    if unknown := [name for name in _PLACEHOLDER.findall(path) if name not in properties]:
        raise ValueError(f"path has {{{unknown[0]}}}, which is not a property of json_schema")
    return path


def _checked_headers(headers: Mapping[str, Any]) -> dict[str, str]:
    """Checked now, since the HTTP library's error would show the value to the model."""
    for name, value in headers.items():
        is_line = isinstance(value, str) and value.isascii() and value.strip(" ").isprintable()
        if not (is_line and _HEADER_NAME.fullmatch(name)):
            raise ValueError(
                f"The header {name!r} needs a plain name, and one line of ASCII text as its value"
            )
    return {name: value.strip() for name, value in headers.items()}


def _fill_path(template: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The path, and the arguments that it did not use."""

    def fill(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        text = "" if arguments.get(name) is None else _text(arguments[name])
        # Some servers decode a path before they resolve its dots, so escaping the slashes is not enough.
        if not text or {".", ".."} & set(re.split(r"[/\\]", text)):
            raise ToolValueError(f"{name} goes in the path, so it cannot be empty, or have . or .. as a part")
        return quote(text, safe="")

    used = _PLACEHOLDER.findall(template)
    rest = {name: value for name, value in arguments.items() if name not in used}
    return _PLACEHOLDER.sub(fill, template), rest


def _query(arguments: dict[str, Any]) -> str:
    pairs = [
        (name, _text(item))
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return f"?{urlencode(pairs, quote_via=quote)}" if pairs else ""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _excerpt(text: str) -> str:
    left_out = len(text) - _ERROR_EXCERPT
    return f"{text[:_ERROR_EXCERPT]} [{left_out:,} more characters]" if left_out > 0 else text

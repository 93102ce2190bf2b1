"""One set of trusted certificates for every connection. Reading them takes 30 ms, longer than a request."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl import SSLContext


def with_http_client(connection: Mapping[str, Any], make: Callable[..., object]) -> dict[str, Any]:
    """An SDK's options, with a client from `make` unless the user has given one."""
    return {**connection, "http_client": connection.get("http_client") or make(verify=shared_tls())}


def shared_tls() -> "SSLContext":
    return _read(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(maxsize=1)
def _read(file: str | None, folder: str | None) -> "SSLContext":
    """httpx2 finds the arguments in the environment. They are here so that a change of them takes effect."""
    import httpx2

    return httpx2.create_ssl_context()

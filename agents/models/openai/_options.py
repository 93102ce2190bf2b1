"""The settings that the clients take, and how they become a connection."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, SecretStr

from .._encoding import wire_name
from .._errors import ModelAuthenticationError
from .._profiles import profile_for
from ..http._access import NO_KEY, grant, may_use_environment, openai_headers
from ..http._endpoint import Endpoint
from ..http._tls import with_http_client

if TYPE_CHECKING:
    import httpx2
    import openai

_OPENAI = ("OPENAI_API_KEY", "https://api.openai.com/v1")


class RequestOptions(TypedDict, total=False):
    """Sent with each request, under these names, by both APIs."""

    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None
    metadata: Mapping[str, str] | None
    parallel_tool_calls: bool | None
    prompt_cache_key: str | None
    safety_identifier: str | None
    service_tier: str | None
    store: bool | None
    temperature: float | None
    top_logprobs: int | None
    top_p: float | None
    user: str | None


class ChatOptions(RequestOptions, total=False):
    frequency_penalty: float | None
    logit_bias: Mapping[str, int] | None
    logprobs: bool | None
    max_completion_tokens: int | None
    max_tokens: int | None
    n: int | None
    prediction: Mapping[str, Any] | None
    presence_penalty: float | None
    reasoning_effort: str | None
    response_format: Mapping[str, Any] | type[BaseModel] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stream_options: Mapping[str, Any] | None
    verbosity: str | None
    web_search_options: Mapping[str, Any] | None


class ResponsesOptions(RequestOptions, total=False):
    include: Sequence[str] | None
    max_output_tokens: int | None
    reasoning: Mapping[str, Any] | None
    text: Mapping[str, Any] | None
    truncation: str | None


class ConnectionOptions(TypedDict, total=False):
    """Given to the SDK's client."""

    api_key: str | SecretStr | None
    base_url: str | None
    default_headers: Mapping[str, str] | None
    default_query: Mapping[str, object] | None
    http_client: "httpx2.AsyncClient | None"
    max_retries: int | None
    organization: str | None
    project: str | None
    timeout: "float | httpx2.Timeout | None"


def json_format(output: type[BaseModel]) -> dict[str, Any]:
    """A pydantic model as the strict schema that both APIs take."""
    import openai

    schema = openai.pydantic_function_tool(output)["function"]["parameters"]
    return {"name": wire_name(output.__name__), "schema": schema, "strict": True}


def own_headers(connection: Mapping[str, Any]) -> list[str]:
    """The names of the headers that the client's settings give."""
    accounts = [f"OpenAI-{name}" for name in ("organization", "project") if name in connection]
    return [*connection.get("default_headers", ()), *accounts]


def openai_endpoint(model: str, connection: dict[str, Any]) -> Endpoint:
    """The environment is read now, and a missing key is reported at the first request."""
    home = os.environ.get("OPENAI_BASE_URL")
    url = connection.pop("base_url", None) or home
    maker = None if url else profile_for(model).maker
    variable, makers_url = maker or _OPENAI
    borrow = may_use_environment(url, home or makers_url)
    given = connection.pop("api_key", None)
    access = grant(given, variable, borrow=borrow, ambient=openai_headers(), own=own_headers(connection))

    def make_sdk() -> "openai.AsyncOpenAI":
        import openai

        if not (access.key or url):
            raise ModelAuthenticationError(f"There is no key for {model!r}: pass api_key or set {variable}.")
        options = with_http_client(connection, openai.DefaultAsyncHttpx2Client)
        return openai.AsyncOpenAI(api_key=access.key or NO_KEY, base_url=url or makers_url, **options)

    return Endpoint(make_sdk, url or makers_url, "http_client" not in connection, access)

"""The settings that the clients take, and how they become a connection."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, SecretStr

from .._errors import ModelAuthenticationError
from .._info import ModelCapabilities, ModelInfo
from ._endpoint import Endpoint

if TYPE_CHECKING:
    import httpx2
    import openai

_OPENAI = ("OPENAI_API_KEY", None)
# Models whose makers have a compatible server of their own, by the start of their names.
_MAKERS = {
    "gemini-": ("GEMINI_API_KEY", "https://generativelanguage.googleapis.com/v1beta/openai/"),
    "claude-": ("ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/"),
}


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


class ChatModelOptions(TypedDict, total=False):
    """What the model can do, and how it learns who is speaking."""

    add_name_prefixes: bool
    context_window: int
    include_name_in_message: bool
    model_capabilities: ModelCapabilities | None
    model_info: ModelInfo | None


def take(options: dict[str, Any], kind: type) -> dict[str, Any]:
    """Move the keys of a TypedDict out of `options`. None means the default, or for `timeout`, no limit."""
    taken = {name: options.pop(name) for name in kind.__annotations__ if name in options}
    return {name: value for name, value in taken.items() if value is not None or name == "timeout"}


def read_key(key: str | SecretStr | None) -> str | None:
    text = (key.get_secret_value() if isinstance(key, SecretStr) else key or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("The key has a character that cannot be sent in an HTTP header.")
    return text or None


def openai_endpoint(model: str, connection: dict[str, Any]) -> Endpoint:
    """The environment is read now, and a missing key is reported at the first request."""
    url = connection.pop("base_url", None) or os.environ.get("OPENAI_BASE_URL")
    maker = (
        None if url else next((found for start, found in _MAKERS.items() if model.startswith(start)), None)
    )
    variable, makers_url = maker or _OPENAI
    key = read_key(connection.pop("api_key", None) or os.environ.get(variable))

    def make_sdk() -> "openai.AsyncOpenAI":
        import openai

        if not (key or url):
            raise ModelAuthenticationError(f"There is no key for {model!r}: pass api_key or set {variable}.")
        # The SDK insists on a key, though a server of one's own may need none.
        return openai.AsyncOpenAI(api_key=key or "no-key", base_url=url or makers_url, **connection)

    return Endpoint(make_sdk, url, owned="http_client" not in connection)

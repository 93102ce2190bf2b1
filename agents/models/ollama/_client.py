"""A client for Ollama.

It posts through the openai SDK, for its retries. Ollama's own package cannot switch truncation off.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack
from urllib.parse import urlsplit

from pydantic import BaseModel, SecretStr

from .._transcript import Transcript
from ..http._access import NO_KEY, Access, grant, may_use_environment, openai_headers
from ..http._endpoint import Endpoint, Sdk
from ..http._request import Request
from ..http._served import ServedClient
from ..http._target import ModelOptions, Target, take
from ..http._tls import shared_tls
from ._wire import OllamaDialect, OllamaReply

if TYPE_CHECKING:
    import httpx2

_DEFAULT_WINDOW = 8192
_CLOUD = "https://ollama.com"


class RunnerOptions(TypedDict, total=False):
    """The commoner members of the API's `options`, which may be given by their own names."""

    frequency_penalty: float | None
    min_p: float | None
    num_batch: int | None
    num_ctx: int | None
    num_gpu: int | None
    num_keep: int | None
    num_predict: int | None
    num_thread: int | None
    presence_penalty: float | None
    repeat_last_n: int | None
    repeat_penalty: float | None
    seed: int | None
    stop: Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None


class OllamaOptions(RunnerOptions, total=False):
    """Sent with each request. `max_tokens` is `num_predict`, and `response_format` is `format`."""

    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None
    format: str | Mapping[str, Any] | None
    keep_alive: float | str | None
    logprobs: bool | None
    max_tokens: int | None
    options: Mapping[str, Any] | None
    response_format: type[BaseModel] | None
    think: bool | str | None
    top_logprobs: int | None


class OllamaConnection(TypedDict, total=False):
    api_key: str | SecretStr | None
    follow_redirects: bool
    headers: Mapping[str, str] | None
    host: str | None
    max_retries: int | None
    timeout: "float | httpx2.Timeout | None"


class OllamaClientOptions(OllamaConnection, ModelOptions, OllamaOptions):
    pass


class OllamaChatCompletionClient(ServedClient):
    """A model on Ollama, at `host` or else OLLAMA_HOST.

    Each request sets the context size, and one that does not fit raises `ContextOverflowError`.

    `host` and `api_key` default to `OLLAMA_HOST` and `OLLAMA_API_KEY`. The client also takes `headers`,
    `timeout` (none by default), `max_retries`, `follow_redirects`, `keep_alive`, `think`, `format` and
    `options`. Common options, such as `seed` and `num_predict`, may be given by name.

    Left to itself, Ollama drops old messages that do not fit, and pictures that its model can't see. So each
    request switches that trimming off and sets `num_ctx` to `context_window`, which is 8,192 by default. Keep
    the window within what the model was trained for. Before the first picture, the client asks Ollama whether
    the model can see.
    """

    _greenroom_provider = "ollama"
    _greenroom_option_names = frozenset(OllamaOptions.__annotations__)

    def __init__(self, model: str, **options: Unpack[OllamaClientOptions]) -> None:
        rest: dict[str, Any] = dict(options)
        endpoint = _endpoint(take(rest, OllamaConnection))
        about = take(rest, ModelOptions)
        runner = _take_runner_options(rest)
        window = about.setdefault("context_window", runner.get("num_ctx", _DEFAULT_WINDOW))
        if runner.setdefault("num_ctx", window) != window:
            raise ValueError("context_window and num_ctx are the same setting: give one of them.")
        target = Target.of(model, endpoint.address, "ollama", about)
        dialect = OllamaDialect(target.name_prefixes is not False)
        super().__init__(endpoint, dialect, target, {**rest, "options": runner})

    def get_create_args(self) -> Mapping[str, Any]:
        """The model and the settings of each request."""
        return {"model": self.model_name, **self._greenroom_options}

    def _greenroom_path(self, sdk: Sdk, model: str) -> str:
        return "/api/chat"

    def _greenroom_reply(self) -> OllamaReply:
        return OllamaReply()

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        # Left to itself, the server drops old messages, and then old tokens, and says nothing.
        fields: dict[str, Any] = {"truncate": False, "shift": False, **request.options}
        runner = _take_runner_options(fields)
        fields["options"] = {**self._greenroom_options["options"], **runner}
        usual = fields.pop("response_format", None)
        output = usual if request.json_output is None else request.json_output
        if isinstance(output, bool):
            fields["format"] = "json" if output else None
        elif output is not None:
            fields["format"] = output.model_json_schema()
        if request.tools and request.tool_choice != "none":  # the API has no tool_choice
            fields["tools"] = [
                {"type": "function", "function": {key: each for key, each in tool.items() if key != "strict"}}
                for tool in request.tools
            ]
        return fields

    def _greenroom_list_price(self, reply: Transcript, model: str) -> None:
        return None  # what the model's maker charges says nothing of this server


def _take_runner_options(fields: dict[str, Any]) -> dict[str, Any]:
    nested = dict(fields.pop("options", None) or {})
    given = {name: value for name, value in nested.items() if value is not None}
    if (limit := fields.pop("max_tokens", None)) is not None:
        given["num_predict"] = limit
    return given | take(fields, RunnerOptions)


def _address(host: str | None) -> str:
    """Ollama's own reading of a host: with no scheme it is HTTP, by default on port 11434."""
    host = (host or "").strip().rstrip("/")
    if "://" in host:
        return host
    parts = urlsplit(f"http://{host}")
    name = parts.hostname or "127.0.0.1"
    return f"http://{f'[{name}]' if ':' in name else name}:{parts.port or 11434}{parts.path}"


def _endpoint(connection: dict[str, Any]) -> Endpoint:
    home = _address(os.environ.get("OLLAMA_HOST"))
    url = _address(connection.pop("host", home))
    headers = connection.pop("headers", {})
    given = connection.pop("api_key", None)
    borrow = may_use_environment(url, home) or (url == _CLOUD and "OLLAMA_HOST" not in os.environ)
    own = grant(given, "OLLAMA_API_KEY", borrow=borrow, ambient=(), own=headers)
    # What the SDK finds in the environment is OpenAI's, and never for this server.
    clean = grant(own.key or "", "", borrow=False, ambient=openai_headers(), own=headers)
    connection.setdefault("timeout", None)  # loading a model can take any time
    follow_redirects = connection.pop("follow_redirects", True)

    def make_sdk() -> Sdk:
        import openai

        return openai.AsyncOpenAI(
            api_key=own.key or NO_KEY,
            base_url=url,
            default_headers=headers,
            http_client=openai.DefaultAsyncHttpx2Client(
                follow_redirects=follow_redirects, verify=shared_tls()
            ),
            **connection,
        )

    return Endpoint(make_sdk, url, access=Access(own.key, clean.headers, own.advice))

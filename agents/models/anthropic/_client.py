"""Clients for Claude, and for any server with Anthropic's Messages API."""

import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pydantic import SecretStr

from greenroom.runtime import needs_extra

from .._errors import ModelAuthenticationError, ModelRequestError
from .._profiles import profile_for
from .._types import CreateResult, LLMMessage, ToolSchema
from ..http._access import NO_KEY, grant, headers_in, may_use_environment
from ..http._endpoint import Endpoint, Sdk
from ..http._request import Request
from ..http._served import ServedClient
from ..http._target import ModelOptions, Target, take
from ..http._tls import with_http_client
from ..http._workarounds import without
from ._dialect import AnthropicDialect, signatures, with_whole_server_calls, without_thinking
from ._reply import AnthropicReply

if TYPE_CHECKING:
    import anthropic
    import httpx2

_HOME = "https://api.anthropic.com"
_LONGEST_UNSTREAMED = 21_000  # tokens. A longer reply may outlast an idle connection
_SAMPLING = ("temperature", "top_p", "top_k")
_VERSION_WITH_SAMPLING = "2023-06-01"  # the SDK's own version of the API refuses those three on every model
_STALE_THINKING = re.compile(r"signature|thinking.*block|block.*thinking|binding", re.IGNORECASE)


class MessagesOptions(TypedDict, total=False):
    """Sent with each request. `tools` and `tool_choice` are in the API's own form."""

    cache_control: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None
    inference_geo: str | None
    max_tokens: int | None
    metadata: Mapping[str, str] | None
    output_config: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    service_tier: str | None
    speed: str | None
    stop_sequences: Sequence[str] | None
    temperature: float | None
    thinking: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    top_k: int | None
    top_p: float | None


class AnthropicConnection(TypedDict, total=False):
    """Given to the SDK's client."""

    api_key: str | SecretStr | None
    base_url: str | None
    default_headers: Mapping[str, str] | None
    default_query: Mapping[str, object] | None
    http_client: "httpx2.AsyncClient | None"
    max_retries: int | None
    timeout: "float | httpx2.Timeout | None"


class AnthropicClientOptions(AnthropicConnection, ModelOptions, MessagesOptions):
    pass


class BaseAnthropicChatCompletionClient(ServedClient):
    """The Messages API through an SDK client that you built. `create_args` has `model` and any settings."""

    _greenroom_provider = "anthropic"
    _greenroom_option_names = frozenset(MessagesOptions.__annotations__)

    def __init__(
        self,
        client: "anthropic.AsyncAnthropic | Endpoint",
        *,
        create_args: Mapping[str, Any],
        **about: Unpack[ModelOptions],
    ) -> None:
        endpoint = client if isinstance(client, Endpoint) else _borrowed(client)
        options = {**create_args, "max_tokens": create_args.get("max_tokens") or 4096}
        target = Target.of(options.pop("model", None), endpoint.address, "anthropic", about)
        _sampling(target.name, options)
        super().__init__(endpoint, AnthropicDialect(target.name_prefixes is not False), target, options)
        self.__stale: deque[int] = deque(maxlen=4096)  # hashes of the signatures that the server has refused

    def _greenroom_path(self, sdk: Sdk, model: str) -> str:
        return "/v1/messages"

    def _greenroom_reply(self) -> AnthropicReply:
        return AnthropicReply()

    def _greenroom_history(self, messages: Sequence[LLMMessage]) -> Sequence[LLMMessage]:
        return with_whole_server_calls(messages)

    async def _greenroom_call(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        """A thinking block is valid only after the history that it followed, which a context may trim."""
        request = _adapted(request)
        stale = set(self.__stale)
        found = [set(map(hash, signatures(message))) for message in request.messages]
        while True:
            messages = [
                without_thinking(message) if signed & stale else message
                for message, signed in zip(request.messages, found, strict=True)
            ]
            try:
                async with aclosing(super()._greenroom_call(replace(request, messages=messages))) as items:
                    async for item in items:
                        yield item
                return
            except ModelRequestError as error:
                sent = set().union(*found) - stale
                if not (sent and _STALE_THINKING.search(str(error))):
                    raise
                self.__stale.extend(sent)
                stale |= sent

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        import anthropic

        fields = {**request.options, "response_format": None, **dict.fromkeys(_SAMPLING)}
        fields |= (sampling := _sampling(fields["model"], request.options))
        if sampling or fields["extra_body"].keys() & _SAMPLING:
            fields["extra_headers"] = {"anthropic-version": _VERSION_WITH_SAMPLING, **fields["extra_headers"]}
        fields["system"] = "\n".join(m.content for m in request.messages if m.type == "SystemMessage") or None
        if isinstance(request.json_output, type):
            format = {"type": "json_schema", "schema": anthropic.transform_schema(request.json_output)}
            fields["output_config"] = {**(fields.get("output_config") or {}), "format": format}
        fields["tools"] = [*(fields.get("tools") or ()), *map(_tool, request.tools)] or None
        choice: Any = request.tool_choice
        if choice == "auto":
            choice = fields.get("tool_choice") or "auto"
        elif not isinstance(choice, str):
            choice = {"type": "tool", "name": choice["name"]}
        if isinstance(choice, str):
            choice = {"type": "any" if choice == "required" else choice}
        fields["tool_choice"] = choice if fields["tools"] else None
        return fields


class AnthropicChatCompletionClient(BaseAnthropicChatCompletionClient):
    """Claude or, with `base_url`, any server with its API. It needs the `anthropic` extra.

    `api_key` and `base_url` default to ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL.

    ANTHROPIC_AUTH_TOKEN serves in place of a key. The connection's settings are as for
    `OpenAIChatCompletionClient`. Bedrock and Vertex are not supported.

    - `max_tokens` is 4,096 by default, thinking included. Above 21,000 even `create` streams, to keep the
      connection alive.
    - Prompt caching is off until you pass `cache_control={"type": "ephemeral"}`.
    - `thinking`, `output_config`, `stop_sequences`, `metadata`, `service_tier`, `speed` and `inference_geo`
      are the API's request settings.
    - A request with `temperature`, `top_p` or `top_k` asks for version 2023-06-01 of the API, since the SDK's
      own version refuses them. Opus 4.7 and the models from Claude 5 on take none of them, so their client
      raises `ValueError`. `temperature=1` is the default, and is never sent.
    - `tools` and `tool_choice` are in the API's own form, for tools that the server runs.

    Thinking blocks are saved with the history, and go back unchanged. The server refuses a block whose
    earlier history has changed, as when a context trims it. The client then sends the request again without
    the old blocks.

    When the server pauses a turn to run its own tools, the client asks for the rest, and the result has the
    text and the usage of all the parts. After ten continuations, the reply counts as cut short.

    When Claude calls a server's tool beside one of yours, the server runs its tool only once it has your
    results. So give the agent `reflect_on_tool_use` or another tool iteration. If any other message comes
    first, that call is left out of the history.
    """

    def __init__(self, model: str, **options: Unpack[AnthropicClientOptions]) -> None:
        rest: dict[str, Any] = {"model": model, **options}
        connection = take(rest, AnthropicConnection)
        home = os.environ.get("ANTHROPIC_BASE_URL") or _HOME
        url = connection.pop("base_url", None) or home
        by_token = os.environ.get("ANTHROPIC_AUTH_TOKEN") and not os.environ.get("ANTHROPIC_API_KEY")
        access = grant(
            connection.pop("api_key", None),
            "ANTHROPIC_AUTH_TOKEN" if by_token else "ANTHROPIC_API_KEY",
            borrow=may_use_environment(url, home),
            ambient=headers_in("ANTHROPIC_CUSTOM_HEADERS"),
            own=connection.get("default_headers", ()),
        )

        def make_sdk() -> Sdk:
            with needs_extra("anthropic"):
                import anthropic

            if url == _HOME and not (access.key or "default_headers" in connection):
                raise ModelAuthenticationError(
                    f"There is no key for {model!r}: pass api_key or set ANTHROPIC_API_KEY."
                )
            options = with_http_client(connection, anthropic.DefaultAsyncHttpxClient)
            return anthropic.AsyncAnthropic(api_key=access.key or NO_KEY, base_url=url, **options)

        endpoint = Endpoint(make_sdk, url, "http_client" not in connection, access, "anthropic")
        super().__init__(endpoint, **take(rest, ModelOptions), create_args=rest)


def _borrowed(sdk: "anthropic.AsyncAnthropic") -> Endpoint:
    import anthropic

    if not isinstance(sdk, anthropic.AsyncAnthropic):
        raise TypeError(f"client must be an AsyncAnthropic, not {type(sdk).__name__}.")
    return Endpoint(lambda: sdk, str(sdk.base_url), owned=False, package="anthropic")


def _sampling(model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling settings that ask for something. A temperature of 1 is what every model has anyway."""
    given = {name: options[name] for name in _SAMPLING if options.get(name) is not None}
    if given.get("temperature") == 1:
        del given["temperature"]
    if given and not profile_for(model).takes_sampling:
        raise ValueError(
            f"{model} takes no {' or '.join(given)}. Leave that out, and steer it with the prompt."
        )
    return given


def _adapted(request: Request) -> Request:
    options, output = request.options, request.json_output
    if output is None and (options.get("response_format") or {}).get("type") == "json_object":
        request = replace(request, json_output=True)
    if isinstance(output, type) and _has_open_object(output.model_json_schema()):
        request = without(["schemas"], request)  # the server would allow only an empty one
    return replace(request, stream=request.stream or (options["max_tokens"] or 0) > _LONGEST_UNSTREAMED)


def _has_open_object(schema: Any) -> bool:
    if isinstance(schema, dict):
        return bool(schema.get("additionalProperties")) or any(map(_has_open_object, schema.values()))
    return isinstance(schema, list) and any(map(_has_open_object, schema))


def _tool(tool: ToolSchema) -> dict[str, Any]:
    import anthropic

    schema: dict[str, Any] = {"type": "object", "properties": {}}
    schema.update(tool.get("parameters", {}))
    fields = {"name": tool["name"], "description": tool.get("description", ""), "input_schema": schema}
    if tool.get("strict"):
        return {**fields, "input_schema": anthropic.transform_schema(schema), "strict": True}
    return fields

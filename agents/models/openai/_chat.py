"""Clients for the Chat Completions API."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ClassVar, Unpack
from urllib.parse import quote

from pydantic import SecretStr

from .._errors import ModelAuthenticationError, ModelRequestError
from .._info import ModelFamily
from .._types import CreateResult
from ..http._access import NO_KEY, grant, may_use_environment, openai_headers, read_key
from ..http._endpoint import Endpoint, Sdk
from ..http._request import Request
from ..http._served import ServedClient
from ..http._target import ModelOptions, Target, take
from ..http._tls import with_http_client
from ._chat_dialect import ChatDialect
from ._chat_reply import ChatReply
from ._options import (
    ChatOptions,
    ConnectionOptions,
    json_format,
    openai_endpoint,
    own_headers,
)
from ._rerouted import WANTS_RESPONSES, Rerouted

if TYPE_CHECKING:
    import openai


class ChatModelOptions(ModelOptions, total=False):
    include_name_in_message: bool


class ChatClientOptions(ConnectionOptions, ChatModelOptions, ChatOptions):
    pass


class BaseOpenAIChatCompletionClient(ServedClient):
    """Chat Completions through an SDK client that you built. `create_args` has `model` and any settings."""

    _greenroom_api: ClassVar[str] = "openai"
    _greenroom_provider = "openai"
    _greenroom_option_names = frozenset(ChatOptions.__annotations__)

    def __init__(
        self,
        client: "openai.AsyncOpenAI | Endpoint",
        *,
        create_args: Mapping[str, Any],
        include_name_in_message: bool = True,
        **about: Unpack[ModelOptions],
    ) -> None:
        endpoint = (
            client
            if isinstance(client, Endpoint)
            else Endpoint(lambda: client, str(client.base_url), owned=False)
        )
        options = dict(create_args)
        target = Target.of(options.pop("model", None), endpoint.address, self._greenroom_api, about)
        dialect = ChatDialect(target.profile, include_name_in_message, target.name_prefixes)
        super().__init__(endpoint, dialect, target, options)
        self.__target = target
        self.__responses: Rerouted | None = None
        self.__rerouted: set[tuple[str, bool]] = set()  # each model, and whether the request has tools

    async def _greenroom_call(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        """OpenAI's newer models take tools, and a few take any request, only through the Responses API."""
        kind, started = (request.options["model"], bool(request.tools)), False
        if kind not in self.__rerouted:
            try:
                async with aclosing(super()._greenroom_call(request)) as items:
                    async for item in items:
                        started = True
                        yield item
                return
            except ModelRequestError as error:
                if started or not WANTS_RESPONSES.search(str(error)):
                    raise
        self.__responses = self.__responses or Rerouted(self, self.__target)
        async with aclosing(self.__responses.send(request)) as items:
            async for item in items:
                self.__rerouted.add(kind)
                yield item

    def _greenroom_path(self, sdk: Sdk, model: str) -> str:
        import openai

        # The SDK would find the deployment's name in the body, but ours is already encoded.
        if isinstance(sdk, openai.AsyncAzureOpenAI) and "/deployments" not in sdk.base_url.path:
            return f"/deployments/{quote(model, safe='')}/chat/completions"
        return "/chat/completions"

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        fields = {**self._greenroom_usage_options(True), **request.options}
        if not request.stream:
            del fields["stream_options"]
        output = fields.get("response_format") if request.json_output is None else request.json_output
        if isinstance(output, bool):
            fields["response_format"] = {"type": "json_object" if output else "text"}
        elif isinstance(output, type):
            fields["response_format"] = {"type": "json_schema", "json_schema": json_format(output)}
        if request.tools:
            blank = {"description": "", "parameters": {}, "strict": False}
            fields["tools"] = [{"type": "function", "function": {**blank, **tool}} for tool in request.tools]
            choice = request.tool_choice
            fields["tool_choice"] = (
                choice
                if isinstance(choice, str)
                else {"type": "function", "function": {"name": choice["name"]}}
            )
        return fields

    def _greenroom_usage_options(self, include_usage: bool) -> dict[str, Any]:
        return {"stream_options": {"include_usage": True} if include_usage else None}

    def _greenroom_reply(self) -> ChatReply:
        return ChatReply(think_tags=self.model_info["family"] == ModelFamily.R1)


class OpenAIChatCompletionClient(BaseOpenAIChatCompletionClient):
    """A model at OpenAI or, with `base_url`, on any compatible server.

    `api_key` and `base_url` default to OPENAI_API_KEY and OPENAI_BASE_URL.

    A server of your own needs no key, and `api_key=""` sends none. With no URL, a `gemini-` or `claude-`
    model goes to its maker, with GEMINI_API_KEY or ANTHROPIC_API_KEY.

    `timeout`, `max_retries`, `organization`, `project`, `default_headers`, `default_query` and `http_client`
    are as in the `openai` SDK. `temperature`, `max_tokens`, `seed`, `reasoning_effort` and so on are the
    API's request settings. `include_name_in_message`, which is on by default, sends a user message's `source`
    as its `name`, with a stand-in for a name that servers would refuse.

    OpenAI's newer models take tools only through the Responses API. When the server says so, a chat client
    sends that request there, and later ones like it too. It translates settings such as `max_tokens`. A
    setting that the Responses API lacks, such as `seed` or `stop`, raises `ModelRequestError`.

    - If a server sends null or empty chunks, many fields in one, or a blank `delta` beside a whole `message`,
      the client reads them all.
    - If a server omits or repeats the indexes or ids of tool calls, the client keeps the calls apart, each
      with an id of its own.
    - If a server sends empty arguments, or would fail on malformed ones in the history, the client makes them
      `{}`.
    - If a server wants thought signatures or reasoning back, the client keeps them in `provider_data`, which
      is saved with the state.
    - If a server takes only one system message, the client joins them, if you pass a `model_info` without
      `multiple_system_messages=True`.
    - If a server rejects `stream_options`, the client leaves it out if you pass `stream_options=None`.
      Streams may then report no usage.
    - If a server stops with neither a finish reason nor `[DONE]`, the client raises `ModelUnavailableError`.
    """

    def __init__(self, model: str, **options: Unpack[ChatClientOptions]) -> None:
        rest: dict[str, Any] = {"model": model, **options}
        endpoint = openai_endpoint(model, take(rest, ConnectionOptions))
        super().__init__(endpoint, **take(rest, ChatModelOptions), create_args=rest)


class AzureOpenAIChatCompletionClient(BaseOpenAIChatCompletionClient):
    """A deployment on Azure OpenAI, by default the one named like the model.

    The endpoint, the API version and the credentials default to the SDK's environment variables.

    Their settings are `azure_endpoint`, `azure_deployment`, `api_version`, `azure_ad_token` and
    `azure_ad_token_provider`. The rest are those of `OpenAIChatCompletionClient`.
    """

    _greenroom_provider = "azure.ai.openai"

    def __init__(
        self,
        model: str,
        *,
        azure_endpoint: str | None = None,
        azure_deployment: str | None = None,
        api_version: str | None = None,
        azure_ad_token: str | SecretStr | None = None,
        azure_ad_token_provider: Callable[[], str | Awaitable[str]] | None = None,
        **options: Unpack[ChatClientOptions],
    ) -> None:
        rest: dict[str, Any] = {"model": model, **options}
        connection = take(rest, ConnectionOptions)
        home = os.environ.get("AZURE_OPENAI_ENDPOINT")
        if "base_url" not in connection:
            azure_endpoint = azure_endpoint or home
        url = connection.get("base_url") or azure_endpoint
        borrow = may_use_environment(url, home)
        given = connection.pop("api_key", None)
        if borrow and given is None and not (azure_ad_token or azure_ad_token_provider):
            azure_ad_token = os.environ.get("AZURE_OPENAI_AD_TOKEN")
        fixed_token = read_key(azure_ad_token)
        by_token = bool(azure_ad_token_provider or fixed_token)
        own = own_headers(connection) + ["Authorization"] * by_token
        access = grant(
            (given or "") if by_token else given,
            "AZURE_OPENAI_API_KEY",
            borrow=borrow,
            ambient=openai_headers(),
            own=own,
            header="api-key",
        )

        async def token() -> str:
            given = azure_ad_token_provider() if azure_ad_token_provider else fixed_token or ""
            text = given if isinstance(given, str) else await given
            if text not in endpoint.tokens:
                endpoint.tokens.append(text)
            return text

        connection.update(
            api_key=access.key or (None if by_token else NO_KEY),
            azure_endpoint=azure_endpoint,
            azure_deployment=azure_deployment,
            api_version=api_version,
            azure_ad_token_provider=token if by_token else None,
        )

        def make_sdk() -> "openai.AsyncOpenAI":
            import openai

            try:
                return openai.AsyncAzureOpenAI(
                    **with_http_client(connection, openai.DefaultAsyncHttpx2Client)
                )
            except openai.OpenAIError as error:
                raise ModelAuthenticationError(str(error)) from None

        address = f"{url}/openai/deployments/{azure_deployment}" if azure_deployment else url
        endpoint = Endpoint(make_sdk, address, "http_client" not in connection, access)
        super().__init__(endpoint, **take(rest, ChatModelOptions), create_args=rest)

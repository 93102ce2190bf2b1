"""What the clients of model servers have in common."""

import json
import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from typing import Any, ClassVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from greenroom.runtime import CancellationToken
from greenroom.state._internal import without_secrets

from .._encoding import Dialect, encode_history, estimate_tokens, to_json
from .._errors import ModelRequestError
from .._metered import MeteredClient
from .._prices import list_price, own_price
from .._profiles import Feature
from .._recording import ends_with_result, is_read_under
from .._transcript import Transcript
from .._types import CreateResult, JsonOutput, LLMMessage, RequestUsage, ToolChoice, Tools, schema_of
from ._endpoint import Endpoint, Sdk
from ._exchange import exchange
from ._pictures import has_pictures, require_sight, with_advice
from ._request import Request, check_request, conform, restore_names, with_plain_tools
from ._target import Target
from ._workarounds import refused_feature, without

_logger = logging.getLogger("greenroom.models")

_MOST_CONTINUATIONS = 10  # of a reply that the server keeps pausing. After them it counts as cut short


class ServedClient(MeteredClient):
    """A model behind HTTP. A subclass says how its API writes a request and reads a reply."""

    _greenroom_history_key: ClassVar[str] = "messages"
    _greenroom_option_names: ClassVar[frozenset[str]]

    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, target: Target, options: Mapping[str, Any]
    ) -> None:
        if unknown := options.keys() - self._greenroom_option_names:
            raise TypeError(f"{type(self).__name__} got {_unknown(unknown)}")
        super().__init__(target.info)
        self.model_name = target.name
        self._greenroom_endpoint = endpoint
        self.__dialect = dialect
        self.__target = target
        self._greenroom_options = dict(options)
        # What the server has refused, by model. `model_info` stays as it is, or a replay would differ.
        self.__refused: dict[str, frozenset[Feature]] = {}
        self.__sighted: set[str] = set()

    @abstractmethod
    def _greenroom_path(self, sdk: Sdk, model: str) -> str: ...

    @abstractmethod
    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
        """The body, but for the history."""

    @abstractmethod
    def _greenroom_reply(self) -> Transcript: ...

    def _greenroom_history(self, messages: Sequence[LLMMessage]) -> Sequence[LLMMessage]:
        """The last word on the messages, once every workaround has added its own."""
        return messages

    @property
    def _greenroom_window(self) -> int:
        return self.__target.context_window

    async def create(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
    ) -> CreateResult:
        request = self._greenroom_request(
            messages, tools, tool_choice, json_output, extra_create_args, stream=False
        )
        with cancellation_token.scope() if cancellation_token else nullcontext():
            (result,) = [
                item async for item in self._greenroom_call(request) if isinstance(item, CreateResult)
            ]
        return result

    @ends_with_result
    async def create_stream(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Tools = (),
        tool_choice: ToolChoice = "auto",
        json_output: JsonOutput = None,
        extra_create_args: Mapping[str, Any] = {},
        cancellation_token: CancellationToken | None = None,
        include_usage: bool | None = None,
        max_consecutive_empty_chunk_tolerance: int = 0,
    ) -> AsyncGenerator[str | CreateResult, None]:
        """Yield the text as it comes, with reasoning between `<think>` tags, and then the result.

        Empty chunks are always skipped, whatever the tolerance; it is there for AutoGen's programs.
        """
        if include_usage is not None:
            extra_create_args = {**extra_create_args, **self._greenroom_usage_options(include_usage)}
        request = self._greenroom_request(
            messages, tools, tool_choice, json_output, extra_create_args, stream=True
        )
        token = None if cancellation_token and is_read_under(cancellation_token) else cancellation_token
        async with aclosing(self._greenroom_call(request)) as items:
            while (item := await (_next(items, token) if token else anext(items, None))) is not None:
                yield item

    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        """An estimate that needs no tokenizer. A result's `usage` has the server's own count."""
        return sum(map(estimate_tokens, messages)) + sum(len(json.dumps(schema_of(t))) // 4 for t in tools)

    async def close(self) -> None:
        await self._greenroom_endpoint.close()

    def describe_model(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._greenroom_options.items() if name != "extra_headers"}
        details = {"server": self._greenroom_endpoint.address, "settings": settings}
        return {
            **super().describe_model(),
            **without_secrets(to_jsonable_python(details, fallback=_described)),
        }

    def _greenroom_identity(self) -> object:
        names = [self.__target.name_prefixes, getattr(self.__dialect, "name_field", None)]
        return [
            super()._greenroom_identity(),
            self._greenroom_endpoint.address,
            self._greenroom_options,
            names,
        ]

    def _greenroom_usage_options(self, include_usage: bool) -> dict[str, Any]:
        return {}

    def _greenroom_request(
        self,
        messages: Sequence[LLMMessage],
        tools: Tools,
        tool_choice: ToolChoice,
        json_output: JsonOutput,
        extra: Mapping[str, Any],
        stream: bool,
    ) -> Request:
        if unknown := extra.keys() - self._greenroom_option_names - {"model", "timeout"}:
            raise ValueError(f"extra_create_args has {_unknown(unknown)}")
        options = {"model": self.model_name, **self._greenroom_options, **extra}
        for name in "extra_body", "extra_headers":
            options[name] = {**(self._greenroom_options.get(name) or {}), **(extra.get(name) or {})}
        schemas = [schema_of(tool) for tool in tools]
        choice = tool_choice if isinstance(tool_choice, str) else schema_of(tool_choice)
        info = self.model_info
        request = Request(
            conform(messages, self.__target.profile, info), schemas, choice, json_output, options, stream
        )
        if "schemas" not in self.__target.certain:
            info = {**info, "json_output": True, "structured_output": True}  # the prompt can ask for these
        check_request(request, info)
        return request

    async def _greenroom_call(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        model = request.options["model"]
        if self.__target.profile.drops_pictures and model not in self.__sighted and has_pictures(request):
            await require_sight(self._greenroom_endpoint, request)
            self.__sighted.add(model)
        refused = known = self.__refused.get(model, self.__target.profile.refuses)
        while True:
            attempt, started = without(refused, request), False
            try:
                async with aclosing(self.__send(attempt)) as items:
                    async for item in items:
                        started = True
                        if refused != known:  # only a success shows that the complaint was read rightly
                            lacks = ", ".join(sorted(refused - known))
                            _logger.warning("%s refused %s, so its requests now do without.", model, lacks)
                            self.__refused[model] = known = refused
                        yield item
                return
            except ModelRequestError as error:
                if advised := with_advice(error, attempt):
                    raise advised from None
                feature = refused_feature(error, attempt, self.__target.certain | refused)
                if started or feature is None:
                    raise
                refused |= {feature}

    async def __send(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        sdk = await self._greenroom_endpoint.connect()
        fields = {
            name: value
            for name, value in self._greenroom_fields(
                with_plain_tools(request, self.__target.profile)
            ).items()
            if value is not None
        }
        options = {"headers": fields.pop("extra_headers")}
        if "timeout" in fields:
            options["timeout"] = fields.pop("timeout")
        if not request.tools:
            fields.pop("parallel_tool_calls", None)
        fields.update(fields.pop("extra_body"), stream=request.stream)
        messages = self._greenroom_history(request.messages)
        model, path = request.options["model"], self._greenroom_path(sdk, fields["model"])
        reply, said, spent = self._greenroom_reply(), list[LLMMessage](), list[RequestUsage]()
        try:
            while True:
                history = encode_history([*messages, *said] if said else messages, self.__dialect)
                body = b'{"%b":%b,%b' % (self._greenroom_history_key.encode(), history, to_json(fields)[1:])
                async with aclosing(
                    exchange(self._greenroom_endpoint, path, body, options, reply, request.stream)
                ) as items:
                    async for item in items:
                        if isinstance(item, CreateResult):
                            result = item
                        else:
                            yield item
                result.usage.model = result.usage.model or model
                result.usage.cost_usd = self.__price(reply, model)
                spent.append(result.usage)
                if len(spent) > _MOST_CONTINUATIONS or (more := reply.continuation()) is None:
                    break
                said, fields, reply = [more.said], fields | more.fields, more.rest
        finally:
            if spent:  # the parts of a reply are paid for, even if the rest fails
                self._greenroom_spend(usage := sum(spent[1:], spent[0]))
        result.usage = usage
        restore_names(result, request)
        yield result

    def __price(self, reply: Transcript, model: str) -> float | None:
        usage, prices = reply.usage, self.__target.prices
        if not usage.prompt_tokens and (prices is None or any(prices.values())):
            return None  # the server reported nothing
        if prices is not None:
            return own_price(usage, prices)
        return self._greenroom_list_price(reply, model)

    def _greenroom_list_price(self, reply: Transcript, model: str) -> float | None:
        return list_price(
            reply.usage, model, self._greenroom_endpoint.address, reply.hour_writes, reply.price_context
        )


async def _next(
    items: AsyncGenerator[str | CreateResult, None], token: CancellationToken
) -> str | CreateResult | None:
    with token.scope():  # which may not span a yield
        return await anext(items, None)


def _unknown(names: set[str]) -> str:
    return f"unknown arguments: {', '.join(sorted(names))}. A server's own settings go in extra_body."


def _described(value: object) -> object:
    is_model = isinstance(value, type) and issubclass(value, BaseModel)
    return value.model_json_schema() if is_model else type(value).__name__  # type: ignore[attr-defined]

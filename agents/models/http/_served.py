"""What the clients of model servers have in common."""

import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import BaseModel

from greenroom.runtime import CancellationToken

from .._encoding import Dialect, encode_history, estimate_tokens, wire_name, with_one_system_message
from .._errors import ModelRequestError
from .._image import Image
from .._info import ModelInfo
from .._metered import MeteredClient
from .._types import CreateResult, JsonOutput, LLMMessage, ToolChoice, Tools, ToolSchema, schema_of
from ._endpoint import Endpoint, Sdk
from ._exchange import Reply, exchange

DEFAULT_CONTEXT_WINDOW = 128_000


@dataclass(frozen=True)
class Request:
    """One call, in no API's terms. `options` are the client's settings with the call's on top."""

    messages: Sequence[LLMMessage]
    tools: list[ToolSchema]
    tool_choice: str | ToolSchema
    json_output: JsonOutput
    options: dict[str, Any]
    stream: bool


class ServedClient(MeteredClient):
    """A model behind HTTP. A subclass says how its API writes a request and reads a reply."""

    _history_key: ClassVar[str]
    _option_names: ClassVar[frozenset[str]]

    def __init__(
        self,
        endpoint: Endpoint,
        dialect: Dialect,
        model: str,
        model_info: ModelInfo,
        context_window: int,
        options: Mapping[str, Any],
    ) -> None:
        if unknown := options.keys() - self._option_names:
            raise TypeError(f"{type(self).__name__} got {_unknown(unknown)}")
        super().__init__(model_info, context_window)
        self.model_name = model
        self._endpoint = endpoint
        self._dialect = dialect
        self._options = dict(options)

    @abstractmethod
    def _path(self, sdk: Sdk, model: str) -> str: ...

    @abstractmethod
    def _fields(self, request: Request) -> dict[str, Any]:
        """The body, but for the history."""

    @abstractmethod
    def _reply(self) -> Reply: ...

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
        request = self._request(messages, tools, tool_choice, json_output, extra_create_args, stream=False)
        with cancellation_token.scope() if cancellation_token else nullcontext():
            (result,) = [item async for item in self._call(request) if isinstance(item, CreateResult)]
        return result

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
            extra_create_args = {**extra_create_args, **self._usage_options(include_usage)}
        request = self._request(messages, tools, tool_choice, json_output, extra_create_args, stream=True)
        async with aclosing(self._call(request)) as items:
            while True:
                with cancellation_token.scope() if cancellation_token else nullcontext():
                    item = await anext(items, None)
                if item is None:
                    return
                yield item

    def count_tokens(self, messages: Sequence[LLMMessage], *, tools: Tools = ()) -> int:
        """An estimate that needs no tokenizer. A result's `usage` has the server's own count."""
        return sum(map(estimate_tokens, messages)) + sum(len(json.dumps(schema_of(t))) // 4 for t in tools)

    async def close(self) -> None:
        await self._endpoint.close()

    def _usage_options(self, include_usage: bool) -> dict[str, Any]:
        return {}

    def _settings(self) -> object:
        return [self._endpoint.address, repr(self._dialect), self._options]

    def _request(
        self,
        messages: Sequence[LLMMessage],
        tools: Tools,
        tool_choice: ToolChoice,
        json_output: JsonOutput,
        extra: Mapping[str, Any],
        stream: bool,
    ) -> Request:
        if unknown := extra.keys() - self._option_names - {"model", "timeout"}:
            raise ValueError(f"extra_create_args has {_unknown(unknown)}")
        options = {"model": self.model_name, **self._options, **extra}
        for name in "extra_body", "extra_headers":
            options[name] = {**(self._options.get(name) or {}), **(extra.get(name) or {})}
        schemas = [schema_of(tool) for tool in tools]
        choice = tool_choice if isinstance(tool_choice, str) else schema_of(tool_choice)
        request = Request(messages, schemas, choice, json_output, options, stream)
        _check_tools(request)
        _check_abilities(request, self.model_info)
        if self.model_info.get("multiple_system_messages"):
            return request
        return replace(request, messages=with_one_system_message(messages))

    async def _call(self, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        sdk = await self._endpoint.connect()
        started = False
        while True:
            try:
                async with aclosing(self._send(sdk, request)) as items:
                    async for item in items:
                        started = True
                        if isinstance(item, CreateResult):
                            self._spend(item.usage)
                        yield item
                return
            except ModelRequestError as error:
                # Some servers refuse a history with tool calls unless tools are defined. An agent that
                # was handed such a history has none, so name the ones it shows, and forbid their use.
                if started or request.tools or "tool" not in str(error).lower():
                    raise
                request = replace(request, tools=_tools_used(request.messages), tool_choice="none")
                if not request.tools:
                    raise

    def _send(self, sdk: Sdk, request: Request) -> AsyncGenerator[str | CreateResult, None]:
        fields = {name: value for name, value in self._fields(request).items() if value is not None}
        options = {"headers": fields.pop("extra_headers")}
        if "timeout" in fields:
            options["timeout"] = fields.pop("timeout")
        if not request.tools:
            fields.pop("parallel_tool_calls", None)
        fields.update(fields.pop("extra_body"), stream=request.stream)
        history = encode_history(request.messages, self._dialect)
        body = b'{"%b":%b,%b' % (self._history_key.encode(), history, json.dumps(fields)[1:].encode())
        path = self._path(sdk, fields["model"])
        return exchange(self._endpoint, path, body, options, self._reply(), request.stream)


def _unknown(names: set[str]) -> str:
    return f"unknown arguments: {', '.join(sorted(names))}. A server's own settings go in extra_body."


def _check_tools(request: Request) -> None:
    names = [tool["name"] for tool in request.tools]
    for name in names:
        if not name or name != wire_name(name):
            raise ValueError(f"The tool name {name!r} must be 1 to 64 letters, digits, '_' or '-'.")
    choice = request.tool_choice
    if isinstance(choice, str):
        if choice not in ("auto", "required", "none"):
            raise ValueError(f"tool_choice must be 'auto', 'required', 'none' or a tool, not {choice!r}.")
    elif choice["name"] not in names:
        raise ValueError(f"tool_choice names {choice['name']!r}, which is not among the tools.")


def _check_abilities(request: Request, info: ModelInfo) -> None:
    output = request.json_output
    structured = isinstance(output, type) and issubclass(output, BaseModel)
    if not (structured or output is None or isinstance(output, bool)):
        raise ValueError(f"json_output must be a bool or a pydantic model class, not {output!r}.")
    lacking = {
        "function_calling": request.tools and not info["function_calling"],
        "json_output": output is True and not info["json_output"],
        "structured_output": structured and not info["structured_output"],
        "vision": not info["vision"] and any(map(_has_image, request.messages)),
    }
    for ability, lacks in lacking.items():
        if lacks:
            raise ValueError(f"The call needs {ability}, which the client's model_info says the model lacks.")


def _has_image(message: LLMMessage) -> bool:
    return isinstance(message.content, list) and any(isinstance(part, Image) for part in message.content)


def _tools_used(messages: Sequence[LLMMessage]) -> list[ToolSchema]:
    names = {
        call.name
        for message in messages
        if message.type == "AssistantMessage" and isinstance(message.content, list)
        for call in message.content
    }
    return [{"name": name, "parameters": {"type": "object", "properties": {}}} for name in sorted(names)]

"""A client for the Responses API."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

from .._encoding import wire_name, with_speaker
from .._errors import server_error
from .._info import ModelInfo, assumed_info
from .._transcript import Transcript
from .._types import CreateResult, FunctionCall, LLMMessage
from ..http._endpoint import Sdk
from ..http._served import DEFAULT_CONTEXT_WINDOW, Request, ServedClient
from ._options import ConnectionOptions, ResponsesOptions, json_format, openai_endpoint, take


class ResponsesClientOptions(ConnectionOptions, ResponsesOptions):
    pass


class OpenAIResponsesClient(ServedClient):
    """A model behind OpenAI's Responses API, where the newest models can both reason and call tools.

    Each request carries the whole history, and by default the server stores nothing. The API has no field
    for a speaker's name: `add_name_prefixes` puts it in the text.
    """

    _history_key = "input"
    _option_names = frozenset(ResponsesOptions.__annotations__)

    def __init__(
        self,
        model: str,
        *,
        model_info: ModelInfo | None = None,
        add_name_prefixes: bool = True,
        context_window: int = DEFAULT_CONTEXT_WINDOW,
        **options: Unpack[ResponsesClientOptions],
    ) -> None:
        rest: dict[str, Any] = dict(options)
        endpoint = openai_endpoint(model, take(rest, ConnectionOptions))
        dialect = _ResponsesDialect(add_name_prefixes)
        super().__init__(endpoint, dialect, model, model_info or assumed_info(model), context_window, rest)

    def _path(self, sdk: Sdk, model: str) -> str:
        return "/responses"

    def _fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"store": False, **request.options}
        if (output := request.json_output) is not None:
            if isinstance(output, bool):
                format = {"type": "json_object" if output else "text"}
            else:
                format = {"type": "json_schema", **json_format(output)}
            fields["text"] = {**(fields.get("text") or {}), "format": format}
        if request.tools:
            blank = {"type": "function", "parameters": {"type": "object", "properties": {}}, "strict": False}
            fields["tools"] = [{**blank, **tool} for tool in request.tools]
            choice = request.tool_choice
            fields["tool_choice"] = (
                choice if isinstance(choice, str) else {"type": "function", "name": choice["name"]}
            )
        return fields

    def _reply(self) -> "_ResponsesReply":
        return _ResponsesReply()


@dataclass(frozen=True)
class _ResponsesDialect:
    name_in_text: bool

    def items(self, message: LLMMessage) -> list[dict[str, Any]]:
        if message.type == "SystemMessage":
            return [{"role": "system", "content": message.content}]
        if message.type == "FunctionExecutionResultMessage":
            return [
                {"type": "function_call_output", "call_id": r.call_id, "output": r.content}
                for r in message.content
            ]
        if message.type == "UserMessage":
            content = with_speaker(message) if self.name_in_text else message.content
            if isinstance(content, str):
                return [{"role": "user", "content": content}]
            parts = [
                {"type": "input_text", "text": part}
                if isinstance(part, str)
                else {"type": "input_image", "image_url": part.data_uri, "detail": "auto"}
                for part in content
            ]
            return [{"role": "user", "content": parts}]
        if isinstance(message.content, str):
            return [{"role": "assistant", "content": message.content}]
        return list(self._calls(message.content, message.thought))

    def _calls(self, calls: list[FunctionCall], thought: str | None) -> Iterator[dict[str, Any]]:
        kept = [call.provider_data or {} for call in calls]
        if thought and not any("responses_before" in data for data in kept):
            yield {"role": "assistant", "content": thought}
        for call, data in zip(calls, kept, strict=True):
            yield from data.get("responses_before", ())
            yield {
                **data.get("responses_call", {}),
                "type": "function_call",
                "call_id": call.id,
                "name": wire_name(call.name) or "_",
                "arguments": call.arguments or "{}",
            }


class _ResponsesReply(Transcript):
    """Deltas are only shown. The result is made from the finished items."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[dict[str, Any]] = []

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        match event.get("type"):
            case "response.output_text.delta":
                yield from self.say(event.get("delta") or "")
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                yield from self.think(event.get("delta") or "")
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                yield from self._finish(event["response"])
            case "error":
                raise server_error(event)
            case None if "output" in event:
                yield from self._finish(event)

    def _finish(self, response: dict[str, Any]) -> Iterator[str]:
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise server_error(response.get("error"))
        self.complete = True
        self._items = response.get("output") or self._items
        usage = response.get("usage") or {}
        self.count(usage.get("input_tokens"), usage.get("output_tokens"))
        self.finish_reason = "stop"
        if response.get("status") == "incomplete":
            filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.finish_reason = "content_filter" if filtered else "length"
        yield from self.stop_thinking()
        if not self.text:
            yield from self.say(self._joined("message", "text"))

    def result(self) -> CreateResult:
        self.text = self._joined("message", "text") or self.text
        self.reasoning = self._joined("reasoning", "text", "\n\n") or self.reasoning
        self.refusal = self._joined("message", "refusal")
        for part in self._parts("message"):
            self.weigh(part.get("logprobs"))
        calls: list[FunctionCall] = []
        before: list[dict[str, Any]] = []
        reasoned = any(item["type"] == "reasoning" for item in self._items)
        for item in self._items:
            if item["type"] != "function_call":
                before.append({name: value for name, value in item.items() if value is not None})
                continue
            # Reasoning must come back as it was sent, followed by the same items under the same ids.
            data = {
                "responses_before": before,
                "responses_call": {"id": item["id"]} if item.get("id") else {},
            }
            calls.append(
                FunctionCall(
                    item.get("call_id") or "",
                    item.get("arguments") or "",
                    item["name"],
                    data if reasoned else None,
                )
            )
            before = []
        return self.conclude(calls)

    def _parts(self, kind: str) -> Iterator[dict[str, Any]]:
        for item in self._items:
            if item["type"] == kind:
                yield from item.get("summary") or item.get("content") or ()

    def _joined(self, kind: str, field: str, separator: str = "") -> str:
        return separator.join(part.get(field) or "" for part in self._parts(kind))

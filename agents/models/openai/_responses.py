"""A client for the Responses API."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

from .._encoding import call_arguments, call_name, with_speaker
from .._errors import ModelRequestError, server_error
from .._transcript import Transcript
from .._types import CreateResult, FunctionCall, LLMMessage
from ..http._endpoint import Sdk
from ..http._request import Request
from ..http._served import ServedClient
from ..http._target import ModelOptions, Target, take
from ._options import ConnectionOptions, ResponsesOptions, json_format, openai_endpoint


class ResponsesClientOptions(ConnectionOptions, ModelOptions, ResponsesOptions):
    pass


class OpenAIResponsesClient(ServedClient):
    """A model behind OpenAI's Responses API, where the newest models can both reason and call tools.

    Each request carries the whole history, and by default the server stores nothing. The API has no field
    for a speaker's name: `add_name_prefixes` puts it in the text.

    It takes that API's settings, such as `reasoning` and `max_output_tokens`. A message in the `commentary`
    phase becomes the result's `thought`.
    """

    _greenroom_history_key = "input"
    _greenroom_provider = "openai"
    _greenroom_option_names = frozenset(ResponsesOptions.__annotations__)

    def __init__(
        self,
        model: str,
        **options: Unpack[ResponsesClientOptions],
    ) -> None:
        rest: dict[str, Any] = dict(options)
        endpoint = openai_endpoint(model, take(rest, ConnectionOptions))
        target = Target.of(model, endpoint.address, "openai", take(rest, ModelOptions))
        super().__init__(endpoint, _ResponsesDialect(target.name_prefixes is not False), target, rest)

    def _greenroom_path(self, sdk: Sdk, model: str) -> str:
        return "/responses"

    def _greenroom_fields(self, request: Request) -> dict[str, Any]:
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

    def _greenroom_reply(self) -> "_ResponsesReply":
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
            content = with_speaker(message, self.name_in_text)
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
            said = (message.provider_data or {}).get("responses_said") or [{"content": message.content}]
            # The last is the answer, which the application may have edited.
            said = [*said[:-1], {**said[-1], "content": message.content}]
            return [{"role": "assistant", **each} for each in said]
        return list(self._calls(message.content, message.thought))

    def _calls(self, calls: list[FunctionCall], thought: str | None) -> Iterator[dict[str, Any]]:
        kept = [call.provider_data or {} for call in calls]
        if thought and not any(data.get("responses_before") for data in kept):
            yield {"role": "assistant", "content": thought}
        # An id is refused without the reasoning before it, which a handoff may have left behind.
        reasoned = False
        for call, data in zip(calls, kept, strict=True):
            for item in data.get("responses_before", ()):
                reasoned = reasoned or item["type"] == "reasoning"
                if reasoned:
                    yield item
                elif item["type"] == "message":
                    yield {"role": "assistant", **_said(item)}
            yield {
                **(data.get("responses_call", {}) if reasoned else {}),
                "type": "function_call",
                "call_id": call.id,
                "name": call_name(call),
                "arguments": call_arguments(call),
            }


class _ResponsesReply(Transcript):
    """Deltas are only shown. The result is made from the finished items."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[dict[str, Any]] = []
        self._commenting = False

    def add(self, event: dict[str, Any]) -> Iterator[str]:
        match event.get("type"):
            case "response.output_item.added":
                self._commenting = _is_commentary(event["item"])
            case "response.output_text.delta" if self._commenting:
                yield from self.think(event.get("delta") or "")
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
        self.complete = response.get("status") not in ("queued", "in_progress")
        self._items = response.get("output") or self._items
        usage = response.get("usage") or {}
        read, written = usage.get("input_tokens_details") or {}, usage.get("output_tokens_details") or {}
        self.count(
            prompt_tokens=usage.get("input_tokens"),
            completion_tokens=usage.get("output_tokens"),
            cached_tokens=read.get("cached_tokens"),
            cache_write_tokens=read.get("cache_write_tokens"),
            reasoning_tokens=written.get("reasoning_tokens"),
        )
        self.note_origin(response)
        self.finish_reason = "stop"
        if response.get("status") == "incomplete":
            filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.finish_reason = "content_filter" if filtered else "length"
        yield from self.stop_thinking()
        if not self.text:
            yield from self.say(_text(self._answers()))

    def result(self) -> CreateResult:
        if asked := self._of_type("mcp_approval_request"):
            raise ModelRequestError(
                f"The hosted MCP server {asked[0].get('server_label')!r} wants approval for a call, which "
                'nobody can give here. Set "require_approval": "never" on it, or use an McpWorkbench.'
            )
        messages, answers = self._of_type("message"), self._answers()
        asides = [message for message in messages if message not in answers]
        self.text = _text(answers) or self.text
        thoughts = [part.get("text") for part in _parts([*self._of_type("reasoning"), *asides])]
        self.reasoning = "\n\n".join(filter(None, thoughts)) or self.reasoning
        self.refusal = "".join(part.get("refusal") or "" for part in _parts(messages))
        for part in _parts(answers):
            self.weigh(part.get("logprobs"))
        if answers and answers[-1].get("phase"):
            self.provider_data["responses_said"] = [*map(_said, asides), {"phase": answers[-1]["phase"]}]
        return self.conclude(list(self._calls()))

    def _calls(self) -> Iterator[FunctionCall]:
        # Reasoning must come back as it was sent, followed by the same items under the same ids.
        keep = any(item["type"] == "reasoning" or item.get("phase") for item in self._items)
        before: list[dict[str, Any]] = []
        for item in self._items:
            if item["type"] != "function_call":
                before.append({name: value for name, value in item.items() if value is not None})
                continue
            if item.get("status") == "incomplete" and self.finish_reason == "stop":
                self.finish_reason = "length"
            data = {
                "responses_before": before,
                "responses_call": {"id": item["id"]} if item.get("id") else {},
            }
            arguments = item.get("arguments") or ""
            yield FunctionCall(item.get("call_id") or "", arguments, item["name"], data if keep else None)
            before = []

    def _of_type(self, kind: str) -> list[dict[str, Any]]:
        return [item for item in self._items if item["type"] == kind]

    def _answers(self) -> list[dict[str, Any]]:
        """The messages that are not commentary, or else all of them."""
        messages = self._of_type("message")
        return [message for message in messages if not _is_commentary(message)] or messages


def _is_commentary(item: dict[str, Any]) -> bool:
    return item.get("phase") == "commentary"


def _parts(items: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for item in items:
        yield from item.get("summary") or item.get("content") or ()


def _text(messages: list[dict[str, Any]]) -> str:
    return "".join(part.get("text") or "" for part in _parts(messages))


def _said(message: dict[str, Any]) -> dict[str, Any]:
    return {"content": _text([message])} | ({"phase": message["phase"]} if message.get("phase") else {})

"""How a request does without a feature, and how a server says that it must."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from .._encoding import call_name
from .._profiles import Feature
from .._types import ToolSchema, UserMessage
from ._request import Request


@dataclass(frozen=True)
class _Workaround:
    rewrite: Callable[[Request], Request]
    """Returns its argument if that does not use the feature."""
    complaint: str
    unless: str | None = None
    """What shows that the fault is in this request, and not in the feature."""

    def answers(self, error: str) -> bool:
        return bool(re.search(self.complaint, error)) and not (self.unless and re.search(self.unless, error))


def _telling(request: Request, text: str) -> Request:
    return replace(request, messages=[*request.messages, UserMessage(content=text, source="")])


def _without_schema(request: Request) -> Request:
    if not isinstance(request.json_output, type):
        return request
    schema = json.dumps(request.json_output.model_json_schema(), ensure_ascii=False)
    return _telling(replace(request, json_output=True), f"Your answer must fit this JSON schema: {schema}")


def _without_json_mode(request: Request) -> Request:
    if request.json_output is not True:
        return request
    return _telling(replace(request, json_output=None), "Answer with bare JSON, and no other text.")


def _without_forced_tools(request: Request) -> Request:
    choice = request.tool_choice
    if not request.tools or choice in ("auto", "none"):
        return request
    wanted = "one of your tools" if isinstance(choice, str) else f"the tool {choice['name']}"
    return _telling(replace(request, tool_choice="auto"), f"Call {wanted} now.")


def _without_prefill(request: Request) -> Request:
    last = next((each for each in reversed(request.messages) if each.type != "SystemMessage"), None)
    return _telling(request, "Continue.") if last is None or last.type == "AssistantMessage" else request


def _with_tools_named(request: Request) -> Request:
    """An agent that was handed a history of calls may have no tools. Name those it shows, and forbid them."""
    if request.tools:
        return request
    names = {
        call_name(call)
        for message in request.messages
        if message.type == "AssistantMessage" and isinstance(message.content, list)
        for call in message.content
    }
    tools: list[ToolSchema] = [
        {"name": name, "parameters": {"type": "object", "properties": {}}} for name in sorted(names)
    ]
    return replace(request, tools=tools, tool_choice="none") if tools else request


# In the order in which they apply.
_WORKAROUNDS: dict[Feature, _Workaround] = {
    "schemas": _Workaround(
        _without_schema, r"schema|response.format|structured output|output_config\.format", r"invalid schema"
    ),
    "json_mode": _Workaround(_without_json_mode, r"json.(object|mode)|response.format", r"the word .json"),
    "forced_tools": _Workaround(_without_forced_tools, r"tool.choice"),
    "prefill": _Workaround(_without_prefill, r"prefill|must end with|last (role|message)"),
    "bare_tool_history": _Workaround(_with_tools_named, r"tool"),
}


def without(features: Collection[Feature], request: Request) -> Request:
    for feature, workaround in _WORKAROUNDS.items():
        if feature in features:
            request = workaround.rewrite(request)
    return request


def refused_feature(error: Exception, request: Request, certain: Collection[Feature]) -> Feature | None:
    """The feature of `request` that the server complains of, unless it is `certain` to have it."""
    for feature, workaround in _WORKAROUNDS.items():
        suspect = feature not in certain and workaround.answers(str(error).lower())
        if suspect and workaround.rewrite(request) is not request:
            return feature
    return None

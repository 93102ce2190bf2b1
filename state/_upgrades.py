"""Brings what older AutoGen releases saved to today's shape. Anything else passes through to validation."""

from collections.abc import Iterable
from typing import Any

_CALLS = ("AssistantMessage", "ToolCallRequestEvent")
_RESULTS = ("FunctionExecutionResultMessage", "ToolCallExecutionEvent")


def upgrade_messages(messages: Iterable[Any]) -> list[Any]:
    """Fill in the tool names (before 0.4.8) and summary fields (before 0.6.1) that a history lacks."""
    calls: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    upgraded = []
    for message in messages:
        kind = message.get("type") if isinstance(message, dict) else None
        if kind in _CALLS and _is_records(message.get("content")):
            calls = message["content"]
        elif kind in _RESULTS and _is_records(message.get("content")):
            results = [{"name": _tool_name(result, calls), **result} for result in message["content"]]
            message = {**message, "content": results}
        elif kind == "ToolCallSummaryMessage":
            message = {"tool_calls": calls, "results": results, **message}
        elif kind == "HandoffMessage" and isinstance(message.get("context"), list):
            message = {**message, "context": upgrade_messages(message["context"])}
        upgraded.append(message)
    return upgraded


def _is_records(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _tool_name(result: dict[str, Any], calls: list[dict[str, Any]]) -> Any:
    return next((call.get("name") for call in calls if call.get("id") == result.get("call_id")), "")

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


def upgrade_graph(actors: dict[str, Any]) -> dict[str, Any]:
    """Bring the `agent_states` of AutoGen's GraphFlow, whose manager has no `type`, to our shape.

    Before 0.6.0 nobody is marked ready, and the team then finds its place from the thread.
    """
    manager = actors.get("GraphManager")
    if not isinstance(manager, dict) or "type" in manager:
        return actors
    manager = {**manager, "type": "GraphManagerState"}
    for field in ("remaining", "enqueued_any"):
        if isinstance(nodes := manager.get(field), dict):
            # Before 0.6.2 a node has one activation group, which is the default one.
            manager[field] = {n: each if isinstance(each, dict) else {n: each} for n, each in nodes.items()}
    members = {name: part for name, part in actors.items() if name != "DiGraphStopAgent"}
    return {**members, "GraphManager": manager}


def _is_records(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _tool_name(result: dict[str, Any], calls: list[dict[str, Any]]) -> Any:
    return next((call.get("name") for call in calls if call.get("id") == result.get("call_id")), "")

"""The actor runtime: ids, topics, subscriptions, mailboxes and typed handlers."""

from ._backend import detach
from ._cancellation import CancellationToken
from ._errors import OperationCancelled
from ._extras import needs_extra
from ._tracing import trace_create_agent_span, trace_invoke_agent_span, trace_model_span, trace_tool_span

__all__ = [
    "CancellationToken",
    "OperationCancelled",
    "detach",
    "needs_extra",
    "trace_create_agent_span",
    "trace_invoke_agent_span",
    "trace_model_span",
    "trace_tool_span",
]

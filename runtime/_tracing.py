"""OpenTelemetry spans in the GenAI conventions. While tracing is off, nothing is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

    from ._context import MessageContext
    from ._ids import AgentId, TopicId

# Set for the handlers of a runtime that traces, so that the spans they open go to its provider.
runtime_tracer: ContextVar[Tracer | None] = ContextVar("greenroom.tracer", default=None)

_OFF = nullcontext()


def find_tracer(provider: TracerProvider | None = None) -> Tracer | None:
    """A tracer from `provider`, or from the global one if the host has set it."""
    if provider is None:
        trace = sys.modules.get("opentelemetry.trace")
        if trace is None:
            return None
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return None
    return provider.get_tracer("greenroom")


def context_for_tracing() -> Context:
    """A context that has only the current span, its baggage and the tracer."""
    context = Context()
    if tracer := runtime_tracer.get():
        context.run(runtime_tracer.set, tracer)
    if (otel := sys.modules.get("opentelemetry.context")) and (current := otel.get_current()):
        context.run(otel.attach, current)
    return context


@contextmanager
def open_span(
    tracer: Tracer, name: str, kind: str, attributes: dict[str, str | None], parent: Span | None = None
) -> Iterator[Span]:
    from opentelemetry import trace

    with tracer.start_as_current_span(
        name,
        context=trace.set_span_in_context(parent) if parent else None,
        kind=trace.SpanKind[kind],
        attributes={key: value for key, value in attributes.items() if value is not None},
    ) as span:
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__qualname__)
            raise


def _gen_ai_span(
    operation: str,
    subject: str,
    kind: str,
    attributes: dict[str, str | None],
    tracer: Tracer | None = None,
    parent: Span | None = None,
) -> AbstractContextManager[Span | None, None]:
    tracer = tracer or runtime_tracer.get() or find_tracer()
    if tracer is None:
        return _OFF
    attributes["gen_ai.operation.name"] = operation
    return open_span(tracer, f"{operation} {subject}", kind, attributes, parent)  # type: ignore[return-value]


def _agent(name: str, id: str | None, description: str | None) -> dict[str, str | None]:
    return {"gen_ai.agent.name": name, "gen_ai.agent.id": id, "gen_ai.agent.description": description}


def trace_create_agent_span(
    agent_name: str,
    *,
    tracer: Tracer | None = None,
    parent: Span | None = None,
    agent_id: str | None = None,
    agent_description: str | None = None,
) -> AbstractContextManager[Span | None, None]:
    """A `create_agent` span around the block, or None while tracing is off."""
    attributes = _agent(agent_name, agent_id, agent_description)
    return _gen_ai_span("create_agent", agent_name, "CLIENT", attributes, tracer, parent)


def trace_invoke_agent_span(
    agent_name: str,
    *,
    tracer: Tracer | None = None,
    parent: Span | None = None,
    agent_id: str | None = None,
    agent_description: str | None = None,
) -> AbstractContextManager[Span | None, None]:
    """An `invoke_agent` span around the block, or None while tracing is off."""
    attributes = _agent(agent_name, agent_id, agent_description)
    return _gen_ai_span("invoke_agent", agent_name, "INTERNAL", attributes, tracer, parent)


def trace_tool_span(
    tool_name: str,
    *,
    tracer: Tracer | None = None,
    parent: Span | None = None,
    tool_description: str | None = None,
    tool_call_id: str | None = None,
) -> AbstractContextManager[Span | None, None]:
    """An `execute_tool` span around the block, or None while tracing is off."""
    attributes = {
        "gen_ai.tool.name": tool_name,
        "gen_ai.tool.description": tool_description,
        "gen_ai.tool.call.id": tool_call_id,
    }
    return _gen_ai_span("execute_tool", tool_name, "INTERNAL", attributes, tracer, parent)


def trace_model_span(model_name: str) -> AbstractContextManager[Span | None, None]:
    """A `chat` span around a call to a model, or None while tracing is off."""
    return _gen_ai_span("chat", model_name, "CLIENT", {"gen_ai.request.model": model_name})


@contextmanager
def message_span(
    tracer: Tracer, operation: str, destination: AgentId | TopicId, message: object, ctx: MessageContext
) -> Iterator[None]:
    """A span in the messaging conventions, for `send`, `publish` or `process`."""
    attributes = {
        "messaging.system": "greenroom",
        "messaging.operation.name": operation,
        "messaging.destination.name": str(destination),
        "messaging.message.id": ctx.message_id,
        "greenroom.message.type": type(message).__name__,
        "greenroom.sender": str(ctx.sender) if ctx.sender else None,
    }
    kind = {"send": "CLIENT", "publish": "PRODUCER", "process": "CONSUMER"}[operation]
    token = runtime_tracer.set(tracer)
    try:
        with open_span(tracer, f"{operation} {destination.type}", kind, attributes):
            yield
    finally:
        runtime_tracer.reset(token)

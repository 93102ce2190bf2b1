"""OpenTelemetry spans, in the GenAI and messaging conventions. While tracing is off, nothing is imported.

A span holds names, ids and numbers, and never what a user or a model wrote.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from ._turns import current_handler, current_scope, turn_local

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

    from ._context import MessageContext
    from ._ids import AgentId, TopicId

# Set for the handlers of a runtime that traces, so that the spans they open go to its provider.
runtime_tracer: ContextVar[Tracer | None] = ContextVar("greenroom.tracer", default=None)

_agent_name: ContextVar[str | None] = turn_local("greenroom.traced_agent", None)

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


def current_tracer() -> Tracer | None:
    return runtime_tracer.get() or find_tracer()


def context_for_tracing() -> Context:
    """A context that has only the current span, its baggage and the tracer."""
    context = Context()
    if tracer := runtime_tracer.get():
        context.run(runtime_tracer.set, tracer)
    if (otel := sys.modules.get("opentelemetry.context")) and (current := otel.get_current()):
        context.run(otel.attach, current)
    return context


def current_trace() -> str | None:
    """The running span as a W3C `traceparent`, for a message that is to be stored."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def span_of(trace: str) -> Span:
    from opentelemetry.trace import get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return get_current_span(TraceContextTextMapPropagator().extract({"traceparent": trace}))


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
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            mark_failed(span, error)
            raise


def mark_failed(span: Span, error: BaseException | str) -> None:
    """By the error's class alone, or a fixed name. Its text often quotes a prompt or a user's data."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", error if isinstance(error, str) else type(error).__qualname__)
    span.set_status(StatusCode.ERROR)


def gen_ai_attributes(operation: str) -> dict[str, Any]:
    """What every GenAI span has."""
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": _agent_name.get(),
        "gen_ai.conversation.id": _conversation_id(),
    }
    return {name: value for name, value in attributes.items() if value}


def _conversation_id() -> str | None:
    """An agent in a durable actor has that actor as its conversation."""
    if (scope := current_scope.get()) is None:
        return None
    if handler := current_handler.get():
        return str(handler.letter.recipient)
    # Nothing is recorded within a call to a model, so there only the step has the recorder.
    recorder = scope.in_step[-1].recorder if scope.in_step else scope.recorder
    return str(recorder.policy.conversation) if recorder else None


def _gen_ai_span(
    operation: str,
    subject: str,
    kind: str,
    attributes: dict[str, str | None],
    tracer: Tracer | None = None,
    parent: Span | None = None,
) -> AbstractContextManager[Span | None, None]:
    tracer = tracer or current_tracer()
    if tracer is None:
        return _OFF
    attributes = gen_ai_attributes(operation) | attributes
    span = open_span(tracer, f"{operation} {subject}", kind, attributes, parent)
    return _as_agent(subject, span) if operation == "invoke_agent" else span  # type: ignore[return-value]


@contextmanager
def _as_agent(name: str, opening: AbstractContextManager[Span]) -> Iterator[Span]:
    """The spans of the agent's models and tools carry its name."""
    outer = _agent_name.get()
    _agent_name.set(name)
    try:
        with opening as span:
            yield span
    finally:
        _agent_name.set(outer)  # not by token, since a user's generator may be closed in another context


def _agent(name: str, id: str | None, description: str | None) -> dict[str, str | None]:
    return {
        "gen_ai.provider.name": "greenroom",
        "gen_ai.agent.name": name,
        "gen_ai.agent.id": id,
        "gen_ai.agent.description": description,
    }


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
    if (tracer := tracer or current_tracer()) is None:  # each turn asks
        return _OFF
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
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": tool_description,
        "gen_ai.tool.call.id": tool_call_id,
    }
    return _gen_ai_span("execute_tool", tool_name, "INTERNAL", attributes, tracer, parent)


def trace_model_span(
    model_name: str, *, provider: str = "unknown"
) -> AbstractContextManager[Span | None, None]:
    """A `chat` span around a call that passes no model client, or None while tracing is off."""
    attributes: dict[str, str | None] = {"gen_ai.request.model": model_name, "gen_ai.provider.name": provider}
    return _gen_ai_span("chat", model_name, "CLIENT", attributes)


@contextmanager
def message_span(
    tracer: Tracer,
    operation: str,
    destination: AgentId | TopicId,
    message: object,
    ctx: MessageContext,
    parent: Span | None = None,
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
        with open_span(tracer, f"{operation} {destination.type}", kind, attributes, parent):
            yield
    finally:
        runtime_tracer.reset(token)

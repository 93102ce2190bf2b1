import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from greenroom.runtime import trace_invoke_agent_span, trace_model_span, trace_tool_span
from support.actors import NEWS, A, puppets


async def test_one_trace_runs_from_the_caller_through_actors_to_models_and_tools():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    async def work(self, ctx):
        with trace_invoke_agent_span("writer"):
            with trace_model_span("small"):
                pass
            with pytest.raises(KeyError), trace_tool_span("search", tool_call_id="7"):
                raise KeyError

    async with puppets(subscribers="b", tracer_provider=provider) as runtime:
        await runtime.send_message(lambda self, ctx: self.publish_message(work, NEWS), A)
    with trace_tool_span("outside the runtime") as span:
        assert span is None

    spans = {span.name: span for span in exporter.get_finished_spans()}
    names = {span.context.span_id: name for name, span in spans.items()}
    assert {name: span.parent and names[span.parent.span_id] for name, span in spans.items()} == {
        "send a": None,
        "process a": "send a",
        "publish news": "process a",
        "process b": "publish news",
        "invoke_agent writer": "process b",
        "chat small": "invoke_agent writer",
        "execute_tool search": "invoke_agent writer",
    }
    assert dict(spans["execute_tool search"].attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "7",
        "gen_ai.agent.name": "writer",
        "error.type": "KeyError",
    }


def test_a_global_provider_turns_tracing_on():
    program = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from greenroom.runtime import trace_create_agent_span

for _ in range(2):
    with trace_create_agent_span("writer") as span:
        print(span and span.name)
    trace.set_tracer_provider(TracerProvider())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "None\ncreate_agent writer\n"

"""A span and metrics for each call that really reaches a model, in OpenTelemetry's GenAI conventions.

Backends add up the tokens of spans, so each token has to appear once. A reply that is read back from a record
or a cache therefore has no span, and behind a fallback each model that is tried has its own.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any, Self
from urllib.parse import urlsplit

from greenroom.runtime._internal import (
    current_tracer,
    find_metrics,
    gen_ai_attributes,
    mark_failed,
    turn_local,
)

from ._types import CreateResult, RequestUsage

Stream = AsyncGenerator[str | CreateResult, None]

# Servers that speak another maker's protocol, by the end of their host's name.
_PROVIDERS = {
    ".anthropic.com": "anthropic",
    ".openai.azure.com": "azure.ai.openai",
    ".deepseek.com": "deepseek",
    ".generativelanguage.googleapis.com": "gcp.gemini",
    ".groq.com": "groq",
    ".mistral.ai": "mistral",
    ".perplexity.ai": "perplexity",
    ".x.ai": "x_ai",
}
# Only numbers are reported. A setting such as `stop` may hold a user's text.
_SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")},
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"), "max_tokens"
    ),
    "seed": "seed",
}

_current: ContextVar[_ModelCall | None] = turn_local("greenroom.observed_call", None)


def observed_create(
    create: Callable[..., Awaitable[CreateResult]], client: Any, args: Any, options: Mapping[str, Any]
) -> Awaitable[CreateResult]:
    if _is_observed(client):
        return _observe(create, client, args, options)
    return create(client, *args, **options)


async def _observe(
    create: Callable[..., Awaitable[CreateResult]], client: Any, args: Any, options: Mapping[str, Any]
) -> CreateResult:
    with _ModelCall(client, options, is_stream=False) as call, call.running():
        result = await create(client, *args, **options)
        call.end(result)
    return result


def observed_stream(
    create_stream: Callable[..., Stream], client: Any, args: Any, options: Mapping[str, Any]
) -> Stream:
    async def observe() -> Stream:
        with _ModelCall(client, options, is_stream=True) as call:
            async with aclosing(create_stream(client, *args, **options)) as stream:
                while True:
                    with call.running():  # and not across the yield, where the reader's own code runs
                        item = await anext(stream, None)
                    if item is None:
                        return
                    if isinstance(item, CreateResult):
                        call.end(item)
                    yield item

    return observe() if _is_observed(client) else create_stream(client, *args, **options)


def _is_observed(client: Any) -> bool:
    if client._greenroom_delegates or not (current_tracer() or find_metrics()):
        return False
    outer = _current.get()
    return outer is None or outer.client is not client  # which it is in a call through `super()`


class _ModelCall:
    def __init__(self, client: Any, options: Mapping[str, Any], *, is_stream: bool) -> None:
        self.client, self._began, self._has_ended = client, monotonic(), False
        self._asked_another = False
        """Whether this is a user's own wrapper. The clients that it has asked report the usage."""
        if outer := _current.get():
            outer._asked_another = True
        described = client.describe_model()
        settings = {**(described.get("settings") or {}), **(options.get("extra_create_args") or {})}
        model = str(settings.get("model") or described.get("model") or type(client).__name__)
        self._labels: dict[str, Any] = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": client._greenroom_provider or type(client).__name__,
            "gen_ai.request.model": model,
            **_server(described.get("server")),
        }
        self._span = None
        if tracer := current_tracer():
            from opentelemetry.trace import SpanKind

            attributes = gen_ai_attributes("chat") | self._labels | _numbers(settings)
            if is_stream:
                attributes["gen_ai.request.stream"] = True
            if options.get("json_output"):
                attributes["gen_ai.output.type"] = "json"
            self._span = tracer.start_span(f"chat {model}", kind=SpanKind.CLIENT, attributes=attributes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(None, error)

    @contextmanager
    def running(self) -> Iterator[None]:
        from opentelemetry.trace import use_span

        span, token = self._span, _current.set(self)
        quietly = {"record_exception": False, "set_status_on_exception": False}
        try:
            with use_span(span, **quietly) if span else nullcontext():
                yield
        finally:
            _current.reset(token)

    def end(self, result: CreateResult | None, error: BaseException | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        usage = result.usage if isinstance(result, CreateResult) and not self._asked_another else None
        if usage and usage.model:
            self._labels["gen_ai.response.model"] = usage.model
        if span := self._span:
            reason = result.finish_reason if isinstance(result, CreateResult) else "error"
            reasons = ["tool_call" if reason == "function_calls" else reason]
            span.set_attributes({**self._labels, "gen_ai.response.finish_reasons": reasons})
            if usage:
                span.set_attributes({f"gen_ai.usage.{name}": count for name, count in _tokens(usage)})
                if usage.cost_usd is not None:
                    span.set_attribute("greenroom.model.cost", usage.cost_usd)
            if error:
                mark_failed(span, error)
            span.end()
        if not self._asked_another:
            self._measure(usage, error)

    def _measure(self, usage: RequestUsage | None, error: BaseException | None) -> None:
        if (metrics := find_metrics()) is None:
            return
        labels, counters = self._labels, metrics.counters
        failure = {"error.type": type(error).__qualname__} if error else {}
        duration = metrics.histograms["gen_ai.client.inference.duration"]
        duration.record(monotonic() - self._began, labels | failure)
        if usage is None:
            return
        for name, count in _tokens(usage):
            counter = counters[f"gen_ai.client.inference.usage.{name}"]
            counter.add(count, labels | {"gen_ai.token.modality": "unknown"})
        if usage.cost_usd is None:
            counters["greenroom.model.unpriced_calls"].add(1, labels)
        else:
            counters["greenroom.model.cost"].add(usage.cost_usd, labels)


def _server(address: object) -> dict[str, Any]:
    with suppress(ValueError):  # the call itself will say what is wrong with such an address
        if isinstance(address, str) and (host := (url := urlsplit(address)).hostname):
            port = url.port or (443 if url.scheme == "https" else 80)
            labels = {"server.address": host, "server.port": port}
            provider = next((name for end, name in _PROVIDERS.items() if f".{host}".endswith(end)), None)
            return labels | {"gen_ai.provider.name": provider} if provider else labels
    return {}


def _numbers(settings: Mapping[str, Any]) -> dict[str, float]:
    nested = settings.get("options")  # Ollama's
    return {
        f"gen_ai.request.{_SETTINGS[name]}": value
        for name, value in {**(nested if isinstance(nested, Mapping) else {}), **settings}.items()
        if name in _SETTINGS and isinstance(value, int | float)
    }


def _tokens(usage: RequestUsage) -> list[tuple[str, int]]:
    """A count of 0 is one that the server did not report."""
    counts = {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_read.input_tokens": usage.cached_tokens,
        "cache_write.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.reasoning_tokens,
    }
    return [(name, count) for name, count in counts.items() if count > 0]

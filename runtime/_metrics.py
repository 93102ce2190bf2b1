"""OpenTelemetry metrics, for the global provider. Until the host has set one, nothing is imported or read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

_TOKENS = "gen_ai.client.inference.usage"

# Each instrument's unit and description. A histogram also has the first and the number of its buckets.
_COUNTERS = {
    f"{_TOKENS}.input_tokens": ("{token}", "Tokens that models have read, cached or not"),
    f"{_TOKENS}.output_tokens": ("{token}", "Tokens that models have written, with their reasoning"),
    f"{_TOKENS}.cache_read.input_tokens": ("{token}", "Input tokens that a provider's cache served"),
    f"{_TOKENS}.cache_write.input_tokens": ("{token}", "Input tokens that a provider's cache stored"),
    f"{_TOKENS}.reasoning.output_tokens": ("{token}", "Output tokens that were reasoning"),
    "greenroom.model.cost": ("{USD}", "What the calls to models have cost"),
    "greenroom.model.unpriced_calls": ("{call}", "Replies that the cost leaves out, for want of a price"),
}
_HISTOGRAMS = {
    "gen_ai.client.inference.duration": ("s", "The time of a call to a model", 0.01, 14),
    "greenroom.commit.duration": ("s", "The time until a commit is stored, or has failed", 0.0005, 17),
}
_GAUGES = {
    "greenroom.workers": ("{worker}", "Live workers that host a durable type or a team"),
    "greenroom.backlog": ("{message}", "Messages that are due, and that no worker has begun"),
    "greenroom.backlog.age": ("s", "How long the oldest message of the backlog has been due"),
    "greenroom.waits": ("{wait}", "Actors and conversations that wait"),
    "greenroom.waits.age": ("s", "How long the oldest wait has lasted"),
    "greenroom.dead_letters": ("{message}", "Failures that someone has to settle"),
}


class Reading(NamedTuple):
    gauge: str
    value: float
    attributes: Mapping[str, str]


gauge_sources: list[Callable[[], list[Reading]]] = []
"""Each is called once for each collection, in the thread of the provider's reader."""


class Metrics:
    """The instruments on one provider."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("greenroom")
        self.counters = {name: meter.create_counter(name, *about) for name, about in _COUNTERS.items()}
        self.histograms = {
            name: meter.create_histogram(
                name, unit, text, explicit_bucket_boundaries_advisory=[first * 2**n for n in range(buckets)]
            )
            for name, (unit, text, first, buckets) in _HISTOGRAMS.items()
        }
        self._unreported: dict[str, list[Reading]] = {}
        for name, about in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._observe, name)], *about)

    def _observe(self, gauge: str, _: CallbackOptions) -> Iterator[Observation]:
        """A collection asks each gauge in turn. The first reads for them all, so that they agree."""
        from opentelemetry.metrics import Observation

        if gauge not in self._unreported:
            readings = [reading for source in gauge_sources for reading in source()]
            self._unreported = {name: [each for each in readings if each.gauge == name] for name in _GAUGES}
        return (Observation(each.value, each.attributes) for each in self._unreported.pop(gauge))


_metrics_on: Callable[[Any], Metrics] = cache(Metrics)


def find_metrics() -> Metrics | None:
    """None while the host has set no provider."""
    api = sys.modules.get("opentelemetry.metrics")
    if not hasattr(api, "get_meter_provider"):  # also while another thread is importing it
        return None
    assert api is not None
    provider = api.get_meter_provider()
    # The API has no public name for the stand-in that it gives before a provider is set.
    is_unset = type(provider).__name__ in ("_ProxyMeterProvider", "NoOpMeterProvider")
    return None if is_unset else _metrics_on(provider)

"""What a call costs, and what else the price table knows of a model."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NotRequired

from typing_extensions import TypedDict

from ._types import RequestUsage


class TokenPrices(TypedDict):
    """US dollars for a million tokens. Those for the prompt cache default to `input`."""

    input: float
    output: float
    cache_read: NotRequired[float]
    cache_write: NotRequired[float]


def checked_prices(prices: TokenPrices) -> TokenPrices:
    if not TokenPrices.__required_keys__ <= prices.keys() <= TokenPrices.__annotations__.keys():
        raise ValueError("prices takes 'input' and 'output', and optionally 'cache_read' and 'cache_write'.")
    if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in prices.values()):
        raise ValueError("Each price must be a number of dollars for a million tokens, and not negative.")
    return prices.copy()


def own_price(usage: RequestUsage, prices: TokenPrices) -> float:
    fresh = max(0, usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens)
    return (
        fresh * prices["input"]
        + usage.cached_tokens * prices.get("cache_read", prices["input"])
        + usage.cache_write_tokens * prices.get("cache_write", prices["input"])
        + usage.completion_tokens * prices["output"]
    ) / 1e6


def list_price(
    usage: RequestUsage, asked: str, server: str | None, hour_writes: int, context: Mapping[str, str]
) -> float | None:
    """The price at `server` or, if that is no known provider's, at the model's maker.

    `hour_writes` are the tokens that were cached for an hour, and `context` holds the service tier.
    """
    from genai_prices import Usage, calc_price

    provider = _provider_at(server)
    # The reply names the model behind an alias or a deployment, though not always by a listed name.
    for model in usage.model or asked, asked:
        with suppress(LookupError, ValueError):  # an unknown model, or counts that do not add up
            counts = Usage(
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
                cache_read_tokens=usage.cached_tokens or None,
                cache_write_tokens=usage.cache_write_tokens or None,
                cache_write_1h_tokens=hour_writes or None,
            )
            return float(calc_price(counts, model, provider_id=provider, price_context=context).total_price)
    return None


def listed_window(model: str, server: str | None) -> int | None:
    """The model's context window at `server` or, if that is no known provider's, at the model's maker."""
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return get_snapshot().find_provider_model(model, None, _provider_at(server), None)[1].context_window
    return None


def _provider_at(server: str | None) -> str | None:
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return get_snapshot().find_provider(None, None, server).id
    return None

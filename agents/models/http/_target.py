"""The model that a client talks to, and what is known of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypedDict

from .._info import ModelCapabilities, ModelInfo, assumed_info, checked
from .._prices import TokenPrices, checked_prices, listed_window
from .._profiles import Feature, Profile, profile_for


class ModelOptions(TypedDict, total=False):
    """What the model can do, what it costs, and how it learns who is speaking."""

    add_name_prefixes: bool | None
    context_window: int | None
    model_capabilities: ModelCapabilities | None
    model_info: ModelInfo | None
    prices: TokenPrices | None


def take(options: dict[str, Any], kind: type) -> dict[str, Any]:
    """Move the keys of a TypedDict out of `options`. None means the default, or for `timeout`, no limit."""
    taken = {name: options.pop(name) for name in kind.__annotations__ if name in options}
    return {name: value for name, value in taken.items() if value is not None or name == "timeout"}


@dataclass(frozen=True)
class Target:
    name: str
    info: ModelInfo
    profile: Profile
    prices: TokenPrices | None
    name_prefixes: bool | None
    certain: frozenset[Feature]
    """What the user has described, which neither the table nor a server's complaint overrules."""
    server: str | None
    given_window: int | None

    @cached_property
    def context_window(self) -> int:
        """Looked up at first use, since the price table is slow to load."""
        return self.given_window or listed_window(self.name, self.server) or self.profile.context_window

    @classmethod
    def of(cls, name: str | None, server: str | None, api: str, options: Mapping[str, Any]) -> Self:
        """`options` are `ModelOptions`."""
        if unknown := options.keys() - ModelOptions.__annotations__.keys():
            raise TypeError(f"The client got unknown arguments: {', '.join(sorted(unknown))}.")
        if not name:
            raise ValueError("A model name is required.")
        info: Any = options.get("model_info")
        capabilities = options.get("model_capabilities")
        if info and capabilities:
            raise ValueError("Pass model_info or the older model_capabilities, not both.")
        profile = profile_for(name, checked(info)["family"] if info else "", server, api)
        certain: frozenset[Feature] = frozenset()
        if info:
            certain = frozenset(("images", "schemas"))
        else:
            info = {**assumed_info(name, profile), **(capabilities or {})}
            certain = frozenset(("images",) if capabilities else ())
        window = options.get("context_window")
        if window is not None and window < 1:
            raise ValueError("context_window must be at least 1.")
        profile = replace(profile, refuses=profile.refuses - certain)
        prices = None if options.get("prices") is None else checked_prices(options["prices"])
        return cls(name, info, profile, prices, options.get("add_name_prefixes"), certain, server, window)

"""What a conversation has spent on models."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._snapshot import dump_item
from ..steps._log import Record


@dataclass(slots=True)
class Usage:
    """Each recorded model call, and what the messages of agents with no such calls report."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0
    """None once any call had no known price."""
    _callers: set[str] = field(default_factory=set, repr=False, compare=False)

    def add_call(self, record: Record) -> None:
        self._callers.update((record["name"], *record["actor"].split("/")))
        self._add(record["value"]["usage"])

    def add_messages(self, messages: Iterable[Any]) -> None:
        for message in messages:
            fields = message if type(message) is dict else vars(message)
            if fields.get("models_usage") and fields["source"] not in self._callers:
                self._add(dump_item(message)["models_usage"])

    def _add(self, usage: dict[str, Any]) -> None:
        self.prompt_tokens += usage["prompt_tokens"]
        self.completion_tokens += usage["completion_tokens"]
        if usage.get("cost_usd") is not None and self.cost_usd is not None:
            self.cost_usd += usage["cost_usd"]
        elif usage["prompt_tokens"] or usage["completion_tokens"]:
            self.cost_usd = None

"""What a conversation has spent on models."""

from typing import Any

from ..steps._log import Record


class Usage:
    """Counts each recorded model call, and what the messages of agents with no such calls report."""

    def __init__(self) -> None:
        self.prompt_tokens = self.completion_tokens = 0
        self.cost_usd: float | None = 0.0
        """None once any call had no known price."""
        self._callers: set[str] = set()

    def absorb(self, record: Record) -> None:
        if record.get("step") == "model" and "value" in record:
            self._callers.update((record["name"], *record["actor"].split("/")))
            self._add(record["value"]["usage"])
        elif record["kind"] in ("shown", "turn"):
            for message in record["messages"]:
                if message.get("models_usage") and message["source"] not in self._callers:
                    self._add(message["models_usage"])

    def _add(self, usage: dict[str, Any]) -> None:
        self.prompt_tokens += usage["prompt_tokens"]
        self.completion_tokens += usage["completion_tokens"]
        if usage.get("cost_usd") is not None and self.cost_usd is not None:
            self.cost_usd += usage["cost_usd"]
        elif usage["prompt_tokens"] or usage["completion_tokens"]:
            self.cost_usd = None

"""The parts of a reply that every API has, gathered as they arrive."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._errors import ModelRefusalError
from ._types import (
    CUT_SHORT,
    AssistantMessage,
    ChatCompletionTokenLogprob,
    CreateResult,
    FinishReasons,
    FunctionCall,
    RequestUsage,
    TopLogprob,
)


class Transcript(ABC):
    """Text, reasoning, refusal, usage and log probabilities so far."""

    def __init__(self) -> None:
        self.complete = False
        self.text = ""
        self.reasoning = ""
        self.refusal = ""
        self.usage = RequestUsage(0, 0)
        self.logprobs: list[ChatCompletionTokenLogprob] = []
        self.finish_reason: FinishReasons = "unknown"
        self.provider_data: dict[str, Any] = {}
        self.hour_writes = 0  # the tokens cached for an hour, which cost more
        self.price_context: dict[str, str] = {}
        self._thinking = False

    @abstractmethod
    def add(self, event: dict[str, Any]) -> Iterator[str]:
        """Take in an event of a stream, or one whole body, and yield the text to show for it."""

    @abstractmethod
    def result(self) -> CreateResult: ...

    def continuation(self) -> "Continuation | None":
        """If the server has paused the reply, how to ask for the rest."""
        return None

    def think(self, reasoning: str) -> Iterator[str]:
        if reasoning:
            self.reasoning += reasoning
            yield reasoning if self._thinking else f"<think>{reasoning}"
            self._thinking = True

    def say(self, text: str) -> Iterator[str]:
        if text:
            if self._thinking:
                yield from self.stop_thinking()
            self.text += text
            yield text

    def stop_thinking(self) -> Iterator[str]:
        if self._thinking:
            self._thinking = False
            yield "</think>"

    def count(self, **counts: int | None) -> None:
        """Takes the fields of a `RequestUsage`."""
        # Servers report running totals, a final total, or zeros on the chunks that have none.
        for name, count in counts.items():
            setattr(self.usage, name, max(getattr(self.usage, name), int(count or 0)))

    def note_origin(self, fields: dict[str, Any]) -> None:
        """Which model answered, and on what terms."""
        if isinstance(fields.get("model"), str) and fields["model"]:
            self.usage.model = fields["model"]
        for name in "service_tier", "speed":
            if isinstance(fields.get(name), str):
                self.price_context[name] = fields[name]

    def weigh(self, tokens: list[dict[str, Any]] | None) -> None:
        for token in tokens or ():
            top = [
                TopLogprob(other["logprob"], other.get("bytes")) for other in token.get("top_logprobs") or ()
            ]
            self.logprobs.append(ChatCompletionTokenLogprob.model_validate({**token, "top_logprobs": top}))

    def conclude(self, calls: list[FunctionCall]) -> CreateResult:
        reason = self.finish_reason
        if self.refusal:
            raise ModelRefusalError(f"The model refused: {self.refusal}")
        if reason == "content_filter" and not self.text:
            raise ModelRefusalError("A content filter withheld the model's reply.")
        if reason in CUT_SHORT:
            calls = []  # the last is incomplete, and the others are a part of a plan
        if calls:
            reason = "function_calls"
        elif reason == "function_calls":
            reason = "stop"
        seen = {""}
        for call in calls:
            if call.id in seen:  # results are matched to calls by id
                call.id = f"call_{secrets.token_hex(12)}"
            seen.add(call.id)
            call.arguments = call.arguments if call.arguments.strip() else "{}"
        return CreateResult(
            finish_reason=reason,
            content=calls or self.text,
            thought=(self.text if calls and self.text.strip() else self.reasoning) or None,
            usage=self.usage,
            cached=False,
            logprobs=self.logprobs or None,
            provider_data=None if calls or reason in CUT_SHORT else self.provider_data or None,
        )


class Continuation(NamedTuple):
    said: AssistantMessage
    """The reply so far, which goes at the end of the history."""
    fields: dict[str, Any]
    rest: Transcript
    """It reads the next response, and its result is the whole reply."""


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True

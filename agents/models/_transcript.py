"""The parts of a reply that both APIs have, gathered as they arrive."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from ._errors import ModelRefusalError
from ._types import (
    ChatCompletionTokenLogprob,
    CreateResult,
    FinishReasons,
    FunctionCall,
    RequestUsage,
    TopLogprob,
)


class Transcript:
    """Text, reasoning, refusal, usage and log probabilities so far."""

    def __init__(self) -> None:
        self.complete = False
        self.text = ""
        self.reasoning = ""
        self.refusal = ""
        self.usage = RequestUsage(0, 0)
        self.logprobs: list[ChatCompletionTokenLogprob] = []
        self.finish_reason: FinishReasons = "unknown"
        self._thinking = False

    def think(self, reasoning: str) -> Iterator[str]:
        if reasoning:
            self.reasoning += reasoning
            yield reasoning if self._thinking else f"<think>{reasoning}"
            self._thinking = True

    def say(self, text: str) -> Iterator[str]:
        if text:
            yield from self.stop_thinking()
            self.text += text
            yield text

    def stop_thinking(self) -> Iterator[str]:
        if self._thinking:
            self._thinking = False
            yield "</think>"

    def count(self, prompt_tokens: int | None, completion_tokens: int | None) -> None:
        # Servers report running totals, a final total, or zeros on the chunks that have none.
        self.usage = RequestUsage(
            max(self.usage.prompt_tokens, prompt_tokens or 0),
            max(self.usage.completion_tokens, completion_tokens or 0),
        )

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
        if reason in ("stop", "function_calls", "unknown") and calls:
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
        )


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True

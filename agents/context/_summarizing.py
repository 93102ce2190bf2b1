"""A context that replaces old talk with a summary of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from greenroom.state import Snapshot, StateError

from ..models import (
    ChatCompletionClient,
    ContextOverflowError,
    FunctionCall,
    LLMMessage,
    ModelUnavailableError,
    SystemMessage,
    ToolSchema,
    UserMessage,
)
from ..models._cut_short import marked_if_cut
from ._cuts import tail_start
from ._fitting import essentials, largest, shorten_to
from ._token_limited import TokenLimitedChatCompletionContext

_PROMPT = (
    "You keep the notes of a long conversation. Rewrite the notes so that they also cover the new messages. "
    "Keep names, numbers, decisions, results and whatever is still to do. Answer with the notes alone."
)
_HEADING = "A summary of the earlier conversation:\n"
# Shares of the room for the history.
_FULL, _RECENT, _SUMMARY, _WORTHWHILE = 0.8, 0.3, 0.2, 0.1


class _Summary(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    text: str = ""
    covers: int = Field(default=0, ge=0)
    """How many messages, from the first."""


class SummarizingChatCompletionContext(TokenLimitedChatCompletionContext):
    """As the limit nears, `model_client` sums up the older messages, and the summary is shown in their place.

    The task and the recent messages stay as they are, and the saved state still has every message.

    The limit is that of `TokenLimitedChatCompletionContext`. Once the history fills four fifths of its room,
    the summary is written in at most a fifth, following `summary_prompt`. It is saved with the state, and its
    calls are recorded like any other. A selector's context is not saved, so give a selector a
    `TokenLimitedChatCompletionContext` instead.
    """

    append_only = True

    def __init__(
        self,
        model_client: ChatCompletionClient,
        *,
        token_limit: int | None = None,
        summary_prompt: str = _PROMPT,
        tool_schema: Sequence[ToolSchema] | None = None,
        initial_messages: Sequence[LLMMessage] | None = None,
    ) -> None:
        super().__init__(
            model_client, token_limit=token_limit, tool_schema=tool_schema, initial_messages=initial_messages
        )
        self._summary_prompt = summary_prompt
        self._summary = _Summary()

    async def get_messages(self) -> list[LLMMessage]:
        room = self._room() - self._reserved()
        if self._count(self._visible()) > room * _FULL > 0:
            messages, start = self._messages, self._summary.covers
            recent = largest(len(messages) - start, lambda n: self._count(messages[-n:]) <= room * _RECENT)
            end = tail_start(messages, max(recent, 1))
            _, kept = essentials(messages)
            if self._count([messages[at] for at in range(start, end) if at not in kept]) > room * _WORTHWHILE:
                await self._summarize_to(end, int(room * _SUMMARY))
        return self._fit(self._visible())

    async def clear(self) -> None:
        await super().clear()
        self._summary = _Summary()

    async def snapshot(self) -> Snapshot:
        return {**await super().snapshot(), "summary": self._summary.model_dump()}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        with StateError.at():
            held = len(state["messages"])
        with StateError.at("summary"):
            summary = _Summary.model_validate(state.get("summary", {}))
            if summary.covers > held:
                raise StateError(f"there are only {held} messages", "covers")
        await super().load_state(state)
        self._summary = summary

    def _visible(self) -> list[LLMMessage]:
        messages, covers = self._messages, self._summary.covers
        if not covers:
            return messages
        kept = [messages[at] for at in sorted(essentials(messages)[1]) if at < covers]
        task = next((at + 1 for at, each in enumerate(kept) if each.type == "UserMessage"), len(kept))
        summary = UserMessage(content=_HEADING + self._summary.text, source="summary")
        return [*kept[:task], summary, *kept[task:], *messages[covers:]]

    async def _summarize_to(self, end: int, size: int) -> None:
        """The summary changes only once it is whole, so a failure leaves it as it was."""
        text, start = self._summary.text, self._summary.covers
        batch_room = self._room() // 2
        while start < end:
            batch = self._batch(start, end, batch_room)
            try:
                text = await self._rewrite(text, batch, size)
            except ContextOverflowError:
                batch_room //= 2
                if batch_room < self._room() // 16 + 1:
                    raise
            else:
                start += len(batch)
        self._summary = _Summary(text=text, covers=end)

    def _batch(self, start: int, end: int, room: int) -> list[LLMMessage]:
        size = largest(end - start, lambda n: self._count(self._messages[start : start + n]) <= room)
        batch = self._messages[start : start + max(size, 1)]
        return shorten_to(batch, room, self._count) or batch

    async def _rewrite(self, notes: str, batch: Sequence[LLMMessage], size: int) -> str:
        talk = "\n\n".join(map(_transcribe, batch))
        prompt: list[LLMMessage] = [
            SystemMessage(content=f"{self._summary_prompt} Use at most {max(size // 2, 10)} words."),
            UserMessage(content=f"Notes:\n{notes or '(none yet)'}\n\nNew messages:\n{talk}", source="user"),
        ]
        result = await self._model_client.create(prompt)
        if not (isinstance(result.content, str) and result.content.strip()):
            raise ModelUnavailableError("The model was asked for a summary, and gave no text.")
        written = [UserMessage(content=str(marked_if_cut(result).content), source="summary")]
        return str((shorten_to(written, size, self._count) or written)[0].content)


def _transcribe(message: LLMMessage) -> str:
    if message.type == "FunctionExecutionResultMessage":
        return "\n".join(f"{result.name} returned: {result.content}" for result in message.content)
    parts = [message.content] if isinstance(message.content, str) else message.content
    return f"{getattr(message, 'source', 'system')}: {' '.join(map(_part_text, parts))}"


def _part_text(part: object) -> str:
    if isinstance(part, FunctionCall):
        return f"(calls {part.name} with {part.arguments})"
    return part if isinstance(part, str) else "<image>"

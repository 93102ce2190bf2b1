"""A context that keeps a whole request within a number of tokens."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from greenroom.state import Snapshot, StateError

from ..models import ChatCompletionClient, ContextOverflowError, CreateResult, LLMMessage, ToolSchema
from ._base import ChatCompletionContext
from ._fitting import fit
from ._windows import positive

_MARGIN = 1.05
_RETRIES = 4
_REPLY_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")


class _Budget(BaseModel):
    """What earlier calls have shown. Sizes are in the client's estimated tokens."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)

    reserved: int | None = Field(default=None, ge=0)
    """The size of what the agent sends beside the history."""
    correction: float = Field(default=1.0, ge=1)
    """The server's count for each estimated token."""
    ceiling: int | None = Field(default=None, ge=0)
    """A size below one that the server has refused."""


class TokenLimitedChatCompletionContext(ChatCompletionContext):
    """Keeps a request within `token_limit`, or else the model's window less room for the reply.

    It leaves out messages from the middle, and shortens any that is too long, with a mark. The task and the
    newest message always stay.

    The room for the reply is the client's `max_tokens`, or else an eighth of the window. The limit covers the
    agent's system message and tools. The user's latest message and the last thing said to the agent stay too.
    If what must stay is too long, it is shortened, tool results first. If even that is not enough, the run
    raises `ContextOverflowError`.

    The estimate of tokens is corrected by the usage that the server reported for the last few calls, and the
    correction is saved with the state. So the first call, or one with much denser text, can pass the limit.
    If the server then refuses the request, the agent asks again with less.
    """

    append_only = True

    def __init__(
        self,
        model_client: ChatCompletionClient,
        *,
        token_limit: int | None = None,
        tool_schema: Sequence[ToolSchema] | None = None,
        initial_messages: Sequence[LLMMessage] | None = None,
    ) -> None:
        super().__init__(initial_messages)
        self._model_client = model_client
        self._tool_schema = list(tool_schema or ())
        self._token_limit = token_limit if token_limit is None else positive("token_limit", token_limit)
        self._budget = _Budget()
        self._shown: int | None = None  # the size of the last request

    async def get_messages(self) -> list[LLMMessage]:
        return self._fit(self._messages)

    async def clear(self) -> None:
        await super().clear()
        self._budget = _Budget()

    async def snapshot(self) -> Snapshot:
        budget = self._budget.model_dump(exclude_defaults=True)
        return {**await super().snapshot(), **({"budget": budget} if budget else {})}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        with StateError.at("budget"):
            budget = _Budget.model_validate(state.get("budget", {}))
        await super().load_state(state)
        self._budget = budget

    def _count(self, messages: Sequence[LLMMessage]) -> int:
        return self._model_client.count_tokens(messages)

    def _reserved(self) -> int:
        if self._budget.reserved is not None:
            return self._budget.reserved
        return self._model_client.count_tokens([], tools=self._tool_schema)

    def _limit(self) -> int:
        if self._token_limit is not None:
            return self._token_limit
        client = self._model_client
        window = client.remaining_tokens([]) + client.count_tokens([])
        settings = client.describe_model().get("settings", {})
        settings = {**settings, **(settings.get("options") or {})}  # where Ollama has them
        reply = next((settings[name] for name in _REPLY_SETTINGS if (settings.get(name) or 0) > 0), None)
        return window - min(int(reply or window // 8), window // 2)

    def _room(self) -> int:
        """The estimated tokens that a whole request may take."""
        room = int(self._limit() / self._budget.correction)
        return room if self._budget.ceiling is None else min(room, self._budget.ceiling)

    def _fit(self, messages: Sequence[LLMMessage]) -> list[LLMMessage]:
        reserved = self._reserved()
        # A correction that leaves no room at all must not fail every call, as only a call can put it right.
        for room in self._room(), self._limit():
            if (shown := fit(messages, room - reserved, self._count)) is not None:
                self._shown = reserved + self._count(shown)
                return shown
        raise ContextOverflowError(
            f"The task and the newest message do not fit in the limit of {self._limit():,} tokens, even if "
            f"shortened. The system message and the tools take {reserved:,}."
        )

    async def _greenroom_ask(
        self,
        fixed: Sequence[LLMMessage],
        tools: Sequence[ToolSchema],
        ask: Callable[[], Awaitable[CreateResult]],
    ) -> CreateResult:
        budget = self._budget
        budget.reserved = self._model_client.count_tokens(fixed, tools=tools or self._tool_schema)
        ceiling = budget.ceiling
        refused: list[int] = []
        while True:
            self._shown = None
            try:
                result = await ask()
            except ContextOverflowError:
                size = self._shown
                if size is None or len(refused) == _RETRIES or (refused and size >= refused[-1]):
                    budget.ceiling = ceiling
                    raise
                refused.append(size)
                budget.ceiling = budget.reserved + (size - budget.reserved) * 3 // 5
            else:
                self._learn(result.usage.prompt_tokens)
                return result

    def _learn(self, reported: int) -> None:
        budget = self._budget
        if budget.ceiling is not None:  # the refusal may have been for one dense message, so it wears off
            budget.ceiling += budget.ceiling // 50 + 1
            if budget.ceiling >= self._limit():
                budget.ceiling = None
        if self._shown and reported:
            # In a short prompt, most of the difference may be the server's own template.
            seen = min(reported / self._shown * _MARGIN, 8 if self._shown > 200 else 4.5)
            seen = seen if reported > self._shown else 1
            budget.correction = round(max(seen, (seen + budget.correction) / 2), 3)

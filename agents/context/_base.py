"""The history that an agent keeps for its model."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from greenroom.state import (
    ComponentBase,
    History,
    Snapshot,
    Snapshotted,
    StateError,
    snapshot_of,
    thaw,
    upgrade_messages,
)
from greenroom.state._internal import takes_snapshots

from .._parts import Part
from ..models import CreateResult, LLMMessage, ToolSchema


class ChatCompletionContextState(BaseModel):
    model_config = ConfigDict(defer_build=True)

    messages: list[LLMMessage] = Field(default_factory=list)


class ChatCompletionContext(Snapshotted, ComponentBase[Any], Part):
    """Keeps every message, in `_messages`. A subclass chooses which of them the model sees.

    A context of your own class may edit its messages, so a team copies it after each turn. If the class never
    does, set `append_only = True` on it to skip the copy.
    """

    component_type = "chat_completion_context"

    append_only: ClassVar[bool] = False
    """Set on a class that never edits `_messages` or its members, so that a turn need not copy them."""

    def __init__(self, initial_messages: Sequence[LLMMessage] | None = None) -> None:
        self._messages: list[LLMMessage] = list(initial_messages or ())
        if not self.append_only:
            self._messages = deepcopy(self._messages)  # other contexts may start with the same

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.append_only = vars(cls).get("append_only", False)  # a promise that is not inherited

    @abstractmethod
    async def get_messages(self) -> list[LLMMessage]: ...

    async def add_message(self, message: LLMMessage) -> None:
        self._messages.append(message)

    async def clear(self) -> None:
        self._messages = []

    async def snapshot(self) -> Snapshot:
        history = History(self._messages)
        return {"messages": history if self.append_only else thaw(history)}

    def _greenroom_ask(
        self,
        fixed: Sequence[LLMMessage],
        tools: Sequence[ToolSchema],
        ask: Callable[[], Awaitable[CreateResult]],
    ) -> Awaitable[CreateResult]:
        return ask()

    async def _greenroom_state(self) -> Snapshot:
        return await snapshot_of(self)

    @takes_snapshots
    async def load_state(self, state: Mapping[str, Any]) -> None:
        with StateError.at():
            if type(saved := state["messages"]) is History and self.append_only:
                self._messages = list(saved)
            elif isinstance(dumps := thaw(saved), list):
                self._messages = ChatCompletionContextState(messages=upgrade_messages(dumps)).messages
            else:
                raise StateError("expected a list", "messages")


def ask_within(
    context: ChatCompletionContext,
    fixed: Sequence[LLMMessage],
    tools: Sequence[ToolSchema],
    ask: Callable[[], Awaitable[CreateResult]],
) -> Awaitable[CreateResult]:
    """Run `ask`, which reads `context` and calls a model with its messages, the `fixed` ones and `tools`.

    A context with a token limit leaves room for those, and learns from the usage that the server reports.
    If the server still finds the request too long, `ask` runs again with less.
    """
    return context._greenroom_ask(fixed, tools, ask)

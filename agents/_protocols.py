"""What an agent and a team offer, and what they give back."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, SerializeAsAny

from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase, snapshot_of

from ._parts import Part
from .messages import AnyMessage, BaseChatMessage, TextMessage

Task = str | BaseChatMessage | Sequence[BaseChatMessage] | None


class TaskResult(BaseModel):
    """The messages of one run, and why it ended."""

    model_config = ConfigDict(defer_build=True)

    messages: Sequence[SerializeAsAny[AnyMessage]]
    stop_reason: str | None = None


@dataclass(kw_only=True)
class Response:
    """An agent's reply, and what it reported on the way."""

    chat_message: BaseChatMessage
    inner_messages: Sequence[AnyMessage] | None = None


def task_messages(task: Task) -> list[BaseChatMessage]:
    """A task as messages. Text comes from "user"."""
    if task is None:
        return []
    if isinstance(task, str):
        return [TextMessage(content=task, source="user")]
    messages: list[Any] = list(task) if isinstance(task, Sequence) else [task]
    for message in messages:
        if not isinstance(message, BaseChatMessage):
            raise ValueError(
                f"A task is text, a chat message or a list of them, not {type(message).__name__}"
            )
    return messages


class TaskRunner(Protocol):
    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        """Work on `task` or, with none, carry on."""

    def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[AnyMessage | TaskResult, None]:
        """Like `run`, but yields each message as it comes, and the result last."""


class _Participant(ABC, ComponentBase[Any], Part, TaskRunner):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    async def save_state(self) -> Mapping[str, Any]: ...

    @abstractmethod
    async def load_state(self, state: Mapping[str, Any]) -> None: ...

    async def _greenroom_state(self) -> Mapping[str, Any]:
        return await snapshot_of(self)


class ChatAgent(_Participant):
    """An agent that takes turns in a chat. It is given only the messages since its last turn."""

    component_type = "agent"

    @property
    @abstractmethod
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]: ...

    @abstractmethod
    async def on_messages(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> Response: ...

    @abstractmethod
    def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[AnyMessage | Response, None]: ...

    @abstractmethod
    async def on_reset(self, cancellation_token: CancellationToken) -> None: ...

    @abstractmethod
    async def on_pause(self, cancellation_token: CancellationToken) -> None: ...

    @abstractmethod
    async def on_resume(self, cancellation_token: CancellationToken) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class Team(_Participant):
    component_type = "team"

    @property
    def produced_message_types(self) -> Sequence[type[AnyMessage]]:
        """The message types of its own that a run may give, for a team around this one to know."""
        return ()

    @abstractmethod
    async def reset(self) -> None: ...

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    async def resume(self) -> None: ...

    async def close(self) -> None:
        """Release what the team holds."""

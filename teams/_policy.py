"""What a kind of team supplies: the choice of speakers, and the state of that choice."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from greenroom.agents import Emit
from greenroom.agents._internal import Part
from greenroom.agents.messages import AnyMessage, BaseChatMessage, StopMessage
from greenroom.runtime import CancellationToken
from greenroom.state import BaseGroupChatManagerState

StateT = TypeVar("StateT", bound=BaseGroupChatManagerState)

_MANAGERS_OWN = {"message_thread", "current_turn"}


@dataclass(slots=True)
class Floor:
    """What a policy sees, and may do, while it chooses. Its deeds count only if it returns."""

    thread: Sequence[AnyMessage]
    token: CancellationToken
    show: Emit
    """Streams a message to whoever watches the run. It is not added to the thread."""
    chosen: Sequence[str] | None = None
    """Who was chosen when this turn was first tried. They speak, whatever the policy says now."""
    said: list[BaseChatMessage] = field(default_factory=list)
    restarted_at: int | None = None
    """How many of `said` came before the last restart. Those are shown, and not kept."""

    def say(self, message: BaseChatMessage) -> None:
        """Add a message of the manager's own to the thread, for every participant to hear."""
        self.said.append(message)
        self.thread = [*self.thread, message]

    def restart(self) -> None:
        """Clear the thread and reset the participants."""
        self.thread, self.restarted_at = [], len(self.said)


class SpeakerPolicy(ABC, Part, Generic[StateT]):
    """Keep all that changes in `state`: the manager saves, loads, resets and rolls back nothing else."""

    manager_name: ClassVar[str] = "group_chat_manager"
    """The source of the manager's events."""
    task_can_terminate: ClassVar[bool] = True
    """Whether the termination condition sees the task."""
    _is_endless: ClassVar[bool] = False
    """Whether it never ends a run by itself."""

    def __init__(self, state: StateT) -> None:
        self.state = state
        self._initial = self._save()

    @abstractmethod
    async def select(self, floor: Floor) -> Sequence[str] | StopMessage:
        """Who takes the next turn; several speak at once. A `StopMessage` ends the run instead.

        If the turn then fails, this is called again with the state that it left, so move on in `observe`.
        """

    async def could_choose(self, speakers: Sequence[str], thread: Sequence[AnyMessage]) -> bool:
        """Whether `select` might give `speakers`. After an edit, this is asked of each past turn.

        Write it if the choice depends on what was said. It takes the place of `select`, and calls no model.
        """
        return True

    def admit(self, task: Sequence[BaseChatMessage], thread: Sequence[AnyMessage]) -> None:
        """Raise `ValueError` to refuse a run before it changes anything. `task` may be empty."""

    def observe(self, speaker: str | None, messages: Sequence[AnyMessage]) -> None:
        """Learn what a speaker said in a turn that has ended. For a task, `speaker` is None."""

    def conclude(self) -> str | None:
        """Called after a task or a turn is observed. A reason ends the run."""
        return None

    def validate(self) -> None:
        """Raise `StateError` if `state`, which was just loaded, does not fit this team."""

    def recover(self, thread: Sequence[AnyMessage]) -> None:
        """After a load, work out from the thread whatever `state` lacks."""

    def _save(self) -> dict[str, Any]:
        state = self.state  # each turn does this twice, and `model_dump` would double the time
        saved: dict[str, Any] = state.__pydantic_serializer__.to_python(
            state, mode="json", exclude=_MANAGERS_OWN
        )
        return saved

    def _load(self, saved: Mapping[str, Any]) -> None:
        self.state = self.state.read({key: saved[key] for key in saved.keys() - _MANAGERS_OWN})

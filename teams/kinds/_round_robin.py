from collections.abc import Sequence
from typing import Unpack

from greenroom.agents.messages import AnyMessage
from greenroom.state import RoundRobinManagerState, StateError

from .._actors import Participant
from .._policy import Floor, SpeakerPolicy
from .._team import BaseGroupChat, TeamOptions


class _InOrder(SpeakerPolicy[RoundRobinManagerState]):
    manager_name = "RoundRobinGroupChatManager"
    _is_endless = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(RoundRobinManagerState())
        self._names = names

    async def select(self, floor: Floor) -> Sequence[str]:
        return [self._names[self.state.next_speaker_index]]

    def observe(self, speaker: str | None, messages: Sequence[AnyMessage]) -> None:
        if speaker is not None:
            self.state.next_speaker_index = (self.state.next_speaker_index + 1) % len(self._names)

    def validate(self) -> None:
        if self.state.next_speaker_index >= len(self._names):
            raise StateError(f"must be less than {len(self._names)}, the team's size", "next_speaker_index")


class RoundRobinGroupChat(BaseGroupChat):
    """The participants speak in the order given, round and round."""

    def __init__(self, participants: Sequence[Participant], **options: Unpack[TeamOptions]) -> None:
        super().__init__(participants, _InOrder([each.name for each in participants]), **options)

"""A team whose participants pass the turn to each other."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Unpack

from greenroom.agents import ChatAgent, Team
from greenroom.agents.messages import AnyMessage, BaseChatMessage, HandoffMessage, TextMessage
from greenroom.state import StateError, SwarmManagerState, TeamParts

from .._errors import SpeakerError
from .._policy import Floor, SpeakerPolicy
from .._team import BaseGroupChat, TeamOptions


class _Handoffs(SpeakerPolicy[SwarmManagerState]):
    manager_name = "SwarmGroupChatManager"
    _is_endless = True

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(SwarmManagerState(current_speaker=names[0]))
        self._names = names

    def admit(self, task: Sequence[BaseChatMessage], thread: Sequence[AnyMessage]) -> None:
        self._require(_last_target(task) or self.state.current_speaker)

    async def select(self, floor: Floor) -> Sequence[str]:
        return [self._require(self.state.current_speaker)]

    def observe(self, speaker: str | None, messages: Sequence[AnyMessage]) -> None:
        # Of a turn only the reply counts: a team that is used as a tool may have handoffs of its own.
        target = _last_target(messages if speaker is None else messages[-1:])
        self.state.current_speaker = target or self.state.current_speaker

    def recover(self, thread: Sequence[AnyMessage]) -> None:
        """AutoGen saves the last speaker, and leaves a handoff that is still to be taken in the thread."""
        speaker = self.state.current_speaker
        last_reply = max((at for at, each in enumerate(thread) if each.source == speaker), default=0)
        handoffs = [message for message in thread[last_reply:] if isinstance(message, HandoffMessage)]
        ours = [each for each in handoffs if each.source in self._names or each.target in self._names]
        if target := _last_target(ours):
            self.state.current_speaker = target
        elif speaker not in self._names:
            raise StateError(f"must be one of {self._names}", "current_speaker")

    def _require(self, target: str) -> str:
        if target not in self._names:
            raise SpeakerError(
                f"The handoff target {target} is not one of the participants {self._names}. "
                f"To wait for {target}, end the run with HandoffTermination({target!r}); "
                "to go on, give a HandoffMessage to a participant as the task."
            )
        return target


class Swarm(BaseGroupChat):
    """The first participant speaks until it hands off, then its target does, and so on.

    A team cannot be a participant. After a handoff to someone outside, the next task must be a
    `HandoffMessage` to a participant.
    """

    def __init__(self, participants: Sequence[ChatAgent], **options: Unpack[TeamOptions]) -> None:
        if any(isinstance(each, Team) for each in participants):
            raise TypeError("Each participant of a Swarm must be a ChatAgent: a team cannot hand off.")
        if not participants or HandoffMessage not in participants[0].produced_message_types:
            raise ValueError("The first participant of a Swarm must be able to produce a HandoffMessage.")
        super().__init__(participants, _Handoffs([each.name for each in participants]), **options)


def holder_of(saved: TeamParts) -> str:
    """Who has the turn once this state is loaded. It may be someone outside the team."""
    policy = _Handoffs(list(saved.participants))
    speaker: str = saved.manager["current_speaker"]
    policy.state.current_speaker = speaker
    since: list[AnyMessage] = []
    for dump in reversed(saved.manager["message_thread"]):
        if dump["type"] == "HandoffMessage":
            since.append(HandoffMessage(source=dump["source"], target=dump["target"], content=""))
        elif dump["source"] == speaker:
            since.append(TextMessage(source=speaker, content=""))
        if dump["source"] == speaker:
            break
    with suppress(StateError):
        policy.recover(since[::-1])
    return policy.state.current_speaker


def _last_target(messages: Sequence[AnyMessage]) -> str | None:
    """A handoff with no target only carries context."""
    targets = (each.target for each in reversed(messages) if isinstance(each, HandoffMessage))
    return next(filter(None, targets), None)

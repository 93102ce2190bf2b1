"""Reads tasks and turns out of a plain `TeamState`, which marks neither."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from greenroom.agents.context import ChatCompletionContextState
from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.agents.models import AssistantMessage, LLMMessage, SystemMessage
from greenroom.state import TeamParts, upgrade_messages

from .._message_types import MessageTypes

ORCHESTRATOR = "MagenticOneOrchestrator"


class SavedThread:
    """`messages` are those that are still to come."""

    def __init__(self, state: Mapping[str, Any], message_types: MessageTypes) -> None:
        self.messages = deque[AnyMessage](
            message_types.load(TeamParts.split(state).manager["message_thread"])
        )
        self.kinds = {path: member.get("type") for path, member in members(state)}
        self.contexts = {path: parse(messages) for path, messages in contexts(state)}
        self.voices = {path: path.rpartition("/")[2] for path in self.kinds}
        spoken = {message.source for message in self.messages}
        # A wrapper such as `MessageFilterAgent` speaks under the name of the agent within.
        for path, saved in self.contexts.items():
            own = [message.source for message in saved if isinstance(message, AssistantMessage)]
            if own and own[-1] not in self.voices.values() and self.voices[path] not in spoken:
                self.voices[path] = own[-1]
        self.hidden: list[str] = []
        """Each `SocietyOfMindAgent`, by path, whose talk is not in the thread, where AutoGen 0.4 puts it."""
        for path, member in members(state):
            if member.get("inner_team_state"):
                inner = {
                    at: at.rpartition("/")[2] for at, _ in members(member["inner_team_state"], f"{path}/")
                }
                if spoken.isdisjoint(inner.values()):
                    self.hidden.append(path)
                self.voices |= inner

    def path_of(self, message: AnyMessage, within: str = "") -> str | None:
        paths = (path for path in self.voices if path.startswith(within))
        return next((path for path in paths if self.voices[path] == message.source), None)

    def owner(self, message: AnyMessage, within: str = "") -> str | None:
        """The participant, of the team at the path `within`, from which a message came."""
        path = self.path_of(message, within)
        return path and path.removeprefix(within).partition("/")[0]

    def next_task(self, *, opens: bool) -> list[BaseChatMessage]:
        """A participant's name is on a task if it is "user", or `opens` the thread and used no tokens."""
        task: list[BaseChatMessage] = []
        for message in self.messages:
            first = not task and (message.source == "user" or (opens and not message.models_usage))
            if not isinstance(message, BaseChatMessage) or not (first or self.owner(message) is None):
                break
            task.append(message)
        return task

    def next_turn_of(self, name: str) -> list[AnyMessage]:
        """A team's turn is its members' messages. An agent's ends with its own chat message."""
        said: list[AnyMessage] = []
        is_team = self.kinds[name] == "TeamState"
        for message in dropwhile(lambda each: self.owner(each) != name, self.messages):
            if self.owner(message) != name and (is_team or self.owner(message)):
                break
            said.append(message)
            if isinstance(message, BaseChatMessage) and message.source == self.voices[name] and not is_team:
                return said
        return said if is_team else []


def is_orchestrated(state: Mapping[str, Any]) -> bool:
    return bool(TeamParts.split(state).manager["type"] == "MagenticOneOrchestratorState")


def members(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The path and state of each participant, and of those in teams within the team."""
    for name, container in TeamParts.split(state).participants.items():
        yield prefix + name, (inner := container["agent_state"])
        if inner.get("type") == "TeamState":
            yield from members(inner, f"{prefix}{name}/")


def contexts(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, member in members(state):
        if member.get("type") == "AssistantAgentState" and "messages" in member["llm_context"]:
            yield path, member["llm_context"]["messages"]


def parse(messages: Sequence[Any]) -> list[LLMMessage]:
    """Without system messages: those come from a memory, which is not saved."""
    parsed = ChatCompletionContextState(messages=upgrade_messages(messages)).messages
    return [message for message in parsed if not isinstance(message, SystemMessage)]

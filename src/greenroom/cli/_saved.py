"""Checks a saved state and reads its messages, with no team to load it into."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import ConfigDict

from greenroom.agents.context import ChatCompletionContextState
from greenroom.agents.messages import (
    AgentEvent,
    AnyMessage,
    BaseAgentEvent,
    ChatMessage,
    MessageFactory,
    MultiModalMessage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from greenroom.agents.models import (
    AssistantMessage,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
    UserMessage,
)
from greenroom.state import (
    AssistantAgentState,
    ChatAgentContainerState,
    SocietyOfMindAgentState,
    StateError,
    TeamParts,
    upgrade_messages,
)

_BUILT_IN = {kind.__name__ for union in (ChatMessage, AgentEvent) for kind in get_args(get_args(union)[0])}


class _Custom(BaseAgentEvent):
    """A message whose class is in the user's code, which reading must not need."""

    model_config = ConfigDict(extra="allow")
    type: str

    def to_text(self) -> str:
        fields = self.model_extra or {}
        return _as_json(fields.get("content", fields))


@dataclass
class _Talk:
    messages: list[AnyMessage]
    speakers: dict[str, str] = field(default_factory=dict)
    """The participant behind each source: itself, or the inner team that it is in."""


def is_team_state(state: Mapping[str, Any]) -> bool:
    return state.get("type") == "TeamState" or "agent_states" in state


def read_state(state: Mapping[str, Any]) -> list[tuple[int, Mapping[str, Any]]] | None:
    """The messages of a team or an assistant, each with its turn. None for any other agent's state."""
    if "provider" in state and "config" in state:
        raise StateError("this is a component's config, not a saved state", "provider")
    talk = _read(state)
    return None if talk is None else [(turn, _as_saved(message)) for turn, message in _number(talk)]


def load_message(dump: Any) -> AnyMessage:
    if not isinstance(dump, Mapping) or not isinstance(dump.get("type"), str):
        raise StateError("a message must be an object with a 'type'")
    return MessageFactory().create(dump) if dump["type"] in _BUILT_IN else _Custom.load(dump)


def _as_saved(message: AnyMessage) -> Mapping[str, Any]:
    """Without the id and the time that loading makes up for a message that has none."""
    return {**message.model_dump(mode="json", exclude_unset=True), "type": message.dump()["type"]}


def _read(state: Mapping[str, Any]) -> _Talk | None:
    if is_team_state(state):
        return _read_team(TeamParts.split(state))
    if state.get("type") == "AssistantAgentState":
        context = AssistantAgentState.read(state, "llm_context").llm_context
        with StateError.at("llm_context"):
            return _read_context(context) if "messages" in context else None
    if state.get("type") == "SocietyOfMindAgentState":
        inner = SocietyOfMindAgentState.read(state, "inner_team_state").inner_team_state
        with StateError.at("inner_team_state"):
            _read(inner)
    return None


def _read_team(team: TeamParts) -> _Talk:
    thread = team.read_manager()["message_thread"]
    with StateError.at("agent_states", team.key(team.manager_name)):
        talk = _Talk(_load_all(thread, "message_thread"))
    for name, part in team.participants.items():
        with StateError.at("agent_states", team.key(name)):
            container = ChatAgentContainerState.read(part, "agent_state", "message_buffer")
            _load_all(container.message_buffer, "message_buffer")
            with StateError.at("agent_state"):
                inner = _read(container.agent_state)
        members = inner.speakers if inner and is_team_state(container.agent_state) else [name]
        talk.speakers |= dict.fromkeys(members, name)
    return talk


def _load_all(dumps: Sequence[Any], name: str) -> list[AnyMessage]:
    messages: list[AnyMessage] = []
    try:
        for dump in upgrade_messages(dumps):
            messages.append(load_message(dump))
    except Exception:
        with StateError.at(name, len(messages)):
            raise
    return messages


def _read_context(context: Mapping[str, Any]) -> _Talk:
    if not isinstance(context["messages"], list):
        raise StateError("expected a list", "messages")
    history = ChatCompletionContextState(messages=upgrade_messages(context["messages"])).messages
    name = next((each.source for each in history if isinstance(each, AssistantMessage)), "assistant")
    return _Talk([message for each in history for message in _as_chat(each, name)], {name: name})


def _as_chat(message: LLMMessage, assistant: str) -> Iterator[AnyMessage]:
    if isinstance(message, AssistantMessage) and message.thought:
        yield ThoughtEvent(source=message.source, content=message.thought)
    match message:
        case SystemMessage():
            yield TextMessage(source="system", content=message.content)
        case UserMessage(content=str(text)) | AssistantMessage(content=str(text)):
            yield TextMessage(source=message.source, content=text)
        case UserMessage(content=list(parts)):
            yield MultiModalMessage(source=message.source, content=parts)
        case AssistantMessage(content=list(calls)):
            yield ToolCallRequestEvent(source=message.source, content=calls)
        case FunctionExecutionResultMessage():
            yield ToolCallExecutionEvent(source=assistant, content=message.content)


def _number(talk: _Talk) -> Iterator[tuple[int, AnyMessage]]:
    """A state does not mark its turns. A reply ends one, unless it comes from within an inner team."""
    turn, unfinished, last = 0, False, None
    for index, message in enumerate(talk.messages):
        speaker = talk.speakers.get(message.source)
        is_event = getattr(message, "type", "").endswith("Event")
        if unfinished and speaker is None:
            pass  # an agent that is used as a tool
        elif not is_event and (speaker is None or (not index and message.source == "user")):
            unfinished, last = False, None  # a task
        else:
            same_inner_team = speaker is not None and speaker == last and speaker != message.source
            turn += not (unfinished or same_inner_team)
            unfinished, last = is_event, speaker
        yield turn, message


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)

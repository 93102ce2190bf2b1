"""Chat agents. Messages, models, contexts, tools and memory are in the submodules."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._parts import SharedStateError

if TYPE_CHECKING:
    from ._assistant import AssistantAgent
    from ._chat_agent import BaseChatAgent, Emit, EmittingAgent, take_turn
    from ._coder import MagenticOneCoderAgent
    from ._filter import MessageFilterAgent, MessageFilterConfig, PerSourceFilter
    from ._handoff import Handoff
    from ._hosted._agent import OpenAIAgent
    from ._hosted._assistant import OpenAIAssistantAgent
    from ._inference import ask_model
    from ._log_events import LLMCallEvent, LLMStreamEndEvent, LLMStreamStartEvent, ToolCallEvent
    from ._parallel import run_parallel
    from ._protocols import ChatAgent, Response, Task, TaskResult, TaskRunner, Team, task_messages
    from ._relay import Relay
    from ._remote import RemoteAgent
    from ._society import SocietyOfMindAgent
    from ._text import content_to_str, extract_json_from_str, remove_images
    from ._user_proxy import UserProxyAgent
    from .executors._agent import ApprovalFuncType, ApprovalRequest, ApprovalResponse, CodeExecutorAgent
else:
    __getattr__, __dir__ = load_on_use(
        __name__,
        "._protocols",
        "._relay",
        "._chat_agent",
        "._log_events",
        "._inference",
        "._parallel",
        "._user_proxy",
        "._assistant",
        "._text",
        "._coder",
        "._filter",
        "._society",
        "._remote",
        ".executors._agent",
        "._hosted._agent",
        "._hosted._assistant",
    )

__all__ = [
    "ApprovalFuncType",
    "ApprovalRequest",
    "ApprovalResponse",
    "AssistantAgent",
    "BaseChatAgent",
    "ChatAgent",
    "CodeExecutorAgent",
    "Emit",
    "EmittingAgent",
    "Handoff",
    "LLMCallEvent",
    "LLMStreamEndEvent",
    "LLMStreamStartEvent",
    "MagenticOneCoderAgent",
    "MessageFilterAgent",
    "MessageFilterConfig",
    "OpenAIAgent",
    "OpenAIAssistantAgent",
    "PerSourceFilter",
    "Relay",
    "RemoteAgent",
    "Response",
    "SharedStateError",
    "SocietyOfMindAgent",
    "Task",
    "TaskResult",
    "TaskRunner",
    "Team",
    "ToolCallEvent",
    "UserProxyAgent",
    "ask_model",
    "content_to_str",
    "extract_json_from_str",
    "remove_images",
    "run_parallel",
    "take_turn",
    "task_messages",
]

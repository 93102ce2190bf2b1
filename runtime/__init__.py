"""The actor runtime: ids, topics, subscriptions, mailboxes and typed handlers."""

from typing import TYPE_CHECKING

from ._agent import AgentProxy, BaseAgent, default_subscription, type_subscription
from ._cancellation import CancellationToken
from ._context import (
    DefaultTopicId,
    MessageContext,
    MessageHandlerContext,
    SubscriptionInstantiationContext,
)
from ._errors import (
    ActorStoppedError,
    CantHandleException,
    DeadlockError,
    DuplicateMessageError,
    MessageDroppedException,
    NotAccessibleError,
    OperationCancelled,
    RuntimeStoppedError,
    SerializationError,
    UndeliverableException,
    UnknownRecipientError,
)
from ._ids import AgentId, AgentMetadata, AgentType, TopicId
from ._instantiation import AgentInstantiationContext
from ._intervention import DefaultInterventionHandler, DropMessage, InterventionHandler
from ._protocols import ActorStore, Agent, AgentRuntime
from ._retries import RetryPolicy
from ._subscriptions import DefaultSubscription, Subscription, TypePrefixSubscription, TypeSubscription
from ._supervision import DeadLetter, Restart, Resume, RunningHandler, RuntimeStats, Stop
from ._support._event_loop import detach
from ._support._extras import needs_extra
from ._support._lazy import load_on_use
from ._support._logging import EVENT_LOGGER_NAME, ROOT_LOGGER_NAME, TRACE_LOGGER_NAME
from ._support._threads import call_function, future_done, start_daemon
from ._tracing import trace_create_agent_span, trace_invoke_agent_span, trace_model_span, trace_tool_span
from ._turns import after_commit
from .serialization._codec import (
    JSON_DATA_CONTENT_TYPE,
    Codec,
    MessageSerializer,
    UnknownPayload,
    try_get_known_serializers_for_type,
)
from .serialization._values import pack, unpack

if TYPE_CHECKING:
    from ._closure import ClosureAgent, ClosureContext
    from ._routed import RoutedAgent, event, message_handler, rpc
    from .local._runtime import LocalRuntime
    from .local._single_threaded import SingleThreadedAgentRuntime
else:
    __getattr__, __dir__ = load_on_use(
        __name__, ".local._runtime", "._routed", "._closure", ".local._single_threaded"
    )

__all__ = [
    "EVENT_LOGGER_NAME",
    "JSON_DATA_CONTENT_TYPE",
    "ROOT_LOGGER_NAME",
    "TRACE_LOGGER_NAME",
    "ActorStoppedError",
    "ActorStore",
    "Agent",
    "AgentId",
    "AgentInstantiationContext",
    "AgentMetadata",
    "AgentProxy",
    "AgentRuntime",
    "AgentType",
    "BaseAgent",
    "CancellationToken",
    "CantHandleException",
    "ClosureAgent",
    "ClosureContext",
    "Codec",
    "DeadLetter",
    "DeadlockError",
    "DefaultInterventionHandler",
    "DefaultSubscription",
    "DefaultTopicId",
    "DropMessage",
    "DuplicateMessageError",
    "InterventionHandler",
    "LocalRuntime",
    "MessageContext",
    "MessageDroppedException",
    "MessageHandlerContext",
    "MessageSerializer",
    "NotAccessibleError",
    "OperationCancelled",
    "Restart",
    "Resume",
    "RetryPolicy",
    "RoutedAgent",
    "RunningHandler",
    "RuntimeStats",
    "RuntimeStoppedError",
    "SerializationError",
    "SingleThreadedAgentRuntime",
    "Stop",
    "Subscription",
    "SubscriptionInstantiationContext",
    "TopicId",
    "TypePrefixSubscription",
    "TypeSubscription",
    "UndeliverableException",
    "UnknownPayload",
    "UnknownRecipientError",
    "after_commit",
    "call_function",
    "default_subscription",
    "detach",
    "event",
    "future_done",
    "load_on_use",
    "message_handler",
    "needs_extra",
    "pack",
    "rpc",
    "start_daemon",
    "trace_create_agent_span",
    "trace_invoke_agent_span",
    "trace_model_span",
    "trace_tool_span",
    "try_get_known_serializers_for_type",
    "type_subscription",
    "unpack",
]

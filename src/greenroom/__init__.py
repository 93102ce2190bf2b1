"""An actor runtime for teams of language-model agents. Here are the names that a first program needs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents import AssistantAgent
    from .runtime import (
        AgentId,
        DeadlockError,
        LocalRuntime,
        MessageContext,
        RetryPolicy,
        TopicId,
        message_handler,
        type_subscription,
    )
    from .state import (
        Actor,
        Approval,
        Call,
        Cancelled,
        Limit,
        handler,
        idempotency_key,
        now,
        open_store,
        patched,
        query,
        sleep,
        step,
        wait_for,
        wait_for_approval,
        workflow,
    )
    from .teams import Conversation, RoundRobinGroupChat
else:

    def __getattr__(name: str) -> Any:
        # Not `load_on_use`, which is in a layer that `import greenroom` must not load.
        for layer in ("runtime", "state", "agents", "teams") if name in __all__ else ():
            if name in (module := import_module(f"{__name__}.{layer}")).__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Actor",
    "AgentId",
    "Approval",
    "AssistantAgent",
    "Call",
    "Cancelled",
    "Conversation",
    "DeadlockError",
    "Limit",
    "LocalRuntime",
    "MessageContext",
    "RetryPolicy",
    "RoundRobinGroupChat",
    "TopicId",
    "handler",
    "idempotency_key",
    "message_handler",
    "now",
    "open_store",
    "patched",
    "query",
    "sleep",
    "step",
    "type_subscription",
    "wait_for",
    "wait_for_approval",
    "workflow",
]

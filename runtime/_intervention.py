"""Hooks that see, change or drop messages on their way."""

import warnings
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, final

from ._context import MessageContext
from ._errors import MessageDroppedException
from ._ids import AgentId


@final
class DropMessage:
    """Return this from an intervention handler to drop the message."""


class InterventionHandler(Protocol):
    """Each method runs in the sender's task, and returns the message to pass on, or `DropMessage`."""

    async def on_send(self, message: Any, *, message_context: MessageContext, recipient: AgentId) -> Any: ...

    async def on_publish(self, message: Any, *, message_context: MessageContext) -> Any: ...

    async def on_response(self, message: Any, *, sender: AgentId, recipient: AgentId | None) -> Any: ...


class DefaultInterventionHandler(InterventionHandler):
    """Passes everything on. Override what you need."""

    async def on_send(self, message: Any, *, message_context: MessageContext, recipient: AgentId) -> Any:
        return message

    async def on_publish(self, message: Any, *, message_context: MessageContext) -> Any:
        return message

    async def on_response(self, message: Any, *, sender: AgentId, recipient: AgentId | None) -> Any:
        return message


async def intervene(handlers: Sequence[InterventionHandler], hook: str, message: Any, **details: Any) -> Any:
    """Pass a message through one hook of each handler in turn."""
    for handler in handlers:
        call: Callable[..., Awaitable[Any]] = getattr(handler, hook)
        name = f"{type(handler).__name__}.{hook}"
        changed = await call(message, **details)
        if changed is DropMessage or isinstance(changed, DropMessage):
            raise MessageDroppedException(f"{name} dropped a {type(message).__name__}")
        if changed is None and message is not None:
            warnings.warn(f"{name} returned None, not the message or DropMessage", RuntimeWarning, 1)
        message = changed
    return message

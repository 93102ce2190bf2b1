"""Keeps a prompt from appearing before the messages that it asks about."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from greenroom.agents import UserProxyAgent
from greenroom.runtime import CancellationToken, call_function

AsyncInputFunc = Callable[[str, CancellationToken | None], Awaitable[str]]


class UserInputManager:
    """Holds back `callback` until the stream's reader has reached the request for input.

    Give `get_wrapped_callback()` to a `UserProxyAgent` as its `input_func`, and the manager to `Console`.
    """

    def __init__(self, callback: Callable[[str], str] | AsyncInputFunc) -> None:
        self.callback = callback
        self._reached: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)

    def get_wrapped_callback(self) -> AsyncInputFunc:
        return self._ask

    def notify_event_received(self, request_id: str) -> None:
        """Let the prompt of this `UserInputRequestedEvent` appear."""
        self._reached[request_id].set()

    async def _ask(self, prompt: str, cancellation_token: CancellationToken | None) -> str:
        request_id = UserProxyAgent.InputRequestContext.request_id()
        try:
            await self._reached[request_id].wait()
        finally:
            self._reached.pop(request_id, None)
        callback: Any = self.callback
        arguments = (prompt, cancellation_token) if inspect.iscoroutinefunction(callback) else (prompt,)
        reply: str = await call_function(partial(callback, *arguments))
        return reply

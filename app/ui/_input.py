"""Keeps a prompt from appearing before the messages that it asks about."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

import anyio
import anyio.to_thread

from greenroom.agents import UserProxyAgent
from greenroom.runtime import CancellationToken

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
        if inspect.iscoroutinefunction(callback):
            reply: str = await callback(prompt, cancellation_token)
            return reply
        return await _in_daemon_thread(callback, prompt)


async def _in_daemon_thread(callback: Callable[[str], str], prompt: str) -> str:
    """In one of anyio's threads, a prompt that nobody answers would hold the process open."""
    reply, over = Future[str](), threading.Event()

    def call() -> None:
        try:
            reply.set_result(callback(prompt))
        except BaseException as error:
            reply.set_exception(error)
        over.set()

    threading.Thread(target=copy_context().run, args=(call,), daemon=True).start()
    try:
        await anyio.to_thread.run_sync(over.wait, abandon_on_cancel=True)
    finally:
        over.set()
    return reply.result()

"""Prints a stream of messages as it arrives."""

import sys
import time
from collections.abc import AsyncGenerator, AsyncIterable
from typing import TypeVar, cast

import anyio

from greenroom.agents import Response, TaskResult
from greenroom.agents.messages import AnyMessage, UserInputRequestedEvent

from ._input import UserInputManager
from ._plain import PlainView
from ._view import Totals, View

Result = TypeVar("Result", TaskResult, Response)


async def Console(
    stream: AsyncIterable[AnyMessage | Result],
    *,
    no_inline_images: bool = False,
    output_stats: bool = False,
    user_input_manager: UserInputManager | None = None,
) -> Result:
    """Print a `run_stream` or an `on_messages_stream`, and return its `TaskResult` or `Response`.

    `output_stats` adds token and time totals. Images are drawn in iTerm2, unless `no_inline_images`.
    The stream is closed however this call ends, which stops the run behind it.
    """
    view, totals, started = _view(inline_images=not no_inline_images), Totals(), time.monotonic()
    result: TaskResult | Response | None = None

    def count(message: AnyMessage) -> None:
        if output_stats and (usage := message.models_usage):
            totals.prompt_tokens += usage.prompt_tokens
            totals.completion_tokens += usage.completion_tokens
            view.usage(usage.prompt_tokens, usage.completion_tokens)

    try:
        async for item in stream:
            if isinstance(item, TaskResult):
                result = item
            elif isinstance(item, Response):
                result = item
                view.response(item)
                count(item.chat_message)
            elif isinstance(item, UserInputRequestedEvent):
                view.end_line()
                if user_input_manager is not None:
                    user_input_manager.notify_event_received(item.request_id)
            else:
                view.show(item)
                count(item)
    finally:
        if isinstance(stream, AsyncGenerator):
            with anyio.CancelScope(shield=True):
                await stream.aclose()
        view.end_line()
    if result is None:
        raise ValueError("The stream ended with no TaskResult or Response.")
    if output_stats:
        totals.seconds = time.monotonic() - started
        view.summary(result, totals)
    return cast(Result, result)


def print_message(message: AnyMessage) -> None:
    """Print one message as `Console` would, under its speaker's name."""
    if not isinstance(message, UserInputRequestedEvent):
        view = _view(inline_images=True)
        view.show(message)
        view.end_line()


def _view(inline_images: bool) -> View:
    if not sys.stdout.isatty():
        return PlainView()
    from ._terminal import TerminalView  # rich is slow to import

    return TerminalView(inline_images)

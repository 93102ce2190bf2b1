"""Model and tool calls as log records, for handlers that count tokens or keep an audit trail."""

import json
import logging
from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from greenroom.runtime import EVENT_LOGGER_NAME

_logger = logging.getLogger(EVENT_LOGGER_NAME)


def log_event(make: Callable[[], object]) -> None:
    """The records hold prompts, so a level on the root logger does not switch them on: only this logger's."""
    if logging.NOTSET < _logger.level <= logging.INFO:
        _logger.info(make())


class _Event:
    """A record's `msg`. Its fields are in `kwargs`, and it prints as JSON."""

    def __init__(self, **kwargs: Any) -> None:
        kind = type(self).__name__.removesuffix("Event")
        self.kwargs = {"type": kind, **to_jsonable_python(kwargs, fallback=str)}

    def __str__(self) -> str:
        return json.dumps(self.kwargs)


class _UsageEvent(_Event):
    @property
    def prompt_tokens(self) -> int:
        return int(self.kwargs["prompt_tokens"])

    @property
    def completion_tokens(self) -> int:
        return int(self.kwargs["completion_tokens"])


class LLMCallEvent(_UsageEvent):
    """A model has replied: `messages`, `response`, `prompt_tokens` and `completion_tokens`."""


class LLMStreamStartEvent(_Event):
    """A model is asked to stream a reply to `messages`."""


class LLMStreamEndEvent(_UsageEvent):
    """A streamed reply has ended: `response`, `prompt_tokens` and `completion_tokens`."""


class ToolCallEvent(_Event):
    """A tool has run: `tool_name`, `arguments` and `result`."""

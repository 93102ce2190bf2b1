"""How a command ends: its exit code, and a failure told in a few lines."""

import asyncio
import os
import sys
import traceback
from collections.abc import Callable, Coroutine
from enum import IntEnum
from functools import wraps
from typing import Any

from greenroom.state import (
    AlreadyAnsweredError,
    ConversationBusyError,
    ConversationError,
    ConversationExistsError,
    DivergenceError,
    OpenTurnError,
    ReplayError,
    RerunError,
    StoreError,
    UnknownConversationError,
)
from greenroom.teams import AgentError, SpeakerError

from ._output import note

_MOST_FRAMES = 5
_PLUMBING = {"greenroom", "anyio", *sys.stdlib_module_names}


class Exit(IntEnum):
    DONE = 0
    DIFFERENT = 1
    BAD_INPUT = 2
    WAITING = 3
    CONFLICT = 4
    TEAM_FAILED = 5
    STORE_FAILED = 6
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class TeamCodeError(Exception):
    """The user's own code failed. Its error is the cause."""


# The first match counts.
_EXITS: list[tuple[Any, Exit]] = [
    (DivergenceError, Exit.DIFFERENT),
    (ConversationBusyError | ConversationExistsError | AlreadyAnsweredError | OpenTurnError, Exit.CONFLICT),
    (StoreError, Exit.STORE_FAILED),
    (UnknownConversationError | ReplayError | RerunError, Exit.BAD_INPUT),
    (TeamCodeError | AgentError | SpeakerError | ConversationError, Exit.TEAM_FAILED),
    (ValueError | OSError | ImportError, Exit.BAD_INPUT),
]


def as_command(function: Callable[..., Coroutine[Any, Any, Exit | None]]) -> Callable[..., None]:
    @wraps(function)
    def command(**arguments: Any) -> None:
        try:
            code = asyncio.run(function(**arguments))
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
            code = Exit.PIPE_CLOSED
        except KeyboardInterrupt:
            code = Exit.INTERRUPTED
        except Exception as error:
            code = report(error)
        sys.exit(int(code or Exit.DONE))

    return command


def report(error: Exception) -> Exit:
    code = next((code for kinds, code in _EXITS if isinstance(error, kinds)), None)
    note(f"Error: {error}" if code else f"Error: {type(error).__name__}: {error}")
    origin = error.__cause__ if isinstance(error, TeamCodeError | AgentError) else error
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb((origin or error).__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    ]
    for place in traceback.StackSummary.extract(iter(frames[-_MOST_FRAMES:])):
        note(f"  {place.filename}:{place.lineno}, in {place.name}: {place.line}")
    return code or Exit.TEAM_FAILED

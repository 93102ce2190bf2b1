"""What the model is told when a tool fails. Whoever reads the conversation is told the same."""

import logging
from typing import Any

from pydantic import ValidationError

from greenroom.state import UnknownOutcomeError
from greenroom.state._internal import has_unknown_outcome, is_hosted

YIELDED = "_greenroom_yielded"
"""The attribute of a streaming tool's error that holds what the tool had yielded."""

UNKNOWN = "Its outcome is unknown: it may have happened."

logger = logging.getLogger("greenroom.host")


class ToolError(RuntimeError):
    """A tool's failure whose text is meant for the model, such as "There is no order 7".

    Under a host the model is told only the class of any other exception, since its text may hold a secret.
    """


class ToolValueError(ToolError, ValueError):
    """For the built-in tools, whose callers may catch the plain class."""


class ToolTimeoutError(ToolError, UnknownOutcomeError):
    """For the built-in tools, whose callers may catch the plain class."""


class ConnectionLostError(ConnectionError, UnknownOutcomeError):
    """The connection broke after the request had gone out. Its text may hold a secret."""


def explain(error: BaseException, tool: Any = None) -> str:
    """A failure of `tool`, for the model. An error that is read back gives the text that it gave first."""
    if isinstance(error, ExceptionGroup):
        text = "\n".join(explain(each, tool) for each in error.exceptions)
    elif _is_withheld(error, tool):
        text = f"The tool failed with {type(error).__name__}."
    else:
        text = str(error) or type(error).__name__
    if has_unknown_outcome(error) and "outcome is unknown" not in text:
        text = f"{text.removesuffix('.')}. {UNKNOWN}"
    if earlier := getattr(error, YIELDED, {}).get("texts"):
        return "\n".join([*earlier, f"Then it failed: {text}"])
    return text


def report(name: str, error: BaseException, tool: Any = None) -> str:
    """Like `explain`, where the failure becomes the call's result. What that leaves out goes to the log."""
    if _is_withheld(error, tool):
        logger.error("The tool %r failed", name, exc_info=error)
    return explain(error, tool)


def _is_withheld(error: BaseException, tool: Any) -> bool:
    return is_hosted() and not isinstance(error, ToolError) and not _is_about_arguments(error, tool)


def _is_about_arguments(error: BaseException, tool: Any) -> bool:
    """The model wrote those, and must learn how to mend them. Any other invalid data is private."""
    title = getattr(tool, "_greenroom_arguments_title", None)
    return isinstance(error, ValidationError) and title is not None and error.title == title()

"""A reply that stopped before its end."""

import logging

from ._types import CUT_SHORT, CreateResult

_logger = logging.getLogger("greenroom.models")


def marked_if_cut(result: CreateResult) -> CreateResult:
    """The reply as an agent may use it: one that was cut short says so in its text, and calls no tool."""
    if result.finish_reason not in CUT_SHORT:
        return result
    cause = "the token limit" if result.finish_reason == "length" else "a content filter"
    _logger.warning("A reply of %s was cut off by %s.", result.usage.model or "the model", cause)
    text = result.content if isinstance(result.content, str) else ""
    return result.model_copy(update={"content": f"{text}\n\n[Cut off by {cause}.]".lstrip()})

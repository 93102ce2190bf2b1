"""Greenroom's loggers."""

import logging
from collections.abc import Callable

from ._supervision import DeadLetter

ROOT_LOGGER_NAME = "greenroom"
EVENT_LOGGER_NAME = "greenroom.events"  # messages that could not be handled and, at INFO, calls
TRACE_LOGGER_NAME = "greenroom.trace"  # everything else

event_logger = logging.getLogger(EVENT_LOGGER_NAME)
logger = logging.getLogger(TRACE_LOGGER_NAME)


def report_dead_letter(letter: DeadLetter, on_dead_letter: Callable[[DeadLetter], object] | None) -> None:
    # Only the type: the message itself may be private.
    kind = type(letter.message).__name__
    event_logger.error("A %s for %s was not handled", kind, letter.recipient, exc_info=letter.error)
    if on_dead_letter:
        try:
            on_dead_letter(letter)
        except Exception:
            logger.exception("on_dead_letter failed")

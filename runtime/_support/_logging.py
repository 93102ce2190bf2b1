"""Greenroom's loggers."""

import logging

ROOT_LOGGER_NAME = "greenroom"
EVENT_LOGGER_NAME = "greenroom.events"  # messages that could not be handled and, at INFO, calls
TRACE_LOGGER_NAME = "greenroom.trace"  # everything else

event_logger = logging.getLogger(EVENT_LOGGER_NAME)
logger = logging.getLogger(TRACE_LOGGER_NAME)

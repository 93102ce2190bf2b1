"""Messages that reach no handler, and the hooks through which a test sees those that do."""

import logging
from collections.abc import Callable
from typing import Any

from ._context import MessageContext
from ._ids import AgentId, TopicId
from ._support._logging import event_logger

OWN_TOPICS = "greenroom."  # the library's own publishes may rightly reach nobody
_MOST_KINDS = 1_000


class Traffic:
    __slots__ = ("_kinds", "on_message", "on_problem", "unhandled", "unheard")

    def __init__(self) -> None:
        self.unheard = self.unhandled = 0
        self.on_message: Callable[[Any, AgentId, MessageContext], None] | None = None
        self.on_problem: Callable[[str], None] | None = None
        self._kinds: set[tuple[str, type]] | None = None

    def note_unheard(self, message: Any, topic: TopicId) -> None:
        if not topic.type.startswith(OWN_TOPICS):
            self.unheard += 1
            self._report("Nobody heard a %s published to %s", message, topic)

    def note_unhandled(self, message: Any, recipient: AgentId, ctx: MessageContext) -> None:
        if ctx.topic_id is None or not ctx.topic_id.type.startswith(OWN_TOPICS):
            self.unhandled += 1
            self._report("No handler took a %s for %s", message, recipient)

    def _report(self, text: str, message: Any, to: AgentId | TopicId) -> None:
        """The first of each kind is a warning. Only its type is named: the message may be private."""
        kinds = self._kinds = self._kinds or set()
        kind, name = (to.type, type(message)), type(message).__name__
        is_first = kind not in kinds and len(kinds) < _MOST_KINDS
        if is_first:
            kinds.add(kind)
        event_logger.log(logging.WARNING if is_first else logging.INFO, text, name, to)
        if self.on_problem:
            self.on_problem(text % (name, to))


def note_unhandled(agent: Any, message: Any, ctx: MessageContext) -> None:
    """An agent may be on a runtime of the user's own, or on none."""
    if traffic := getattr(getattr(agent, "runtime", None), "_traffic", None):
        traffic.note_unhandled(message, agent.id, ctx)
    else:
        event_logger.info("%s has no handler for %s", type(agent).__name__, type(message).__name__)

"""A conversation that a durable handler drives, or another conversation's turn. Each command is a step there.

The step's idempotency key goes into the conversation's own journal, in the same commit as the command. So a
step that was cut off finds out how far it got, and does not give its task twice.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakMethod

from greenroom.agents import TaskResult
from greenroom.agents.messages import BaseMessage
from greenroom.state import Ask, Scope, Status, Step, dump_value, load_value
from greenroom.state._internal import begin_call, gist, lookup

from .._message_types import MessageTypes


@dataclass(frozen=True, slots=True)
class Standing:
    status: Status
    turns: int
    waiting: list[Ask]


def is_nested() -> bool:
    return Scope.current() is not None and not Scope.lacks("nested runs")


def begin_command(verb: str, id: str, *arguments: Any) -> Step | None:
    return begin_call(f"{verb} {id}", None, *map(_steady, arguments)) if is_nested() else None


def _steady(value: Any) -> Any:
    """Without the id and the time that a message gets anew on each try."""
    if isinstance(value, list | tuple):
        return list(map(_steady, value))
    return gist(value.dump()) if isinstance(value, BaseMessage) else value


class CommandSteps:
    """Runs one conversation's commands as steps, and knows where it stood after the last."""

    def __init__(self, id: str, message_types: MessageTypes, standing: Callable[[], Standing]) -> None:
        """`standing` is a method of the conversation, which owns this."""
        self._id, self._message_types, self._standing = id, message_types, WeakMethod(standing)
        self._seen: tuple[object, Standing] | None = None

    def _live(self) -> Standing:
        standing = self._standing()
        assert standing is not None
        return standing()

    @property
    def standing(self) -> Standing:
        """Code that runs again sees what it first saw at this point, though the journal has gone on."""
        scope = Scope.current()
        return self._seen[1] if self._seen and scope and scope.recorder is self._seen[0] else self._live()

    async def note_opening(self) -> None:
        async def look() -> Standing:
            return self._live()

        if is_nested() and (scope := Scope.current()):
            self._seen = scope.recorder, await lookup(f"open {self._id}", look)

    async def stream(
        self, step: Step, source: Callable[[str], AsyncGenerator[Any, None]]
    ) -> AsyncGenerator[Any, None]:
        """What `source` yields for the step's key, or the result that is on record, with its messages."""
        if recorded := await step.recall():
            dumps, reason, standing = load_value(recorded[0], tuple[Any, Any, Standing])
            self._seen = step.recorder, standing
            for message in (messages := self._message_types.load(dumps)):
                yield message
            yield TaskResult.model_construct(messages=messages, stop_reason=reason)
            return
        async with aclosing(source(await step.start() or "")) as items:
            while not isinstance(item := await step.attempt(partial(anext, items)), TaskResult):
                yield item
        self._seen = step.recorder, self._live()
        said = [dict(message.dump()) for message in item.messages]
        await step.commit(dump_value((said, item.stop_reason, self._seen[1]), tuple[Any, Any, Standing]))
        yield item

"""A conversation that a durable handler drives, or another conversation's turn. Each command is a step there.

The step's idempotency key goes into the conversation's own journal, in the same commit as the command. So a
step that was cut off finds out how far it got, and does not give its task twice.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenroom.agents import TaskResult
from greenroom.agents.messages import AnyMessage, BaseMessage
from greenroom.state import Ask, Journal, Scope, Status, Step, dump_value, load_value
from greenroom.state._internal import begin_call, gist, lookup

from .._message_types import MessageTypes

Stream = AsyncGenerator[AnyMessage | TaskResult, None]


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
    """Runs one conversation's commands as steps, and knows where it stood after the last.

    A command takes the idempotency key of the step that it is, if it is one.
    """

    def __init__(self, id: str, message_types: MessageTypes) -> None:
        self._id, self._message_types = id, message_types
        self.journal: Journal | None = None
        """While the conversation is open."""
        self._seen: tuple[object, Standing] | None = None

    def _live(self) -> Standing:
        if self.journal is None:
            raise not_open()
        head = self.journal.head
        return Standing(head.status, head.turns, head.waiting)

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

    def run(
        self, command: Callable[[str | None], Awaitable[TaskResult]], verb: str, *arguments: Any
    ) -> Awaitable[TaskResult]:
        """What `command` gives, or the result that is on record."""
        step = begin_command(verb, self._id, *arguments)
        return command(None) if step is None else self._run(step, command)

    def stream(self, command: Callable[[str | None], Stream], verb: str, *arguments: Any) -> Stream:
        """Likewise for a command that yields its messages before its result."""
        step = begin_command(verb, self._id, *arguments)
        return command(None) if step is None else self._stream(step, command)

    async def _run(self, step: Step, command: Callable[[str], Awaitable[TaskResult]]) -> TaskResult:
        if (result := await self._recall(step)) is None:
            await self._commit(step, result := await step.attempt(partial(command, await step.start() or "")))
        return result

    async def _stream(self, step: Step, command: Callable[[str], Stream]) -> Stream:
        if result := await self._recall(step):
            for message in result.messages:
                yield message
            yield result
            return
        async with aclosing(command(await step.start() or "")) as items:
            while not isinstance(item := await step.attempt(partial(anext, items)), TaskResult):
                yield item
        await self._commit(step, item)
        yield item

    async def _recall(self, step: Step) -> TaskResult | None:
        if not (recorded := await step.recall()):
            return None
        dumps, reason, standing = load_value(recorded[0], tuple[Any, Any, Standing])
        self._seen = step.recorder, standing
        return TaskResult.model_construct(messages=self._message_types.load(dumps), stop_reason=reason)

    async def _commit(self, step: Step, result: TaskResult) -> None:
        self._seen = step.recorder, self._live()
        said = [dict(message.dump()) for message in result.messages]
        await step.commit(dump_value((said, result.stop_reason, self._seen[1]), tuple[Any, Any, Standing]))


def not_open() -> RuntimeError:
    return RuntimeError("The conversation is not open: use `async with Conversation(...)`")

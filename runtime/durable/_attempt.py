"""One try at a letter: its handler, and the calls that re-enter while that waits.

A try that fails or is cut off may be made again, from the state before it. So that it does nothing twice:

- Its publishes and timers wait for its commit.
- Its steps are committed as they start and end. A request is one, and goes under its step's key.
- A step that is read back runs no code. So what it published, scheduled or was re-entered by is kept with
  its result, and done again from there.
- A call that re-enters is committed before it runs, and the next try runs it again at the same request.
  Its caller may have committed since, and will not call a second time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

import anyio

from .._context import MessageContext, MessageHandlerContext
from .._errors import OperationCancelled, SerializationError
from .._ids import AgentId, TopicId
from .._protocols import Agent
from .._schedules import When
from .._support._event_loop import cancellation
from .._turns import current_handler, current_recorder, outside_turn
from ..serialization._codec import decode_value, encode_value
from ._engine import Engine, Outbox
from ._ledger import Parts
from ._letters import Letter, derived_id, dump_letters, load_letters, text_of
from ._mail import Stored, timer_change
from ._records import CANCELLED, encode_error

_OLD_OUTBOX = "outbox"  # of a handler whose steps are known by position: all its publishes so far


@dataclass(slots=True)
class Delivery:
    """A letter as it reaches its actor."""

    letter: Letter
    parts: Parts
    stored: Stored | None = None
    context: MessageContext | None = None
    """Given if `message` is at hand, and need not be decoded."""
    message: Any = None
    unstorable: SerializationError | None = None
    """Why the letter has no body."""
    has_caller: bool = False
    """Whether someone is told of its failure."""
    needs_receipt: bool = True
    """Whether it could come again."""
    is_suspect: bool = False
    """Whether the actor's last owner may have died of it."""
    interrupts: Callable[[BaseException], bool] = lambda error: False
    """Whether an error means only that the handler was cut off, and is to run again."""


class Attempt:
    agent: Agent

    def __init__(
        self, engine: Engine, delivery: Delivery, commit: Callable[[Parts], Awaitable[None]]
    ) -> None:
        self.engine, self.delivery, self.recorded = engine, delivery, delivery.parts
        self.outbox = Outbox()
        if earlier := self.recorded.get(_OLD_OUTBOX):
            self.outbox.letters = {letter.id: letter for letter in load_letters(earlier)}
        self.running: dict[str, Handler] = {}
        self.answered: dict[str, bytes] = {}  # the outcomes of the calls that re-entered
        self.is_open = True
        """Whether a call may still re-enter, and commit with it."""
        self.interruption: BaseException | None = None
        """Why it will commit nothing, and is left for another try."""
        self.noted: Parts = {}
        self.has_begun = self.is_alone = False
        self._commit = commit
        self._one_flush = anyio.Lock(fast_acquire=True)
        self._calls_ended: anyio.Event | None = None

    def note(self, part: str, data: bytes) -> None:
        self.recorded[part] = self.noted[part] = data

    async def flush(self) -> None:
        async with self._one_flush:
            self.check()
            if self.noted and self.is_open and self.delivery.unstorable is None:
                parts = dict(self.noted)
                await self._commit(parts)
                self.noted = {name: data for name, data in self.noted.items() if parts.get(name) is not data}

    def check(self) -> None:
        if self.interruption is not None:
            raise self.interruption

    def interrupt(self, cause: BaseException) -> None:
        self.interruption = self.interruption or cause

    def stop_being_alone(self) -> None:
        if self.is_alone:
            self.is_alone = False
            self.engine.one_suspect.release()

    async def finish_calls(self) -> None:
        """Wait for calls that tasks of the handler have left running, since they commit with it."""
        while self.running:
            self._calls_ended = anyio.Event()
            await self._calls_ended.wait()

    def end(self, handler: Handler) -> None:
        self.running.pop(handler.letter.id, None)
        if self._calls_ended:
            self._calls_ended.set()


class Handler:
    """One call of an actor's handler."""

    def __init__(self, attempt: Attempt, letter: Letter, context: MessageContext | None = None) -> None:
        self.attempt, self.letter = attempt, letter
        self.is_open = True
        self.cancelled_with = CANCELLED
        self.context = context or context_of(letter)
        self._engine = attempt.engine
        self._scope = anyio.CancelScope()
        self._one_call = anyio.Lock(fast_acquire=True)
        self._steps = self._engine.ledger.steps(letter.id, attempt.recorded, self, letter.format == 1)

    async def run(self, message: Any) -> Any:
        attempt = self.attempt
        attempt.running[self.letter.id] = self
        outer = current_handler.set(self)
        try:
            as_actor = MessageHandlerContext.populate_context(attempt.agent.id)
            with self._scope, outside_turn(), as_actor, self._steps:
                return await self._act(attempt.agent, message)
            raise cancellation()
        finally:
            self.is_open = False
            attempt.end(self)
            with suppress(ValueError):  # a coroutine that is collected ends in any context
                current_handler.reset(outer)

    def cancel(self, outcome: bytes) -> None:
        if self.is_open:
            self.cancelled_with = outcome
            self._scope.cancel()
            self.context.cancellation_token.cancel()

    def outcome_of(self, error: BaseException) -> bytes:
        if not is_cancellation(error):
            return encode_error(error)
        self.context.cancellation_token.cancel()
        return self.cancelled_with

    async def _act(self, agent: Agent, message: Any) -> Any:
        match self.letter.verb:
            case "metadata":
                return dict(agent.metadata)
            case "save_state":
                return dict(await agent.save_state())
            case "load_state":
                return await agent.load_state(message)
        if watcher := self._engine.traffic.on_message:
            watcher(message, agent.id, self.context)
        return await agent.on_message(message, self.context)

    # Its steps

    def note(self, part: str, data: bytes) -> None:
        self.attempt.note(part, data)
        if self._steps.positional and (letters := self.attempt.outbox.letters):
            self.attempt.note(_OLD_OUTBOX, dump_letters(list(letters.values())))

    async def flush(self) -> None:
        await self.attempt.flush()

    def check(self, *, before_effect: bool = False) -> None:
        self.attempt.check()
        if before_effect and (cause := self.attempt.delivery.unstorable):
            problem = "A durable handler starts no effect for a message that it could not store"
            raise SerializationError(f"{problem}. {cause}") from cause

    async def redo(self, item: Any) -> None:
        codec = self._engine.codec
        match item:
            case ["request", request]:
                await self._repeat_calls(request)
            case ["publish", body, topic, sender, message_id]:
                message = decode_value(codec, body)
                await self.publish(message, TopicId.from_str(topic), _id(sender), message_id)
            case ["timer", body, name, recipient, sender, when]:
                message = decode_value(codec, body)
                self.set_timer(name, AgentId.from_str(recipient), message, _id(sender), when and When(*when))

    # What leaves at its commit

    @property
    def holds_sends(self) -> bool:
        """Not so in an actor that it has called, nor in a conversation that it runs."""
        return self.is_open and self.attempt.is_open and current_recorder() is self._steps

    async def publish(
        self, message: Any, topic: TopicId, sender: AgentId | None, message_id: str | None
    ) -> None:
        id = self.next_id() or token_hex(16)
        self._keep_with_step("publish", message, str(topic), text_of(sender), text_of(message_id))
        await self._engine.transport.hold_publish(self.attempt.outbox, message, topic, sender, message_id, id)

    def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        outbox = self.attempt.outbox
        self._keep_with_step("timer", message, name, str(recipient), text_of(sender), when and list(when))
        if in_memory := self._engine.transport.timer_in_memory(name, recipient, message, sender, when):
            outbox.actions.append(in_memory)
        else:
            change = timer_change(self._engine.codec, name, recipient, message, sender, when, token_hex(16))
            outbox.timers[change.actor, name] = change

    def _keep_with_step(self, verb: str, message: Any, *details: Any) -> None:
        if self._steps.is_in_step():
            self._steps.attach([verb, encode_value(self._engine.codec, message), *details])

    # Its requests

    def next_id(self) -> str | None:
        """Where steps are known by position, the id that goes with the next one."""
        key = self._steps.next_key()
        return derived_id(self.letter.id, key) if key else None

    def has_tried(self, key: str) -> bool:
        """Whether an earlier try started the step of this key."""
        return key in self._steps.earlier_keys

    def chain(self, request: str) -> list[tuple[str, str]]:
        # Nobody waits for a cancelled handler, so what its clean-up sends re-enters none of its callers.
        return [*(() if self._scope.cancel_called else self.letter.chain), (self.letter.to, request)]

    async def prepare(self, request: str, key: str | None) -> None:
        """Before a request is sent: commit what led to it, and catch up with its earlier tries."""
        self.attempt.stop_being_alone()  # its recipient may be a suspect too
        await self.attempt.flush()
        await self._repeat_calls(request, key)

    async def record_call(self, request: str, call: Letter) -> None:
        if call.id not in self.attempt.answered:
            self.attempt.note(f"call/{request}/{len(self._calls_through(request))}", dump_letters([call]))
            await self.attempt.flush()

    async def answer(self, call: Letter) -> bytes:
        """The outcome of a call that re-enters, which runs unless it has in this try."""
        attempt, codec = self.attempt, self._engine.codec
        async with self._one_call:
            if call.id not in attempt.answered:
                handler = Handler(attempt, call)
                try:
                    outcome = encode_value(codec, await handler.run(decode_value(codec, call.body)))
                except (KeyboardInterrupt, SystemExit, GeneratorExit):
                    raise
                except BaseException as error:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    attempt.check()
                    outcome = handler.outcome_of(error)
                attempt.answered[call.id] = outcome
        return attempt.answered[call.id]

    async def _repeat_calls(self, request: str, key: str | None = None) -> None:
        self._steps.attach(["request", request], key)
        for data in self._calls_through(request):
            await self.answer(load_letters(data)[0])

    def _calls_through(self, request: str) -> list[bytes]:
        calls: list[bytes] = []
        while data := self.attempt.recorded.get(f"call/{request}/{len(calls)}"):
            calls.append(data)
        return calls


def holding_handler(engine: Engine) -> Handler | None:
    """The handler with whose commit the running code's publishes and timers leave."""
    handler: Handler | None = current_handler.get()
    return handler if handler and handler.attempt.engine is engine and handler.holds_sends else None


def context_of(letter: Letter) -> MessageContext:
    topic = TopicId.from_str(letter.topic) if letter.topic else None
    return MessageContext(_id(letter.sender), topic, topic is None, None, letter.message_id or letter.id)


def is_cancellation(error: BaseException) -> bool:
    kinds = anyio.get_cancelled_exc_class(), OperationCancelled
    return (
        error.split(kinds)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)
    )


def _id(text: str | None) -> AgentId | None:
    return AgentId.from_str(text) if text else None

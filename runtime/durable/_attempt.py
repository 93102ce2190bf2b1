"""One try at a letter: its handler, and the calls that re-enter while that waits.

A try that fails or is cut off may be made again, from the state before it. So that it does nothing twice:

- Its publishes and timers wait for its commit.
- Its steps are committed as they start and end. A request is one, and goes under its step's key.
- A step that is read back runs no code. So what it published, scheduled or was re-entered by is kept with
  its result, and done again from there.
- A call that re-enters is committed before it runs, and the next try runs it again at the same request.
  Its caller may have committed since, and will not call a second time. If it fails, it is undone.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

import anyio

from .._context import MessageContext, handling, local_envelope, watch_cancellation
from .._errors import exit_as_error
from .._ids import AgentId, TopicId
from .._protocols import Agent
from .._schedules import When
from .._state_edits import undone_on_failure
from .._support._event_loop import cancellation, in_context, is_cancellation
from .._tracing import context_for_tracing
from .._turns import current_handler
from ..serialization._codec import decode_value, encode_value
from ._engine import Engine, Outbox
from ._history import MessageHistory, Parts
from ._letters import Letter, derived_id, dump_letters, load_letters, text_of
from ._mail import Stored, timer_change
from ._records import CANCELLED, encode_error

_OLD_OUTBOX = "outbox"  # of a handler whose steps are known by position: all its publishes so far


@dataclass(slots=True)
class Delivery:
    """A letter as it reaches its actor."""

    letter: Letter
    history: MessageHistory
    stored: Stored | None = None
    context: MessageContext | None = None
    """Given for a request from this process, with its `message` decoded already."""
    message: Any = None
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
        self.engine, self.delivery, self.history = engine, delivery, delivery.history
        self.outbox = Outbox()
        if earlier := self.history.parts.get(_OLD_OUTBOX):
            self.outbox.letters = {letter.id: letter for letter in load_letters(earlier)}
        self.running: dict[str, Handler] = {}
        self.answered: dict[str, bytes] = {}  # the outcomes of the calls that re-entered
        self.is_open = True
        """Whether a call may still re-enter, and commit with it."""
        self.interruption: BaseException | None = None
        """Why it will commit nothing, and is left for another try."""
        self.has_begun = self.is_alone = False
        self._commit = commit
        self._one_flush = anyio.Lock(fast_acquire=True)
        self._calls_ended: anyio.Event | None = None

    async def flush(self) -> None:
        async with self._one_flush:
            self.check()
            if self.history.unsaved and self.is_open:
                await self._commit(dict(self.history.unsaved))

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
        self.attempt, self.letter, self.history = attempt, letter, attempt.history
        self.is_open = True
        self.outbox = attempt.outbox
        self.cancelled_with = CANCELLED
        self.context = context or context_of(letter)
        self._engine = attempt.engine
        self._scope = anyio.CancelScope()
        self._one_call = anyio.Lock(fast_acquire=True)
        self._is_cancelled = watch_cancellation()
        self._steps = self._engine.ledger.steps(self)

    async def run(self, message: Any) -> Any:
        attempt = self.attempt
        attempt.running[self.letter.id] = self
        try:
            with self._scope:
                return await in_context(self._own_context(), self._act(attempt.agent, message))
            raise cancellation()
        finally:
            self.is_open = False
            attempt.end(self)

    async def run_within(self, outer: Outbox, message: Any) -> bytes:
        """As a call that has come back. It commits with the message that led to it, unless it fails."""
        self.outbox = Outbox()
        async with undone_on_failure(self.attempt.agent):
            outcome = encode_value(self._engine.codec, await self.run(message))
        outer.extend(self.outbox)
        return outcome

    def _own_context(self) -> Context:
        """Nothing of the sender's but its trace, since another process would have no more."""
        context = context_for_tracing()
        context.run(local_envelope.set, local_envelope.get())
        context.run(handling.set, self.attempt.agent.id)
        context.run(current_handler.set, self)
        return context

    @property
    def is_cut_off(self) -> bool:
        return self._scope.cancel_called or self.attempt.interruption is not None or self._is_cancelled()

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
        async with self._steps.recording(agent):
            with exit_as_error():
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

    def keep_publishes(self) -> None:
        if letters := self.attempt.outbox.letters:
            self.history.note(_OLD_OUTBOX, dump_letters(list(letters.values())))

    async def flush(self) -> None:
        await self.attempt.flush()

    def check(self) -> None:
        self.attempt.check()

    async def redo(self, item: Any) -> None:
        codec = self._engine.codec
        match item:
            case ["request", request]:
                await self._repeat_calls(request)
            case ["callback", request, number]:
                await self.answer(request, self.history.callbacks(request)[number])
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
        return self.is_open and self.attempt.is_open and self._steps.is_running()

    async def publish(
        self, message: Any, topic: TopicId, sender: AgentId | None, message_id: str | None
    ) -> None:
        id = self.next_id() or token_hex(16)
        self._keep_with_step("publish", message, str(topic), text_of(sender), text_of(message_id))
        await self._engine.transport.hold_publish(self.outbox, message, topic, sender, message_id, id)

    def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        outbox = self.outbox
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

    @asynccontextmanager
    async def callback(self, request: str, call: Letter) -> AsyncIterator[None]:
        """Commit a call that has come back by way of a request, unless it is on record, and let it run."""
        async with self._steps.callback(request, self.history.add_callback(request, call)):
            await self.attempt.flush()
            yield

    async def answer(self, request: str, call: Letter) -> bytes:
        """The outcome of a call that re-enters, which runs unless it has in this try."""
        attempt = self.attempt
        if call.id not in attempt.answered:
            async with self.callback(request, call), self._one_call:
                if call.id not in attempt.answered:
                    attempt.answered[call.id] = await self._answer(Handler(attempt, call))
        return attempt.answered[call.id]

    async def _answer(self, handler: Handler) -> bytes:
        try:
            return await handler.run_within(
                self.outbox, decode_value(self._engine.codec, handler.letter.body)
            )
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.attempt.check()
            return handler.outcome_of(error)

    async def _repeat_calls(self, request: str, key: str | None = None) -> None:
        self._steps.note_request(request, key)
        for call in self.history.callbacks(request):
            await self.answer(request, call)


def holding_handler(engine: Engine) -> Handler | None:
    """The handler with whose commit the running code's publishes and timers leave."""
    handler: Handler | None = current_handler.get()
    return handler if handler and handler.attempt.engine is engine and handler.holds_sends else None


def context_of(letter: Letter) -> MessageContext:
    topic = TopicId.from_str(letter.topic) if letter.topic else None
    return MessageContext(_id(letter.sender), topic, topic is None, None, letter.message_id or letter.id)


def _id(text: str | None) -> AgentId | None:
    return AgentId.from_str(text) if text else None

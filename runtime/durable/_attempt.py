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

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from contextvars import Context
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from .._context import handling, local_envelope
from .._errors import UndeliverableException
from .._ids import AgentId, TopicId
from .._protocols import Agent
from .._schedules import SCHEDULE, When
from .._state_edits import undone_on_failure
from .._support._event_loop import cancel_scope, cancellation, current_task, in_context, is_cancellation
from .._support._future import DONE, Future
from .._tracing import context_for_tracing
from .._turns import current_handler
from ..local._actor import ActorCell
from ..local._mailbox import Envelope
from ..serialization._codec import decode_value, encode_value
from ._crashes import Crashes
from ._delivery import Delivery, Request, id_or_none
from ._history import MessageHistory
from ._labels import Labels
from ._letters import SIGNAL, Letter, Verb, derived_id, dump_letters, load_letters, new_id, text_of
from ._mail import Stored, timer_change
from ._pauses import Pause, Signal
from ._records import CANCELLED, Receipt, encode_error
from ._sends import Sends
from ._storage import Commit, LeaseLost, MailChange, StepHost, Steps

if TYPE_CHECKING:
    from ._engine import Engine

_OLD_OUTBOX = "outbox"  # of a handler whose steps are known by position: all its publishes so far
_MOST_TASKS = 10_000


class Outbox:
    """What leaves with a commit."""

    unscheduled: tuple[tuple[str, str], ...] = ()
    """The schedules that were removed on the way, and so start afresh if they are set again."""
    labels: Labels | None = None
    """Those of the state, as of when that was last saved."""

    def __init__(self) -> None:
        self.letters: dict[str, Letter] = {}
        self.timers: dict[tuple[str, str], MailChange] = {}
        self.calls: dict[str, Receipt] = {}
        """By letter, of the calls that came back. A worker that was taken for dead may send one again."""
        self.actions: list[Callable[[], object]] = []
        """What happens in this process only, just after the commit."""

    def __bool__(self) -> bool:
        return bool(self.letters or self.timers or self.calls or self.actions)

    def extend(self, other: Outbox) -> None:
        self.letters |= other.letters
        self.timers |= other.timers
        self.unscheduled += other.unscheduled
        self.calls |= other.calls
        self.actions += other.actions


class WayOut(NamedTuple):
    """A running handler, with a request of its own by way of which calls may come back to it."""

    handler: Handler
    request: Request
    envelope: Envelope[ActorCell]


class Seal(NamedTuple):
    """A handler only waits."""

    pause: Pause
    state: bytes | None
    waits: Sequence[str]
    """The keys of the steps that wait."""


class Attempt:
    """On its own it stores nothing, as in a rehearsal. A driver makes a `LeasedAttempt`."""

    agent: Agent
    starts_from: bytes | None = None
    """The stored state that its agent was loaded from."""
    committed: bytes | None = None
    """The actor's stored state. After a wait, that is further on."""
    sealed: Seal | None = None
    is_open = True
    """Whether a call may still re-enter, and commit with it."""
    interruption: BaseException | None = None
    """Why it will commit nothing, and is left for another try."""
    _signals: dict[str, dict[str, Signal]] | None = None  # by their names, and then by those of their mail
    _calls_ended: anyio.Event | None = None

    def __init__(self, engine: Engine, delivery: Delivery) -> None:
        self.engine, self.delivery, self.history, self.outbox = engine, delivery, delivery.history, Outbox()
        if earlier := self.history.parts.get(_OLD_OUTBOX):
            self.outbox.letters = {letter.id: letter for letter in load_letters(earlier)}
        self.running: dict[str, Handler] = {}
        self.requests: dict[str, WayOut] = {}
        """Those that wait for their replies, by letter."""
        self.answered: dict[str, bytes] = {}  # the outcomes of the calls that re-entered

    def steps(self, host: StepHost) -> Steps:
        """The policy for one of its handlers."""
        return self.engine.storage.steps(host)

    def commit_progress(self) -> Future[None]:
        return DONE

    def let_calls_in(self) -> None:
        """It has sent a request, by way of which calls may come back."""

    async def state(self) -> bytes | None:
        return None

    def seal(self, seal: Seal) -> None:
        self.sealed, self.is_open = seal, False

    async def flush(self) -> None:
        if self.is_open and self.interruption is None:
            await self.commit_progress().get()
        self.check()

    def close(self) -> None:
        self.is_open = False
        self.engine.suspects.end_turn(self)
        for call in list(self.running.values()):  # which a task of the handler has left behind
            call.cancel(CANCELLED)

    @cached_property
    def sends(self) -> Sends:
        return Sends(self.engine.codec, self.history.sent)

    def with_next_commit(self) -> Commit:
        self.delivery.along = self.delivery.along or Commit()
        return self.delivery.along

    async def read_signals(self) -> None:
        """Those that the actor keeps. From then on, `hear` adds to them."""
        if self._signals is None:
            late = self._signals = {}  # those that are parked while the others are being read
            await self.flush()
            try:
                kept = await self.engine.storage.parked(self.delivery.letter.to, signals=True)
            except Exception as error:
                self.interrupt(error)
                raise
            self._signals = {}
            for signal in (Signal.load(Stored.load(mail)) for mail in kept):
                self._keep(signal)
            for name, signals in late.items():
                self._signals.setdefault(name, {}).update(signals)

    def _keep(self, signal: Signal) -> None:
        if signal.mail and self._signals is not None:
            self._signals.setdefault(signal.name, {})[signal.mail.name] = signal

    def first_signal(self, name: str) -> Signal | None:
        return next(iter(self._signals.get(name, {}).values()), None) if self._signals else None

    def take_signal(self, signal: str, name: str) -> None:
        """The one that has this `name` in the inbox leaves it with the next commit."""
        assert self._signals is not None
        del self._signals[signal][name]
        self.history.note_signal(name)
        self._remove_signal(name)

    def take_over(self, earlier: MessageHistory) -> None:
        """What those records say was done to any inbox must be done as they are stored."""
        self.history.take_over(earlier)
        for name in self.history.unsaved_signals:
            self._remove_signal(name)
        for call in self.history.unsaved_cancelled_calls:
            self.pass_cancel_on(*call)

    def pass_cancel_on(self, address: str, request: str) -> None:
        self.history.note_cancelled_call(address, request)
        self.with_next_commit().change(self.engine.storage.commands.cancel_of(address, request))

    def _remove_signal(self, name: str) -> None:
        commit = self.with_next_commit()
        commit.change(MailChange(self.delivery.letter.to, name, None))
        commit.record(name.removeprefix(SIGNAL), {"taken": b""})  # should the step that sent it send it again

    def hear(self, signal: Signal | None = None) -> None:
        """There is news in its history, or else a signal, which is being parked."""
        if signal:
            self._keep(signal)
        if handler := self.running.get(self.delivery.letter.id):
            handler.hear()

    async def count_crash(self, *, is_certain: bool) -> None:
        """`is_certain` if the actor's last holder is known to have died."""
        if self.history.crashes == Crashes.FORGIVEN and not is_certain:
            return
        crashes = max(self.history.crashes, 0) + 1
        if crashes >= Crashes.FATAL:
            self.history.set_crashes(0)  # for whoever retries it
            id = self.delivery.letter.recipient
            raise UndeliverableException(f"{crashes} processes died or went silent as {id} had this message")
        await self.engine.suspects.wait_for_turn(self, crashes)
        self.history.set_crashes(crashes)
        await self.flush()

    def check(self) -> None:
        if self.interruption is not None:
            raise self.interruption

    def interrupt(self, cause: BaseException) -> None:
        self.interruption = self.interruption or cause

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

    is_open = True
    cancelled_with = CANCELLED
    _task: object = None
    _one_call: anyio.Lock | None = None

    def __init__(self, attempt: Attempt, letter: Letter, context: Request | None = None) -> None:
        self.attempt, self.letter, self.history, self.outbox = (
            attempt,
            letter,
            attempt.history,
            attempt.outbox,
        )
        self.context = context or Request.of(letter)
        self.may_wait = letter is attempt.delivery.letter
        self._engine, self._envelope, self._scope = attempt.engine, local_envelope.get(), cancel_scope()
        self._steps = attempt.steps(self)

    async def run(self, message: Any) -> Any:
        attempt = self.attempt
        attempt.running[self.letter.id] = self.context.running = self
        self._task = current_task()
        try:
            with self._scope:
                return await in_context(self._own_context(), self._steps.run(attempt.agent, message))
            raise cancellation()
        finally:
            self.is_open, self.context.running, self._task = False, None, None
            attempt.end(self)

    async def run_within(self, outer: Outbox, message: Any) -> bytes:
        """As a call that has come back. It commits with the message that led to it, unless it fails."""
        self.outbox = Outbox()
        async with undone_on_failure(self.attempt.agent):
            outcome = encode_value(self._engine.codec, await self.run(message))
        if self.letter.message_id or self.letter.format == 1:
            self.outbox.calls[self.letter.id] = Receipt.of(self.letter, outcome)
        outer.extend(self.outbox)
        return outcome

    def _own_context(self) -> Context:
        """Nothing of the sender's but its trace, since another process would have no more."""
        context = context_for_tracing()
        context.run(local_envelope.set, self._envelope)
        context.run(handling.set, (self.attempt.agent.id, self._envelope))
        context.run(current_handler.set, self)
        return context

    @property
    def is_cut_off(self) -> bool:
        is_cancelled = self._envelope is not None and self._envelope.cancelled_with is not None
        return self._scope.cancel_called or self.attempt.interruption is not None or is_cancelled

    @property
    def is_taken_over(self) -> bool:
        return isinstance(self.attempt.interruption, LeaseLost)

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

    def act(self, message: Any) -> Awaitable[Any]:
        agent = self.attempt.agent
        if self.letter.verb != "handle":
            return _obey(agent, self.letter.verb, message)
        if watcher := self._engine.dispatcher.traffic.on_message:
            watcher(message, agent.id, self.context)
        return agent.on_message(message, self.context)

    # Its steps

    def keep_publishes(self) -> None:
        if letters := self.attempt.outbox.letters:
            self.history.note(_OLD_OUTBOX, dump_letters(list(letters.values())))

    async def redo(self, item: Any) -> None:
        codec = self._engine.codec
        match item:
            case ["request", request]:
                await self._repeat_calls(request)
            case ["callback", request, number]:
                await self.answer(request, self.history.callbacks(request)[number])
            case ["task", key]:
                self._steps.attach(item)
                self.outbox.actions.append(partial(_start_kept, self._engine.tasks_of_steps, key))
            case ["publish", body, topic, sender, message_id]:
                message = decode_value(codec, body)
                await self.publish(message, TopicId.from_str(topic), id_or_none(sender), message_id)
            case ["timer", body, name, recipient, sender, when]:
                message = decode_value(codec, body)
                self.set_timer(
                    name, AgentId.from_str(recipient), message, id_or_none(sender), when and When(*when)
                )

    # Its waits

    def now(self) -> float:
        return self._engine.clock.now()

    @property
    def is_asked_to_cancel(self) -> bool:
        return self.may_wait and self.history.is_asked_to_cancel(self.letter)

    def hear(self) -> None:
        # Once it has had its cancel, its requests are those that undo its work.
        if self.is_asked_to_cancel and not self._steps.has_cancelled:
            engine = self._engine
            letters = filter(None, (way_out.request.letter for way_out in self.attempt.requests.values()))
            if cancels := [engine.storage.commands.cancel_of(each.to, each.name) for each in letters]:
                engine.keep_until(engine.worker.post(cancels))
        self._steps.hear()

    def seal(self, pause: Pause, state: bytes | None, waits: Sequence[str]) -> None:
        self.attempt.seal(Seal(pause, state, waits))
        self._scope.cancel()

    def is_past_wait(self) -> bool:
        """Whether its code has heard the end of a wait that was open when it was last sealed."""
        return any(map(self._steps.has_ended, self._last_waits))

    @cached_property
    def _last_waits(self) -> list[str]:
        return self.history.last_waits

    def fate_of(self, error: BaseException) -> str:
        return self._steps.fate_of(error)

    # What leaves at its commit

    @property
    def holds_sends(self) -> bool:
        """Not so in an actor that it has called, nor in a conversation that it runs."""
        return self.is_open and self.attempt.is_open and self._steps.is_running()

    async def publish(
        self, message: Any, topic: TopicId, sender: AgentId | None, message_id: str | None
    ) -> None:
        id = self.next_id() or new_id()
        self._keep_with_step("publish", message, str(topic), text_of(sender), text_of(message_id))
        if not self._is_repeat(kind := f"publish {topic} {type(message).__name__}", message):
            await self._steps.busy_with(
                self._engine.topics.hold(self.outbox, message, topic, sender, message_id, id)
            )
            self.attempt.sends.add(kind, message)

    def after_commit(self, start: Callable[[], None], name: str) -> None:
        if (place := self._steps.place()) is not None:
            if self._is_repeat(kind := f"task {place}", name):
                return
            self.attempt.sends.add(kind, name)
        if self._steps.is_in_step():
            # A retry reads the step back, and finds the task if it is in this process.
            tasks, key = self._engine.tasks_of_steps, new_id()
            tasks[key], start = start, partial(_start_kept, tasks, key)
            if len(tasks) > _MOST_TASKS:
                del tasks[next(iter(tasks))]
            self._steps.attach(["task", key])
        self.outbox.actions.append(start)

    def timer_key(self, recipient: AgentId, message: Any) -> str:
        """For `send_later`. A run after a wait must find the timer again, to call it off."""
        if (place := self._steps.place()) is None:
            return new_id()
        if (key := self._find(kind := f"later {place} {recipient}", message)) is None:
            self.attempt.sends.add(kind, message, key := new_id())
        return key

    def _is_repeat(self, kind: str, content: Any) -> bool:
        return self._find(kind, content) is not None

    def _find(self, kind: str, content: Any) -> str | None:
        """What an earlier run's wait has sent. Another task may lag, and be short of its own wait."""
        main = self.attempt.running.get(self.attempt.delivery.letter.id, self)
        return self.attempt.sends.find(
            kind, content, lambda: current_task() is main._task and main.is_past_wait()
        )

    def set_timer(
        self, name: str, recipient: AgentId, message: Any, sender: AgentId | None, when: When | None
    ) -> None:
        outbox = self.outbox
        self._keep_with_step("timer", message, name, str(recipient), text_of(sender), when and list(when))
        if self._is_repeat(kind := f"timer {recipient} {name}", message):
            return
        self.attempt.sends.add(kind, message)
        if in_memory := self._engine.timer_in_memory(name, recipient, message, sender, when):
            outbox.actions.append(in_memory)
        else:
            change = timer_change(self._engine.codec, name, recipient, message, sender, when, new_id())
            outbox.timers[change.address, name] = change
            if when is None and name.startswith(SCHEDULE):
                outbox.unscheduled += ((change.address, name),)

    def _keep_with_step(self, verb: str, message: Any, *details: Any) -> None:
        if self._steps.is_in_step():
            self._steps.attach([verb, encode_value(self._engine.codec, message), *details])

    # Its requests

    def next_id(self) -> str | None:
        """Where steps are known by position, the id that goes with the next one."""
        key = self._steps.next_key()
        return derived_id(self.letter.id, key) if key else None

    def chain(self, request: str) -> list[tuple[str, str]]:
        # Nobody waits for a cancelled handler, so what its clean-up sends re-enters none of its callers.
        return [*(() if self._scope.cancel_called else self.letter.chain), (self.letter.to, request)]

    async def prepare(self, request: str, key: str | None) -> None:
        """Before a request is sent: commit what led to it, and catch up with its earlier tries."""
        self._engine.suspects.end_turn(self.attempt)  # its recipient may be a suspect too
        await self.attempt.flush()
        await self._repeat_calls(request, key)

    @asynccontextmanager
    async def callback(self, request: str, call: Letter) -> AsyncIterator[None]:
        """Commit a call that has come back by way of a request, unless it is on record, and let it run."""
        async with self._steps.callback(request, self.history.add_callback(request, call)):
            await self.attempt.flush()
            yield

    async def answer(self, request: str | None, call: Letter, context: Request | None = None) -> bytes:
        """The outcome of a call that re-enters, which runs unless it has in this try.

        It is recorded with its `request`, unless that is no step.
        """
        attempt, self._one_call = self.attempt, self._one_call or anyio.Lock(fast_acquire=True)
        if call.id not in attempt.answered:
            async with self.callback(request, call) if request else nullcontext(), self._one_call:
                if call.id not in attempt.answered:
                    attempt.answered[call.id] = await self._answer(Handler(attempt, call, context))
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


def _start_kept(tasks: dict[str, Callable[[], None]], key: str) -> None:
    if start := tasks.pop(key, None):
        start()


async def _obey(agent: Agent, verb: Verb, value: Any) -> Any:
    if verb == "load_state":
        return await agent.load_state(value)
    return dict(agent.metadata if verb == "metadata" else await agent.save_state())

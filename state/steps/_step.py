"""Steps: calls whose results are committed, and read back instead of being made again."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeVar, overload
from uuid import uuid4

from greenroom.runtime import SerializationError, call_function
from greenroom.runtime._internal import current_scope, dump_error, load_error, turn_local

from .._errors import ConversationError
from .._snapshot import History, dump_item, thaw
from ._ask import AskKind, Suspended
from ._claims import UNNAMED, glimpse
from ._log import EFFECTS, Entry, title
from ._recorder import Call, Recorder
from ._scope import Scope
from ._values import describe, dump_value, load_value, return_type

T = TypeVar("T")
StepKind = Literal["model", "lookup", "choice", "tool", "step", "message", "input"]

_POSITIONAL_KINDS = ("model", "tool", "step", "input")

reply_listeners: ContextVar[tuple[Callable[[Any], None], ...]] = turn_local("greenroom.reply_listeners", ())
"""Told of each model reply inside a step that is read back, since that call is not even begun again."""


class UnrecordableError(ConversationError, TypeError):
    """A step has ended, and what it gave can't be stored."""


class Step(Call):
    """One call in a turn. `Step.begin` gives it its place, and `run` does the rest."""

    __slots__ = ("_inside", "recorder", "scope")

    recorder: Recorder
    scope: Scope
    _inside: Scope | None

    @classmethod
    def begin(
        cls, kind: StepKind, name: str, input: Callable[[], Any], *, tag: str = "", is_call: bool = False
    ) -> Self | None:
        """The next step of the current scope, or None if nothing is being recorded.

        It is known by its name, its input and any `tag` or, if `is_call`, as the call that a model asked for.
        """
        outer = Scope.current()
        if outer is None or (recorder := outer.recorder) is None:
            return None
        if recorder.positional and kind not in _POSITIONAL_KINDS:
            return None
        scope = outer.carry_on()
        step = cls("", scope.actor, kind, name, input(), in_task=scope.in_task, within=scope.effect_key)
        step.recorder, step.scope, step._inside = recorder, scope, None
        if recorder.positional:
            step.key = recorder.claims.claim(scope.next_position())
            step.name = UNNAMED if kind == "model" else name
            recorder.wake()
        else:
            step._place(tag, is_call)
        return step

    def _place(self, tag: str, is_call: bool) -> None:
        seen = known_by = None
        if self.kind != "model":
            known_by = self.input
        elif self.name == UNNAMED:  # an agent's own calls are known by their order, whatever the prompt
            seen = glimpse_of(self.input)
            known_by = seen["shape"], seen["ends"]
        self.key = self.scope.stem([self.kind, self.name, known_by, tag], is_call=is_call)
        self.lane = self.scope.lane
        if is_call and self.key.endswith("/call"):
            self.lane = ""  # there is no equal to tell it from
        self.recorder.place(self, seen)
        self.scope.name_lane(self.key)

    @property
    def entry(self) -> Entry | None:
        """What is on record of it."""
        return self.recorder.log.entries.get(self.key)

    @property
    def may_have_started(self) -> bool:
        entry = self.entry
        if not self.recorder.positional or self.recorder.resumable:
            return bool(entry and entry.in_doubt)
        return not (entry and "approval" in entry.asks and not entry.approved)  # starts went unrecorded

    async def run(
        self,
        call: Callable[[], Awaitable[T]],
        dump: Callable[[T], Any],
        load: Callable[[Any], T],
        told: Callable[[str], Any] = str,
    ) -> T:
        """Read the step back, or make the call and commit what it gives.

        `told` makes a result of what a person says, should the real one be lost.
        """
        if recorded := await self.recall():
            return load(recorded[0])
        if (word := await self.ask_outcome(title(self).capitalize())) is not None:
            value: T = told(word)
        else:
            await self.start()
            value = await self.attempt(call)
        try:
            data = dump(value)
        except (TypeError, ValueError, SerializationError) as error:
            await self.lose(error)
        await self.commit(data)
        return value

    async def recall(self) -> tuple[Any] | None:
        """The recorded value in a tuple, or None if the step has to run. Raises a recorded failure again."""
        outcome = await self.recorder.recall(self)
        if outcome is None:
            return None
        for reply in self.recorder.claims.replies_inside.get(self.key, ()):
            for listen in reply_listeners.get():
                listen(reply)
        if "error" in outcome:
            self.recorder.raised.append(error := load_error(outcome["error"]))
            raise error
        return (thaw(outcome["value"]),)

    async def start(self) -> str | None:
        """Get leave to make the call. An effect is on record from here on, and this gives its key."""
        if self._inside is None:
            key = await self.recorder.start(self) if self.kind in EFFECTS else None
            self._inside = self.scope.inside(self.key, key or self.within)
            if self.kind == "model":  # a client's calls to other clients are not steps
                self._inside.recorder = None
        return self._inside.effect_key

    async def attempt(
        self, call: Callable[[], Awaitable[T]], left: Callable[[], Awaitable[Any]] | None = None
    ) -> T:
        """Make the call, or one part of a streamed call, in the step's own scope.

        If it is a tool's and fails, what it has `left` is recorded beside the error.
        """
        await self.start()
        assert self._inside is not None
        try:
            with self._inside.part():
                return await call()
        except ConversationError:
            raise
        except Exception as error:
            await self.fail(error, left)
            raise

    async def fail(self, error: Exception, left: Callable[[], Awaitable[Any]] | None = None) -> None:
        """A tool's failure is its result. Any other step that fails its turn is tried again."""
        self.recorder.raised.append(error)
        if self.kind == "tool":
            try:
                value = left and await left()
                await self._end({"error": dump_error(error), **({"value": value} if value else {})})
            except ConversationError:
                raise
            except Exception as problem:
                await self.lose(problem)
        elif not self.recorder.closed:
            self._close()
            self.recorder.hold(self, {"error": dump_error(error)})
            self.scope.hold(self)

    async def commit(self, value: Any) -> None:
        try:
            await self._end({"value": value})
        except SerializationError as error:
            await self.lose(error)

    async def ask(self, kind: AskKind, prompt: str, id: str | None = None) -> Any:
        return await self.recorder.answer(self, kind, prompt, id)

    def ask_again(self, kind: AskKind, prompt: str) -> NoReturn:
        self.recorder.note_ask(self, kind, prompt)
        raise Suspended

    async def ask_outcome(self, what: str, *, if_cut_off: bool = False) -> str | None:
        """Ask a person what became of an earlier try, if it may not simply be made again.

        Returns the result that they report, or None if the call is to run now.
        """
        entry = self.entry
        if entry is None or not (entry.lost or "outcome" in entry.asks or (if_cut_off and entry.in_doubt)):
            return None
        fate = "ended, but its result could not be recorded" if entry.lost else "was cut off"
        told = await self.ask("outcome", f"{what} {fate}. What happened?")
        if told is False:
            return None
        return "The call took effect; its result was lost." if told is True else str(told)

    async def request_id(self) -> str:
        """For an input, an id that stays the same while it is awaited, and is never used again."""
        if self.recorder.positional:
            return hashlib.sha256(f"{self.key}#input".encode()).hexdigest()[:12]
        entry = self.entry
        if entry is None:
            await self.recorder.recall(self)  # a replay has no place for a new one
        return (entry and entry.effect_key) or await self.start() or ""

    def _close(self) -> None:
        if self._inside is not None:
            self._inside.close()

    async def _end(self, outcome: dict[str, Any]) -> None:
        self._close()
        self.recorder.note_outcome(self, outcome)
        await self.recorder.flush()

    async def lose(self, error: Exception) -> NoReturn:
        """Fail the run, and see to it that the call is not made again unasked."""
        if self.kind in EFFECTS:
            await self._end({"lost": True})
        fault = UnrecordableError(f"Cannot record {self.name}. {error}")
        fault.__cause__ = error
        self.recorder.fail(fault)


def glimpse_of(request: dict[str, Any]) -> dict[str, Any]:
    messages = request["messages"]
    if isinstance(messages, History):
        messages = [dump_item(messages.items[at]) for at in (0, messages.length - 1) if messages.length]
    return glimpse(request, messages)


def as_effect(step: Step | None) -> AbstractContextManager[None]:
    """Where there is no step to give the block an `idempotency_key()`, give it a fresh one."""
    return nullcontext() if step else Scope(None, effect_key=uuid4().hex)


async def record(
    step: Step | None,
    call: Callable[[], Awaitable[T]],
    dump: Callable[[T], Any],
    load: Callable[[Any], T],
    told: Callable[[str], Any] = str,
) -> T:
    """Run an effect as `step` or, outside a conversation, just run it."""
    with as_effect(step):
        return await (step.run(call, dump, load, told) if step else call())


def idempotency_key() -> str:
    """A key for the running tool call or step: the same each time it is tried, and never another's.

    It is ASCII, so it can go in a header. Outside a conversation each call or step has a fresh key.
    """
    scope = current_scope.get()
    return (scope and scope.effect_key) or uuid4().hex


@overload
def step(name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]: ...
@overload
def step(name: str, fn: Callable[..., T], *args: Any) -> Awaitable[T]: ...
def step(name: str, fn: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    """Call `fn(*args)` and, in a conversation, record its result so that it is never called twice.

    A function that is not async runs in a thread. The arguments are recorded too.
    """
    # Not a coroutine function: the step takes its place now, not when it is first scheduled.
    return _run(Step.begin("step", name, lambda: describe(args)), partial(fn, *args))


def lookup(name: str, fn: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Like `step`, for a call that changes nothing, and so may be added or dropped under an open turn."""
    return _run(Step.begin("step" if Scope.is_positional() else "lookup", name, list), partial(fn))


async def _run(step: Step | None, function: partial[Any]) -> Any:
    declared = return_type(function) if step else None
    dump, load = partial(dump_value, declared=declared), partial(load_value, declared=declared)
    return await record(step, partial(call_function, function), dump, load)

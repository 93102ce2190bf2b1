"""Steps: calls whose results a conversation commits, and reads back instead of calling again."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Literal, Protocol, Self, TypeVar, overload
from urllib.parse import quote
from uuid import uuid4

from greenroom.runtime import call_function

from .._errors import ConversationError
from .._snapshot import thaw
from ._scope import Scope
from ._values import describe, dump_error, dump_value, load_error, load_value, return_type

T = TypeVar("T")
AskKind = Literal["input", "approval", "outcome"]
StepKind = Literal["model", "tool", "input", "step"]

_effect_key: ContextVar[str | None] = ContextVar("effect_key", default=None)


class Suspended(BaseException):
    """Unwinds a turn that must wait for a person. Clean up if you must, but let it pass."""


@dataclass(frozen=True, slots=True)
class Ask:
    """A question that a conversation waits on.

    `input` takes text. `approval` takes True or False. `outcome` is about a call that was cut off:
    it takes the call's result as text, True if the call took effect, or False to run it again.
    """

    id: str
    kind: AskKind
    prompt: str
    actor: str


class Recorder(Protocol):
    """What steps need of the turn they run in. An outcome is `{"value": ...}` or `{"error": ...}`."""

    conversation: str
    closed: bool

    def recall(self, step: "Step") -> dict[str, Any] | None:
        """The step's recorded outcome, or None if it has to run."""

    async def commit(self, step: "Step", outcome: dict[str, Any]) -> None: ...

    def hold(self, step: "Step", outcome: dict[str, Any]) -> None:
        """Keep a failure, to be recorded only if the code carries on past it."""

    async def answer(self, step: "Step", ask: Ask) -> Any:
        """The answer to `ask`, which is bound to the step's input. Raise `Suspended` if there is none yet."""


@dataclass(slots=True)
class Step:
    """One call in a conversation. `Step.begin` gives it its place."""

    recorder: Recorder
    scope: Scope
    key: str
    kind: StepKind
    name: str
    input: Any
    _inside: Scope | None = None

    @classmethod
    def begin(cls, kind: StepKind, name: str, input: Callable[[], Any]) -> Self | None:
        """The next step of the current scope, or None outside a conversation."""
        scope = Scope.current()
        if scope is None or scope.recorder is None:
            return None
        return cls(scope.recorder, scope, scope.next_key(), kind, name, input())

    def recall(self) -> tuple[Any] | None:
        """The recorded value in a tuple, or None if the step has to run. Raises a recorded failure again."""
        outcome = self.recorder.recall(self)
        if outcome is None:
            return None
        if "error" in outcome:
            raise load_error(outcome["error"])
        return (thaw(outcome["value"]),)

    async def attempt(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make the call, or one part of a streamed call, in the step's own scope."""
        if self._inside is None:
            # A model client's calls to other clients are not steps.
            self._inside = Scope(None if self.kind == "model" else self.recorder, self.key, self.scope.actor)
        try:
            with self._inside:
                return await call()
        except ConversationError:
            raise
        except Exception as error:
            # A tool's failure is its result. Any other step that fails its turn is tried again.
            if self.kind == "tool":
                await self.recorder.commit(self, {"error": dump_error(error)})
            else:
                self.recorder.hold(self, {"error": dump_error(error)})
            raise

    async def commit(self, value: Any) -> None:
        await self.recorder.commit(self, {"value": value})

    async def run(
        self, call: Callable[[], Awaitable[T]], dump: Callable[[T], Any], load: Callable[[Any], T]
    ) -> T:
        """Read the step back, or make the call and commit what it gives."""
        if recorded := self.recall():
            return load(recorded[0])
        value = await self.attempt(call)
        await self.commit(dump(value))
        return value

    def ask_id(self, label: str) -> str:
        return hashlib.sha256(f"{self.key}#{label}".encode()).hexdigest()[:12]

    async def ask(self, kind: AskKind, prompt: str, label: str = "") -> Any:
        ask = Ask(self.ask_id(label or kind), kind, prompt, self.scope.actor)
        return await self.recorder.answer(self, ask)

    async def claim(self, what: str) -> str | None:
        """Note that the call is about to start. If an earlier start never ended, ask a person what happened.

        Returns the result that they report, or None if the call is to run now.
        """
        for attempt in count():
            start = Step(self.recorder, self.scope, f"{self.key}#{attempt}", "step", self.name, self.input)
            if not start.recall():
                await start.commit(None)
                break
            told = await self.ask("outcome", f"{what} was cut off. What happened?", f"outcome{attempt}")
            if told is not False:
                return "The call took effect; its result was lost." if told is True else str(told)
        return None

    @staticmethod
    @contextmanager
    def effect(step: "Step | None") -> Iterator[None]:
        """Fix the `idempotency_key()` of the block: the step's, or a fresh one outside a conversation."""
        token = _effect_key.set(_public_key(step.recorder, step.key) if step else uuid4().hex)
        try:
            yield
        finally:
            _effect_key.reset(token)


def idempotency_key() -> str:
    """A key for the running tool call or step, the same if a crash makes it run again.

    It is ASCII, so it can go in a header. Outside a conversation each call or step has a fresh key.
    """
    return _effect_key.get() or uuid4().hex


def _public_key(recorder: Recorder, key: str) -> str:
    return f"{quote(recorder.conversation, safe='')}:{quote(key)}"


@overload
def step(name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]: ...
@overload
def step(name: str, fn: Callable[..., T], *args: Any) -> Awaitable[T]: ...
def step(name: str, fn: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    """Call `fn(*args)` and, in a conversation, record its result so that it is never called twice.

    A function that is not async runs in a thread. The arguments are recorded too.
    """
    # Not a coroutine function: the step takes its place now, not when it is first scheduled.
    return _run_step(Step.begin("step", name, lambda: describe(args)), partial(fn, *args))


async def _run_step(step: Step | None, function: partial[Any]) -> Any:
    call = partial(call_function, function)
    with Step.effect(step):
        if step is None:
            return await call()
        declared = return_type(function)
        return await step.run(
            call, partial(dump_value, declared=declared), partial(load_value, declared=declared)
        )

"""The built-in termination conditions."""

import inspect
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import copy_context
from copy import copy
from threading import get_ident
from typing import Any, ClassVar

from greenroom.agents.messages import (
    AnyMessage,
    BaseChatMessage,
    HandoffMessage,
    StopMessage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
)
from greenroom.agents.models import RequestUsage
from greenroom.runtime import CancellationToken
from greenroom.runtime._internal import current_loop
from greenroom.state import Scope
from greenroom.state._internal import as_first_read, recorded_reading, time_on_record

from .._stop import EXTERNAL_STOP, StopKind
from ._base import TerminatedException, TerminationCondition, is_loading

Messages = Sequence[AnyMessage]


class _Counting(TerminationCondition):
    """A condition whose progress is the numbers that `_counters` names."""

    _counters: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._fired = False
        self._counts: dict[str, float] = dict.fromkeys(self._counters, 0)

    @abstractmethod
    async def _reason(self, messages: Messages) -> str | None: ...

    @property
    def terminated(self) -> bool:
        return self._fired

    async def __call__(self, messages: Messages) -> StopMessage | None:
        if self._fired:
            raise TerminatedException("The termination condition has already been reached")
        reason = await self._reason(messages)
        if reason is None:
            return None
        self._fired = True
        return StopMessage(content=reason, source=type(self).__name__)

    async def reset(self) -> None:
        _Counting.__init__(self)

    def _for_team(self) -> TerminationCondition:
        if not (self._is_taken and self._is_built_in):
            self._is_taken = True
            return self
        _Counting.__init__(own := copy(self))
        return own

    async def save_state(self) -> Mapping[str, Any]:
        return {"fired": self._fired, **self._counts}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._counts = {name: state[name] + 0 for name in self._counters}  # adding refuses what is no number
        self._fired = bool(state["fired"])


class MaxMessageTermination(_Counting):
    """Counts the task and the chat messages and, on request, events."""

    _counters = ("messages",)

    def __init__(self, max_messages: int, include_agent_event: bool = False) -> None:
        super().__init__()
        self._max_messages, self._include_agent_event = max_messages, include_agent_event

    async def _reason(self, messages: Messages) -> str | None:
        for message in messages:
            self._counts["messages"] += self._include_agent_event or isinstance(message, BaseChatMessage)
        count = self._counts["messages"]
        if count < self._max_messages:
            return None
        return f"Maximum number of messages {self._max_messages} reached, current message count: {count}"


class TokenUsageTermination(_Counting):
    """Fires at any limit. Every model call counts: a selector's, an inner agent's and a summary's too."""

    _counters = ("prompt", "completion")

    def __init__(
        self,
        max_total_token: int | None = None,
        max_prompt_token: int | None = None,
        max_completion_token: int | None = None,
    ) -> None:
        super().__init__()
        self._limits = (max_total_token, max_prompt_token, max_completion_token)
        if self._limits == (None, None, None):
            raise ValueError(
                "Give at least one of max_total_token, max_prompt_token and max_completion_token"
            )

    def _spend(self, usage: RequestUsage) -> None:
        self._counts["prompt"] += usage.prompt_tokens
        self._counts["completion"] += usage.completion_tokens

    async def _reason(self, messages: Messages) -> str | None:
        for message in messages:
            if message.models_usage:
                self._spend(message.models_usage)
        prompt, completion = self._counts.values()
        used = (prompt + completion, prompt, completion)
        if all(limit is None or count < limit for count, limit in zip(used, self._limits, strict=True)):
            return None
        return (
            f"Token usage limit reached, total token count: {prompt + completion}, "
            f"prompt token count: {prompt}, completion token count: {completion}."
        )


class CostTermination(_Counting):
    """Ends the run after the turn in which its model calls have cost `max_usd` dollars.

    A call whose price is unknown ends it too, since the limit could not be kept.
    """

    _counters = ("usd",)

    def __init__(self, max_usd: float) -> None:
        super().__init__()
        if not max_usd > 0:
            raise ValueError(f"max_usd must be greater than 0, not {max_usd}")
        self._max_usd = max_usd
        self._unreported: tuple[RequestUsage, ...] = ()

    def _spend(self, usage: RequestUsage) -> None:
        self._unreported += (usage,)

    async def _reason(self, messages: Messages) -> str | None:
        own, self._unreported = [(usage, "the team") for usage in self._unreported], ()
        for usage, source in [*((each.models_usage, each.source) for each in messages), *own]:
            if usage is None or usage.is_empty:
                continue
            if usage.cost_usd is None:
                return (
                    f"Cost unknown: there is no price for the call to {usage.model or 'a model'} by "
                    f"{source}. Its client needs prices=, and a server that reports usage."
                )
            self._counts["usd"] += usage.cost_usd
        if self._counts["usd"] < self._max_usd:
            return None
        return f"Cost limit of ${self._max_usd:g} reached, cost: ${self._counts['usd']:g}"


class TimeoutTermination(_Counting):
    """Ends the run after the first turn to finish past the time. Time between runs does not count."""

    _counters = ("seconds",)

    def __init__(self, timeout_seconds: float) -> None:
        super().__init__()
        self._timeout_seconds, self._since = timeout_seconds, time.monotonic()

    async def _reason(self, messages: Messages) -> str | None:
        before, self._since = self._since, time.monotonic()
        self._counts["seconds"] += as_first_read("seconds", self._since - before)
        if self._counts["seconds"] < self._timeout_seconds:
            return None
        return f"Timeout of {self._timeout_seconds} seconds reached"

    def _stop_kind(self) -> StopKind:
        return "timeout"

    async def reset(self) -> None:
        await super().reset()
        self._since = time.monotonic()

    def _begin(self, external_stop: CancellationToken | None) -> None:
        self._since = time.monotonic()

    def _begin_turn(self, place: int) -> None:
        self._since -= time_on_record()


class ExternalTermination(_Counting):
    """Ends the run after the current turn, or at once if the team is paused or waits for a person.

    A turn that it cuts short is given up, and taken again by the next run. Under `&` it cuts nothing short.
    If it is set before a run, it ends that run after the task. The end of a run or a `reset` takes the
    request back. Loading a state does not, nor does a run that a durable handler only reads back.

    A team within a conversation's turn or a durable handler finishes a turn that has a stored ask. `set`
    wakes no handler that waits. To end the wait, use its call's `cancel`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._requested = CancellationToken()
        self._set_in: float | None = None  # the try whose own code made the request
        self._unlink: Callable[[], object] = bool
        self._stop_recording: Callable[[], object] = bool

    def set(self) -> None:
        """Ask for the run to end. Any thread may."""
        if not self._requested.is_cancelled():
            self._set_in = _this_try()
            self._requested.cancel()

    async def _reason(self, messages: Messages) -> str | None:
        is_set = not is_loading.get() and as_first_read("is set", self._requested.is_cancelled())
        return EXTERNAL_STOP.reason if is_set else None

    def _stop_kind(self) -> StopKind:
        return "external"

    def _for_team(self) -> TerminationCondition:
        return self  # a copy would not hear `set`

    async def reset(self) -> None:
        await super().reset()
        self._stop_recording()
        if is_loading.get():
            return
        # A reset that is read back took place before any request but those that are repeated with it.
        if (this := _this_try()) is None or this in (as_first_read("reset", this), self._set_in):
            self._requested = CancellationToken()

    def _begin(self, external_stop: CancellationToken | None) -> None:
        self._unlink()
        self._unlink = self._requested.add_callback(external_stop.cancel) if external_stop else bool

    def _begin_turn(self, place: int) -> None:
        """A request goes on record as it comes, since its code may be read back on the next try."""
        self._stop_recording()
        if Scope.current() is None:
            return
        if recorded_reading(name := f"stopping {place}", False, unless=False):
            self.set()
            return
        context, loop, thread = copy_context(), current_loop(), get_ident()

        def record() -> None:
            if context.run(_this_try) is not None:
                context.run(recorded_reading, name, True)

        self._stop_recording = self._requested.add_callback(
            lambda: record() if get_ident() == thread else loop.call_soon(record)
        )


def _this_try() -> float | None:
    """What tells this try at a handler or a turn from its others, for as long as it can record."""
    if (scope := Scope.current()) is None or scope.recorder is None or scope.is_over or scope.is_unwound:
        return None
    return scope.recorder.began


class FunctionalTermination(_Counting):
    """Fires when `func`, sync or async, is true of a turn's messages."""

    def __init__(self, func: Callable[[Messages], bool | Awaitable[bool]]) -> None:
        super().__init__()
        self._func = func

    async def _reason(self, messages: Messages) -> str | None:
        met = self._func(messages)
        return (
            "Functional termination condition met"
            if (await met if inspect.isawaitable(met) else met)
            else None
        )


class _Matching(_Counting):
    """A condition that fires on the first message to match."""

    @abstractmethod
    def _match(self, message: AnyMessage) -> str | None: ...

    async def _reason(self, messages: Messages) -> str | None:
        return next(filter(None, map(self._match, messages)), None)


class TextMentionTermination(_Matching):
    """Looks in chat messages and events, but not in a model's private thoughts."""

    def __init__(self, text: str, sources: Sequence[str] | None = None) -> None:
        super().__init__()
        self._text, self._sources = text, [sources] if isinstance(sources, str) else sources

    def _match(self, message: AnyMessage) -> str | None:
        if isinstance(message, ThoughtEvent) or (
            self._sources is not None and message.source not in self._sources
        ):
            return None
        return f"Text '{self._text}' mentioned" if self._text in message.to_text() else None


class StopMessageTermination(_Matching):
    def _match(self, message: AnyMessage) -> str | None:
        return "Stop message received" if isinstance(message, StopMessage) else None


class HandoffTermination(_Matching):
    def __init__(self, target: str) -> None:
        super().__init__()
        self._target = target

    def _match(self, message: AnyMessage) -> str | None:
        if isinstance(message, HandoffMessage) and message.target == self._target:
            return f"Handoff to {self._target} from {message.source} detected."
        return None


class SourceMatchTermination(_Matching):
    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__()
        self._sources = [sources] if isinstance(sources, str) else sources

    def _match(self, message: AnyMessage) -> str | None:
        return f"'{message.source}' answered" if message.source in self._sources else None


class TextMessageTermination(_Matching):
    """Fires on a `TextMessage` from `source`, or from anyone."""

    def __init__(self, source: str | None = None) -> None:
        super().__init__()
        self._source = source

    def _match(self, message: AnyMessage) -> str | None:
        if isinstance(message, TextMessage) and self._source in (None, message.source):
            return f"Text message received from '{message.source}'"
        return None


class FunctionCallTermination(_Matching):
    def __init__(self, function_name: str) -> None:
        super().__init__()
        self._name = function_name

    def _match(self, message: AnyMessage) -> str | None:
        if isinstance(message, ToolCallExecutionEvent) and any(r.name == self._name for r in message.content):
            return f"Function '{self._name}' was executed."
        return None

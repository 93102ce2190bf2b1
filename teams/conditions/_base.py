"""The interface of a termination condition, and its combinations."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any

from greenroom.agents._internal import Part
from greenroom.agents.messages import AnyMessage, StopMessage
from greenroom.agents.models import RequestUsage
from greenroom.runtime import CancellationToken
from greenroom.state import ComponentBase

from .._stop import StopKind

is_loading = ContextVar("greenroom.loading_progress", default=False)
"""Whether conditions are reset and fed only to bring them to a saved state."""


class TerminatedException(BaseException):
    """A condition that has fired was called again before a reset."""


class TerminationCondition(ABC, ComponentBase[Any], Part):
    """Sees the task, then each turn's messages, and says when the run should end.

    A condition may define async `save_state` and `load_state`, to keep its progress in a state saved
    mid-run. One that does not is reset, and fed the run's messages again.
    """

    component_type = "termination"
    _is_taken = False

    @property
    @abstractmethod
    def terminated(self) -> bool: ...

    @abstractmethod
    async def __call__(self, messages: Sequence[AnyMessage]) -> StopMessage | None:
        """Judge the messages since the last call."""

    @abstractmethod
    async def reset(self) -> None: ...

    def __and__(self, other: "TerminationCondition") -> "TerminationCondition":
        return AndTerminationCondition(self, other)

    def __or__(self, other: "TerminationCondition") -> "TerminationCondition":
        return OrTerminationCondition(self, other)

    def _for_team(self) -> "TerminationCondition":
        """The condition that a new team is to use. A built-in one gives each team its own count."""
        return self

    async def _greenroom_is_private(self) -> bool:
        return not self._is_built_in

    @property
    def _is_built_in(self) -> bool:
        """A subclass may hold anything, so it can't be copied."""
        return type(self).__module__.rpartition(".")[0] == __package__

    def _begin(self, external_stop: CancellationToken | None) -> None:
        """A run starts. Cancelling `external_stop`, if there is one, ends it without waiting for a person."""

    def _begin_turn(self, place: int) -> None:
        """A turn starts, perhaps not for the first time. `place` tells it from other conditions."""

    def _spend(self, usage: RequestUsage) -> None:
        """A model call was made that no message reports, as a selector's or a summary's is."""

    def _counts_usage(self) -> bool:
        return type(self)._spend is not TerminationCondition._spend

    def _stop_kind(self) -> StopKind:
        """Once it has fired. A replay follows the record for a stop by the clock or from outside."""
        return "condition"

    def _saves_itself(self) -> bool:
        """Whether `save_state` is there, and no older than the `__call__` whose progress it must hold."""
        for base in type(self).__mro__:
            if "save_state" in vars(base):
                return hasattr(self, "load_state")
            if "__call__" in vars(base):
                break
        return False


class _Combination(TerminationCondition):
    _spent: type[BaseException] = TerminatedException
    _is_met: Callable[[Iterable[bool]], bool]

    def __init__(self, *conditions: TerminationCondition) -> None:
        self._conditions: tuple[Any, ...] = conditions
        self._stops: list[tuple[str, str]] = []

    @property
    def terminated(self) -> bool:
        return self._is_met(condition.terminated for condition in self._conditions)

    async def __call__(self, messages: Sequence[AnyMessage]) -> StopMessage | None:
        if self.terminated:
            raise self._spent("The termination condition has already been reached")
        met = []
        for condition in self._conditions:
            stop = None if condition.terminated else await condition(messages)
            if stop:
                self._stops.append((stop.source, stop.content))
            met.append(bool(stop) or condition.terminated)
        if not self._stops or not self._is_met(met):
            return None
        sources, reasons = zip(*self._stops, strict=True)
        return StopMessage(source=", ".join(sources), content=", ".join(reasons))

    async def reset(self) -> None:
        self._stops = []
        for condition in self._conditions:
            await condition.reset()

    async def save_state(self) -> Mapping[str, Any]:
        parts = [await condition.save_state() for condition in self._conditions]
        return {"conditions": parts, "stops": [list(stop) for stop in self._stops]}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        self._stops = [(source, reason) for source, reason in state["stops"]]
        for condition, part in zip(self._conditions, state["conditions"], strict=True):
            await condition.load_state(part)

    def _for_team(self) -> TerminationCondition:
        if not self._is_built_in:
            return self
        own, self._is_taken = copy(self) if self._is_taken else self, True
        own._conditions, own._stops = tuple(each._for_team() for each in self._conditions), []
        return own

    def _spend(self, usage: RequestUsage) -> None:
        for condition in self._conditions:
            condition._spend(usage)

    def _counts_usage(self) -> bool:
        return any(condition._counts_usage() for condition in self._conditions)

    def _stop_kind(self) -> StopKind:
        kinds: list[StopKind] = [each._stop_kind() for each in self._conditions if each.terminated]
        return next((kind for kind in kinds if kind != "condition"), "condition")

    def _saves_itself(self) -> bool:
        return super()._saves_itself() and all(condition._saves_itself() for condition in self._conditions)


class AndTerminationCondition(_Combination):
    """Fires once all of its conditions have, not necessarily on one turn."""

    _is_met = staticmethod(all)

    def _begin(self, external_stop: CancellationToken | None) -> None:
        for condition in self._conditions:
            condition._begin(None)  # no one of them can end the run alone


class OrTerminationCondition(_Combination):
    """Fires when any of its conditions does."""

    _spent = RuntimeError
    _is_met = staticmethod(any)

    def _begin(self, external_stop: CancellationToken | None) -> None:
        for condition in self._conditions:
            condition._begin(external_stop)


def signature(condition: TerminationCondition) -> str:
    """The classes that make up a condition. It is saved with the condition's progress."""
    parts = ",".join(map(signature, condition._conditions)) if isinstance(condition, _Combination) else ""
    return type(condition).__name__.removesuffix("Condition").removesuffix("Termination") + (
        parts and f"({parts})"
    )


async def load_alike(condition: TerminationCondition, saved_as: str, state: Mapping[str, Any]) -> None:
    """Give each single condition in `condition` the progress of the next saved one of its class.

    So a deploy that turns `CostTermination(5)` into `CostTermination(5) | ...` does not forget the cost.
    """
    names = re.sub(r"\w*\(|\)", "", saved_as).split(",")  # "Or(A,And(B,C))" gives A, B and C
    saved = list(zip(names, _single_states(state), strict=True))
    for single in _singles(condition):
        match = next((each for each in saved if each[0] == signature(single)), None)
        if match and single._saves_itself():
            saved.remove(match)
            await single.load_state(match[1])


def told_from_outside(condition: TerminationCondition) -> list[TerminationCondition]:
    """Its single conditions that go by the clock or by a request, and not by the messages."""
    return [each for each in _singles(condition) if each._stop_kind() != "condition"]


def _singles(condition: TerminationCondition) -> list[Any]:
    if not isinstance(condition, _Combination):
        return [condition]
    return [single for part in condition._conditions for single in _singles(part)]


def _single_states(state: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if state.keys() == {"conditions", "stops"}:
        for part in state["conditions"]:
            yield from _single_states(part)
    else:
        yield state

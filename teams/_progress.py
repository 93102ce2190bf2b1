"""How far a run has come toward its end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from greenroom.agents.messages import AnyMessage
from greenroom.agents.models import RequestUsage
from greenroom.runtime import CancellationToken
from greenroom.state import History, StateError, thaw
from greenroom.state._internal import as_first_read

from ._message_types import MessageTypes
from ._stop import Stop
from .conditions import TerminationCondition
from .conditions._base import is_loading, load_alike, signature, told_from_outside

RUNAWAY_TURNS = 100
"""Where a run stops if nothing else would ever end it, and its turns call a model."""


@dataclass(slots=True)
class _Batch:
    messages: Sequence[AnyMessage]

    def dump(self) -> list[Mapping[str, Any]]:
        return [message.dump() for message in self.messages]


class Progress:
    """The turn count and the termination condition. Both start again when a run ends."""

    def __init__(
        self,
        condition: TerminationCondition | None,
        max_turns: int | None,
        message_types: MessageTypes,
        is_endless: bool,
    ) -> None:
        self._condition: Any = condition
        self._max_turns, self._message_types = max_turns, message_types
        self._may_run_away = is_endless and condition is None and max_turns is None
        self._signature = signature(condition) if condition else ""
        self._saves_itself = condition is not None and condition._saves_itself()
        self.counts_usage = condition is not None and condition._counts_usage()
        self._told_from_outside = told_from_outside(condition) if condition else ()
        self._fed: list[_Batch] = []
        self.turn, self.unfinished = 0, False

    @property
    def spent(self) -> bool:
        return self._condition is not None and self._condition.terminated

    def begin(self, external_stop: CancellationToken) -> None:
        if self._max_turns is not None and self._max_turns <= 0:
            raise ValueError("The maximum number of turns must be greater than 0.")
        if self._condition is not None:
            self._condition._begin(external_stop)

    def begin_turn(self, *, is_stopped: bool) -> bool:
        """Whether the turn is to be taken."""
        if not self._told_from_outside:
            return not is_stopped
        if as_first_read("stopped", is_stopped):
            return False
        for place, condition in enumerate(self._told_from_outside):
            condition._begin_turn(place)
        return True

    def spend(self, calls: Sequence[RequestUsage]) -> None:
        """Count model calls that no message reports. Call this only if `counts_usage`."""
        for usage in calls:
            self._condition._spend(usage)

    async def advance(self, messages: Sequence[AnyMessage], turns: int) -> Stop | None:
        """Count a task (0 turns) or a turn. Returns the reason to stop, if there is one."""
        self.unfinished = True
        self.turn += turns
        if self._condition is not None:
            if not self._saves_itself:
                self._fed.append(_Batch(messages))
            if (stop := await self._condition(list(messages))) is not None:
                return Stop(self._condition._stop_kind(), str(stop.content))
        if turns and self._max_turns is not None and self.turn >= self._max_turns:
            return Stop("max_turns", f"Maximum number of turns {self._max_turns} reached.")
        if self._may_run_away and self.turn >= RUNAWAY_TURNS and any(each.models_usage for each in messages):
            advice = "Give the team a termination_condition or max_turns."
            return Stop("max_turns", f"Stopped after {self.turn} turns with nothing to end the run. {advice}")
        return None

    async def reset(self) -> None:
        self.turn, self.unfinished, self._fed = 0, False, []
        if self._condition is not None:
            await self._condition.reset()

    async def snapshot(self) -> dict[str, Any]:
        """The manager's fields for this. `termination` is there only while a run is unfinished."""
        if not self.unfinished:
            return {"current_turn": self.turn}
        kept: dict[str, Any] = {}
        if self._saves_itself:
            kept = {"condition": self._signature, "state": thaw(await self._condition.save_state())}
        elif self._condition is not None:
            kept = {"messages": History(self._fed)}
        return {"current_turn": self.turn, "termination": kept}

    async def load(self, turn: int, kept: Mapping[str, Any] | None) -> None:
        """If the condition has changed since the save, each part that is still in it keeps its progress."""
        loading = is_loading.set(True)
        try:
            await self.reset()
            if kept is not None and self._condition is not None:
                with StateError.at("termination"):
                    await self._load_condition(kept)
        finally:
            is_loading.reset(loading)
        self.turn, self.unfinished = turn, kept is not None

    async def _load_condition(self, kept: Mapping[str, Any]) -> None:
        if self._saves_itself and kept.get("condition") == self._signature:
            await self._condition.load_state(thaw(kept["state"]))
        elif "condition" in kept:
            await load_alike(self._condition, kept["condition"], thaw(kept["state"]))
        for batch in kept.get("messages", ()):
            await self.advance(self._message_types.load(batch), 0)
        if self.spent:
            await self.reset()

"""Follows an open handler on its record as its next run would, and stops where the record does."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import anyio

from greenroom.runtime._internal import cancellation

from ._handler import HandlerSteps
from ._log import EFFECTS, Call, Record
from ._order import PATIENCE

if TYPE_CHECKING:
    from greenroom.runtime.durable._internal import StepHost

_LONGEST = 30.0  # seconds, for a handler whose own code neither ends nor makes a step


class Rehearsal:
    """Of one message, with the calls that came back to it.

    A task that gets to a wait or a new effect blocks there, so that the others can still come by their steps.
    """

    def __init__(self, real_policy: Callable[["StepHost"], HandlerSteps]) -> None:
        self._real_policy = real_policy
        self._policies: list[_Following] = []
        self.is_at_its_end = False
        self.is_over = False
        """The handler has ended, or needs what only a real run can get, such as a model's reply."""
        self.doubt: str | None = None
        """Set if it is over before it has come by all that it must."""

    def policy_for(self, host: "StepHost") -> HandlerSteps:
        real = self._real_policy(host)
        self._policies.append(policy := _Following(real, host, self))
        return policy

    async def watch(self) -> None:
        """Until there is no more to learn. Raises if the code has departed from the record."""
        recorder, started, deadline = self._policies[0].recorder, anyio.current_time(), math.inf
        has_tasks = any(entry.in_task for entry in recorder.log.entries.values())
        while not (self.is_over or recorder.fault):
            skipped = next((entry for entry in recorder.index.left_over() if entry.is_binding), None)
            now = anyio.current_time()
            if self.is_at_its_end:
                # With no other task, nothing could still come by that step.
                deadline = min(deadline, now + PATIENCE if skipped and has_tasks else now)
            if now >= min(deadline, started + _LONGEST):
                if skipped:
                    recorder.diverge(skipped.actor, f"{skipped.title} is no longer called")
                break
            await anyio.sleep(0.001)
        for policy in self._policies:
            policy.recorder.check()

    def seal(self) -> None:
        """So that no step starts in a `finally` block."""
        self.is_over = True
        for policy in self._policies:
            policy.recorder.closed = policy.recorder.is_sealed = True
            policy.recorder.wake()


class _Following(HandlerSteps):
    is_live = is_real = False

    def __init__(self, real: HandlerSteps, host: "StepHost", rehearsal: Rehearsal) -> None:
        super().__init__(real.index, host, real._written)
        self._rehearsal, self._is_starting = rehearsal, False

    def _let_go(self) -> None:
        """The rehearsal goes on asking it."""

    def write(self, record: Record, call: Call | None) -> None:
        if record["kind"] == "start":
            self._is_starting = True
            self.index.claim_inside(record["key"])  # its code is not run, so its own steps are not followed
        super().write(record, call)

    async def flush(self) -> None:
        """An effect runs only once its start is committed, which here is never."""
        if self._is_starting:
            self._rehearsal.is_at_its_end = True
            await anyio.sleep_forever()

    async def fetch_news(self, asks: list[Record]) -> None:
        self._rehearsal.is_at_its_end = True
        while not self.recorder.closed:
            await self.recorder.wait_until(lambda: self.recorder.closed)

    def take_cancel(self) -> bool:
        return False

    def on_new(self, call: Call) -> None:
        if call.kind not in EFFECTS:
            self.on_unrecorded(call)

    def on_unrecorded(self, call: Call) -> NoReturn:
        skipped = next((entry for entry in self.index.left_over() if entry.is_binding), None)
        if skipped and not self._rehearsal.is_over:
            self._rehearsal.doubt = f"{call.title} is not on record, and must still lead to {skipped.title}"
        self._rehearsal.seal()
        raise cancellation()

"""How long a shutdown waits for an agent's own `save_state` and `close`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

_GRACE = 1.0  # seconds that a call gets even if the drain has used up the timeout


class Patience:
    """Shields such calls from their caller's cancellation, but not from a shutdown's deadline."""

    __slots__ = ("_calls", "_deadlines")

    def __init__(self) -> None:
        self._deadlines: tuple[float, ...] = ()  # of the shutdowns that are under way
        self._calls: dict[anyio.CancelScope, float] = {}  # and when the grace of each ends

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        grace_ends = anyio.current_time() + _GRACE
        with anyio.CancelScope(shield=True, deadline=self._deadline(grace_ends)) as scope:
            self._calls[scope] = grace_ends
            try:
                yield
            finally:
                del self._calls[scope]
        if scope.cancelled_caught:
            raise TimeoutError(f"{name}() had not returned when the runtime's shutdown ran out of time")

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        self._set((*self._deadlines, deadline))
        try:
            yield
        finally:
            others = list(self._deadlines)
            others.remove(deadline)
            self._set(tuple(others))

    def _set(self, deadlines: tuple[float, ...]) -> None:
        self._deadlines = deadlines
        for scope, grace_ends in self._calls.items():
            scope.deadline = self._deadline(grace_ends)

    def _deadline(self, grace_ends: float) -> float:
        return max(min(self._deadlines, default=math.inf), grace_ends)

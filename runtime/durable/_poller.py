"""Finds the actors that have mail due in the store. While there is none, that is one indexed query a poll."""

import math
from collections.abc import Callable, Collection, Sequence

import anyio

from .._support._logging import logger
from ._engine import Engine
from ._ledger import MailChange
from ._letters import subject_token

POLL_SECONDS = 0.25
_PAGE = 500
_START = (-math.inf, 0)


class Poller:
    def __init__(
        self, engine: Engine, types: Callable[[], Collection[str]], wake: Callable[[str], bool]
    ) -> None:
        """`wake` is given an address, and says whether that was news."""
        self._engine, self._types, self._wake = engine, types, wake
        self._cursors: dict[str, tuple[float, int]] = {}  # so that a long backlog hides no other actor
        self._sleep: anyio.CancelScope | None = None
        self._soonest = math.inf  # of the timers that were set here since the last poll began

    async def run(self) -> None:
        failures = 0
        while not self._engine.ledger.is_closed:
            self._soonest = math.inf
            try:
                due, failures = await self.poll(), 0
            except Exception as error:
                due, failures = math.inf, failures + 1
                if failures % 100 == 10:
                    logger.warning("Cannot look for stored mail, and will keep trying: %s", error)
            with anyio.move_on_after(self._until(min(due, self._soonest))) as self._sleep:
                await anyio.sleep_forever()

    async def poll(self) -> float:
        """Wake those that are due. Returns when to look next, as far as the store says."""
        ledger, now, soonest = self._engine.ledger, self._engine.clock.now(), math.inf
        types = [subject_token(name) for name in self._types()]
        for type, first in (await ledger.next_due(types)).items() if types else ():
            if first > now:
                soonest = min(soonest, first)
                continue
            page = await ledger.due(type, now + POLL_SECONDS, self._cursors.pop(type, _START), _PAGE)
            soonest = min([soonest, *(due for _, due, _ in page if due > now)])
            news = [self._wake(actor) for actor in dict.fromkeys(a for a, due, _ in page if due <= now)]
            if len(page) == _PAGE and page[-1][1] <= now:
                self._cursors[type] = page[-1][1:]
                soonest = now if any(news) else soonest
        return soonest

    async def poll_all(self) -> None:
        """Wake every actor that is due, however many there are."""
        self._cursors.clear()
        await self.poll()
        while self._cursors:
            await self.poll()

    def expect(self, changes: Sequence[MailChange]) -> None:
        """Look again as soon as one of these timers is due."""
        for change in changes:
            if change.mail and 0 < change.mail.due < self._soonest:
                self._soonest = change.mail.due
                if self._sleep:
                    deadline = anyio.current_time() + self._until(self._soonest)
                    self._sleep.deadline = min(self._sleep.deadline, deadline)

    def _until(self, due: float) -> float:
        return min(POLL_SECONDS, max(due - self._engine.clock.now(), 0.001))

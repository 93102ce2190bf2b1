"""The one poll. It finds the mail that has come due, and makes up for every hint that was lost."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

import anyio

from .._support._logging import logger

if TYPE_CHECKING:
    from ._engine import Engine

POLL_SECONDS = 1.0
_PAGE = 500
_START = (-math.inf, 0)


class Poller:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cursors: dict[str, tuple[float, int]] = {}  # so that a long backlog hides no other address
        self._sleep: anyio.CancelScope | None = None
        self._next_look = 0.0

    async def run(self) -> None:
        engine, failures, next_round, failing_since = self._engine, 0, 0.0, math.inf
        while engine.needs_polling:
            self._next_look = (began := monotonic()) + POLL_SECONDS
            try:
                await self._find_mail()
                if monotonic() >= next_round:
                    next_round = monotonic() + POLL_SECONDS
                    await engine.make_round()
                failures, failing_since = 0, math.inf
            except Exception as error:
                failures, failing_since = failures + 1, min(failing_since, began)
                if monotonic() > failing_since + engine.storage.outage_timeout:
                    engine.end_waits(error)
                if failures % 30 == 3:
                    logger.warning("Cannot look for stored mail, and will keep trying: %s", error)
            self._next_look = min(
                self._next_look, next_round if not failures else math.inf, engine.drivers.sweep()
            )
            with anyio.move_on_after(max(self._next_look - monotonic(), 0.001)) as self._sleep:
                await anyio.sleep_forever()

    def look_soon(self, seconds: float = 0) -> None:
        if monotonic() + seconds < self._next_look:
            self._next_look = monotonic() + seconds
            if self._sleep is not None:
                self._sleep.deadline = min(self._sleep.deadline, anyio.current_time() + max(seconds, 0.001))

    async def find_all(self) -> bool:
        """Wake what is due, as far as there is room. Says whether there may be more."""
        has_woken = False
        for type in await self._due_types():
            after: tuple[float, int] | None = _START
            while after and self._engine.drivers.has_room(type):
                after, woken = await self._wake_page(type, after)
                has_woken |= woken
            has_woken |= bool(after)
        return has_woken

    async def _find_mail(self) -> None:
        for type in await self._due_types():
            if self._engine.drivers.has_room(type) and not self._engine.topics.declaring:
                after, has_woken = await self._wake_page(type, self._cursors.pop(type, _START))
                if after:
                    self._cursors[type] = after
                    self.look_soon(0 if has_woken else 0.1)

    async def _due_types(self) -> list[str]:
        engine = self._engine
        types = engine.hosted.polled()
        firsts = await engine.storage.next_due(types) if types else {}
        now = engine.clock.now()
        self.look_soon(min((first - now for first in firsts.values() if first > now), default=math.inf))
        return [type for type, first in firsts.items() if first <= now]

    async def _wake_page(self, type: str, after: tuple[float, int]) -> tuple[tuple[float, int] | None, bool]:
        """Where to go on from, if the page was full, and whether it had news."""
        engine, has_woken = self._engine, False
        page = await engine.storage.due(type, engine.clock.now() + POLL_SECONDS, after, _PAGE)
        now = engine.clock.now()
        for address, name, due, _, holder in page:
            if due > now:
                self.look_soon(due - now)
                return None, has_woken
            if holder in (None, engine.worker.id):
                has_woken |= await engine.drivers.on_polled(type, address, name, due, len(page) == _PAGE)
        return (page[-1][2:4] if len(page) == _PAGE else None), has_woken

"""What the routes work with, and the seam between them and whatever runs conversations."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from greenroom.agents.messages import TextMessage
from greenroom.state import Store

from ._feed import Feed
from ._limits import Limits
from ._readings import Readings
from ._teams import Teams


class Backend:
    """One process's view of a store."""

    def __init__(self, store: Store, teams: Teams, limits: Limits) -> None:
        self.store, self.teams, self.limits = store, teams, limits
        self.readings, self.feed = Readings(store), Feed()
        self.readers = self.replays = 0


class Runner(Protocol):
    """Runs conversations apart from any request, and reports on them to `Backend.feed`.

    While it is open it resumes the runs that were cut off. As it closes it stops its own at a safe point.
    Each method returns once its effect is committed, and refuses with an error that `explain` knows.
    """

    async def start(self, id: str, team: str, task: TextMessage | None) -> None:
        """Start a run, unless `admit` refuses it or finds that it has been started."""

    async def answer(self, id: str, ask: str, answer: str | bool) -> None:
        """Answer an ask, and carry on if it was the last."""

    async def cancel(self, id: str) -> None:
        """Stop any run, wherever it is, and give up the open turn with its asks."""


OpenRunner = Callable[[Backend], AbstractAsyncContextManager[Runner]]

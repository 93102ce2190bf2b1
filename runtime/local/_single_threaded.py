"""The local runtime under AutoGen's name and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._errors import RuntimeStoppedError
from .._intervention import InterventionHandler
from .._supervision import DeadLetter
from ._runtime import LocalRuntime
from ._sender import Phase

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


class SingleThreadedAgentRuntime(LocalRuntime):
    """`LocalRuntime` with AutoGen's defaults: an actor's handlers overlap, and mailboxes are unbounded.

    A publish after `stop` waits for the next `start`. With `ignore_unhandled_exceptions=False`, stopping
    raises the first error that a subscriber met.
    """

    _max_concurrency = None

    def __init__(
        self,
        *,
        intervention_handlers: Sequence[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
        ignore_unhandled_exceptions: bool = True,
    ) -> None:
        super().__init__(
            mailbox_size=None,
            shutdown_timeout=1.0,
            on_dead_letter=None if ignore_unhandled_exceptions else self._remember,
            intervention_handlers=intervention_handlers,
            tracer_provider=tracer_provider,
        )
        self._sender.holds_publishes = True
        self._unhandled: BaseException | None = None

    async def process_next(self) -> None:
        """On a runtime that is not started, start the next waiting message."""
        if self._sender.phase in (Phase.NEW, Phase.STOPPED):
            self._dispatcher.scheduler.allow(1)
        await self._dispatcher.scheduler.until_taken()
        self._raise_unhandled()

    async def _shut_down(self, phase: Phase, timeout: float) -> None:
        await super()._shut_down(phase, timeout)
        self._raise_unhandled()

    def _remember(self, letter: DeadLetter) -> None:
        if self._unhandled is None and not isinstance(letter.error, RuntimeStoppedError):
            self._unhandled = letter.error

    def _raise_unhandled(self) -> None:
        error, self._unhandled = self._unhandled, None
        if error is not None:
            raise error

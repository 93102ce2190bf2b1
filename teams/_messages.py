"""The messages between a team's actors."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.agents.models import RequestUsage
from greenroom.state import Scope

from ._run import Run


@dataclass(slots=True)
class Start:
    """To the manager: play this run. The reply is the reason that it stopped."""

    run: Run


@dataclass(slots=True)
class Rollback:
    """To a container: undo any turn that was not committed. If `running`, keep a snapshot."""

    running: bool


@dataclass(slots=True)
class TakeTurn:
    """To a container: take a turn."""

    run: Run
    scope: Scope | None
    """None if nothing is being recorded."""
    is_metered: bool
    """Whether the team has a use for `Contribution.unreported`."""


@dataclass(slots=True)
class Restart:
    """To a container: reset, as part of the turn under way."""

    run: Run


@dataclass(slots=True)
class Contribution:
    """What one speaker, or with none the task or the manager, adds to the talk."""

    speaker: str | None
    thread: Sequence[AnyMessage]
    heard: Sequence[BaseChatMessage]
    """What the other participants receive."""
    unshown: Sequence[AnyMessage] = ()
    """What the caller sees only once it is committed."""
    unreported: Sequence[RequestUsage] = ()
    """The model calls that no message in `thread` accounts for."""


@dataclass(slots=True)
class Committed:
    """On the group topic: these contributions are committed."""

    contributions: Sequence[Contribution]

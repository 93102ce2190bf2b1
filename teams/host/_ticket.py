"""Where a hosted conversation stands."""

from dataclasses import dataclass, fields
from typing import Self

from greenroom.state import Overview

from ._inbox import Inbox


@dataclass(frozen=True, slots=True)
class Ticket(Overview):
    queued: int
    """How many tasks wait behind the current run."""

    @classmethod
    def of(cls, inbox: Inbox, overview: Overview | None = None) -> Self:
        overview = overview or inbox.overview
        facts = {field.name: getattr(overview, field.name) for field in fields(Overview)}
        if overview.status == "running":
            facts["waiting"] = []  # an ask can be answered only once the steps beside it have ended
        return cls(**facts, queued=len(inbox.queued))

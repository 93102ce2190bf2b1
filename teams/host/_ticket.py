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
    def of(cls, overview: Overview, inbox: Inbox) -> Self:
        facts = {field.name: getattr(overview, field.name) for field in fields(Overview)}
        if overview.status == "running":
            facts["waiting"] = []  # an ask can be answered only once the steps beside it have ended
        is_its_own = inbox.born == overview.fields["born"]
        return cls(**facts, queued=sum(not task.is_awaited for task in inbox.tasks) if is_its_own else 0)

"""Where a hosted conversation stands."""

from dataclasses import dataclass, fields
from typing import Self

from greenroom.state import Overview

from ._errors import moved_on
from ._inbox import HostedInbox

_FACTS = [field.name for field in fields(Overview)]


@dataclass(frozen=True, slots=True)
class Ticket(Overview):
    queued: int
    """How many tasks wait behind the current run."""
    as_of: str
    """Pass it to `cancel` or `carry_on`, which is then refused if a run has ended or begun since."""

    @classmethod
    def of(cls, inbox: HostedInbox, overview: Overview | None = None) -> Self:
        overview = overview or inbox.overview
        facts = {name: getattr(overview, name) for name in _FACTS}
        if overview.status == "running":
            facts["waiting"] = []  # an ask can be answered only once the steps beside it have ended
        as_of = f"{overview.fields['born']!r}:{overview.fields['changes']}"
        return cls(**facts, queued=len(inbox.queued), as_of=as_of)


def guard_of(as_of: str | None, overview: Overview) -> dict[str, int]:
    """For a command's data: how many changes of status its sender had seen."""
    if as_of is None:
        return {}
    born, _, seen = as_of.partition(":")
    if (
        born != repr(overview.fields["born"])
        or not seen.isdecimal()
        or int(seen) > overview.fields["changes"]
    ):
        raise moved_on()
    return {"seen": int(seen)}

"""Why a run ends."""

from typing import Literal, NamedTuple

StopKind = Literal["condition", "max_turns", "timeout", "external", "policy"]


class Stop(NamedTuple):
    kind: StopKind
    reason: str


EXTERNAL_STOP = Stop("external", "External termination requested")

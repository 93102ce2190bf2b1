"""When a run ends. Combine conditions with `|` and `&`."""

from typing import TYPE_CHECKING

from greenroom.runtime import load_on_use

from ._base import AndTerminationCondition, OrTerminationCondition, TerminatedException, TerminationCondition

if TYPE_CHECKING:
    from ._built_in import (
        CostTermination,
        ExternalTermination,
        FunctionalTermination,
        FunctionCallTermination,
        HandoffTermination,
        MaxMessageTermination,
        SourceMatchTermination,
        StopMessageTermination,
        TextMentionTermination,
        TextMessageTermination,
        TimeoutTermination,
        TokenUsageTermination,
    )
else:
    __getattr__, __dir__ = load_on_use(__name__, "._built_in")

__all__ = [
    "AndTerminationCondition",
    "CostTermination",
    "ExternalTermination",
    "FunctionCallTermination",
    "FunctionalTermination",
    "HandoffTermination",
    "MaxMessageTermination",
    "OrTerminationCondition",
    "SourceMatchTermination",
    "StopMessageTermination",
    "TerminatedException",
    "TerminationCondition",
    "TextMentionTermination",
    "TextMessageTermination",
    "TimeoutTermination",
    "TokenUsageTermination",
]

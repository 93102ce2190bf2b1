"""The mark that tells a workflow, which may wait and run again, from a step, which runs once."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

_WORKFLOW = "_greenroom_workflow"

F = TypeVar("F", bound=Callable[..., Any])


def workflow(function: F) -> F:
    """Mark a tool's or a step's function as one that may wait, and then runs again from its start.

    Put each effect that comes before a wait in a `step`.
    """
    vars(function)[_WORKFLOW] = True
    return function


def is_workflow(function: object) -> bool:
    function = function.func if isinstance(function, partial) else function
    return bool(getattr(function, _WORKFLOW, False) or getattr(type(function).__call__, _WORKFLOW, False))

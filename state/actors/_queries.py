"""Answering a query, from a copy of the actor that may change nothing."""

from __future__ import annotations

import dis
from collections.abc import Callable
from itertools import pairwise
from types import CodeType
from typing import Any, NoReturn

from .._errors import ConversationError
from ..steps._index import StepIndex
from ..steps._log import Call, Record, StepLog
from ..steps._recorder import Policy
from ..steps._scope import Scope

_OF_CELLS = "MAKE_CELL", "LOAD_CLOSURE"


def reads_only_state(function: Callable[..., Any]) -> bool:
    """Whether a method's code does nothing with `self` but take its `state`. In doubt, it does more."""
    code = getattr(function, "__code__", None)
    if code is None or not code.co_argcount or "__class__" in code.co_freevars:  # `super()` passes `self` on
        return False
    return _takes_only_state(code, code.co_varnames[0])


def _takes_only_state(code: CodeType, name: str) -> bool:
    for first, second in pairwise(dis.get_instructions(code)):
        # Later Pythons load two names at once. A cell is only for the inner functions, which are read too.
        *others, last = first.argval if type(first.argval) is tuple and first.argval else [first.argval]
        is_taken = second.opname == "LOAD_ATTR" and second.argval == "state"
        if name in others or (last == name and not (is_taken or first.opname in _OF_CELLS)):
            return False
    return all(_takes_only_state(each, name) for each in code.co_consts if isinstance(each, CodeType))


async def answer(actor: Any, name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    title, before = f"{actor.id}.{name}", await actor._pack_state({})
    with Scope(_ReadOnly(title).recorder):
        result = await function(actor, **arguments)
    if await actor._pack_state({}) != before:
        raise ConversationError(f"{title} is a query, and may not change the state")
    return result


class _ReadOnly(Policy):
    def __init__(self, title: str) -> None:
        super().__init__(title, StepIndex(StepLog()))

    def write(self, record: Record, call: Call | None) -> None:
        """A query leaves no record."""

    def on_start(self, call: Call) -> NoReturn:
        raise ConversationError(f"{self.conversation} is a query, and may not make {call.title}")

    def on_unanswered(self, call: Call, kind: str, prompt: str) -> NoReturn:
        raise ConversationError(f"{self.conversation} is a query, and may not wait: {prompt}")
